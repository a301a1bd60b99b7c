"""Calling a hyperparameter that is a Python function, such as NAdam's `decay`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.interpreter import number_function
from stepfuse.backends.runner import Member, Operands
from stepfuse.graph.hyperparameters import read_numbers
from stepfuse.graph.nodes import walk
from stepfuse.graph.stages import Program


class _Calls:
    """A program's calls, and how their arguments follow from hyperparameters, facts and scalar state."""

    def __init__(self, program: Program) -> None:
        args = [arg for call in program.calls for arg in call.args]
        numbers, facts, loads = ([each for each in walk(args) if each.op == op] for op in ("number", "fact", "load"))
        self.facts, self.slots = [each.attr for each in facts], [program.slots.index(each) for each in loads]
        self._numbers, self._arguments = numbers, number_function(args, [*numbers, *facts, *loads])
        self._lengths = [(call.attr, len(call.args)) for call in program.calls]
        self._computed = [at for at, arg in enumerate(args) if arg.op != "number"]

    def results(self, settings: Mapping[str, Any], inputs: Sequence[float]) -> list[float]:
        arguments = list(self._arguments((*map(float, read_numbers(settings, self._numbers)), *inputs)))
        for at in self._computed:
            if arguments[at] % 1 == 0:
                arguments[at] = int(arguments[at])  # so that a count can index a table
        results, remaining = [], iter(arguments)
        for key, length in self._lengths:
            args = tuple(islice(remaining, length))
            result = settings[key](*args)
            if not hasattr(result, "__float__") or not math.isfinite(result):
                raise ValueError(f"{key}{args} returned {result!r}, not a finite number")
            results.append(float(result))
        return results


_calls_of = cache(_Calls)


def read_scalars(scalars: Sequence[Tensor]) -> list[float]:
    if scalars[0].is_cpu:
        return list(map(Tensor.item, scalars))
    return torch.stack([each.detach().reshape(()) for each in scalars]).tolist()  # one wait for all


def call_results(program: Program, members: Sequence[Member], operands: Operands) -> list[list[float]]:
    """For each of `program.calls`, its result for each member. Members with equal arguments share one call."""
    calls, count = _calls_of(program), len(members)
    keys = list(
        zip(
            [each.group for each in members],
            *([float(each.fact(name)) for each in members] for name in calls.facts),
            *[read_scalars(operands.tensors[at * count : (at + 1) * count]) for at in calls.slots],
            strict=True,
        )
    )
    if keys.count(first := keys[0]) == count:
        return [[each] * count for each in calls.results(operands.settings[first[0]], first[1:])]
    answers = {key: calls.results(operands.settings[key[0]], key[1:]) for key in dict.fromkeys(keys)}
    return list(map(list, zip(*map(answers.__getitem__, keys), strict=True)))
