"""NAdam (Dozat 2015, Incorporating Nesterov Momentum into Adam)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Scalar, Signed, Value, rule
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import corrected_root, moments, with_weight_decay
from stepfuse.optimizers.checks import check, check_betas, check_non_negative
from stepfuse.options import Options


def momentum(t: Value, hp: Any) -> Value:
    beta1 = hp.betas[0]
    return hp.decay(beta1, t) if hp.decay else beta1 * (1 - 0.5 * 0.96 ** (t * hp.momentum_decay))


@rule(
    {"decay": None, "gradient_weight": "scheduled"},
    step=Count(),
    mu_product=Scalar(initial=1.0),
    exp_avg=Signed(flush=True),
    exp_avg_sq=NonNegative(flush="eps"),
)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    beta1, t = hp.betas[0], state.step
    p, g = with_weight_decay(p, g, hp)
    m, v = moments(g, state, hp)
    mu, mu_next = momentum(t, hp), momentum(t + 1, hp)
    state.mu_product = product = state.mu_product * mu
    c = {"scheduled": 1 - mu, "beta1": 1 - beta1}[hp.gradient_weight]
    ahead = c / (1 - product) * g + mu_next / (1 - product * mu_next) * m
    return p - hp.lr * ahead / (corrected_root(v, state, hp) + hp.eps)


def check_variant(decay: object, gradient_weight: str) -> None:
    check("decay", decay, decay is None or callable(decay), "a function of beta1 and the step number, or None")
    check("gradient_weight", gradient_weight, gradient_weight in ("scheduled", "beta1"), '"scheduled" or "beta1"')


class NAdam(Optimizer, torch.optim.NAdam):
    """As `torch.optim.NAdam`: Adam with Nesterov momentum on a schedule.

    Args:
        decay: the momentum at step t, as `decay(beta1, t)`, in place of the paper's schedule. It is not saved.
        gradient_weight: "beta1" weighs the new gradient by 1 - beta1, not by 1 - momentum.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        decay: Callable[[float, int], float] | None = None,
        gradient_weight: str = "scheduled",
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay)
        check_betas(betas)
        check_variant(decay, gradient_weight)
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        defaults |= dict(momentum_decay=momentum_decay, decoupled_weight_decay=decoupled_weight_decay, decay=decay)
        defaults |= dict(gradient_weight=gradient_weight, foreach=foreach, maximize=maximize, capturable=capturable)
        defaults |= dict(differentiable=differentiable)
        super().__init__(params, defaults, fused=fused, **options)
