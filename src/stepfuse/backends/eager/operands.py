"""What both ways of running torch's operations do to their operands."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepfuse.backends.runner import COUNT_LIMIT, CountsFull
from stepfuse.graph.nodes import SLICE, Level, Node

_TRACERS = tuple(getattr(torch._C._TorchDispatchModeKey, name) for name in ("PROXY", "FAKE", "FUNCTIONAL"))


def is_tracing() -> bool:
    """Whether operations are being recorded, so that no tensor's value may be read."""
    before_dispatch = torch._ops._get_dispatch_mode_pre_dispatch(_TRACERS[0])
    return bool(torch.jit.is_tracing() or before_dispatch or any(map(torch._C._get_dispatch_mode, _TRACERS)))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def check_counts(counts: Sequence[float]) -> None:
    if max(counts) >= COUNT_LIMIT:
        raise CountsFull


def offsets_like(model: Tensor, start: int) -> Tensor:
    """Each element's position in memory, counted from `start`, modulo 2**32."""
    return torch.arange(start, start + model.numel(), device=model.device).int().as_strided(model.shape, model.stride())


def line_sum(reduction: Node, x: Tensor) -> Tensor:
    """The sum of `x` with the reach of this reduction: a row, a column or a matrix."""
    dims = {Level.ROW: (-1,), Level.COLUMN: (-2,), Level.MATRIX: (-2, -1)}[reduction.level]
    return x.sum(tuple(range(1, x.dim())) if reduction.attr == SLICE else dims, keepdim=True)


def split_like(flat: Tensor, models: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.to(models[0]).split([each.numel() for each in models])
    return [part.view(model.shape) for part, model in zip(parts, models, strict=True)]
