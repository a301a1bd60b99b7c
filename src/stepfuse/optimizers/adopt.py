"""ADOPT (Taniguchi and others 2024, arXiv 2411.02853)."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from stepfuse.ops import Count, NonNegative, Signed, Value, clamp, maximum, rule, sqrt, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import FlagsAndOptions


@rule(step=Count(), exp_avg=Signed(flush=True), exp_avg_sq=NonNegative(flush="eps"))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    moves = state.step > 1  # the first step only measures the gradient
    beta1, beta2, lr = where(moves, hp.betas[0], 1.0), moves * hp.betas[1], moves * hp.lr
    if hp.weight_decay:
        p, g = (p * (1 - lr * hp.weight_decay), g) if hp.decouple else (p, g + hp.weight_decay * p)
    u = g / maximum(where(moves, hp.eps, 1.0), sqrt(state.exp_avg_sq))
    if hp.clip_exp is not None:
        limit = (state.step - 1) ** hp.clip_exp
        u = clamp(u, -limit, limit)
    state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * u
    state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * g * g
    return p - lr * state.exp_avg


class ADOPT(Optimizer):
    """Adam that divides each gradient by the root of the earlier ones' squares, and averages afterwards.

    Args:
        clip_exp: limit that quotient at step t to (t - 1) ** clip_exp. None sets no limit.
        decouple: weight decay acts on the weights, not on the gradient.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-6,
        clip_exp: float | None = 0.25,
        weight_decay: float = 0,
        decouple: bool = False,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, clip_exp=clip_exp or 0, weight_decay=weight_decay)
        check_betas(betas)
        defaults = dict(lr=lr, betas=betas, eps=eps, clip_exp=clip_exp, weight_decay=weight_decay, decouple=decouple)
        super().__init__(params, defaults, **options)

    def convert_checkpoint(self, saved: StateDict) -> StateDict:
        """timm's state is the same, and it spells one key differently."""
        groups = [
            {"decouple" if key == "decoupled" else key: each[key] for key in each} for each in saved["param_groups"]
        ]
        return saved | {"param_groups": groups}
