"""What must hold of a tensor's memory before a kernel may have its address."""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from itertools import combinations
from operator import le
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from stepfuse.tensors.meta import Refusal, is_plain

ADDRESSABLE = ("cpu", "cuda")
_HUGE_PAGE = 2 << 20
_RANGES = 2**26 - 5  # a prime
# From here on NumPy sorts faster than Python.
_MANY_BOUNDS = 256

address_of, _offset_of = Tensor.data_ptr, Tensor.storage_offset
pack_bounds = struct.Struct("2q").pack


def span_of(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.itemsize * (last + 1)


def checked_bounds(tensor: Tensor, what: str) -> bytes:
    """Where a tensor's memory starts and ends, packed, if it has any. Raises if its storage no longer covers it."""
    if not is_plain(tensor) or not (span := span_of(tensor)):
        return b""
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    if not (tensor.is_cpu or tensor.is_cuda):
        # Other devices have no addresses, so each storage gets a range. Two that collide only take turns.
        start = (storage._cdata % _RANGES << 36) + offset
    elif storage.nbytes() < offset + span or not (start := tensor.data_ptr()):
        raise Refusal(f"the storage of {what} has been freed or shrunk")
    return pack_bounds(start, start + span)


def check_not_freed(tensors: Sequence[Tensor], addresses: Sequence[int], what: str) -> None:
    """The quick check, for tensors that move on every step: one without storage reports its offset as its address."""
    if all(addresses) and not any(map(_offset_of, tensors)):
        return
    if min(addresses) <= torch.complex128.itemsize * max(map(_offset_of, tensors)):
        for at, (tensor, address) in enumerate(zip(tensors, addresses, strict=False)):
            if address == tensor.storage_offset() * tensor.itemsize and tensor.numel():
                raise Refusal(f"the storage of {what} has been freed or shrunk", at)


def are_apart(bounds: Iterable[bytes]) -> bool:
    numbers = array("q", b"".join(bounds))
    if len(numbers) < _MANY_BOUNDS:
        return all(map(le, sorted(numbers[1::2]), sorted(numbers[::2])[1:]))
    starts, ends = np.sort(np.frombuffer(numbers, np.int64).reshape(-1, 2).T)
    return not (ends[:-1] > starts[1:]).any()


def _as_array(tensor: Tensor) -> np.ndarray:
    """An array at a tensor's address, on whatever device. It must never be read."""
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    described = dict(shape=tuple(tensor.shape), strides=strides, typestr=f"|V{tensor.itemsize}", version=3)
    return np.asarray(SimpleNamespace(__array_interface__={**described, "data": (tensor.data_ptr() or 1, True)}))


def find_shared_element(tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """Two tensors that share an element. Address ranges that cross may still interleave, as columns of a matrix do."""
    arrays = [(at, _as_array(each)) for at, each in enumerate(tensors) if each.device.type in ADDRESSABLE]
    return next(((i, j) for (i, a), (j, b) in combinations(arrays, 2) if np.shares_memory(a, b)), None)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dims = sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size != 1)
    reach = 0
    for stride, size in dims if 0 not in shape else ():
        if stride <= reach:
            if not stride:
                return True
            offsets = sum(np.ix_(*(np.arange(size) * stride for stride, size in dims)))
            return np.unique(offsets).size < np.size(offsets)
        reach += stride * (size - 1)
    return False


def prefer_huge_pages(fresh: Tensor) -> None:
    """Large state is then faster to fill, and a sparse walk misses the TLB less."""
    if sys.platform == "linux" and fresh.nbytes >= 2 * _HUGE_PAGE and fresh.is_cpu and is_plain(fresh):
        start = -(-fresh.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (fresh.data_ptr() + fresh.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
