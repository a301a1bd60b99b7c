"""The part of a matrix rule that torch computes between sweeps: row and column statistics, and `whole` functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.cpu.runner import CpuRunner
from stepfuse.backends.cpu.square_sums import square_sums
from stepfuse.backends.interpreter import evaluate
from stepfuse.backends.runner import Runner
from stepfuse.graph.hyperparameters import read_number
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.stages import Stage
from stepfuse.plan.memory import prefer_huge_pages
from stepfuse.plan.recipe import Recipe, level_shape

# Bounds the temporary memory of squaring gradients with torch.
_SQUARES_AT_A_TIME = 1 << 26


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
        self._index = torch.tensor(members, device="cpu", pin_memory=runner.device.type == "cuda")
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
                self._runner.attach_stack(each, self._members, self._known[each])
        for target in stage.stores:
            if target.op == "whole":
                shape = len(self._members), *self._shape
                self._exported[target] = torch.empty(shape, dtype=target.dtype, device=self._runner.device)
                prefer_huge_pages(self._exported[target])
                self._runner.attach_stack(target, self._members, self._exported[target])

    def after_sweep(self, stage: Stage) -> None:
        # Now rather than when they are needed, so that a function that raises does so before any write.
        with torch.autocast(self._runner.device.type, enabled=False):
            for value in list(self._exported):
                self._known[value] = self._whole(value).contiguous()
                self._runner.attach_stack(value, self._members, self._known[value])
        stores = stage.torch_stores
        for target, result in zip(stores, self._evaluate(list(stores.values())), strict=True):
            if stage.active.op != "const":
                result = torch.where(self._fetch(stage.active), result, self._fetch(target))
            result = result.expand(len(self._members), *level_shape(target.level, self._shape))
            targets = [operands[target] for operands in self._operands]
            if result.requires_grad:  # autograd cannot follow the bulk copy
                for each, part in zip(targets, result, strict=True):
                    each.copy_(part)
            else:
                torch._foreach_copy_(targets, result.unbind())

    def _evaluate(self, roots: list[Node]) -> list[Tensor]:
        def is_input(value: Node) -> bool:
            return value in self._known or value.level is Level.TENSOR or value.op in ("mean_square", "row_mean")

        return evaluate(roots, is_input, self._fetch)

    def _fetch(self, value: Node) -> Tensor:
        if value in self._known:
            return self._known[value]
        if value.level is Level.TENSOR:
            column = self._runner.column(value)
            picked = column[self._index.to(column.device, non_blocking=True)]
            return picked.to(value.dtype).to(self._runner.device).view(-1, *[1] * len(self._shape))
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
        if isinstance(self._runner, CpuRunner) and len(self._shape) == 2:
            rows, columns = square_sums(grads, value.dtype)
        else:
            at_a_time = max(_SQUARES_AT_A_TIME // max(self._shape.numel(), 1), 1)
            pieces = (torch.stack(grads[at : at + at_a_time]) for at in range(0, len(grads), at_a_time))
            squares = (piece.to(value.dtype).square_() for piece in pieces)
            sums = [(each.sum(-1, keepdim=True), each.sum(-2, keepdim=True)) for each in squares]
            rows, columns = map(torch.cat, zip(*sums, strict=True))
        return {Level.ROW: rows, Level.COLUMN: columns}
