"""A chain of small matrix products as one native call. In torch, the calls would cost more than their arithmetic."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import product
from struct import Struct
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from stepfuse.backends import choice
from stepfuse.backends.cpu.lanes import LANES
from stepfuse.backends.cpu.native import compile_kernel
from stepfuse.backends.cpu.runner import CpuRunner
from stepfuse.backends.cpu.threads import run_on_team

# `multiply(a, b)` is the product of two stacks of matrices. `multiply(a, b, average)` moves that average toward it.
Multiply = Callable[..., Tensor]

# A tile's sums fill 16 registers of AVX-512, and would spill from narrower ones.
_ROWS = _VECTORS = 4
_HAS_REGISTERS = torch.backends.cpu.get_cpu_capability() == "AVX512"
_LONGEST_SIDE, _SMALLEST_SHARED_WORK = 128, 1 << 21
_WIDTH, _FLOAT32 = _VECTORS * LANES, {torch.float32}
_WORDS = ("m", "n", "k", "blends", *map("_".join, product("abc", ("buffer", "start", "layer", "row", "column"))))


def _lines(depth: int, line: str, rows: int = 1, vectors: int = 1) -> str:
    pairs = product(range(rows), range(vectors))
    return "\n".join("    " * depth + line.format(r=r, v=v, at=v * LANES) for r, v in pairs)


def _fetch(depth: int) -> str:
    words = [f"{name} = read(table, first + {at}, int64)" for at, name in enumerate(_WORDS)]
    starts = [f"{x} = read(job, 4 + {x}_buffer, int64) + 4 * ({x}_start + layer * {x}_layer)" for x in "abc"]
    return "\n".join("    " * depth + line for line in (*words, *starts))


# The job: a ticket, the number of layers, the table, the average's decay, and the address of each buffer.
_SOURCE = f"""\
from numba import float32, float64, int64

from stepfuse.backends.cpu.lanes import *


def kernel(job):
    table, decay = read(job, 2, int64), read(job, 3, float64)
    kept, taken = float32(decay), float32(1 - decay)
    panel, tile = stack_bytes({4 * _LONGEST_SIDE * _WIDTH}), stack_bytes({4 * _ROWS * _WIDTH})
    layer = take_ticket(job)
    while layer < read(job, 1, int64):
        for first in range(1, read(table, 0, int64), {len(_WORDS)}):
{_fetch(3)}
            for left in range(0, n, {_WIDTH}):
                for j in range(0, {_WIDTH}, {LANES}):
                    count = max(min(n - left - j, {LANES}), 0)
                    for p in range(k):
                        part = gather(b, p * b_row + (left + j) * b_column, b_column, count, float32)
                        store(panel, p * {_WIDTH} + j, {LANES}, first_lanes(part, count, float32(0)))
                for top in range(0, m, {_ROWS}):
{_lines(5, "row{r} = a + 4 * min(top + {r}, m - 1) * a_row", _ROWS)}
{_lines(5, "sum{r}{v} = spread(float32(0))", _ROWS, _VECTORS)}
                    for p in range(k):
{_lines(6, f"b{{v}} = load(panel, p * {_WIDTH} + {{at}}, {LANES}, float32)", 1, _VECTORS)}
{_lines(6, "sum{r}{v} = add(sum{r}{v}, mul(read(row{r}, p * a_column, float32), b{v}))", _ROWS, _VECTORS)}
{_lines(5, f"store(tile, {{r}} * {_WIDTH} + {{at}}, {LANES}, sum{{r}}{{v}})", _ROWS, _VECTORS)}
                    for i in range(min(m - top, {_ROWS})):
                        for j in range(0, min(n - left, {_WIDTH}), {LANES}):
                            at, count = (top + i) * c_row + left + j, min(n - left - j, {LANES})
                            new = load(tile, i * {_WIDTH} + j, {LANES}, float32)
                            if blends:
                                new = add(mul(kept, load(c, at, count, float32)), mul(taken, new))
                            store(c, at, count, new)
        layer = take_ticket(job)
    return 0
"""


def _with_torch(decay: float, a: Tensor, b: Tensor, average: Tensor | None = None) -> Tensor:
    return torch.bmm(a, b) if average is None else average.baddbmm_(a, b, beta=decay, alpha=1 - decay)


class _Chain:
    """The products that a function makes of contiguous stacks, recorded on the meta device."""

    def __init__(self, function: Callable[..., Tensor], shapes: Sequence[torch.Size], constants: Sequence[Any]) -> None:
        self._buffers = [torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes]
        self._layers, self._table, self._work, self.is_native = shapes[0][0], array("q", [0]), 0, True
        result = function(self._record, *self._buffers, *constants)
        self.is_native &= self._work > 0 and result.is_contiguous() and self._find(result) == len(self._buffers) - 1
        self._made = [*(tuple(each.shape) for each in self._buffers[len(shapes) : -1]), tuple(result.shape)]
        self._table[0], self._pack = len(self._table), Struct(f"3qd{len(self._buffers)}q").pack

    def _find(self, view: Tensor) -> int:
        """Which buffer it is a view of, or -1 if it is a copy."""
        storage = view.untyped_storage()
        return next((at for at, each in enumerate(self._buffers) if each.untyped_storage() is storage), -1)

    def _record(self, a: Tensor, b: Tensor, average: Tensor | None = None) -> Tensor:
        (layers, m, k), n = a.shape, b.shape[2]
        if (c := average) is None:
            self._buffers.append(c := a.new_empty(layers, m, n))
        self._table.extend((m, n, k, average is not None))
        for each in (a, b, c):
            self._table.extend((self._find(each), int(each.storage_offset()), *each.stride()))
        self._work += layers * m * n * k
        fits = max(m, n, k) <= _LONGEST_SIDE and layers == self._layers and c.stride(2) == 1
        self.is_native &= fits and min(map(self._find, (a, b, c))) >= 0
        return c

    def run(self, kernel: ctypes._CFunctionType, stacks: Sequence[Tensor], decay: float) -> Tensor:
        buffers = [*stacks, *map(stacks[0].new_empty, self._made)]
        job = array(
            "q", self._pack(0, self._layers, self._table.buffer_info()[0], decay, *map(Tensor.data_ptr, buffers))
        )
        if self._work < _SMALLEST_SHARED_WORK:
            kernel(job.buffer_info()[0])
        else:
            run_on_team(kernel, job.buffer_info()[0], (self, job, buffers))
        return buffers[-1]


_chain = lru_cache(maxsize=256)(_Chain)


def _is_native(stack: Tensor) -> bool:
    is_plain = type(stack) is Tensor and not stack.requires_grad
    return is_plain and stack.is_cpu and stack.dtype is torch.float32 and stack.is_contiguous()


def products(
    function: Callable[..., Tensor], stacks: Sequence[Tensor], *constants: Hashable, decay: float = 0
) -> Tensor:
    """`function(multiply, *stacks, *constants)`, which may only take views, reshape, and call `multiply`."""
    if _HAS_REGISTERS and all(map(_is_native, stacks)) and not is_in_torch_dispatch_mode():
        chain = _chain(function, tuple([each.shape for each in stacks]), constants)
        if chain.is_native and choice.backend_for(stacks[0].device, _FLOAT32)[0] is CpuRunner:
            return chain.run(compile_kernel(_SOURCE), stacks, decay)
    return function(partial(_with_torch, decay), *stacks, *constants)
