"""A rule with every rewrite around it, as named programs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from stepfuse.graph.hyperparameters import Fixed, Hyperparameters, Kind, describe
from stepfuse.graph.nodes import GRAD, Level, Node, walk
from stepfuse.graph.rule import STARTED, Count, FromWeight, PerRow, Rule, Shaped, Signed
from stepfuse.graph.stages import REDUCTIONS, Program, program
from stepfuse.graph.tracing import Weight, level_of, trace
from stepfuse.graph.values import RuleError, Value, cast
from stepfuse.graph.vocabulary import where
from stepfuse.options import COMMON, OPTIONS, check_agreement, check_options, dtype_of
from stepfuse.storage.choice import working_dtype
from stepfuse.storage.formats import CODES, REMAINDERS, SCALES, Plain
from stepfuse.update.average import EMA, EMA_STEP, Average
from stepfuse.update.caution import with_caution
from stepfuse.update.formats import BORROWS_STATE, ROUNDING_STEP, Formats
from stepfuse.update.gradient import GRAD_SQUARES, as_the_rule_sees_it, factor_and_verdict
from stepfuse.update.update import Choices, ProgramVariant, Update, UpdateBuilder

_ADDED_KEYS = (EMA, EMA_STEP, ROUNDING_STEP, *REMAINDERS)
_NUMBERS = (Kind.NEGATIVE, Kind.ZERO, Kind.TINY, Kind.POSITIVE)


class RuleBuilder(UpdateBuilder):
    def __init__(self, rule: Rule, defaults: Mapping[str, Any]) -> None:
        self.rule, self.borrows_state = rule, BORROWS_STATE in defaults
        # An option that the constructor gave is in the groups; where it was taken out of one, it is off.
        settings = {**COMMON, **rule.fallbacks, **defaults, **OPTIONS}
        initials = {name: kind.initial for name, kind in rule.group_state.items()}
        self.fallbacks = settings | {k: settings.get(v) if isinstance(v, str) else v for k, v in initials.items()}
        scalars = (name for name, kind in rule.state.items() if level_of(kind) is Level.TENSOR)
        self.scalar_keys = (*(name for name in scalars if name not in rule.group_state), ROUNDING_STEP)
        starts = (name + STARTED for name, kind in rule.state.items() if isinstance(kind, FromWeight))
        self._fixed = {key for kind in rule.state.values() if isinstance(kind, Shaped) for key in kind.hyperparameters}
        self._added_keys = {*_ADDED_KEYS, *starts}

    def describe(self, key: str, value: Any) -> Hashable:
        if key in self.rule.group_state:  # it changes on every step, and selects nothing
            if type(value) is not float and describe(value) not in _NUMBERS:
                raise ValueError(f"{key} is state that a group holds, and must be a number, not {value!r}")
            return Kind.TINY
        if key in self._fixed:
            if not isinstance(value, int | float | str | None | np.number):
                raise ValueError(f"{key} decides the shape of state, and must be a number or a string, not {value!r}")
            return Fixed(value)
        if key not in COMMON:
            return describe(value)
        check_options({key: value})
        if key == "differentiable":
            return bool(value)
        return value if key == "master_bits" else dtype_of(value) if key == "state_dtype" else describe(value)

    def check_together(self, groups: Sequence[Mapping[str, Any]]) -> None:
        check_agreement(groups)

    def is_added(self, key: Hashable) -> bool:
        """Whether this is a key of the state that our options add to any rule's."""
        return key in self._added_keys

    def is_foreign(self, key: Hashable) -> bool:
        """Whether no setting would make this key part of the state."""
        name = key.removesuffix(CODES).removesuffix(SCALES) if isinstance(key, str) else key
        return name not in self.rule.state and name not in self._added_keys

    def build(self, choices: Choices, variant: ProgramVariant) -> Update:
        return (_build if variant.occasion.action == "step" else _build_action)(self.rule, choices, variant)


