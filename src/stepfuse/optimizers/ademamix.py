"""AdEMAMix (Pagliardini, Ablin and Grangier 2024, arXiv 2409.03137)."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, exp, log, minimum, rule, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import corrected_root, moments
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import FlagsAndOptions


@rule(step=Count(), exp_avg=Signed(flush=True), exp_avg_sq=NonNegative(flush="eps"), exp_avg_slow=Signed(flush=True))
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    (beta1, _, beta3), t = hp.betas, state.step
    alpha = hp.alpha * minimum(t / hp.alpha_warmup, 1.0) if hp.alpha_warmup else hp.alpha
    if hp.beta3_warmup:
        k = t / hp.beta3_warmup
        beta3 = where(k < 1, exp(1 / ((1 - k) / log(beta1) + k / log(beta3))), beta3)
    if hp.weight_decay:
        p = p * (1 - hp.lr * hp.weight_decay)
    m, v = moments(g, state, hp)
    slow = state.exp_avg_slow = beta3 * state.exp_avg_slow + (1 - beta3) * g
    return p - (hp.lr / (1 - beta1**t) * m + hp.lr * alpha * slow) / (corrected_root(v, state, hp) + hp.eps)


class AdEMAMix(Optimizer):
    """AdamW with a second, much slower average of the gradient.

    Args:
        betas: the decays of the fast average, of the squares and of the slow average.
        alpha: the slow average's weight.
        beta3_warmup: the steps over which the slow average's half-life grows from the fast one's.
        alpha_warmup: the steps over which its weight grows from zero.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay)
        check_non_negative(beta3_warmup=beta3_warmup or 0, alpha_warmup=alpha_warmup or 0)
        check_betas(betas, 3)
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, alpha=alpha, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults | dict(beta3_warmup=beta3_warmup, alpha_warmup=alpha_warmup), **options)
