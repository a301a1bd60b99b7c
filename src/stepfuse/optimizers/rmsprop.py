"""RMSprop (Tieleman and Hinton 2012), and its centred form (Graves 2013, arXiv 1308.0850)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_non_negative
from stepfuse.stateless import step_lists


# The centred form subtracts two close averages, which narrow formats would turn into noise.
@rule(
    step=Count(),
    square_avg=NonNegative(exact="centered"),
    momentum_buffer=Signed(optional=True),
    grad_avg=Signed(optional=True, exact=True),
)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    variance = state.square_avg = hp.alpha * state.square_avg + (1 - hp.alpha) * g * g
    if hp.centered:
        state.grad_avg = hp.alpha * state.grad_avg + (1 - hp.alpha) * g
        variance = variance - state.grad_avg**2
    d = g / (sqrt(variance) + hp.eps)
    if hp.momentum:
        d = state.momentum_buffer = hp.momentum * state.momentum_buffer + d
    return p - hp.lr * d


class RMSprop(Optimizer):
    """As `torch.optim.RMSprop`: steps scaled by the root of an average of squared gradients."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, eps=eps, momentum=momentum, weight_decay=weight_decay)
        check("alpha", alpha, 0 <= alpha <= 1, "from 0 to 1")
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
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


def rmsprop(
    params: list[Tensor],
    grads: list[Tensor],
    square_avgs: list[Tensor],
    grad_avgs: list[Tensor],
    momentum_buffer_list: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    *,
    lr: float | Tensor,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    centered: bool,
) -> None:
    """One step of `RMSprop` on lists of tensors, in place."""
    state = {
        "step": state_steps,
        "square_avg": square_avgs,
        "momentum_buffer": momentum_buffer_list,
        "grad_avg": grad_avgs,
    }
    settings = {
        "lr": lr,
        "alpha": alpha,
        "eps": eps,
        "weight_decay": weight_decay,
        "momentum": momentum,
        "centered": centered,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings)
