"""Averaged stochastic gradient descent (Polyak and Juditsky 1992)."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, Scalar, Signed, Value, lerp, maximum, rule, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_non_negative
from stepfuse.options import Options


@rule(step=Count(), eta=Scalar(initial="lr"), mu=Scalar(initial=1.0), ax=Signed(exact=True))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    p = p * (1 - hp.lambd * state.eta) - state.eta * g
    state.ax = where(state.mu == 1, p, lerp(state.ax, p, state.mu))
    state.eta = hp.lr / (1 + hp.lambd * hp.lr * state.step) ** hp.alpha
    state.mu = 1 / maximum(state.step - hp.t0, 1.0)
    return p


class ASGD(Optimizer, torch.optim.ASGD):
    """As `torch.optim.ASGD`: SGD with a decaying rate, whose state `ax` averages the weights from step `t0` on."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, lambd=lambd, alpha=alpha, weight_decay=weight_decay)
        defaults: dict[str, Any] = dict(lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay)
        defaults |= dict(foreach=foreach, maximize=maximize, differentiable=differentiable, capturable=capturable)
        super().__init__(params, defaults, fused=fused, **options)
