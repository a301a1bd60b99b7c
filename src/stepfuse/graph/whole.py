"""The part of a rule that torch computes, on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from stepfuse.graph.hyperparameters import Table, is_known_to_the_host
from stepfuse.graph.nodes import Level, Node, node
from stepfuse.graph.values import RuleError, Value, as_float


class TorchCall(NamedTuple):
    """The `attr` of a "torch" node, whose arguments are the values that the function gets as stacks."""

    function: Callable[..., Any]
    # Its further arguments: per-tensor nodes, tables, constants, and tuples of those.
    settings: tuple[Hashable, ...]


def results_of(call: Node) -> list[Node]:
    """A "whole" node for each stack. The argument is stored there before the call, and the result read after it."""
    return [node("whole", (each, call), each.dtype, each.level, at) for at, each in enumerate(call.args)]


def _is_stack(argument: Any) -> bool:
    return isinstance(argument, Value) and argument.node.level in (Level.ELEMENT, Level.SHAPED)


def _setting(argument: Any) -> Hashable:
    if isinstance(argument, tuple):
        return tuple(map(_setting, argument))
    if isinstance(argument, Value) and is_known_to_the_host(argument.node):
        return argument.node
    if argument is None or isinstance(argument, Table | int | float | str | torch.dtype):
        return argument
    raise RuleError("after its tensors, whole takes only constants, hyperparameters, counts and scalar state")


def whole(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply a torch function to values as a whole.

    The first `arguments` have one number per element, or are `Shaped` state. `function` gets each as a stack over
    tensors of one shape, which it may overwrite, and returns a new stack, or None for no change, for each. The other
    arguments reach it as Python's values: hyperparameters as the group holds them, and what follows from counts.
    """
    stacks = tuple(as_float(each).node for each in takewhile(_is_stack, arguments))
    if not callable(function) or not stacks or stacks[0].level is not Level.ELEMENT:
        raise RuleError("whole takes a function, and then a value that has one number per element")
    attr = TorchCall(function, tuple(map(_setting, arguments[len(stacks) :])))
    results = tuple(map(Value, results_of(node("torch", stacks, stacks[0].dtype, Level.SHAPED, attr))))
    return results if len(results) > 1 else results[0]
