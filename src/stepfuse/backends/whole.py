"""The stages that torch computes: functions of whole tensors, on stacks of those that are alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.host_calls import HostValues
from stepfuse.backends.runner import BatchMember, Number, Operands
from stepfuse.graph.hyperparameters import Table, read_number
from stepfuse.graph.interpreter import number_function
from stepfuse.graph.nodes import Level, Node, walk
from stepfuse.graph.stages import Program, is_prologue_input
from stepfuse.tensors.forks import is_forked, usable_threads
from stepfuse.tensors.memory import prefer_huge_pages
from stepfuse.tensors.meta import is_plain

# The most elements of shaped state that are copied for one call, unless one tensor has more.
_CPU_STACK, _DEVICE_STACK = 1 << 21, 1 << 27

Stacks = Sequence[Sequence[Tensor]]


class _Needs:
    """What the host must work out for a program's torch calls."""

    def __init__(self, program: Program) -> None:
        settings = [each for call in program.torch_calls for each in _leaves(call.attr.settings)]
        self.computed = list(dict.fromkeys(each for each in settings if isinstance(each, Node) and each.op != "number"))
        self.values = HostValues(program, self.computed) if self.computed else None
        self.slots = {each: at for at, each in enumerate(program.slots) if each.level is Level.SHAPED}
        self.stores = {to: value for to, value in program.stores.items() if to.level is Level.SHAPED}
        # Reading the verdict waits for the device, which a function of elements alone can do without.
        active = [program.active] if program.active and (self.computed or self.slots) else []
        self.verdict_inputs = [each for each in walk(active, is_prologue_input) if each.op == "shared"]
        self.verdict = number_function(active, self.verdict_inputs) if active else None


needs_of = cache(_Needs)


def _leaves(setting: Any) -> list[Any]:
    return [leaf for each in setting for leaf in _leaves(each)] if type(setting) is tuple else [setting]


def _resolved(settings: Mapping[str, Any], computed: Mapping[Node, float], setting: Any) -> Any:
    kind = type(setting)
    if kind is Node:
        return read_number(settings, setting) if setting.op == "number" else computed[setting]
    if kind is tuple:
        return tuple([_resolved(settings, computed, each) for each in setting])
    return settings[setting.key] if kind is Table else setting


