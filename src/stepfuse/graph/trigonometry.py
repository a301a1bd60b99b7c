"""tanh and atan2, made of the operations that every back end has. They are right to a few roundings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import zip_longest

import torch

from stepfuse.graph.values import Operand, Value, apply, as_float
from stepfuse.graph.vocabulary import exp, where


def _polynomial(coefficients: list[int], x: Value) -> Operand:
    result: Operand = coefficients[-1] / coefficients[0]
    for each in reversed(coefficients[:-1]):
        result = result * x + each / coefficients[0]
    return result


def _continued_fraction(x: Value, weights: Iterable[int]) -> tuple[Value, Operand]:
    """x/(1 + w1·x²/(3 + w2·x²/(5 + ...))) as a numerator and a denominator, so that it takes one division."""
    older, newer = ([0], [1]), ([1], [1])
    for depth, weight in enumerate(weights, 1):
        top, bottom = (
            [(2 * depth + 1) * a + weight * b for a, b in zip_longest(new, [0, *old], fillvalue=0)]
            for old, new in zip(older, newer, strict=True)
        )
        older, newer = newer, (top, bottom)
    return x * _polynomial(newer[0], x * x), _polynomial(newer[1], x * x)


def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    x = as_float(x)
    is_small, decayed = abs(x) < 0.55, exp(-2 * abs(x))  # near zero, 1 - decayed would cancel
    top, bottom = _continued_fraction(where(is_small, x, 0.0), [1] * (7 if x.node.dtype is torch.float64 else 4))
    return where(is_small, top, where(x < 0, decayed - 1, 1 - decayed)) / where(is_small, bottom, 1 + decayed)


def atan2(y: Operand, x: Operand) -> Value:
    """The angle of the point (x, y), from -π to π. A negative zero counts as zero."""
    height, width = apply("absolute", y), apply("absolute", x)
    is_steep, is_diagonal = height > width, height == width
    ratio = where(is_steep, width, height) / where(is_diagonal, 1.0, where(is_steep, height, width))
    ratio = where(is_diagonal, width > 0, ratio)  # as for two zeros, or two infinities
    # The fraction converges fast below tan(π/8), so larger angles are measured from the diagonal.
    is_wide = ratio > math.tan(math.pi / 8)
    tangent = where(is_wide, (ratio - 1) / (ratio + 1), ratio)
    top, bottom = _continued_fraction(
        tangent, (n * n for n in range(1, 13 if ratio.node.dtype is torch.float64 else 6))
    )
    angle = top / bottom + is_wide * (math.pi / 4)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(apply("lt", x, 0.0), math.pi - angle, angle)
    return where(apply("lt", y, 0.0), -angle, angle)
