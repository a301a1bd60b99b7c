"""Sparse COO gradients as the programs take them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from stepfuse.tensors.memory import checked_bounds, prefer_huge_pages
from stepfuse.tensors.meta import Refusal
from stepfuse.tensors.pooled import PooledGradient, SparseIndex

OUT_OF_RANGE = "its sparse gradient has an index out of range"


def _check_range(indices: Tensor, shape: torch.Size) -> None:
    if indices.numel():
        lows, highs = torch.stack(indices.aminmax(dim=1)).tolist()
        if min(lows) < 0 or any(high >= size for high, size in zip(highs, shape, strict=False)):
            raise Refusal(OUT_OF_RANGE)


def entries_of(grad: Tensor, width: int | None = None) -> tuple[SparseIndex, Tensor]:
    """Contiguous row ids and values, with duplicates left in. The back end checks that the ids are in range.

    Rows are what the sparse dimensions index, unless they must have `width` elements.
    """
    if type(grad) is PooledGradient and grad.is_pooled:
        return grad.entries()
    ids, values = _stored_entries(grad)
    if width is not None and width != (own := math.prod(values.shape[1:])):
        _check_range(ids[None], torch.Size([grad.numel() // own]))
        ids, values = _with_width(ids, values.view(-1, own), width)
    return SparseIndex(ids), values


def _with_width(ids: Tensor, values: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Split each entry into rows, or pad it to one."""
    count, own = values.shape
    if own > width:
        parts = own // width
        return (ids[:, None] * parts + torch.arange(parts, device=ids.device)).flatten(), values.view(-1, width)
    parts = width // own
    places = torch.arange(count, device=ids.device), ids % parts
    return ids // parts, values.new_zeros(count, parts, own).index_put(places, values).view(count, width)


def _stored_entries(grad: Tensor) -> tuple[Tensor, Tensor]:
    grad = grad.expand_once() if type(grad) is PooledGradient else grad
    indices, values = grad._indices(), grad._values()
    checked_bounds(indices, "its gradient's indices")
    checked_bounds(values, "its gradient's values")
    dims, count = indices.shape
    if values.shape != (count, *grad.shape[dims:]):
        raise Refusal(f"its sparse gradient has {count} indices, but values of shape {tuple(values.shape)}")
    if grad.requires_grad and torch.is_grad_enabled():
        _check_range(indices, grad.shape)
        grad = grad.coalesce()  # the only way to values that autograd follows
        indices, values = grad.indices(), grad.values()
    if dims == 1:
        ids = indices.view(-1) if indices.is_contiguous() else indices[0].contiguous()
    else:
        _check_range(indices, grad.shape)
        ids = indices.new_zeros(indices.shape[1])
        for dim in range(dims):
            ids = ids * grad.shape[dim] + indices[dim]
    return ids, values.resolve_conj().resolve_neg().contiguous()


def add_rows(target: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """Add rows of values at their ids, in an order that is the same on every replica."""
    if target.is_cpu:
        return target.index_add_(0, ids, values)
    return target.index_put_((ids,), values, accumulate=True)


def densified(grad: Tensor) -> Tensor:
    """Its contiguous dense equal, with duplicates added in at least float32."""
    ids, values = _stored_entries(grad)
    rows = math.prod(grad.shape[: grad.sparse_dim()])
    _check_range(ids[None], torch.Size([rows]))
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    prefer_huge_pages(dense := values.new_empty(rows, *values.shape[1:]))
    return add_rows(dense.zero_(), ids, values).view(grad.shape)
