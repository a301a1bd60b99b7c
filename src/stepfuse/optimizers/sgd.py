"""Stochastic gradient descent, with classical or Nesterov momentum."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, Signed, Value, rule, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_momentum, check_non_negative
from stepfuse.stateless import count_tensors, step_lists


def with_momentum(d: Value, state: Any, hp: Any) -> Value:
    if not hp.momentum:
        return d
    weight = where(state.step == 1, 1.0, 1 - hp.dampening) if hp.dampening else 1.0
    state.momentum_buffer = hp.momentum * state.momentum_buffer + weight * d
    return d + hp.momentum * state.momentum_buffer if hp.nesterov else state.momentum_buffer


@rule(step=Count(optional=True), momentum_buffer=Signed(optional=True, dense=True))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    return p - hp.lr * with_momentum(g, state, hp)


def buffer_state(params: list[Tensor], buffers: list[Tensor | None], dampening: float) -> dict[str, Any]:
    """The state of a functional form. A buffer that is None is at its first step, which dampening spares."""
    steps = count_tensors((buffer is not None for buffer in buffers), params) if dampening else ()
    return {"step": steps, "momentum_buffer": buffers}


class SGD(Optimizer):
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
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay)
        check_momentum(momentum, dampening, nesterov)
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(
            params,
            defaults,
            capturable=capturable,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            state_dtype=state_dtype,
            master_bits=master_bits,
        )


def sgd(
    params: list[Tensor],
    d_p_list: list[Tensor],
    momentum_buffer_list: list[Tensor | None],
    has_sparse_grad: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    differentiable: bool = False,
) -> None:
    """One step of `SGD` on lists of tensors, in place. It fills in the buffers that are None."""
    state = buffer_state(params, momentum_buffer_list, dampening)
    settings = {
        "lr": lr,
        "momentum": momentum,
        "dampening": dampening,
        "weight_decay": weight_decay,
        "nesterov": nesterov,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, d_p_list, state, settings, grad_scale, found_inf)
