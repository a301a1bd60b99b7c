"""One parameter's plan, and the checks that let a step trust it."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from stepfuse.backends.runner import FIELDS, BatchMember
from stepfuse.graph.nodes import PARAM
from stepfuse.plan.recipe import GradientRoute, UpdateRecipe
from stepfuse.tensors.memory import address_of, are_apart, checked_bounds, find_shared_element, overlaps_itself
from stepfuse.tensors.meta import Guard, Refusal, guard_of
from stepfuse.tensors.shards import local, placed_like

_pack_record = struct.Struct(f"{len(FIELDS)}q").pack


class ParamPlan(NamedTuple):
    """It holds no tensor. It is only a guess about the next step, whose tensors must pass `guard` and lie at
    `addresses` for it to be used."""

    recipe: UpdateRecipe
    member: BatchMember
    guard: Guard  # takes the local part of each slot's tensor
    placement: Any  # DTensor's description of the parameter
    state_size: int
    # These two are of the parameter and its state. Gradients move on every step.
    addresses: tuple[int, ...]
    bounds: bytes
    # The slots whose tensors are not in the programs' layout, and so are copied in and out.
    copied: tuple[int, ...]
    # Whether nothing needs converting or copying.
    is_direct: bool


def member_of(recipe: UpdateRecipe, group: int, position: int) -> BatchMember:
    param, _, sharding = recipe.signature[:3]
    return BatchMember(
        group, position, recipe.geometry, param.shape, sharding, _pack_record(group, position, *recipe.geometry)
    )


def _name(key: str) -> str:
    return "the parameter" if key == PARAM else f"state {key!r}"


def plan_param(
    recipe: UpdateRecipe, member: BatchMember, param: Tensor, grad: Any, state: Mapping[str, Any]
) -> ParamPlan:
    """Check a parameter and its state in full."""
    has_grad, sharding = recipe.route is not GradientRoute.NONE, recipe.signature.sharding
    held = [param] * recipe.uses_param + [state[key] for key in recipe.state_keys]
    if recipe.is_differentiable and any(each.is_leaf and each.requires_grad for each in held):
        raise Refusal("differentiable=True cannot write to a leaf that requires grad; step on clones")
    if sharding:
        grad, held = local(placed_like(grad, param)), list(map(local, held))

    specs = recipe.specs[has_grad:]
    bounds = [checked_bounds(tensor, _name(spec.key)) for tensor, spec in zip(held, specs, strict=True)]
    if not are_apart(bounds) and (pair := find_shared_element(held)):
        raise Refusal(f"{_name(specs[pair[1]].key)} shares memory with {_name(specs[pair[0]].key)}")
    copied = [int(has_grad)] * recipe.param_is_copied
    for at, (tensor, spec) in enumerate(zip(held, specs, strict=True), has_grad):
        if spec.key != PARAM and not spec.describes(tensor):
            if overlaps_itself(tensor.shape, tensor.stride()):
                raise Refusal(f"several elements of {_name(spec.key)} share one memory location")
            copied.append(at)
    return ParamPlan(
        recipe,
        member,
        guard_of([grad, *held] if has_grad else held, recipe.is_ordinary),
        getattr(param, "_spec", None) if sharding else None,
        len(state),
        tuple(map(address_of, held)) if recipe.has_addresses else (),
        b"".join(bounds),
        tuple(copied),
        recipe.route in (GradientRoute.DIRECT, GradientRoute.NONE) and not copied,
    )
