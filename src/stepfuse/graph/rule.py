"""A rule: an update function and the state that it declares."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

from stepfuse.graph.values import RuleError, Value

UpdateFunction = Callable[[Any, Value, Any, Any], Value]
Action = Callable[[Any, Any, Any], Value]
# Ends the name of the count that tells whether an entry has taken the weight.
STARTED = "_started"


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
        per_slice: one number per slice of the first dimension instead. A string names the hyperparameter that decides.
    """

    exact: bool | str = False
    dense: bool = False
    flush: bool | str = False
    per_slice: bool | str = False


class NonNegative(Signed):
    """One number per element, never below zero. Narrow formats never round a positive one to zero."""


@dataclass(frozen=True)
class FromWeight(Signed):
    """One number per element that starts as the weight, at the first step whose `lr` is not zero.

    It has the master weight's precision, and makes sparse gradients count as their dense equals.
    """

    initial: float = field(default=0.0, init=False)
    exact: bool = field(default=True, init=False)
    dense: bool = field(default=True, init=False)
    per_slice: bool = field(default=False, init=False)


class PerGroup(State):
    """One number per group, kept among the group's keys.

    Its new value may depend on hyperparameters, grand totals and other such state. Every step that is not skipped
    stores it, whether the group has gradients or not.
    """


class PerOptimizer(PerGroup):
    """One number that all groups hold alike. Its new value follows the first group's hyperparameters."""


class Scalar(State):
    """One number per tensor."""


@dataclass(frozen=True)
class PerRow(State):
    """One number per row of the last two dimensions. `dense` is as for `Signed`."""

    dense: bool = False


class PerColumn(State):
    """One number per column of the last two dimensions."""


@dataclass(frozen=True, init=False)
class Shaped(State):
    """A tensor of any shape, in at least float32, which only `whole` reads and changes.

    Args:
        shape: gives its shape from the parameter's. Any further arguments are the hyperparameters of their names.
    """

    shape: Callable[..., Sequence[int]] = tuple

    def __init__(self, shape: Callable[..., Sequence[int]], initial: float | str = 0.0, optional: bool = False) -> None:
        if not callable(shape):
            raise RuleError(f"Shaped takes a function of the parameter's shape, not {shape!r}")
        vars(self).update(shape=shape, initial=initial, optional=optional)

    @property
    def hyperparameters(self) -> list[str]:
        return list(inspect.signature(self.shape).parameters)[1:]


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
    actions: dict[str, Action] = field(default_factory=dict)

    @cached_property
    def group_state(self) -> dict[str, PerGroup]:
        return {name: kind for name, kind in self.state.items() if isinstance(kind, PerGroup)}

    def action(self, name: str) -> Callable[[Action], Action]:
        """Declare `function(p, state, hp)`, which returns the new weight, as something else that the rule can do."""
        if name == "step" or name in self.actions:
            raise RuleError(f"this rule has an action {name!r} already")
        return lambda function: self.actions.setdefault(name, function)

    def check_initial(self, name: str, settings: Mapping[str, Any]) -> None:
        initial = self.state[name].initial
        if isinstance(initial, str) and settings.get(initial) is None:
            raise RuleError(
                f"state {name!r} starts from {initial!r}, which is no number among this optimizer's defaults; "
                "for state that starts from the weight, use ops.FromWeight()"
            )


def rule(fallbacks: Mapping[str, Any] | None = None, /, **state: State) -> Callable[[UpdateFunction], Rule]:
    """Declare `update(p, g, state, hp)`, which returns the new weight, as a rule with the given state."""
    for name, kind in state.items():
        if not isinstance(kind, State):
            raise RuleError(f"state {name!r} must be declared as ops.Signed(), ops.Count() or the like")
        if name.startswith(("ema", "master_", "rounding_")) or name.endswith(("_codes", "_scales")):
            raise RuleError(f"the state name {name!r} is reserved for averaging and number formats")
        if not isinstance(kind.initial, Real | str):
            raise RuleError(f"state {name!r} must start from a number or a hyperparameter's name, not {kind.initial!r}")
        if isinstance(kind, FromWeight) and name + STARTED in state:
            raise RuleError(f"the state name {name + STARTED!r} is reserved: it tells whether {name!r} has started")
    return lambda update: Rule(update, state, fallbacks or {})
