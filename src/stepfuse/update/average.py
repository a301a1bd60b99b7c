"""The exponential average of the weights."""

from __future__ import annotations

import math
from typing import Any

import torch

from stepfuse.graph.nodes import Level, Node
from stepfuse.graph.rule import Count, Signed
from stepfuse.graph.values import Value, cast
from stepfuse.graph.vocabulary import floor, lerp, minimum, where
from stepfuse.storage.formats import Plain
from stepfuse.update.update import Entry

EMA, EMA_STEP = "ema", "ema_step"
# The count of an average that has its first value and has not moved yet.
_SEEDED = 0.5


class Average:
    """Its methods return the stores of a program. `weight` is the master weight as that program finds it."""

    def __init__(self, weight: Value, hp: Any, can_move: Value) -> None:
        """The average starts at the first step that `can_move` the weight: checkpoint tools step before they load."""
        self._weight, self._hp = weight, hp
        self._value, self._count = Plain(EMA, weight.node.dtype), Plain(EMA_STEP, torch.float64, Level.TENSOR)
        self.entries = {
            EMA: Entry(self._value, Signed(optional=True)),
            EMA_STEP: Entry(self._count, Count(optional=True), dates=(EMA,)),
        }
        self.has_started = self._count.decode() != 0
        self.starts_now = ~self.has_started & can_move

    def seed(self) -> dict[Node, Node]:
        return self._stores(self._weight, cast(_SEEDED, torch.float64))

    def move_to(self, end: Value) -> dict[Node, Node]:
        t, old = floor(self._count.decode()) + 1, self._value.decode()
        decay = minimum(self._hp.ema_decay, (1 + t) / (10 + t)) if self._hp.ema_warmup else self._hp.ema_decay
        # Code that resets or grows all of the state fills the average with zeros. Those start again too.
        is_blank = ~self.has_started | (old == where(decay < 1, 0.0, math.nan))
        new = lerp(where(is_blank, self._weight, old), end, 1 - decay)
        return self._stores(new, where(self.has_started | self.starts_now, t, 0.0))

    def _stores(self, value: Value, count: Value) -> dict[Node, Node]:
        return {self._value.slots[0]: value.node, self._count.slots[0]: count.node}
