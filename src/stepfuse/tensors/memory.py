"""What must hold of a tensor before a kernel may have its address."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Checks type, dtype, device, shape, strides and flags of many tensors in one call, and keeps none of them alive.
from torch._C._dynamo.guards import TensorGuards

_HUGE_PAGE = 2 << 20


class Refusal(Exception):
    """Why a parameter cannot be stepped. The engine adds which one it is."""

    def __init__(self, cause: str, index: int | None = None, other: int | None = None) -> None:
        super().__init__(cause)
        self.cause, self.index, self.other = cause, index, other


def guard_of(tensors: Sequence[Tensor]) -> TensorGuards:
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


@cache
def is_plain(kind: type[Tensor]) -> bool:
    """Whether tensors of this class are just their memory."""
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    defaults = (Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__)  # type: ignore[attr-defined]
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and function in defaults


class Look(NamedTuple):
    """Everything about a tensor but its address and contents."""

    kind: type[Tensor]
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...] | None  # None if it is sparse
    sparse_dims: int
    is_lazy_view: bool  # conjugated or negated without being rewritten


def look_of(tensor: Tensor) -> Look:
    if not isinstance(tensor, Tensor):
        raise Refusal(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout is torch.sparse_coo:
        return Look(type(tensor), tensor.dtype, tensor.device, tensor.shape, None, tensor.sparse_dim(), False)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Refusal(f"{'nested tensors' if tensor.is_nested else tensor.layout} cannot be stepped")
    return Look(
        type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), 0, tensor.is_conj() or tensor.is_neg()
    )


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in reversed(range(1, len(shape))):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill one run of memory, in any order."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def same_order(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    return a == b or 0 in shape or all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def _span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return tensor.itemsize * (
        1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    )


def check_storage(tensor: Tensor, what: str, index: int | None = None) -> None:
    if not is_plain(type(tensor)) or not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
        return
    end = int(tensor.storage_offset()) * tensor.itemsize + _span(tensor)
    if tensor.untyped_storage().nbytes() < end or not tensor.data_ptr():
        raise Refusal(f"the storage of {what} has been freed or shrunk", index)


def prefer_huge_pages(fresh: Tensor) -> None:
    """Large state is then faster to fill, and a sparse walk misses the TLB less."""
    if sys.platform == "linux" and fresh.nbytes >= 2 * _HUGE_PAGE and fresh.is_cpu:
        start = -(-fresh.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (fresh.data_ptr() + fresh.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def find_overlap(tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """Two tensors that share an element, or one twice over if it overlaps itself."""
    starts = np.array([tensor.data_ptr() for tensor in tensors], np.int64)
    spans = np.array([_span(tensor) for tensor in tensors], np.int64)
    order = np.argsort(starts, kind="stable")
    order = order[spans[order] > 0]
    reach = np.maximum.accumulate((starts + spans)[order])
    begins_cluster = np.r_[True, starts[order][1:] >= reach[:-1], True]
    suspect = ~(begins_cluster[:-1] & begins_cluster[1:])[: len(order)]
    suspect |= np.array(
        [
            not is_dense(tensors[at].shape, tensors[at].stride()) if not tensors[at].is_contiguous() else False
            for at in order.tolist()
        ],
        bool,
    )
    clusters: dict[int, list[int]] = {}
    for cluster, at in zip(
        np.cumsum(begins_cluster)[: len(order)][suspect].tolist(), order[suspect].tolist(), strict=True
    ):
        clusters.setdefault(cluster, []).append(at)
    for cluster_members in clusters.values():
        if found := _overlap_within([tensors[at] for at in cluster_members]):
            return cluster_members[found[0]], cluster_members[found[1]]
    return None


def _overlap_within(tensors: list[Tensor]) -> tuple[int, int] | None:
    """Address ranges that cross may still interleave, as two halves of a matrix do. So mark each element."""
    base = min(tensor.data_ptr() for tensor in tensors)
    unit = int(np.gcd.reduce([size for tensor in tensors for size in (tensor.itemsize, tensor.data_ptr() - base)]))
    marks = np.zeros(max(tensor.data_ptr() - base + _span(tensor) for tensor in tensors) // unit, bool)

    def marks_of(tensor: Tensor) -> np.ndarray:
        pieces = tensor.itemsize // unit
        strides = (*(stride * pieces for stride in tensor.stride()), 1)
        return np.lib.stride_tricks.as_strided(
            marks[(tensor.data_ptr() - base) // unit :], (*tensor.shape, pieces), strides
        )

    for at, tensor in enumerate(tensors):
        if marks_of(tensor).any():
            marks[:] = False
            marks_of(tensor)[...] = True
            return next(other for other in range(at) if marks_of(tensors[other]).any()), at
        marks_of(tensor)[...] = True
    if np.count_nonzero(marks) * unit == sum(tensor.nbytes for tensor in tensors):
        return None
    for at, tensor in enumerate(tensors):
        before = np.count_nonzero(marks)
        marks_of(tensor)[...] = False
        if (before - np.count_nonzero(marks)) * unit != tensor.nbytes:
            return at, at
    return None
