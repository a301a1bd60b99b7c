"""Adam and its descendants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepfuse.functional.lists import count_tensors, step_lists
from stepfuse.optimizers.adam import Adam
from stepfuse.optimizers.adamax import Adamax
from stepfuse.optimizers.checks import check
from stepfuse.optimizers.lamb import LAMB
from stepfuse.optimizers.nadam import NAdam, check_variant
from stepfuse.optimizers.radam import RAdam
from stepfuse.optimizers.sparse_adam import SparseAdam


def adam(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor], state_steps: list[Tensor], foreach: bool | None = None, capturable: bool = False,
    differentiable: bool = False, fused: bool | None = None, grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None, has_complex: bool = False, decoupled_weight_decay: bool = False, *, amsgrad: bool,
    beta1: float | Tensor, beta2: float | Tensor, lr: float | Tensor, weight_decay: float, eps: float, maximize: bool,
) -> None:  # fmt: skip
    """One step of `Adam` on lists of tensors, in place."""
    state = dict(step=state_steps, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs, max_exp_avg_sq=max_exp_avg_sqs)
    settings: dict[str, Any] = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
    settings |= dict(decoupled_weight_decay=decoupled_weight_decay, maximize=maximize, differentiable=differentiable)
    step_lists(Adam.rule, params, grads, state, settings, grad_scale, found_inf)


def adamw(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor], state_steps: list[Tensor], foreach: bool | None = None, capturable: bool = False,
    differentiable: bool = False, fused: bool | None = None, grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None, has_complex: bool = False, *, amsgrad: bool, beta1: float | Tensor,
    beta2: float | Tensor, lr: float | Tensor, weight_decay: float, eps: float, maximize: bool,
) -> None:  # fmt: skip
    """One step of `AdamW` on lists of tensors, in place."""
    adam(
        params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps, differentiable=differentiable,
        grad_scale=grad_scale, found_inf=found_inf, decoupled_weight_decay=True, amsgrad=amsgrad, beta1=beta1,
        beta2=beta2, lr=lr, weight_decay=weight_decay, eps=eps, maximize=maximize,
    )  # fmt: skip


def adamax(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_infs: list[Tensor],
    state_steps: list[Tensor], foreach: bool | None = None, maximize: bool = False, differentiable: bool = False,
    capturable: bool = False, has_complex: bool = False, *, eps: float, beta1: float, beta2: float, lr: float | Tensor,
    weight_decay: float,
) -> None:  # fmt: skip
    """One step of `Adamax` on lists of tensors, in place."""
    state = dict(step=state_steps, exp_avg=exp_avgs, exp_inf=exp_infs)
    settings: dict[str, Any] = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, maximize=maximize)
    settings |= dict(differentiable=differentiable)
    step_lists(Adamax.rule, params, grads, state, settings)


def nadam(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    mu_products: list[Tensor], state_steps: list[Tensor], decoupled_weight_decay: bool = False,
    foreach: bool | None = None, capturable: bool = False, differentiable: bool = False, has_complex: bool = False,
    maximize: bool = False, *, beta1: float, beta2: float, lr: float | Tensor, weight_decay: float,
    momentum_decay: float, eps: float, decay: Callable[[float, int], float] | None = None,
    gradient_weight: str = "scheduled",
) -> None:  # fmt: skip
    """One step of `NAdam` on lists of tensors, in place."""
    check_variant(decay, gradient_weight)
    state = dict(step=state_steps, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs, mu_product=mu_products)
    settings: dict[str, Any] = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay)
    settings |= dict(momentum_decay=momentum_decay, decoupled_weight_decay=decoupled_weight_decay, decay=decay)
    settings |= dict(gradient_weight=gradient_weight, maximize=maximize, differentiable=differentiable)
    step_lists(NAdam.rule, params, grads, state, settings)


def radam(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor], decoupled_weight_decay: bool = False, foreach: bool | None = None,
    differentiable: bool = False, capturable: bool = False, has_complex: bool = False, maximize: bool = False, *,
    beta1: float, beta2: float, lr: float | Tensor, weight_decay: float, eps: float,
) -> None:  # fmt: skip
    """One step of `RAdam` on lists of tensors, in place."""
    state = dict(step=state_steps, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs)
    settings: dict[str, Any] = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay)
    settings |= dict(decoupled_weight_decay=decoupled_weight_decay, maximize=maximize, differentiable=differentiable)
    step_lists(RAdam.rule, params, grads, state, settings)


def sparse_adam(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    state_steps: list[int], *, eps: float, beta1: float, beta2: float, lr: float | Tensor, maximize: bool,
    weight_decay: float = 0, differentiable: bool = False,
) -> None:  # fmt: skip
    """One step of `SparseAdam` on lists of tensors, in place. As in torch, the caller has advanced `state_steps`."""
    check("state_steps", state_steps, all(step >= 1 for step in state_steps), "this step's numbers, from 1")
    steps_before = count_tensors((step - 1 for step in state_steps), params)
    state = dict(step=steps_before, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs)
    settings: dict[str, Any] = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, maximize=maximize)
    settings |= dict(differentiable=differentiable)
    step_lists(SparseAdam.rule, params, grads, state, settings)


def lamb(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor], *, lr: float | Tensor, beta1: float, beta2: float, eps: float, weight_decay: float,
    adapt: bool = True, maximize: bool = False, differentiable: bool = False, trust_clip: bool = False,
) -> None:  # fmt: skip
    """One step of `LAMB` on lists of tensors, in place."""
    state = dict(step=state_steps, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs)
    settings: dict[str, Any] = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, adapt=adapt)
    settings |= dict(maximize=maximize, differentiable=differentiable, trust_clip=trust_clip)
    step_lists(LAMB.rule, params, grads, state, settings)
