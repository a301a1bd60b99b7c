"""One tensor at a time, in pure torch operations, which autograd, tracers and subclasses can all follow."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.eager.noise import entries, start_of, starts_in
from stepfuse.backends.eager.operands import as_real, check_counts, is_tracing, line_sum, offsets_like, split_like
from stepfuse.backends.eager.sparse import summed_rows
from stepfuse.backends.host_calls import call_results
from stepfuse.backends.runner import BatchMember, Number, Operands, Runner
from stepfuse.backends.whole import TorchWork, needs_of
from stepfuse.graph.hyperparameters import read_number
from stepfuse.graph.interpreter import evaluate, from_blocks, to_blocks
from stepfuse.graph.nodes import Level, Node, walk
from stepfuse.graph.stages import Program, Stage, is_prologue_input, is_sweep_input
from stepfuse.storage.rounding import OFFSET
from stepfuse.tensors.pooled import SparseIndex


def _on_host(number: Number) -> Tensor:
    if isinstance(number, Tensor):
        return number.cpu().double().reshape(())
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def _reduce(op: str, x: Tensor) -> Tensor:
    """As float64 on the host, since the device may have none."""
    if not x.numel():
        return _on_host(-math.inf if op == "max" else 0.0)
    if op == "max":
        return _on_host(x.amax())
    if x.is_cpu:
        return (x.double() if op == "sum" else x.double().square()).sum()
    scale = x.detach().abs().amax().clamp(torch.finfo(x.dtype).tiny, torch.finfo(x.dtype).max)
    power = 1 if op == "sum" else 2
    return _on_host((x / scale).pow(power).sum()) * _on_host(scale) ** power


class _Part:
    """One member's share of a step."""

    def __init__(self, member: BatchMember, slots: dict[Node, Tensor], settings: Mapping[str, Any]) -> None:
        self.member, self.slots, self.settings = member, slots, settings
        self.values: dict[Node, Tensor] = {}
        self.model = next(tensor for slot, tensor in slots.items() if slot.level is Level.ELEMENT)
        self.rows: Tensor | None = None
        self.shape = self.model.shape

    def group_ids(self, grad: Node, index: SparseIndex, at: int) -> None:
        """Narrow the walk to the rows that the ids name."""
        self.rows, self.values[grad] = summed_rows(index, self.slots.pop(grad), self.member, at)
        self.shape = self.values[grad].shape
        for slot, tensor in self.slots.items():
            if slot.level is Level.ELEMENT:
                self.slots[slot] = tensor.view(self.member.geometry.height, self.member.geometry.width)
            elif slot.level is Level.ROW:
                self.slots[slot] = tensor.view(-1, 1)

    def read(self, slot: Node) -> Tensor:
        """A copy, since results are written in place and autograd may have saved this."""
        if self.rows is None or slot.level is Level.TENSOR:
            return self.slots[slot].clone()
        return self.slots[slot].index_select(0, self.rows)

    def write(self, slot: Node, new: Tensor, active: Tensor | None) -> None:
        target = self.slots[slot]
        if slot.level is Level.BLOCK:
            new = to_blocks(new.expand(self.shape))[..., 0]
        if active is not None:
            new = torch.where(active.to(target.device), new, self.read(slot))
        if self.rows is None or slot.level is Level.TENSOR:
            target.copy_(new)
        else:
            target.index_copy_(0, self.rows, new.expand(self.rows.shape[0], target.shape[1]))

    def per_tensor_input(self, shared: Mapping[str, Number], value: Node) -> Tensor:
        if value in self.values:
            return self.values[value]
        if value.op == "load":
            return self.read(value).cpu().reshape(())
        if value.op == "number":
            return _on_host(read_number(self.settings, value))
        return _on_host(shared[value.attr] if value.op == "shared" else self.member.fact(value.attr))

    def sweep_input(self, value: Node) -> Tensor:
        if value in self.values:
            return self.values[value].to(self.model.device)
        if start := start_of(value):
            return entries(self.sweep_input(OFFSET) + self.sweep_input(start))
        if value.op != "offset":
            return from_blocks(self.read(value), self.shape) if value.level is Level.BLOCK else self.read(value)
        if self.rows is None:
            return offsets_like(self.model, 0)
        return (self.rows[:, None] * self.shape[1] + torch.arange(self.shape[1], device=self.rows.device)).int()

    def run(self, stage: Stage, shared: Mapping[str, Number]) -> None:
        starts = starts_in(*stage.sweep_roots)
        roots = [*stage.coefficients, *stage.scalar_stores.values(), *starts.values()]
        self.values |= zip(
            roots, evaluate(roots, is_prologue_input, partial(self.per_tensor_input, shared)), strict=True
        )
        active = self.values[stage.active] if stage.active else None
        results = evaluate(stage.sweep_roots, lambda each: is_sweep_input(each) or each in starts, self.sweep_input)
        for target, result in zip((*stage.reductions, *stage.stores), results, strict=True):
            if target.op == "load":
                self.write(target, result, active)
            elif target.op == "whole":
                self.values[target] = result.expand(self.shape)
            elif target.level is Level.TENSOR:
                self.values[target] = _reduce(target.op, result)
            else:
                self.values[target] = line_sum(target, result * result if target.op == "square_sum" else result)
        for target, value in stage.scalar_stores.items():
            self.write(target, self.values[value], active)


