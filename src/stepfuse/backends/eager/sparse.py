"""Sparse gradients: the rows that they name are copied out, stepped as a dense tensor, and copied back."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.nn.functional import embedding_bag

from stepfuse.backends.eager.multitensor import MultiTensorRunner
from stepfuse.backends.eager.operands import is_tracing
from stepfuse.backends.runner import BatchMember, IdOutOfRange, Number, Operands
from stepfuse.graph.nodes import Level, walk
from stepfuse.storage.choice import working_dtype
from stepfuse.tensors.pooled import SparseIndex
from stepfuse.tensors.sparse import add_rows


def summed_rows(index: SparseIndex, values: Tensor, member: BatchMember, at: int) -> tuple[Tensor, Tensor]:
    """The rows that the ids name, once each, and the sum of the values for each."""
    ids, height, width = index.ids, member.geometry.height, member.geometry.width
    if not is_tracing() and ids.numel() and not 0 <= ids.min() <= ids.max() < height:
        raise IdOutOfRange(at)
    values = values.reshape(values.shape[0], width).to(working_dtype(values.dtype))
    if index.sources is None:
        rows, inverse = ids.unique(return_inverse=True)
        return rows, add_rows(values.new_zeros(rows.shape[0], width), inverse, values)
    # Each distinct id is a bag of the rows that it takes.
    ids, order = ids.sort(stable=True)
    rows, counts = ids.unique_consecutive(return_counts=True)
    weights = None if index.weights is None else index.weights[order].to(values.dtype)
    starts = counts.cumsum(0) - counts
    return rows, embedding_bag(index.sources[order].long(), values, starts, mode="sum", per_sample_weights=weights)


class RowsRunner(MultiTensorRunner):
    """For programs without random rounding, whose bits follow an element's place in the whole parameter."""

    _rows: tuple[Tensor, ...] = ()

    def bind(self, operands: Operands) -> None:
        super().bind(operands)
        assert self.program.grad
        entries = operands.indexes, self._tensors[self.program.grad], self.members, range(len(self.members))
        self._rows, sums = zip(*map(summed_rows, *entries), strict=True)
        self._tensors[self.program.grad] = list(sums)
        self._waves.clear()

    def run(self, stages: range, shared: Mapping[str, Number]) -> None:
        program, due = self.program, self.program.stages[stages.start : stages.stop]
        stored = [slot for stage in due for slot in stage.stores]
        used = walk([*stored, *(root for stage in due for root in stage.sweep_roots)])
        shapes = [(each.geometry.height, each.geometry.width) for each in self.members]
        tables = {
            slot: list(map(Tensor.view, self._tensors[slot], shapes))
            for slot in program.slots
            if slot in used and slot.level is Level.ELEMENT and slot is not program.grad
        }
        for slot, each in tables.items():
            self._tensors[slot] = [table.index_select(0, rows) for table, rows in zip(each, self._rows, strict=True)]
        super().run(stages, shared)
        for slot in (each for each in stored if each in tables):
            for table, rows, new in zip(tables[slot], self._rows, self._tensors[slot], strict=True):
                table.index_copy_(0, rows, new)
        self._tensors |= tables

    def release(self) -> None:
        super().release()
        self._rows = ()
