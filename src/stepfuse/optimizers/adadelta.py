"""Adadelta (Zeiler 2012, arXiv 1212.5701)."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Value, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_non_negative
from stepfuse.options import Options


@rule(step=Count(), square_avg=NonNegative(flush="eps"), acc_delta=NonNegative(flush="eps"))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    state.square_avg = hp.rho * state.square_avg + (1 - hp.rho) * g * g
    delta = g / sqrt(state.square_avg + hp.eps) * sqrt(state.acc_delta + hp.eps)  # one root's ratio could underflow
    state.acc_delta = hp.rho * state.acc_delta + (1 - hp.rho) * delta * delta
    return p - hp.lr * delta


class Adadelta(Optimizer, torch.optim.Adadelta):
    """As `torch.optim.Adadelta`: steps scaled by the ratio of recent updates to recent gradients."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check("rho", rho, 0 <= rho <= 1, "from 0 to 1")
        defaults: dict[str, Any] = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, foreach=foreach)
        defaults |= dict(capturable=capturable, maximize=maximize, differentiable=differentiable)
        super().__init__(params, defaults, fused=fused, **options)
