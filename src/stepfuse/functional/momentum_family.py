"""Rules without a second moment."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stepfuse.functional.lists import count_tensors, step_lists
from stepfuse.optimizers.asgd import ASGD
from stepfuse.optimizers.lars import LARS, check_denominator
from stepfuse.optimizers.lion import Lion
from stepfuse.optimizers.muon import Muon, check_iteration
from stepfuse.optimizers.newton_schulz import Coefficients, ambiguity
from stepfuse.optimizers.rprop import Rprop
from stepfuse.optimizers.sgd import SGD


def _buffer_state(params: list[Tensor], buffers: list[Tensor | None], dampening: float) -> dict[str, Any]:
    """The state of a functional form. A buffer that is None is at its first step, which dampening spares."""
    steps = count_tensors((-0.0 if buffer is None else 1.0 for buffer in buffers), params) if dampening else ()
    return {"step": steps, "momentum_buffer": buffers}


def sgd(
    params: list[Tensor], d_p_list: list[Tensor], momentum_buffer_list: list[Tensor | None],
    has_sparse_grad: bool = False, foreach: bool | None = None, fused: bool | None = None,
    grad_scale: Tensor | None = None, found_inf: Tensor | None = None, *, weight_decay: float, momentum: float,
    lr: float | Tensor, dampening: float, nesterov: bool, maximize: bool, differentiable: bool = False,
) -> None:  # fmt: skip
    """One step of `SGD` on lists of tensors, in place. It fills in the buffers that are None."""
    state = _buffer_state(params, momentum_buffer_list, dampening)
    settings: dict[str, Any] = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
    settings |= dict(nesterov=nesterov, maximize=maximize, differentiable=differentiable)
    step_lists(SGD.rule, params, d_p_list, state, settings, grad_scale, found_inf)


def asgd(
    params: list[Tensor], grads: list[Tensor], axs: list[Tensor], mus: list[Tensor], etas: list[Tensor],
    state_steps: list[Tensor], foreach: bool | None = None, maximize: bool = False, differentiable: bool = False,
    capturable: bool = False, has_complex: bool = False, *, lambd: float, lr: float | Tensor, t0: float, alpha: float,
    weight_decay: float,
) -> None:  # fmt: skip
    """One step of `ASGD` on lists of tensors, in place."""
    state = dict(step=state_steps, eta=etas, mu=mus, ax=axs)
    settings: dict[str, Any] = dict(lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay)
    settings |= dict(maximize=maximize, differentiable=differentiable)
    step_lists(ASGD.rule, params, grads, state, settings)


def lars(
    params: list[Tensor], grads: list[Tensor], momentum_buffer_list: list[Tensor | None], *, lr: float | Tensor,
    momentum: float, dampening: float, weight_decay: float, nesterov: bool, trust_coefficient: float, eps: float,
    maximize: bool, differentiable: bool = False, adapt: bool = True, trust_clip: bool = False,
    denominator: str = "sum", lr_in_momentum: bool = False,
) -> None:  # fmt: skip
    """One step of `LARS` on lists of tensors, in place. It fills in the buffers that are None."""
    check_denominator(denominator)
    state = _buffer_state(params, momentum_buffer_list, dampening)
    settings: dict[str, Any] = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
    settings |= dict(nesterov=nesterov, trust_coefficient=trust_coefficient, eps=eps, adapt=adapt)
    settings |= dict(trust_clip=trust_clip, denominator=denominator, lr_in_momentum=lr_in_momentum, maximize=maximize)
    settings |= dict(differentiable=differentiable)
    step_lists(LARS.rule, params, grads, state, settings)


def lion(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], *, lr: float | Tensor, beta1: float,
    beta2: float, weight_decay: float, maximize: bool = False, differentiable: bool = False,
) -> None:  # fmt: skip
    """One step of `Lion` on lists of tensors, in place."""
    state = dict(exp_avg=exp_avgs)
    settings: dict[str, Any] = dict(lr=lr, betas=(beta1, beta2), weight_decay=weight_decay, maximize=maximize)
    settings |= dict(differentiable=differentiable)
    step_lists(Lion.rule, params, grads, state, settings)


def rprop(
    params: list[Tensor], grads: list[Tensor], prevs: list[Tensor], step_sizes: list[Tensor], state_steps: list[Tensor],
    foreach: bool | None = None, capturable: bool = False, maximize: bool = False, differentiable: bool = False,
    has_complex: bool = False, *, step_size_min: float, step_size_max: float, etaminus: float, etaplus: float,
) -> None:  # fmt: skip
    """One step of `Rprop` on lists of tensors, in place."""
    state = dict(step=state_steps, prev=prevs, step_size=step_sizes)
    settings: dict[str, Any] = dict(etas=(etaminus, etaplus), step_sizes=(step_size_min, step_size_max))
    settings |= dict(maximize=maximize, differentiable=differentiable)
    step_lists(Rprop.rule, params, grads, state, settings)


def muon(
    params: list[Tensor], grads: list[Tensor], muon_momentum_bufs: list[Tensor], *, foreach: bool | None = None,
    lr: float | Tensor, weight_decay: float, momentum: float, nesterov: bool,
    ns_coefficients: Coefficients, ns_steps: int, eps: float, adjust_lr_fn: str | None, has_complex: bool,
    maximize: bool = False, differentiable: bool = False, stacked: bool | None = None,
) -> None:  # fmt: skip
    """One step of `Muon` on lists of tensors, in place."""
    settings: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov)
    settings |= dict(ns_coefficients=ns_coefficients, ns_steps=ns_steps, eps=eps, adjust_lr_fn=adjust_lr_fn)
    settings |= dict(stacked=stacked, maximize=maximize, differentiable=differentiable)
    check_iteration(settings)
    for index, param in enumerate(params):
        if param.dim() < 2:
            raise ValueError(f"params[{index}]: Muon takes matrices, and its shape is {tuple(param.shape)}")
        if cause := ambiguity(param.shape, stacked):
            raise ValueError(f"params[{index}]: {cause}")
    step_lists(Muon.rule, params, grads, dict(momentum_buffer=muon_momentum_bufs), settings)
