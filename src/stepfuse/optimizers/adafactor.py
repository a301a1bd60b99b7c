"""Adafactor (Shazeer and Stern 2018, arXiv 1804.04235), in torch's variant."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import (
    Count,
    NonNegative,
    PerColumn,
    PerRow,
    Value,
    Weight,
    lerp,
    maximum,
    mean_square,
    minimum,
    norm,
    numel,
    row_mean,
    rule,
    sqrt,
)
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_non_negative
from stepfuse.options import Options, dtype_of


@rule(step=Count(), row_var=PerRow(), col_var=PerColumn(), variance=NonNegative(dense=True))
def update(p: Weight, g: Value, state: Any, hp: Any) -> Value:
    eps1, eps2 = torch.finfo(p.dtype).eps if hp.eps[0] is None else hp.eps[0], hp.eps[1]
    weight = state.step**hp.beta2_decay
    if p.is_matrix:
        state.row_var = lerp(state.row_var, mean_square(g, -1), weight)
        state.col_var = lerp(state.col_var, mean_square(g, -2), weight)
        # The product of the two averages can overflow where that of their roots does not.
        root = sqrt(state.row_var / maximum(row_mean(state.row_var), eps1)) * sqrt(state.col_var)
    else:
        state.variance = (1 - weight) * state.variance + weight * g * g
        root = sqrt(state.variance)
    u = g / maximum(root, eps1)
    alpha = maximum(norm(p) / sqrt(numel()), eps2) * minimum(hp.lr, 1 / sqrt(state.step))
    return p * (1 - hp.lr * hp.weight_decay) - alpha / maximum(norm(u) / sqrt(numel()) / hp.d, 1.0) * u


class Adafactor(Optimizer, torch.optim.Adafactor):
    """As `torch.optim.Adafactor`: a matrix keeps one second moment per row and per column, not one per element."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay, epsilon1=eps[0] or 0, epsilon2=eps[1])
        check("beta2_decay", beta2_decay, beta2_decay <= 0, "0 or less")
        check("d", d, d >= 1, "1 or more")
        if dtype_of(options.get("state_dtype")) is torch.int8:
            raise ValueError(
                "state_dtype=torch.int8 has no meaning for Adafactor, which keeps no state per element of a matrix"
            )
        defaults: dict[str, Any] = dict(lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay)
        defaults |= dict(foreach=foreach, maximize=maximize)
        super().__init__(params, defaults, differentiable=differentiable, capturable=capturable, fused=fused, **options)
