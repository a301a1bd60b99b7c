"""Compiling a stage: once for each way that its inputs come, and each outcome of its per-tensor conditions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.eager.builders import expanded, is_scalar, make
from stepfuse.backends.eager.dialects import ON_LISTS, ON_ONE_TENSOR
from stepfuse.backends.eager.fusion import Fusion
from stepfuse.backends.eager.listing import Listing
from stepfuse.backends.eager.lowering import Lowering, finite
from stepfuse.backends.eager.prologue import Prologue, dependents, inputs_of, inputs_typed
from stepfuse.graph.nodes import GRAD, PARAM, Level, Node, walk
from stepfuse.graph.stages import Program, is_sweep_input
from stepfuse.graph.values import constant
from stepfuse.tensors.inference import lasting_tensors

_ALWAYS, _HOST = constant(True, torch.bool), torch.device("cpu")


class StageCode:
    """What the host decides before a stage, and the sweep for each outcome."""

    def __init__(self, program: Program, index: int, types: tuple[type, ...]) -> None:
        self.program, self.stage, self.types = program, program.stages[index], types
        self.inputs, stage = inputs_of(program), self.stage
        self.device_inputs = inputs_typed(self.inputs, types, Tensor, tuple)
        nodes = walk([*stage.sweep_roots, *(each for each in stage.stores if each.op == "load")], is_sweep_input)
        swept = [each for each in nodes if not is_scalar(each)]
        self.dtype = torch.float64 if any(each.dtype is torch.float64 for each in swept) else torch.float32
        self.levels = {each.level for each in (*swept, *stage.reductions)} - {Level.TENSOR}
        # Formats work on bits, which no foreach function does.
        self.on_lists = all(each.dtype in (self.dtype, torch.bool) for each in swept)

        tested = (arg for each in swept if each.op in ("where", "bit_and", "bit_or") for arg in each.args)
        conditions = [each for each in tested if is_scalar(each) and each.dtype is torch.bool]
        if self.on_lists:
            masked = (each for each in swept if each.op in ("where", "eq", "ne") and not is_scalar(each.args[0]))
            conditions += [finite(arg) for each in masked for arg in each.args[1:] if is_scalar(arg)]
        needed = [stage.active or _ALWAYS, *stage.scalar_stores.values()]
        on_device = dependents([*needed, *conditions], self.inputs, self.device_inputs)
        # Counts live on the host, so it must know whatever decides about them.
        self.waits = any(each in on_device for each in needed)
        self.conditions = [needed[0], *(each for each in dict.fromkeys(conditions) if each not in on_device)]
        self.decide = None if self.waits else Prologue(self.conditions, self.inputs, types, self.dtype).host


class Sweep:
    """A stage's operations, given the outcome of its conditions.

    It works on lists, or on one tensor, which may be a copy of several. It makes its stores, but returns blocks'.
    """

    def __init__(self, code: StageCode, outcome: tuple[bool, ...]) -> None:
        stage, self.on_lists, self.levels, self.dtype = code.stage, code.on_lists, code.levels, code.dtype
        self.model = next(each for each in code.program.slots if each.level is Level.ELEMENT)
        lower = Lowering(dict(zip(code.conditions, outcome, strict=True)), self.on_lists)
        targets = (*stage.reductions, *stage.stores)
        read = {arg for each in walk(map(lower, stage.sweep_roots), is_sweep_input) for arg in each.args}
        lowered = {
            target: self._root(target, root, lower(root), read)
            for target, root in zip(targets, stage.sweep_roots, strict=True)
        }
        lowered = {target: value for target, value in lowered.items() if value is not target}
        stored = self.stored = [each for each in lowered if each.op == "load" and each.level is not Level.BLOCK]
        self.results = [each for each in lowered if each not in stored]

        # Fusion changes the rounding, so it must not depend on whether the members of this batch happen to agree.
        differing = [] if self.on_lists else [each for each in code.inputs if each.op not in ("number", "shared")]

        def is_number(value: Node) -> bool:
            return not dependents([value], code.inputs, [*code.device_inputs, *differing])

        fuse = Fusion(list(lowered.values()), {lowered[each]: each for each in stored}, is_number)
        functions = ON_LISTS if self.on_lists else ON_ONE_TENSOR
        results = [fuse(lowered[each]) for each in self.results]
        self.listing = Listing({each: fuse(lowered[each]) for each in stored}, results, functions)
        # The gradient and the parameter, if it matters that they may be the same memory.
        self.at_risk = next(
            (pair for pair in self.listing.late_reads if (pair[0].attr, pair[1].attr) == (GRAD, PARAM)), None
        )
        touched = (self.model, *self.listing.tensors, *(each for each in self.results if each.op == "load"))
        self.operands = [each for each in dict.fromkeys(touched) if each.op not in ("offset", "noise")]
        namespace: dict[str, Any] = {"torch": torch, **functions}
        exec(compile(self.listing.text, "<stepfuse sweep>", "exec"), namespace)
        self.function: Callable[..., list[Any]] = namespace.pop("sweep")

        self.scalar_slots, scalars = list(stage.scalar_stores), [each for each, _ in self.listing.scalars]
        # The prologue gives the listing's scalars, then the new values of the scalar slots, then where draws start.
        roots = [*scalars, *stage.scalar_stores.values()]
        draws = [each for each in self.listing.tensors if each.op == "noise"]
        self.starts = {each: at for at, each in enumerate(draws, len(roots))}
        self.prologue = Prologue([*roots, *(each.attr for each in draws)], code.inputs, code.types, code.dtype)
        self.tensor_scalars = [(at, each.dtype) for at, each in enumerate(scalars) if not is_number(each)]
        wrapped = [(at, each) for at, (each, as_tensor) in enumerate(self.listing.scalars) if as_tensor]
        self._wrapped = [(at, each.dtype) for at, each in wrapped if each.op != "const"]
        with lasting_tensors():
            self._constants = [(at, host_scalar(each.attr, each.dtype)) for at, each in wrapped if each.op == "const"]

    def _root(self, target: Node, original: Node, value: Node, read: set[Node]) -> Node:
        """The value in the form in which it is stored or reduced. Those in `read` are computed in any case."""
        is_store = target.op == "load"
        if target.op == "square_sum" and target.level is not Level.TENSOR:
            value = make("power", value, 2)  # here it can be done in place
        if is_store and value.op == "cast" and not is_scalar(value) and value not in read:
            value = value.args[0]  # the copy converts, and keeps only the low bits of an integer
            if value.op == "bit_and" and target.dtype.itemsize == 1 and value.args[1].op == "const":
                value = value.args[0] if value.args[1].attr & 0xFF == 0xFF else value
        if value.level is not (target if is_store else original).level and (is_scalar(value) or not is_store):
            leaves = [each for each in walk([original], is_sweep_input) if is_sweep_input(each) or each.op == "load"]
            model = next((each for each in leaves if each.level is original.level), self.model)
            return expanded(value, target if is_store else model)
        return value

    def wrap(self, scalars: list[Any]) -> None:
        """On a CPU, make tensors of those numbers that torch would otherwise convert for each operand."""
        for at, tensor in self._constants:
            scalars[at] = tensor
        for at, dtype in self._wrapped:
            if type(scalars[at]) in (float, int):
                scalars[at] = host_scalar(scalars[at], dtype)


def host_scalar(number: float, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype, device=_HOST)


stage_code, sweep_for = cache(StageCode), cache(Sweep)
