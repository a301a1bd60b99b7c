"""Rounding float32 to 16-bit floats, and the random bits behind stochastic rounding."""

from __future__ import annotations

import torch
from torch import bfloat16, float32, int32

from stepfuse.graph.nodes import Level, node
from stepfuse.graph.values import Value, bitcast, cast
from stepfuse.graph.vocabulary import floor, position, where

_HIGH_HALF = -0x10000
EXPONENT_BITS = 0x7F800000
MANTISSA_BITS = {bfloat16: 7, torch.float16: 10}
# Below this power of two a format's spacing stops shrinking. bfloat16's own floor would make remainders subnormal.
_LOWEST_EXPONENT = {bfloat16: -100, torch.float16: -14}
_HIGHEST_EXPONENT = 126


def _signed(word: int) -> int:
    return word - (1 << 32) if word >> 31 else word


def _mix(x: Value) -> Value:
    """The finaliser of MurmurHash3, which spreads every input bit over the word."""
    x = (x ^ (x >> 16)) * _signed(0x85EBCA6B)
    x = (x ^ (x >> 13)) * _signed(0xC2B2AE35)
    return x ^ (x >> 16)


class Noise:
    """Draws of 16 random bits per element.

    They hash the count, the parameter's index and the element's offset, never a rank, an address or torch's
    generator, so replicas agree and a resumed run repeats the original.
    """

    def __init__(self, count: Value) -> None:
        seed = _mix(_mix(cast(position(), int32) + 1) + cast(count, int32))
        self._word = _mix(Value(node("offset", (), int32, Level.ELEMENT)) + seed)
        self._draws = 0

    def draw(self) -> Value:
        self._draws += 1
        if self._draws % 2 == 0:
            return self._word & 0xFFFF
        if self._draws > 1:
            self._word = self._word * _signed(0x9E3779B1)
            if self._draws > 3:
                self._word = _mix(self._word)
        return self._word >> 16


def binade(x: Value, dtype: torch.dtype) -> Value:
    """The bits of the power of two at or below |x|, within the range where `dtype`'s spacing follows it."""
    bits = bitcast(x, int32) & EXPONENT_BITS
    lowest, highest = ((exponent + 127) << 23 for exponent in (_LOWEST_EXPONENT[dtype], _HIGHEST_EXPONENT))
    bits = where(bits > lowest, bits, lowest)
    return where(bits < highest, bits, highest)


def spacing(power: Value, bits: int) -> tuple[Value, Value]:
    """A binade's power of two over 2**bits, and the reciprocal of that. Both are exact."""
    return bitcast(power - (bits << 23), float32), bitcast(_signed((254 + bits) << 23) - power, float32)


def _truncated(x: Value, increment: Value) -> Value:
    rounded = bitcast((bitcast(x, int32) + increment) & _HIGH_HALF, float32)
    return where(x != x, float("nan"), rounded)  # the increment can carry out of a NaN


def round_nearest(x: Value, dtype: torch.dtype) -> Value:
    """The float32 that equals `x` rounded to `dtype`, ties to even."""
    if dtype is bfloat16:
        return _truncated(x, ((bitcast(x, int32) >> 16) & 1) + 0x7FFF)
    return cast(cast(x, dtype), float32)


def round_stochastic(x: Value, dtype: torch.dtype, draw: Value) -> Value:
    """One of the two neighbours of `x` in `dtype`, as float32, such that the mean is `x`."""
    if dtype is bfloat16:
        return _truncated(x, draw)
    step, inverse = spacing(binade(x, dtype), MANTISSA_BITS[dtype])
    # Twelve random bits, since more would round in the sum.
    return floor(x * inverse + cast(draw >> 4, float32) * 2.0**-12) * step
