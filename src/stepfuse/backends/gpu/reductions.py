"""The text of a per-tensor reduction. Each lane keeps its own result, and a chunk combines its lanes once."""

from __future__ import annotations

from typing import NamedTuple

import torch

from stepfuse.backends.gpu.spelling import carrier
from stepfuse.graph.nodes import Node

_INF = 'float("inf")'
# Squares of 16-bit numbers are added in float32, since float64 would take longer than loading them on most GPUs.
# Two scaled copies of the sum stand in where it overflows, or is below `_SMALL`.
_DOWN, _UP, _SMALL = 2.0**-75, 2.0**100, 2.0**-80


class Accumulator(NamedTuple):
    """Lines that reduce values of `dtype` to a float64 called `name`."""

    name: str
    op: str
    dtype: torch.dtype
    is_narrow: bool = False

    @classmethod
    def of(cls, name: str, reduction: Node, sparse: bool) -> Accumulator:
        (value,) = reduction.args
        is_widened = value.op == "cast" and value.args[0].dtype.itemsize == 2 and value.dtype is torch.float32
        return cls(name, reduction.op, value.dtype, reduction.op == "square_sum" and is_widened and not sparse)

    @property
    def identity(self) -> str:
        return f"-{_INF}" if self.op == "max" else "0.0"

    @property
    def _lanes(self) -> dict[str, float]:
        """Each array of lanes, and the scale of what it adds."""
        scaled = {f"{self.name}_down": _DOWN, f"{self.name}_up": _UP} if self.is_narrow else {}
        return {f"{self.name}_lanes": 1.0} | scaled

    def start(self, shape: str) -> list[str]:
        dtype = self.dtype if self.is_narrow or self.op == "max" else torch.float64
        return [f"{lanes} = tl.full({shape}, {self.identity}, {carrier(dtype)})" for lanes in self._lanes]

    def add(self, value: str, mask: str | None) -> list[str]:
        term, lanes = f"{self.name}_term", f"{self.name}_lanes"
        value = f"tl.where({mask}, {value}, {self.identity})" if mask else value
        if self.op == "max":
            return [
                f"{term} = {value}",
                f"{lanes} = tl.where(({term} > {lanes}) | ({term} != {term}), {term}, {lanes})",
            ]
        if self.is_narrow:
            squares = (f"{each} += ({term} * {by}) * ({term} * {by})" for each, by in self._lanes.items())
            return [f"{term} = {value}", *squares]
        return [f"{term} = {value}.to(tl.float64)", f"{lanes} += {term}" + f" * {term}" * (self.op == "square_sum")]

    def combine(self) -> list[str]:
        name, (lanes, *scaled) = self.name, self._lanes
        lines = [f"{name} = {'largest' if self.op == 'max' else 'tl.sum'}({lanes}).to(tl.float64)"]
        for condition, each in zip((f"if {name} == {_INF}:", f"elif {name} < {_SMALL}:"), scaled, strict=False):
            factor = f"tl.full((), {self._lanes[each] ** -2}, tl.float64)"
            lines += [condition, f"    {name} = tl.sum({each}).to(tl.float64) * {factor}"]
        return lines
