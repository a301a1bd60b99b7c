"""LAMB (You and others 2019, arXiv 1904.00962)."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, norm, rule, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import corrected_root, moments
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import FlagsAndOptions


@rule(step=Count(), exp_avg=Signed(), exp_avg_sq=NonNegative())
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    m, v = moments(g, state, hp)
    d = m / (1 - hp.betas[0] ** state.step) / (corrected_root(v, state, hp) + hp.eps)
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
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, adapt=adapt)
        super().__init__(params, defaults, **options)
