"""Schedule-Free SGD, AdamW and RAdam (Defazio and others 2024, arXiv 2405.15682).

The parameters hold y, which lies between the stepped point z and its average x. eval() moves them to x.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.graph.rule import Rule
from stepfuse.modes import ModalOptimizer
from stepfuse.ops import FromWeight, NonNegative, PerGroup, Value, lerp, maximum, minimum, rule, sqrt, where
from stepfuse.optimizers.checks import check, check_betas, check_non_negative
from stepfuse.optimizers.radam import rectifier
from stepfuse.options import OptionsAfterForeach

# The keys of schedulefree's groups. `scheduled_lr` is there to be logged.
STATE = dict(z=FromWeight(), k=PerGroup(), weight_sum=PerGroup(), lr_max=PerGroup(-1.0), scheduled_lr=PerGroup())


def step_and_average(p: Value, u: Value, rate: Value, beta: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        u = u + hp.weight_decay * (p * (u * p >= 0) if hp.cautious_decay else p)
    state.k, state.scheduled_lr, state.lr_max = state.k + 1, rate, maximum(state.lr_max, rate)
    weight = state.k**hp.r * state.lr_max**hp.weight_lr_power
    state.weight_sum = state.weight_sum + weight
    c = weight / where(state.weight_sum == 0, 1.0, state.weight_sum)
    y = p + (c * (state.z - p) + rate * (beta * (1 - c) - 1) * u)
    state.z = state.z - rate * u
    return y


def warmed_rate(state: Any, hp: Any) -> Value:
    return hp.lr * minimum((state.k + 1) / hp.warmup_steps, 1.0) if hp.warmup_steps else hp.lr


def denominator(g: Value, state: Any, hp: Any) -> Value:
    beta2 = hp.betas[1]
    state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
    return sqrt(state.exp_avg_sq) / sqrt(1 - beta2 ** (state.k + 1)) + hp.eps


@rule(**STATE)
def sgd(p: Value, g: Value, state: Any, hp: Any) -> Value:
    return step_and_average(p, g, warmed_rate(state, hp), hp.momentum, state, hp)


@rule(**STATE, exp_avg_sq=NonNegative(flush="eps"))
def adamw(p: Value, g: Value, state: Any, hp: Any) -> Value:
    return step_and_average(p, g / denominator(g, state, hp), warmed_rate(state, hp), hp.betas[0], state, hp)


@rule(**STATE, exp_avg_sq=NonNegative(flush="eps"))
def radam(p: Value, g: Value, state: Any, hp: Any) -> Value:
    is_adaptive, factor = rectifier(hp.betas[1], state.k + 1, 4)
    rate = hp.lr * factor * is_adaptive if hp.silent_sgd_phase else hp.lr * factor
    return step_and_average(p, g / where(is_adaptive, denominator(g, state, hp), 1.0), rate, hp.betas[0], state, hp)


def add_modes(to: Rule, beta: Callable[[Any], Value]) -> None:
    to.action("eval")(lambda p, state, hp: lerp(p, state.z, 1 - 1 / beta(hp)))
    to.action("train")(lambda p, state, hp: lerp(p, state.z, 1 - beta(hp)))


add_modes(sgd, lambda hp: hp.momentum)
add_modes(adamw, lambda hp: hp.betas[0])
add_modes(radam, lambda hp: hp.betas[0])


class _ScheduleFree(ModalOptimizer):
    def __init__(self, params: ParamsT, defaults: dict[str, Any], **options: Unpack[OptionsAfterForeach]) -> None:
        check_non_negative(**{key: defaults.get(key, 0) for key in ("lr", "eps", "weight_decay", "warmup_steps")})
        if (betas := defaults.get("betas")) is not None:
            check_betas(betas)
            check("betas", betas, betas[0] > 0, "above 0 at index 0, since eval() divides by it")
        if options.get("fused") and defaults["foreach"]:
            defaults["foreach"] = None  # its default is True only because schedulefree's is
        super().__init__(params, defaults, **options)


class AdamWScheduleFree(_ScheduleFree):
    """As `schedulefree.AdamWScheduleFree`: averaging takes the place of a decaying rate.

    Call `eval()` before you evaluate or save the model, and `train()` before the next step.

    Args:
        warmup_steps: the steps over which the rate grows from zero.
        r: step t has the weight `t ** r` in the average.
        weight_lr_power: that weight's other factor is the largest rate so far, to this power.
    """

    rule = adamw

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, warmup_steps=warmup_steps)
        super().__init__(params, defaults | dict(r=r, weight_lr_power=weight_lr_power, foreach=foreach), **options)


class SGDScheduleFree(_ScheduleFree):
    """As `schedulefree.SGDScheduleFree`. The modes and the arguments are those of `AdamWScheduleFree`."""

    rule = sgd

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2,
        foreach: bool | None = True,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        check("momentum", momentum, 0 < momentum < 1, "above 0 and below 1")
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, warmup_steps=warmup_steps)
        super().__init__(params, defaults | dict(r=r, weight_lr_power=weight_lr_power, foreach=foreach), **options)


class RAdamScheduleFree(_ScheduleFree):
    """As `schedulefree.RAdamScheduleFree`: `AdamWScheduleFree` with RAdam's rectifier in place of a warm-up.

    Args:
        silent_sgd_phase: in the first few steps, which have no rectifier, stay still and do not step as SGD.
    """

    rule = radam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        silent_sgd_phase: bool = True,
        **options: Unpack[OptionsAfterForeach],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, silent_sgd_phase=silent_sgd_phase)
        super().__init__(params, defaults | dict(r=r, weight_lr_power=weight_lr_power, foreach=foreach), **options)
