"""Many tensors in each torch call. Counts and per-tensor values stay on the host, as in torch's own foreach steps."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.eager.operands import as_real, check_counts, line_sum, split_like
from stepfuse.backends.eager.prologue import Scalar, inputs_of, read
from stepfuse.backends.eager.reductions import IDENTITY, combined, reduce_on_device, reduce_on_host
from stepfuse.backends.eager.sweeps import Sweep, host_scalar, stage_code, sweep_for
from stepfuse.backends.eager.waves import Packer, Wave, run_on_lists, waves_of
from stepfuse.backends.host_calls import call_results, read_scalars
from stepfuse.backends.runner import BatchMember, Number, Operands, Runner
from stepfuse.backends.whole import TorchWork
from stepfuse.graph.hyperparameters import read_numbers
from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.stages import Program


def is_host(device: torch.device) -> bool:
    """Whether values there can be read without a wait, and held in float64."""
    return device.type == "cpu"


def _pick(values: Any, members: Sequence[int]) -> Any:
    """Some members' share of what may be one value for all."""
    kind = type(values)
    return kind([values[at] for at in members]) if kind in (list, tuple) and len(values) != len(members) else values


def _as_scalar(number: Any) -> Scalar:
    return number if isinstance(number, Tensor) and not is_host(number.device) else float(number)


