"""The forward pass of embedding bags: many tables in one call, with each row fetched ahead of its use."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from stepfuse.backends.cpu.native import compile_kernel
from stepfuse.backends.cpu.panels import PANEL_WIDTH, TALL, add_row, for_each_vector, rows_ahead, start_panel
from stepfuse.backends.cpu.spelling import carrier, conversion
from stepfuse.backends.cpu.threads import run_on_team
from stepfuse.nn.bags import Bags
from stepfuse.nn.tables import Layout
from stepfuse.storage.choice import working_dtype
from stepfuse.tensors.memory import prefer_huge_pages

# The job's words. These are followed by the tables' addresses, then their heights, widths and first output columns.
_JOB = (
    "ticket", *(f"unused{word}" for word in range(7)), "is_bad", "tables", "batch", "share", "ids", "count", "offsets",
    "length", "weights", "sources", "padding", "is_mean", "output", "stride",
)  # fmt: skip
_PREFETCHED_BYTES, _BAGS_AHEAD = 2048, 12
_IDS_PER_TASK, _SMALLEST_SHARED_SIZE = 4096, 65536


def _rounded(value: str, dtype: torch.dtype) -> str:
    if dtype is torch.bfloat16:  # to the nearest even, where the conversion alone would truncate
        is_odd = f"bit_and(shift_right(float_bits({value}), int32(16)), int32(1))"
        value = f"bits_float(add(add(float_bits({value}), int32(0x7FFF)), {is_odd}))"
    return conversion(value, working_dtype(dtype), dtype)


def _lines(lines: Sequence[str], depth: int) -> str:
    return ("\n" + "    " * depth).join(lines)


@cache
def _kernel(dtype: torch.dtype, width: int | None) -> ctypes._CFunctionType:
    """`width` is that of all tables, if the kernel may assume one."""
    wide, size, refuse = (
        carrier(working_dtype(dtype)),
        dtype.itemsize,
        f"return take_ticket(job + {8 * _JOB.index('is_bad')})",
    )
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
        own = job + 8 * ({len(_JOB)} + table)
        rows, height, width, column = {", ".join(f"read(own, {at} * tables, int64)" for at in range(4))}
        width = {width or "width"}
        first = ticket % chunks * share
        last = min(first + share, batch)
        near = min(width * {size}, {_PREFETCHED_BYTES})
        distance = {rows_ahead("near")}
        stop = read(offsets, table * batch + first, int64) if offsets else (table * batch + first) * length
        end = read(offsets, table * batch + last, int64) if offsets else (table * batch + last) * length
        if stop < 0 or end > count:
            {refuse}
        for at in range(stop, min(stop + distance, end)):
            prefetch(rows + read(ids, at, int64) * width * {size}, near)
        for bag in range(first, last):
            start = stop
            stop = read(offsets, table * batch + bag + 1, int64) if offsets else start + length
            if stop < start or stop > end:
                {refuse}
            target = output + (bag * stride + column) * {size}
            prefetch(target + {_BAGS_AHEAD * size} * stride, near)
            for i in range(0, width, {PANEL_WIDTH}):
                {_lines(start_panel("width", dtype), 4)}
                members = 0
                for at in range(start, stop):
                    line = read(ids, at, int64)
                    if i == 0:
                        if line < 0 or line >= height:
                            {refuse}
                        prefetch(rows + read(ids, min(at + distance, end - 1), int64) * width * {size}, near)
                        write(sources, at, int32(bag))
                    if line != padding:
                        members += 1
                        row = rows + line * width * {size}
                        {_lines(add_row("row", "weights", "at", dtype), 6)}
                if is_mean and members > 1:
                    {_lines(for_each_vector(f"{{total}} = div({{total}}, {wide}(members))"), 5)}
                {_lines(for_each_vector(f"store(target, {{place}}, {{count}}, {_rounded('{total}', dtype)})"), 4)}
""")


def pool(tables: Sequence[Tensor], layout: Layout, bags: Bags) -> tuple[Tensor, Tensor] | None:
    """The pooled rows and each id's bag, or None if an id or offset is out of range.

    Offsets must start at 0 and end at the number of ids.
    """
    batch, ids, offsets, weights, is_mean, padding, _ = bags
    *columns, stride = accumulate(layout.widths, initial=0)
    count, width = ids.numel(), layout.widths[0]
    length = count // max(len(tables) * batch, 1)
    output, sources = tables[0].new_empty(batch, stride), ids.new_empty(count, dtype=torch.int32)
    prefer_huge_pages(output)
    offsets_at, weights_at = (0 if each is None else each.data_ptr() for each in (offsets, weights))
    share = min(count // (4 * torch.get_num_threads()), _IDS_PER_TASK) // (length + 1) + 1  # bags in a task
    job = array("q", [0] * _JOB.index("tables"))
    job.extend((len(tables), batch, share, ids.data_ptr(), count, offsets_at))
    job.extend((length, weights_at, sources.data_ptr(), -1 if padding is None else padding, is_mean))
    job.extend((output.data_ptr(), stride, *layout.addresses, *layout.heights, *layout.widths, *columns))
    has_own_kernel = max(layout.heights) >= TALL and layout.widths.count(width) == len(tables)
    kernel, address = _kernel(output.dtype, width if has_own_kernel else None), job.buffer_info()[0]
    if count * stride >= _SMALLEST_SHARED_SIZE * len(tables):
        run_on_team(kernel, address, (job, tables, bags, output, sources))
    else:
        kernel(address)
    return None if job[_JOB.index("is_bad")] else (output, sources)
