"""The gradient of an embedding bag, with one row for each bag where torch's has one for each id."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class SparseIndex(NamedTuple):
    """Entry i of a sparse gradient adds `weights[i] * values[sources[i]]` to row `ids[i]`. All are contiguous."""

    ids: Tensor  # int64, in any order, with repeats, not checked for range
    sources: Tensor | None = None  # int32 and in range; None stands for 0, 1, 2 and so on
    weights: Tensor | None = None  # float64, and only beside `sources`; None stands for ones

    def addresses(self) -> tuple[int, int, int]:
        ids, sources, weights = self
        return (
            ids.data_ptr(),
            0 if sources is None else sources.data_ptr(),
            0 if weights is None else weights.data_ptr(),
        )


Entries = tuple[SparseIndex, Tensor]


def expanded(entries: Entries, shape: torch.Size) -> Tensor:
    """torch's sparse gradient, which shares no memory with the entries."""
    (ids, sources, weights), values = entries
    rows = values.clone() if sources is None else values.index_select(0, sources)
    rows = rows if weights is None else rows * weights.to(rows.dtype)[:, None]
    return torch.sparse_coo_tensor(ids[None].clone(), rows, shape, check_invariants=False)


@lru_cache(1024)
def _blank(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    ids, values = (
        torch.empty(1, 0, dtype=torch.int64, device=device),
        torch.empty(0, shape[1], dtype=dtype, device=device),
    )
    return torch.sparse_coo_tensor(ids, values, shape, check_invariants=False)


def _joined(parts: Sequence[Entries]) -> Entries:
    indexes, values = zip(*parts, strict=True)
    starts = accumulate(map(len, values), initial=0)
    sources = torch.cat([each.sources + start for each, start in zip(indexes, starts, strict=False)])
    weights = None
    if any(each.weights is not None for each in indexes):
        weights = torch.cat(
            [torch.ones_like(ids, dtype=torch.float64) if own is None else own for ids, _, own in indexes]
        )
    return SparseIndex(torch.cat([each.ids for each in indexes]), sources, weights), torch.cat(values)


class PooledGradient(Tensor):
    """A sparse COO tensor to torch. The first operation that needs its entries expands it, and it stays so until it is
    zeroed, since the caller may write to what it was given."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _parts: list[Entries]  # one for each backward pass
    _expanded: Tensor | None = None
    is_pooled = True

    def entries(self) -> Entries:
        if not self._parts:
            blank = _blank(self.shape, self.dtype, self.device)
            return SparseIndex(blank._indices()[0]), blank._values()
        if len(self._parts) > 1:
            self._parts = [_joined(self._parts)]
        return self._parts[0]

    def scale(self, factor: Tensor) -> None:
        self._parts = [(index, values * factor) for index, values in self._parts]

    def expand_once(self) -> Tensor:
        if self._expanded is None:
            with torch.inference_mode(False):
                self._become(expanded(self.entries(), self.shape))
        assert self._expanded is not None
        return self._expanded

    def _become(self, sparse: Tensor | None) -> None:
        self._expanded, self.is_pooled, self._parts = sparse, sparse is None, []

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.zero_.default:
            args[0]._become(None)
            return args[0]
        if func is torch.ops.aten._foreach_zero_.default:
            for each in args[0]:
                each.zero_()
            return None
        plain_args, plain_kwargs = tree_map_only(cls, cls.expand_once, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return args[0] if args and result is plain_args[0] else result

    # What follows does not pass through torch's dispatcher.

    @property
    def data(self) -> Tensor:
        return self.expand_once().data

    @data.setter
    def data(self, new: Tensor) -> None:
        new = self.expand_once().data = new.expand_once() if isinstance(new, PooledGradient) else new
        with torch._C._DisableTorchDispatch():  # its dtype, device and shape follow, as in `module.to()`
            Tensor.data.__set__(self, _blank(new.shape, new.dtype, new.device))  # type: ignore[attr-defined]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.expand_once())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.expand_once().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.expand_once().clone()


def hand_over(table: Tensor, entries: Entries) -> bool:
    """Add the entries to `table.grad`, if they can stay pooled there."""
    grad, shape, dtype = table.grad, table.shape, table.dtype
    if not (table.grad_dtype is dtype is entries[1].dtype and len(shape) == 2 and shape[1] == entries[1].shape[1]):
        return False
    if grad is None:
        grad = table.grad = Tensor._make_subclass(PooledGradient, _blank(shape, dtype, table.device))
        grad._parts = [entries]
    elif type(grad) is PooledGradient and grad.is_pooled and grad.dtype is dtype and grad.shape == shape:
        grad._parts.append(entries)
    else:
        return False
    return True
