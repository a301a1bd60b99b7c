"""The expression graph. Nodes are interned, so equal expressions are one object."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

PARAM = "<param>"
GRAD = "<grad>"
BLOCK_SIZE = 256


class Level(Enum):
    """How often a value changes as a kernel walks a tensor."""

    TENSOR = "tensor"
    ROW = "row"  # along the last dimension
    COLUMN = "column"  # along the dimension before it
    BLOCK = "block"  # up to BLOCK_SIZE elements of one slice of the first dimension
    ELEMENT = "element"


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
        return Level.ELEMENT
    return levels.pop() if levels else Level.TENSOR


def walk(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node under `roots` once, arguments first, not looking inside leaves."""
    order: dict[Node, None] = {}

    def visit(current: Node) -> None:
        if current not in order:
            if not is_leaf(current):
                for arg in current.args:
                    visit(arg)
            order[current] = None

    for root in roots:
        visit(root)
    return list(order)
