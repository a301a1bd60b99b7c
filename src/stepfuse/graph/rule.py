"""A rule: an update function and the state that it declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stepfuse.graph.values import RuleError, Value

UpdateFunction = Callable[[Any, Value, Any, Any], Value]


@dataclass(frozen=True)
class State:
    """An entry of each parameter's state. It exists only if the rule uses it.

    Args:
        initial: its first value: a number, or the name of a constructor argument. "lr" is the learning rate
            of the parameter's first step.
        optional: a checkpoint may lack it, as when it depends on an option that was off.
    """

    initial: float | str = 0.0
    optional: bool = False


@dataclass(frozen=True)
class Signed(State):
    """One number per element.

    Args:
        exact: never store it in fewer than 32 bits. A string names the hyperparameter that decides.
        dense: it changes where the gradient is zero, so sparse gradients count as their dense equals.
        flush: store zero in place of subnormal values, which slow many processors down. Say so only if that cannot
            change the step. A string names an epsilon that hides them when it is 1e-12 or more.
    """

    exact: bool | str = False
    dense: bool = False
    flush: bool | str = False


class NonNegative(Signed):
    """One number per element, never below zero. Narrow formats never round a positive one to zero."""


class Scalar(State):
    """One number per tensor."""


class PerRow(State):
    """One number per row of the last two dimensions."""


class PerColumn(State):
    """One number per column of the last two dimensions."""


@dataclass(frozen=True)
class Count(State):
    """The tensor's step number, from 1. It advances by itself, read or not, unless it is optional.

    Args:
        saved_as_int: checkpoints hold a Python int, not a tensor.
        only_if_read: like an optional one, it exists only under the settings that read it, but then it must be there.
    """

    saved_as_int: bool = False
    only_if_read: bool = False


@dataclass(frozen=True, eq=False)
class Rule:
    update: UpdateFunction
    state: Mapping[str, State]
    # Hyperparameters that a group may lack, with the values they then have.
    fallbacks: Mapping[str, Any]


def rule(fallbacks: Mapping[str, Any] | None = None, /, **state: State) -> Callable[[UpdateFunction], Rule]:
    """Declare `update(p, g, state, hp)`, which returns the new weight, as a rule with the given state."""
    for name, kind in state.items():
        if not isinstance(kind, State):
            raise RuleError(f"state {name!r} must be declared as ops.Signed(), ops.Count() or the like")
        if name.startswith(("ema", "master_", "rounding_")) or name.endswith(("_codes", "_scales")):
            raise RuleError(f"the state name {name!r} is reserved for averaging and number formats")
    return lambda update: Rule(update, state, fallbacks or {})
