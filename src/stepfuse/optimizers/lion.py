"""Lion (Chen and others 2023, arXiv 2302.06675)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Signed, Value, rule, sign
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.stateless import step_lists


@rule(exp_avg=Signed())
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    beta1, beta2 = hp.betas
    if hp.weight_decay:
        p = p * (1 - hp.lr * hp.weight_decay)
    direction = sign(beta1 * state.exp_avg + (1 - beta1) * g)
    state.exp_avg = beta2 * state.exp_avg + (1 - beta2) * g
    return p - hp.lr * direction


class Lion(Optimizer):
    """Steps of one size, along the sign of a blend of gradient and momentum. Weight decay is decoupled."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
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
        check_non_negative(lr=lr, weight_decay=weight_decay)
        check_betas(betas)
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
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


def lion(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    maximize: bool = False,
    differentiable: bool = False,
) -> None:
    """One step of `Lion` on lists of tensors, in place."""
    state = {"exp_avg": exp_avgs}
    settings = {
        "lr": lr,
        "betas": (beta1, beta2),
        "weight_decay": weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings)
