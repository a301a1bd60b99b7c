"""The two kernels that are the same for every program."""

from stepfuse.backends.gpu.source import ID_BITS
from stepfuse.backends.tables import FIELDS

TILE = 1024

SOURCE = f'''\
import triton
import triton.language as tl


@triton.jit
def add_partials(
    table, work, partials, TABLE_WIDTH: tl.constexpr, WORK_WIDTH: tl.constexpr, FIRST: tl.constexpr, SUMS: tl.constexpr
):
    """Add up each tensor's chunks in a fixed order. The grid is tensors by sums."""
    tensor = tl.program_id(0).to(tl.int64)
    which = tl.program_id(1)
    chunk = tl.load(table + tensor * TABLE_WIDTH + {FIELDS["first_chunk"]})
    end = chunk + tl.load(table + tensor * TABLE_WIDTH + {FIELDS["chunks"]})
    total = tl.zeros(({TILE},), tl.float64)
    while chunk < end:
        chunks = chunk + tl.arange(0, {TILE})
        total += tl.load(partials + chunks * SUMS + which, mask=chunks < end, other=0)
        chunk += {TILE}
    tl.store(work + tensor * WORK_WIDTH + FIRST + which, tl.sum(total))


@triton.jit
def make_keys(table, keys, culprit, TABLE_WIDTH: tl.constexpr):
    """Join the ids of all tensors into one array of keys, and name a tensor that has an id out of range."""
    tensor = tl.program_id(0).to(tl.int64)
    row = table + tensor * TABLE_WIDTH
    ids = tl.load(row + {FIELDS["ids"]}).to(tl.pointer_type(tl.int64))
    first = tl.load(row + {FIELDS["first_chunk"]})
    count = tl.load(row + {FIELDS["chunks"]})
    limit = tl.load(row + {FIELDS["size"]}) // tl.load(row + {FIELDS["width"]})
    start = tl.program_id(1).to(tl.int64) * {TILE}
    while start < count:
        at = start + tl.arange(0, {TILE})
        line = tl.load(ids + at, mask=at < count, other=0)
        tl.store(keys + first + at, (tensor << {ID_BITS}) + line, mask=at < count)
        if tl.max(((line < 0) | (line >= limit)).to(tl.int32)) != 0:
            tl.store(culprit, tensor)
        start += tl.num_programs(1) * {TILE}
'''
