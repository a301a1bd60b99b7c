"""Running a program on Triton kernels. A step uploads one buffer of tables, and a dense one never waits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepfuse.backends.cache import load_module
from stepfuse.backends.gpu.duplicates import Runs, find_runs
from stepfuse.backends.gpu.launcher import Kernel, on_device, upload
from stepfuse.backends.gpu.numbers import bits_and_reference
from stepfuse.backends.gpu.obstacles import triton_obstacle
from stepfuse.backends.gpu.source import gpu_source, shared_names
from stepfuse.backends.gpu.spelling import FIRST_ADDRESS, SETTINGS, gradient_slot, row_width
from stepfuse.backends.gpu.walks import (
    BRANCHES,
    FLAT_THREADS,
    SPARSE,
    Walk,
    dense_chunks,
    sparse_chunks,
    tile_rows,
    walk_of,
)
from stepfuse.backends.host_calls import call_results
from stepfuse.backends.runner import FIELDS, BatchMember, Number, Operands
from stepfuse.backends.tables import TableRunner
from stepfuse.graph.hyperparameters import read_numbers
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.stages import Program
from stepfuse.storage.choice import working_dtype

# One member's keys or partial sums are shared by a program for each `_SHARE` of them, up to `_MOST_SHARERS`.
_SHARE, _MOST_SHARERS = 8192, 128


class _Route(NamedTuple):
    """What a stage's launches need to know of it."""

    walk: Walk | None
    shared: list[str]


@cache
def _routes(program: Program) -> list[_Route]:
    return [_Route(walk_of(program, each) if each.sweep_roots else None, shared_names(each)) for each in program.stages]


@cache
def _kernel(device: torch.device, program: Program, name: str, threads: int, *constants: int) -> Kernel:
    return Kernel(device, getattr(load_module(gpu_source(program)), name), threads, *constants)


