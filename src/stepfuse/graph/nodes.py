"""The expression graph. Nodes are interned, so equal expressions are one object."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

PARAM = "<param>"
GRAD = "<grad>"
# Marks a sum along a row whose rows are the slices of the first dimension.
SLICE = "<slice>"
BLOCK_SIZE = 256
# The first whole number that float32 cannot add one to.
COUNT_LIMIT = 2**24


class Level(Enum):
    """How often a value changes as a kernel walks a tensor."""

    TENSOR = "tensor"
    MATRIX = "matrix"  # of the last two dimensions
    ROW = "row"
    COLUMN = "column"
    BLOCK = "block"  # up to BLOCK_SIZE elements of one slice of the first dimension
    ELEMENT = "element"
    SHAPED = "tensor of another shape"  # no kernel walks it

    __hash__ = object.__hash__  # Enum's own runs in Python


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    args: tuple[Node, ...]
    dtype: torch.dtype
    level: Level
    attr: Any


_interned: dict[Hashable, Node] = {}


def node(op: str, args: tuple[Node, ...], dtype: torch.dtype, level: Level, attr: Hashable = None) -> Node:
    # Constants go by their text: 0.0 equals -0.0, and NaN equals nothing.
    key = (op, args, dtype, level, repr(attr) if op == "const" else attr)
    return _interned.setdefault(key, Node(op, args, dtype, level, attr))


def slot(key: str, dtype: torch.dtype, level: Level = Level.ELEMENT) -> Node:
    """A tensor in memory: the parameter, its gradient or an entry of its state."""
    return node("load", (), dtype, level, key)


def joined_level(nodes: Iterable[Node]) -> Level:
    levels = {each.level for each in nodes} - {Level.TENSOR}
    if len(levels) > 1:
        levels.discard(Level.MATRIX)
    if len(levels) > 1:
        return Level.ELEMENT
    return levels.pop() if levels else Level.TENSOR


def level_shape(level: Level, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape in which a tensor of `shape` has its values of that level."""
    if level is Level.TENSOR:
        return ()
    if level is Level.ELEMENT:
        return tuple(shape)
    if level is Level.BLOCK:
        return (*shape[:1], -(-math.prod(shape[1:]) // BLOCK_SIZE))
    return (*shape[:-2], shape[-2] if level is Level.ROW else 1, shape[-1] if level is Level.COLUMN else 1)


def walk(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node under `roots` once, arguments first, not looking inside leaves."""
    order: dict[Node, None] = {}
    _visit(roots, is_leaf, order)
    return list(order)


def _visit(nodes: Iterable[Node], is_leaf: Callable[[Node], bool], order: dict[Node, None]) -> None:
    # As a closure this would be a reference cycle, and keep alive whatever `is_leaf` refers to.
    for current in nodes:
        if current not in order:
            if not is_leaf(current):
                _visit(current.args, is_leaf, order)
            order[current] = None
