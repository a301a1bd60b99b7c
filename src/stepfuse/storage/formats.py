"""How a value is kept in memory. Each format decodes on load and encodes on store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import float32, int32

from stepfuse.graph.nodes import PARAM, Level, Node, node, slot
from stepfuse.graph.rule import NonNegative, State
from stepfuse.graph.values import Value, bitcast, cast
from stepfuse.graph.vocabulary import floor, where
from stepfuse.storage.fragments import fragment
from stepfuse.storage.rounding import (
    MANTISSA_BITS,
    binade,
    round_nearest,
    round_stochastic,
    round_stochastic_above_zero,
    spacing,
)

Draw = Callable[[], Value]

REMAINDERS = REMAINDER, REMAINDER_LOW = "master_remainder", "master_remainder_low"
CODES, SCALES = "_codes", "_scales"
# Adding this leaves a small number's nearest integer in the low bits, with no undefined case for NaN.
_ROUNDER = 1.5 * 2**23
_ONE, _SIGN, _DROPPED_BITS = 0x3F800000, -(2**31), 19
# The bits of 2**-100. A smaller scale's reciprocal could overflow.
_SMALLEST_SCALE = 27 << 23


def _halfway() -> Value:
    """The draw with which a format rounds to nearest."""
    return cast(0x8000, int32)


def _flushed(value: Value) -> Value:
    return Value(node("flush", (value.node,), value.node.dtype, value.node.level))


@dataclass(frozen=True)
class Plain:
    """Stored as it is, rounded to nearest."""

    key: str
    dtype: torch.dtype
    level: Level = Level.ELEMENT
    flushes: bool = False

    @property
    def slots(self) -> tuple[Node, ...]:
        return (slot(self.key, self.dtype, self.level),)

    def decode(self) -> Value:
        stored = Value(self.slots[0])
        return cast(stored, float32) if self.dtype.itemsize < 4 else stored

    def encode(self, value: Value, draw: Draw = _halfway) -> list[Value]:
        """One value for each slot."""
        return [_flushed(cast(value, self.dtype)) if self.flushes else cast(value, self.dtype)]


class Nearest(Plain):
    """A 16-bit float, rounded to nearest in a way that every back end agrees on."""

    def encode(self, value: Value, draw: Draw = _halfway) -> list[Value]:
        return [cast(round_nearest(cast(value, float32), self.dtype), self.dtype)]


@dataclass(frozen=True)
class Stochastic(Plain):
    """A 16-bit float, rounded at random so that changes below its spacing still add up."""

    signed: bool = True

    def encode(self, value: Value, draw: Draw = _halfway) -> list[Value]:
        value = _flushed(cast(value, float32)) if self.flushes else cast(value, float32)
        # What bfloat16 would round to zero is subnormal in float32 too, and so has been flushed.
        may_vanish = self.signed or (self.flushes and self.dtype is torch.bfloat16)
        rounding = round_stochastic if may_vanish else round_stochastic_above_zero
        return [cast(rounding(value, self.dtype, draw()), self.dtype)]


@dataclass(frozen=True)
class Master(Plain):
    """A 16-bit weight, always the master value rounded to nearest, and the rest as a fraction of its spacing.

    A write to the weight from outside therefore costs at most half a spacing. The remainder's two bytes are
    separate tensors, since neither NCCL nor gloo can gather int16.
    """

    remainder_bits: int = 16

    @property
    def slots(self) -> tuple[Node, ...]:
        remainders = slot(REMAINDER, torch.int8), slot(REMAINDER_LOW, torch.uint8)
        return slot(PARAM, self.dtype), *remainders[: self.remainder_bits // 8]

    @property
    def bits(self) -> int:
        """Of the master value's mantissa."""
        return MANTISSA_BITS[self.dtype] + self.remainder_bits

    def _unit(self, weight: Value) -> tuple[Value, Value]:
        return spacing(binade(weight, self.dtype), self.bits)

    @fragment
    def decode(self) -> Value:
        weight = cast(Value(self.slots[0]), float32)
        high, *low = (cast(Value(each), int32) for each in self.slots[1:])
        master = weight + cast((high << 8) | low[0] if low else high, float32) * self._unit(weight)[0]
        # A zero bfloat16 weight has no spacing worth keeping: it stays exactly zero.
        return where(weight == 0, weight, master) if self.dtype is torch.bfloat16 else master

    @fragment
    def remainder(self, value: Value, weight: Value, draw: Value | None) -> Value:
        """An int32 that ends in the remainder's bits."""
        units = (value - weight) * self._unit(weight)[1]
        if draw is not None:
            units = floor(units + cast(draw, float32) * 2.0**-16)
        units, limit = units + _ROUNDER, 2 ** (self.remainder_bits - 1) - 1 + _ROUNDER
        return bitcast(where(units < limit, units, limit), int32)

    def encode(self, value: Value, draw: Draw = _halfway) -> list[Value]:
        weight = round_nearest(value, self.dtype)
        bits = self.remainder(value, weight, draw() if self.remainder_bits == 8 else None)
        remainders = (bits,) if self.remainder_bits == 8 else (bits >> 8, bits)
        return [cast(each, to.dtype) for each, to in zip((weight, *remainders), self.slots, strict=True)]


