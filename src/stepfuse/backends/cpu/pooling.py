"""The forward pass of embedding bags: many tables in one call, with each row fetched ahead of its use."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from stepfuse.backends.cpu.lanes import LANES
from stepfuse.backends.cpu.native import compile_kernel
from stepfuse.backends.cpu.source import PANEL, carrier, conversion
from stepfuse.backends.cpu.threads import run_on_team
from stepfuse.storage.choice import working_dtype
from stepfuse.tensors.memory import prefer_huge_pages

# The job's words. These are followed by the address, height, width and first output column of each table.
_JOB = (
    "ticket", *(f"unused{word}" for word in range(7)), "is_bad", "tables", "batch", "share", "ids", "count", "offsets",
    "length", "weights", "sources", "padding", "is_mean", "output", "stride",
)  # fmt: skip
_ROWS_AHEAD, _PREFETCHED_BYTES = 16, 2048
_IDS_PER_TASK, _SMALLEST_SHARED_SIZE = 2048, 65536


def _rounded(value: str, dtype: torch.dtype) -> str:
    if dtype is torch.bfloat16:  # to the nearest even, where the conversion alone would truncate
        is_odd = f"bit_and(shift_right(float_bits({value}), int32(16)), int32(1))"
        value = f"bits_float(add(add(float_bits({value}), int32(0x7FFF)), {is_odd}))"
    return conversion(value, working_dtype(dtype), dtype)


@cache
def _kernel(dtype: torch.dtype) -> ctypes._CFunctionType:
    wide, size, panel = carrier(working_dtype(dtype)), dtype.itemsize, range(PANEL)
    loads = (f"load(row, i + {at * LANES}, n{at}, {carrier(dtype)})" for at in panel)
    terms = [conversion(each, dtype, working_dtype(dtype)) for each in loads]
    return compile_kernel(f"""\
from numba import float32, float64, int16, int32, int64

from stepfuse.backends.cpu.lanes import *


def kernel(job):
    {"; ".join(f"{name} = read(job, {at}, int64)" for at, name in enumerate(_JOB) if at > _JOB.index("is_bad"))}
    chunks = (batch + share - 1) // share
    while True:
        ticket = take_ticket(job)
        if ticket >= tables * chunks:
            return 0
        table = ticket // chunks
        {"; ".join(f"{name} = read(job, {len(_JOB) + at} + 4 * table, int64)" for at, name in enumerate(("rows", "height", "width", "column")))}
        first = ticket % chunks * share
        last = min(first + share, batch)
        near = min(width * {size}, {_PREFETCHED_BYTES})
        stop = read(offsets, table * batch + first, int64) if offsets else (table * batch + first) * length
        end = read(offsets, table * batch + last, int64) if offsets else (table * batch + last) * length
        if stop < 0 or end > count:
            return take_ticket(job + {8 * _JOB.index("is_bad")})
        for at in range(stop, min(stop + {_ROWS_AHEAD}, end)):
            prefetch(rows + read(ids, at, int64) * width * {size}, near)
        for bag in range(first, last):
            start = stop
            stop = read(offsets, table * batch + bag + 1, int64) if offsets else start + length
            if stop < start or stop > end:
                return take_ticket(job + {8 * _JOB.index("is_bad")})
            target = output + (bag * stride + column) * {size}
            for i in range(0, width, {PANEL * LANES}):
                {"; ".join(f"n{at} = min(width - i - {at * LANES}, {LANES}); sum{at} = spread({wide}(0))" for at in panel)}
                members = 0
                for at in range(start, stop):
                    line = read(ids, at, int64)
                    if i == 0:
                        if line < 0 or line >= height:
                            return take_ticket(job + {8 * _JOB.index("is_bad")})
                        prefetch(rows + read(ids, min(at + {_ROWS_AHEAD}, end - 1), int64) * width * {size}, near)
                        write(sources, at, int32(bag))
                    if line != padding:
                        members += 1
                        row = rows + line * width * {size}
                        scale = {wide}(read(weights, at, float64) if weights else 1.0)
                        {"; ".join(f"sum{at} = add(sum{at}, mul({terms[at]}, scale))" for at in panel)}
                if is_mean and members > 1:
                    {"; ".join(f"sum{at} = div(sum{at}, {wide}(members))" for at in panel)}
                {"; ".join(f"store(target, i + {at * LANES}, n{at}, {_rounded(f'sum{at}', dtype)})" for at in panel)}
""")


def pool(
    tables: Sequence[Tensor],
    batch: int,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    padding: int | None,
    is_mean: bool,
) -> tuple[Tensor, Tensor] | None:
    """The pooled rows and each id's bag, or None if an id or offset is out of range. The operands are contiguous.

    Without `offsets`, all bags have one length. With them, they start at 0 and end at the number of ids.
    """
    words: list[int] = []
    stride, count, bags = 0, ids.numel(), max(len(tables) * batch, 1)
    for table in tables:
        height, width = table.shape
        words += table.data_ptr(), height, width, stride
        stride += width
    output, sources = tables[0].new_empty(batch, stride), ids.new_empty(count, dtype=torch.int32)
    prefer_huge_pages(output)
    offsets_at, weights_at = (0 if each is None else each.data_ptr() for each in (offsets, weights))
    job = array("q", [0] * _JOB.index("tables"))
    job.extend((len(tables), batch, _IDS_PER_TASK // (count // bags + 1) + 1, ids.data_ptr(), count, offsets_at))
    job.extend((count // bags, weights_at, sources.data_ptr(), -1 if padding is None else padding, is_mean))
    job.extend((output.data_ptr(), stride, *words))
    kernel, address = _kernel(output.dtype), job.buffer_info()[0]
    if count * stride >= _SMALLEST_SHARED_SIZE * len(tables):
        run_on_team(kernel, address, (job, tables, ids, offsets, weights, output, sources))
    else:
        kernel(address)
    return None if job[_JOB.index("is_bad")] else (output, sources)
