"""Copying each table's columns out of a gradient. torch would read the whole width once for each table."""

from __future__ import annotations

from array import array

from torch import Tensor

from stepfuse.backends.cpu.lanes import LANES
from stepfuse.backends.cpu.native import compile_kernel
from stepfuse.backends.cpu.threads import run_on_team

_ROWS_PER_TASK = 16
_JOB = ("source", "stride", "target", "tables", "batch", "width")
# Sizes count 32-bit words. The ticket has the first cache line to itself.
_SOURCE = f"""\
from numba import int32, int64

from stepfuse.backends.cpu.lanes import load, prefetch, read, store, take_ticket


def kernel(job):
    {"; ".join(f"{name} = read(job, {at}, int64)" for at, name in enumerate(_JOB, 8))}
    while True:
        first = take_ticket(job) * {_ROWS_PER_TASK}
        if first >= batch:
            return 0
        for table in range(tables):
            for row in range(first, min(first + {_ROWS_PER_TASK}, batch)):
                prefetch(source + ((row + {_ROWS_PER_TASK}) * stride + table * width) * 4, width * 4)
                for i in range(0, width, {LANES}):
                    n = min(width - i, {LANES})
                    words = load(source, row * stride + table * width + i, n, int32)
                    store(target, (table * batch + row) * width + i, n, words)
"""


def can_unstack(grad: Tensor, width: int) -> bool:
    return grad.stride(1) == 1 and not (
        grad.stride(0) * grad.itemsize % 4 or width * grad.itemsize % 4 or grad.is_neg()
    )


def unstack(grad: Tensor, stack: Tensor) -> None:
    """From (batch, tables * width) into the contiguous (tables, batch, width)."""
    (tables, batch, width), size = stack.shape, stack.itemsize
    words = grad.data_ptr(), grad.stride(0) * size // 4, stack.data_ptr(), tables, batch, width * size // 4
    job = array("q", (*[0] * 8, *words))
    run_on_team(compile_kernel(_SOURCE), job.buffer_info()[0], (job, grad, stack))
