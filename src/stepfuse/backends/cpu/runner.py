"""Launching CPU kernels. Any run of stages is one native call, which Ctrl-C cannot cut in two."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numba
import torch
from torch import Tensor

from stepfuse.backends.cpu.across import AcrossPrinter, suits
from stepfuse.backends.cpu.grouping import Grouping
from stepfuse.backends.cpu.job import AUDIT, OPERATIONS, SMALLEST_CHUNK, TASK
from stepfuse.backends.cpu.native import compile_kernel, converts_float16
from stepfuse.backends.cpu.panels import TALL
from stepfuse.backends.cpu.source import CpuPrinter, lists_all_tasks
from stepfuse.backends.cpu.tasks import Split, chunk_count, list_tasks, partials_size
from stepfuse.backends.cpu.threads import run_on_team
from stepfuse.backends.host_calls import call_results
from stepfuse.backends.runner import BatchMember, CountsFull, Number, Operands
from stepfuse.backends.tables import TableRunner
from stepfuse.graph.hyperparameters import read_numbers
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.stages import Program
from stepfuse.tensors.pooled import SparseIndex

# Below this many elements, waking the threads costs more than they save.
_SMALLEST_SHARED_SWEEP = 49152
# A sparse row costs at least a cache miss, which is worth about this many elements.
_ROW_COST = 64
_FEWEST_SHARED_IDS = 4096


def _source(program: Program, across: bool, width: int | None) -> str:
    return (AcrossPrinter(program) if across else CpuPrinter(program, width)).source()


@cache
def _kernel(program: Program, across: bool, width: int | None) -> ctypes._CFunctionType:
    return compile_kernel(_source(program, across, width))


def _zeros(kind: str, length: int) -> array[Any]:
    return array(kind, bytes(8 * length))


def _address(table: array[Any]) -> int:
    return table.buffer_info()[0]


class CpuRunner(TableRunner):
    name = "cpu"
    kernel_kind = staticmethod(suits)

    @classmethod
    def obstacle(cls, device: torch.device, dtypes: set[torch.dtype]) -> str | None:
        if numba.config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
        if torch.float16 in dtypes and not converts_float16():
            return "the processor that Numba compiles for has no float16 instructions"
        return None

    def __init__(self, program: Program, members: Sequence[BatchMember], device: torch.device) -> None:
        super().__init__(program, members, device)
        groups, _, geometries, _, _, records = zip(*members, strict=True)
        self._groups, count = set(groups), len(members)
        self._across = suits(program, geometries[0])
        self._records = array("q", b"".join(records))
        self._addresses = _zeros("q", count * (len(program.slots) + len(program.scratch)))
        self._numbers = _zeros("d", len(program.shared) + (max(groups) + 1) * len(program.numbers))
        self._pack_numbers = struct.Struct(f"{len(program.numbers)}d").pack_into
        self._packed: object = None
        self._work = _zeros("d", count * len(program.places))
        self._grouping = Grouping() if program.sparse else None
        self._tall_widths = {each.width for each in geometries if each.height >= TALL} if program.sparse else ()
        self._width = (
            geometries[0].width if self._tall_widths and len({each.width for each in geometries}) == 1 else None
        )
        self._operands: Operands | None = None
        if program.scratch:
            self.allocate_line_sums()

        sizes = [each[0] for each in geometries]
        size, smallest = sum(sizes), -1 if lists_all_tasks(program) else SMALLEST_CHUNK
        self._is_worth_sharing = size >= _SMALLEST_SHARED_SWEEP
        listed = range(count) if max(sizes) > smallest and not program.sparse else ()
        self._split({at: chunk_count(program, geometries[at], size) for at in listed if sizes[at] > smallest})

    def _split(self, chunks: Mapping[int, int]) -> None:
        """Take up how many chunks each listed tensor has."""
        self._chunks, self._splits = chunks, []
        if chunks:
            geometries = [self.members[at].geometry for at in chunks]
            pairs = zip(geometries, chunks.values(), strict=True)
            lengths = [length for pair in pairs for length in partials_size(self.program, *pair, self._across)]
            self._partials = _zeros("d", sum(lengths))
            addresses = [_address(self._partials) + 8 * start for start in list(accumulate(lengths))[::2]]
            sizes, buckets = [each.size for each in geometries], accumulate(chunks.values(), initial=0)
            self._splits = list(map(Split, chunks, sizes, chunks.values(), addresses, buckets))
        # For each run of stages: its job as it starts, and its tasks.
        self._launches: dict[range, tuple[array[int], array[int]]] = {}
        self._job = self._new_job(range(0), array("q"))
        self._job_address = _address(self._job)

    def _new_job(self, stages: range, tasks: array[int]) -> array[int]:
        operations = OPERATIONS * stages.start, OPERATIONS * stages.stop - 1
        tables = map(_address, (self._records, self._addresses, self._numbers, self._work))
        grouping = self._grouping.address if self._grouping else 0
        words = *operations, _address(tasks), len(tasks) // len(TASK), len(self.members), *tables, grouping
        return _zeros("q", 8) + array("q", words) + _zeros("q", len(self.members))

    def source(self) -> str:
        return _source(self.program, self._across, self._width)

    def compile(self) -> None:
        # Any of the tall tables may turn out to be the only one with a sparse gradient.
        for width in (None, *self._tall_widths):
            _kernel(self.program, self._across, width)

    def point_scratch(self, value: Node, addresses: Sequence[int]) -> None:
        start = (len(self.program.slots) + self.program.scratch.index(value)) * len(self.members)
        self._addresses[start : start + len(addresses)] = array("q", addresses)

    def bind(self, operands: Operands) -> None:
        program, settings = self.program, operands.settings
        self._operands, self.settings, self._kernel = operands, settings, _kernel(program, self._across, self._width)
        self._addresses[: len(operands.addresses)] = operands.addresses
        if program.counts and self._kernel(self._job_address + AUDIT):
            raise CountsFull
        if settings is not self._packed:
            for group in self._groups:
                start = 8 * (len(program.shared) + group * len(program.numbers))
                self._pack_numbers(self._numbers, start, *read_numbers(settings[group], program.numbers))
            self._packed = settings if type(settings) is tuple else None
        if self.torch_work:
            self.torch_work.bind(operands)
        if program.calls:
            for call, results in zip(program.calls, call_results(program, self.members, operands), strict=True):
                self._work[program.places[call] :: len(program.places)] = array("d", results)
        if self._grouping:
            self._group_ids(self._grouping, operands.indexes)

    def _group_ids(self, grouping: Grouping, indexes: Sequence[SparseIndex]) -> None:
        geometries = [member.geometry for member in self.members]
        lengths = [each.ids.numel() for each in indexes]
        buckets = dict(enumerate(grouping.prepare(indexes, lengths, [each.height for each in geometries])))
        if buckets != self._chunks:
            self._split(buckets)
        cost = sum(length * (each.width + _ROW_COST) for length, each in zip(lengths, geometries, strict=True))
        self._is_worth_sharing = cost >= _SMALLEST_SHARED_SWEEP
        if sum(lengths) >= _FEWEST_SHARED_IDS:
            run_on_team(grouping.kernel, grouping.address, self)
        else:
            grouping.kernel(grouping.address)
        grouping.check()

    def _call(self, kernel: ctypes._CFunctionType, job: int) -> None:
        if self._is_worth_sharing:
            run_on_team(kernel, job, self)
        else:
            kernel(job)

    def launch(self, stages: range, shared: Mapping[str, Number]) -> None:
        for at, name in enumerate(self.program.shared) if shared else ():
            self._numbers[at] = float(shared.get(name, 0.0))
        if (launch := self._launches.get(stages)) is None:
            tasks = list_tasks(self.program, stages, self._splits, self._across) if self._splits else array("q")
            launch = self._launches[stages] = self._new_job(stages, tasks), tasks
        self._job[:] = launch[0]
        self._call(self._kernel, self._job_address)

    def reduced(self, reduction: Node) -> Tensor:
        if reduction.level is not Level.TENSOR:
            return self.line_sums[reduction]
        places = self.program.places
        return torch.frombuffer(self._work, dtype=torch.float64)[places[reduction] :: len(places)]

    def set_reduced(self, reduction: Node, results: Tensor) -> None:
        self.reduced(reduction).copy_(results)

    def total(self, reduction: Node) -> float:
        return sum(self._work[self.program.places[reduction] :: len(self.program.places)])

    def release(self) -> None:
        TableRunner.release(self)
        self._operands = None
