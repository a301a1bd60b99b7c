"""Launching Triton kernels. A dense step never waits for the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfuse.backends.cache import load_module
from stepfuse.backends.gpu.source import CHUNK_SIZE, gpu_source
from stepfuse.backends.runner import IdOutOfRange, Member, Number
from stepfuse.backends.tables import TableRunner
from stepfuse.graph.nodes import BLOCK_SIZE, Node
from stepfuse.graph.stages import Program

DENSE_THREADS = 128
_DENSE_WARPS = DENSE_THREADS // (64 if torch.version.hip else 32)
_KEY_PROGRAMS = 64

# A CUDA graph uses a runner's tables for as long as it lives, and nothing says when that ends.
_captured: list[object] = []


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@cache
def _kernels(program: Program, sparse: bool) -> ModuleType:
    return load_module(gpu_source(program, sparse))


class GpuRunner(TableRunner):
    name = "gpu"

    def __init__(self, program: Program, extents: Sequence[Member], device: torch.device, sparse: bool) -> None:
        super().__init__(program, extents, device, sparse)
        self._kernels: ModuleType | None = None
        self._set_up_in_graph = False
        self._uploaded: tuple[Tensor, Tensor] | None = None
        # Numbers that live on a device, by their place in the table. They are copied there, never read here.
        self._own_tensors: list[tuple[int | slice, int, Tensor]] = []
        self._shared_tensors: list[tuple[int | slice, int, Tensor]] = []

    def chunk_sizes(self, sizes: np.ndarray) -> int:
        return CHUNK_SIZE

    def source(self) -> str:
        return gpu_source(self.program, self.sparse)

    def _upload(self, array: np.ndarray) -> Tensor:
        """The copy is asynchronous, so its source is a pinned buffer that is never written again."""
        host = torch.from_numpy(array)
        if self.device.type == "cpu":  # Triton's interpreter
            return host.clone()
        return host.pin_memory().to(self.device, non_blocking=True)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 1) -> None:
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            kernel[grid](*args, num_warps=warps, enable_fp_fusion=True)

    def compile(self) -> None:
        capturing = is_capturing(self.device)
        if self._kernels is None:
            self._set_up()
            self._set_up_in_graph = capturing
        if capturing:
            _captured.append((self._work, self._walk))

    def _set_up(self) -> None:
        kernels = _kernels(self.program, self.sparse)
        self._helpers = load_module(helpers.SOURCE)
        self._work = torch.zeros(len(self.extents), self.layout.work_width, dtype=torch.float64, device=self.device)
        words = self._work.view(torch.int64)
        if self.sparse:
            widest = max(extent.width for extent in self.extents)
            self._columns = min(max(1 << (widest - 1).bit_length(), 32), BLOCK_SIZE)
            self._walk: tuple[Any, ...] = (words, words, words, self._columns)
        else:
            self._walk = (self._upload(self.find_owners()),)
        self._chunks = int(self.field("chunks").sum())
        # An empty grid compiles and loads a kernel without running it.
        for stage in range(len(self.program.stages)):
            self._launch(getattr(kernels, f"prologue{stage}"), (0,), words, self._work, self._work)
            self._launch_sweep(kernels, stage, 0, 0, words, self._work)
        self._kernels = kernels

    def number_at(self, number: Number, group: int | slice, column: int) -> float:
        if not isinstance(number, Tensor) or number.device != self.device:
            return super().number_at(number, group, column)
        (self._shared_tensors if isinstance(group, slice) else self._own_tensors).append((group, column, number))
        return 0.0

    def set_numbers(self, rows: Sequence[Sequence[Number]]) -> None:
        self._own_tensors.clear()
        super().set_numbers(rows)

    def set_shared(self, numbers: Mapping[str, Number]) -> None:
        self._shared_tensors.clear()
        super().set_shared(numbers)
        self._uploaded = None

    def attach(self, operand: Node, member: int, tensor: Tensor) -> None:
        super().attach(operand, member, tensor)
        self._uploaded = None

    def _tables(self) -> tuple[Tensor, Tensor]:
        if self._uploaded is None:
            # Both tables go in one copy. The padding keeps the second aligned, which Triton specialises on.
            start = self.table.size + self.table.size % 2
            words = np.empty(start + self.numbers.size, np.int64)
            words[: self.table.size], words[start:] = self.table.ravel(), self.numbers.ravel().view(np.int64)
            table = self._upload(words)
            numbers = table[start:].view(torch.float64).view(self.numbers.shape)
            for group, column, tensor in (*self._own_tensors, *self._shared_tensors):
                numbers[group, column] = tensor.detach().reshape(())
            self._uploaded = table, numbers
        return self._uploaded

    def group_entries(self) -> None:
        counts = np.zeros(len(self.extents), np.int64)
        for member, (ids, _) in self.entries.items():
            counts[member], self.field("ids")[member] = ids.numel(), ids.data_ptr()
        self.set_chunks(counts)
        self._uploaded, self._chunks = None, int(counts.sum())
        keys = torch.empty(self._chunks, dtype=torch.int64, device=self.device)
        culprit = torch.full((), -1, dtype=torch.int64, device=self.device)
        grid = len(counts), min(-(-int(counts.max()) // helpers.TILE), _KEY_PROGRAMS)
        self._launch(self._helpers.make_keys, grid, self._tables()[0], keys, culprit, self.layout.table_width, warps=4)
        keys, order = keys.sort(stable=True)
        self._walk = keys, order, torch.searchsorted(keys, keys, right=True), self._columns
        if (member := int(culprit)) >= 0:
            raise IdOutOfRange(member)

    def column(self, value: Node) -> Tensor:
        return self._work[:, self.program.columns[value]]

    def set_column(self, value: Node, numbers: Tensor) -> None:
        self.column(value).copy_(numbers)

    def prologue(self, stage: int) -> None:
        self._launch(getattr(self._kernels, f"prologue{stage}"), (len(self.extents),), *self._tables(), self._work)

    def _launch_sweep(
        self, kernels: ModuleType | None, stage: int, tensors: int, chunks: int, table: Tensor, partials: Tensor
    ) -> None:
        arguments = table, self._work, partials, *self._walk
        self._launch(getattr(kernels, f"sweep{stage}"), (chunks,), *arguments, warps=1 if self.sparse else _DENSE_WARPS)
        if sums := self.program.stages[stage].sums:
            shape = self.layout.table_width, self.layout.work_width, self.program.columns[sums[0]], len(sums)
            self._launch(self._helpers.add_partials, (tensors, len(sums)), table, self._work, partials, *shape, warps=4)

    def sweep(self, stage: int) -> None:
        sums = len(self.program.stages[stage].sums)
        partials = self._work.new_empty(max(self._chunks, 1) * sums) if sums else self._work
        self._launch_sweep(self._kernels, stage, len(self.extents), self._chunks, self._tables()[0], partials)

    def release(self) -> None:
        super().release()
        self._uploaded = None
        self._shared_tensors.clear()
        if self._set_up_in_graph:  # its uploads were only recorded, so no other step may rely on them
            self._kernels = None
