"""The tables through which one kernel call reaches many tensors. The CPU and GPU back ends share them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from stepfuse.backends.runner import Extent, Number, Runner
from stepfuse.graph.nodes import BLOCK_SIZE, Node
from stepfuse.graph.stages import Program

# A tensor's row in the table: these, then an address for each operand.
FIELDS = {
    name: at for at, name in enumerate((*Extent._fields, "present", "first_chunk", "chunks", "chunk_size", "ids"))
}


class Layout:
    """Where a program's values sit in the tables."""

    def __init__(self, program: Program) -> None:
        self.operands = {each: len(FIELDS) + at for at, each in enumerate((*program.slots, *program.scratch))}
        self.numbers = {each: at for at, each in enumerate((*program.numbers, *program.shared))}
        self.table_width = len(FIELDS) + len(self.operands)
        self.numbers_width = max(len(self.numbers), 1)
        self.work_width = len(program.columns)
        # A segment is a block of a row. Other programs walk flat memory.
        self.by_segment = program.has_blocks or program.has_factors


class TableRunner(Runner):
    """A runner whose kernels take addresses.

    Its tables are `table` (int64, a row per tensor) and `numbers` (float64, a row per group).
    """

    def __init__(self, program: Program, extents: Sequence[Extent], device: torch.device, sparse: bool) -> None:
        super().__init__(program, extents, device, sparse)
        self.layout = layout = Layout(program)
        self.table = np.zeros((len(extents), layout.table_width), np.int64)
        self.table[:, : len(Extent._fields)] = extents
        self.numbers = np.zeros((self.field("group").max() + 1, layout.numbers_width))
        self._own_numbers = self.numbers[:, : len(program.numbers)]
        self._held: list[Tensor] = []

        size, width = self.field("size"), self.field("width")
        covered = size // width * -(-width // BLOCK_SIZE) * BLOCK_SIZE if layout.by_segment else size
        # Even an empty tensor gets a chunk, so that its sums have a place.
        self.field("chunk_size")[:] = self.chunk_sizes(covered)
        self.set_chunks(np.maximum(-(-covered // self.field("chunk_size")), 1) if not sparse else np.ones_like(size))

    @abstractmethod
    def chunk_sizes(self, sizes: np.ndarray) -> np.ndarray | int:
        """How many elements of each tensor one task takes: a multiple of BLOCK_SIZE."""

    def set_chunks(self, counts: np.ndarray) -> None:
        self.field("chunks")[:] = counts
        self.field("first_chunk")[:] = np.cumsum(counts) - counts

    def find_owners(self) -> np.ndarray:
        """The tensor that each chunk belongs to."""
        return np.repeat(np.arange(len(self.extents), dtype=np.int32), self.field("chunks"))

    def field(self, name: str) -> np.ndarray:
        return self.table[:, FIELDS[name]]

    def addresses(self, operand: Node) -> np.ndarray:
        return self.table[:, self.layout.operands[operand]]

    def set_present(self, members: Sequence[int]) -> None:
        present = self.field("present")
        present[:] = 0
        present[members] = 1

    def set_numbers(self, rows: Sequence[Sequence[Number]]) -> None:
        self._own_numbers[:] = [
            [each if type(each) is float else self.number_at(each, group, at) for at, each in enumerate(row)]
            for group, row in enumerate(rows)
        ]

    def number_at(self, number: Number, group: int | slice, column: int) -> float:
        """What to put in the host's table for a number."""
        return number.item() if isinstance(number, Tensor) else number

    def set_shared(self, numbers: Mapping[str, Number]) -> None:
        for each in self.program.shared:
            if each.attr in numbers:
                column = self.layout.numbers[each]
                self.numbers[:, column] = self.number_at(numbers[each.attr], slice(None), column)

    def attach(self, operand: Node, member: int, tensor: Tensor) -> None:
        self.table[member, self.layout.operands[operand]] = tensor.data_ptr()
        self._held.append(tensor)

    def attach_stack(self, operand: Node, members: Sequence[int], stack: Tensor) -> None:
        self.attach(operand, members[0], stack)
        self.addresses(operand)[members] = stack.data_ptr() + np.arange(len(stack)) * (stack.nbytes // len(stack))

    def release(self) -> None:
        self.entries.clear()
        self._held.clear()
