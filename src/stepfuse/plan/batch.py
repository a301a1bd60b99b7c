"""The parameters that share their programs and their device, and so each launch. Only here do tensors meet runners."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress
from operator import call, itemgetter
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.runner import IdOutOfRange, Number, Operands
from stepfuse.plan.param_plan import ParamPlan
from stepfuse.plan.recipe import GradientRoute
from stepfuse.tensors.memory import address_of, check_not_freed, checked_bounds
from stepfuse.tensors.meta import Guard, Refusal, quick_guard_of
from stepfuse.tensors.pooled import SparseIndex
from stepfuse.tensors.shards import local, placed_like
from stepfuse.tensors.sparse import OUT_OF_RANGE, densified, entries_of
from stepfuse.tensors.specs import TensorSpec

# A step's parameters, their gradients and their states.
Lists = tuple[Sequence[Tensor], Sequence[Any], Sequence[Mapping[str, Any]]]

_increment_version = torch._C._increment_version


class TensorFetcher:
    """Fetches the tensors of some of a step's parameters, if they are what their plans say."""

    def __init__(self, plans: Sequence[ParamPlan], indices: Sequence[int] | None) -> None:
        """`indices` says which of the step's parameters these are; None stands for all."""
        self.plans, self.indices = plans, range(len(plans)) if indices is None else indices
        self.recipe = recipe = plans[0].recipe
        _, self.members, self._guards, placements, sizes, addresses, _, _, direct = zip(*plans)  # noqa: B905
        self.is_direct = all(direct)
        self._fetches = 0
        self._guard_of_all: Guard | None = None
        self._placements = list(placements) if recipe.signature.sharding else None
        self._state_sizes = sum(sizes)
        self._addresses = list(chain.from_iterable(zip(*addresses)))  # noqa: B905
        self._getters = list(map(itemgetter, recipe.state_keys))
        self.grad_count = 0 if recipe.route is GradientRoute.NONE else len(plans)
        self._pick: Callable[[Any], Any] | None = None
        if indices is not None:
            self._pick = itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(indices[0], indices[0] + 1))

    def _is_ordinary(self) -> bool:
        return all(plan.recipe.is_ordinary for plan in self.plans)

    def fetch(self, lists: Lists) -> tuple[list[Tensor], Sequence[Tensor]] | None:
        """The local tensors, slot by slot, and the parameters."""
        params, grads, states = lists if self._pick is None else map(self._pick, lists)
        columns = [grads] if self.grad_count else []
        if self.recipe.uses_param:
            columns.append(params)
        try:
            for getter in self._getters:
                columns.append(list(map(getter, states)))
        except KeyError:
            return None
        if self._placements:
            if [getattr(each, "_spec", None) for each in params] != self._placements:
                return None
            if self.grad_count:
                columns[0] = list(map(placed_like, grads, params))
            columns = [list(map(local, column)) for column in columns]
        tensors: list[Tensor] = []
        for column in columns:
            tensors += column
        if sum(map(len, states)) != self._state_sizes:
            return None
        if not (self._guard_of_all and self._guard_of_all(*tensors)):
            if not all(map(call, self._guards, *columns)):
                return None
            # One guard is faster than many, once it has paid for its making.
            self._fetches += 1
            self._guard_of_all = quick_guard_of(tensors) if self._fetches == 2 and self._is_ordinary() else None
        if self._addresses and list(map(address_of, tensors[self.grad_count :])) != self._addresses:
            return None
        return tensors, params


