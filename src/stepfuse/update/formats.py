"""A rule's weight and state in their number formats: decoded on load, and rounded on store."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import float64, int32

from stepfuse.graph.hyperparameters import Kind
from stepfuse.graph.nodes import COUNT_LIMIT, PARAM, Level, Node, node
from stepfuse.graph.rule import STARTED, Count, FromWeight, PerGroup, Rule, Shaped, Signed, State
from stepfuse.graph.tracing import level_of
from stepfuse.graph.values import Value, bitcast, cast
from stepfuse.graph.vocabulary import is_first, shared, where
from stepfuse.storage.choice import state_dtype, state_format, weight_format, working_dtype
from stepfuse.storage.formats import Nearest, Plain
from stepfuse.storage.rounding import Noise
from stepfuse.update.start import Start
from stepfuse.update.update import ProgramVariant, StateEntry

ROUNDING_STEP = "rounding_step"
# A setting of torch's functional forms, and a shared number: how often their first parameter has been written to.
BORROWS_STATE, VERSION = "<borrows state>", "version"


class Formats:
    """Collects the entries that one trace of a rule loads, and the stores that it makes."""

    def __init__(
        self, rule: Rule, choices: Mapping[str, Hashable], hp: Any, variant: ProgramVariant, grad: Value
    ) -> None:
        self._rule, self._choices, self._hp, self._variant, self._grad = rule, choices, hp, variant, grad
        self._borrows_state = BORROWS_STATE in choices
        self._count = next((name for name, kind in rule.state.items() if isinstance(kind, Count)), None)
        self._noise: Noise | None = None
        self._is_step = variant.occasion.action == "step"
        self.can_move = hp.lr != 0 if isinstance(choices.get("lr"), Kind) else cast(True, torch.bool)
        self.starts: dict[str, Start] = {}
        self.stores: dict[Node, Node] = {}
        self.group_stores: dict[str, Node] = {}
        # Autograd cannot see through bit operations, so differentiable steps round to nearest.
        dtype = variant.weight_dtype
        self.weight = Plain(PARAM, dtype) if hp.differentiable else weight_format(dtype, hp.master_bits)
        self.entries = {
            each.attr: StateEntry(Plain(each.attr, each.dtype), Signed(optional=True)) for each in self.weight.slots[1:]
        }

    def _is_on(self, switch: bool | str) -> bool:
        return bool(getattr(self._hp, switch)) if isinstance(switch, str) else switch

    def _format_of(self, name: str, kind: State) -> Plain:
        hp, variant, level = self._hp, self._variant, level_of(kind)
        if isinstance(kind, Signed) and variant.is_matrix and self._is_on(kind.per_slice):
            return Plain(name, working_dtype(variant.weight_dtype), Level.ROW)
        if level is Level.SHAPED:
            return Plain(name, working_dtype(variant.weight_dtype), level)
        if level is Level.TENSOR:
            dtype = variant.scalar_dtype
        elif not isinstance(kind, Signed) or self._is_on(kind.exact):
            dtype = working_dtype(variant.weight_dtype)
        else:
            dtype = state_dtype(variant.weight_dtype, hp.state_dtype, variant.codable)
        dtype = dict(variant.placed).get(name, dtype)
        if hp.differentiable or not isinstance(kind, Signed):
            return (Plain if hp.differentiable or dtype.itemsize >= 4 else Nearest)(name, dtype, level)
        flushes = self._choices.get(kind.flush) is Kind.POSITIVE if isinstance(kind.flush, str) else kind.flush
        return state_format(name, dtype, kind, flushes)

    def load(self, name: str) -> Value:
        kind = self._rule.state[name]
        if isinstance(kind, PerGroup):
            return Value(node("number", (), float64, Level.TENSOR, (name, None)))
        if isinstance(kind.initial, str) and not self._borrows_state:
            self._rule.check_initial(name, self._choices)
        if name == self._count and any(each.initial == "lr" for each in self._rule.state.values()):
            kind = replace(kind, initial=-0.0)
        shaping = tuple(getattr(self._hp, key) for key in kind.hyperparameters) if isinstance(kind, Shaped) else ()
        entry = StateEntry(self._format_of(name, kind), kind, kind.optional, True, shaping=shaping)
        stored = self.entries.setdefault(name, entry).format
        value = cast(stored.decode(), float64 if stored.level is Level.TENSOR else self._grad.node.dtype)
        if isinstance(kind, Count):
            return value + 1 if self._is_step else value
        if isinstance(kind, FromWeight):
            start = self.starts.setdefault(name, Start(name, name + STARTED, self.can_move))
            self.entries[start.key] = start.entry
            return where(start.is_past, value, self.weight.decode())
        if kind.initial == "lr" and self._count and self._is_step and not self._borrows_state:
            # State may be allocated before a scheduler sets the first step's rate.
            return where(is_first(self.load(self._count)), self._hp.lr, value)
        return value

    def finish(self, weight: Value, assigned: Mapping[str, Value]) -> None:
        """Advance the counts, and store all that the rule has assigned."""
        assigned, read = dict(assigned), dict(self.entries)
        buffers = tuple(name for name, entry in read.items() if entry.is_declared and isinstance(entry.kind, Signed))
        for name, kind in self._rule.state.items() if self._is_step else ():
            if isinstance(kind, Count) and (name in read or not (kind.optional or kind.only_if_read)):
                assigned[name] = self.load(name)
                may_lack, dates = kind.optional or name not in read, buffers if kind.optional else ()
                self.entries[name] = self.entries[name]._replace(may_lack=may_lack, dates=dates)
        for name, value in assigned.items():
            if name in self._rule.group_state:
                self.group_stores[name] = value.node
            else:
                self._store(self.entries[name].format, value)
        if self._is_step:
            self.stores |= {start.slot: start.counted(1.0).node for start in self.starts.values()}
        self._store(self.weight, weight)

    def _store(self, stored: Plain, value: Value) -> None:
        # Only steps add up, so any other action rounds to nearest.
        parts = stored.encode(value, self._draw) if self._is_step else stored.encode(value)
        for target, encoded in zip(stored.slots, parts, strict=True):
            self.stores[target] = encoded.node

    def _draw(self) -> Value:
        self._noise = self._noise or Noise(self._noise_count())
        return self._noise.draw()

    def _noise_count(self) -> Value:
        if self._borrows_state:
            version = shared(VERSION)
            kind = self._rule.state.get(self._count or "")
            if not (self._count and isinstance(kind, Count)) or kind.optional or kind.only_if_read:
                # There is nowhere to keep a count, so what changes from step to step stands in for it.
                return bitcast(cast(self._grad, torch.float32), int32) + cast(version, int32)
            count = self.load(self._count)
            # A float32 count of the caller's stops, and cannot be widened.
            stops = self.entries[self._count].format.dtype is torch.float32
            return where(count > COUNT_LIMIT, count + version, count) if stops else count
        if self._count and self._count in self.entries:
            return self.load(self._count)
        stored = Plain(ROUNDING_STEP, self._variant.scalar_dtype, Level.TENSOR)
        self.entries[ROUNDING_STEP] = StateEntry(stored, Count(optional=True))
        advanced = cast(stored.decode(), float64) + 1
        self._store(stored, advanced)
        return advanced
