"""Launching CPU kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stepfuse.backends.cpu.grouping import Grouping
from stepfuse.backends.cpu.job import JOB
from stepfuse.backends.cpu.native import compile_kernel
from stepfuse.backends.cpu.source import cpu_source
from stepfuse.backends.cpu.threads import run_on_team
from stepfuse.backends.runner import Extent
from stepfuse.backends.tables import TableRunner
from stepfuse.graph.nodes import BLOCK_SIZE, Node
from stepfuse.graph.stages import Program

# Long runs suit the hardware's prefetcher, and short ones spread a lone tensor over the threads.
SMALLEST_CHUNK, _LARGEST_CHUNK, _CHUNKS_PER_SHARE = 32768, 524288, 8
# Below this many elements, waking the threads costs more than they save.
_SMALLEST_SHARED_SWEEP = 49152
# A sparse row costs at least a cache miss, which is worth about this many elements.
_ROW_COST = 64
_PHASE = JOB["phase"]

_source = cache(cpu_source)


class CpuRunner(TableRunner):
    name = "cpu"

    def __init__(self, program: Program, extents: Sequence[Extent], device: torch.device, sparse: bool) -> None:
        self._job = np.zeros(len(JOB), np.int64)
        self._job_address = self._job.ctypes.data
        super().__init__(program, extents, device, sparse)
        self._work = np.zeros((len(extents), self.layout.work_width))
        self._job[JOB["tensors"]] = len(extents)
        self._point(table=self.table, numbers=self.numbers, work=self._work)
        self._kernel: ctypes._CFunctionType | None = None
        self._worth_sharing = False
        self._buckets: list[int] = []

    def _point(self, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            self._job[JOB[name]] = array.ctypes.data

    def chunk_sizes(self, sizes: np.ndarray) -> np.ndarray:
        # Sums must not depend on the number of threads or on the rest of the batch.
        has_sums = any(stage.sums for stage in self.program.stages)
        shares = sizes if has_sums else sizes.sum() // (2 * torch.get_num_threads())
        return np.clip(-(-shares // (_CHUNKS_PER_SHARE * BLOCK_SIZE)) * BLOCK_SIZE, SMALLEST_CHUNK, _LARGEST_CHUNK)

    def source(self) -> str:
        return _source(self.program, self.sparse)

    def compile(self) -> None:
        if self._kernel is None:
            if self.sparse:
                self._grouping = Grouping(self._job)
            self._kernel = compile_kernel(self.source())

    def set_chunks(self, counts: np.ndarray) -> None:
        super().set_chunks(counts)
        self._owners = self.find_owners()
        self._first_chunks = self.field("first_chunk").copy()
        self._partials = np.zeros(len(self._owners) * max(len(stage.sums) for stage in self.program.stages))
        self._job[JOB["chunks"]] = len(self._owners)
        self._point(owners=self._owners, partials=self._partials)

    def set_present(self, members: Sequence[int]) -> None:
        super().set_present(members)
        self._worth_sharing = bool(self.field("size")[members].sum() >= _SMALLEST_SHARED_SWEEP)

    def group_entries(self) -> None:
        buckets = self._grouping.deal(self.entries, [extent.size // extent.width for extent in self.extents])
        if buckets != self._buckets:
            self._buckets = buckets
            self.set_chunks(np.array(buckets))
        cost = sum(values.numel() + _ROW_COST * ids.numel() for ids, values in self.entries.values())
        self._worth_sharing = cost >= _SMALLEST_SHARED_SWEEP
        self._job[JOB["ticket"]] = 0
        self._share(self._grouping.link)

    def _share(self, kernel: ctypes._CFunctionType) -> None:
        if self._worth_sharing:
            run_on_team(kernel, self._job_address)
        else:
            kernel(self._job_address)

    def column(self, value: Node) -> Tensor:
        return torch.from_numpy(self._work[:, self.program.columns[value]])

    def column_total(self, value: Node) -> float:
        return float(np.add.reduce(self._work[:, self.program.columns[value]]))

    def set_column(self, value: Node, numbers: Tensor) -> None:
        self._work[:, self.program.columns[value]] = numbers.numpy(force=True)

    def prologue(self, stage: int) -> None:
        assert self._kernel is not None
        self._job[_PHASE] = 2 * stage
        self._kernel(self._job_address)

    def sweep(self, stage: int) -> None:
        assert self._kernel is not None
        self._share(self._kernel)
        if sums := self.program.stages[stage].sums:
            # Chunks are fixed and added in order, so the result is the same for any number of threads.
            partials = self._partials[: len(self._owners) * len(sums)].reshape(-1, len(sums))
            first = self.program.columns[sums[0]]
            np.add.reduceat(partials, self._first_chunks, out=self._work[:, first : first + len(sums)])
