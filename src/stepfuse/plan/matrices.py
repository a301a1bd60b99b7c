"""The part of a matrix rule that torch computes between sweeps: row and column statistics, and `whole` functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.interpreter import evaluate
from stepfuse.backends.runner import Runner
from stepfuse.graph.hyperparameters import read_number
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.stages import Stage
from stepfuse.plan.recipe import Recipe, level_shape

# On a CPU, squares are taken this many at a time, so that both of their sums are read from the cache.
_SQUARES_AT_A_TIME = 1 << 18


class Stack:
    """One step's work on tensors of one shape and group, done for all of them at once."""

    def __init__(
        self,
        runner: Runner,
        recipe: Recipe,
        settings: Mapping[str, Any],
        members: Sequence[int],
        operands: Sequence[Mapping[Node, Tensor]],
    ) -> None:
        self._runner, self._recipe, self._settings = runner, recipe, settings
        self._members, self._operands = members, operands
        self._shape, self._sharding = recipe.situation.param.shape, recipe.situation.sharding
        self._exported: dict[Node, Tensor] = {}
        self._known: dict[Node, Tensor] = {}
        self._square_sums: dict[Level, Tensor] = {}

    def before_sweep(self, stage: Stage) -> None:
        with torch.autocast(self._runner.device.type, enabled=False):
            missing = [each for each in stage.scratch if each not in self._known]
            for each, result in zip(missing, self._evaluate(missing), strict=True):
                self._known[each] = result.expand(
                    len(self._members), *level_shape(each.level, self._shape)
                ).contiguous()
                self._attach(each, self._known[each])
        for target in stage.stores:
            if target.op == "whole":
                shape = len(self._members), *self._shape
                self._exported[target] = torch.empty(shape, dtype=target.dtype, device=self._runner.device)
                self._attach(target, self._exported[target])

    def after_sweep(self, stage: Stage) -> None:
        stores = stage.torch_stores
        for target, result in zip(stores, self._evaluate(list(stores.values())), strict=True):
            if stage.active.op != "const":
                result = torch.where(self._fetch(stage.active), result, self._fetch(target))
            result = result.expand(len(self._members), *level_shape(target.level, self._shape))
            for operands, part in zip(self._operands, result.unbind(), strict=True):
                operands[target].copy_(part)

    def _attach(self, value: Node, stack: Tensor) -> None:
        for at, member in enumerate(self._members):
            self._runner.attach(value, member, stack[at])

    def _evaluate(self, roots: list[Node]) -> list[Tensor]:
        def is_input(value: Node) -> bool:
            return (
                value in self._known or value.level is Level.TENSOR or value.op in ("whole", "mean_square", "row_mean")
            )

        return evaluate(roots, is_input, self._fetch)

    def _fetch(self, value: Node) -> Tensor:
        if value in self._known:
            return self._known[value]
        if value.level is Level.TENSOR:
            column = self._runner.column(value)
            picked = (
                torch.stack([column[member] for member in self._members]) if column.is_cuda else column[self._members]
            )
            return picked.to(value.dtype).to(self._runner.device).view(-1, *[1] * len(self._shape))
        if value.op == "whole":
            return self._whole(value)
        if value.op == "mean_square":
            self._square_sums = self._square_sums or self._sum_squares(value)
            return self._mean(self._square_sums[value.level].clone(), -1 if value.level is Level.ROW else -2)
        if value.op == "row_mean":
            return self._mean(self._evaluate([value.args[0]])[0].sum(-2, keepdim=True), -2)
        return torch.stack([operands[value] for operands in self._operands])

    def _mean(self, sums: Tensor, dim: int) -> Tensor:
        return (self._sharding.add_along(dim, sums) if self._sharding else sums) / max(self._recipe.whole_shape[dim], 1)

    def _whole(self, value: Node) -> Tensor:
        def function(stack: Tensor) -> Tensor:
            result = value.attr(stack, *(read_number(self._settings, each) for each in value.args[1:]))
            if result.shape != stack.shape or result.device != stack.device:
                raise ValueError(
                    f"the function given to ops.whole must keep the shape {tuple(stack.shape)} and the device"
                )
            return result.to(stack.dtype)

        stack = self._exported.pop(value)
        return self._sharding.map_whole(function, stack) if self._sharding else function(stack)

    def _sum_squares(self, value: Node) -> dict[Level, Tensor]:
        grads = [operands[value.args[0]] for operands in self._operands]
        size, device = self._shape.numel(), self._runner.device
        if size <= _SQUARES_AT_A_TIME or len(self._shape) > 2 or device.type != "cpu":
            at_a_time = max(_SQUARES_AT_A_TIME * (1 if device.type == "cpu" else 256) // max(size, 1), 1)
            pieces = (torch.stack(grads[at : at + at_a_time]) for at in range(0, len(grads), at_a_time))
            sums = [
                (each.sum(-1, keepdim=True), each.sum(-2, keepdim=True))
                for each in (piece.to(value.dtype).square_() for piece in pieces)
            ]
            return {
                Level.ROW: torch.cat([rows for rows, _ in sums]),
                Level.COLUMN: torch.cat([columns for _, columns in sums]),
            }
        row_sums, column_sums = [], []
        for grad in grads:
            squares = (
                piece.to(value.dtype).square() for piece in grad.split(max(_SQUARES_AT_A_TIME // self._shape[1], 1))
            )
            sums = [(each.sum(1, keepdim=True), each.sum(0, keepdim=True)) for each in squares]
            row_sums.append(torch.cat([rows for rows, _ in sums]))
            column_sums.append(torch.stack([columns for _, columns in sums]).sum(0))
        return {Level.ROW: torch.stack(row_sums), Level.COLUMN: torch.stack(column_sums)}
