"""Running a rule on symbolic values, and blaming the right line when that fails."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stepfuse.graph.hyperparameters import Hyperparameters
from stepfuse.graph.nodes import Level, Node, joined_level, walk
from stepfuse.graph.rule import Count, PerColumn, PerGroup, PerRow, Rule, Scalar, Shaped, Signed, State
from stepfuse.graph.stages import REDUCTIONS
from stepfuse.graph.values import Operand, RuleError, Value, cast

_LEVELS = {Signed: Level.ELEMENT, PerRow: Level.ROW, PerColumn: Level.COLUMN, Scalar: Level.TENSOR, Count: Level.TENSOR}
_LEVELS |= {PerGroup: Level.TENSOR, Shaped: Level.SHAPED}


def level_of(kind: State) -> Level:
    return next(level for base, level in _LEVELS.items() if isinstance(kind, base))


def _origin(value: Node) -> Node:
    return _origin(value.args[0]) if value.op == "whole" else value


class Weight(Value):
    """The `p` argument of a rule, which also tells what a rule may branch on."""

    def __init__(self, value: Value, is_matrix: bool) -> None:
        super().__init__(value.node)
        self.is_matrix = is_matrix
        self.dtype: torch.dtype = value.node.dtype


class _StateView:
    """The `state` argument of a rule."""

    def __init__(self, rule: Rule, load: Callable[[str], Value], assigned: dict[str, Value]) -> None:
        self.__dict__.update(_rule=rule, _load=load, _assigned=assigned)

    def __getattr__(self, name: str) -> Any:
        if name not in self._rule.state:
            declared = ", ".join(self._rule.state) or "none"
            raise RuleError(f"state.{name} is not declared in @ops.rule(...), which declares {declared}")
        return self._assigned[name] if name in self._assigned else self._load(name)

    def __setattr__(self, name: str, new: Operand) -> None:
        old = getattr(self, name)
        kind = self._rule.state[name]
        if isinstance(kind, Count):
            raise RuleError(f"state.{name} is a count, which advances by itself")
        value, level = cast(new, old.node.dtype), self._load(name).node.level
        if isinstance(kind, PerGroup):
            used = {each.op for each in walk([value.node], lambda each: each.op == "shared")}
            if not used.isdisjoint(("load", "fact", "call", *REDUCTIONS)):
                raise RuleError(
                    f"state.{name} is shared by many tensors, so it can depend only on numeric hyperparameters, "
                    "grand totals and other such state"
                )
        if Level.SHAPED in (level, value.node.level) and _origin(value.node) is not _origin(old.node):
            raise RuleError(f"Shaped state takes only what ops.whole returns in its place, and state.{name} does not")
        if level is not Level.ELEMENT and joined_level([self._load(name).node, value.node]) is not level:
            raise RuleError(f"state.{name} holds one number per {level.value}, not one per {value.node.level.value}")
        self._assigned[name] = value


def trace(
    rule: Rule, action: str, p: Weight, g: Value, load: Callable[[str], Value], hp: Hyperparameters
) -> tuple[Value, dict[str, Value]]:
    """The new weight, and the new value of each state entry that the rule assigns."""
    assigned: dict[str, Value] = {}
    function: Callable[..., Value] = rule.update if action == "step" else rule.actions[action]
    try:
        weight = function(*((p, g) if action == "step" else (p,)), _StateView(rule, load, assigned), hp)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = (Path(__file__).parent, Path(__file__).parent.with_name("update"), Path(torch.__file__).parent)
        outside = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, own))]
        frame = (outside or frames)[-1]
        raise RuleError(f"{error}\n  at {frame.filename}:{frame.lineno}: {frame.line}") from error
    code = getattr(function, "__code__", None)
    place = f"at {code.co_filename}:{code.co_firstlineno}" if code else f"in {function!r}"
    if not isinstance(weight, Value) or weight.node.level is Level.SHAPED:
        raise RuleError(f"a rule returns the new weight, not {weight!r}\n  {place}")
    nodes = walk(each.node for each in (weight, *assigned.values()))
    totals = [each.attr for each in nodes if each.op == "shared" and each.args]
    if repeated := next((name for name in totals if totals.count(name) > 1), None):
        raise RuleError(f"the grand {repeated} is taken of two different values; give each its own name\n  {place}")
    return cast(weight, p.dtype), assigned
