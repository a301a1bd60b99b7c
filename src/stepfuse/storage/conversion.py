"""Whole tensors into and out of a format, for state that is created or converted."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepfuse.graph.interpreter import evaluate, from_blocks, to_blocks
from stepfuse.graph.nodes import slot
from stepfuse.graph.values import Value
from stepfuse.storage.formats import Blocks


def decoded(stored: Blocks, parts: Sequence[Tensor]) -> Tensor:
    codes, scales = parts
    inputs = dict(zip(stored.slots, (codes, from_blocks(scales, codes.shape)), strict=True))
    return evaluate([stored.decode().node], lambda _: False, inputs.__getitem__)[0]


def encoded(stored: Blocks, exact: Tensor) -> list[Tensor]:
    """Rounded to nearest."""
    values = stored.encode(Value(slot(stored.key, torch.float32)))
    codes, scales = evaluate([each.node for each in values], lambda _: False, lambda _: exact)
    return [codes, to_blocks(scales)[..., 0]]
