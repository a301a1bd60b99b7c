"""What the tensors of a step must look like."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.graph.nodes import Level, Node, level_shape
from stepfuse.graph.rule import Shaped
from stepfuse.storage.formats import Blocks
from stepfuse.tensors.memory import prefer_huge_pages
from stepfuse.tensors.meta import Refusal, TensorMeta, contiguous_strides, meta_of
from stepfuse.tensors.shards import Sharding, local
from stepfuse.update.update import StateEntry, Update


class TensorSpec(NamedTuple):
    key: str
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size  # of the local part
    strides: tuple[int, ...]
    sharding: Sharding | None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.sharding.shape if self.sharding else tuple(self.shape)

    def empty(self) -> Tensor:
        part = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        prefer_huge_pages(part)
        return part

    def full(self, number: Any) -> Tensor:
        """A tensor, whole if it is sharded, with `number` in each real number."""
        _, dtype, device, shape, strides, sharding = self
        value = complex(number, number) if dtype.is_complex else number
        part = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if shape:
            prefer_huge_pages(part)
        return sharding.wrap(part.fill_(value)) if sharding else part.fill_(value)

    def wrap(self, part: Tensor) -> Tensor:
        return self.sharding.wrap(part) if self.sharding else part

    def has_its_shape(self, value: Any) -> bool:
        """One number may come in any shape."""
        if not isinstance(value, Tensor) or value.layout is not torch.strided or Sharding.of(value) != self.sharding:
            return False
        return local(value).shape == self.shape or (not self.shape and value.numel() == 1)

    def describes(self, part: Tensor) -> bool:
        """Whether a program can take a local part of the right shape as it is."""
        meta = meta_of(part)
        if not self.shape:
            meta = meta._replace(shape=self.shape, strides=())
        return meta.dtype is self.dtype and meta.device == self.device and meta.lies_as(self.strides)


class StateSpec:
    """The state that an update needs for one kind of parameter, whose elements are walked in the order of `strides`."""

    def __init__(
        self,
        update: Update,
        param: TensorMeta,
        sharding: Sharding | None,
        strides: tuple[int, ...],
        scalar_device: torch.device,
        takes_subclasses: bool,
    ) -> None:
        self.entries: Mapping[str, StateEntry] = update.entries
        self.obsolete, self.takes_subclasses = update.obsolete, takes_subclasses
        self.param, self._sharding, self._strides, self._scalar_device = param, sharding, strides, scalar_device
        self._rows_are_slices = update.rows_are_slices
        self.is_coded = any(isinstance(entry.format, Blocks) for entry in self.entries.values())
        self.tensors = {name: tuple(map(self.spec_of, entry.format.slots)) for name, entry in self.entries.items()}

    def _shape(self, level: Level, shape: Sequence[int]) -> tuple[int, ...]:
        if level is Level.ROW and self._rows_are_slices:
            return (shape[0], *[1] * (len(shape) - 1))
        return level_shape(level, shape)

    def spec_of(self, stored: Node) -> TensorSpec:
        param, sharding = self.param, self._sharding
        if stored.level is Level.TENSOR:
            return TensorSpec(stored.attr, stored.dtype, self._scalar_device, torch.Size(), (), None)
        if stored.level is Level.ELEMENT:
            dtype = stored.dtype.to_complex() if param.dtype.is_complex else stored.dtype
            return TensorSpec(stored.attr, dtype, param.device, param.shape, self._strides, sharding)
        if stored.level is Level.SHAPED:
            shape = self._declared_shape(stored.attr, torch.Size(sharding.shape) if sharding else param.shape)
            sharding = sharding.replicated(tuple(shape)) if sharding else None
        else:
            shape = torch.Size(self._shape(stored.level, param.shape))
            sharding = sharding.reshaped(self._shape(stored.level, sharding.shape)) if sharding else None
        return TensorSpec(stored.attr, stored.dtype, param.device, shape, contiguous_strides(shape), sharding)

    def _declared_shape(self, name: str, whole: torch.Size) -> torch.Size:
        entry = self.entries[name]
        assert isinstance(entry.kind, Shaped)
        try:
            return torch.empty(entry.kind.shape(whole, *entry.shaping), device="meta").shape
        except Exception as error:
            raise Refusal(f"state {name!r} has no shape for a parameter of shape {tuple(whole)}: {error}") from error
