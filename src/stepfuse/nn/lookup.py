"""Pooling rows of tables as one autograd node, whose backward pass leaves the gradients pooled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from stepfuse.backends import choice
from stepfuse.backends.cpu.runner import CpuRunner
from stepfuse.nn.bags import Bags
from stepfuse.nn.pooling import pool
from stepfuse.nn.recycling import memory_like
from stepfuse.nn.tables import Layout
from stepfuse.tensors.meta import is_plain
from stepfuse.tensors.pooled import Entries, SparseIndex, expanded, hand_over

_will_run = torch._C._will_engine_execute_node


def pooled_by_torch(tables: Sequence[Tensor], bags: Bags, weights: Tensor | None, sparse: bool) -> Tensor:
    """torch's operation on each table. `weights` are flat."""
    offsets, mode, outputs = bags.all_offsets(len(tables)), "mean" if bags.is_mean else "sum", []
    for at, (start, stop) in enumerate(pairwise(bags.borders(len(tables)))):
        starts = offsets[at * bags.batch : (at + 1) * bags.batch] - start
        own = None if weights is None else weights[start:stop].to(tables[at].dtype)
        options: dict[str, Any] = dict(mode=mode, sparse=sparse, per_sample_weights=own, padding_idx=bags.padding)
        outputs.append(embedding_bag(bags.ids[start:stop], tables[at], starts, **options))
    return torch.cat(outputs, 1)


def _forward(tables: Sequence[Tensor], layout: Layout, bags: Bags) -> tuple[Tensor, Tensor]:
    """The pooled rows, and each id's bag."""
    first = tables[0]
    if layout.suits_the_kernel and choice.backend_for(first.device, {first.dtype})[0] is CpuRunner:
        if bags.offsets is not None:
            bags.check_ends(len(tables))
        if result := pool(tables, layout, bags):
            return result
    bags.check(tables)
    numbers = torch.arange(bags.batch, dtype=torch.int32, device=first.device).repeat(len(tables))
    sources = numbers.repeat_interleave(bags.all_offsets(len(tables)).diff(), output_size=len(bags.ids))
    return pooled_by_torch([each.detach() for each in tables], bags, bags.weights, sparse=False), sources


def _indexes(bags: Bags, sources: Tensor, tables: int) -> Iterator[SparseIndex]:
    lengths = [stop - start for start, stop in pairwise(bags.borders(tables))]
    weights = [None] * tables if bags.weights is None else bags.weights.split_with_sizes(lengths)
    return map(SparseIndex, bags.ids.split_with_sizes(lengths), sources.split_with_sizes(lengths), weights)


def _by_table(grad: Tensor, widths: list[int], first_table: Tensor) -> Sequence[Tensor]:
    """Contiguous copies, since the caller may reuse `grad`."""
    if widths.count(widths[0]) < len(widths) or torch.is_grad_enabled():
        return [each.clone(memory_format=torch.contiguous_format) for each in grad.split_with_sizes(widths, 1)]
    stack = memory_like(grad, first_table).view(len(widths), grad.shape[0], widths[0])
    return stack.copy_(grad.unflatten(1, stack.shape[::2]).transpose(0, 1)).unbind()


def _entries(bags: Bags, index: SparseIndex, values: Tensor) -> Entries:
    """Drop the padding, and share each bag's gradient among its ids."""
    if bags.padding is not None:
        kept = (index.ids != bags.padding).nonzero()[:, 0]
        index = SparseIndex._make(None if each is None else each.index_select(0, kept) for each in index)
    if bags.is_mean and bags.offsets is None and bags.padding is None:
        values = values / max(len(index.ids) // max(bags.batch, 1), 1)
    elif bags.is_mean and index.sources is not None:
        values = values / index.sources.bincount(minlength=bags.batch).clamp_(min=1)[:, None]
    return index, values


def _handed_over(receiver: Any, table: Tensor, entries: Entries) -> Tensor | None:
    """Put the entries into `table.grad`, or else return the sparse tensor that autograd must carry there.

    The node `receiver` runs either way, and so do the hooks that follow it, such as DDP's.
    """
    if table.is_leaf and not table._backward_hooks:
        try:
            if not _will_run(receiver):
                return None
        except RuntimeError:  # torch.autograd.grad() wants it returned
            return expanded(entries, table.shape)
        if hand_over(table, entries):
            return None
    return expanded(entries, table.shape)


class Lookup(torch.autograd.Function):
    """Takes a layout, the bags, their `per_sample_weights` as the caller gave them, and the tables."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, bags: Bags, weights: Tensor | None, *tables: Tensor) -> Tensor:
        output, sources = _forward(tables, layout, bags)
        ctx.bags, ctx.tables, ctx.widths = bags, tables, layout.widths
        # Only the weights' gradient reads the tables, which may otherwise be stepped before this backward pass.
        ctx.save_for_backward(sources, *((weights, *tables) if ctx.needs_input_grad[2] else ()))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bags, tables, (sources, *saved) = ctx.bags, ctx.tables, ctx.saved_tensors
        indexes = list(_indexes(bags, sources, len(tables)))
        all_values = _by_table(grad, ctx.widths, tables[0])
        for_weights = _weights_gradient(bags, indexes, all_values, *saved) if saved else None
        all_entries: Iterable[Entries] = zip(indexes, all_values, strict=True)
        if bags.is_mean or bags.padding is not None:
            all_entries = map(partial(_entries, bags), indexes, all_values)
        is_watched = torch.is_grad_enabled() or is_in_torch_dispatch_mode() or not is_plain(grad)
        for_tables = [
            receiver and (expanded(entries, table.shape) if is_watched else _handed_over(receiver, table, entries))
            for (receiver, _), table, entries in zip(
                ctx.next_functions[-len(tables) :], tables, all_entries, strict=True
            )
        ]
        return None, None, for_weights, *for_tables


def _weights_gradient(
    bags: Bags, indexes: Sequence[SparseIndex], all_values: Sequence[Tensor], weights: Tensor, *tables: Tensor
) -> Tensor:
    """The product of each id's row with its bag's gradient."""
    products, padding = (
        torch.ops.aten._embedding_bag_per_sample_weights_backward,
        -1 if bags.padding is None else bags.padding,
    )
    parts = [
        products(values, table, ids, ids[:0], sources.long(), 0, padding)
        for (ids, sources, _), values, table in zip(indexes, all_values, tables, strict=True)
        if sources is not None and len(ids)
    ]
    return torch.cat(parts).view(weights.shape) if parts else torch.zeros_like(weights)
