"""Rounding float32 to 16-bit floats, and the random bits behind stochastic rounding."""

from __future__ import annotations

import itertools

import torch
from torch import bfloat16, float32, int32

from stepfuse.graph.nodes import Level, node
from stepfuse.graph.values import Value, bitcast, cast
from stepfuse.graph.vocabulary import floor, position, where
from stepfuse.storage.fragments import fragment

OFFSET = node("offset", (), int32, Level.ELEMENT)
HIGH_HALF = -0x10000
EXPONENT_BITS = 0x7F800000
MANTISSA_BITS = {bfloat16: 7, torch.float16: 10}
# Below this power of two a format's spacing stops shrinking. bfloat16's own floor would make remainders subnormal.
_LOWEST_EXPONENT = {bfloat16: -100, torch.float16: -14}
_HIGHEST_EXPONENT = 126
_SMALLEST = {torch.float16: 2.0**-24, bfloat16: 2.0**-133}


def _signed(word: int) -> int:
    return word - (1 << 32) if word >> 31 else word


def mix(x: Value) -> Value:
    """The finaliser of MurmurHash3, which spreads every input bit over the word."""
    x = (x ^ (x >> 16)) * _signed(0x85EBCA6B)
    x = (x ^ (x >> 13)) * _signed(0xC2B2AE35)
    return x ^ (x >> 16)


@fragment
def drawn(count: Value, index: int) -> Value:
    """16 random bits per element. Each hashed word serves two draws."""
    word = mix(Value(OFFSET) + mix(mix(cast(position(), int32) + 1) + count))
    for used in range(index // 2):
        word = word * _signed(0x9E3779B1)
        word = mix(word) if used else word
    return word & 0xFFFF if index % 2 else word >> 16


class Noise:
    """Draws of 16 random bits per element.

    They hash the count, the parameter's index and the element's offset, never a rank, an address or torch's
    generator, so replicas agree and a resumed run repeats the original.
    """

    def __init__(self, count: Value) -> None:
        self._count, self._indices = cast(count, int32), itertools.count()

    def draw(self) -> Value:
        return drawn(self._count, next(self._indices))


def binade_range(dtype: torch.dtype) -> tuple[int, int]:
    """The bits of the lowest and the highest power of two that `dtype`'s spacing follows."""
    return (_LOWEST_EXPONENT[dtype] + 127) << 23, (_HIGHEST_EXPONENT + 127) << 23


def binade(x: Value, dtype: torch.dtype) -> Value:
    """The bits of the power of two at or below |x|, within that range."""
    bits = bitcast(x, int32) & EXPONENT_BITS
    lowest, highest = binade_range(dtype)
    bits = where(bits > lowest, bits, lowest)
    return where(bits < highest, bits, highest)


def spacing(power: Value, bits: int) -> tuple[Value, Value]:
    """A binade's power of two over 2**bits, and the reciprocal of that. Both are exact."""
    return bitcast(power - (bits << 23), float32), bitcast(_signed((254 + bits) << 23) - power, float32)


def _truncated(x: Value, increment: Value) -> Value:
    rounded = bitcast((bitcast(x, int32) + increment) & HIGH_HALF, float32)
    return where(x != x, float("nan"), rounded)  # the increment can carry out of a NaN


@fragment
def round_nearest(x: Value, dtype: torch.dtype) -> Value:
    """The float32 that equals `x` rounded to `dtype`, ties to even."""
    if dtype is bfloat16:
        return _truncated(x, ((bitcast(x, int32) >> 16) & 1) + 0x7FFF)
    return cast(cast(x, dtype), float32)


@fragment
def round_stochastic(x: Value, dtype: torch.dtype, draw: Value) -> Value:
    """One of the two neighbours of `x` in `dtype`, as float32, such that the mean is `x`."""
    if dtype is bfloat16:
        return _truncated(x, draw)
    step, inverse = spacing(binade(x, dtype), MANTISSA_BITS[dtype])
    # Twelve random bits, since more would round in the sum.
    return floor(x * inverse + cast(draw >> 4, float32) * 2.0**-12) * step


@fragment
def round_stochastic_above_zero(x: Value, dtype: torch.dtype, draw: Value) -> Value:
    """The same, but a positive number stays positive."""
    rounded = round_stochastic(x, dtype, draw)
    return where((x > 0) & (rounded == 0), _SMALLEST[dtype], rounded)
