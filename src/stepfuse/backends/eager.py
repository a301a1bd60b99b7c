"""The back end of torch operations: for autograd, other devices and tensor subclasses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stepfuse.backends.interpreter import evaluate, from_blocks, to_blocks
from stepfuse.backends.runner import Extent, IdOutOfRange, Number, Runner
from stepfuse.graph.nodes import GRAD, PARAM, Level, Node, walk
from stepfuse.graph.stages import Program, is_prologue_input, is_sweep_input
from stepfuse.storage.choice import working_dtype


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class EagerRunner(Runner):
    name = "eager"

    def __init__(self, program: Program, extents: Sequence[Extent], device: torch.device, sparse: bool) -> None:
        super().__init__(program, extents, device, sparse)
        # Per-tensor values are float64, which Apple's GPUs lack.
        self._home = torch.device("cpu") if device.type == "mps" else device
        self._present: Sequence[int] = ()
        self._numbers: Sequence[Sequence[Number]] = ()
        self._shared: Mapping[str, Number] = {}
        self._operands: dict[int, dict[Node, Tensor]] = defaultdict(dict)
        self._values: dict[int, dict[Node, Tensor]] = defaultdict(dict)
        self._rows: dict[int, Tensor] = {}

    def source(self) -> str:
        nodes = walk(each for stage in self.program.stages for each in (*stage.sums, *stage.stores.values()))
        names = {each: f"v{at}" for at, each in enumerate(nodes)}
        return "".join(
            f"{names[each]} = {each.op}({', '.join(map(names.__getitem__, each.args)) or repr(each.attr)})\n"
            for each in nodes
        )

    def compile(self) -> None:
        """There is nothing to compile."""

    def set_present(self, members: Sequence[int]) -> None:
        self._present = members

    def set_numbers(self, rows: Sequence[Sequence[Number]]) -> None:
        self._numbers = rows

    def set_shared(self, numbers: Mapping[str, Number]) -> None:
        self._shared = numbers

    def attach(self, operand: Node, member: int, tensor: Tensor) -> None:
        self._operands[member][operand] = tensor

    def group_entries(self) -> None:
        grad = self.program.grad
        assert grad is not None
        for member, (ids, values) in self.entries.items():
            extent = self.extents[member]
            if ids.numel() and not 0 <= ids.min() <= ids.max() < extent.size // extent.width:
                raise IdOutOfRange(member)
            self._rows[member], inverse = ids.unique(return_inverse=True)
            values = _real(values).reshape(len(ids), extent.width)
            values = values.to(working_dtype(values.dtype))
            summed = values.new_zeros(len(self._rows[member]), extent.width)
            self._operands[member][grad] = add_rows(summed, inverse, values)

    def column(self, value: Node) -> Tensor:
        zero = torch.zeros((), dtype=torch.float64, device=self._home)
        return torch.stack([self._values[member].get(value, zero).to(zero) for member in range(len(self.extents))])

    def set_column(self, value: Node, numbers: Tensor) -> None:
        for member in self._present:
            self._values[member][value] = numbers[member].to(self._home)

    def _per_tensor_input(self, member: int, value: Node) -> Tensor:
        extent = self.extents[member]
        if is_prologue_input(value):
            return self._values[member][value]
        if value.op == "load":
            return self._operands[member][value].to(self._home, copy=True)
        if value.op == "number":
            number = self._numbers[extent.group][self.program.numbers.index(value)]
        else:
            number = self._shared[value.attr] if value.op == "shared" else getattr(extent, value.attr)
        if isinstance(number, Tensor):
            return number.to(self._home).double().reshape(())
        return torch.tensor(number, dtype=torch.float64, device=self._home)

    def prologue(self, stage: int) -> None:
        current = self.program.stages[stage]
        stores = current.stores_at(Level.TENSOR)
        roots = [current.active, *current.coefficients, *stores.values()]
        for member in self._present:
            results = evaluate(roots, is_prologue_input, lambda value, at=member: self._per_tensor_input(at, value))  # type: ignore[misc]
            self._values[member].update(zip(roots, results, strict=True))
            if self._is_active(member, current.active):
                for target, value in stores.items():
                    self._operands[member][target].copy_(self._values[member][value])

    def _is_active(self, member: int, active: Node) -> bool:
        return active.op == "const" or bool(self._values[member][active])

    def _view(self, member: int, operand: Node) -> Tensor:
        """The operand in real numbers, and as rows in a sparse walk."""
        tensor = _real(self._operands[member][operand])
        by_rows = self.sparse and operand.level is Level.ELEMENT
        return tensor.view(-1, self.extents[member].width) if by_rows else tensor

    def _offsets(self, member: int, weight: Tensor) -> Tensor:
        if self.sparse:
            width = self.extents[member].width
            return (self._rows[member][:, None] * width + torch.arange(width, device=self.device)).int()
        return (
            torch.arange(weight.numel(), device=self.device)
            .int()
            .as_strided(weight.shape, torch.empty_like(weight, device="meta").stride())
        )

    def sweep(self, stage: int) -> None:
        for member in self._present:
            if self._is_active(member, self.program.stages[stage].active):
                self._sweep_one(member, stage)

    def _sweep_one(self, member: int, stage: int) -> None:
        current = self.program.stages[stage]
        rows = self._rows[member] if self.sparse else ...
        model = self._view(member, next(each for each in self.program.slots if each.attr in (PARAM, GRAD)))
        shape = torch.Size((len(rows), model.shape[1])) if isinstance(rows, Tensor) else model.shape

        def fetch(value: Node) -> Tensor:
            if value.level is Level.TENSOR:
                return self._values[member][value].to(self.device)
            if value.op == "offset":
                return self._offsets(member, model)
            tensor = self._view(member, value)
            if value.attr != GRAD:
                # A copy, since the results are written in place and autograd may have saved this.
                tensor = tensor[rows].clone()
            return from_blocks(tensor, shape) if value.level is Level.BLOCK else tensor

        summands = [each.args[0] for each in current.sums]
        results = evaluate([*summands, *current.sweep_stores.values()], is_sweep_input, fetch)
        for each, result in zip(current.sums, results, strict=False):
            self._values[member][each] = result.expand(shape).sum().to(self._home)
        for target, result in zip(current.sweep_stores, results[len(summands) :], strict=True):
            self._view(member, target)[rows] = to_blocks(result)[..., 0] if target.level is Level.BLOCK else result

    def release(self) -> None:
        for held in (self.entries, self._operands, self._values, self._rows):
            held.clear()
        self._shared = {}


def add_rows(target: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """Add rows of values at their ids, in an order that is the same on every replica."""
    if target.is_cpu:
        return target.index_add_(0, ids, values)
    return target.index_put_((ids,), values, accumulate=True)
