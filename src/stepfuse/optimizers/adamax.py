"""Adamax (Kingma and Ba 2014, arXiv 1412.6980, section 7)."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, maximum, rule
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import Options


@rule(step=Count(), exp_avg=Signed(flush=True), exp_inf=NonNegative(flush="eps"))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    beta1, beta2 = hp.betas
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * g
    state.exp_inf = maximum(beta2 * state.exp_inf, abs(g) + hp.eps)
    return p - hp.lr / (1 - beta1**state.step) * (state.exp_avg / state.exp_inf)


class Adamax(Optimizer, torch.optim.Adamax):
    """As `torch.optim.Adamax`: Adam with a decaying maximum in place of the second moment."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach)
        defaults |= dict(maximize=maximize, differentiable=differentiable, capturable=capturable)
        super().__init__(params, defaults, fused=fused, **options)
