"""SparseAdam: Adam on the entries that a sparse gradient stores."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.ops import Count, NonNegative, Signed, Value, rule, sqrt
from stepfuse.optimizer import Optimizer
from stepfuse.optimizers.adam import moments
from stepfuse.optimizers.checks import check, check_betas, check_non_negative
from stepfuse.stateless import count_tensors, step_lists


@rule({"weight_decay": 0}, step=Count(saved_as_int=True), exp_avg=Signed(), exp_avg_sq=NonNegative())
def update(p: Value, g: Value, state: Any, hp: Any) -> Value:
    (beta1, beta2), t = hp.betas, state.step
    if hp.weight_decay:
        p = p * (1 - hp.lr * hp.weight_decay)
    m, v = moments(g, state, hp)
    return p - hp.lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + hp.eps)


class SparseAdam(Optimizer):
    """As `torch.optim.SparseAdam`. It takes dense gradients too, so one optimizer serves a whole model.

    Args:
        weight_decay: decoupled, and only on the stored entries.
    """

    rule = update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0,
        differentiable: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        state_dtype: torch.dtype | None = None,
        master_bits: int = 32,
    ) -> None:
        check_non_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        check_betas(betas)
        check("eps", eps, eps > 0, "above 0")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize, "weight_decay": weight_decay}
        super().__init__(
            params,
            defaults,
            differentiable=differentiable,
            foreach=foreach,
            capturable=capturable,
            fused=fused,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            state_dtype=state_dtype,
            master_bits=master_bits,
        )

    def preinitialize(self) -> None:
        # Any matrix may turn out to be an embedding table.
        self._runtime.preinitialize(self, sparse_too=True)


def sparse_adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    state_steps: list[int],
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: float | Tensor,
    maximize: bool,
    weight_decay: float = 0,
    differentiable: bool = False,
) -> None:
    """One step of `SparseAdam` on lists of tensors, in place. As in torch, the caller has advanced `state_steps`."""
    check("state_steps", state_steps, all(step >= 1 for step in state_steps), "this step's numbers, from 1")
    steps_before = count_tensors((step - 1 for step in state_steps), params)
    state = {"step": steps_before, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    settings = {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "maximize": maximize,
        "differentiable": differentiable,
    }
    step_lists(update, params, grads, state, settings)
