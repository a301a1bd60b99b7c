"""Lion (Chen and others 2023, arXiv 2302.06675)."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Signed, Value, rule, sign
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_betas, check_non_negative
from stepfuse.options import FlagsAndOptions


@rule(exp_avg=Signed())
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    beta1, beta2 = hp.betas
    if hp.weight_decay:
        p = p * (1 - hp.lr * hp.weight_decay)
    direction = sign(beta1 * state.exp_avg + (1 - beta1) * g)
    state.exp_avg = beta2 * state.exp_avg + (1 - beta2) * g
    return p - hp.lr * direction


class Lion(Optimizer):
    """Steps of one size, along the sign of a blend of gradient and momentum. Weight decay is decoupled."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay)
        check_betas(betas)
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay)
        super().__init__(params, defaults, **options)
