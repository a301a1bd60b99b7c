"""What every back end offers: one program, run stage by stage over many tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from stepfuse.graph.nodes import COUNT_LIMIT as COUNT_LIMIT
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.stages import Program
from stepfuse.tensors.pooled import SparseIndex
from stepfuse.tensors.shards import Sharding

Number: TypeAlias = "float | Tensor"


class Geometry(NamedTuple):
    """A parameter's local part as a program walks it, counted in real numbers. Any of the sizes may be zero.

    Its `size` elements are `matrices` of `height` rows of `width`. For a dense program with values per row or column,
    those are the last two dimensions. Otherwise there is one matrix, whose rows are what a sparse id names, or else the
    slices of the first dimension, which blocks divide.
    """

    size: int
    matrices: int
    height: int
    width: int
    # Facts that a graph can ask for. They describe the whole parameter, not a shard.
    numel: int
    rows: int
    whole_height: int
    whole_width: int

    def count(self, level: Level) -> int:
        """How many rows, columns or matrices there are."""
        return self.matrices * (self.height if level is Level.ROW else self.width if level is Level.COLUMN else 1)


class BatchMember(NamedTuple):
    """One parameter of a batch."""

    group: int
    position: int  # its index in the optimizer, which is a fact too
    geometry: Geometry
    shape: torch.Size  # of its local part
    sharding: Sharding | None
    record: bytes  # `FIELDS` as int64

    def fact(self, name: str) -> int:
        return self.position if name == "position" else getattr(self.geometry, name)


FIELDS = {name: at for at, name in enumerate(("group", "position", *Geometry._fields))}


class Operands(NamedTuple):
    """One step's tensors for a runner. They have been checked, are dense in the order of the walk, and lie apart.

    `tensors` holds every member's first slot of `program.slots`, then every member's second, and so on. A sparse
    gradient stands there as its values: contiguous, in rows of the walk's width.
    """

    tensors: Sequence[Tensor]
    addresses: array[int]  # of `tensors`, if the runner takes addresses
    indexes: Sequence[SparseIndex]  # for each member, if the program is sparse
    settings: Sequence[Mapping[str, Any]]  # of every group of the optimizer


class IdOutOfRange(IndexError):
    """A sparse gradient names a row that its parameter lacks."""

    def __init__(self, member: int) -> None:
        super().__init__(member)
        self.member = member


class CountsFull(OverflowError):
    """One of `program.counts` has reached `COUNT_LIMIT`."""


class Runner(ABC):
    """Runs a program on fixed members. A step calls `bind`, then `run` until all stages are done, then `release`.

    A runner is made whenever other parameters have a gradient than in the last step, so making one must be cheap.
    One whose step raised is never used again. It runs with gradients enabled only under `differentiable=True`.
    """

    name: ClassVar[str]
    # Whether it writes through addresses, and so needs plain tensors and leaves their version counters to the caller.
    takes_addresses: ClassVar[bool] = False
    # The narrowest dtype for state of one number per tensor. A runner that cannot read its counts asks for float64.
    scalar_dtype: ClassVar[torch.dtype] = torch.float32

    @staticmethod
    def scalar_device(device: torch.device) -> torch.device:
        """Where state of one number per tensor lives, for parameters on `device`."""
        return device

    @staticmethod
    def kernel_kind(program: Program, geometry: Geometry) -> Hashable:
        """The members of one runner agree on this."""
        return None

    @classmethod
    def obstacle(cls, device: torch.device, dtypes: set[torch.dtype]) -> str | None:
        """Why it cannot step tensors of these dtypes on this device, if it cannot."""
        return None

    def __init__(self, program: Program, members: Sequence[BatchMember], device: torch.device) -> None:
        self.program, self.members, self.device = program, members, device

    @abstractmethod
    def source(self) -> str:
        """The code that runs."""

    def compile(self) -> None:  # noqa: B027
        """Get the kernels ready ahead of the first `bind`, which does it otherwise."""

    @abstractmethod
    def bind(self, operands: Operands) -> None:
        """Take this step's tensors and numbers, and do all that can fail: compile, call host functions, group ids.

        It changes no operand. Raises IdOutOfRange and CountsFull.
        """

    @abstractmethod
    def run(self, stages: range, shared: Mapping[str, Number]) -> None:
        """Run these stages, and the `whole` functions whose arguments they produce.

        `shared` has those of `program.shared` that the stages read. Reading stages may be run again.
        """

    @abstractmethod
    def reduced(self, reduction: Node) -> Tensor:
        """The results of a reduction that has been run, flat, member after member. Other shards are still missing."""

    @abstractmethod
    def set_reduced(self, reduction: Node, results: Tensor) -> None:
        """Replace them. `results` may be on another device."""

    def total(self, reduction: Node) -> Number:
        """A per-tensor sum, added over the members. It is not asked for after `set_reduced`."""
        return self.reduced(reduction).sum()

    @abstractmethod
    def release(self) -> None:
        """Let go of everything that `bind` and `run` were given."""