class TensorwiseRunner(Runner):
    """It branches on no tensor's value, so a trace of one step is right for all."""

    name = "eager"

    def __init__(self, program: Program, members: Sequence[BatchMember], device: torch.device) -> None:
        super().__init__(program, members, device)
        self._parts: list[_Part] = []
        self.torch_work = TorchWork(program, members, device) if program.wholes else None

    def source(self) -> str:
        roots = (each for stage in self.program.stages for each in (*stage.sweep_roots, *stage.scalar_stores.values()))
        names = {each: f"v{at}" for at, each in enumerate(walk(roots))}
        return "".join(
            f"{name} = {each.op}({', '.join(map(names.__getitem__, each.args)) or repr(each.attr)})\n"
            for each, name in names.items()
        )

    def bind(self, operands: Operands) -> None:
        program, count, tracing = self.program, len(self.members), is_tracing()
        self._parts = []
        for at, member in enumerate(self.members):
            slots = dict(zip(program.slots, map(as_real, operands.tensors[at::count]), strict=True))
            self._parts.append(part := _Part(member, slots, operands.settings[member.group]))
            if program.sparse and program.grad:
                part.group_ids(program.grad, operands.indexes[at], at)
            for slot in () if tracing else program.counts:
                # vmap hides the values of a batch, and a count is the same throughout it.
                check_counts(torch.func.debug_unwrap(slots[slot]).flatten().tolist())
        if self.torch_work:
            if tracing and (needs_of(program).computed or needs_of(program).verdict):
                raise ValueError("this rule decides in Python what each step does, which a tracer cannot record")
            self.torch_work.bind(operands)
        if program.calls:
            if tracing:
                raise ValueError(f"{program.calls[0].attr} is a Python function, which a tracer cannot record")
            for call, results in zip(program.calls, call_results(program, self.members, operands), strict=True):
                self.set_reduced(call, torch.tensor(results, dtype=torch.float64, device="cpu"))

    def run(self, stages: range, shared: Mapping[str, Number]) -> None:
        for stage in self.program.stages[stages.start : stages.stop]:
            for part in self._parts:
                part.run(stage, shared)
            if self.torch_work and stage.torch_calls:
                lists = {each: [part.values.pop(each) for part in self._parts] for each in stage.stores}
                for call in stage.torch_calls:
                    self.torch_work.apply_to_lists(call, lists, shared)
                for at, part in enumerate(self._parts):
                    part.values |= {value: results[at] for value, results in lists.items()}
        if self.torch_work and self.program.writing.start in stages:
            self.torch_work.prepare_stores()()

    def reduced(self, reduction: Node) -> Tensor:
        return torch.cat([part.values[reduction].flatten() for part in self._parts])

    def set_reduced(self, reduction: Node, results: Tensor) -> None:
        if reduction.level is Level.TENSOR:
            new = list(results.cpu().unbind())
        else:
            new = split_like(results, [part.values[reduction] for part in self._parts])
        for part, each in zip(self._parts, new, strict=True):
            part.values[reduction] = each

    def release(self) -> None:
        self._parts = []
        if self.torch_work:
            self.torch_work.release()
