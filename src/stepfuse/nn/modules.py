"""The modules: checking their arguments, and leaving to torch what has no pooled form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepfuse.nn.bags import ID_DTYPES, BadBags, Bags, snapshot
from stepfuse.nn.lookup import Lookup, pooled_by_torch
from stepfuse.nn.tables import is_observed, layout_of
from stepfuse.tensors.memory import prefer_huge_pages


def _mismatch(table: Tensor, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str) -> str | None:
    """What is wrong with the arguments, apart from their values and dimensions."""
    for name, each in (("ids", ids), ("offsets", offsets), ("per_sample_weights", weights)):
        if each is not None and each.device != table.device:
            return f"{name} are on {each.device}, and the table is on {table.device}"
        if each is not None and each is not weights and each.dtype not in ID_DTYPES:
            return f"{name} must be int64 or int32, not {each.dtype}"
    if weights is not None and mode != "sum":
        return 'per_sample_weights need mode="sum"'
    if weights is not None and (weights.shape != ids.shape or weights.dtype is not table.dtype):
        given = f"{tuple(weights.shape)} and {weights.dtype}"
        return f"per_sample_weights must have the ids' shape and the table's dtype, not {given}"
    return None


def _bags(
    batch: int, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, padding: int | None, label: str
) -> Bags:
    own_offsets = None if offsets is None else snapshot(offsets, torch.int64)
    own_weights = None if weights is None else snapshot(weights, torch.float64)
    return Bags(batch, snapshot(ids, torch.int64), own_offsets, own_weights, mode == "mean", padding, label)


def _weight_of(module: Any) -> Tensor:
    weight = module._parameters.get("weight")  # faster than a module's `__getattr__`
    return module.weight if weight is None else weight


class EmbeddingBag(torch.nn.EmbeddingBag):
    """As `torch.nn.EmbeddingBag`. With `sparse=True`, the gradient of a sum or mean reaches `step()` pooled."""

    def reset_parameters(self) -> None:
        prefer_huge_pages(self.weight)  # before its pages are first touched
        super().reset_parameters()

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        # A compiler gets torch's operation, which keeps its graph whole. Checking ids would make a GPU wait.
        if not torch.compiler.is_compiling() and (self.sparse or self.weight.is_cpu):
            output = self._pooled(input, offsets, per_sample_weights)
            if output is not None:
                return output
        return super().forward(input, offsets, per_sample_weights)

    def __prepare_scriptable__(self) -> torch.nn.EmbeddingBag:
        """TorchScript gets torch's module, on the same weight."""
        plain = torch.nn.EmbeddingBag.__new__(torch.nn.EmbeddingBag)
        vars(plain).update(vars(self))
        return plain

    def _pooled(self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor | None:
        """None for the calls that are torch's to serve, or to refuse."""
        table, padding = self.weight, self.padding_idx
        layout = None if is_observed(ids, offsets, weights) else layout_of(self, [table])
        if layout is None or _mismatch(table, ids, offsets, weights, self.mode):
            return None
        if ids.dim() == 2 and offsets is None and ids.numel():
            batch = len(ids)
        elif ids.dim() == 1 and offsets is not None and offsets.dim() == 1 and len(offsets) > self.include_last_offset:
            if not self.include_last_offset:
                offsets = torch.nn.functional.pad(offsets, (0, 1), value=len(ids))
            elif 0 <= offsets[-1] < len(ids):  # torch's paths disagree on the ids beyond it
                return None
            batch = len(offsets) - 1
        else:
            return None
        bags = _bags(batch, ids, offsets, weights, self.mode, padding, "EmbeddingBag({}, {})".format(*table.shape))
        has_pooled_form = (
            self.sparse and self.mode in ("sum", "mean") and self.max_norm is None and not self.scale_grad_by_freq
        )
        if has_pooled_form and (padding is None or 0 <= padding < len(table)):
            return Lookup.apply(layout, bags, weights, table)
        bags.check([table])
        return None


class EmbeddingBags(torch.nn.Module):
    """Many tables with sparse gradients, looked up in one call.

    Args:
        sizes: the rows and width of each table. Table i is `tables[i].weight`.
        mode: "sum" or "mean".
    """

    def __init__(
        self,
        sizes: Iterable[tuple[int, int]],
        mode: str = "sum",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if mode not in ("sum", "mean"):
            raise ValueError(f'mode must be "sum" or "mean", not {mode!r}')
        sizes = list(sizes)
        if not sizes or any(len(size) != 2 or min(size) < 1 for size in sizes):
            raise ValueError(f"sizes must have a positive (rows, width) for each of one or more tables, not {sizes}")
        self.mode = mode
        # DDP expects sparse gradients only of torch's embedding modules and their subclasses.
        self.tables = torch.nn.ModuleList(
            EmbeddingBag(rows, width, mode=mode, sparse=True, device=device, dtype=dtype) for rows, width in sizes
        )

    @torch.compiler.disable
    def forward(self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Returns (batch, sum of widths).

        Args:
            ids: of shape (tables, batch, bag), or flat, table after table.
            offsets: for flat ids, where each of the tables * batch bags starts, and then the number of ids.
            per_sample_weights: a factor for each id.
        """
        tables: list[Tensor] = list(map(_weight_of, self.tables))
        count, first, weights = len(tables), tables[0], per_sample_weights
        if cause := _mismatch(first, ids, offsets, weights, self.mode):
            raise BadBags(cause)
        if offsets is None and ids.dim() == 3 and len(ids) == count:
            batch = ids.shape[1]
        elif (
            offsets is not None and ids.dim() == offsets.dim() == 1 and len(offsets) and (len(offsets) - 1) % count == 0
        ):
            batch = (len(offsets) - 1) // count
        else:
            given = f"ids of shape {tuple(ids.shape)}" + (
                "" if offsets is None else f" with offsets of {tuple(offsets.shape)}"
            )
            raise BadBags(
                f"expected ids of shape ({count}, batch, bag), or flat with {count} * batch + 1 offsets, not {given}"
            )
        bags = _bags(batch, ids, offsets, weights, self.mode, None, "table {}")
        if not batch and len(bags.ids):
            raise BadBags(f"the offsets describe no bag, but there are {len(bags.ids)} ids")
        if not is_observed(ids, offsets, weights) and (layout := layout_of(self, tables)):
            return Lookup.apply(layout, bags, weights, *tables)
        if not is_observed(ids, offsets, weights, *tables):
            bags.check(tables)
        return pooled_by_torch(tables, bags, None if weights is None else weights.flatten(), sparse=True)
