"""Reading parameter groups on every step, at little cost when nothing has changed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from operator import is_
from typing import Any

import numpy as np
import torch

from stepfuse.graph.hyperparameters import describe
from stepfuse.options import OPTIONS, check_options
from stepfuse.rewrites import Choices

_ALWAYS_STATIC = ("master_bits", "differentiable")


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
