"""Random bits read from a fixed table, since hashing each element's offset would take a dozen passes.

A draw is the table, repeated as far as needed, from a start that hashes the count and the parameter's index.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, int32

from stepfuse.graph.nodes import Level, Node, node, walk
from stepfuse.graph.values import cast
from stepfuse.graph.vocabulary import position
from stepfuse.storage.fragments import CALLS
from stepfuse.storage.rounding import drawn, mix
from stepfuse.tensors.inference import lasting_tensors

_BITS = 18
_PERIOD = 1 << _BITS


def start_of(value: Node) -> Node | None:
    """Where in the table a value starts, if it is a draw that a per-tensor count seeds."""
    function, args = CALLS.get(value, (None, ()))
    if function is not drawn or args[0].node.level is not Level.TENSOR:
        return None
    count, index = args
    # The high bits of a product part any two parameters, and leave the host little to do for each.
    return ((mix(mix(count) + index + 1) * (cast(position(), int32) * 2 + 1)) >> 32 - _BITS).node


@cache
def starts_in(*roots: Node) -> dict[Node, Node]:
    return {each: start for each in walk(roots) if (start := start_of(each))}


def table_input(start: Node) -> Node:
    return node("noise", (), int32, Level.ELEMENT, start)


def entries(places: Tensor) -> Tensor:
    """Each step permutes the places, so all 16-bit numbers are equally frequent, and rounding has no bias."""
    for odd in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        places = places * odd & _PERIOD - 1
        places = places ^ places >> _BITS // 2
    return places & 0xFFFF


@cache
def _table(device: torch.device) -> Tensor:
    """Two periods, so that one from any start is a view."""
    with lasting_tensors():
        return entries(torch.arange(_PERIOD, dtype=int32, device=device)).repeat(2)


def read_table(starts: Sequence[int], sizes: Sequence[int], skipped: int, device: torch.device) -> Tensor:
    """The draws of several tensors, end to end, from element `skipped` of each. It may be the table's own memory."""
    view = _table(device).as_strided
    parts = [
        view((min(size - done, _PERIOD),), (1,), (start + skipped) % _PERIOD)
        for start, size in zip(starts, sizes, strict=True)
        for done in range(0, size or 1, _PERIOD)
    ]
    return torch.cat(parts) if len(parts) > 1 else parts[0]
