"""Planners for callers that keep none, such as the functional forms."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepfuse.plan.planner import Planner
from stepfuse.tensors.meta import is_plain
from stepfuse.tensors.shards import local
from stepfuse.update.update import UpdateBuilder

# By the storage of the first parameter, so that they go when the model does. A weak reference to the parameter
# itself would stop `swap_tensors`, and would not outlast a caller that passes `param.data`.
_planners: WeakKeyDictionary[Any, dict[Hashable, Planner]] = WeakKeyDictionary()
# A flat buffer may outlive many models.
_MOST_FOR_A_STORAGE = 32


def planner_for(params: Sequence[Tensor], make: Callable[..., UpdateBuilder], *arguments: Hashable) -> Planner:
    """One whose guesses are likely to fit these parameters. Any other would be right too, only slower."""
    first = local(params[0])
    if not (isinstance(first, Tensor) and first.layout is torch.strided and is_plain(first)):
        return Planner(make(*arguments))
    alike = _planners.setdefault(first.untyped_storage(), {})
    key = make, arguments, first.storage_offset()
    if (planner := alike.get(key)) is None:
        if len(alike) >= _MOST_FOR_A_STORAGE:
            alike.popitem()
        planner = alike[key] = Planner(make(*arguments))
    return planner
