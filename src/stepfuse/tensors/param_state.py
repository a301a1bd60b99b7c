"""A parameter's state as code that was written for torch sees it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepfuse.storage.conversion import decoded
from stepfuse.storage.formats import CODES, SCALES, Blocks
from stepfuse.tensors.shards import Sharding, local

State = dict[str, Any]

_ABSENT: Any = object()


class CodedState(State):
    """A state with 8-bit entries. Asking for one by torch's key decodes it, and the next step takes over any change."""

    def __missing__(self, name: str) -> Tensor:
        if f"{name}{CODES}" not in self:
            raise KeyError(name)
        return self.setdefault(name, _decoded(self, name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or f"{name}{CODES}" in self else default

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        if self.get(name, _ABSENT) is not _ABSENT:
            super().pop(f"{name}{CODES}", None)
            super().pop(f"{name}{SCALES}", None)
        return super().pop(name, *default)

    def __delitem__(self, name: str) -> None:
        self.pop(name)


def settled(state: Mapping[str, Any]) -> State:
    """A plain copy, with each 8-bit entry in one form: its codes, unless its own key has been set to something else."""
    entries = dict(state)
    for name in [name for name in entries if f"{name}{CODES}" in entries]:
        value = entries[name]
        if value is None or (isinstance(value, Tensor) and not _is_decoded(value, entries, name)):
            del entries[name + CODES]
            entries.pop(name + SCALES, None)
        else:
            del entries[name]
    return entries


def _decoded(state: Mapping[str, Any], name: str) -> Tensor:
    codes, sharding = state[name + CODES], Sharding.of(state[name + CODES])
    exact = decoded(Blocks(name, codes.dtype), [local(codes), local(state[name + SCALES])])
    return sharding.wrap(exact) if sharding else exact


def _is_decoded(value: Tensor, state: Mapping[str, Any], name: str) -> bool:
    codes = state[name + CODES]
    is_alike = value.dtype is torch.float32 and (value.shape, value.device) == (codes.shape, codes.device)
    return is_alike and torch.equal(local(value), local(_decoded(state, name)))


def replace_state(state: State, new: State) -> None:
    """In place, since a caller may hold the dict, and in an order that an interrupt cannot lose state to."""
    state.update(new)
    if len(state) > len(new):
        for key in state.keys() - new.keys():
            dict.pop(state, key)
