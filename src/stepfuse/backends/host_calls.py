"""Calling a hyperparameter that is a Python function, such as NAdam's `decay`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.interpreter import evaluate
from stepfuse.backends.runner import Runner
from stepfuse.graph.hyperparameters import read_number
from stepfuse.graph.nodes import Node, walk


def run_host_calls(
    runner: Runner, settings: Sequence[Mapping[str, Any]], operands: Mapping[int, Mapping[Node, Tensor]]
) -> None:
    """Give the runner the results for each tensor. Tensors with equal arguments share one call."""
    calls = runner.program.calls
    leaves = [each for each in walk(calls) if each.op in ("load", "fact")]
    columns = [
        torch.stack([tensors[leaf].detach().reshape(()) for tensors in operands.values()]).tolist()
        if leaf.op == "load"
        else [getattr(runner.extents[member], leaf.attr) for member in operands]
        for leaf in leaves
    ]
    results = [[0.0] * len(calls)] * len(runner.extents)
    answered: dict[tuple[float, ...], list[float]] = {}
    for member, *inputs in zip(operands, *columns, strict=True):
        group = runner.extents[member].group
        key = group, *inputs
        if key not in answered:
            answered[key] = _call(calls, settings[group], dict(zip(leaves, inputs, strict=True)))
        results[member] = answered[key]
    for call, column in zip(calls, torch.tensor(results, dtype=torch.float64, device="cpu").unbind(1), strict=True):
        runner.set_column(call, column)


def _call(calls: Sequence[Node], settings: Mapping[str, Any], inputs: Mapping[Node, float]) -> list[float]:
    def fetch(leaf: Node) -> Tensor:
        number = inputs[leaf] if leaf in inputs else read_number(settings, leaf)
        return torch.tensor(float(number), dtype=torch.float64, device="cpu")

    nodes = [arg for call in calls for arg in call.args]
    numbers = dict(zip(nodes, (each.item() for each in evaluate(nodes, lambda _: False, fetch)), strict=True))
    results = []
    for call in calls:
        # A count arrives as an int, so that it can index a table.
        args = [
            int(numbers[arg]) if arg.op != "number" and float(numbers[arg]).is_integer() else numbers[arg]
            for arg in call.args
        ]
        result = settings[call.attr](*args)
        if not hasattr(result, "__float__") or not math.isfinite(result):
            raise ValueError(f"{call.attr}{tuple(args)} returned {result!r}, not a finite number")
        results.append(float(result))
    return results
