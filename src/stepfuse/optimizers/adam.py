"""Adam (Kingma and Ba 2014, arXiv 1412.6980), with AMSGrad and decoupled weight decay."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, maximum, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import Options


def with_weight_decay(p: Value, g: Value, hp: Any) -> tuple[Value, Value]:
    """Decay acts on the weight if it is decoupled, and through the gradient if not."""
    if hp.weight_decay and hp.decoupled_weight_decay:
        p = p * (1 - hp.lr * hp.weight_decay)
    elif hp.weight_decay:
        g = g + hp.weight_decay * p
    return p, g


def moments(g: Value, state: Any, hp: Any, square: Value | None = None) -> tuple[Value, Value]:
    """Advance the averages of the gradient and of its square, or of what stands in for that."""
    beta1, beta2 = hp.betas[:2]
    state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * g
    state.exp_avg_sq = beta2 * state.exp_avg_sq + ((1 - beta2) * g * g if square is None else (1 - beta2) * square)
    return state.exp_avg, state.exp_avg_sq


def corrected_root(v: Value, state: Any, hp: Any) -> Value:
    """The root of the second moment, without its bias. Correcting `v` itself could overflow."""
    return sqrt(v) / sqrt(1 - hp.betas[1] ** state.step)


@rule(
    step=Count(),
    exp_avg=Signed(flush=True),
    exp_avg_sq=NonNegative(flush="eps"),
    max_exp_avg_sq=NonNegative(optional=True),
)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    p, g = with_weight_decay(p, g, hp)
    m, v = moments(g, state, hp)
    if hp.amsgrad:
        v = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, v)
    return p - hp.lr / (1 - hp.betas[0] ** state.step) * m / (corrected_root(v, state, hp) + hp.eps)


class Adam(Optimizer, torch.optim.Adam):
    """As `torch.optim.Adam`: averages of the gradient and its square, corrected for their start at zero."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        if not any(all(isinstance(beta, kind) for beta in betas) for kind in (float, Tensor)):
            raise ValueError("betas must be either both floats or both Tensors")
        for name, value in (("lr", lr), ("betas[0]", betas[0])):
            if isinstance(value, Tensor) and foreach and not capturable:
                raise ValueError(f"{name} as a Tensor is not supported for capturable=False and foreach=True")
        betas = betas[0], betas[1]
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        defaults |= dict(decoupled_weight_decay=decoupled_weight_decay, foreach=foreach, maximize=maximize)
        defaults |= dict(capturable=capturable, differentiable=differentiable, fused=fused)
        super().__init__(params, defaults, **options)
