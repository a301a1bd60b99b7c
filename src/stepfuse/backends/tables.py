"""What the back ends with kernels share: one call reaches many tensors through tables of numbers and addresses."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.runner import Member, Number, Runner
from stepfuse.backends.whole import apply_whole, stackable
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.stages import Program
from stepfuse.tensors.inference import lasting_tensors
from stepfuse.tensors.memory import prefer_huge_pages


class TableRunner(Runner):
    """It owns the memory of `program.scratch`, and pauses the kernels where torch has work."""

    takes_addresses = True

    def __init__(self, program: Program, members: Sequence[Member], device: torch.device) -> None:
        super().__init__(program, members, device)
        self.settings: Sequence[Mapping[str, Any]] = ()
        self.line_sums: dict[Node, Tensor] = {}
        self._stacks: dict[Node, list[Tensor]] = {}

    @abstractmethod
    def point_scratch(self, value: Node, addresses: Sequence[int]) -> None:
        """Note where each member's part of a scratch value is."""

    @abstractmethod
    def launch(self, stages: range, shared: Mapping[str, Number]) -> None:
        """Run the kernels of these stages."""

    def allocate_line_sums(self) -> None:
        for value in self.program.scratch:
            if value.level is not Level.ELEMENT:
                *starts, length = accumulate((each.geometry.count(value.level) for each in self.members), initial=0)
                with lasting_tensors():
                    flat = self.line_sums[value] = torch.empty(length, dtype=value.dtype, device=self.device)
                self.point_scratch(value, [flat.data_ptr() + start * value.dtype.itemsize for start in starts])

    def run(self, stages: range, shared: Mapping[str, Number]) -> None:
        if stages and not self.program.wholes:
            return self.launch(stages, shared)
        first = stages.start
        for index in stages:
            if wholes := [each for each in self.program.stages[index].stores if each.op == "whole"]:
                self._run_through_torch(range(first, index + 1), wholes, shared)
                first = index + 1
        if first < stages.stop:
            self.launch(range(first, stages.stop), shared)

    def _run_through_torch(self, stages: range, wholes: list[Node], shared: Mapping[str, Number]) -> None:
        for value in wholes:
            self._keep_stacks(value, [self._new_stack(value, alike) for alike in self._stackable])
        self.launch(stages, shared)
        for value in wholes:
            pairs = zip(self._stacks[value], self._stackable, strict=True)
            results = [apply_whole(value, stack, self.members[alike[0]], self.settings) for stack, alike in pairs]
            self._keep_stacks(value, results)

    @cached_property
    def _stackable(self) -> list[list[int]]:
        return stackable(self.members)

    def _new_stack(self, value: Node, alike: list[int]) -> Tensor:
        stack = torch.empty(len(alike), *self.members[alike[0]].shape, dtype=value.dtype, device=self.device)
        prefer_huge_pages(stack)
        return stack

    def _keep_stacks(self, value: Node, stacks: list[Tensor]) -> None:
        addresses = [0] * len(self.members)
        for stack, alike in zip(stacks, self._stackable, strict=True):
            start, step = stack.data_ptr(), stack.nbytes // len(alike)
            for layer, at in enumerate(alike):
                addresses[at] = start + layer * step
        self._stacks[value] = stacks
        self.point_scratch(value, addresses)

    def release(self) -> None:
        self.settings = ()
        self._stacks.clear()
