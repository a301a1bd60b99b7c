"""Rewriting a sweep in the operations that torch runs fast.

Masks become ones and zeros, since `where` has no foreach form, and on a CPU costs as much as fifty additions.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import float32, int32

from stepfuse.backends.eager.builders import converted, is_scalar, make
from stepfuse.backends.eager.noise import start_of, table_input
from stepfuse.backends.eager.shortcuts import SHORTCUTS
from stepfuse.graph.nodes import Level, Node, joined_level, node
from stepfuse.graph.stages import is_sweep_input
from stepfuse.graph.values import Value, constant
from stepfuse.graph.vocabulary import sign
from stepfuse.storage.fragments import CALLS

_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}


def finite(scalar: Node) -> Node:
    return node("lt", (make("absolute", scalar), constant(math.inf, scalar.dtype)), torch.bool, Level.TENSOR)


def _is_zero(value: Node) -> bool:
    return value.op == "const" and value.attr == 0


def _loses_sign(value: Node, source: Node) -> bool:
    """Whether a value is zero or NaN wherever `source` is NaN."""
    return value is source or (
        value.op in ("mul", "neg", "sign") and any(_loses_sign(arg, source) for arg in value.args)
    )


class Lowering:
    """Args:
    facts: the per-tensor conditions that the host has decided.
    for_lists: use operations that have a foreach form, which comparisons and bit operations lack.
    """

    def __init__(self, facts: Mapping[Node, bool], for_lists: bool) -> None:
        self._facts, self._for_lists = facts, for_lists
        self._lowered: dict[Node, Node] = {}
        self._finite: set[Node] = set()

    def __call__(self, value: Node) -> Node:
        if value not in self._lowered:
            self._lowered[value] = value if is_sweep_input(value) or not value.args else self._lower(value)
        return self._lowered[value]

    def _shortcut(self, value: Node) -> Node | None:
        if start := start_of(value):
            return table_input(start)
        function, args = CALLS.get(value, (None, ()))
        if function not in SHORTCUTS:
            return None
        lowered = [self(each.node) if isinstance(each, Value) else each for each in args]
        return (
            None
            if any(isinstance(each, Node) and is_scalar(each) for each in lowered)
            else SHORTCUTS[function](*lowered)
        )

    def _lower(self, value: Node) -> Node:
        op, dtype = value.op, value.dtype
        if shortcut := self._shortcut(value):
            return shortcut
        if op == "where":
            return self._idiom(value) or self._where(*value.args)
        if op in ("bit_and", "bit_or"):
            for decided, other in (value.args, value.args[::-1]):
                if decided in self._facts:
                    truth = self._facts[decided]
                    return constant(truth, dtype) if truth == (op == "bit_or") else self(other)
        args = [self(arg) for arg in value.args]
        if all(map(is_scalar, args)) and op != "block_max":
            return node(op, tuple(args), dtype, Level.TENSOR)
        if op == "flush" or (op == "block_max" and is_scalar(args[0])):
            return args[0]
        if op in _MIRRORED:
            return self._compare(op, *args)
        if op in ("cast", "bitcast"):
            return (
                self._compare("ne", args[0], constant(0, args[0].dtype))
                if dtype is torch.bool
                else converted(op, args[0], dtype)
            )
        if dtype is torch.bool:
            first, second = sorted(args, key=is_scalar)
            combine = {"bit_and": "mul", "bit_or": "maximum", "bit_xor": "sub"}[op]
            mask = make(combine, first, converted("cast", second, first.dtype))
            return make("absolute", mask) if op == "bit_xor" else mask
        if op == "shift_right" and args[1].op == "const":  # torch's shift copies the sign
            return (
                make("bit_and", make("shift_signed", *args), (1 << 32 - args[1].attr) - 1) if args[1].attr else args[0]
            )
        if op == "sub" and is_scalar(args[0]) and not self._for_lists:
            return make("rsub", *args[::-1])
        return node(op, (args[0],), dtype, Level.BLOCK) if op == "block_max" else make(op, *args)

    def _compare(self, op: str, a: Node, b: Node) -> Node:
        if not self._for_lists:
            return make(_MIRRORED[op], b, a) if is_scalar(a) else make(op, a, b)
        if op == "ne":
            return make("sub", 1, self._compare("eq", a, b))
        mirrored = is_scalar(a)
        x, y = (b, a) if mirrored else (a, b)
        difference = x if _is_zero(y) else make("sub", x, y)
        side = make("sign", difference)  # zero for NaN
        above = make("maximum", side, 0)
        below = make("sub", above, side)
        less, greater = (above, below) if mirrored else (below, above)
        if op == "lt":
            return less
        if op == "eq" and self._is_finite(y):
            distance = make("floor", make("neg", make("absolute", difference)))
            return make("sign", make("maximum", make("add", distance, 1), 0))
        mask = make("sub", 1, greater if op == "le" else make("absolute", side))
        for each in (x, y):
            if is_scalar(each):
                mask = make("mul", mask, converted("cast", node("eq", (each, each), torch.bool, each.level), x.dtype))
            else:
                mask = make("mul", mask, make("sign", make("add", make("absolute", each), 1)))
        return mask

    def _idiom(self, value: Node) -> Node | None:
        """The operation that a `where` spells out, if it is one that torch has."""
        test, a, b = value.args
        if test.op == "lt" and sign(Value(test.args[1])).node is value and not is_scalar(x := self(test.args[1])):
            return make("sign", x)
        keeps_nan = (
            test.op == "bit_or"
            and test.args[1].op == "ne"
            and test.args[1].args in ((a, a), a.args * 2 if a.op == "cast" else ())
        )
        order = test.args[0] if keeps_nan else test
        if order.op != "lt" or order.args not in ((a, b), (b, a)) or all(map(is_scalar, (self(a), self(b)))):
            return None
        op = "minimum" if order.args[0] is a else "maximum"
        if keeps_nan or value.dtype is int32:
            x, limit = self(a), self(b)
            if not self._for_lists and (op, x.op) == ("minimum", "maximum") and limit.op == x.args[1].op == "const":
                return make("clamp", *x.args, limit)
            return make(op, x, limit)
        if b.op == "const" and not math.isnan(b.attr) and not self._for_lists:
            return make(op, make("replace_nan", self(a), b), b)
        return None

    def _where(self, test: Node, *branches: Node) -> Node:
        mask = self(test)
        if mask in self._facts or mask.op == "const":
            return self(branches[not self._facts.get(mask, mask.attr)])
        (a, b), dtype = map(self, branches), branches[0].dtype
        if all(map(is_scalar, (mask, a, b))):
            return node("where", (mask, a, b), dtype, Level.TENSOR)
        if self._for_lists and all(map(self._is_finite, (a, b))):
            mask = converted("cast", mask, dtype)
            terms = [
                make("mul", share, each) for share, each in ((mask, a), (make("sub", 1, mask), b)) if not _is_zero(each)
            ]
            self._finite.add(
                result := make("add", *terms) if len(terms) > 1 else make("mul", mask, a) if _is_zero(b) else terms[0]
            )
            return result
        compared = [self(each) for each in test.args] if test.op == "lt" and self._for_lists else []
        if _is_zero(a) and any(map(_is_zero, compared)) and any(_loses_sign(each, b) for each in compared):
            # The limit is zero or infinite, and a NaN is never among what it should clear.
            limit = make("sub", make("div", 1, converted("cast", mask, dtype)), 1)
            return make("maximum", make("minimum", b, limit), make("neg", limit))
        if dtype not in (float32, int32) or mask.dtype is torch.float64:
            return node("select", (converted("cast", mask, dtype), a, b), dtype, joined_level((mask, a, b)))
        # As integers, even infinities and NaN cancel exactly.
        a, b = (converted("bitcast", each, int32) for each in (a, b))
        if self._for_lists and not is_scalar(mask):  # there is no foreach cast
            mask = make("maximum", make("minimum", converted("bitcast", mask, int32), 1), 0)
        mask = converted("cast", mask, int32)
        return converted("bitcast", make("add", make("mul", make("sub", a, b), mask), b), dtype)

    def _is_finite(self, value: Node) -> bool:
        return value in self._finite or (is_scalar(value) and self._facts.get(finite(value), False))
