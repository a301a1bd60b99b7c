"""Calling a hyperparameter that is a Python function, such as NAdam's `decay`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.runner import BatchMember, Operands
from stepfuse.graph.hyperparameters import read_numbers
from stepfuse.graph.interpreter import number_function
from stepfuse.graph.nodes import Node, walk
from stepfuse.graph.stages import Program

Finish = Callable[[Mapping[str, Any], Sequence[float]], Any]


class HostValues:
    """Per-tensor values that follow from hyperparameters, facts and scalar state. Whole ones come as ints."""

    def __init__(self, program: Program, values: Sequence[Node]) -> None:
        numbers, facts, loads = ([each for each in walk(values) if each.op == op] for op in ("number", "fact", "load"))
        self._facts, self._slots = [each.attr for each in facts], [program.slots.index(each) for each in loads]
        self._numbers, self._function = numbers, number_function(values, [*numbers, *facts, *loads])
        self._computed = [at for at, each in enumerate(values) if each.op != "number"]

    def _compute(self, settings: Mapping[str, Any], inputs: Sequence[float]) -> tuple[float, ...]:
        values = list(self._function((*map(float, read_numbers(settings, self._numbers)), *inputs)))
        for at in self._computed:
            if type(values[at]) is float and values[at] % 1 == 0:
                values[at] = int(values[at])  # so that a count can index a table
        return tuple(values)

    def for_each(
        self, members: Sequence[BatchMember], operands: Operands, then: Finish = lambda _, same: same
    ) -> list[Any]:
        """Each member's values, or what `then` makes of its settings and them. Equal members share the work."""
        count, settings = len(members), operands.settings
        keys = list(
            zip(
                [each.group for each in members],
                *([float(each.fact(name)) for each in members] for name in self._facts),
                *[read_scalars(operands.tensors[at * count : (at + 1) * count]) for at in self._slots],
                strict=True,
            )
        )
        distinct = keys[:1] if keys.count(keys[0]) == count else dict.fromkeys(keys)
        answers = {key: then(settings[key[0]], self._compute(settings[key[0]], key[1:])) for key in distinct}
        return list(map(answers.__getitem__, keys)) if len(answers) > 1 else [*answers.values()] * count


@cache
def _arguments_of(program: Program) -> HostValues:
    return HostValues(program, [arg for call in program.calls for arg in call.args])


def _call_all(calls: Sequence[Node], settings: Mapping[str, Any], arguments: Sequence[float]) -> list[float]:
    results, remaining = [], iter(arguments)
    for call in calls:
        args = tuple(islice(remaining, len(call.args)))
        result = settings[call.attr](*args)
        if not hasattr(result, "__float__") or not math.isfinite(result):
            raise ValueError(f"{call.attr}{args} returned {result!r}, not a finite number")
        results.append(float(result))
    return results


def read_scalars(scalars: Sequence[Tensor]) -> list[float]:
    if scalars[0].is_cpu:
        return list(map(Tensor.item, scalars))
    return torch.stack([each.detach().reshape(()) for each in scalars]).tolist()  # one wait for all


def call_results(program: Program, members: Sequence[BatchMember], operands: Operands) -> list[list[float]]:
    """For each of `program.calls`, its result for each member. Members with equal arguments share one call."""
    results = _arguments_of(program).for_each(members, operands, partial(_call_all, program.calls))
    return list(map(list, zip(*results, strict=True)))
