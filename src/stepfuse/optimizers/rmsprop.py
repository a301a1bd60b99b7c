"""RMSprop (Tieleman and Hinton 2012), and its centred form (Graves 2013, arXiv 1308.0850)."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check, check_non_negative
from stepfuse.options import Options


# The centred form subtracts two close averages, which narrow formats would turn into noise.
@rule(
    step=Count(),
    square_avg=NonNegative(exact="centered", flush="eps"),
    momentum_buffer=Signed(optional=True, flush=True),
    grad_avg=Signed(optional=True, exact=True, flush=True),
)
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    variance = state.square_avg = hp.alpha * state.square_avg + (1 - hp.alpha) * g * g
    if hp.centered:
        state.grad_avg = hp.alpha * state.grad_avg + (1 - hp.alpha) * g
        variance = variance - state.grad_avg**2
    d = g / (sqrt(variance) + hp.eps)
    if hp.momentum:
        d = state.momentum_buffer = hp.momentum * state.momentum_buffer + d
    return p - hp.lr * d


class RMSprop(Optimizer, torch.optim.RMSprop):
    """As `torch.optim.RMSprop`: steps scaled by the root of an average of squared gradients."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, momentum=momentum, weight_decay=weight_decay)
        check("alpha", alpha, 0 <= alpha <= 1, "from 0 to 1")
        defaults: dict[str, Any] = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
        defaults |= dict(centered=centered, capturable=capturable, foreach=foreach, maximize=maximize)
        defaults |= dict(differentiable=differentiable)
        super().__init__(params, defaults, fused=fused, **options)
