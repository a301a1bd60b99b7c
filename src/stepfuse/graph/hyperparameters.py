"""A group's settings as a rule sees them: numbers stay symbolic, and the rest selects the kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import torch

from stepfuse.graph.nodes import Level, Node, node, walk
from stepfuse.graph.values import Operand, RuleError, Value, cast


class Kind(Enum):
    """What tracing knows of a setting whose value it does not see."""

    NEGATIVE = -1
    ZERO = 0
    POSITIVE = 1
    TINY = 2  # positive, but perhaps too small to hide a number that has been flushed to zero
    FUNCTION = 3
    UNUSABLE = 4

    __hash__ = object.__hash__  # Enum's own runs in Python


@dataclass(frozen=True)
class Fixed:
    """A setting whose very value selects the programs, since the shape of some state depends on it."""

    value: Hashable


@dataclass(frozen=True)
class Table:
    """A setting of nested tuples. Only `whole` takes it."""

    key: str


_ZERO, _POSITIVE, _NEGATIVE, _TINY = Kind.ZERO, Kind.POSITIVE, Kind.NEGATIVE, Kind.TINY
_key_of = operator.attrgetter("attr")
# The root of the smallest normal float32 is 1e-19, and vanishes beside this.
_SIZEABLE = 1e-12


def describe(value: Any) -> Hashable:
    """The part of a setting that can select a kernel. Numeric tensors count as positive, so they need not be read."""
    plain = type(value) is float  # the usual case skips two slow instance checks
    if not plain and isinstance(value, torch.Tensor):
        return Kind.UNUSABLE if value.numel() != 1 else bool(value) if value.dtype is torch.bool else _TINY
    if plain or (isinstance(value, Real) and not isinstance(value, bool)):
        return _ZERO if value == 0 else _NEGATIVE if value < 0 else _TINY if value < _SIZEABLE else _POSITIVE
    if value is None or isinstance(value, bool | str | torch.dtype):
        return value
    if isinstance(value, np.ndarray | np.bool_):
        return describe(value.tolist())
    if callable(value):
        return Kind.FUNCTION
    if hasattr(value, "__getitem__") and not isinstance(value, Mapping):
        return tuple(map(describe, value))
    return Kind.UNUSABLE


class _Decided(Value):
    """A value whose truth is known while tracing."""

    def __init__(self, source: Node, truth: bool) -> None:
        super().__init__(source)
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Value]:
    def method(self: _Number, other: Operand) -> Value:
        result: Value = compare(Value(self.node), other)
        if isinstance(other, Value) or other != 0:
            return result
        return _Decided(result.node, compare(self._sign, 0))

    return method


class _Number(_Decided):
    """A numeric hyperparameter. Its sign is known, so a rule may branch on a comparison with zero."""

    def __init__(self, key: str, index: int | None, sign: int) -> None:
        super().__init__(node("number", (), torch.float64, Level.TENSOR, (key, index)), sign != 0)
        self._sign = sign

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def is_known_to_the_host(value: Node) -> bool:
    """Whether it follows from hyperparameters, facts and scalar state, and so is known before any sweep."""
    return all(each.level is Level.TENSOR and each.op not in ("shared", "call") for each in walk([value]))


def _host_function(key: str) -> Callable[..., Value]:
    def call(*operands: Operand) -> Value:
        args = tuple(cast(each, torch.float64).node for each in operands)
        if not all(map(is_known_to_the_host, args)):
            raise RuleError(f"hp.{key} runs in Python, so it takes only hyperparameters, counts and scalar state")
        return Value(node("call", args, torch.float64, Level.TENSOR, key))

    return call


class Hyperparameters:
    """The `hp` argument of a rule. The keys that it is asked for are added to `asked`."""

    def __init__(self, choices: Mapping[str, Hashable], asked: set[str] | None = None) -> None:
        self._choices, self._asked = choices, set() if asked is None else asked

    def __getattr__(self, key: str) -> Any:
        if key not in self._choices:
            raise RuleError(f"hp.{key} is not among this optimizer's defaults: {', '.join(self._choices)}")
        self._asked.add(key)
        choice = self._choices[key]
        if isinstance(choice, Fixed):
            return choice.value
        if isinstance(choice, tuple) and any(isinstance(each, tuple) for each in choice):
            return Table(key)
        if isinstance(choice, tuple):
            return tuple(_symbol(key, index, each) for index, each in enumerate(choice))
        return _symbol(key, None, choice)


def _symbol(key: str, index: int | None, choice: Hashable) -> Any:
    if choice is Kind.UNUSABLE:
        raise RuleError(f"{key} must be a number, a 1-element tensor, a string, a bool or a tuple of those")
    if choice is Kind.FUNCTION:
        return _host_function(key)
    return _Number(key, index, min(choice.value, 1)) if isinstance(choice, Kind) else choice


def read_numbers(settings: Mapping[str, Any], numbers: Sequence[Node]) -> list[Any]:
    return [settings[key] if at is None else settings[key][at] for key, at in map(_key_of, numbers)]


def read_number(settings: Mapping[str, Any], number: Node) -> Any:
    key, index = number.attr
    return settings[key] if index is None else settings[key][index]
