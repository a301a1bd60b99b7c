"""The tensors that share one program on one device, and so one kernel launch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stepfuse.backends.runner import Extent, IdOutOfRange, Runner
from stepfuse.backends.tables import TableRunner
from stepfuse.graph.nodes import PARAM, Node
from stepfuse.graph.stages import Program
from stepfuse.plan.host_calls import run_host_calls
from stepfuse.plan.matrices import Stack
from stepfuse.plan.memory import Refusal
from stepfuse.plan.recipe import Recipe, Route
from stepfuse.plan.settings import GroupSettings
from stepfuse.plan.sparse import OUT_OF_RANGE


class Member(NamedTuple):
    """A parameter of a plan."""

    number: int  # its index among the step's parameters
    position: int  # its index in the optimizer, which seeds its random bits
    recipe: Recipe
    settings: GroupSettings
    # Where the parameter and its state tensors are in the plan's list of held tensors.
    places: Mapping[str, int]


class Batch:
    def __init__(self, program: Program, members: Sequence[Member], reads_ahead: bool) -> None:
        """With `reads_ahead`, all stages but the last run before any batch writes."""
        self.program, self.members = program, members
        self.writing_stages = range(len(program.stages) - 1 if reads_ahead else 0, len(program.stages))
        first = members[0].recipe
        groups = {settings: row for row, settings in enumerate(dict.fromkeys(member.settings for member in members))}
        self._values = [settings.values for settings in groups]
        self._number_keys = [each.attr for each in program.numbers]
        self._numbers_version = -1
        self.grad = program.grad
        self._held_slots = [each for each in program.slots if each is not self.grad]
        self.writes_param = any(each.attr == PARAM for each in program.stores)

        def extent(member: Member) -> Extent:
            recipe, shape = member.recipe, member.recipe.whole_shape
            numel = math.prod(shape) * (2 if recipe.situation.param.dtype.is_complex else 1)
            return Extent(
                recipe.size,
                recipe.width,
                recipe.height,
                groups[member.settings],
                numel,
                shape[0] if shape else 1,
                member.position,
            )

        is_sparse = self.grad is not None and first.route is Route.SPARSE
        self.runner: Runner = first.backend(
            program, list(map(extent, members)), first.situation.param.device, is_sparse
        )
        self.tables = self.runner if isinstance(self.runner, TableRunner) else None
        self._places = np.array(
            [[member.places[each.attr] for each in self._held_slots] for member in members], np.intp
        )
        self.present: list[int] = []
        self._stacks: list[Stack] = []
        self.needs_tensors = bool(not self.tables or program.calls or program.scratch)

    def choose(self, present: list[int]) -> None:
        self.present = present
        self.runner.set_present(present)

    def point(self, addresses: np.ndarray) -> None:
        """Fill in where the parameters and their state are."""
        if self.tables:
            self.tables.table[:, [self.tables.layout.operands[each] for each in self._held_slots]] = addresses[
                self._places
            ]

    def prepare(self, numbers_version: int) -> None:
        """Compile, and take up the groups' numbers if they have changed."""
        self.runner.compile()
        if numbers_version != self._numbers_version:
            keys = self._number_keys
            self.runner.set_numbers(
                [[values[key] if at is None else values[key][at] for key, at in keys] for values in self._values]
            )
            self._numbers_version = numbers_version

    def group_entries(self) -> None:
        try:
            self.runner.group_entries()
        except IdOutOfRange as error:
            raise Refusal(OUT_OF_RANGE, self.members[error.member].number) from None

    def take_tensors(self, held: Sequence[Tensor], grads: Sequence[Any]) -> None:
        """Hand over the tensors themselves, for the work that torch or Python does."""
        operands: dict[int, dict[Node, Tensor]] = {}
        places = self._places.tolist()
        for at in self.present:
            operands[at] = dict(zip(self._held_slots, map(held.__getitem__, places[at]), strict=True))
            if self.grad and not self.runner.sparse:
                operands[at][self.grad] = grads[self.members[at].number]
            if not self.tables:
                for operand, tensor in operands[at].items():
                    self.runner.attach(operand, at, tensor)
        if self.program.calls:
            run_host_calls(self.runner, self._values, operands)
        if self.program.scratch:
            alike = defaultdict(list)
            for at in self.present:
                member = self.members[at]
                alike[member.recipe.situation.param.shape, member.recipe.situation.sharding, member.settings].append(at)
            self._stacks = [
                Stack(self.runner, self.members[ats[0]].recipe, settings.values, ats, [operands[at] for at in ats])
                for (_, _, settings), ats in alike.items()
            ]

    def run(self, index: int) -> None:
        self.runner.prologue(index)
        for stack in self._stacks:
            stack.before_sweep(self.program.stages[index])
        self.runner.sweep(index)
        for stack in self._stacks:
            stack.after_sweep(self.program.stages[index])

    def release(self) -> None:
        self.runner.release()
        self._stacks.clear()