@cache
def _build(rule: Rule, pairs: Choices, variant: ProgramVariant) -> Update:
    choices = dict(pairs)
    hp, has_grad = Hyperparameters(choices), variant.gradient != "none"
    if not has_grad and hp.ema_decay is None:
        return Update()
    stored_grad = Plain(GRAD, variant.grad_dtype)
    grad = cast(stored_grad.decode(), working_dtype(variant.weight_dtype))
    formats = Formats(rule, choices, hp, variant, grad)
    old = new = formats.weight.decode()
    factor, active = factor_and_verdict(grad, hp, variant.occasion.inputs)
    if has_grad:
        seen = as_the_rule_sees_it(grad, factor, hp)
        asked: set[str] = set()
        rules_hp = Hyperparameters(choices, asked)
        new, assigned = trace(rule, "step", Weight(old, variant.is_matrix), seen, formats.load, rules_hp)
        new = with_caution(old, new, seen, hp, asked)
        formats.finish(new, assigned)
    sparse = variant.gradient == "sparse" and _stays_in_its_rows(formats)

    average = None if hp.ema_decay is None else Average(old, hp, formats.can_move)
    entries = {name: formats.entries[name] for name in (*rule.state, *formats.entries) if name in formats.entries}
    entries |= average.entries if average else {}
    state_slots = (each for entry in entries.values() for each in entry.format.slots)
    slots = (*(stored_grad.slots if has_grad else ()), formats.weight.slots[0], *state_slots)
    can_widen = variant.scalar_dtype is torch.float32 and BORROWS_STATE not in choices
    counts = (entry.format.slots[0] for entry in entries.values() if isinstance(entry.kind, Count))
    narrow_counts = tuple(each for each in counts if can_widen and each.dtype is torch.float32)
    group_nodes = walk(formats.group_stores.values(), lambda each: each.op == "shared")
    totals = tuple(each for each in group_nodes if each.op == "shared" and each.args)
    _, verdict = factor_and_verdict(None, hp, variant.occasion.inputs)

    def step(stores: dict[Node, Node]) -> Program:
        condition = None if active is None else active.node
        return program(slots, stores, condition, sparse=sparse, counts=narrow_counts, reported=totals)

    def beside(stores: dict[Node, Node], condition: Value) -> Program:
        return program(slots, stores, (condition if verdict is None else verdict & condition).node)

    # State that the rule only reads takes the weight in a program of its own, so that later steps do not write it.
    programs = {}
    for name, start in formats.starts.items():
        if (target := entries[name].format.slots[0]) not in formats.stores:
            programs[f"start {name}"] = beside({target: cast(old, target.dtype).node}, start.is_now)
    # The average moves even where the step does not go: outside a sparse gradient's rows, without a gradient,
    # and under the steps of parameters on the same memory.
    if average is None:
        programs["step"] = step(formats.stores)
    elif has_grad and not (sparse or variant.is_tied):
        programs["step"] = step(formats.stores | average.move_to(new))
    else:
        if has_grad:
            programs["seed"] = beside(average.seed(), average.start.is_now)
            programs["step"] = step(formats.stores | average.ahead_of_a_change())
        programs["follow"] = beside(average.move_to(old), average.start.is_past)
    group_stores = {
        name: value if verdict is None else where(verdict, Value(value), formats.load(name)).node
        for name, value in formats.group_stores.items()
    }
    return Update(slots, programs, entries, tuple(key for key in REMAINDERS if key not in entries), group_stores)


@cache
def _build_action(rule: Rule, pairs: Choices, variant: ProgramVariant) -> Update:
    choices, action = dict(pairs), variant.occasion.action
    hp, no_grad = Hyperparameters(choices), cast(0.0, working_dtype(variant.weight_dtype))
    formats = Formats(rule, choices, hp, variant, no_grad)
    formats.finish(*trace(rule, action, Weight(formats.weight.decode(), variant.is_matrix), no_grad, formats.load, hp))
    if formats.group_stores:
        raise RuleError(f"only a step can assign state.{next(iter(formats.group_stores))}, and {action!r} does")
    slots = (formats.weight.slots[0], *(each for entry in formats.entries.values() for each in entry.format.slots))
    return Update(slots, {action: program(slots, formats.stores)}, formats.entries)


def _stays_in_its_rows(formats: Formats) -> bool:
    """Whether the rule leaves alone, and needs nothing of, the rows that a sparse gradient does not name."""
    nodes = walk(
        [*formats.stores, *formats.stores.values(), *formats.group_stores.values()],
        lambda each: each.attr == GRAD_SQUARES,
    )
    reaches_out = any(
        each.op == "whole" or each.level is Level.COLUMN or (each.op in REDUCTIONS and each.level is not Level.ROW)
        for each in nodes
    )
    return not (
        reaches_out or any(isinstance(e.kind, Signed | PerRow) and e.kind.dense for e in formats.entries.values())
    )
