"""Everything about a tensor but its address and contents."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.tensors.pooled import PooledGradient

Guard = Callable[..., bool]

# Checks type, dtype, device, shape, strides and flags of many tensors in one call, and keeps none of them alive.
_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


class Refusal(Exception):
    """Why a parameter cannot be stepped. `index` says which of the step's parameters it is, once that is known."""

    def __init__(self, cause: str, index: int | None = None) -> None:
        super().__init__(cause)
        self.cause, self.index = cause, index


@cache
def _is_plain_class(kind: type[Tensor]) -> bool:
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    defaults = (Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__)  # type: ignore[attr-defined]
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and function in defaults


def is_plain(tensor: Tensor) -> bool:
    """Whether it is just its memory: no subclass with operations of its own, and no wrapper of torch.func."""
    return _is_plain_class(type(tensor)) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


class TensorMeta(NamedTuple):
    kind: type[Tensor] | None  # None if it is plain
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    strides: tuple[int, ...] | None  # None if it is sparse
    sparse_dims: int = 0
    is_lazy_view: bool = False  # conjugated or negated without being rewritten

    def dense_strides(self) -> tuple[int, ...]:
        """Its own strides if its elements fill one run of memory, and else contiguous ones."""
        return self.strides if self.strides and is_dense(self.shape, self.strides) else contiguous_strides(self.shape)

    def lies_as(self, strides: Sequence[int]) -> bool:
        """Whether its memory holds its values in the order of those strides."""
        if self.strides is None or self.is_lazy_view:
            return False
        triples = zip(self.shape, self.strides, strides, strict=True)
        return self.strides == strides or 0 in self.shape or all(size == 1 or a == b for size, a, b in triples)


def meta_of(tensor: Tensor) -> TensorMeta:
    if type(tensor) is PooledGradient:
        if not tensor.is_pooled:
            return meta_of(tensor.expand_once())
        return TensorMeta(None, tensor.dtype, tensor.device, tensor.shape, None, 1)
    if not isinstance(tensor, Tensor):
        raise Refusal(f"expected a tensor, not {type(tensor).__name__}")
    kind, layout = None if is_plain(tensor) else type(tensor), tensor.layout
    if layout is torch.sparse_coo:
        return TensorMeta(kind, tensor.dtype, tensor.device, tensor.shape, None, tensor.sparse_dim())
    if layout is not torch.strided or tensor.is_nested:
        raise Refusal(f"{'nested tensors' if tensor.is_nested else layout} cannot be stepped")
    shape, strides = tensor.shape, tensor.stride()
    if kind:  # a tracer's sizes may be symbolic
        shape, strides = torch.Size(map(int, shape)), tuple(map(int, strides))
    return TensorMeta(kind, tensor.dtype, tensor.device, shape, strides, 0, tensor.is_conj() or tensor.is_neg())


def quick_guard_of(tensors: Sequence[Tensor]) -> Guard | None:
    """A test of whether its arguments look like these plain, dense tensors. It fails if one comes twice."""
    if _TensorGuards and len(set(map(id, tensors))) == len(tensors):
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return None


def guard_of(tensors: Sequence[Tensor], are_ordinary: bool) -> Guard:
    """The same for any tensors."""
    if are_ordinary and (guard := quick_guard_of(tensors)):
        return guard
    metas = list(map(meta_of, tensors))
    is_dense_and_plain = [meta.kind is None and meta.strides is not None for meta in metas]
    if metas[1:] and metas[0].strides is None and all(is_dense_and_plain[1:]) and (rest := quick_guard_of(tensors[1:])):
        return partial(_are_sparse_and_dense, metas[0], rest)
    return partial(_have_metas, metas)


def _are_sparse_and_dense(meta: TensorMeta, dense: Guard, grad: Any, *others: Any) -> bool:
    if type(grad) is PooledGradient and grad.is_pooled:
        return (None, grad.dtype, grad.device, grad.shape, None, 1, False) == meta and dense(*others)
    return _have_metas([meta], grad) and dense(*others)


def _have_metas(metas: list[TensorMeta], *tensors: Any) -> bool:
    try:
        return all(map(operator.eq, map(meta_of, tensors), metas))
    except Refusal:
        return False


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
