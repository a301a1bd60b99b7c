"""Stochastic gradient descent, with classical or Nesterov momentum."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.graph.vocabulary import is_first
from stepfuse.ops import Count, Signed, Value, rule, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_momentum, check_non_negative
from stepfuse.options import Options

# The count exists only under dampening, which spares the first step. Negative zeros show what has not been used yet.
MOMENTUM_STATE = dict(
    step=Count(-0.0, optional=True), momentum_buffer=Signed(-0.0, optional=True, dense=True, flush=True)
)


def with_momentum(d: Value, state: Any, hp: Any) -> Value:
    if not hp.momentum:
        return d
    weight = where(is_first(state.step) & (state.momentum_buffer == 0), 1.0, 1 - hp.dampening) if hp.dampening else 1.0
    state.momentum_buffer = hp.momentum * state.momentum_buffer + weight * d
    return d + hp.momentum * state.momentum_buffer if hp.nesterov else state.momentum_buffer


@rule(**MOMENTUM_STATE)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    return p - hp.lr * with_momentum(g, state, hp)


class SGD(Optimizer, torch.optim.SGD):
    """As `torch.optim.SGD`."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay)
        check_momentum(momentum, dampening, nesterov)
        defaults: dict[str, Any] = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        defaults |= dict(nesterov=nesterov, maximize=maximize, foreach=foreach, differentiable=differentiable)
        defaults |= dict(fused=fused)
        super().__init__(params, defaults, capturable=capturable, **options)
