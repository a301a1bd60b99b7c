"""Finding the equal ids of sparse gradients without sorting them or copying their values.

A thread deals each tensor's ids into buckets by hash. The threads then take a bucket each and link its equal ids,
in input order, through a small hash table. A bucket is also a chunk of the sweep, so each row has one writer.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from stepfuse.backends.cpu.job import GROUPING
from stepfuse.backends.cpu.native import compile_kernel
from stepfuse.backends.runner import IdOutOfRange
from stepfuse.tensors.pooled import SparseIndex

_IDS_PER_BUCKET, _MOST_BUCKETS = 2048, 1024
_MOST_IDS = 2**31 - 1
# Up to four table slots per id: twice the ids, rounded up to a power of two.
_SLOTS_PER_ID = 4
# Most buckets get a roomier table on the stack, where collisions are too rare to mislead the branch predictor.
_STACK_SLOTS, _STACK_SLOTS_PER_ID = 16384, 8
# One tensor's part of the job. The kernel sets the last two.
_REQUEST = ("given", "sources", "weights", "count", "limit", "base", "first_bucket", "size", "is_dealt", "is_bad")
_WORDS = {name: at for at, name in enumerate(_REQUEST)}


def _fetches(base: str, words: Mapping[str, int], *names: str) -> str:
    return "; ".join(f"{name} = read({base}, {words[name]}, int64)" for name in names)


_SOURCE = f"""\
from numba import float64, int32, int64

from stepfuse.backends.cpu.lanes import LANES, read, stack_bytes, store, take_ticket, wait_for, write

GOLDEN = {0x9E3779B97F4A7C15 - 2**64}


def kernel(job):
    {_fetches("job", GROUPING, *list(GROUPING)[GROUPING["tensors"] :])}
    cursors, near_table = stack_bytes({8 * _MOST_BUCKETS}), stack_bytes({4 * _STACK_SLOTS})
    ticket = take_ticket(job)
    while ticket < tensors:
        request = requests + ticket * {8 * len(_REQUEST)}
        {_fetches("request", _WORDS, *_REQUEST[:-2])}
        for bucket in range(size):
            write(cursors, bucket, 0)
        is_bad = False
        for at in range(count):
            key = read(given, at, int64)
            is_bad |= (key < 0) | (key >= limit)
            bucket = (key * GOLDEN >> 54) & (size - 1)
            write(cursors, bucket, read(cursors, bucket, int64) + 1)
        for bucket in range(size):
            length = read(cursors, bucket, int64)
            write(cursors, bucket, base)
            write(bounds, first_bucket + bucket, base)
            write(counts, first_bucket + bucket, length)
            base += length
        for at in range(count):
            key = read(given, at, int64)
            bucket = (key * GOLDEN >> 54) & (size - 1)
            place = read(cursors, bucket, int64)
            write(cursors, bucket, place + 1)
            write(ids, place, key)
            write(positions, place, read(sources, at, int32) if sources else int32(at))
            if scales:
                write(scales, place, read(weights, at, float64) if weights else 1.0)
        write(request, {_WORDS["is_bad"]}, int64(is_bad))
        take_ticket(request + {8 * _WORDS["is_dealt"]})
        ticket = take_ticket(job)

    request = requests
    while ticket < tensors + buckets:
        bucket = ticket - tensors
        while bucket >= read(request, {_WORDS["first_bucket"]}, int64) + read(request, {_WORDS["size"]}, int64):
            request += {8 * len(_REQUEST)}
        wait_for(request + {8 * _WORDS["is_dealt"]}, 1)
        first, count = read(bounds, bucket, int64), read(counts, bucket, int64)
        size = LANES
        while size < 2 * count or size < min({_STACK_SLOTS_PER_ID} * count, {_STACK_SLOTS}):
            size *= 2
        table = near_table if size <= {_STACK_SLOTS} else slots + first * {4 * _SLOTS_PER_ID}
        for slot in range(0, size, LANES):
            store(table, slot, LANES, int32(-1))
        groups = first
        for place in range(first, first + count):
            key = read(ids, place, int64)
            slot = (key * GOLDEN >> 28) & (size - 1)
            while True:
                # An id that is new stands in for its own predecessor, so that both cases take one path.
                last = int64(read(table, slot, int32))
                before = last + ((last >> 63) & (place + 1))
                if read(ids, before, int64) == key:
                    break
                slot = (slot + 1) & (size - 1)
            write(table, slot, int32(place))
            write(links, before, int32(place))
            write(links, place, int32(-1))
            write(heads, groups, int32(place))
            groups -= last >> 63
        write(counts, bucket, groups - first)
        ticket = take_ticket(job)
    return 0
"""


class Grouping:
    """The scratch arrays of one batch, which keep the size of its largest step."""

    def __init__(self) -> None:
        self._job = array("q", [0] * len(GROUPING))
        self.address, self.kernel = self._job.buffer_info()[0], compile_kernel(_SOURCE)
        self._arrays: dict[str, np.ndarray] = {}
        self._requests, self._room = array("q"), (0, 0, False)

    def _reserve(self, ids: int, buckets: int, has_weights: bool) -> None:
        lengths = dict.fromkeys(("bounds", "counts"), 2 * buckets) | dict.fromkeys(("positions", "links", "heads"), ids)
        lengths |= {"ids": 2 * ids, "scales": 2 * ids * has_weights, "slots": ids * _SLOTS_PER_ID}
        for name, length in lengths.items():
            self._arrays[name] = np.empty(length, np.int32)
            self._job[GROUPING[name]] = self._arrays[name].ctypes.data if length else 0
        self._room = ids, buckets, has_weights

    def prepare(self, indexes: Sequence[SparseIndex], lengths: Sequence[int], limits: Sequence[int]) -> list[int]:
        """Set up the job of `kernel`. Returns how many buckets each tensor has."""
        words: list[int] = []
        sizes, total, buckets = [], 0, 0
        for index, length, limit in zip(indexes, lengths, limits, strict=True):
            sizes.append(size := min(1 << (length // _IDS_PER_BUCKET).bit_length(), _MOST_BUCKETS))
            words += *index.addresses(), length, limit, total, buckets, size, 0, 0
            total, buckets = total + length, buckets + size
        if total > _MOST_IDS:
            raise ValueError(f"the sparse gradients of one step hold {total} ids, and the limit is {_MOST_IDS}")
        has_weights = any(words[_WORDS["weights"] :: len(_REQUEST)])
        if total > self._room[0] or buckets > self._room[1] or has_weights != self._room[2]:
            self._reserve(max(total + total // 4, self._room[0]), max(2 * buckets, self._room[1]), has_weights)
        job, self._requests = self._job, array("q", words)
        job[GROUPING["ticket"]], job[GROUPING["tensors"]], job[GROUPING["buckets"]] = 0, len(sizes), buckets
        # The values of a pooled gradient are in the cache, and others are worth fetching ahead.
        job[GROUPING["is_far"]] = not all(words[_WORDS["sources"] :: len(_REQUEST)])
        job[GROUPING["requests"]] = self._requests.buffer_info()[0]
        return sizes

    def check(self) -> None:
        """Raise if the kernel has met an id out of range."""
        if 1 in (are_bad := self._requests[_WORDS["is_bad"] :: len(_REQUEST)]):
            raise IdOutOfRange(are_bad.index(1))
