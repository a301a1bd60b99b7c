"""Gradient clipping for loops that do it themselves."""

from __future__ import annotations

import math
import warnings
from collections.abc import Generator, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stepfuse.plan.borrowed import planner_for
from stepfuse.plan.planner import Selection
from stepfuse.selection import NO_STATE
from stepfuse.storage.choice import working_dtype
from stepfuse.tensors.meta import is_plain
from stepfuse.tensors.pooled import PooledGradient
from stepfuse.tensors.shards import Sharding, is_dtensor, local, placed_like
from stepfuse.update.clip_builder import ClipBuilder
from stepfuse.update.gradient import GRAD_SQUARES

_is_sparse = attrgetter("is_sparse")


def _label(_: object, position: int) -> str:
    return f"parameters[{position}]"


def _are_ordinary(grads: list[Any]) -> bool:
    """Whether all are dense, local and in memory of their own."""
    if set(map(type, grads)) != {Tensor} or any(map(_is_sparse, grads)) or not is_plain(grads[0]):
        return False
    return len(set(map(Tensor.data_ptr, grads))) == len(grads)


@torch.no_grad()
def _separate(params: list[Tensor]) -> list[Any]:
    """Give each gradient memory of its own and its parameter's placements, so that it is scaled once, in place."""
    grads, seen = [param.grad for param in params], set()
    for index, grad in enumerate(grads):
        if is_dtensor(grad):
            params[index].grad = grads[index] = placed_like(grad, params[index])
        elif type(grad) is Tensor and not grad.is_sparse and is_plain(grad):
            if (address := grad.data_ptr()) in seen and address:
                params[index].grad = grads[index] = grad.clone()
            seen.add(address)
    return grads


def _fused_norm(params: list[Tensor], grads: list[Any], first: Tensor, max_norm: float, strict: bool) -> Tensor:
    """Clip the dense gradients, and return the 2-norm of all."""
    groups = [{"params": params, "max_norm": max_norm, "error_if_nonfinite": strict}]
    selection = Selection(groups, range(len(params)), params, grads, [NO_STATE] * len(params), lambda *_: None, _label)
    planner = planner_for(params, ClipBuilder)
    squares = planner.step(planner.read(groups), selection.with_gradients(), {})[GRAD_SQUARES]
    dtype = working_dtype(first.dtype.to_real())
    if isinstance(squares, Tensor):
        return squares.sqrt().to(first.device, dtype)
    return torch.tensor(math.sqrt(squares), dtype=dtype, device=first.device)


@torch.no_grad()
def _other_norm(grads: list[Any], norm_type: float, foreach: bool | None) -> Tensor:
    # Shards are gathered, since torch has no maximum over an empty one.
    wholes = (grad.full_tensor() if is_dtensor(grad) else grad for grad in grads)
    entries = (whole.coalesce().values() if whole.is_sparse else whole for whole in wholes)
    return torch.nn.utils.get_total_norm([each for each in entries if each.numel()], norm_type, foreach=foreach)


@torch.no_grad()
def _scale(params: list[Any], factor: Tensor) -> None:
    for param in params:
        grad = param.grad
        if type(grad) is PooledGradient and grad.is_pooled:
            grad.scale(factor.to(grad.device))
        elif grad.is_sparse:
            # A new tensor, since the values may be expanded or belong to the batch.
            values = grad._values() * factor.to(grad.device)
            param.grad = torch.sparse_coo_tensor(
                grad._indices(), values, grad.shape, is_coalesced=grad.is_coalesced(), check_invariants=False
            )
        else:
            local(grad).mul_(factor.to(grad.device))


@torch.compiler.disable
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, fused for the 2-norm, which it sums in float64. It takes sparse gradients.

    Returns the norm before clipping.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not params and isinstance(parameters, Generator):
        warnings.warn("`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=3)
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, and is {max_norm}")
    grads = [param.grad for param in params]
    present = [grad for grad in grads if grad is not None]
    if not present:
        return torch.tensor(0.0)
    ordinary = _are_ordinary(present)
    if not ordinary:
        params = list({id(param): param for param in params}.values())
        grads = _separate(params)

    if norm_type == 2:
        norm = _fused_norm(params, grads, present[0], max_norm, bool(error_if_nonfinite))
        unscaled = [] if ordinary else [param for param in params if param.grad is not None and param.grad.is_sparse]
    else:
        unscaled = [param for param in params if param.grad is not None]
        norm = _other_norm([param.grad for param in unscaled], norm_type, foreach)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The total norm of order {norm_type} for gradients from `parameters` is non-finite")
    if unscaled:
        _scale(unscaled, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    sharding = None if ordinary else Sharding.of(present[0])
    return sharding.replicated(()).wrap(norm) if sharding else norm
