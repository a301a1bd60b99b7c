"""Which function of a format made a node, for back ends that have a shorter way to its result."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from stepfuse.graph.nodes import Node
from stepfuse.graph.values import Value

_Function = TypeVar("_Function", bound=Callable[..., Value])

# Beside the graph, so that kernels see only the operations. Nodes are interned, and this grows no faster than they do.
CALLS: dict[Node, tuple[Callable[..., Value], tuple[Any, ...]]] = {}


def fragment(function: _Function) -> _Function:
    @wraps(function)
    def recorded(*args: Any) -> Value:
        result = function(*args)
        CALLS[result.node] = recorded, args
        return result

    return cast(_Function, recorded)