def _apart(grads: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """Copies of the gradients that are their parameter's own memory."""
    shared = list(map(operator.eq, map(Tensor.data_ptr, grads), map(Tensor.data_ptr, weights)))
    if not any(shared) or grads[0].is_meta:
        return grads
    return [grad.clone() if is_shared else grad for grad, is_shared in zip(grads, shared, strict=True)]


class MultiTensorRunner(Runner):
    name = "eager"

    def __init__(self, program: Program, members: Sequence[BatchMember], device: torch.device, for_cache: bool) -> None:
        super().__init__(program, members, device)
        self._on_host = is_host(device)
        self._for_cache = for_cache and self._on_host
        self._groups = defaultdict(list)
        for at, member in enumerate(members):
            self._groups[member.group].append(at)
        self._may_be_complex = any(
            not each.geometry.size or each.geometry.size != each.shape.numel() for each in members
        )
        self._spans = [
            (slot, slice(at * len(members), (at + 1) * len(members))) for at, slot in enumerate(program.slots)
        ]
        self._waves: dict[Sweep, list[Wave]] = {}  # for all members

        inputs = inputs_of(program)[len(program.numbers) :]
        self._shared = [each.attr for each in inputs if each.op == "shared"]
        self._loads = [each for each in inputs if each.op == "load"]
        # Each member's own inputs. One number stands for a list of equal ones.
        self._own: dict[Node, Scalar] = dict.fromkeys(inputs[len(self._shared) :], math.nan)
        for fact in (each for each in inputs if each.op == "fact"):
            self._keep(fact, [float(member.fact(fact.attr)) for member in members])
        self._tensors: dict[Node, Any] = {}  # of slots and scratch
        self.torch_work = TorchWork(program, members, device) if program.wholes else None
        self._sums: dict[Node, list[Any]] = {}
        self._settings: Sequence[Mapping[str, Any]] = ()

    def source(self) -> str:
        """The code for per-tensor conditions that hold."""
        types = (float,) * len(inputs_of(self.program))
        codes = [stage_code(self.program, index, types) for index in range(len(self.program.stages))]
        return "\n".join(sweep_for(code, (True,) * len(code.conditions)).listing.text for code in codes)

    def _keep(self, value: Node, numbers: Any) -> None:
        if value in self._own:
            are_equal = type(numbers) is list and numbers.count(numbers[0]) == len(numbers)
            self._own[value] = numbers[0] if are_equal else numbers

    def bind(self, operands: Operands) -> None:
        program, self._settings = self.program, operands.settings
        flat = list(map(as_real, operands.tensors)) if self._may_be_complex else operands.tensors
        tensors = self._tensors = {slot: flat[span] for slot, span in self._spans}
        for slot in program.counts:
            check_counts(read_scalars(tensors[slot]))
        if self.torch_work:
            self.torch_work.bind(operands)
        if program.calls:
            for call, results in zip(program.calls, call_results(program, self.members, operands), strict=True):
                self._keep(call, results)

    def run(self, stages: range, shared: Mapping[str, Number]) -> None:
        program, count = self.program, len(self.members)
        common = [_as_scalar(shared.get(name, math.nan)) for name in self._shared]
        # Another program may have written them since `bind`. This one does so in its first writing stage.
        for slot in self._loads if stages.start <= program.writing.start else ():
            self._keep(slot, read_scalars(self._tensors[slot]))
        for index in stages:
            stage = program.stages[index]
            made = () if stage.time is None else (*stage.reductions, *stage.stores)
            for value in made:
                if value.level is Level.TENSOR:
                    self._sums[value] = [IDENTITY[value.op]] * count
                else:
                    self._tensors[value] = [None] * count
            for group, members in self._groups.items():
                numbers = read_numbers(self._settings[group], program.numbers)
                own = [_pick(each, members) for each in self._own.values()]
                numbers = [each if type(each) is float else _as_scalar(each) for each in numbers]
                self._run_group(index, members, [*numbers, *common, *own])
            for value in made:
                self._finish(value)
            if self.torch_work:
                for call in stage.torch_calls:
                    self.torch_work.apply_to_lists(call, self._tensors, shared)
        if self.torch_work and program.writing.start in stages:
            self.torch_work.prepare_stores()()

    def _run_group(self, index: int, members: Sequence[int], inputs: list[Scalar]) -> None:
        code = stage_code(self.program, index, tuple(map(type, inputs)))
        if code.decide is None:
            pairs = zip(code.inputs, inputs, strict=True)
            return self._run_group(index, members, [_on_host(value, scalar) for value, scalar in pairs])
        outcome = code.decide(inputs)
        if list not in map(type, outcome):
            return self._run_sweep(sweep_for(code, outcome), members, inputs) if outcome[0] else None
        alike, columns = defaultdict(list), (each if type(each) is list else [each] * len(members) for each in outcome)
        for at, each in enumerate(zip(*columns, strict=True)):
            alike[each].append(at)
        for outcome, places in alike.items():
            if outcome[0]:
                self._run_sweep(
                    sweep_for(code, outcome), _pick(members, places), [_pick(each, places) for each in inputs]
                )

    def _run_sweep(self, sweep: Sweep, members: Sequence[int], inputs: list[Scalar]) -> None:
        tensors, waves = self._tensors, self._waves.get(sweep)
        if len(members) != len(self.members):
            tensors = {value: _pick(each, members) for value, each in tensors.items()}
            waves = waves_of(sweep, tensors[sweep.model], self._for_cache)
        elif waves is None:
            waves = self._waves[sweep] = waves_of(sweep, tensors[sweep.model], self._for_cache)
        if sweep.at_risk:
            grad, weight = sweep.at_risk
            tensors = {**tensors, grad: _apart(tensors[grad], tensors[weight])}
        values, count = sweep.prologue(inputs, self.device), len(sweep.listing.scalars)
        scalars = list(values[:count])
        if self._on_host:
            sweep.wrap(scalars)
        starts = {draw: values[at] for draw, at in sweep.starts.items()}
        run = None if sweep.on_lists else Packer(sweep, tensors, scalars, starts).run
        for wave in waves:
            results = run(wave) if run else run_on_lists(sweep, wave, tensors, scalars)
            for target in sweep.results:
                result = results.pop(0)
                if target.op != "load":
                    self._collect(target, [members[at] for at in wave.members], result)
        for at, slot in enumerate(sweep.scalar_slots, count):
            new = values[at]
            if type(new) is list:
                torch._foreach_copy_(tensors[slot], torch.tensor(new, dtype=slot.dtype, device="cpu").unbind())
            else:
                torch._foreach_copy_(tensors[slot], [host_scalar(new, slot.dtype)] * len(members))

    def _collect(self, target: Node, members: list[int], results: Sequence[Tensor]) -> None:
        if target.level is not Level.TENSOR:
            for at, result in zip(members, results, strict=True):
                self._tensors[target][at] = result if target.op == "whole" else line_sum(target, result)
        elif filled := {at: result for at, result in zip(members, results, strict=True) if result.numel()}:
            sums, op = self._sums[target], target.op
            reduce = reduce_on_host if self._on_host else reduce_on_device
            for at, each in zip(filled, reduce(op, list(filled.values())), strict=True):
                sums[at] = combined(op, sums[at], each) if isinstance(each, float) else each

    def _finish(self, value: Node) -> None:
        if value.level is Level.TENSOR and self._on_host:
            self._keep(value, self._sums[value])
        elif value.level is Level.TENSOR:
            of_empty = partial(torch.full, (), dtype=value.args[0].dtype, device=self.device)
            self._sums[value] = [each if isinstance(each, Tensor) else of_empty(each) for each in self._sums[value]]
            self._keep(value, tuple(self._sums[value]))

    def _read_sums(self, reduction: Node) -> list[float]:
        sums = self._sums[reduction]
        if isinstance(sums[0], Tensor):
            sums = self._sums[reduction] = _on_host(reduction, tuple(sums))
            self._keep(reduction, sums)
        return sums

    def reduced(self, reduction: Node) -> Tensor:
        if reduction.level is Level.TENSOR:
            return torch.tensor(self._read_sums(reduction), dtype=torch.float64, device="cpu")
        return torch.cat([each.flatten() for each in self._tensors[reduction]])

    def set_reduced(self, reduction: Node, results: Tensor) -> None:
        if reduction.level is Level.TENSOR:
            self._sums[reduction] = results.tolist()
            self._keep(reduction, self._sums[reduction])
        else:
            self._tensors[reduction] = split_like(results, self._tensors[reduction])

    def total(self, reduction: Node) -> Number:
        return sum(self._read_sums(reduction))

    def release(self) -> None:
        self._tensors, self._settings = {}, ()
        if self.torch_work:
            self.torch_work.release()
        while self._sums:
            self._keep(self._sums.popitem()[0], math.nan)


def _on_host(value: Node, scalar: Scalar) -> Scalar:
    if not isinstance(scalar, Tensor | tuple):
        return scalar
    return [root * root for root in read(scalar)] if value.op == "square_sum" else read(scalar)