@dataclass(frozen=True)
class Blocks(Plain):
    """8-bit codes, with a float32 scale for each block: its largest magnitude.

    A code's magnitude 16e + f stands for 2**e * (1 + f/16) - 1, in units that put the largest code at the scale.
    That is a float with a 4-bit mantissa, so coding takes a shift, and adding random bits rounds without bias.
    int8 codes carry a sign, and uint8 codes spend that bit on the wider range of a second moment.
    """

    @staticmethod
    def of(name: str, kind: State) -> Blocks:
        return Blocks(name, torch.uint8 if isinstance(kind, NonNegative) else torch.int8)

    @property
    def slots(self) -> tuple[Node, ...]:
        return slot(self.key + CODES, self.dtype), slot(self.key + SCALES, float32, Level.BLOCK)

    @property
    def _top(self) -> float:
        return 2 ** (torch.iinfo(self.dtype).max // 16) * (1 + 15 / 16) - 1

    def decode(self) -> Value:
        code, scale = cast(Value(self.slots[0]), int32), Value(self.slots[1])
        size = where(code < 0, 0 - code, code) if self.dtype is torch.int8 else code
        units = bitcast((size << _DROPPED_BITS) + _ONE, float32) - 1
        if self.dtype is torch.int8:
            units = bitcast(bitcast(units, int32) | (code & _SIGN), float32)
        return units * (scale * (1 / self._top))

    def encode(self, value: Value, draw: Draw = _halfway) -> list[Value]:
        value = cast(value, float32)
        size = abs(value)
        # Non-negative floats order as their bits do, and that way a NaN reaches the scale.
        largest = Value(node("block_max", (bitcast(size, int32).node,), int32, Level.BLOCK))
        scale = bitcast(where((largest > 0) & (largest < _SMALLEST_SCALE), _SMALLEST_SCALE, largest), float32)
        # Twice (units + 1) has the exponent 128, which leaves the code alone in the low byte of its high bits.
        doubled = size * where(scale > 0, 2 * self._top / scale, 0.0) + 2
        word = (bitcast(doubled, int32) >> (_DROPPED_BITS - 16)) + draw()
        last = (0x800 + torch.iinfo(self.dtype).max) << 16
        code = where(word < last, word, last) >> 16
        if self.dtype is torch.int8:
            return [cast(where(value < 0, 0 - code, code), self.dtype), scale]
        code, least = code & 0xFF, where(bitcast(size, int32) < 1, bitcast(size, int32), 1)
        return [cast(where(code > least, code, least), self.dtype), scale]