def _sharers(numbers: int) -> int:
    return min(numbers // _SHARE + 1, _MOST_SHARERS)


class _Launches(NamedTuple):
    """A stage's kernels for one batch."""

    prologue: Kernel | None
    sweeps: dict[int, Kernel]  # by the width of their tiles
    finish: Kernel | None
    parts: list[int]  # where each reduction's parts begin, and then where the last one's end, in bytes


class GpuRunner(TableRunner):
    """The uploaded words are the members' rows, their groups' numbers, their records, and a table for each walk."""

    name = "gpu"
    scalar_dtype = torch.float64

    @classmethod
    def obstacle(cls, device: torch.device, dtypes: set[torch.dtype]) -> str | None:
        return triton_obstacle(device)

    def __init__(self, program: Program, members: Sequence[BatchMember], device: torch.device) -> None:
        super().__init__(program, members, device)
        count, self._routes = len(members), _routes(program)
        self._groups = {group: at for at, group in enumerate(dict.fromkeys(each.group for each in members))}
        walks = list(dict.fromkeys(each.walk for each in self._routes if each.walk))
        # The records and the walks have a last row for all members together.
        shapes = [(count, row_width(program)), (len(self._groups), 2 * len(program.numbers))]
        shapes += [(count + 1, width) for width in (len(program.places), *(len(each.fields) for each in walks))]
        *starts, length = accumulate((rows * width for rows, width in shapes), initial=0)
        words = np.zeros(length, np.int64)
        self._rows, self._numbers, records, *tables = (
            words[start : start + rows * width].reshape(rows, width)
            for start, (rows, width) in zip(starts, shapes, strict=True)
        )
        self._words, self._records = torch.from_numpy(words.view(np.float64)), records.view(np.float64)
        self._records_start, self._walk_starts = starts[2], dict(zip(walks, starts[3:], strict=True))
        self._tables = dict(zip(walks, tables, strict=True))

        facts = np.frombuffer(b"".join(each.record for each in members), np.int64).reshape(count, -1)
        self._rows[:, :SETTINGS], self._geometry = facts, dict(zip(FIELDS, facts.T, strict=True))
        self._rows[:, SETTINGS] = [starts[1] + self._groups[each.group] * shapes[1][1] for each in members]
        self._addresses = self._rows[:, FIRST_ADDRESS:].T
        self._indexes = np.zeros((4, count), np.int64)  # three addresses and a length
        self._divide()
        self._launches: list[_Launches] = []
        self._held: list[Tensor] = []

    def source(self) -> str:
        return gpu_source(self.program)

    def _divide(self) -> None:
        self._chunks = {
            walk: sparse_chunks(self.program, self._geometry, self._indexes, table)
            if walk.sparse
            else dense_chunks(self.program, walk, self._geometry, table)
            for walk, table in self._tables.items()
        }

    def _kernel(self, name: str, threads: int, *constants: int) -> Kernel:
        return _kernel(self.device, self.program, name, threads, *constants)

    def _sweeps(self, name: str, walk: Walk) -> dict[int, Kernel]:
        """A kernel for each width of tile."""
        if not walk.by_rows:
            return {0: self._kernel(name, FLAT_THREADS)}
        return {each: self._kernel(name, 1, tile_rows(each, walk.sparse), each) for each in self._chunks[walk].launches}

    def compile(self) -> None:
        self._launches = list(map(self._stage_launches, range(len(self._routes))))

    def _stage_launches(self, index: int) -> _Launches:
        stage, walk = self.program.stages[index], self._routes[index].walk
        prologue = self._kernel(f"prologue{index}", 1) if stage.has_prologue else None
        if walk is None:
            return _Launches(prologue, {}, None, [0])
        lengths = self._chunks[walk].lengths
        sizes = (lengths[walk.parts_field(each.level)] * each.dtype.itemsize for each in stage.reductions)
        starts = list(accumulate((each + -each % 8 for each in sizes), initial=0))
        finish = self._kernel(f"finish{index}", FLAT_THREADS) if stage.reductions else None
        return _Launches(prologue, self._sweeps(f"sweep{index}", walk), finish, starts)

    def bind(self, operands: Operands) -> None:
        program, self.settings = self.program, operands.settings
        if sparse := SPARSE in self._tables:
            self._indexes.T[:] = [(*each.addresses(), each.ids.numel()) for each in operands.indexes]
            self._divide()
        if sparse or not self._launches:
            self.compile()
        if not self.line_sums:
            self.allocate_line_sums()
        self._addresses[: len(program.slots)] = np.asarray(operands.addresses).reshape(-1, len(self.members))
        numbers = (each for group in self._groups for each in read_numbers(self.settings[group], program.numbers))
        self._numbers.flat[:] = self._encode(numbers)
        if self.torch_work:
            self.torch_work.bind(operands)
        if program.calls:
            for call, results in zip(program.calls, call_results(program, self.members, operands), strict=True):
                self._records[:-1, program.places[call]] = results

        with on_device(self.device):
            self._uploaded, self._rows_changed = upload(self._words, self.device, self.line_sums), False
            table = self._uploaded.data_ptr()
            self._table_arguments = table, table + 8 * self._records_start
            self._parts = self._allocate(max((each.parts[-1] for each in self._launches), default=0), torch.uint8)
            self._run_arguments = self._find_runs() if sparse else ()

    def _encode(self, numbers: Iterable[Number]) -> list[int]:
        return [word for each in numbers for word in bits_and_reference(each, self.device, self._held)]

    def _allocate(self, length: int, dtype: torch.dtype) -> int:
        """The address of memory that lasts until `release`."""
        if not length:
            return 0
        self._held.append(torch.empty(length, dtype=dtype, device=self.device))
        return self._held[-1].data_ptr()

    def _entries(self, walk: Walk) -> int:
        return self._table_arguments[0] + 8 * self._walk_starts[walk]

    def _find_runs(self) -> tuple[int, ...]:
        """Group the ids, and add up the long runs of equal ones. Returns the addresses of `Runs` and of the trees."""
        chunks = self._chunks[SPARSE]
        if not chunks.lengths["first_id"]:
            return (0,) * (len(Runs._fields) + 1)
        keys = torch.empty(chunks.lengths["first_id"], dtype=torch.int64, device=self.device)
        grid = len(self.members), _sharers(int(self._indexes[-1].max()))
        self._kernel("make_keys", FLAT_THREADS).launch(
            *grid, *self._table_arguments, self._entries(SPARSE), keys.data_ptr()
        )
        runs, longest = find_runs(keys)
        self._held += runs
        trees = self._allocate(
            chunks.lengths["tree"] * (longest > BRANCHES), working_dtype(gradient_slot(self.program).dtype)
        )
        arguments, stride = (*(each.data_ptr() for each in runs), trees), 1
        while max(stride, BRANCHES) < longest:
            self._sweep(SPARSE, self._sweeps("add_duplicates", SPARSE), *arguments, stride)
            stride *= BRANCHES
        return arguments

    def _sweep(self, walk: Walk, kernels: Mapping[int, Kernel], *arguments: int) -> None:
        tables = *self._table_arguments, self._entries(walk), len(self.members)
        for width, (first, count) in self._chunks[walk].launches.items():
            kernels[width].launch(count, 1, *tables, first, *arguments)

    def point_scratch(self, value: Node, addresses: Sequence[int]) -> None:
        self._addresses[len(self.program.slots) + self.program.scratch.index(value)] = addresses
        self._rows_changed = True

    def launch(self, stages: range, shared: Mapping[str, Number]) -> None:
        count, tables = len(self.members), self._table_arguments
        with on_device(self.device):
            if self._rows_changed:
                rows, self._rows_changed = self._rows.size, False
                upload(self._words[:rows], self.device, into=self._uploaded[:rows])
            for index in stages:
                (walk, names), (prologue, sweeps, finish, starts) = self._routes[index], self._launches[index]
                if prologue:
                    prologue.launch(count, 1, *tables, *self._encode(shared[each] for each in names))
                if walk:
                    parts = [self._parts + each for each in starts[:-1]]
                    self._sweep(walk, sweeps, *self._run_arguments, *parts)
                    if finish:
                        sharers = _sharers(self._chunks[walk].most_parts)
                        finish.launch(count + 1, sharers, *tables, self._entries(walk), *parts)

    def _place(self, reduction: Node, member: int) -> int:
        return self._records_start + member * len(self.program.places) + self.program.places[reduction]

    def reduced(self, reduction: Node) -> Tensor:
        if reduction.level is not Level.TENSOR:
            return self.line_sums[reduction]
        first, total = self._place(reduction, 0), self._place(reduction, len(self.members))
        return self._uploaded[first : total : len(self.program.places)]

    def set_reduced(self, reduction: Node, results: Tensor) -> None:
        self.reduced(reduction).copy_(results)

    def total(self, reduction: Node) -> Number:
        return self._uploaded[self._place(reduction, len(self.members))]

    def release(self) -> None:
        super().release()
        self._held.clear()
