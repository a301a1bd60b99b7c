"""The parameters and state tensors of a plan. They are fetched afresh on every step, and in bulk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from operator import getitem, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfuse.graph.nodes import PARAM
from stepfuse.plan.batch import Member
from stepfuse.plan.memory import Refusal, check_storage, find_overlap, guard_of
from stepfuse.plan.recipe import Spec
from stepfuse.plan.state import fits

address_of = Tensor.data_ptr


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter` that returns a sequence for any number of indices."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


@cache
def _name(key: str) -> str:
    return "the parameter" if key == PARAM else f"state {key!r}"


class Held:
    """The list is each member's parameter, then each member's state. No tensor is kept between steps."""

    def __init__(
        self, members: Sequence[Member], params: Sequence[Tensor], states: Sequence[Any], caller_owns_state: bool
    ) -> None:
        # For each tensor of the list, its member and its key.
        self._owners = [*members, *(member for member in members for _ in member.recipe.tensor_specs)]
        self._state_keys = [spec.key for member in members for spec in member.recipe.tensor_specs]
        self._keys = [PARAM] * len(members) + self._state_keys
        self._pick_params = picker([member.number for member in members])
        self._pick_states = picker([member.number for member in self._owners[len(members) :]])
        self._is_sharded = any(member.recipe.situation.sharding for member in members)
        self._is_fused = [member.recipe.reason is None for member in self._owners]
        self._all_fused = all(self._is_fused)
        self._written = [
            at for at, member in enumerate(self._owners) if self._is_fused[at] and member.recipe.update.weight
        ]

        # Tensors in a layout that the kernel does not walk are copied out and back.
        self._copied: list[tuple[int, Member, Spec]] = []
        for member in members:
            recipe, look = member.recipe, member.recipe.situation.param
            if recipe.param_is_copied and recipe.update.weight:
                self._copied.append(
                    (member.places[PARAM], member, Spec(PARAM, look.dtype, look.shape, recipe.strides, None))
                )
            if caller_owns_state:
                unfit = (
                    spec for spec in recipe.tensor_specs if not fits(states[member.number][spec.key], spec, recipe)
                )
                self._copied += [(member.places[spec.key], member, spec) for spec in unfit]
        self.has_copies = bool(self._copied)

        tensors = self._fetch(params, states)
        self._guard = guard_of(tensors)
        self._state_size = self._count_entries(states)
        self._checked: list[int] = []
        self.addresses = np.zeros(0, np.int64)
        self.moved = True
        self._check(tensors)

    def _fetch(self, params: Sequence[Tensor], states: Sequence[Any]) -> list[Tensor]:
        tensors = [*self._pick_params(params), *map(getitem, self._pick_states(states), self._state_keys)]
        return [getattr(each, "_local_tensor", each) for each in tensors] if self._is_sharded else tensors

    def _count_entries(self, states: Sequence[Any]) -> int:
        return sum(map(len, filter(None, states)))

    def gather(self, params: Sequence[Tensor], states: Sequence[Any]) -> list[Tensor] | None:
        """This step's tensors, or None if the plan no longer describes them."""
        try:
            tensors = self._fetch(params, states)
            if not self._guard.check(*tensors) or self._count_entries(states) != self._state_size:
                return None
            self._check(tensors)
        except (KeyError, TypeError, Refusal):
            return None
        return tensors

    def _check(self, tensors: list[Tensor]) -> None:
        """Tensors that have moved must be whole and apart."""
        if self._all_fused:
            addresses = list(map(address_of, tensors))
            if addresses == self._checked:
                return
        else:
            addresses = [
                address_of(tensor) if fused else 0 for tensor, fused in zip(tensors, self._is_fused, strict=True)
            ]
        for tensor, member, key in zip(tensors, self._owners, self._keys, strict=True):
            check_storage(tensor, _name(key), member.number)
        if addresses != self._checked and (pair := find_overlap([tensors[at] for at in self._written])):
            (first, first_key), (second, second_key) = (
                (self._owners[self._written[at]], self._keys[self._written[at]]) for at in pair
            )
            if pair[0] == pair[1]:
                raise Refusal(f"several elements of {_name(first_key)} share one memory location", first.number)
            if first_key == second_key == PARAM:
                cause = (
                    "it shares memory with {other}; to tie weights, use one Parameter in both places and list it once"
                )
            else:
                cause = f"{_name(second_key)} shares memory with {_name(first_key)} of {{other}}"
            raise Refusal(cause, second.number, first.number)
        self._checked, self.addresses, self.moved = addresses, np.array(addresses, np.int64), True

    def copy_out(self, tensors: list[Tensor], takes_part: Callable[[Member], bool]) -> list[tuple[Tensor, Tensor]]:
        """Replace the tensors that need it by copies. Returns pairs of original and copy."""
        pairs = []
        for at, member, spec in self._copied:
            if takes_part(member):
                device = member.recipe.situation.param.device
                copy = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
                pairs.append(
                    (tensors[at], copy.copy_(tensors[at].reshape(spec.shape), non_blocking=device.type == "cuda"))
                )
                tensors[at] = copy
                self.addresses[at], self.moved = address_of(copy) if self._is_fused[at] else 0, True
        return pairs
