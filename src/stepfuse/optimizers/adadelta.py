"""Adadelta (Zeiler 2012, arXiv 1212.5701)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Value, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_non_negative
from stepfuse.stateless import step_lists


@rule(step=Count(), square_avg=NonNegative(), acc_delta=NonNegative())
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    state.square_avg = hp.rho * state.square_avg + (1 - hp.rho) * g * g
    delta = g * sqrt((state.acc_delta + hp.eps) / (state.square_avg + hp.eps))
    state.acc_delta = hp.rho * state.acc_delta + (1 - hp.rho) * delta * delta
    return p - hp.lr * delta


class Adadelta(Optimizer):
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
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check("rho", rho, 0 <= rho <= 1, "from 0 to 1")
        defaults = {
            "lr": lr,
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "capturable": capturable,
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


def adadelta(
    params: list[Tensor],
    grads: list[Tensor],
    square_avgs: list[Tensor],
    acc_deltas: list[Tensor],
    state_steps: list[Tensor],
    capturable: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    lr: float | Tensor,
    rho: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None:
    """One step of `Adadelta` on lists of tensors, in place."""
    state = {"step": state_steps, "square_avg": square_avgs, "acc_delta": acc_deltas}
    settings = {
        "lr": lr,
        "rho": rho,
        "eps": eps,
        "weight_decay": weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings)
