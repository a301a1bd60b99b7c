"""Reading parameter groups on every step, at little cost when nothing has changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress, count
from operator import is_, is_not
from typing import Any, NamedTuple

import numpy as np
import torch

from stepfuse.update.update import Choices, ProgramVariant, UpdateBuilder

# Stands for a value that can change in place, or that is the user's to free. It differs from every setting.
_NOT_KEPT = object()
_IMMUTABLE = (float, int, str, type(None), torch.dtype, np.generic)


class Settings(NamedTuple):
    """The hyperparameters of all groups at one step."""

    # A tuple if no value can change in place, so that the same object means the same numbers.
    values: Sequence[Mapping[str, Any]]
    choices: tuple[Choices, ...]
    sizes: tuple[int, ...]
    # Whether some parameters have work even without a gradient.
    visits_idle: bool


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, _IMMUTABLE)


class SettingsReader:
    def __init__(self, builder: UpdateBuilder) -> None:
        self._builder = builder
        self._keys, self._fallbacks = tuple(builder.fallbacks), tuple(builder.fallbacks.values())
        # Each group's values as they were last seen, and what was made of them.
        self._last: tuple[list[Sequence[Any]], Settings] = [], Settings((), (), (), False)

    def read(self, groups: Sequence[Mapping[str, Any]]) -> Settings:
        seen, last = self._last
        if len(groups) == len(seen):
            keys, fallbacks = self._keys, self._fallbacks
            for group, values, size in zip(groups, seen, last.sizes):  # noqa: B905
                if len(group["params"]) != size or not all(map(is_, map(group.get, keys, fallbacks), values)):
                    break
            else:
                return last
        return self._read_changes(groups, seen, last)

    def _read_changes(self, groups: Sequence[Mapping[str, Any]], seen: list[Sequence[Any]], last: Settings) -> Settings:
        keys, describe, is_kept = self._keys, self._builder.describe, True
        if len(groups) == len(seen):
            choices = list(last.choices)
        else:
            seen, choices = [[_NOT_KEPT] * len(keys)] * len(groups), [(("", None),) * len(keys)] * len(groups)
        values = []
        now_seen: list[Sequence[Any]] = []
        for number, group in enumerate(groups):
            current = list(map(group.get, keys, self._fallbacks))
            values.append(dict(zip(keys, current)))  # noqa: B905
            for at in compress(count(), map(is_not, current, seen[number])):
                value, old = current[at], choices[number]
                if (pair := (keys[at], describe(keys[at], value))) != old[at]:
                    choices[number] = (*old[:at], pair, *old[at + 1 :])
                if type(value) is not float and not _is_immutable(value):
                    current[at], is_kept = _NOT_KEPT, False
            now_seen.append(current)
        if len(groups) > 1:
            self._builder.check_together(groups)
        chosen, sizes = tuple(choices), tuple([len(group["params"]) for group in groups])
        if chosen != last.choices or sizes != last.sizes:
            idle = ProgramVariant(gradient="none")
            last = Settings((), chosen, sizes, any(self._builder.build(each, idle).programs for each in set(chosen)))
        settings = Settings(tuple(values) if is_kept else values, *last[1:])
        self._last = now_seen, settings if is_kept else Settings((), *last[1:])
        return settings
