"""The text that adds up scattered rows in registers, a panel of a few vectors at a time, from element `i` on."""

from __future__ import annotations

import torch

from stepfuse.backends.cpu.lanes import LANES
from stepfuse.backends.cpu.spelling import carrier, conversion
from stepfuse.storage.choice import working_dtype

# Tables this tall are worth a kernel for their width.
TALL = 8192
_VECTORS = 8
PANEL_WIDTH = _VECTORS * LANES


def rows_ahead(row_bytes: str) -> str:
    """How far ahead to prefetch scattered rows: enough to hide the memory's latency, and few enough to stay in L1."""
    return f"min(max(14336 // max({row_bytes}, 1), 4), 48)"


def for_each_vector(statement: str) -> list[str]:
    """`statement` may use {total}, {place} and {count}. An empty vector would wait for memory even under its mask."""
    return [
        f"if n{at} > 0: " * bool(at) + statement.format(total=f"sum{at}", place=f"i + {at * LANES}", count=f"n{at}")
        for at in range(_VECTORS)
    ]


def start_panel(stop: str, stored: torch.dtype) -> list[str]:
    zeros = f"spread({carrier(working_dtype(stored))}(0))"
    return [f"n{at}, sum{at} = min({stop} - i - {at * LANES}, {LANES}), {zeros}" for at in range(_VECTORS)]


def add_row(row: str, scales: str, index: str, stored: torch.dtype) -> list[str]:
    """Add the row at an address, times a float64 from `scales`, unless that address is zero."""
    dtype = working_dtype(stored)
    term = conversion(f"load({row}, {{place}}, {{count}}, {carrier(stored)})", stored, dtype)
    scale = f"scale = {carrier(dtype)}(read({scales}, {index}, float64) if {scales} else 1.0)"
    return [scale, *for_each_vector(f"{{total}} = add({{total}}, mul({term}, scale))")]
