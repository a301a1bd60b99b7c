"""Running a rule on symbolic values, and blaming the right line when that fails."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stepfuse.graph.hyperparameters import Hyperparameters
from stepfuse.graph.nodes import Level, joined_level
from stepfuse.graph.rule import Count, PerColumn, PerRow, Rule, Scalar, Signed, State
from stepfuse.graph.values import Operand, RuleError, Value, cast

_LEVELS = {Signed: Level.ELEMENT, PerRow: Level.ROW, PerColumn: Level.COLUMN, Scalar: Level.TENSOR, Count: Level.TENSOR}


def level_of(kind: State) -> Level:
    return next(level for base, level in _LEVELS.items() if isinstance(kind, base))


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
        value, level = cast(new, old.node.dtype), level_of(kind)
        if level is not Level.ELEMENT and joined_level([old.node, value.node]) is not level:
            raise RuleError(f"state.{name} holds one number per {level.value}, not one per {value.node.level.value}")
        self._assigned[name] = value


def trace(
    rule: Rule, p: Weight, g: Value, load: Callable[[str], Value], hp: Hyperparameters
) -> tuple[Value, dict[str, Value]]:
    """The new weight, and the new value of each state entry that the rule assigns."""
    assigned: dict[str, Value] = {}
    try:
        weight = rule.update(p, g, _StateView(rule, load, assigned), hp)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = (Path(__file__).parent, Path(torch.__file__).parent)
        outside = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, own))]
        frame = (outside or frames)[-1]
        raise RuleError(f"{error}\n  at {frame.filename}:{frame.lineno}: {frame.line}") from error
    if not isinstance(weight, Value):
        code = rule.update.__code__
        raise RuleError(f"a rule returns the new weight, not {weight!r}\n  at {code.co_filename}:{code.co_firstlineno}")
    return cast(weight, p.dtype), assigned
