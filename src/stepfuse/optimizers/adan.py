"""Adan (Xie and others 2022, arXiv 2208.06677)."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import FlagsAndOptions


@rule(
    step=Count(),
    exp_avg=Signed(flush=True),
    exp_avg_diff=Signed(flush=True),
    exp_avg_sq=NonNegative(flush="eps"),
    last_grad=Signed(),
)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    (beta1, beta2, beta3), t = hp.betas, state.step
    change, state.last_grad = (t > 1) * (g - state.last_grad), g
    ahead = g + beta2 * change
    m = state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * g
    d = state.exp_avg_diff = beta2 * state.exp_avg_diff + (1 - beta2) * change
    n = state.exp_avg_sq = beta3 * state.exp_avg_sq + (1 - beta3) * ahead * ahead
    u = (hp.lr / (1 - beta1**t) * m + hp.lr * beta2 / (1 - beta2**t) * d) / (sqrt(n) / sqrt(1 - beta3**t) + hp.eps)
    if not hp.weight_decay:
        return p - u
    return p * (1 - hp.lr * hp.weight_decay) - u if hp.no_prox else (p - u) / (1 + hp.lr * hp.weight_decay)


class Adan(Optimizer):
    """Adam with Nesterov's look ahead, estimated from how the gradient changes between steps.

    Args:
        betas: the decays of the averages of the gradient, of its change and of the squares.
        no_prox: decay the weights before the step, as AdamW does, and not by a division after it.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        no_prox: bool = False,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas, 3)
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, no_prox=no_prox)
        super().__init__(params, defaults, **options)
