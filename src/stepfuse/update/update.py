"""What the planner is given: for each kind of parameter, named programs and the state that they need."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from stepfuse.graph.hyperparameters import describe
from stepfuse.graph.nodes import SLICE, Level, Node
from stepfuse.graph.rule import Signed, State
from stepfuse.graph.stages import Program
from stepfuse.graph.values import RuleError
from stepfuse.storage.formats import Plain

# The part of a group's settings that selects its programs.
Choices = tuple[tuple[str, Hashable], ...]


class Occasion(NamedTuple):
    """The part of a call that selects programs."""

    action: str = "step"  # any other is done without gradients
    inputs: tuple[str, ...] = ()  # the shared numbers that it is given


class ProgramVariant(NamedTuple):
    """The part of a parameter that selects its programs. Complex dtypes appear as their real parts."""

    gradient: Literal["dense", "sparse", "none"] = "dense"
    weight_dtype: torch.dtype = torch.float32
    grad_dtype: torch.dtype = torch.float32
    scalar_dtype: torch.dtype = torch.float32
    is_matrix: bool = True
    codable: bool = True  # its rows suit 8-bit blocks
    occasion: Occasion = Occasion()
    # The state tensors that the user has placed, and that therefore keep their dtype.
    placed: tuple[tuple[str, torch.dtype], ...] = ()
    # Another parameter lies on its memory. Programs of one name then run for all of them before the next.
    is_tied: bool = False


class StateEntry(NamedTuple):
    """An entry of a parameter's state."""

    format: Plain
    kind: State
    # Whether it may start afresh beside entries that have been used.
    may_lack: bool = True
    # Whether the rule declares it. Code that was written for torch knows of no others.
    is_declared: bool = False
    # For a count that only tells whether other entries have been used: their names.
    dates: tuple[str, ...] = ()
    # For shaped state, the values of the hyperparameters that its shape depends on.
    shaping: tuple[Hashable, ...] = ()


@dataclass(frozen=True, eq=False)
class Update:
    """The programs run in their order, and are all handed `slots`: the gradient and the parameter first, if at all."""

    slots: tuple[Node, ...] = ()
    programs: Mapping[str, Program] = field(default_factory=dict)
    entries: Mapping[str, StateEntry] = field(default_factory=dict)
    # Keys that would go stale if they stayed in the state.
    obsolete: tuple[str, ...] = ()
    # The new value of each entry of state that the group holds. No program stores these.
    group_stores: Mapping[str, Node] = field(default_factory=dict)

    @cached_property
    def rows_are_slices(self) -> bool:
        """Whether its row values belong to the slices of the first dimension, and not to the last two dimensions."""
        lines = (each for each in self.entries.values() if each.format.level in (Level.ROW, Level.COLUMN))
        kinds = {isinstance(each.kind, Signed) for each in lines}
        kinds |= {each.attr == SLICE for program in self.programs.values() for each in program.line_sums}
        if len(kinds) > 1:
            raise RuleError("a rule can have values per slice, or per row and column, but not both")
        return True in kinds


class UpdateBuilder(ABC):
    # Every setting that the programs may read, with its value where a group lacks it.
    fallbacks: Mapping[str, Any]
    # The state entries that hold one number per tensor.
    scalar_keys: tuple[str, ...] = ()
    # Whether all state is the caller's, to be updated as it is and never added to.
    borrows_state = False

    def describe(self, key: str, value: Any) -> Hashable:
        """Check a setting, and return the part of it that selects programs."""
        return describe(value)

    def check_together(self, groups: Sequence[Mapping[str, Any]]) -> None:  # noqa: B027
        """Check what must hold across groups."""

    @abstractmethod
    def build(self, choices: Choices, variant: ProgramVariant) -> Update:
        """Where a sparse gradient must count as its dense equal, none of the programs is sparse."""
