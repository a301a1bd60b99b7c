"""Cutting a batch's work into tasks, in the order in which threads take them.

A task waits only for earlier ones, so any number of threads finishes the list.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch

from stepfuse.backends.cpu.job import OPERATIONS, SMALLEST_CHUNK, SWEEP
from stepfuse.backends.cpu.source import column_inputs
from stepfuse.backends.runner import Geometry
from stepfuse.graph.nodes import Level
from stepfuse.graph.stages import Program

# Long runs suit the hardware's prefetcher, and short ones spread a lone tensor over the threads.
_LARGEST_CHUNK, _CHUNKS_PER_SHARE = 524288, 8
# Each chunk has column sums of its own, which must stay small beside it.
_FEWEST_ROWS = 32
# Tensors of this many elements for each thread are still in the cache when their next sweep starts.
_WAVE_SHARE = 524288


class Split(NamedTuple):
    """How one tensor's sweeps are divided."""

    tensor: int
    size: int
    chunks: int
    partials: int  # the address of its chunks' sums
    first_bucket: int


def chunk_count(program: Program, geometry: Geometry, batch_size: int) -> int:
    # Sums must not depend on the number of threads or on the rest of the batch.
    share = geometry.size if program.reductions else batch_size // (2 * torch.get_num_threads())
    chunk = min(max(share // _CHUNKS_PER_SHARE, SMALLEST_CHUNK), _LARGEST_CHUNK)
    return max(-(-geometry.size // max(chunk, _FEWEST_ROWS * geometry.width if program.has_lines else 0)), 1)


@cache
def _values_kept(program: Program) -> tuple[int, int, int]:
    reaches = [each.level for each in program.reductions]
    hoisted = max(len(column_inputs(stage)) for stage in program.stages)
    return hoisted, reaches.count(Level.TENSOR), reaches.count(Level.COLUMN)


def partials_size(program: Program, geometry: Geometry, chunks: int, across: bool) -> tuple[int, int]:
    """How many float64 a tensor's chunks need in any one stage: for values per column, and after those for sums."""
    hoisted, per_tensor, per_column = _values_kept(program)
    width = 0 if across else geometry.width
    return hoisted * chunks * width, chunks * per_tensor + per_column * (geometry.matrices + chunks) * width


def list_tasks(program: Program, stages: range, splits: Sequence[Split], across: bool) -> array[int]:
    first, last = OPERATIONS * stages.start, OPERATIONS * stages.stop - 1
    sweeps = [OPERATIONS * at + SWEEP for at in stages if across or program.stages[at].domain is Level.ELEMENT]
    # All chunks take part in a sweep of the elements, or any across matrices. One task does all that lies between two of those.
    cuts = [first, *(each + step for each in sweeps for step in (0, 1)), last + 1]
    runs = [(start, stop - 1) for start, stop in pairwise(cuts)]
    if stages.stop > program.reading.stop and sweeps and runs[-1][0] == last:
        runs.pop()  # a sweep that writes has nothing to finish
    tasks: list[int] = []
    for wave in _waves(splits) if len(sweeps) > 1 else [splits]:
        divided = [each for each in wave if each.chunks > 1]
        done = dict.fromkeys(divided, 0)
        for start, stop in runs:
            is_sweep = start in sweeps
            # Every other sweep runs backwards, to start on what the one before left in the cache.
            order = (
                -1
                if is_sweep and sum(each.domain is Level.ELEMENT for each in program.stages[: start // OPERATIONS]) % 2
                else 1
            )
            for split in divided[::order]:
                chunks = range(split.chunks if is_sweep else 1)
                for chunk in chunks[::order]:
                    tasks += split.tensor, done[split], start, stop, chunk, *split[2:]
                done[split] += len(chunks)
        for split in wave:
            if split.chunks == 1:
                tasks += split.tensor, 0, first, last, 0, *split[2:]
    return array("q", tasks)


def _waves(splits: Sequence[Split]) -> Iterator[Sequence[Split]]:
    start, size, limit = 0, 0, _WAVE_SHARE * max(torch.get_num_threads(), 2)
    for at, split in enumerate(splits):
        if size and size + split.size > limit:
            yield splits[start:at]
            start, size = at, 0
        size += split.size
    yield splits[start:]
