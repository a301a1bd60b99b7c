"""Rprop (Riedmiller and Braun 1993)."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, clamp, rule, sign, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_non_negative
from stepfuse.options import Options


@rule(step=Count(), prev=Signed(), step_size=NonNegative(initial="lr", exact=True))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    shrink, grow = hp.etas
    agreement = sign(g) * state.prev  # two tiny gradients would multiply to zero
    factor = where(agreement > 0, grow, where(agreement < 0, shrink, 1.0))
    state.step_size = clamp(state.step_size * factor, *hp.step_sizes)
    state.prev = where(agreement < 0, 0.0, g)
    return p - sign(state.prev) * state.step_size


class Rprop(Optimizer, torch.optim.Rprop):
    """As `torch.optim.Rprop`: a step size per element, which grows while the gradient keeps its sign."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr)
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(
                f"Invalid eta values: {etas[0]}, {etas[1]} (etas must be one between 0 and 1, then one above 1)"
            )
        check("step_sizes", step_sizes, 0 <= step_sizes[0] <= step_sizes[1], "a lower and an upper limit, from 0")
        defaults: dict[str, Any] = dict(lr=lr, etas=etas, step_sizes=step_sizes, capturable=capturable, foreach=foreach)
        defaults |= dict(maximize=maximize, differentiable=differentiable)
        super().__init__(params, defaults, fused=fused, **options)
