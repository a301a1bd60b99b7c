"""Reducing each tensor of a list to one number."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

IDENTITY = {"sum": 0.0, "square_sum": 0.0, "max": -math.inf}
# torch sums in float64 by way of a copy.
_LARGEST_COPY = 1 << 18


def combined(op: str, a: float, b: float) -> float:
    """The result for a tensor, from those for two parts of it."""
    return a + b if op != "max" else a if a > b or a != a else b


def reduce_on_host(op: str, tensors: list[Tensor]) -> list[float]:
    """In float64. The tensors are dense, and none is empty."""
    if op != "max" and max(map(Tensor.numel, tensors)) > _LARGEST_COPY:
        flats = (each.as_strided((each.numel(),), (1,)) for each in tensors)
        return [sum(reduce_on_host(op, list(flat.split(_LARGEST_COPY)))) for flat in flats]
    if op == "square_sum":
        return [norm * norm for norm in map(Tensor.item, torch._foreach_norm(tensors, 2, torch.float64))]
    return list(
        map(
            Tensor.item,
            torch._foreach_max(tensors) if op == "max" else [each.sum(dtype=torch.float64) for each in tensors],
        )
    )


def reduce_on_device(op: str, tensors: list[Tensor]) -> Sequence[Tensor]:
    """In the tensors' own dtype, which a sum of squares would overflow, so that is given as its root."""
    if op == "max":
        return torch._foreach_max(tensors)
    if op == "sum":  # there is no foreach sum
        above = torch._foreach_norm(torch._foreach_clamp_min(tensors, 0), 1)
        return torch._foreach_sub(above, torch._foreach_norm(torch._foreach_clamp_max(tensors, 0), 1))
    limits = torch.finfo(tensors[0].dtype)
    scales = torch.stack(torch._foreach_norm(tensors, math.inf)).clamp_(limits.tiny, limits.max)
    return torch.stack(torch._foreach_norm(torch._foreach_div(tensors, scales.unbind()))).mul_(scales).unbind()
