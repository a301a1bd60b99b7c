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
        # Each group's values as they were last seen, what was made of them, and whether all of them were kept.
        self._last: tuple[Sequence[dict[str, Any]], Settings, bool] = (), Settings((), (), (), False), False

    def read(self, groups: Sequence[Mapping[str, Any]]) -> Settings:
        (seen, last, is_kept), keys, fallbacks = self._last, self._keys, self._fallbacks
        if len(groups) != len(seen):
            unseen, undescribed = dict.fromkeys(keys, _NOT_KEPT), (("", None),) * len(keys)
            seen, last = [unseen] * len(groups), Settings((), (undescribed,) * len(groups), (), False)
        elif is_kept:
            for group, values, size in zip(groups, seen, last.sizes):  # noqa: B905
                if len(group["params"]) != size or not all(map(is_, map(group.get, keys, fallbacks), values.values())):
                    break
            else:
                return last

        all_values, all_kept, sizes, all_choices, is_kept = [], [], [], list(last.choices), True
        describe = self._builder.describe
        for number, (group, before) in enumerate(zip(groups, seen)):  # noqa: B905
            values = kept = before.copy()
            for at in compress(count(), map(is_not, map(group.get, keys, fallbacks), before.values())):
                key, choices = keys[at], all_choices[number]
                value = values[key] = kept[key] = group.get(key, fallbacks[at])
                if (pair := (key, describe(key, value))) != choices[at]:
                    all_choices[number] = (*choices[:at], pair, *choices[at + 1 :])
                if type(value) is not float and not _is_immutable(value):
                    kept, is_kept = kept | {key: _NOT_KEPT}, False
            all_values.append(values)
            all_kept.append(kept)
            sizes.append(len(group["params"]))
        if len(groups) > 1:
            self._builder.check_together(groups)
        _, choices_before, sizes_before, visits_idle = last
        if tuple(all_choices) != choices_before or tuple(sizes) != sizes_before:
            idle = ProgramVariant(gradient="none")
            visits_idle = any(self._builder.build(each, idle).programs for each in set(all_choices))
            last = Settings((), tuple(all_choices), tuple(sizes), visits_idle)
        settings = Settings(tuple(all_values) if is_kept else all_values, last.choices, last.sizes, visits_idle)
        self._last = all_kept, settings if is_kept else last, is_kept
        return settings
