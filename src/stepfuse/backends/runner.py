"""What every back end offers: one program, run stage by stage over many tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from stepfuse.graph.nodes import Node
from stepfuse.graph.stages import Program

Number: TypeAlias = "float | Tensor"


class Extent(NamedTuple):
    """One tensor of a batch, counted in real numbers."""

    size: int
    width: int  # of the rows that blocks, sparse ids or factors refer to; at least 1
    height: int  # rows per matrix
    group: int  # its row in the batch's hyperparameters
    # Facts that a graph can ask for. They describe the whole parameter, not a shard.
    numel: int
    rows: int
    position: int


class IdOutOfRange(IndexError):
    """A sparse gradient names a row that its parameter lacks."""

    def __init__(self, member: int) -> None:
        super().__init__(member)
        self.member = member


class Runner(ABC):
    """Tensors are named by their index in `extents`. Only the last stage's `prologue` and `sweep` write to them."""

    name: str

    def __init__(self, program: Program, extents: Sequence[Extent], device: torch.device, sparse: bool) -> None:
        self.program, self.extents, self.device, self.sparse = program, extents, device, sparse
        self.entries: dict[int, tuple[Tensor, Tensor]] = {}

    @abstractmethod
    def source(self) -> str:
        """The code that runs."""

    @abstractmethod
    def compile(self) -> None:
        """Get the kernels ready, if they are not."""

    @abstractmethod
    def set_present(self, members: Sequence[int]) -> None:
        """Choose the tensors that take part from now on."""

    @abstractmethod
    def set_numbers(self, rows: Sequence[Sequence[Number]]) -> None:
        """Give `program.numbers` for each group."""

    @abstractmethod
    def set_shared(self, numbers: Mapping[str, Number]) -> None:
        """Give those of `program.shared` that are known so far."""

    @abstractmethod
    def attach(self, operand: Node, member: int, tensor: Tensor) -> None:
        """Point a slot or a scratch value at a tensor, until `release`."""

    def attach_stack(self, operand: Node, members: Sequence[int], stack: Tensor) -> None:
        for at, member in enumerate(members):
            self.attach(operand, member, stack[at])

    def attach_entries(self, member: int, ids: Tensor, values: Tensor) -> None:
        """Give a sparse gradient: contiguous row ids, in any order and with repeats, and a row of values for each."""
        self.entries[member] = ids, values

    @abstractmethod
    def group_entries(self) -> None:
        """Find equal ids. Raises IdOutOfRange."""

    @abstractmethod
    def column(self, value: Node) -> Tensor:
        """A sum or coefficient of every tensor, as float64. A sum is zero for those that take no part."""

    @abstractmethod
    def set_column(self, value: Node, numbers: Tensor) -> None:
        """Give the result of a host function, or replace a sum."""

    def column_total(self, value: Node) -> Number:
        return self.column(value).sum()

    @abstractmethod
    def prologue(self, stage: int) -> None: ...

    @abstractmethod
    def sweep(self, stage: int) -> None: ...

    def release(self) -> None:
        """Let go of this step's tensors."""
        self.entries.clear()
