"""How a sweep divides a batch's tensors into chunks. One Triton program takes one chunk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stepfuse.backends.gpu.launcher import WARP_SIZE
from stepfuse.graph.nodes import BLOCK_SIZE, Level, walk
from stepfuse.graph.stages import Program, Stage, is_sweep_input

# A flat chunk is taken tile by tile. Larger tiles spill registers, and smaller ones lose 16-byte accesses.
FLAT_CHUNK, FLAT_TILE, FLAT_THREADS = 8192, 1024, 128
# A tile of rows belongs to one warp, so that a row's sum or maximum waits for no other. Each thread takes this many.
PER_THREAD, _SPARSE_PER_THREAD = 8, 4
# How many rows a strip has. Each strip leaves a row of partial column sums, so programs with those take more.
_STRIP, _SUMMING_STRIP = 8, 32
# With the padding of strips, this stays under two lanes per element.
_MOST_PADDING = 1.9
# A sparse id's duplicates are added in a tree with this many branches.
BRANCHES = 16

_FLAT_FIELDS = ("first", "chunks", "member", "width")
_ROWS_FIELDS = (*_FLAT_FIELDS, "matrices", "height", "strips", "blocks", "row_parts", "column_parts")
_SPARSE_FIELDS = (*_FLAT_FIELDS, "blocks", "limit", "ids", "sources", "weights", "id_count", "first_id", "tree")


class Walk(NamedTuple):
    """The way in which a stage visits its domain: as flat memory, or in tiles of rows by columns.

    Each row of a tile is a strip. Of a matrix with k strips, strip s takes rows s, s + k, s + 2k and so on, and one
    tile may hold strips of many small matrices. A domain of rows or columns is one matrix, with a row for each matrix.
    """

    domain: Level
    by_rows: bool
    sparse: bool

    @property
    def fields(self) -> tuple[str, ...]:
        """What a tensor's entry in this walk's table holds."""
        return _SPARSE_FIELDS if self.sparse else _ROWS_FIELDS if self.by_rows else _FLAT_FIELDS

    def parts_field(self, reduction_level: Level) -> str:
        """The field that says where a tensor's partial results of that reach begin."""
        return {Level.TENSOR: "first", Level.COLUMN: "column_parts"}.get(reduction_level, "row_parts")


SPARSE = Walk(Level.ELEMENT, by_rows=True, sparse=True)


def walk_of(program: Program, stage: Stage) -> Walk:
    touched = (*walk(stage.sweep_roots, is_sweep_input), *stage.stores, *stage.reductions)
    by_rows = program.sparse or any(each.level not in (Level.TENSOR, stage.domain) for each in touched)
    return Walk(stage.domain, by_rows, program.sparse)


class Chunks(NamedTuple):
    """A walk over one batch. Its table has the members' entries in the order of their chunks, then one for all."""

    # For each width of tile, which is 0 in a flat walk: its first chunk, and how many it has.
    launches: dict[int, tuple[int, int]]
    # For each field that says where a member's numbers begin, how many all members have.
    lengths: dict[str, int]
    most_parts: int = 0  # of one member's row or column sums


def _ceil(a: np.ndarray | int, b: np.ndarray | int) -> Any:
    return -(-a // b)


def tile_columns(program: Program, width: np.ndarray) -> np.ndarray:
    """The width of each tensor's tiles: a power of two, and no less than a block if the program has blocks."""
    columns = 1 << np.ceil(np.log2(width.clip(1, BLOCK_SIZE))).astype(np.int64)
    wasteful = (_ceil(width, columns) * columns > _MOST_PADDING * width) & (not program.has_blocks)
    return np.where(wasteful, columns // 4, columns)


def tile_rows(columns: Any, sparse: bool, warp_size: int = WARP_SIZE) -> Any:
    """The height of tiles that are so wide, for one width or an array of them."""
    return _ceil((_SPARSE_PER_THREAD if sparse else PER_THREAD) * warp_size, columns)


def dense_chunks(program: Program, way: Walk, geometry: Mapping[str, np.ndarray], table: np.ndarray) -> Chunks:
    matrices, height, width = geometry["matrices"], geometry["height"], geometry["width"]
    if way.domain is not Level.ELEMENT:
        matrices, height, width = np.ones_like(matrices), matrices, height if way.domain is Level.ROW else width
    if not way.by_rows:
        size = matrices * height * width
        return _fill(table, way, np.zeros_like(size), {"chunks": _ceil(size, FLAT_CHUNK), "width": size}, {})

    columns = tile_columns(program, width)
    rows, blocks = tile_rows(columns, sparse=False), _ceil(width, columns).clip(1)
    length = _SUMMING_STRIP if any(each.level is Level.COLUMN for each in program.reductions) else _STRIP
    # Even a matrix without rows or columns is visited, since its sums must be zero.
    tiles = _ceil(matrices * _ceil(height, length).clip(1), rows)
    strips = np.minimum(tiles * rows // matrices.clip(1), height).clip(1)
    fields = dict(chunks=tiles * blocks, width=width, matrices=matrices, height=height, strips=strips, blocks=blocks)
    # A sum of one part is written straight to its result.
    parts = {
        "row_parts": (blocks > 1) * blocks * matrices * height,
        "column_parts": (strips > 1) * strips * matrices * width,
    }
    return _fill(table, way, columns, fields, parts)._replace(most_parts=int(max(map(np.max, parts.values()))))


def sparse_chunks(
    program: Program, geometry: Mapping[str, np.ndarray], indexes: np.ndarray, table: np.ndarray
) -> Chunks:
    """Enough chunks for ids that are all distinct. `indexes` has the addresses of a `SparseIndex`, then its length."""
    width, (ids, sources, weights, counts) = geometry["width"], indexes
    columns = tile_columns(program, width)
    blocks = _ceil(width, columns)
    chunks = _ceil(counts, tile_rows(columns, sparse=True)) * blocks
    fields = dict(chunks=chunks, width=width, blocks=blocks, limit=geometry["height"], ids=ids, id_count=counts)
    fields |= dict(sources=sources, weights=weights)
    return _fill(table, SPARSE, columns, fields, {"first_id": counts, "tree": 2 * _ceil(counts, BRANCHES) * width})


def _fill(
    table: np.ndarray, way: Walk, columns: np.ndarray, fields: dict[str, np.ndarray], lengths: dict[str, np.ndarray]
) -> Chunks:
    order = columns.argsort(kind="stable")
    for name, values in (fields | {name: each.cumsum() - each for name, each in lengths.items()}).items():
        table[:-1, way.fields.index(name)] = values[order]
    first, chunks, member = table.T[:3]
    first[1:-1], chunks[-1], member[:-1], member[-1] = chunks[:-2].cumsum(), chunks[:-1].sum(), order, len(order)
    launches, start = {}, 0
    for each in sorted(set(columns.tolist())):
        count = int(fields["chunks"][columns == each].sum())
        launches[each], start = (start, count), start + count
    return Chunks(launches, {"first": start} | {name: int(each.sum()) for name, each in lengths.items()})
