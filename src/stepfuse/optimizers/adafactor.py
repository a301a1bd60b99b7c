"""Adafactor (Shazeer and Stern 2018, arXiv 1804.04235), in torch's variant."""

from __future__ import annotations

from typing import Any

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
from stepfuse.stateless import step_lists


@rule(step=Count(), row_var=PerRow(), col_var=PerColumn(), variance=NonNegative(dense=True))
def update(p: Weight, g: Value, state: Any, hp: Any) -> Value:
    eps1, eps2 = torch.finfo(p.dtype).eps if hp.eps[0] is None else hp.eps[0], hp.eps[1]
    weight = state.step**hp.beta2_decay
    if p.is_matrix:
        state.row_var = lerp(state.row_var, mean_square(g, -1), weight)
        state.col_var = lerp(state.col_var, mean_square(g, -2), weight)
        v = state.row_var / maximum(row_mean(state.row_var), eps1) * state.col_var
    else:
        v = state.variance = lerp(state.variance, g * g, weight)
    u = g / sqrt(maximum(v, eps1 * eps1))
    alpha = maximum(norm(p) / sqrt(numel()), eps2) * minimum(hp.lr, 1 / sqrt(state.step))
    return p * (1 - hp.lr * hp.weight_decay) - alpha / maximum(norm(u) / sqrt(numel()) / hp.d, 1.0) * u


class Adafactor(Optimizer):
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
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay, epsilon1=eps[0] or 0, epsilon2=eps[1])
        check("beta2_decay", beta2_decay, beta2_decay <= 0, "0 or less")
        check("d", d, d >= 1, "1 or more")
        if state_dtype is torch.int8:
            raise ValueError(
                "state_dtype=torch.int8 has no meaning for Adafactor, which keeps no state per element of a matrix"
            )
        defaults = {
            "lr": lr,
            "beta2_decay": beta2_decay,
            "eps": eps,
            "d": d,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
        }
        super().__init__(
            params,
            defaults,
            differentiable=differentiable,
            capturable=capturable,
            fused=fused,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            state_dtype=state_dtype,
            master_bits=master_bits,
        )


def adafactor(
    params: list[Tensor],
    grads: list[Tensor],
    row_vars: list[Tensor | None],
    col_vars: list[Tensor | None],
    variances: list[Tensor | None],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    *,
    d: float,
    lr: float | Tensor,
    beta2_decay: float,
    weight_decay: float,
    eps1: float | None,
    eps2: float,
    maximize: bool,
) -> None:
    """One step of `Adafactor` on lists of tensors, in place."""
    state = {"step": state_steps, "row_var": row_vars, "col_var": col_vars, "variance": variances}
    settings = {
        "lr": lr,
        "beta2_decay": beta2_decay,
        "eps": (eps1, eps2),
        "d": d,
        "weight_decay": weight_decay,
        "maximize": maximize,
    }
    step_lists(update, params, grads, state, settings, grad_scale, found_inf)
