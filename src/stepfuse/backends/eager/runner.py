"""Choosing how torch's operations run a program: on many tensors at once, unless something must follow each one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stepfuse.backends.eager.multitensor import MultiTensorRunner
from stepfuse.backends.eager.operands import is_tracing
from stepfuse.backends.eager.sparse import RowsRunner
from stepfuse.backends.eager.tensorwise import TensorwiseRunner
from stepfuse.backends.runner import BatchMember, Number, Operands, Runner
from stepfuse.graph.nodes import Node
from stepfuse.graph.stages import Program
from stepfuse.tensors.forks import is_forked, usable_threads

_PLAIN = {Tensor, torch.nn.Parameter}


class EagerRunner(Runner):
    """For plain tensors that no kernel serves."""

    name = "eager"

    @staticmethod
    def scalar_device(device: torch.device) -> torch.device:
        return torch.device("cpu")

    def __init__(self, program: Program, members: Sequence[BatchMember], device: torch.device) -> None:
        super().__init__(program, members, device)
        self._inner = self._new_inner(False)

    def _new_inner(self, tensorwise: bool) -> Runner:
        is_narrow = any(each.dtype.itemsize < 4 for each in self.program.slots)
        if tensorwise or (self.program.sparse and (is_narrow or self.program.has_lines)):
            return TensorwiseRunner(self.program, self.members, self.device)
        # Waves that suit a cache would show an observer more calls than a device gets.
        multitensor = RowsRunner if self.program.sparse else MultiTensorRunner
        return multitensor(self.program, self.members, self.device, not isinstance(self, ObservedRunner))

    def source(self) -> str:
        return self._inner.source()

    def bind(self, operands: Operands) -> None:
        self._inner.bind(operands)

    def run(self, stages: range, shared: Mapping[str, Number]) -> None:
        with torch._C._DisableAutocast():
            if not is_forked():
                return self._inner.run(stages, shared)
            with usable_threads():
                self._inner.run(stages, shared)

    def reduced(self, reduction: Node) -> Tensor:
        return self._inner.reduced(reduction)

    def set_reduced(self, reduction: Node, results: Tensor) -> None:
        self._inner.set_reduced(reduction, results)

    def total(self, reduction: Node) -> Number:
        return self._inner.total(reduction)

    def release(self) -> None:
        self._inner.release()


class ObservedRunner(EagerRunner):
    """For steps that autograd, a tracer, a dispatch mode or a tensor subclass must see in full."""

    def bind(self, operands: Operands) -> None:
        tensorwise = (
            torch.is_grad_enabled()
            or is_tracing()
            or not _PLAIN.issuperset(map(type, operands.tensors))
            or any(map(torch._C._functorch.is_functorch_wrapped_tensor, operands.tensors))
            or torch.autograd.forward_ad._current_level >= 0
        )
        if tensorwise != isinstance(self._inner, TensorwiseRunner):
            self._inner = self._new_inner(tensorwise)
        self._inner.bind(operands)
