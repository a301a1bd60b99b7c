"""Rules that scale the gradient itself by its past squares."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stepfuse.functional.lists import step_lists
from stepfuse.optimizers.adadelta import Adadelta
from stepfuse.optimizers.adafactor import Adafactor
from stepfuse.optimizers.adagrad import Adagrad
from stepfuse.optimizers.rmsprop import RMSprop


def adagrad(
    params: list[Tensor], grads: list[Tensor], state_sums: list[Tensor], state_steps: list[Tensor],
    fused: bool | None = None, grad_scale: Tensor | None = None, found_inf: Tensor | None = None,
    has_sparse_grad: bool = False, foreach: bool | None = None, differentiable: bool = False, has_complex: bool = False,
    *, lr: float | Tensor, weight_decay: float, lr_decay: float, eps: float, maximize: bool,
) -> None:  # fmt: skip
    """One step of `Adagrad` on lists of tensors, in place."""
    state = dict(step=state_steps, sum=state_sums)
    settings: dict[str, Any] = dict(lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay, maximize=maximize)
    settings |= dict(differentiable=differentiable)
    step_lists(Adagrad.rule, params, grads, state, settings, grad_scale, found_inf)


def adadelta(
    params: list[Tensor], grads: list[Tensor], square_avgs: list[Tensor], acc_deltas: list[Tensor],
    state_steps: list[Tensor], capturable: bool = False, foreach: bool | None = None, differentiable: bool = False,
    has_complex: bool = False, *, lr: float | Tensor, rho: float, eps: float, weight_decay: float, maximize: bool,
) -> None:  # fmt: skip
    """One step of `Adadelta` on lists of tensors, in place."""
    state = dict(step=state_steps, square_avg=square_avgs, acc_delta=acc_deltas)
    settings: dict[str, Any] = dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize)
    settings |= dict(differentiable=differentiable)
    step_lists(Adadelta.rule, params, grads, state, settings)


def rmsprop(
    params: list[Tensor], grads: list[Tensor], square_avgs: list[Tensor], grad_avgs: list[Tensor],
    momentum_buffer_list: list[Tensor], state_steps: list[Tensor], foreach: bool | None = None, maximize: bool = False,
    differentiable: bool = False, capturable: bool = False, has_complex: bool = False, *, lr: float | Tensor,
    alpha: float, eps: float, weight_decay: float, momentum: float, centered: bool,
) -> None:  # fmt: skip
    """One step of `RMSprop` on lists of tensors, in place."""
    state = dict(step=state_steps, square_avg=square_avgs, momentum_buffer=momentum_buffer_list, grad_avg=grad_avgs)
    settings: dict[str, Any] = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
    settings |= dict(centered=centered, maximize=maximize, differentiable=differentiable)
    step_lists(RMSprop.rule, params, grads, state, settings)


def adafactor(
    params: list[Tensor], grads: list[Tensor], row_vars: list[Tensor | None], col_vars: list[Tensor | None],
    variances: list[Tensor | None], state_steps: list[Tensor], foreach: bool | None = None,
    grad_scale: Tensor | None = None, found_inf: Tensor | None = None, has_complex: bool = False, *, d: float,
    lr: float | Tensor, beta2_decay: float, weight_decay: float, eps1: float | None, eps2: float, maximize: bool,
) -> None:  # fmt: skip
    """One step of `Adafactor` on lists of tensors, in place."""
    state = dict(step=state_steps, row_var=row_vars, col_var=col_vars, variance=variances)
    settings = dict(lr=lr, beta2_decay=beta2_decay, eps=(eps1, eps2), d=d, weight_decay=weight_decay, maximize=maximize)
    step_lists(Adafactor.rule, params, grads, state, settings, grad_scale, found_inf)
