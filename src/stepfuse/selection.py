"""Finding an optimizer's parameters that take part in a step. The scan for gradients is the only work over all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, repeat
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from stepfuse.plan.planner import Selection
from stepfuse.tensors.state import State

Groups = Sequence[Mapping[str, Any]]

grad_of = attrgetter("grad")
NO_STATE: Any = MappingProxyType({})


def params_of(groups: Groups) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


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
    replace_state(states[selection.params[index]], new)


def replace_state(state: State, new: State) -> None:
    """In place, since a caller may hold the dict, and in an order that an interrupt cannot lose state to."""
    state.update(new)
    if len(state) > len(new):
        for key in state.keys() - new.keys():
            del state[key]


def select(optimizer: torch.optim.Optimizer, positions: Sequence[int], params: Sequence[Tensor]) -> Selection:
    state = optimizer.state
    grads, states = list(map(grad_of, params)), list(map(state.get, params, repeat(NO_STATE)))
    return Selection(optimizer.param_groups, positions, params, grads, states, partial(_keep, state), label_at)


def select_where(optimizer: torch.optim.Optimizer, wanted: Callable[[Tensor], Any]) -> Selection:
    chosen = {position: param for position, param in enumerate(params_of(optimizer.param_groups)) if wanted(param)}
    return select(optimizer, list(chosen), list(chosen.values()))


class GradientScan:
    def __init__(self) -> None:
        # Where each parameter was last seen: its group and its index there, by its id.
        self._places: dict[int, tuple[int, int]] = {}

    def select(self, optimizer: torch.optim.Optimizer) -> Selection:
        groups = optimizer.param_groups
        params = [param for group in groups for param in group["params"] if param.grad is not None]
        total = 0
        for group in groups:
            total += len(group["params"])
        return select(optimizer, range(total) if len(params) == total else self._positions(groups, params), params)

    def _positions(self, groups: Groups, params: list[Tensor]) -> list[int]:
        lists = [group["params"] for group in groups]
        try:
            places = list(map(self._places.__getitem__, map(id, params)))
            are_there = all([lists[group][index] is param for (group, index), param in zip(places, params)])  # noqa: B905, C419
        except LookupError:
            are_there = False
        if not are_there:
            self._places = {id(param): (at, index) for at, each in enumerate(lists) for index, param in enumerate(each)}
            places = list(map(self._places.__getitem__, map(id, params)))
        starts = [0, *accumulate(map(len, lists))]
        return [starts[group] + index for group, index in places]
