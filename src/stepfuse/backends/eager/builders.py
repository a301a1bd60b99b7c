"""Making nodes for torch's operations, with their operands in the order that torch takes them."""

from __future__ import annotations

import torch

from stepfuse.graph.nodes import Level, Node, joined_level, node
from stepfuse.graph.values import constant

COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "bit_and", "bit_or", "bit_xor"})


def is_scalar(value: Node) -> bool:
    return value.level is Level.TENSOR


def make(op: str, *operands: Node | float) -> Node:
    """An operation on operands of one dtype. Unless all are scalars, the first is none, as torch's methods want."""
    dtype = next(each.dtype for each in operands if isinstance(each, Node))
    args = tuple(each if isinstance(each, Node) else constant(each, dtype) for each in operands)
    level = joined_level(args)
    if level is Level.TENSOR or not is_scalar(args[0]):
        return node(op, args, dtype, level)
    if op in COMMUTATIVE:
        return make(op, args[1], args[0])
    if op == "sub":
        return make("add", make("neg", args[1]), args[0])
    if op == "div":
        return node(op, args, dtype, level)  # left to fusion, which may find a numerator for it
    return make(op, expanded(args[0], args[1]), *args[1:])


def expanded(value: Node, model: Node) -> Node:
    return node("expand", (value, model), value.dtype, model.level)


def converted(op: str, x: Node, dtype: torch.dtype) -> Node:
    """A cast or a bitcast. One that undoes a lossless one is left out."""
    if x.op == op and x.args[0].dtype is dtype and (op == "bitcast" or dtype.itemsize < x.dtype.itemsize):
        return x.args[0]
    return x if x.dtype is dtype else node(op, (x,), dtype, x.level)
