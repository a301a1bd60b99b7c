"""SparseAdam: Adam on the entries that a sparse gradient stores."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, Weight, rule, slice_mean, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import moments
from stepfuse.optimizers.checks import check, check_betas, check_non_negative
from stepfuse.options import Options


@rule(
    {"weight_decay": 0, "rowwise": False},
    step=Count(saved_as_int=True),
    exp_avg=Signed(flush=True),
    exp_avg_sq=NonNegative(flush="eps", per_slice="rowwise"),
)
def update(p: Weight, g: Value, state: Any, hp: Any) -> Value:
    (beta1, beta2), t = hp.betas, state.step
    kept = p * (1 - hp.lr * hp.weight_decay) if hp.weight_decay else p
    m, v = moments(g, state, hp, slice_mean(g * g) if hp.rowwise and p.is_matrix else None)
    return kept - hp.lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + hp.eps)


class SparseAdam(Optimizer, torch.optim.SparseAdam):
    """As `torch.optim.SparseAdam`. It takes dense gradients too, so one optimizer serves a whole model.

    Args:
        weight_decay: decoupled, and only on the stored entries.
        rowwise: keep one second moment for each slice of the first dimension, which halves the state.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0,
        rowwise: bool = False,
        differentiable: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        check("eps", eps, eps > 0, "above 0")
        defaults = dict(lr=lr, betas=betas, eps=eps, maximize=maximize, weight_decay=weight_decay, rowwise=rowwise)
        super().__init__(
            params, defaults, differentiable=differentiable, foreach=foreach, capturable=capturable, fused=fused,
            **options,
        )  # fmt: skip

    def preinitialize(self) -> None:
        # Any matrix may turn out to be an embedding table.
        self._runtime.preinitialize(self, sparse_too=True)
