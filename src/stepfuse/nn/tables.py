"""What a lookup needs to know of its tables, kept for as long as they look the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from stepfuse.tensors.memory import ADDRESSABLE, address_of
from stepfuse.tensors.meta import is_plain, quick_guard_of

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def is_observed(*tensors: Tensor | None) -> bool:
    """Whether something must see torch's own operations on these tensors, or their values cannot be read."""
    return (
        is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or not all(each is None or _is_ordinary(each) for each in tensors)
    )


def _is_ordinary(tensor: Any) -> bool:
    is_usual = isinstance(tensor, Tensor) and is_plain(tensor)
    return is_usual and not (tensor.is_meta or tensor.is_nested) and tensor.layout is torch.strided


def _lies_in_rows(table: Tensor) -> bool:
    """Whether its rows follow each other, in memory that is still there."""
    end = int(table.storage_offset()) * table.itemsize + table.nbytes
    return table.is_contiguous() and table.untyped_storage().nbytes() >= end and not table.is_neg()


class Layout:
    """Of tables that one autograd node can serve. It holds none of them."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.guard, self.addresses = quick_guard_of(tables), list(map(address_of, tables))
        self.heights, self.widths = (list(each) for each in zip(*map(Tensor.size, tables), strict=True))
        self.suits_the_kernel = tables[0].is_cpu and all(map(_lies_in_rows, tables))


_layouts: WeakKeyDictionary[torch.nn.Module, Layout] = WeakKeyDictionary()


def layout_of(module: torch.nn.Module, tables: Sequence[Tensor]) -> Layout | None:
    """None unless they are ordinary matrices with elements, of one dtype and on one device."""
    last, first = _layouts.get(module), tables[0]
    is_same = last and last.guard and len(tables) == len(last.addresses) and last.guard(*tables)
    if last and is_same and list(map(address_of, tables)) == last.addresses:
        return last
    if is_observed(*tables) or first.dtype not in _DTYPES or first.device.type not in ADDRESSABLE:
        return None
    if not all(
        (each.dtype, each.device, each.dim()) == (first.dtype, first.device, 2) and each.numel() for each in tables
    ):
        return None
    layout = _layouts[module] = Layout(tables)
    return layout