class Batch(TensorFetcher):
    def __init__(self, plans: Sequence[ParamPlan], indices: Sequence[int] | None, turn: int) -> None:
        """Parameters on the same memory are stepped one after the other: `turn` is how many go before these, or -1."""
        super().__init__(plans, indices)
        recipe, self.takes_turns = self.recipe, turn >= 0
        self.sharding, programs = recipe.signature.sharding, recipe.update.programs.values()
        self.runners = [recipe.backend(each, self.members, recipe.signature.param.device) for each in programs]
        # For each runner, how many stages run before any batch writes.
        self.ahead = [len(each.reading) if self.sharding else each.ahead for each in programs]
        self._indirect: list[int] = []
        self._copied: list[tuple[int, TensorSpec]] = []
        for at, plan in () if self.is_direct else enumerate(plans):
            self._indirect += [at] * (plan.recipe.route not in (GradientRoute.DIRECT, GradientRoute.NONE))
            self._copied += [(slot * len(plans) + at, plan.recipe.specs[slot]) for slot in plan.copied]
        self._writes_grads = recipe.writes_grad
        self._table = array("q", [0] * self.grad_count + self._addresses)
        self._pack = Struct(f"{len(self._table) if self._copied else self.grad_count}q").pack_into
        # What an earlier turn has written must be read again.
        starts = [0] * len(programs) if turn > 0 and not self.sharding else self.ahead
        self._rest = [(each, range(start, each.program.writing.stop)) for each, start in zip(self.runners, starts)]  # noqa: B905

    def bind(self, lists: Lists, settings: Sequence[Mapping[str, Any]]) -> Binding | None:
        """Hand this step's tensors to the runners. Returns None, having changed nothing, if a plan does not fit."""
        fetched = self.fetch(lists)
        if fetched is None:
            return None
        (tensors, params), count = fetched, self.grad_count
        written = tensors[:count] if self._writes_grads else params
        if self.sharding:
            wholes = [lists[1][at] for at in self.indices] if self._writes_grads else params
            written = [*wholes, *map(local, wholes)]
        copies: list[tuple[Tensor, Tensor]] = []
        try:
            indexes = self._convert_gradients(tensors, copies) if self._indirect else ()
            for at, spec in self._copied:
                copies.append((tensors[at], copy := _copy(tensors[at], spec)))
                tensors[at] = copy
            if self.recipe.has_addresses:
                # The others are in the table from the start, and `fetch` has just found them there.
                moving = tensors if self._copied else tensors[:count]
                addresses = list(map(address_of, moving))
                if count:
                    check_not_freed(tensors[:count] if self._copied else moving, addresses, "its gradient")
                self._pack(self._table, 0, *addresses)
            elif self.recipe.signature.param.device.type != "meta":
                for at in range(count):
                    self._check_gradient(tensors[at], at)
            operands = Operands(tensors, self._table, indexes, settings)
            for runner in self.runners:
                runner.bind(operands)
        except IdOutOfRange as error:
            raise Refusal(OUT_OF_RANGE, self.indices[error.member]) from None
        except Refusal as refusal:
            raise Refusal(refusal.cause, self.indices[refusal.index or 0]) from None
        return tensors, written, copies

    def _check_gradient(self, grad: Tensor, at: int) -> None:
        try:
            checked_bounds(grad, "its gradient")
        except Refusal as refusal:
            raise Refusal(refusal.cause, at) from None

    def _convert_gradients(self, tensors: list[Tensor], copies: list[tuple[Tensor, Tensor]]) -> list[SparseIndex]:
        """Put the gradients into the programs' form. Returns the indexes of sparse ones."""
        indexes = []
        for at in self._indirect:
            recipe, grad = self.plans[at].recipe, tensors[at]
            try:
                if recipe.route is GradientRoute.SPARSE:
                    index, tensors[at] = entries_of(grad, recipe.sparse_width)
                    indexes.append(index)
                elif recipe.route is GradientRoute.DENSIFIED:
                    dense = densified(grad)
                    tensors[at] = dense if recipe.specs[0].describes(dense) else _copy(dense, recipe.specs[0])
                else:
                    checked_bounds(grad, "its gradient")
                    tensors[at] = _copy(grad, recipe.specs[0])
                    if self._writes_grads:
                        copies.append((grad, tensors[at]))
            except Refusal as refusal:
                raise Refusal(refusal.cause, at) from None
        return indexes

    def write(self, binding: Binding, shared: Mapping[str, Number], only: str | None = None) -> None:
        """Run all that is left of the programs, or of the one with that name."""
        _, written, copies = binding
        if self.recipe.backend.takes_addresses:
            _increment_version(written)
        for original, copy in copies if only else ():
            copy.copy_(original.reshape(copy.shape))
        rest = compress(self._rest, map(only.__eq__, self.recipe.update.programs)) if only else self._rest
        for runner, stages in rest:
            runner.run(stages, shared)
            runner.release()
        for original, copy in copies:
            original.copy_(copy.view_as(original))


# What a bound batch holds for one step: its tensors, those whose version advances, and pairs of original and copy.
Binding = tuple[list[Tensor], Sequence[Tensor], list[tuple[Tensor, Tensor]]]


def _copy(tensor: Tensor, spec: TensorSpec) -> Tensor:
    return spec.empty().copy_(tensor.reshape(spec.shape), non_blocking=spec.device.type == "cuda")
