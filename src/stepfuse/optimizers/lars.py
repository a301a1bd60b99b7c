"""LARS (You, Gitman and Ginsburg 2017, arXiv 1708.03888)."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Value, norm, rule, where
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_momentum, check_non_negative
from stepfuse.optimizers.sgd import MOMENTUM_STATE, with_momentum
from stepfuse.options import FlagsAndOptions


def trust_ratio(p: Value, g: Value, d: Value, hp: Any) -> Value:
    pull, scale = {"sum": (norm(g), norm(g) + hp.weight_decay * norm(p)), "update": (norm(d), norm(d))}[hp.denominator]
    q = where((norm(p) == 0) | (pull == 0), 1.0, hp.trust_coefficient * norm(p) / (scale + hp.eps))
    return where(q < hp.lr, q / hp.lr, 1.0) if hp.trust_clip else q


@rule(**MOMENTUM_STATE)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    d = g + hp.weight_decay * p if hp.weight_decay else g
    if hp.adapt:
        d = trust_ratio(p, g, d, hp) * d
    if hp.lr_in_momentum:
        return p - with_momentum(hp.lr * d, state, hp)
    return p - hp.lr * with_momentum(d, state, hp)


def check_denominator(denominator: str) -> None:
    check("denominator", denominator, denominator in ("sum", "update"), '"sum" or "update"')


class LARS(Optimizer):
    """SGD whose step for each tensor is scaled by the ratio of its norm to its gradient's.

    Args:
        trust_coefficient: that ratio's factor.
        adapt: false gives plain SGD, as is usual for biases and norms. Such groups need a learning rate of their own.
        trust_clip: never let the ratio raise the learning rate (LARC).
        denominator: "sum" adds the norms of the gradient and of the decay; "update" takes the norm of their sum.
        lr_in_momentum: scale by the learning rate before the momentum, as the paper does.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        trust_coefficient: float = 1e-3,
        eps: float = 1e-8,
        adapt: bool = True,
        trust_clip: bool = False,
        denominator: str = "sum",
        lr_in_momentum: bool = False,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay, trust_coefficient=trust_coefficient, eps=eps)
        check_momentum(momentum, dampening, nesterov)
        check_denominator(denominator)
        defaults: dict[str, Any] = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        defaults |= dict(nesterov=nesterov, trust_coefficient=trust_coefficient, eps=eps, adapt=adapt)
        defaults |= dict(trust_clip=trust_clip, denominator=denominator, lr_in_momentum=lr_in_momentum)
        defaults |= {key: options.get(key, False) for key in ("maximize", "differentiable")}  # in every group, as SGD's
        super().__init__(params, defaults, **options)
