"""The formats' fragments in fewer passes: with torch's own conversions, and with no choice between two tensors."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import bfloat16, float32, int32

from stepfuse.backends.eager.builders import converted, make
from stepfuse.graph.nodes import Node
from stepfuse.storage.formats import Master
from stepfuse.storage.rounding import (
    EXPONENT_BITS,
    HIGH_HALF,
    binade_range,
    round_nearest,
    round_stochastic,
    round_stochastic_above_zero,
)


def _nearest(x: Node, dtype: torch.dtype) -> Node:
    return converted("cast", converted("cast", x, dtype), float32)


def _bits(x: Node) -> Node:
    """With the one NaN that no draw carries out of."""
    return converted("bitcast", make("replace_nan", x, math.nan), int32)


def _truncated(bits: Node) -> Node:
    return converted("bitcast", make("bit_and", bits, HIGH_HALF), float32)


def _stochastic(x: Node, dtype: torch.dtype, draw: Node) -> Node | None:
    return _truncated(make("add", _bits(x), draw)) if dtype is bfloat16 else None


def _stochastic_above_zero(x: Node, dtype: torch.dtype, draw: Node) -> Node | None:
    # The smallest bfloat16 for a positive number, zero for zero, and the lowest integer for a negative one.
    least = make("shift_left", make("clamp", _bits(x), -(2**15), 1), 16)
    return _truncated(make("maximum", least, make("add", _bits(x), draw))) if dtype is bfloat16 else None


def _binade(weight: Node, lowest: int, highest: int) -> Node:
    bits = make("bit_and", converted("bitcast", weight, int32), EXPONENT_BITS)
    return converted(
        "bitcast", make("clamp", bits, lowest, highest) if lowest else make("minimum", bits, highest), float32
    )


def _master(stored: Master) -> Node:
    weight, high, *low = (converted("cast", each, float32) for each in stored.slots)
    lowest, highest = binade_range(stored.dtype)
    # With no floor, a zero bfloat16 weight stays zero unasked. That costs weights below 2**-100 part of a remainder.
    power = _binade(weight, 0 if stored.dtype is bfloat16 else lowest, highest)
    return make("addcmul", weight, make("add_scaled", *low, high, 256) if low else high, power, 2.0**-stored.bits)


def _remainder(stored: Master, value: Node, weight: Node, draw: Node | None) -> Node | None:
    """That of a weight that is not finite is arbitrary, and never counts."""
    if draw:
        return None
    fraction = make("div", make("sub", value, weight), _binade(weight, *binade_range(stored.dtype)))
    unit = 2.0**-stored.bits
    rounder = 1.5 * 2**23 * unit  # its last bit is one unit
    return converted("bitcast", make("minimum", make("add", fraction, rounder), rounder + 0x7FFF * unit), int32)


# Each takes its fragment's arguments, lowered and none of them a scalar. None means that there is no shorter way.
SHORTCUTS: dict[object, Callable[..., Node | None]] = {
    round_nearest: _nearest,
    round_stochastic: _stochastic,
    round_stochastic_above_zero: _stochastic_above_zero,
    Master.decode: _master,
    Master.remainder: _remainder,
}
