"""Averaged stochastic gradient descent (Polyak and Juditsky 1992)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, Scalar, Signed, Value, lerp, maximum, rule, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_non_negative
from stepfuse.stateless import step_lists


@rule(step=Count(), eta=Scalar(initial="lr"), mu=Scalar(initial=1.0), ax=Signed(exact=True))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    p = p * (1 - hp.lambd * state.eta) - state.eta * g
    state.ax = where(state.mu == 1, p, lerp(state.ax, p, state.mu))
    state.eta = hp.lr / (1 + hp.lambd * hp.lr * state.step) ** hp.alpha
    state.mu = 1 / maximum(state.step - hp.t0, 1.0)
    return p


class ASGD(Optimizer):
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
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, lambd=lambd, alpha=alpha, weight_decay=weight_decay)
        defaults = {
            "lr": lr,
            "lambd": lambd,
            "alpha": alpha,
            "t0": t0,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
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


def asgd(
    params: list[Tensor],
    grads: list[Tensor],
    axs: list[Tensor],
    mus: list[Tensor],
    etas: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    *,
    lambd: float,
    lr: float | Tensor,
    t0: float,
    alpha: float,
    weight_decay: float,
) -> None:
    """One step of `ASGD` on lists of tensors, in place."""
    state = {"step": state_steps, "eta": etas, "mu": mus, "ax": axs}
    settings = {
        "lr": lr,
        "lambd": lambd,
        "alpha": alpha,
        "t0": t0,
        "weight_decay": weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings)
