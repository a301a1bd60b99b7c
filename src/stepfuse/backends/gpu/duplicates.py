"""Bringing the equal ids of sparse gradients together, on the device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stepfuse.backends.runner import IdOutOfRange

# A key is the member's index above this many bits of id. For an id out of range, it is that index minus `BAD_KEY`.
ID_BITS, BAD_KEY = 40, 2**30


class Runs(NamedTuple):
    """All members' keys in order. Equal ones form a run, in which they keep the order that they came in."""

    keys: Tensor
    order: Tensor  # where each key came from
    runs: Tensor  # the number of each key's run
    starts: Tensor  # where each run starts, and then where the last one ends


def find_runs(keys: Tensor) -> tuple[Runs, int]:
    """The runs, and the length of the longest. This waits for the device, once."""
    keys, order = keys.sort(stable=True)
    runs = keys.diff(prepend=keys[:1]).ne(0).cumsum(0)
    starts = torch.searchsorted(runs, torch.arange(len(keys) + 1, device=keys.device))
    lowest, longest = torch.stack((keys[0], starts.diff().max())).tolist()
    if lowest < 0:
        raise IdOutOfRange(lowest + BAD_KEY)
    return Runs(keys, order, runs, starts), longest
