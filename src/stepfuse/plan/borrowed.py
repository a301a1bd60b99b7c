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


def planner_for(params: Sequence[Tensor], make: Callable[..., UpdateBuilder], *arguments: Hashable) -> Planner:
    """One whose guesses are likely to fit these parameters. Any other would be right too, only slower."""
    first = local(params[0])
    if not (isinstance(first, Tensor) and first.layout is torch.strided and is_plain(first)):
        return Planner(make(*arguments))
    alike = _planners.setdefault(first.untyped_storage(), {})
    key = make, arguments, first.storage_offset()
    return alike.get(key) or alike.setdefault(key, Planner(make(*arguments)))
