"""Finding the equal ids of sparse gradients without sorting them or copying their values.

One serial pass deals the ids into buckets by hash. The threads then take a bucket each and link its equal ids,
in input order, through a small hash table. A bucket is also a chunk of the sweep, so each row has one writer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from stepfuse.backends.cpu.job import GROUPING
from stepfuse.backends.cpu.native import compile_kernel
from stepfuse.backends.runner import IdOutOfRange

_IDS_PER_BUCKET, _MOST_BUCKETS = 2048, 1024
_MOST_IDS = 2**31 - 1
# Up to four table slots per id: twice the ids, rounded up to a power of two.
_SLOTS_PER_ID = 4
_DEAL = ("source", "count", "limit", "buckets", "base", "cursors", "bounds", "ids", "positions")


def _fetches(words: Mapping[str, int], *names: str) -> str:
    return "\n".join(f"    {name} = read(job, {words[name]}, int64)" for name in names)


_SOURCE = f"""\
from numba import int32, int64

from stepfuse.backends.cpu.lanes import read, take_ticket, write

GOLDEN = {0x9E3779B97F4A7C15 - 2**64}


def deal(job):
{_fetches({name: at for at, name in enumerate(_DEAL)}, *_DEAL)}
    at = 0
    while at < count:
        key = read(source, at, int64)
        if key < 0 or key >= limit:
            return 1
        bucket = (key * GOLDEN >> 54) & (buckets - 1)
        write(cursors, bucket, read(cursors, bucket, int64) + 1)
        at += 1
    bucket = 0
    while bucket < buckets:
        size = read(cursors, bucket, int64)
        write(cursors, bucket, base)
        write(bounds, bucket, base)
        base += size
        bucket += 1
    write(bounds, buckets, base)
    at = 0
    while at < count:
        key = read(source, at, int64)
        bucket = (key * GOLDEN >> 54) & (buckets - 1)
        place = read(cursors, bucket, int64)
        write(cursors, bucket, place + 1)
        write(ids, place, key)
        write(positions, place, int32(at))
        at += 1
    return 0


def link(job):
{_fetches(GROUPING, "buckets", "bounds", "counts", "ids", "links", "heads", "slots")}
    while True:
        chunk = take_ticket(job)
        if chunk >= buckets:
            return 0
        first = read(bounds, chunk, int64)
        place = read(bounds, chunk + 1, int64)
        table = slots + first * {4 * _SLOTS_PER_ID}
        size = min(place - first, 1)
        while size < 2 * (place - first):
            size *= 2
        slot = 0
        while slot < size:
            write(table, slot, int32(-1))
            slot += 1
        groups = first
        while place > first:
            place -= 1
            key = read(ids, place, int64)
            slot = (key * GOLDEN >> 28) & (size - 1)
            group = read(table, slot, int32)
            while group >= 0 and read(ids, read(heads, group, int32), int64) != key:
                slot = (slot + 1) & (size - 1)
                group = read(table, slot, int32)
            if group < 0:
                write(table, slot, int32(groups))
                write(links, place, int32(-1))
                write(heads, groups, int32(place))
                groups += 1
            else:
                write(links, place, read(heads, group, int32))
                write(heads, group, int32(place))
        write(counts, chunk, groups - first)
"""


class Grouping:
    """The scratch arrays of one batch, which keep the size of its largest step."""

    def __init__(self) -> None:
        self._job = np.zeros(len(GROUPING), np.int64)
        self.address = self._job.ctypes.data
        self._deal, self.link = compile_kernel(_SOURCE, "deal"), compile_kernel(_SOURCE, "link")
        self._arrays: dict[str, np.ndarray] = {}
        self._cursors, self._request = np.zeros(_MOST_BUCKETS, np.int64), np.zeros(len(_DEAL), np.int64)
        self._cursors_address, self._request_address = self._cursors.ctypes.data, self._request.ctypes.data

    def _reserve(self, name: str, length: int, dtype: type) -> int:
        if name not in self._arrays or len(self._arrays[name]) < length:
            self._arrays[name] = np.empty(length + length // 4, dtype)
            self._job[GROUPING[name]] = self._arrays[name].ctypes.data
        return int(self._job[GROUPING[name]])

    def deal(self, all_ids: Sequence[Tensor], limits: list[int]) -> list[int]:
        """Check the ids and fill the buckets. Returns how many buckets each tensor has."""
        lengths = list(map(Tensor.numel, all_ids))
        buckets = [min(1 << (length // _IDS_PER_BUCKET).bit_length(), _MOST_BUCKETS) for length in lengths]
        total = sum(lengths)
        if total > _MOST_IDS:
            raise ValueError(f"the sparse gradients of one step hold {total} ids, and the limit is {_MOST_IDS}")
        bounds = self._reserve("bounds", sum(buckets) + 1, np.int64)
        ids, positions = self._reserve("ids", total, np.int64), self._reserve("positions", total, np.int32)
        self._reserve("counts", sum(buckets), np.int64)
        for name, length in (("links", total), ("heads", total), ("slots", total * _SLOTS_PER_ID)):
            self._reserve(name, length, np.int32)
        base = 0
        for member, (length, count, limit) in enumerate(zip(lengths, buckets, limits, strict=True)):
            source = all_ids[member].data_ptr()
            self._cursors[:count] = 0
            self._request[:] = source, length, limit, count, base, self._cursors_address, bounds, ids, positions
            if self._deal(self._request_address):
                raise IdOutOfRange(member)
            base += length
            bounds += 8 * count
        self._job[GROUPING["ticket"]], self._job[GROUPING["buckets"]] = 0, sum(buckets)
        return buckets
