"""Adagrad (Duchi, Hazan and Singer 2011)."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Value, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_non_negative
from stepfuse.options import Options


@rule(step=Count(), sum=NonNegative(initial="initial_accumulator_value"))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    state.sum = state.sum + g * g
    return p - hp.lr / (1 + (state.step - 1) * hp.lr_decay) * g / (sqrt(state.sum) + hp.eps)


class Adagrad(Optimizer, torch.optim.Adagrad):
    """As `torch.optim.Adagrad`: steps scaled by the root of all squared gradients so far."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps)
        check_non_negative(initial_accumulator_value=initial_accumulator_value)
        defaults: dict[str, Any] = dict(lr=lr, lr_decay=lr_decay, weight_decay=weight_decay)
        defaults |= dict(initial_accumulator_value=initial_accumulator_value, eps=eps, foreach=foreach)
        defaults |= dict(maximize=maximize, differentiable=differentiable, fused=fused)
        super().__init__(params, defaults, capturable=capturable, **options)
        # As in torch, the state exists from the start.
        self._runtime.allocate(self)

    def share_memory(self) -> None:
        """Move the state to shared memory, for training in several processes at once."""
        for state in self.state.values():
            for tensor in state.values():
                if tensor.dim():
                    tensor.share_memory_()
