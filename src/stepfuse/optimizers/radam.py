"""RAdam (Liu and others 2019, arXiv 1908.03265)."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, rule, sqrt, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import moments, with_weight_decay
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import Options


def rectifier(beta2: Value, t: Value, threshold: float) -> tuple[Value, Value]:
    """Whether the second moment has averaged more than `threshold` gradients, and the rate's factor, or else 1."""
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * t * beta2**t / (1 - beta2**t)
    square = (rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)
    return rho > threshold, sqrt(where(rho > threshold, square, 1.0))


@rule(step=Count(), exp_avg=Signed(flush=True), exp_avg_sq=NonNegative(flush="eps"))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    (beta1, beta2), t = hp.betas, state.step
    p, g = with_weight_decay(p, g, hp)
    m, v = moments(g, state, hp)
    is_adaptive, r = rectifier(beta2, t, 5)
    return p - hp.lr / (1 - beta1**t) * m * where(is_adaptive, r * sqrt(1 - beta2**t) / (sqrt(v) + hp.eps), 1.0)


class RAdam(Optimizer, torch.optim.RAdam):
    """As `torch.optim.RAdam`: Adam that holds back its adaptive rate while that rate's variance is high."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        defaults |= dict(decoupled_weight_decay=decoupled_weight_decay, foreach=foreach, maximize=maximize)
        defaults |= dict(capturable=capturable, differentiable=differentiable)
        super().__init__(params, defaults, fused=fused, **options)
