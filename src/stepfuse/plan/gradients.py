"""The gradients of a plan. They move on nearly every step, and any of them may be missing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfuse.plan.batch import Batch, Member
from stepfuse.plan.held import address_of, picker
from stepfuse.plan.memory import Refusal, check_storage, guard_of, look_of
from stepfuse.plan.recipe import Route
from stepfuse.plan.sparse import densified, entries_of

# A tensor whose storage was freed reports its offset as its address. Addresses this low get the full check.
_LOW_ADDRESS = 1 << 36


def _looks_right(grad: Any, member: Member) -> bool:
    try:
        return look_of(grad) == member.recipe.situation.grad
    except Refusal:
        return False


class Gradients:
    """One choice of the parameters that have a gradient.

    Direct gradients go into a kernel's table as they are, all at once. The others are handled one by one.
    """

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._direct: list[Member] = []
        self.indirect: list[tuple[Batch, int]] = []
        self._columns: list[tuple[np.ndarray, np.ndarray | slice, slice]] = []
        for batch in batches:
            if batch.grad is None:
                continue
            members = batch.members
            direct = [at for at in batch.present if members[at].recipe.route is Route.DIRECT] if batch.tables else []
            if len(direct) < len(batch.present):
                self.indirect += [(batch, at) for at in sorted({*batch.present} - {*direct})]
            if batch.tables and direct:
                rows = slice(None) if len(direct) == len(members) else np.array(direct)
                self._columns.append(
                    (
                        batch.tables.addresses(batch.grad),
                        rows,
                        slice(len(self._direct), len(self._direct) + len(direct)),
                    )
                )
                self._direct += map(members.__getitem__, direct)
        self._pick = picker([member.number for member in self._direct])
        self._guard: Any = None

    def bind(self, grads: Sequence[Any]) -> bool:
        """Point the tables at the direct gradients. Returns False if a gradient is not what the plan expects."""
        direct = self._pick(grads)
        if self._guard is None or not self._guard.check(*direct):
            if not all(map(_looks_right, direct, self._direct)):
                return False
            self._guard = guard_of(direct)
        addresses = list(map(address_of, direct))
        if addresses and min(addresses) < _LOW_ADDRESS:
            for grad, address, member in zip(direct, addresses, self._direct, strict=True):
                if address < _LOW_ADDRESS:
                    check_storage(grad, "its gradient", member.number)
        for column, rows, part in self._columns:
            column[rows] = addresses[part]
        if not self.indirect:
            return True
        members = (batch.members[at] for batch, at in self.indirect)
        return all(_looks_right(grads[member.number], member) for member in members)

    def convert(self, grads: list[Any]) -> list[tuple[Tensor, Tensor]]:
        """Put each indirect gradient into its kernel's form, in `grads` too.

        Returns pairs of original and copy where the program writes to the gradient, as clipping does.
        """
        pairs = []
        for batch, at in self.indirect:
            member = batch.members[at]
            recipe, grad = member.recipe, grads[member.number]
            assert batch.grad is not None
            try:
                if recipe.route is Route.SPARSE:
                    ids, dense = entries_of(grad)
                    batch.runner.attach_entries(at, ids, dense)
                elif recipe.route is Route.DENSIFIED:
                    dense = densified(grad, recipe)
                else:
                    check_storage(dense := grad, "its gradient")
            except Refusal as refusal:
                raise Refusal(refusal.cause, member.number) from None
            if recipe.route is Route.COPIED:
                dense = torch.empty_strided(grad.shape, recipe.strides, dtype=grad.dtype, device=grad.device).copy_(
                    grad
                )
                if batch.grad in batch.program.stores:
                    pairs.append((grad, dense))
            grads[member.number] = dense
            batch.runner.attach(batch.grad, at, dense)
        return pairs
