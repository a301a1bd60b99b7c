"""Sums of squares along both dimensions of matrices, in one read. torch needs a copy and two reductions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stepfuse.backends.cpu.lanes import LANES
from stepfuse.backends.cpu.native import compile_kernel
from stepfuse.backends.cpu.source import carrier, conversion
from stepfuse.backends.cpu.threads import run_on_team

# A task is a band of rows, with column sums of its own.
_FEWEST_ROWS, _BAND_ELEMENTS = 64, 1 << 17


@cache
def _source(stored: torch.dtype, summed: torch.dtype) -> str:
    kind, size = carrier(summed), summed.itemsize
    return f"""\
from numba import float32, float64, int16, int64

from stepfuse.backends.cpu.lanes import *


def kernel(job):
    tasks, bands, band_rows = read(job, 1, int64), read(job, 2, int64), read(job, 3, int64)
    rows, width = read(job, 4, int64), read(job, 5, int64)
    while True:
        task = take_ticket(job)
        if task >= tasks:
            return
        matrix = read(job, 8 + task // bands, int64)
        row_sums = read(job, 6, int64) + task // bands * rows * {size}
        column_sums = read(job, 7, int64) + task * width * {size}
        line = task % bands * band_rows
        last = min(line + band_rows, rows)
        while line < last:
            total = spread({kind}(0))
            i = 0
            while i < width:
                n = min(width - i, {LANES})
                x = {conversion(f"load(matrix, line * width + i, n, {carrier(stored)})", stored, summed)}
                total = add(total, mul(x, x))
                store(column_sums, i, n, add(load(column_sums, i, n, {kind}), mul(x, x)))
                i += {LANES}
            write(row_sums, line, lane_sum(total))
            line += 1
"""


def square_sums(matrices: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Stacks of row sums and of column sums, for contiguous matrices of one shape and dtype."""
    rows, width = matrices[0].shape
    band_rows = max(_FEWEST_ROWS, _BAND_ELEMENTS // max(width, 1))
    bands = -(-rows // band_rows)
    row_sums = matrices[0].new_empty(len(matrices), rows, 1, dtype=dtype)
    column_sums = row_sums.new_zeros(len(matrices), bands, width)
    addresses = map(Tensor.data_ptr, (row_sums, column_sums, *matrices))
    job = np.array([0, len(matrices) * bands, bands, band_rows, rows, width, *addresses], np.int64)
    run_on_team(compile_kernel(_source(matrices[0].dtype, dtype)), job.ctypes.data)
    return row_sums, column_sums.sum(1, keepdim=True)
