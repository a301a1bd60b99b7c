"""Reusing the memory of a large pooled gradient.

Freed together with the output, it makes the C allocator hand both back to the system. Faulting them in again on every
iteration takes three times as long as the rest of one with short bags.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepfuse.tensors.memory import prefer_huge_pages
from stepfuse.tensors.meta import is_plain

_SMALLEST_BYTES = 4 << 20
# By the storage of a table, so that each goes when its table does.
_last: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()


def _users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def memory_like(grad: Tensor, table: Tensor) -> Tensor:
    """A flat tensor of as many elements as `grad`: the last one for this table, if nothing else uses that any more."""
    if not (grad.is_cpu and is_plain(grad) and is_plain(table)) or grad.nbytes < _SMALLEST_BYTES:
        return grad.new_empty(grad.numel())
    memory = _last.pop(table.untyped_storage(), None)
    is_alike = memory is not None and (memory.nbytes, memory.dtype) == (grad.nbytes, grad.dtype)
    if memory is None or not is_alike or _users(memory) > _users(grad.new_empty(1)):
        prefer_huge_pages(memory := grad.new_empty(grad.numel()))
    user = memory.detach()  # a tensor of its own, which counts among the users until it and its views are gone
    _last[table.untyped_storage()] = memory
    return user
