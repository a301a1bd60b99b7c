"""One call's ids, in the form that pooling takes, and what can be wrong with them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

ID_DTYPES = (torch.int64, torch.int32)


class BadBags(IndexError, ValueError, RuntimeError):
    """Ids or offsets that cannot be looked up. torch's module raises any of these three, by the path that it takes."""


def snapshot(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A flat copy, which the loader cannot overwrite before the step."""
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format).view(-1)


class Bags(NamedTuple):
    """`batch` bags for each table. The tensors are flat and contiguous, and nobody else has them."""

    batch: int
    ids: Tensor  # int64
    offsets: Tensor | None  # int64, where each bag starts and then where the last ends; None if all have one length
    weights: Tensor | None  # float64
    is_mean: bool
    padding: int | None
    label: str  # names a table, given its number

    def all_offsets(self, tables: int) -> Tensor:
        if self.offsets is not None:
            return self.offsets
        return torch.arange(tables * self.batch + 1, device=self.ids.device) * (
            len(self.ids) // max(tables * self.batch, 1)
        )

    def borders(self, tables: int) -> list[int]:
        """Where each table's ids start, and then where the last one's end."""
        if self.offsets is None or not self.batch:
            share = self.ids.numel() // tables
            return [share * at for at in range(tables + 1)]
        return self.offsets[:: self.batch].tolist()

    def check_ends(self, tables: int) -> None:
        borders = self.borders(tables)
        if borders[0] != 0:
            raise BadBags(f"{self.label.format(0)}: offsets must start at 0, not at {borders[0]}")
        if borders[-1] != len(self.ids):
            cause = f"offsets must end at the number of ids, {len(self.ids)}, not at {borders[-1]}"
            raise BadBags(f"{self.label.format(tables - 1)}: {cause}")

    def check(self, tables: Sequence[Tensor]) -> None:
        """Raise for the first offset or id that is out of range."""
        self.check_ends(len(tables))
        if self.offsets is not None and (bad := (self.offsets.diff() < 0) | (self.offsets[1:] > len(self.ids))).any():
            at = int(bad.nonzero()[0])
            start, stop = self.offsets[at : at + 2].tolist()
            cause = f"the offsets of bag {at % self.batch} run from {start} to {stop}, among {len(self.ids)} ids"
            raise BadBags(f"{self.label.format(at // self.batch)}: {cause}")
        parts = [self.ids[start:stop] for start, stop in pairwise(self.borders(len(tables)))]
        outside = [(ids < 0) | (ids >= len(table)) for ids, table in zip(parts, tables, strict=True)]
        if torch.cat(outside).any():  # one wait for the device
            at = next(at for at, each in enumerate(outside) if each.any())
            cause = f"id {int(parts[at][outside[at]][0])} is out of range for its {len(tables[at])} rows"
            raise BadBags(f"{self.label.format(at)}: {cause}")
