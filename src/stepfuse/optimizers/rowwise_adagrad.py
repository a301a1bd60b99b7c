"""Row-wise Adagrad, the usual optimizer of recommenders' embedding tables."""

from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import NonNegative, Value, Weight, rule, slice_mean, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.checks import check_non_negative
from stepfuse.options import FlagsAndOptions


@rule(sum=NonNegative(initial="initial_accumulator_value", per_slice=True))
def update(p: Weight, g: Value, state: Any, hp: Any) -> Value:
    if hp.weight_decay:
        g = g + hp.weight_decay * p
    state.sum = state.sum + (slice_mean(g * g) if p.is_matrix else g * g)
    return p - hp.lr / (sqrt(state.sum) + hp.eps) * g


class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator for each slice of the first dimension: the sum of its mean squared gradients."""

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay)
        defaults |= dict(initial_accumulator_value=initial_accumulator_value, eps=eps)
        check_non_negative(**defaults)
        super().__init__(params, defaults, **options)

    def preinitialize(self) -> None:
        # Any matrix may turn out to be an embedding table.
        self._runtime.preinitialize(self, sparse_too=True)
