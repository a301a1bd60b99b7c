"""A short cut for first steps: a parameter that looks like an earlier one gets that one's plan, with new addresses."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from stepfuse.backends.runner import BatchMember
from stepfuse.plan.param_plan import ParamPlan
from stepfuse.tensors.memory import address_of, checked_bounds, pack_bounds
from stepfuse.tensors.meta import Guard, guard_of

_USUAL = (Tensor, torch.nn.Parameter)
# Parameters that keep changing their shape must not fill the table.
_MOST_SHAPES = 256


class Lookalikes:
    """The plans of parameters that had no state, under one group's choices."""

    def __init__(self) -> None:
        # Each with a guard of its parameter and gradient.
        self._plans: dict[Hashable, tuple[ParamPlan, Guard]] = {}

    def find(self, param: Tensor, grad: Tensor) -> ParamPlan | None:
        found = self._plans.get(_key(param)) if type(param) in _USUAL and not param.is_nested else None
        return found[0] if found and found[1](param, grad) else None

    def add(self, plan: ParamPlan, param: Tensor, grad: Tensor) -> None:
        recipe = plan.recipe
        if recipe.has_addresses and recipe.uses_param and type(param) in _USUAL and len(self._plans) < _MOST_SHAPES:
            self._plans[_key(param)] = plan, guard_of([param, grad], recipe.is_ordinary)


def _key(param: Tensor) -> Hashable:
    return param.shape, param.dtype, torch.get_default_dtype()


def plan_like(model: ParamPlan, member: BatchMember, param: Tensor, state: dict[str, Tensor]) -> ParamPlan:
    """`state` has just been allocated by the model's recipe, and so needs no checks."""
    addresses, bounds = [address_of(param)], checked_bounds(param, "the parameter")
    for tensor in state.values():
        addresses.append(start := address_of(tensor))
        bounds += pack_bounds(start, start + tensor.nbytes) if start else b""
    return ParamPlan(model.recipe, member, model.guard, None, len(state), tuple(addresses), bounds, *model[-2:])
