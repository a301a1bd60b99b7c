"""Adam (Kingma and Ba 2014, arXiv 1412.6980), with AMSGrad and decoupled weight decay."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, maximum, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.stateless import step_lists


def with_weight_decay(p: Value, g: Value, hp: Any) -> tuple[Value, Value]:
    """Decay acts on the weight if it is decoupled, and through the gradient if not."""
    if hp.weight_decay and hp.decoupled_weight_decay:
        p = p * (1 - hp.lr * hp.weight_decay)
    elif hp.weight_decay:
        g = g + hp.weight_decay * p
    return p, g


def moments(g: Value, state: Any, hp: Any) -> tuple[Value, Value]:
    """Advance the averages of the gradient and of its square."""
    beta1, beta2 = hp.betas
    state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * g
    state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
    return state.exp_avg, state.exp_avg_sq


@rule(step=Count(), exp_avg=Signed(), exp_avg_sq=NonNegative(), max_exp_avg_sq=NonNegative(optional=True))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    beta1, beta2 = hp.betas
    p, g = with_weight_decay(p, g, hp)
    m, v = moments(g, state, hp)
    if hp.amsgrad:
        v = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, v)
    return p - hp.lr / (1 - beta1**state.step) * m / (sqrt(v / (1 - beta2**state.step)) + hp.eps)


class Adam(Optimizer):
    """As `torch.optim.Adam`: averages of the gradient and its square, corrected for their start at zero."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        if not any(all(isinstance(beta, kind) for beta in betas) for kind in (float, Tensor)):
            raise ValueError("betas must be either both floats or both Tensors")
        for name, value in (("lr", lr), ("betas[0]", betas[0])):
            if isinstance(value, Tensor) and foreach and not capturable:
                raise ValueError(f"{name} as a Tensor is not supported for capturable=False and foreach=True")
        betas = betas[0], betas[1]
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(
            params,
            defaults,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            state_dtype=state_dtype,
            master_bits=master_bits,
        )


def adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    decoupled_weight_decay: bool = False,
    *,
    amsgrad: bool,
    beta1: float | Tensor,
    beta2: float | Tensor,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """One step of `Adam` on lists of tensors, in place."""
    state = {"step": state_steps, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs, "max_exp_avg_sq": max_exp_avg_sqs}
    settings = {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "amsgrad": amsgrad,
        "decoupled_weight_decay": decoupled_weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings, grad_scale, found_inf)
