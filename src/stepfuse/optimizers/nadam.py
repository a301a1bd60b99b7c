"""NAdam (Dozat 2015, Incorporating Nesterov Momentum into Adam)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Scalar, Signed, Value, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import moments, with_weight_decay
from stepfuse.optimizers.checks import check, check_betas, check_non_negative
from stepfuse.stateless import step_lists


def momentum(t: Value, hp: Any) -> Value:
    beta1 = hp.betas[0]
    return hp.decay(beta1, t) if hp.decay else beta1 * (1 - 0.5 * 0.96 ** (t * hp.momentum_decay))


@rule(
    {"decay": None, "gradient_weight": "scheduled"},
    step=Count(),
    mu_product=Scalar(initial=1.0),
    exp_avg=Signed(),
    exp_avg_sq=NonNegative(),
)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    (beta1, beta2), t = hp.betas, state.step
    p, g = with_weight_decay(p, g, hp)
    m, v = moments(g, state, hp)
    mu, mu_next = momentum(t, hp), momentum(t + 1, hp)
    state.mu_product = product = state.mu_product * mu
    c = {"scheduled": 1 - mu, "beta1": 1 - beta1}[hp.gradient_weight]
    ahead = c / (1 - product) * g + mu_next / (1 - product * mu_next) * m
    return p - hp.lr * ahead / (sqrt(v / (1 - beta2**t)) + hp.eps)


def _check_variant(decay: object, gradient_weight: str) -> None:
    check("decay", decay, decay is None or callable(decay), "a function of beta1 and the step number, or None")
    check("gradient_weight", gradient_weight, gradient_weight in ("scheduled", "beta1"), '"scheduled" or "beta1"')


class NAdam(Optimizer):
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
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay)
        check_betas(betas)
        _check_variant(decay, gradient_weight)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "decay": decay,
            "gradient_weight": gradient_weight,
        }
        super().__init__(
            params,
            defaults,
            fused=fused,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            state_dtype=state_dtype,
            master_bits=master_bits,
        )


def nadam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    mu_products: list[Tensor],
    state_steps: list[Tensor],
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    has_complex: bool = False,
    maximize: bool = False,
    *,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    weight_decay: float,
    momentum_decay: float,
    eps: float,
    decay: Callable[[float, int], float] | None = None,
    gradient_weight: str = "scheduled",
) -> None:
    """One step of `NAdam` on lists of tensors, in place."""
    _check_variant(decay, gradient_weight)
    state = {"step": state_steps, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs, "mu_product": mu_products}
    settings = {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "momentum_decay": momentum_decay,
        "decoupled_weight_decay": decoupled_weight_decay,
        "decay": decay,
        "gradient_weight": gradient_weight,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings)