def new_stack(length: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    stack = torch.empty((length, *shape), dtype=dtype, device=device)
    prefer_huge_pages(stack)
    return stack


def _stacked(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    if first.numel() < _CPU_STACK or torch.is_grad_enabled() or not is_plain(first):
        return torch.stack(tensors)
    return torch.stack(tensors, out=new_stack(len(tensors), first.shape, first.dtype, first.device))


def _checked_call(function: Any, settings: Sequence[Any], *stacks: Tensor) -> Sequence[Tensor | None]:
    if not stacks[0].numel():
        return [None] * len(stacks)
    returned = function(*stacks, *settings)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) != len(stacks):
        raise ValueError(f"the function given to ops.whole must return {len(stacks)} results, not {len(results)}")
    for at, result in enumerate(results):
        if result is not None and result is not (stack := stacks[at]):
            if not isinstance(result, Tensor) or result.shape != stack.shape or result.device != stack.device:
                shape = tuple(stack.shape)
                raise ValueError(f"the function given to ops.whole must keep the shape {shape} and the device")
            results[at] = (result if result.dtype is stack.dtype else result.to(stack.dtype)).contiguous()
    return results


class TorchWork:
    """A runner's torch calls. New shaped state waits here for the writing stages, so a step that fails leaves none."""

    def __init__(self, program: Program, members: Sequence[BatchMember], device: torch.device) -> None:
        self._members, self._needs, self._results = members, needs_of(program), program.torch_calls
        self._limit = _CPU_STACK if device.type == "cpu" else _DEVICE_STACK
        # The members that share each call, by their index, and the results that they were divided by.
        self.stacks: list[list[int]] = []
        self._divided_by: list[int] | None = None
        self._settings: Sequence[Mapping[str, Any]] = ()
        # Each member's tensor, for the slots of shaped state and for the results that take their place.
        self._shaped: dict[Node, Any] = {}

    def bind(self, operands: Operands) -> None:
        needs, count = self._needs, len(self._members)
        self._settings = operands.settings
        self._shaped = {slot: operands.tensors[at * count : (at + 1) * count] for slot, at in needs.slots.items()}
        self._computed = needs.values.for_each(self._members, operands) if needs.values else [()] * count
        firsts = list(map(self._computed.index, self._computed))
        if firsts != self._divided_by:
            self.stacks, self._divided_by = self._divide(firsts), firsts

    def _divide(self, kinds: Sequence[int]) -> list[list[int]]:
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for at, member in enumerate(self._members):
            alike[member.shape, member.sharding, member.group, kinds[at]].append(at)
        stacks = []
        for some in alike.values():
            size = sum(each[some[0]].numel() for each in self._shaped.values())
            # The ranks share out a stack, so a sharded one stays long.
            length = max(self._limit // size, 1) if size and not self._members[some[0]].sharding else len(some)
            stacks += [some[start : start + length] for start in range(0, len(some), length)]
        return stacks

    def _is_skipped(self, shared: Mapping[str, Number]) -> bool:
        verdict, inputs = self._needs.verdict, self._needs.verdict_inputs
        return verdict is not None and not verdict([float(shared[each.attr]) for each in inputs])[0]

    def apply(self, call: Node, elements: Stacks, shared: Mapping[str, Number]) -> Stacks:
        """For each of `stacks`, the call's arguments of one number per element are replaced with its results."""
        for each in self._results[call]:
            if each.level is Level.SHAPED:
                self._shaped[each] = list(self._shaped[each.args[0]])
        if self._is_skipped(shared):  # the arguments may not be finite, at which a decomposition would raise
            return elements
        states, resolved, results = list(map(self._shaped.get, self._results[call])), {}, []
        with torch._C._DisableAutocast(), usable_threads():
            for alike, given in zip(self.stacks, elements, strict=True):
                key = group, computed = self._members[alike[0]].group, self._computed[alike[0]]
                if key not in resolved:
                    by_node = dict(zip(self._needs.computed, computed, strict=True))
                    resolved[key] = _resolved(self._settings[group], by_node, call.attr.settings)
                results.append(self._apply_to(alike, call.attr.function, given, states, resolved[key]))
        return results

    def _apply_to(
        self, alike: list[int], function: Any, given: Sequence[Tensor], states: list[Any], settings: Sequence[Any]
    ) -> list[Tensor]:
        """`states` has each member's tensor for an argument that is shaped state, and None for one of `given`."""
        member, remaining = self._members[alike[0]], iter(given)
        stacks = [next(remaining) if each is None else _stacked([each[at] for at in alike]) for each in states]
        if member.sharding:
            are_parts = [each is None for each in states]
            returned = member.sharding.map_whole(partial(_checked_call, function, settings), stacks, are_parts)
        else:
            returned = _checked_call(function, settings, *stacks)
        elements = []
        for state, stack, new in zip(states, stacks, returned, strict=True):
            if state is None:
                elements.append(stack if new is None else new)
            elif new is not None:
                for at, each in zip(alike, new.unbind(), strict=True):
                    state[at] = each
        return elements

    def apply_to_lists(self, call: Node, lists: Mapping[Node, list[Tensor]], shared: Mapping[str, Number]) -> None:
        """The same for a tensor of each member, in place."""
        some = [lists[each] for each in self._results[call] if each.level is Level.ELEMENT]
        given = [[torch.stack([each[at] for at in alike]) for each in some] for alike in self.stacks]
        for alike, results in zip(self.stacks, self.apply(call, given, shared), strict=True):
            for tensors, stack in zip(some, results, strict=True):
                for at, result in zip(alike, stack.unbind(), strict=True):
                    tensors[at] = result

    def prepare_stores(self) -> Callable[[], None]:
        """The torch calls' part of the writing stages, as one call of torch that an interrupt cannot cut in two."""
        old, new = [], []
        for slot, value in self._needs.stores.items():
            for target, result in zip(self._shaped[slot], self._shaped[value], strict=True):
                if result is not target:
                    old.append(target)
                    new.append(result)
        if old and is_forked():
            return partial(usable_threads()(torch._foreach_copy_), old, new)
        return partial(torch._foreach_copy_, old, new) if old else lambda: None

    def release(self) -> None:
        self._settings, self._shaped = (), {}
