"""Everything around a rule, written once: unscaling, clipping, maximize, averaging and number formats."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import float64, int32

from stepfuse.graph.hyperparameters import Hyperparameters
from stepfuse.graph.nodes import GRAD, PARAM, Level, Node, node
from stepfuse.graph.rule import Count, NonNegative, Rule, Signed, State
from stepfuse.graph.stages import GRAD_SQUARES, Program, program
from stepfuse.graph.tracing import Weight, level_of, trace
from stepfuse.graph.values import Value, bitcast, cast
from stepfuse.graph.vocabulary import floor, lerp, minimum, sqrt, square_sum, where
from stepfuse.storage.choice import state_dtype, state_format, weight_format, working_dtype
from stepfuse.storage.formats import Blocks, Plain
from stepfuse.storage.rounding import Noise, flush_subnormal

EMA, EMA_STEP, ROUNDING_STEP = "ema", "ema_step", "rounding_step"
# A setting of the functional forms: how often the first parameter has been written to.
VERSION = "<version>"
GRAD_SCALE, FOUND_INF = "grad_scale", "found_inf"

Choices = tuple[tuple[str, Hashable], ...]


class Form(NamedTuple):
    """What a program depends on in a parameter. Complex dtypes appear as their real parts."""

    weight: torch.dtype
    grad: torch.dtype
    scalars: torch.dtype
    is_matrix: bool
    codable: bool  # its rows suit 8-bit blocks
    scaled: bool  # a GradScaler hands over its scale and verdict
    # The dtype of each state tensor where the caller owns the state, as in the functional forms.
    given: tuple[tuple[str, torch.dtype], ...] | None


class Entry(NamedTuple):
    """An entry of a parameter's state."""

    format: Plain
    kind: State


@dataclass(frozen=True, eq=False)
class Update:
    """The programs that step a parameter, and the state that they need."""

    main: Program
    entries: Mapping[str, Entry] = field(default_factory=dict)
    weight: Plain | None = None
    # Whether a sparse gradient changes only its stored entries. If not, it is made dense.
    lazy: bool = False
    # The average moves even where `main` does not go: `seed` runs before a sparse walk, `follow` after it, and
    # `follow` alone where there is no gradient.
    seed: Program | None = None
    follow: Program | None = None
    # Counts that the rule reads, so that a checkpoint must hold them.
    counts_read: frozenset[str] = frozenset()


def shared(name: str) -> Value:
    """A number that is the same for every tensor of a step."""
    return Value(node("shared", (), float64, Level.TENSOR, name))


def clip_factor(max_norm: Value, total_norm: Value) -> Value:
    return minimum(max_norm / (total_norm + 1e-6), 1.0)


@cache
def build_update(rule: Rule, choices: Choices, form: Form, sparse: bool) -> Update:
    return _Builder(rule, choices, form).build(sparse)


