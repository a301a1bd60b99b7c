"""Prodigy (Mishchenko and Defazio 2023, arXiv 2306.06101)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from stepfuse.ops import (
    Count,
    FromWeight,
    NonNegative,
    PerOptimizer,
    Signed,
    Value,
    grand_total,
    maximum,
    minimum,
    rule,
    sqrt,
    where,
)
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_betas, check_non_negative, check_positive
from stepfuse.options import FlagsAndOptions


def estimate_distance(p: Value, g: Value, rate: Value, state: Any, hp: Any) -> Value:
    """Advance d. Returns whether there is anything to estimate it from; until then, nothing changes."""
    d, is_on, beta3 = state.d, hp.lr > 0, sqrt(hp.betas[1]) if hp.beta3 is None else hp.beta3
    state.s = where(is_on, beta3, 1.0) * state.s + d / hp.d0 * (is_on * d if hp.safeguard_warmup else rate) * g
    numerator = beta3 * state.d_numerator + grand_total("progress", d / hp.d0 * rate * g * (state.p0 - p))
    denominator = grand_total("s", is_on * 1.0 * abs(state.s))
    is_known = denominator != 0
    d_hat = hp.d_coef * numerator / where(is_known, denominator, 1.0)
    d_max = maximum(state.d_max, d_hat)
    d = minimum(d_max, where(d == hp.d0, maximum(d, d_hat), d) * hp.growth_rate)
    new = dict(d=d, d_max=d_max, d_hat=d_hat, d_numerator=numerator, d_denom=denominator, k=state.k + 1)
    for name, value in new.items():
        setattr(state, name, where(is_known, value, getattr(state, name)))
    return is_known


@rule(
    step=Count(saved_as_int=True),
    s=Signed(flush="eps"),
    p0=FromWeight(),
    exp_avg=Signed(flush="eps"),
    exp_avg_sq=NonNegative(),
    **dict.fromkeys(("d", "d_max", "d_hat"), PerOptimizer("d0")),
    **dict.fromkeys(("d_numerator", "d_denom", "k"), PerOptimizer()),
)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    d, t = state.d, state.k + 1
    rate = d * hp.lr * (sqrt(1 - hp.betas[1] ** t) / (1 - hp.betas[0] ** t) if hp.use_bias_correction else 1.0)
    if hp.weight_decay and not hp.decouple:
        g = g + hp.weight_decay * p
    rate = rate * estimate_distance(p, g, rate, state, hp)
    beta1, beta2 = (where(hp.lr > 0, beta, 1.0) for beta in hp.betas)  # a group without a rate is frozen
    if hp.betas[0]:
        state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * d * g
    state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * d * d * g * g
    if hp.weight_decay and hp.decouple:
        p = p * (1 - rate * hp.weight_decay)
    return p - rate * (state.exp_avg if hp.betas[0] else state.d * g) / (sqrt(state.exp_avg_sq) + state.d * hp.eps)


def check_slice(slice_p: int) -> None:
    check("slice_p", slice_p, slice_p == 1, '1; to save memory, set state_dtype="bfloat16" or "int8"')


class Prodigy(Optimizer):
    """As `prodigyopt.Prodigy`: Adam that finds its own rate, `lr * group["d"]`. Leave `lr` at 1, and schedule it.

    Args:
        beta3: the decay of the sums behind d. None is the root of `betas[1]`.
        decouple: weight decay acts on the weights, not on the gradient.
        safeguard_warmup: keep a small `lr` from inflating d, as it would during a warm-up.
        d0: the first d.
        d_coef: a factor on the estimate of d; the setting to tune.
        growth_rate: the largest factor by which d grows in one step.
        fsdp_in_use: accepted; shards need no setting.
        slice_p: must be 1.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = float("inf"),
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay)
        check_positive(eps=eps, d0=d0, d_coef=d_coef, growth_rate=growth_rate)
        check_betas(betas)
        check("beta3", beta3, beta3 is None or 0 <= beta3 <= 1, "from 0 to 1, or None")
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, beta3=beta3, eps=eps, weight_decay=weight_decay)
        defaults |= dict(decouple=decouple, use_bias_correction=use_bias_correction, safeguard_warmup=safeguard_warmup)
        defaults |= dict(d0=d0, d_coef=d_coef, growth_rate=growth_rate, fsdp_in_use=fsdp_in_use, slice_p=slice_p)
        super().__init__(params, defaults, **options)

    def check_param(self, param: Tensor, group: Mapping[str, Any]) -> str | None:
        check_slice(group["slice_p"])
        return super().check_param(param, group)

    def convert_checkpoint(self, saved: StateDict) -> StateDict:
        """prodigyopt keeps `s` and `p0` flat, and a `p0` of zeros as one number."""
        states = dict(saved["state"])
        for theirs, ours in zip(saved["param_groups"], self.param_groups, strict=False):  # the loader checks sizes
            check_slice(theirs.get("slice_p", 1))
            for index, param in zip(theirs["params"], ours["params"], strict=False):
                for key in states.keys() & {index, str(index)}:
                    flat = {name: value for name in ("s", "p0") if (value := states[key].get(name)) is not None}
                    states[key] = states[key] | {name: _shaped(value, param) for name, value in flat.items()}
        return saved | {"state": states}


def _shaped(value: Tensor, param: Tensor) -> Tensor:
    if value.shape == param.shape:
        return value
    if value.shape == (param.numel(),):
        return value.reshape(param.shape)
    return value.expand(param.shape) if value.dim() == 0 else value
