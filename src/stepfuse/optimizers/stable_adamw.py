"""StableAdamW (Wortsman and others 2023, arXiv 2304.13013)."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, Weight, maximum, mean, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import corrected_root, moments
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import FlagsAndOptions


@rule(step=Count(), exp_avg=Signed(flush=True), exp_avg_sq=NonNegative(flush="eps"))
def update(p: Weight, g: Value, state: Any, hp: Any) -> Value:
    m, v = moments(g, state, hp)
    correction = 1 - hp.betas[1] ** state.step
    least = maximum(hp.eps**2 * correction, torch.finfo(p.dtype).tiny)
    surprise = sqrt(mean(g / maximum(least, v) * g) * correction)
    rate = hp.lr / maximum(surprise, 1.0)
    decayed = p * (1 - rate * hp.weight_decay) if hp.weight_decay else p
    return decayed - rate / (1 - hp.betas[0] ** state.step) * m / (corrected_root(v, state, hp) + hp.eps)


class StableAdamW(Optimizer):
    """AdamW that lowers a tensor's rate while its gradient is larger than its second moment expects."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay), **options)
