"""Gradient clipping for loops that do it themselves."""

from __future__ import annotations

import math
import warnings
from collections.abc import Generator, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stepfuse.graph.hyperparameters import Hyperparameters
from stepfuse.graph.nodes import GRAD
from stepfuse.graph.stages import GRAD_SQUARES, program
from stepfuse.graph.values import cast
from stepfuse.graph.vocabulary import sqrt, square_sum
from stepfuse.plan.engine import Engine, Operands, remembered_engine
from stepfuse.plan.shards import Sharding, is_dtensor, local, placed_like
from stepfuse.rewrites import Choices, Form, Update, clip_factor, shared
from stepfuse.storage.formats import Nearest, Plain


@cache
def _build(choices: Choices, form: Form, sparse: bool) -> Update:
    """Sum the squares, then scale if that changes anything. Sparse values are scaled afterwards, by torch."""
    hp = Hyperparameters(dict(choices))
    stored = (Nearest if form.grad.itemsize < 4 else Plain)(GRAD, form.grad)
    grad, total_norm = stored.decode(), sqrt(shared(GRAD_SQUARES))
    factor = clip_factor(hp.max_norm, total_norm)
    active = (factor != 1) & (total_norm < math.inf) if hp.error_if_nonfinite else factor != 1
    (scaled,) = stored.encode(grad * factor, lambda: cast(0, torch.int32))
    stores = {} if sparse else {stored.slots[0]: scaled.node}
    return Update(program(stores, active.node, square_sum(grad).node), lazy=True)


def _new_engine() -> Engine:
    return Engine(_build, {"max_norm": 1.0, "error_if_nonfinite": False})


def _separate_gradients(params: list[Tensor]) -> list[Any]:
    """The gradients, each in memory of its own and placed like its parameter, so that each is scaled once."""
    grads = [param.grad for param in params]
    seen = set()
    for index, grad in enumerate(grads):
        if type(grad) is not Tensor:
            if is_dtensor(grad):
                params[index].grad = grads[index] = placed_like(grad, params[index])
        elif not grad.is_sparse:
            if (address := grad.data_ptr()) in seen and address:
                params[index].grad = grads[index] = grad.clone()
            seen.add(address)
    return grads


def _check_finite(norm: Tensor, norm_type: float) -> None:
    if not norm.isfinite():
        raise RuntimeError(f"The total norm of order {norm_type} for gradients from `parameters` is non-finite")


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, fused for the 2-norm. It sums in float64 and takes sparse gradients.

    Returns the norm before clipping, in at least float32.
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, Generator):
        warnings.warn("`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=4)
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, and is {max_norm}")
    params = list({id(param): param for param in listed}.values())
    grads = _separate_gradients(params)
    first = next((grad for grad in grads if grad is not None), None)
    if first is None:
        return torch.tensor(0.0)

    if norm_type == 2:
        group = {
            "params": params,
            "max_grad_norm": 1.0,
            "max_norm": max_norm,
            "error_if_nonfinite": bool(error_if_nonfinite),
        }
        operands = Operands([group], params, grads, [None] * len(params), lambda *_: None, "parameters[{}]".format)
        squares = remembered_engine(_new_engine, (), id(params[0]), len(params)).step(operands, {})
        norm = (
            torch.as_tensor(squares, dtype=torch.float64)
            .sqrt()
            .to(torch.promote_types(first.dtype.to_real(), torch.float32))
        )
        unscaled = [index for index, grad in enumerate(grads) if grad is not None and grad.is_sparse]
    else:
        unscaled = [index for index, grad in enumerate(grads) if grad is not None]
        entries = [_entries(grads[index]) for index in unscaled]
        norm = torch.nn.utils.get_total_norm([each for each in entries if each.numel()], norm_type, foreach=foreach)
    if error_if_nonfinite:
        _check_finite(norm, norm_type)
    if unscaled:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for index in unscaled:
            _scale(params[index], factor.to(grads[index].device))
    norm = norm.to(first.device)
    sharding = Sharding.of(first)
    return sharding.replicated(()).wrap(norm) if sharding else norm


def _scale(param: Any, factor: Tensor) -> None:
    grad = param.grad
    if grad.is_sparse:
        # A new tensor, since the values may be expanded or belong to the batch.
        values = grad._values() * factor
        param.grad = torch.sparse_coo_tensor(
            grad._indices(), values, grad.shape, is_coalesced=grad.is_coalesced(), check_invariants=False
        )
    else:
        local(grad).mul_(factor)


def _entries(grad: Any) -> Tensor:
    # torch has no maximum over an empty shard.
    whole = grad.full_tensor() if is_dtensor(grad) else grad
    return whole.coalesce().values() if whole.is_sparse else whole
