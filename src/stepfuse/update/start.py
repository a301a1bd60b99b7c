"""State that starts from the weight."""

from __future__ import annotations

import torch

from stepfuse.graph.nodes import Level
from stepfuse.graph.rule import Count
from stepfuse.graph.values import Value
from stepfuse.graph.vocabulary import where
from stepfuse.storage.formats import Plain
from stepfuse.update.update import StateEntry


class Start:
    """A count, stored under `key`, that is zero until the entry `name` has taken the weight.

    That happens at the first step that `can_move` the weight, since checkpoint tools step before they load.
    """

    def __init__(self, name: str, key: str, can_move: Value) -> None:
        stored = Plain(key, torch.float64, Level.TENSOR)
        self.key, self.slot, self.count = key, stored.slots[0], stored.decode()
        self.entry = StateEntry(stored, Count(optional=True), dates=(name,))
        self.is_past = self.count != 0
        self.is_now = ~self.is_past & can_move

    def counted(self, count: Value | float) -> Value:
        """What a step stores as the count."""
        return where(self.is_past | self.is_now, count, 0.0)
