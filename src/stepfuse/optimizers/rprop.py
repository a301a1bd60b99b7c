"""Rprop (Riedmiller and Braun 1993)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, clamp, rule, sign, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_non_negative
from stepfuse.stateless import step_lists


@rule(step=Count(), prev=Signed(), step_size=NonNegative(initial="lr", exact=True))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    shrink, grow = hp.etas
    agreement = g * state.prev
    factor = where(agreement > 0, grow, where(agreement < 0, shrink, 1.0))
    state.step_size = clamp(state.step_size * factor, *hp.step_sizes)
    state.prev = where(agreement < 0, 0.0, g)
    return p - sign(state.prev) * state.step_size


class Rprop(Optimizer):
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
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr)
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(
                f"Invalid eta values: {etas[0]}, {etas[1]} (etas must be one between 0 and 1, then one above 1)"
            )
        check("step_sizes", step_sizes, 0 <= step_sizes[0] <= step_sizes[1], "a lower and an upper limit, from 0")
        defaults = {
            "lr": lr,
            "etas": etas,
            "step_sizes": step_sizes,
            "capturable": capturable,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(
            params,
            defaults,
            fused=fused,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            state_dtype=state_dtype,
            master_bits=master_bits,
        )


def rprop(
    params: list[Tensor],
    grads: list[Tensor],
    prevs: list[Tensor],
    step_sizes: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    maximize: bool = False,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    step_size_min: float,
    step_size_max: float,
    etaminus: float,
    etaplus: float,
) -> None:
    """One step of `Rprop` on lists of tensors, in place."""
    state = {"step": state_steps, "prev": prevs, "step_size": step_sizes}
    settings = {
        "etas": (etaminus, etaplus),
        "step_sizes": (step_size_min, step_size_max),
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings)
