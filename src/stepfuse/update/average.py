"""The exponential average of the weights."""

from __future__ import annotations

import math
from typing import Any

import torch

from stepfuse.graph.nodes import Node
from stepfuse.graph.rule import Signed
from stepfuse.graph.values import Value, cast
from stepfuse.graph.vocabulary import floor, lerp, minimum, where
from stepfuse.storage.formats import Plain
from stepfuse.update.start import Start
from stepfuse.update.update import StateEntry

EMA, EMA_STEP = "ema", "ema_step"
# The count of an average that has its first value and has not moved yet.
_SEEDED = 0.5


class Average:
    """Its methods return the stores of a program. `weight` is the master weight as that program finds it."""

    def __init__(self, weight: Value, hp: Any, can_move: Value) -> None:
        self._weight, self._hp = weight, hp
        self._value, self.start = Plain(EMA, weight.node.dtype), Start(EMA, EMA_STEP, can_move)
        self.entries = {EMA: StateEntry(self._value, Signed(optional=True)), EMA_STEP: self.start.entry}

    def seed(self) -> dict[Node, Node]:
        return self._stores(self._weight, cast(_SEEDED, torch.float64))

    def _filled(self) -> Value:
        """Code that resets or grows all of the state fills the average with zeros. Those start again too."""
        old = self._value.decode()
        return old + self._weight * (old == where(self._hp.ema_decay < 1, 0.0, math.nan))

    def ahead_of_a_change(self) -> dict[Node, Node]:
        """For a program that changes the weight before `move_to`: a true zero must not then look like a gap."""
        filled = self._filled()
        return {self._value.slots[0]: (filled + (filled == 0) * torch.finfo(self._value.dtype).tiny).node}

    def move_to(self, end: Value) -> dict[Node, Node]:
        t = floor(self.start.count) + 1
        decay = minimum(self._hp.ema_decay, (1 + t) / (10 + t)) if self._hp.ema_warmup else self._hp.ema_decay
        new = lerp(where(self.start.is_past, self._filled(), self._weight), end, 1 - decay)
        return self._stores(new, self.start.counted(t))

    def _stores(self, value: Value, count: Value) -> dict[Node, Node]:
        return {self._value.slots[0]: value.node, self.start.slot: count.node}
