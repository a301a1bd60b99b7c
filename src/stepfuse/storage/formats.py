"""How a value is kept in memory. Each format decodes on load and encodes on store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import float32, int32

from stepfuse.graph.nodes import PARAM, Level, Node, node, slot
from stepfuse.graph.values import Value, bitcast, cast
from stepfuse.graph.vocabulary import floor, sqrt, where
from stepfuse.storage.rounding import MANTISSA_BITS, binade, round_nearest, round_stochastic, spacing

Draw = Callable[[], Value]

REMAINDER = "master_remainder"
CODES, SCALES = "_codes", "_scales"
_SMALLEST_FLOAT16 = 2.0**-24
# Adding this leaves a small number's nearest integer in the low bits, with no undefined case for NaN.
_ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class Plain:
    """Stored as it is, rounded to nearest."""

    key: str
    dtype: torch.dtype
    level: Level = Level.ELEMENT

    @property
    def slots(self) -> tuple[Node, ...]:
        return (slot(self.key, self.dtype, self.level),)

    def decode(self) -> Value:
        stored = Value(self.slots[0])
        return cast(stored, float32) if self.dtype.itemsize < 4 else stored

    def encode(self, value: Value, draw: Draw) -> list[Value]:
        """One value for each slot."""
        return [cast(value, self.dtype)]


class Nearest(Plain):
    """A 16-bit float, rounded to nearest in a way that every back end agrees on."""

    def encode(self, value: Value, draw: Draw) -> list[Value]:
        return [cast(round_nearest(cast(value, float32), self.dtype), self.dtype)]


@dataclass(frozen=True)
class Stochastic(Plain):
    """A 16-bit float, rounded at random so that changes below its spacing still add up."""

    signed: bool = True

    def encode(self, value: Value, draw: Draw) -> list[Value]:
        value = cast(value, float32)
        rounded = round_stochastic(value, self.dtype, draw())
        if self.dtype is torch.float16 and not self.signed:
            rounded = where((value > 0) & (rounded == 0), _SMALLEST_FLOAT16, rounded)
        return [cast(rounded, self.dtype)]


@dataclass(frozen=True)
class Master(Plain):
    """A 16-bit weight, always the master value rounded to nearest, and the rest as a fraction of its spacing.

    A write to the weight from outside therefore costs at most half a spacing.
    """

    remainder: torch.dtype = torch.int16

    @property
    def slots(self) -> tuple[Node, ...]:
        return slot(PARAM, self.dtype), slot(REMAINDER, self.remainder)

    def _unit(self, weight: Value) -> tuple[Value, Value]:
        return spacing(binade(weight, self.dtype), MANTISSA_BITS[self.dtype] + 8 * self.remainder.itemsize)

    def decode(self) -> Value:
        weight, remainder = (cast(Value(each), float32) for each in self.slots)
        # A zero bfloat16 weight has no spacing worth keeping: it stays exactly zero.
        master = weight + remainder * self._unit(weight)[0]
        return where(weight == 0, weight, master) if self.dtype is torch.bfloat16 else master

    def encode(self, value: Value, draw: Draw) -> list[Value]:
        weight = round_nearest(value, self.dtype)
        units = (value - weight) * self._unit(weight)[1]
        if self.remainder is torch.int8:
            units = floor(units + cast(draw(), float32) * 2.0**-16)
        limit = torch.iinfo(self.remainder).max
        units = where(units < limit, units, limit)
        units = where(units > -limit - 1, units, -limit - 1)
        return [cast(weight, self.dtype), cast(bitcast(units + _ROUNDER, int32), self.remainder)]


@dataclass(frozen=True)
class Blocks(Plain):
    """8-bit codes, with a float32 scale for each block: its largest magnitude.

    int8 codes stand for scale * (code / 127)**2, with the code's sign, and uint8 codes for
    scale * (code / 255)**4. So a first moment and the root of a second one share a grid that is finest near zero.
    """

    @property
    def slots(self) -> tuple[Node, ...]:
        return slot(self.key + CODES, self.dtype), slot(self.key + SCALES, float32, Level.BLOCK)

    def _expand(self, code: Value) -> Value:
        return code * abs(code) if self.dtype is torch.int8 else code**4

    @property
    def _top(self) -> float:
        return 127.0**2 if self.dtype is torch.int8 else 255.0**4

    def decode(self) -> Value:
        codes, scales = map(Value, self.slots)
        return self._expand(cast(codes, float32)) * (1 / self._top) * scales

    def encode(self, value: Value, draw: Draw) -> list[Value]:
        value = cast(value, float32)
        size = abs(value)
        # Non-negative floats order as their bits do, and that way a NaN reaches the scale.
        scale = bitcast(Value(node("block_max", (bitcast(size, int32).node,), int32, Level.BLOCK)), float32)
        target = size * where(scale >= torch.finfo(float32).tiny, 1 / scale, 0.0) * self._top
        low = floor(sqrt(target) if self.dtype is torch.int8 else sqrt(sqrt(target)))
        below, above = self._expand(low), self._expand(low + 1)
        code = where(cast(draw(), float32) * 2.0**-16 * (above - below) < target - below, low + 1, low)
        limit = torch.iinfo(self.dtype).max
        code = where(code < limit, code, limit)
        code = where(value < 0, -code, code) if self.dtype is torch.int8 else where((size > 0) & (code < 1), 1.0, code)
        return [cast(bitcast(code + _ROUNDER, int32), self.dtype), scale]
