"""Finding an optimizer's parameters that take part in a step. The scan for gradients is the only work over all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import repeat
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.choice import backend_for
from stepfuse.backends.cpu.gradient_scan import gradient_scan
from stepfuse.plan.planner import Selection
from stepfuse.tensors.param_state import CodedState, State, replace_state

Groups = Sequence[Mapping[str, Any]]

grad_of = attrgetter("grad")
NO_STATE: Any = MappingProxyType({})
# From this many parameters without a gradient on, a native scan is worth its call.
_MANY_IDLE = 64


def params_of(groups: Groups) -> list[Tensor]:
    """It may be a group's own list."""
    if len(groups) == 1 and type(params := groups[0]["params"]) is list:
        return params
    params = []
    for group in groups:
        params += group["params"]
    return params


def label_of(groups: Groups, group: int, index: int) -> str:
    names = groups[group].get("param_names")
    return f"parameter {names[index]!r}" if names and index < len(names) else f"parameter {index} of group {group}"


def label_at(groups: Groups, position: int) -> str:
    for number, group in enumerate(groups):
        if position < len(group["params"]):
            return label_of(groups, number, position)
        position -= len(group["params"])
    raise IndexError(position)


def _keep(states: Any, selection: Selection, index: int, new: State) -> None:
    state = states.setdefault(param := selection.params[index], {})
    if isinstance(new, CodedState) and type(state) is dict:
        state = states[param] = CodedState(state)
    replace_state(state, new)


def select(optimizer: torch.optim.Optimizer, positions: Sequence[int], params: Sequence[Tensor]) -> Selection:
    state: Any = optimizer.state
    grads, states = list(map(grad_of, params)), list(map(state.get, params, repeat(NO_STATE)))
    return Selection(optimizer.param_groups, positions, params, grads, states, partial(_keep, state), label_at)


def select_where(optimizer: torch.optim.Optimizer, wanted: Callable[[Tensor], Any]) -> Selection:
    chosen = {position: param for position, param in enumerate(params_of(optimizer.param_groups)) if wanted(param)}
    return select(optimizer, list(chosen), list(chosen.values()))


class GradientScan:
    def __init__(self) -> None:
        self._many_were_idle = False

    @cached_property
    def _scan(self) -> Callable[[list[Tensor]], Sequence[int]]:
        return gradient_scan(backend_for(torch.device("cpu"), set())[1] is None)

    def select(self, optimizer: torch.optim.Optimizer) -> Selection:
        params = params_of(optimizer.param_groups)
        total = len(params)
        if self._many_were_idle:
            positions = self._scan(params)
            selection = select(optimizer, positions, list(map(params.__getitem__, positions))).with_gradients()
        else:
            selection = select(optimizer, range(total), params).with_gradients()
        self._many_were_idle = total - len(selection.params) >= _MANY_IDLE
        return selection
