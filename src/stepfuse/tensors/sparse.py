"""Sparse COO gradients as the kernels take them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from stepfuse.backends.eager import add_rows
from stepfuse.plan.memory import Refusal, check_storage, prefer_huge_pages
from stepfuse.plan.recipe import Recipe

OUT_OF_RANGE = "its sparse gradient has an index out of range"


def _check_range(indices: Tensor, shape: torch.Size) -> None:
    if indices.numel():
        lows, highs = torch.stack(indices.aminmax(dim=1)).tolist()
        if min(lows) < 0 or any(high >= size for high, size in zip(highs, shape, strict=False)):
            raise Refusal(OUT_OF_RANGE)


def entries_of(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous row ids and values, with duplicates left in. The back end checks that the ids are in range."""
    indices, values = grad._indices(), grad._values()
    check_storage(indices, "its gradient's indices")
    check_storage(values, "its gradient's values")
    dims = grad.sparse_dim()
    if values.shape != (indices.shape[1], *grad.shape[dims:]):
        raise Refusal(f"its sparse gradient has {indices.shape[1]} indices, but values of shape {tuple(values.shape)}")
    if grad.requires_grad and torch.is_grad_enabled():
        _check_range(indices, grad.shape)
        grad = grad.coalesce()  # the only way to values that autograd follows
        indices, values = grad.indices(), grad.values()
    if dims == 1:
        ids = indices[0].contiguous()
    else:
        _check_range(indices, grad.shape)
        ids = indices.new_zeros(indices.shape[1])
        for dim in range(dims):
            ids = ids * grad.shape[dim] + indices[dim]
    return ids, values.resolve_conj().resolve_neg().contiguous()


def densified(grad: Tensor, recipe: Recipe) -> Tensor:
    ids, values = entries_of(grad)
    rows = math.prod(grad.shape[: grad.sparse_dim()])
    _check_range(ids[None], torch.Size([rows]))
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    prefer_huge_pages(dense := values.new_empty(rows, *values.shape[1:]))
    dense = add_rows(dense.zero_(), ids, values).view(grad.shape)
    return (
        dense if dense.stride() == recipe.strides else dense.new_empty_strided(dense.shape, recipe.strides).copy_(dense)
    )
