"""The functions that a rule can call."""

from __future__ import annotations

import torch

from stepfuse.graph.nodes import SLICE, Level, Node, node
from stepfuse.graph.values import Operand, RuleError, Value, apply, as_float


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, else `b`. Both are computed."""
    return apply("where", condition, a, b)


def sqrt(x: Operand) -> Value:
    return apply("sqrt", x)


def exp(x: Operand) -> Value:
    return apply("exp", x)


def log(x: Operand) -> Value:
    return apply("log", x)


def floor(x: Operand) -> Value:
    return apply("floor", x)


def sign(x: Value) -> Value:
    """-1, 0 or 1; 0 for NaN, as in torch."""
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0))


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two; NaN if either is."""
    return where(apply("lt", a, b) | apply("ne", a, a), a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two; NaN if either is."""
    return where(apply("lt", b, a) | apply("ne", a, a), a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def lerp(start: Value, end: Operand, weight: Operand) -> Value:
    """`start + weight * (end - start)`."""
    return start + weight * (end - start)


def is_first(count: Value) -> Value:
    """Whether a count that starts from negative zero is untouched: not stepped, and not reset by hand."""
    return (count == 1) & (1 / Value(count.node.args[0]) < 0)


def _fact(name: str) -> Value:
    return Value(node("fact", (), torch.float64, Level.TENSOR, name))


def numel() -> Value:
    """How many real numbers the whole parameter holds, all shards together."""
    return _fact("numel")


def rows() -> Value:
    """The size of the whole parameter's first dimension."""
    return _fact("rows")


def height() -> Value:
    """The size of the whole parameter's second last dimension."""
    return _fact("whole_height")


def width() -> Value:
    """The size of the whole parameter's last dimension."""
    return _fact("whole_width")


def position() -> Value:
    """The parameter's index in its optimizer."""
    return _fact("position")


def _reduce(op: str, x: Value, reach: Level = Level.TENSOR) -> Value:
    summand = as_float(x).node
    return Value(node(op, (summand,), torch.float64 if reach is Level.TENSOR else summand.dtype, reach))


def _per_element(x: Value, functions: str = "total, mean and norm take") -> Value:
    if not isinstance(x, Value) or x.node.level is not Level.ELEMENT:
        raise RuleError(f"{functions} a value that has one number per element")
    return x


def shared(name: str, part: Value | None = None) -> Value:
    """A number that is the same for every tensor of a step: given to the step, or the total of each tensor's `part`."""
    return Value(node("shared", () if part is None else (part.node,), torch.float64, Level.TENSOR, name))


def total(x: Value, dim: int | None = None) -> Value:
    """The sum over the whole parameter, in float64, or along dimension -1 (one number per row) or -2 (per column)."""
    return _reduce("sum", _per_element(x), Level.TENSOR if dim is None else _along(dim)[0])


def mean(x: Value, dim: int | None = None) -> Value:
    """The mean over the whole parameter, or along dimension -1 or -2."""
    return total(x) / numel() if dim is None else total(_per_element(x) * _along(dim)[1], dim)


def largest(x: Value) -> Value:
    """The maximum over the whole parameter."""
    return _reduce("max", _per_element(x, "largest takes"))


def grand_total(name: str, x: Value) -> Value:
    """The sum over all parameters that have a gradient, in all groups and shards. Terms of one `name` add up."""
    if not isinstance(name, str):
        raise RuleError("grand_total takes a name, and then the value to add up")
    return shared(f"total of {name}", total(_per_element(x, "grand_total takes")))


def _split_factor(x: Value) -> tuple[Value, Value | None]:
    """`x` up to its sign, as elements times a per-tensor factor.

    Taking the factor out lets norms of a clipped gradient share the sweep that finds the clipping factor.
    """
    source: Node = x.node
    if source.op == "neg":
        return _split_factor(Value(source.args[0]))
    if source.op == "mul":
        for varying, factor in (source.args, source.args[::-1]):
            if factor.level is Level.TENSOR and varying.level is Level.ELEMENT:
                inner, more = _split_factor(Value(varying))
                return inner, Value(factor) if more is None else Value(factor) * more
    return x, None


def square_sum(x: Value) -> Value:
    """The sum of squares over the whole parameter. It is finite even where a square is too large for `x`'s dtype."""
    return _reduce("square_sum", _per_element(x))


def norm(x: Value) -> Value:
    """The 2-norm of the whole parameter's values of `x`."""
    inner, factor = _split_factor(_per_element(x))
    length = sqrt(square_sum(inner))
    return length if factor is None else abs(factor) * length


def _along(dim: int) -> tuple[Level, Value]:
    """The reach of a sum along that dimension, and one over its length."""
    if dim not in (-1, -2):
        raise RuleError(f"dim must be -1, for one number per row, or -2, for one per column, not {dim!r}")
    reach, length = (Level.ROW, "whole_width") if dim == -1 else (Level.COLUMN, "whole_height")
    return reach, 1 / maximum(_fact(length), 1.0)


def mean_square(x: Value, dim: int) -> Value:
    """The mean of the squares along dimension -1 (one number per row) or -2 (one per column)."""
    (inner, factor), (reach, share) = _split_factor(_per_element(x, "mean_square takes")), _along(dim)
    result = _reduce("square_sum", inner * sqrt(share), reach)  # scaled first, so it overflows only if the mean does
    return result if factor is None else result * factor * factor


def slice_mean(x: Value) -> Value:
    """The mean over each slice of the first dimension."""
    share = _per_element(x, "slice_mean takes") * (rows() / maximum(numel(), 1.0))
    return Value(node("sum", (share.node,), share.node.dtype, Level.ROW, SLICE))


def _matrix_mean(x: Value, level: Level, dim: int) -> Value:
    if x.node.level is Level.MATRIX:
        return x
    if x.node.level is not level:
        raise RuleError(f"{level.value}_mean takes a value that has one number per {level.value}")
    return _reduce("sum", x * _along(dim)[1], Level.MATRIX)


def row_mean(x: Value) -> Value:
    """The mean, over the rows of each matrix, of a value that has one number per row."""
    return _matrix_mean(x, Level.ROW, -2)


def column_mean(x: Value) -> Value:
    """The mean, over the columns of each matrix, of a value that has one number per column."""
    return _matrix_mean(x, Level.COLUMN, -1)
