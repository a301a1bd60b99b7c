"""Joining sums and products into torch's compound operations, each of which is one pass over memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stepfuse.backends.eager.builders import converted, is_scalar, make
from stepfuse.graph.nodes import PARAM, Node, node, walk
from stepfuse.graph.stages import is_sweep_input
from stepfuse.graph.values import constant


class _Term(NamedTuple):
    """`scale` times the factors, over `divisor`. It holds two tensors at most."""

    scale: Node | None = None
    factors: tuple[Node, ...] = ()
    divisor: Node | None = None

    @property
    def tensors(self) -> tuple[Node, ...]:
        return (*self.factors, self.divisor) if self.divisor else self.factors

    @property
    def is_linear(self) -> bool:
        return len(self.factors) == 1 and not self.divisor

    def times(self, other: _Term) -> _Term:
        scale = make("mul", self.scale, other.scale) if self.scale and other.scale else self.scale or other.scale
        return _Term(scale, self.factors + other.factors, self.divisor or other.divisor)

    def computed(self) -> Node:
        """The scale comes first, where it keeps a square from overflowing."""
        factors = [*self.factors[:1], *([self.scale] if self.scale else []), *self.factors[1:]]
        if self.divisor and all(map(is_scalar, factors)):
            factors.insert(0, make("reciprocal", self.divisor))
            return _Term(factors=tuple(factors)).computed()
        result = factors[0]
        for each in factors[1:]:
            result = make("mul", result, each)
        return make("div", result, self.divisor) if self.divisor else result

    def added_to(self, total: Node) -> Node:
        if is_scalar(total) or not self.factors or (self.is_linear and (not self.scale or is_scalar(self.factors[0]))):
            return make("add", total, self.computed())
        op = "add_scaled" if self.is_linear else "addcdiv" if self.divisor else "addcmul"
        return make(op, total, *self.tensors, self.scale or 1)


def _uncast(value: Node) -> Node:
    return value.args[0] if value.op == "cast" else value


def _complement(weight: Node) -> Node:
    """One minus a scalar, taken before it is rounded."""
    return converted("cast", make("sub", 1, _uncast(weight)), weight.dtype)


class Fusion:
    """Args:
    homes: the slot that a value is stored in, for those that should be computed there.
    is_number: whether a scalar will be a Python number, which is all that `alpha` and `value` take.
    """

    def __init__(self, roots: Sequence[Node], homes: Mapping[Node, Node], is_number: Callable[[Node], bool]) -> None:
        nodes = walk(roots, is_sweep_input)
        self._uses = Counter([*roots, *(arg for each in nodes if not is_sweep_input(each) for arg in each.args)])
        self._homes, self._is_number = homes, is_number
        self._fused: dict[Node, Node] = {}

    def __call__(self, value: Node) -> Node:
        if value not in self._fused:
            self._fused[value] = value if is_sweep_input(value) or not value.args else self._fuse(value)
        return self._fused[value]

    def _fuse(self, value: Node) -> Node:
        if value.dtype.is_floating_point and value.op in ("add", "sub"):
            return self._sum(value)
        if value.dtype.is_floating_point and value.op in ("mul", "div"):
            return self._product(value).computed()
        return node(value.op, tuple(map(self, value.args)), value.dtype, value.level)

    def _dissolves(self, value: Node, user: Node, *ops: str) -> bool:
        """Whether a value may go into its user's operation. One that is shared or smaller is cheaper alone."""
        return value.op in ops and self._uses[value] == 1 and value.level is user.level

    def _term(self, value: Node, user: Node) -> _Term:
        if is_scalar(value) and self._is_number(value):
            return _Term(None if value is constant(1, value.dtype) else value)
        return (
            self._product(value) if self._dissolves(value, user, "mul", "div", "neg") else _Term(None, (self(value),))
        )

    def _product(self, value: Node) -> _Term:
        left = self._term(value.args[0], value)
        if value.op == "neg":
            return left.times(_Term(constant(-1, value.dtype)))
        right = self._term(value.args[1], value) if value.op == "mul" else _Term(divisor=self(value.args[1]))
        if right.divisor and is_scalar(right.divisor):
            return _Term(None, (make("div", left.computed(), right.divisor),))
        if left.tensors and right.tensors:
            if len(left.tensors) > 1 or (left.divisor and right.divisor):
                left = _Term(None, (left.computed(),))
            if len(right.tensors) > 1:
                right = _Term(None, (right.computed(),))
        return left.times(right)

    def _sum(self, value: Node) -> Node:
        home, (left, right) = self._homes.get(value), value.args
        if value.op == "add" and (ends := self._lerp(value)):
            start, end, weight = ends
            return make("lerp", end, start, _complement(weight)) if end is home else make("lerp", start, end, weight)
        first, second = self._term(left, value), self._term(right, value)
        if value.op == "sub" and not (second.scale or second.divisor) and len(second.factors) < 2 and first.tensors:
            return make("sub", first.computed(), self(right))
        second = second.times(_Term(constant(-1, value.dtype))) if value.op == "sub" else second
        if home and home.attr == PARAM and first.is_linear and (parts := self._parts(right, value)):
            # The weight takes the parts of its update one by one, so that their sum needs no memory.
            total = first.computed()
            for part in parts:
                total = part.times(_Term(constant(-1, value.dtype)) if value.op == "sub" else _Term()).added_to(total)
            return total
        first, second = sorted(
            (first, second),
            key=lambda term: (not term.tensors, term.tensors != (home,), not term.is_linear, bool(term.scale)),
        )
        return (second if second.tensors or second.scale else _Term(constant(1, value.dtype))).added_to(
            first.computed()
        )

    def _parts(self, value: Node, user: Node) -> list[_Term]:
        """The terms of s * (a + b) or s * (a + b) / d, if each is a single operation."""
        if self._dissolves(value, user, "add") and not self._lerp(value):
            terms = [self._term(each, value) for each in value.args]
            return terms if all(term.is_linear for term in terms) else []
        if self._dissolves(value, user, "div") and not is_scalar(value.args[1]):
            parts = self._parts(value.args[0], value)
            if all(part.is_linear for part in parts):
                return [part._replace(divisor=self(value.args[1])) for part in parts]
        if self._dissolves(value, user, "mul") and is_scalar(value.args[1]) and self._is_number(value.args[1]):
            return [part.times(_Term(value.args[1])) for part in self._parts(value.args[0], value)]
        return []

    def _lerp(self, value: Node) -> tuple[Node, Node, Node] | None:
        """The start, end and weight of a + w * (b - a), or of w * a + (1 - w) * b."""
        left, right = value.args
        if not (
            self._dissolves(right, value, "mul") and is_scalar(weight := right.args[1]) and self._is_number(weight)
        ):
            return None
        end = right.args[0]
        if self._dissolves(end, value, "sub") and end.args[1] is left:
            start, end = left, end.args[0]
        elif self._dissolves(left, value, "mul") and is_scalar(left.args[1]) and _complement(left.args[1]) is weight:
            start = left.args[0]
        else:
            return None
        same_shape = not is_scalar(end) and start.level is end.level
        return (self(start), self(end), weight) if same_shape else None