class _Builder:
    def __init__(self, rule: Rule, choices: Choices, form: Form) -> None:
        self.rule, self.form = rule, form
        self.choices = dict(choices)
        self.hp = Hyperparameters(self.choices)
        self.working = working_dtype(form.weight)
        self.given = None if form.given is None else dict(form.given)
        self.count_name = next((name for name, kind in rule.state.items() if isinstance(kind, Count)), None)
        self.entries: dict[str, Entry] = {}
        self.stores: dict[Node, Node] = {}
        self.noise: Noise | None = None
        self.stored_grad = cast(Plain(GRAD, form.grad).decode(), self.working)

    def build(self, sparse: bool) -> Update:
        hp, form = self.hp, self.form
        # Autograd cannot see through bit operations, so differentiable steps round to nearest.
        weight = Plain(PARAM, form.weight) if hp.differentiable else weight_format(form.weight, hp.master_bits)
        old = weight.decode()
        grad, active, grad_squares = self.gradient()
        new, assigned = trace(self.rule, Weight(old, form.is_matrix), grad, self.load, hp)

        counts_read = frozenset(name for name, entry in self.entries.items() if isinstance(entry.kind, Count))
        for name, kind in self.rule.state.items():
            if isinstance(kind, Count) and (name in counts_read or not kind.optional):
                assigned[name] = self.load(name)
        for name, value in assigned.items():
            stored = self.entries[name].format
            flushes = stored.level is Level.ELEMENT and not (hp.differentiable or isinstance(stored, Blocks))
            self.store(stored, flush_subnormal(value) if flushes else value)
        self.store(weight, new)

        bare = program(self.stores, active.node, grad_squares)
        own_sums = {each for stage in program(self.stores, active.node).stages for each in stage.sums}
        spreads = any(isinstance(kind, Signed) and kind.dense for _, kind in self.entries.values())
        lazy = not (own_sums or bare.scratch or spreads)
        ordered = {name: self.entries[name] for name in (*self.rule.state, *self.entries) if name in self.entries}
        for remainder in weight.slots[1:]:
            ordered[remainder.attr] = Entry(Plain(remainder.attr, remainder.dtype), Signed(optional=True))
        if hp.ema_decay is None:
            return Update(bare, ordered, weight, lazy, counts_read=counts_read)

        average, count = Plain(EMA, self.working), Plain(EMA_STEP, float64, Level.TENSOR)
        ordered[EMA], ordered[EMA_STEP] = Entry(average, Signed(optional=True)), Entry(count, Count(optional=True))
        unseeded, advanced = count.decode() == 0, (floor(count.decode()) + 1).node

        def towards(start: Value, end: Value) -> dict[Node, Node]:
            return {average.slots[0]: lerp(start, end, 1 - hp.ema_decay).node, count.slots[0]: advanced}

        if sparse and lazy:
            # A count of one half marks an average that is seeded and has not moved yet.
            seeding = {average.slots[0]: old.node, count.slots[0]: cast(0.5, float64).node}
            main, seed = bare, program(seeding, (active & unseeded).node)
        else:
            averaged = towards(where(unseeded, old, average.decode()), new)
            main, seed = program(self.stores | averaged, active.node, grad_squares), None
        follow = program(towards(average.decode(), old), (active & ~unseeded).node)
        return Update(main, ordered, weight, lazy, seed, follow, counts_read)

    def gradient(self) -> tuple[Value, Value, Node | None]:
        """The gradient as the rule sees it, whether the step happens, and this tensor's part of the global norm."""
        grad, active, squares = self.stored_grad, cast(True, torch.bool), None
        factor: Value | float = 1.0
        if self.form.scaled:
            factor, active = 1 / shared(GRAD_SCALE), shared(FOUND_INF) == 0
        if self.hp.max_grad_norm is not None:
            squares = square_sum(grad).node
            total_norm = sqrt(shared(GRAD_SQUARES)) * factor
            factor = clip_factor(self.hp.max_grad_norm, total_norm) * factor
            active = active & (total_norm < float("inf"))
        if isinstance(factor, Value):
            grad = grad * factor
        return -grad if self.hp.maximize else grad, active, squares

    def format_of(self, name: str, kind: State) -> Plain:
        level = level_of(kind)
        if level is Level.TENSOR:
            dtype = self.form.scalars
        elif not isinstance(kind, Signed) or (
            getattr(self.hp, kind.exact) if isinstance(kind.exact, str) else kind.exact
        ):
            dtype = self.working
        else:
            dtype = state_dtype(self.form.weight, self.hp.state_dtype, self.form.codable)
        dtype = (self.given or {}).get(name, dtype)
        if level is not Level.ELEMENT or self.hp.differentiable:
            return Plain(name, dtype, level)
        return state_format(name, dtype, signed=not isinstance(kind, NonNegative))

    def load(self, name: str) -> Value:
        kind = self.rule.state[name]
        stored = self.entries.setdefault(name, Entry(self.format_of(name, kind), kind)).format
        value = cast(stored.decode(), float64 if stored.level is Level.TENSOR else self.working)
        if isinstance(kind, Count):
            return value + 1
        if kind.initial == "lr" and self.count_name and self.given is None:
            # State may be allocated before a scheduler sets the first step's rate.
            return where(self.load(self.count_name) == 1, self.hp.lr, value)
        return value

    def store(self, stored: Plain, value: Value) -> None:
        for target, encoded in zip(stored.slots, stored.encode(value, self.draw), strict=True):
            self.stores[target] = encoded.node

    def draw(self) -> Value:
        self.noise = self.noise or Noise(self.noise_count())
        return self.noise.draw()

    def noise_count(self) -> Value:
        if self.given is not None and (not self.count_name or self.rule.state[self.count_name].optional):
            # There is nowhere to keep a count, so what changes from step to step stands in for it.
            return bitcast(cast(self.stored_grad, torch.float32), int32) + cast(getattr(self.hp, VERSION), int32)
        if self.count_name and self.count_name in self.entries:
            return self.load(self.count_name)
        count = Plain(ROUNDING_STEP, self.form.scalars, Level.TENSOR)
        self.entries[ROUNDING_STEP] = Entry(count, Count(optional=True))
        advanced = cast(count.decode(), float64) + 1
        self.store(count, advanced)
        return advanced
