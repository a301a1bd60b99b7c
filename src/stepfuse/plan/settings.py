"""Reading parameter groups on every step, at little cost when nothing has changed."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from operator import is_
from typing import Any

import numpy as np
import torch

from stepfuse.graph.hyperparameters import describe
from stepfuse.rewrites import Choices
from stepfuse.storage.choice import MASTER_BITS, STATE_DTYPES

OPTIONS = {"max_grad_norm": None, "ema_decay": None, "state_dtype": None, "master_bits": 32}
# What the engine reads from every group, with the values that a missing key stands for.
COMMON = {**OPTIONS, "maximize": False, "differentiable": False}
_ALWAYS_STATIC = ("master_bits", "differentiable")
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


def _can_change_in_place(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_can_change_in_place, value))
    return (
        type(value) is not float and value is not None and not isinstance(value, int | str | torch.dtype | np.generic)
    )


class GroupSettings:
    """One group's hyperparameters. `choices` is the part that selects a kernel."""

    def __init__(self, fallbacks: Mapping[str, Any]) -> None:
        self._keys, self._fallbacks = tuple(fallbacks), tuple(fallbacks.values())
        self._seen: tuple[Any, ...] = (self,) * len(fallbacks)  # differs from any setting
        self._volatile: set[str] = set()
        self._described: dict[str, Hashable] = {}
        self.values: dict[str, Any] = {}
        self.choices: Choices = ()

    def refresh(self, group: Mapping[str, Any]) -> bool:
        """Returns whether a value may have changed."""
        current = tuple(map(group.get, self._keys, self._fallbacks))
        if not self._volatile and all(map(is_, current, self._seen)):
            return False
        for key, value, seen in zip(self._keys, current, self._seen, strict=True):
            if value is seen and key not in self._volatile:
                continue
            if key in OPTIONS:
                check_options({key: value})
            self.values[key] = value
            (self._volatile.add if _can_change_in_place(value) else self._volatile.discard)(key)
            choice = value if key in _ALWAYS_STATIC else describe(value)
            if self._described.get(key, self) != choice:
                self._described[key] = choice
                self.choices = tuple(self._described.items())
        self._seen = current
        return True
