"""CAME (Luo and others 2023, arXiv 2307.02047)."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import (
    NonNegative,
    PerColumn,
    PerRow,
    Signed,
    Value,
    Weight,
    maximum,
    mean,
    norm,
    numel,
    row_mean,
    rule,
    sqrt,
)
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_betas, check_non_negative, check_positive
from stepfuse.options import FlagsAndOptions


def over_factored_root(x: Value, y: Value, beta: Value, eps: Value, state: Any, name: str) -> Value:
    """Advance the averages of y² along rows and columns, and divide `x` by the root of the matrix that they imply."""
    squares = (1 - beta) * y * y
    row = beta * getattr(state, f"{name}_row") + (mean(squares, -1) + (1 - beta) * eps)
    column = beta * getattr(state, f"{name}_col") + (mean(squares, -2) + (1 - beta) * eps)
    setattr(state, f"{name}_row", row)
    setattr(state, f"{name}_col", column)
    return x * (sqrt(row_mean(row)) / sqrt(row)) * (1 / sqrt(column))


@rule(
    exp_avg=Signed(flush=True),
    exp_avg_sq=NonNegative(),
    exp_avg_sq_row=PerRow(),
    exp_avg_sq_col=PerColumn(),
    exp_avg_res_row=PerRow(),
    exp_avg_res_col=PerColumn(),
)
def update(p: Weight, g: Value, state: Any, hp: Any) -> Value:
    (beta1, beta2, beta3), (eps1, eps2) = hp.betas, hp.eps
    if p.is_matrix:
        u = over_factored_root(g, g, beta2, eps1, state, "exp_avg_sq")
    else:
        state.exp_avg_sq = beta2 * state.exp_avg_sq + ((1 - beta2) * g * g + (1 - beta2) * eps1)
        u = g / sqrt(state.exp_avg_sq)
    u = u / maximum(norm(u) / sqrt(numel()) / hp.clip_threshold, 1.0)
    m = state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * u
    decayed = p * (1 - hp.lr * hp.weight_decay) if hp.weight_decay else p
    return decayed - hp.lr * (over_factored_root(m, u - m, beta3, eps2, state, "exp_avg_res") if p.is_matrix else m)


class CAME(Optimizer):
    """Adafactor with momentum, whose steps shrink where the update strays from that momentum.

    Args:
        eps: what is added to the squares of the gradient, and to those of the straying.
        clip_threshold: the largest root mean square of a tensor's normalised gradient.
        betas: the decays of the momentum, of the gradient's squares and of the straying's.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check("eps", eps, hasattr(eps, "__len__") and len(eps) == 2, "2 numbers")
        check_non_negative(lr=lr, weight_decay=weight_decay, eps=min(eps))
        check_positive(clip_threshold=clip_threshold)
        check_betas(betas, 3)
        defaults = dict(lr=lr, eps=eps, clip_threshold=clip_threshold, betas=betas, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)
