"""What the back ends with kernels share: one call reaches many tensors through tables of numbers and addresses."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.runner import BatchMember, Number, Runner
from stepfuse.backends.whole import TorchWork, new_stack
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.stages import Program
from stepfuse.tensors.inference import lasting_tensors


class TableRunner(Runner):
    """It owns the memory of `program.scratch`, and pauses the kernels where torch has work."""

    takes_addresses = True

    def __init__(self, program: Program, members: Sequence[BatchMember], device: torch.device) -> None:
        super().__init__(program, members, device)
        self.settings: Sequence[Mapping[str, Any]] = ()
        self.line_sums: dict[Node, Tensor] = {}
        self.torch_work = TorchWork(program, members, device) if program.wholes else None
        self._stacks: dict[Node, Sequence[Tensor]] = {}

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
        work = self.torch_work
        if work is None:
            return self.launch(stages, shared) if stages else None
        first = stages.start
        for index in stages:
            if calls := self.program.stages[index].torch_calls:
                self._run_through_torch(work, range(first, index + 1), calls, shared)
                first = index + 1
        if self.program.writing.start in stages:
            store = work.prepare_stores()
            try:
                self.launch(range(first, stages.stop), shared)
            finally:  # Ctrl-C during the kernel is raised when it has written, and shaped state must keep up
                store()
        elif first < stages.stop:
            self.launch(range(first, stages.stop), shared)

    def _run_through_torch(
        self, work: TorchWork, stages: range, calls: list[Node], shared: Mapping[str, Number]
    ) -> None:
        sizes = [(len(alike), self.members[alike[0]].shape) for alike in work.stacks]
        values = {call: [each for each in self.program.wholes if each.args[1] is call] for call in calls}
        for value in chain.from_iterable(values.values()):
            self._keep_stacks(work, value, [new_stack(*size, value.dtype, self.device) for size in sizes])
        self.launch(stages, shared)
        for call, some in values.items():
            results = work.apply(call, list(zip(*map(self._stacks.__getitem__, some), strict=True)), shared)
            for value, stacks in zip(some, zip(*results, strict=True), strict=True):
                if any(map(is_not, stacks, self._stacks[value])):
                    self._keep_stacks(work, value, stacks)

    def _keep_stacks(self, work: TorchWork, value: Node, stacks: Sequence[Tensor]) -> None:
        addresses = [0] * len(self.members)
        for stack, alike in zip(stacks, work.stacks, strict=True):
            address, step = stack.data_ptr(), stack.nbytes // len(alike)
            for at in alike:
                addresses[at] = address
                address += step
        self._stacks[value] = stacks
        self.point_scratch(value, addresses)

    def release(self) -> None:
        self.settings = ()
        if self.torch_work:
            self.torch_work.release()
            self._stacks.clear()
