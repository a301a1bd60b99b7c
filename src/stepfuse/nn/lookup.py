"""Pooling rows of tables as one autograd node, whose backward pass leaves the gradients pooled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from stepfuse.backends import choice
from stepfuse.backends.cpu.pooling import pool
from stepfuse.nn.bags import Bags
from stepfuse.tensors.memory import ADDRESSABLE, prefer_huge_pages
from stepfuse.tensors.meta import is_plain
from stepfuse.tensors.pooled import Entries, PooledGradient, SparseIndex, expanded

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def is_observed(*tensors: Tensor | None) -> bool:
    """Whether something must see torch's own operations on these tensors, or their values cannot be read."""
    return (
        is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or not all(each is None or _is_ordinary(each) for each in tensors)
    )


def _is_ordinary(tensor: Any) -> bool:
    is_usual = type(tensor) is torch.nn.Parameter or (isinstance(tensor, Tensor) and is_plain(tensor))
    return is_usual and not (tensor.is_meta or tensor.is_nested) and tensor.layout is torch.strided


def can_pool(table: Tensor) -> bool:
    return table.dtype in _DTYPES and table.device.type in ADDRESSABLE and table.dim() == 2 and table.numel() > 0


def pooled_by_torch(tables: Sequence[Tensor], bags: Bags, weights: Tensor | None, sparse: bool) -> Tensor:
    """torch's operation on each table. `weights` are flat."""
    offsets, mode, outputs = bags.all_offsets(len(tables)), "mean" if bags.is_mean else "sum", []
    for at, (start, stop) in enumerate(pairwise(bags.borders(len(tables)))):
        starts = offsets[at * bags.batch : (at + 1) * bags.batch] - start
        own = None if weights is None else weights[start:stop].to(tables[at].dtype)
        options: dict[str, Any] = dict(mode=mode, sparse=sparse, per_sample_weights=own, padding_idx=bags.padding)
        outputs.append(embedding_bag(bags.ids[start:stop], tables[at], starts, **options))
    return torch.cat(outputs, 1)


def _suits_the_kernel(table: Tensor) -> bool:
    """Whether its rows lie one after the other, in memory that is still there."""
    end = table.storage_offset() * table.itemsize + table.nbytes
    return table.is_contiguous() and table.untyped_storage().nbytes() >= end and not table.is_neg()


def _forward(tables: Sequence[Tensor], bags: Bags) -> tuple[Tensor, Tensor]:
    """The pooled rows, and each id's bag."""
    first = tables[0]
    has_kernel = first.is_cpu and choice.backend_for(first.device, {first.dtype})[0].name == "cpu"
    if has_kernel and all(map(_suits_the_kernel, tables)):
        if bags.offsets is not None:
            bags.check_ends(len(tables))
        if result := pool(tables, bags.batch, bags.ids, bags.offsets, bags.weights, bags.padding, bags.is_mean):
            return result
    bags.check(tables)
    numbers = torch.arange(bags.batch, dtype=torch.int32, device=first.device).repeat(len(tables))
    sources = numbers.repeat_interleave(bags.all_offsets(len(tables)).diff(), output_size=len(bags.ids))
    return pooled_by_torch([each.detach() for each in tables], bags, bags.weights, sparse=False), sources


def _indexes(bags: Bags, sources: Tensor, tables: int) -> Iterator[SparseIndex]:
    lengths = [stop - start for start, stop in pairwise(bags.borders(tables))]
    weights = [None] * tables if bags.weights is None else bags.weights.split_with_sizes(lengths)
    return map(SparseIndex, bags.ids.split_with_sizes(lengths), sources.split_with_sizes(lengths), weights)


def _by_table(grad: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """Contiguous copies, since the caller may reuse `grad`."""
    if widths.count(widths[0]) < len(widths):
        return [each.clone(memory_format=torch.contiguous_format) for each in grad.split_with_sizes(widths, 1)]
    prefer_huge_pages(stack := grad.new_empty(len(widths), grad.shape[0], widths[0]))
    return stack.copy_(grad.unflatten(1, (len(widths), widths[0])).transpose(0, 1)).unbind()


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
    if table.is_leaf and not (table._backward_hooks or torch.is_grad_enabled() or is_in_torch_dispatch_mode()):
        try:
            if not torch._C._will_engine_execute_node(receiver):  # type: ignore[attr-defined]
                return None
        except RuntimeError:  # torch.autograd.grad() wants it returned
            return expanded(entries, table.shape)
        grad = table.grad
        if (
            grad is None
            and table.grad_dtype is table.dtype is entries[1].dtype
            and table.shape[1] == entries[1].shape[1]
        ):
            table.grad = PooledGradient.of(table, entries)
            return None
        if type(grad) is PooledGradient and grad.is_pooled:
            grad.accumulate(entries)
            return None
    return expanded(entries, table.shape)


class Lookup(torch.autograd.Function):
    """Takes the bags, their `per_sample_weights` as the caller gave them, and tables of one dtype on one device."""

    @staticmethod
    def forward(ctx: Any, bags: Bags, weights: Tensor | None, *tables: Tensor) -> Tensor:
        output, sources = _forward(tables, bags)
        ctx.bags, ctx.tables = bags, tables
        ctx.widths = [each.shape[1] for each in tables]
        # Only the weights' gradient reads the tables, which may otherwise be stepped before this backward pass.
        ctx.save_for_backward(sources, *((weights, *tables) if ctx.needs_input_grad[1] else ()))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        bags, tables, (sources, *saved) = ctx.bags, ctx.tables, ctx.saved_tensors
        indexes = list(_indexes(bags, sources, len(tables)))
        all_values = _by_table(grad, ctx.widths)
        for_weights = _weights_gradient(bags, indexes, all_values, *saved) if saved else None
        receivers = ctx.next_functions[-len(tables) :]
        for_tables = [
            None if receiver is None else _handed_over(receiver, table, _entries(bags, index, values))
            for (receiver, _), table, index, values in zip(receivers, tables, indexes, all_values, strict=True)
        ]
        return None, for_weights, *for_tables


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
