"""Muon (Jordan and others 2024), with the rate adjustment of Liu and others 2025 (arXiv 2502.16982)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, Signed, Value, height, lerp, maximum, numel, rows, rule, sqrt, whole, width
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers import adam
from stepfuse.optimizers.checks import check, check_betas, check_non_negative
from stepfuse.optimizers.newton_schulz import Coefficients, ambiguity, orthogonalize, schedule
from stepfuse.options import FlagsAndOptions

# What a group marked `use_muon=False` needs for AdamW's rule.
_ADAMW = {"betas": (0.9, 0.999), "amsgrad": False, "decoupled_weight_decay": True}
_ADAMW_EPS = 1e-8
_RATE_FACTORS = {
    "original": lambda height, width: sqrt(maximum(height / width, 1.0)),
    "match_rms_adamw": lambda height, width: 0.2 * sqrt(maximum(height, width)),
    "spectral_unclamped": lambda height, width: sqrt(height / width),
}


class _Cycled:
    """An AdamW group's hyperparameters under OneCycleLR or CyclicLR, which write the first beta to `momentum`."""

    def __init__(self, hp: Any) -> None:
        self._hp, self.betas = hp, (hp.momentum, hp.betas[1])

    def __getattr__(self, key: str) -> Any:
        return getattr(self._hp, key)


@rule(
    {"use_muon": True, "stacked": None, "max_momentum": None, **_ADAMW},
    momentum_buffer=Signed(flush="eps"),
    **{**adam.update.state, "step": Count(only_if_read=True)},
)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if not hp.use_muon:  # a scheduler that cycles the momentum leaves `max_momentum` in each group
        return adam.update.update(p, g, state, hp if hp.max_momentum is None else _Cycled(hp))
    state.momentum_buffer = lerp(g, state.momentum_buffer, hp.momentum)
    d = lerp(g, state.momentum_buffer, hp.momentum) if hp.nesterov else state.momentum_buffer
    d = whole(orthogonalize, d, hp.ns_coefficients, hp.ns_steps, hp.eps, hp.stacked)
    sides = (height(), width()) if hp.stacked else (rows(), numel() / rows())
    return p * (1 - hp.lr * hp.weight_decay) - hp.lr * _RATE_FACTORS[hp.adjust_lr_fn or "original"](*sides) * d


def check_iteration(settings: Mapping[str, Any]) -> None:
    schedule(settings["ns_coefficients"], settings["ns_steps"])
    adjust, stacked = settings["adjust_lr_fn"], settings.get("stacked")
    check("adjust_lr_fn", adjust, adjust in (None, *_RATE_FACTORS), f"one of {list(_RATE_FACTORS)}")
    check("stacked", stacked, isinstance(stacked, bool | None), "True, False or None")


class Muon(Optimizer, torch.optim.Muon):
    """As `torch.optim.Muon`: momentum, made orthogonal for each matrix.

    A group with `use_muon=False` takes AdamW's rule, with its own `betas` and `eps`; see `muon_groups`.

    Args:
        ns_coefficients: one triple, one for each iteration, or "polar_express".
        stacked: if True, a tensor's last two dimensions are the matrix, and each is orthogonalised alone, as experts
            need. If False, it is one matrix of its first dimension by the rest. Tensors of 3 dimensions need either.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool | None = None,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, momentum=momentum, weight_decay=weight_decay)
        defaults: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov)
        defaults |= dict(ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        super().__init__(params, defaults | {"stacked": stacked}, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            param_group.setdefault("eps", _ADAMW_EPS)
            check_betas(param_group.get("betas", _ADAMW["betas"]))
        elif isinstance(param_group, dict):
            check_iteration(self.defaults | param_group)
        super().add_param_group(param_group)

    def check_param(self, param: Tensor, group: Mapping[str, Any]) -> str | None:
        if group.get("use_muon", True) and (param.dim() < 2 or param.is_complex()):
            return (
                f"Muon takes real matrices, and this is {param.dtype} of shape {tuple(param.shape)}; "
                "put it in a group with use_muon=False, as stepfuse.muon_groups(model) does"
            )
        cause = ambiguity(param.shape, group.get("stacked")) if group.get("use_muon", True) else None
        return cause or super().check_param(param, group)
