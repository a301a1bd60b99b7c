"""The symbolic numbers that a rule computes with, and how their types combine."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn, TypeAlias

import torch

from stepfuse.graph.nodes import Level, Node, joined_level, node

Operand: TypeAlias = "Value | float"

_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_LOGICAL = frozenset({"bit_and", "bit_or", "bit_xor"})
_LARGEST_UNROLLED_POWER = 8


class RuleError(TypeError):
    """A mistake in an update rule."""


def _unknown(name: str) -> NoReturn:
    raise RuleError(f"{name} is not an operation that rules can use; see stepfuse.ops for those that are")


def _operator(op: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Value:
    """A number that is known only when the kernel runs."""

    def __init__(self, source: Node) -> None:
        self.node = source

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __rtruediv__, __rpow__ = _operator("div", swapped=True), _operator("power", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __eq__: Callable[[Value, Any], Value] = _operator("eq")  # type: ignore[assignment]
    __ne__: Callable[[Value, Any], Value] = _operator("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _operator("bit_and")
    __or__ = __ror__ = _operator("bit_or")
    __xor__ = __rxor__ = _operator("bit_xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("absolute", self)

    def __invert__(self) -> Value:
        return self ^ True

    def __truediv__(self, other: Operand) -> Value:
        per_tensor = isinstance(other, Value) and other.node.level is Level.TENSOR
        if per_tensor and self.node.level is not Level.TENSOR:
            return self * (1 / other)  # one division per tensor, not one per element
        return apply("div", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        return apply("floor", apply("div", self, other))  # a reciprocal would make 49 // 49 zero

    def __rfloordiv__(self, other: Operand) -> Value:
        return apply("floor", other / self)

    def __mod__(self, other: Operand) -> Value:
        return _remainder(self, other)

    def __rmod__(self, other: Operand) -> Value:
        return _remainder(other, self)

    def __pow__(self, exponent: Operand) -> Value:
        if not isinstance(exponent, Value):
            if exponent == 0.5:
                return apply("sqrt", self)
            if exponent in range(1, _LARGEST_UNROLLED_POWER + 1):
                return self if exponent == 1 else self ** (exponent // 2) * self ** (exponent - exponent // 2)
        return apply("power", self, exponent)

    def __bool__(self) -> bool:
        raise RuleError(
            "Python needs a True or False here, but this value is known only when the kernel runs; "
            "use ops.where, ops.minimum or ops.maximum, and & | ~ for logic"
        )

    def __float__(self) -> NoReturn:
        _unknown("a function of Python numbers, such as those in math,")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unknown(f".{name}")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc.nin == 2 and inputs[1] is self and not isinstance(inputs[0], Value):
            # A NumPy scalar on the left of an operator.
            return ufunc(inputs[0].item(), [self], dtype=object)[0]
        _unknown(f"numpy.{ufunc.__name__}")

    @classmethod
    def __torch_function__(cls, func: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"torch's {func.__name__} is not an operation that rules can use; see stepfuse.ops")


def _remainder(a: Any, b: Any) -> Value:
    """With the sign of `b`, as in Python. It is exact for whole numbers."""
    rest = a - a // b * b
    return apply("where", rest * b < 0, rest + b, rest)  # the quotient may have been rounded up to a whole number


def constant(number: float, dtype: torch.dtype) -> Node:
    if not isinstance(number, Real):
        raise RuleError(f"expected a number, got {number!r}")
    exact = bool(number) if dtype is torch.bool else float(number) if dtype.is_floating_point else int(number)
    return node("const", (), dtype, Level.TENSOR, exact)


def cast(x: Operand, dtype: torch.dtype) -> Value:
    """Convert to `dtype`. A value cast to bfloat16 must already be representable in it."""
    if not isinstance(x, Value):
        return Value(constant(x, dtype))
    return x if x.node.dtype is dtype else Value(node("cast", (x.node,), dtype, x.node.level))


def bitcast(x: Value, dtype: torch.dtype) -> Value:
    """The same 32 bits, read as float32 or int32."""
    return Value(node("bitcast", (x.node,), dtype, x.node.level))


def _working_dtype(nodes: list[Node]) -> torch.dtype:
    """Per-tensor values are float64, and take the elements' precision where they meet them."""
    if nodes and all(each.dtype is torch.int32 for each in nodes):
        return torch.int32
    varying = [each for each in nodes if each.level is not Level.TENSOR]
    if not varying:
        return torch.float64
    floats = [each.dtype for each in varying if each.dtype.is_floating_point]
    if floats:
        return max(floats, key=lambda dtype: dtype.itemsize)
    return _working_dtype([arg for each in varying for arg in each.args])  # masks: look at what was compared


def apply(op: str, *operands: Operand) -> Value:
    """An element-wise operation. The first operand of `where` is its condition."""
    nodes = [each.node for each in operands if isinstance(each, Value)]
    if any(each.level is Level.SHAPED for each in nodes):
        raise RuleError("Shaped state has no element-wise operations; give it to ops.whole")
    condition = (cast(operands[0], torch.bool).node,) if op == "where" else ()
    numbers = operands[len(condition) :]
    typed = [each.node for each in numbers if isinstance(each, Value)]
    if op in _LOGICAL or op.startswith("shift"):
        dtype = typed[0].dtype
        if any(each.dtype.is_floating_point for each in typed):
            raise RuleError("&, | and ~ combine comparisons; put each comparison in parentheses")
    elif typed and all(each.dtype is torch.int32 for each in typed):
        dtype = torch.int32
    else:
        dtype = _working_dtype([*condition, *typed])
    args = (*condition, *(cast(each, dtype).node for each in numbers))
    return Value(node(op, args, torch.bool if op in _COMPARISONS else dtype, joined_level(nodes)))


def as_float(x: Value) -> Value:
    """A mask as ones and zeros; any other value unchanged."""
    return x * 1.0 if x.node.dtype is torch.bool else x
