"""SOAP (Vyas and others 2024, arXiv 2409.11321)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Shaped, Signed, Value, Weight, maximum, rule, sqrt, where, whole
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import moments
from stepfuse.optimizers.checks import check, check_betas, check_non_negative
from stepfuse.optimizers.soap_bases import into_bases, out_of_bases, packed_shape
from stepfuse.options import FlagsAndOptions

_NO_DERIVATIVE = "SOAP cannot take differentiable=True: eigenvectors have no derivative where eigenvalues repeat"


@rule(
    step=Count(),
    exp_avg=Signed(flush=True, dense=True),
    exp_avg_sq=NonNegative(flush="eps", dense=True),
    grams=Shaped(packed_shape),
    bases=Shaped(packed_shape),
)
def update(p: Weight, g: Value, state: Any, hp: Any) -> Value:
    """Both moments are kept in the bases, which saves a rotation. A refresh waits for the step that needs it."""
    if hp.differentiable:
        raise ValueError(_NO_DERIVATIVE)
    (beta1, beta2), t, rotates = hp.betas, state.step - 1, p.is_matrix or hp.precondition_1d
    if rotates:
        beta = beta2 if hp.shampoo_beta is None else hp.shampoo_beta
        due = (t > 1) & ((t - 1) % hp.precondition_frequency == 0)
        tensors = g, state.exp_avg, state.exp_avg_sq, state.grams, state.bases
        g, state.exp_avg, state.exp_avg_sq, state.grams, state.bases = whole(
            into_bases, *tensors, beta, hp.max_precond_dim, t == 0, due
        )
    m, v = moments(where(t > 0, g, 0.0), state, hp)  # the first call only finds the bases
    u = where(t > 0, m / (sqrt(v) + hp.eps), 0.0)
    if rotates:
        u, _ = whole(out_of_bases, u, state.bases, hp.max_precond_dim)
    lr = where(t > 0, hp.lr, 0.0)
    return (p - lr * sqrt(1 - beta2**t) / (1 - beta1 ** maximum(t, 1.0)) * u) * (1 - lr * hp.weight_decay)


class SOAP(Optimizer):
    """Adam in the eigenbases of Shampoo's statistics. A tensor's first step only finds its bases.

    Args:
        shampoo_beta: the decay of those statistics; by default `betas[1]`.
        precondition_frequency: the number of steps between refreshes of the bases.
        max_precond_dim: a longer dimension is not rotated.
        precondition_1d: rotate vectors too.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        precondition_1d: bool = False,
        **options: Unpack[FlagsAndOptions],
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, shampoo_beta=shampoo_beta, eps=eps)
        defaults |= dict(weight_decay=weight_decay, precondition_frequency=precondition_frequency)
        defaults |= dict(max_precond_dim=max_precond_dim, precondition_1d=precondition_1d)
        super().__init__(params, defaults, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            settings = self.defaults | param_group
            beta = settings["shampoo_beta"]
            check("shampoo_beta", beta, beta is None or 0 <= beta < 1, "from 0 to below 1, or None")
            for key in ("precondition_frequency", "max_precond_dim"):
                check(key, settings[key], settings[key] >= 1 and settings[key] % 1 == 0, "a whole number from 1")
            if settings.get("differentiable"):
                raise ValueError(_NO_DERIVATIVE)
        super().add_param_group(param_group)

    def check_param(self, param: Tensor, group: Mapping[str, Any]) -> str | None:
        cause = "it is complex, and SOAP takes only real parameters" if param.is_complex() else None
        return cause or super().check_param(param, group)
