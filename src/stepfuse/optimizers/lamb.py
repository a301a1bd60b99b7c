"""LAMB (You and others 2019, arXiv 1904.00962)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, norm, rule, sqrt, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import moments
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.stateless import step_lists


@rule(step=Count(), exp_avg=Signed(), exp_avg_sq=NonNegative())
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    (beta1, beta2), t = hp.betas, state.step
    m, v = moments(g, state, hp)
    d = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + hp.eps)
    if hp.weight_decay:
        d = d + hp.weight_decay * p
    q = where((norm(p) == 0) | (norm(d) == 0), 1.0, norm(p) / norm(d)) if hp.adapt else 1.0
    return p - hp.lr * q * d


class LAMB(Optimizer):
    """AdamW whose step for each tensor is scaled to that tensor's norm.

    Args:
        adapt: false gives plain AdamW, as is usual for biases and norms.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        adapt: bool = True,
        maximize: bool = False,
        differentiable: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "adapt": adapt}
        super().__init__(
            params,
            defaults,
            maximize=maximize,
            differentiable=differentiable,
            foreach=foreach,
            capturable=capturable,
            fused=fused,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            state_dtype=state_dtype,
            master_bits=master_bits,
        )


def lamb(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    adapt: bool = True,
    maximize: bool = False,
    differentiable: bool = False,
) -> None:
    """One step of `LAMB` on lists of tensors, in place."""
    state = {"step": state_steps, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    settings = {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "adapt": adapt,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings)
