"""Which format a weight or a state entry gets."""

from __future__ import annotations

import torch

from stepfuse.graph.nodes import PARAM
from stepfuse.graph.rule import NonNegative, State
from stepfuse.storage.formats import Blocks, Master, Plain, Stochastic

STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)
MASTER_BITS = (32, 24, 16)
# Below this row length, the scales would cost more than 8-bit codes save.
SHORTEST_CODED_ROW = 32


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def weight_format(dtype: torch.dtype, master_bits: int) -> Plain:
    if dtype.itemsize >= 4:
        return Plain(PARAM, dtype)
    if master_bits == 16:
        return Stochastic(PARAM, dtype)
    return Master(PARAM, dtype, remainder_bits=master_bits - 16)


def state_format(name: str, dtype: torch.dtype, kind: State, flushes: bool) -> Plain:
    if dtype is torch.int8:
        return Blocks.of(name, kind)
    if dtype.itemsize >= 4:
        return Plain(name, dtype, flushes=flushes)
    return Stochastic(name, dtype, flushes=flushes, signed=not isinstance(kind, NonNegative))


def state_dtype(weight: torch.dtype, requested: torch.dtype | None, codable: bool) -> torch.dtype:
    if requested is None:
        # float16 lacks the range for a second moment.
        return torch.float32 if weight is torch.float16 else weight
    return torch.bfloat16 if requested is torch.int8 and not codable else requested
