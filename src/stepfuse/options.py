"""The options that every optimizer takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from stepfuse.storage.choice import MASTER_BITS, STATE_DTYPES

OPTIONS = {"max_grad_norm": None, "ema_decay": None, "state_dtype": None, "master_bits": 32}
# What the engine reads from every group, with the values that a missing key stands for.
COMMON = {**OPTIONS, "maximize": False, "differentiable": False}
_SAME_IN_ALL_GROUPS = ("max_grad_norm", "differentiable")


def check_options(group: Mapping[str, Any]) -> None:
    max_norm, decay = group.get("max_grad_norm"), group.get("ema_decay")
    if max_norm is not None and not (isinstance(max_norm, Real) and 0 < float(max_norm) <= math.inf):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {max_norm!r}")
    if decay is not None and not (
        isinstance(decay, torch.Tensor) or (isinstance(decay, Real) and 0 <= float(decay) <= 1)
    ):
        raise ValueError(f"ema_decay must be between 0 and 1, or None, not {decay!r}")
    for key, allowed in (("state_dtype", STATE_DTYPES), ("master_bits", MASTER_BITS)):
        if group.get(key, OPTIONS[key]) not in allowed:
            raise ValueError(f"{key} must be one of {', '.join(map(str, allowed))}, not {group[key]!r}")


def check_agreement(groups: Sequence[Mapping[str, Any]]) -> None:
    for key in _SAME_IN_ALL_GROUPS:
        values = {group.get(key, COMMON[key]) for group in groups}
        if len(values) > 1:
            raise ValueError(f"{key} applies to all groups at once, but they differ: {', '.join(map(str, values))}")
