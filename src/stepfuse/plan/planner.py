"""Finding the schedule for a step. All that it keeps between steps is a guess, which the next step checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_tracing, _set_grad_enabled, is_grad_enabled
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from stepfuse.backends.runner import CountsFull, Number
from stepfuse.graph.nodes import COUNT_LIMIT
from stepfuse.plan.batch import Lists, TensorFetcher
from stepfuse.plan.exchange import Exchange
from stepfuse.plan.param_plan import ParamPlan
from stepfuse.plan.param_planner import ParamPlanner, PlanConditions
from stepfuse.plan.schedule import Bindings, Schedule
from stepfuse.plan.settings import Settings, SettingsReader
from stepfuse.tensors.inference import lasting_tensors
from stepfuse.tensors.meta import Refusal
from stepfuse.tensors.param_state import State
from stepfuse.tensors.shards import is_dtensor
from stepfuse.update.update import Occasion, ProgramVariant, UpdateBuilder

_HAS_DISTRIBUTED = torch.distributed.is_available()
STEP = Occasion()
_NO_EXCHANGE = Exchange({})


class Selection(NamedTuple):
    """The parameters that take part in a step. The lists run in parallel."""

    groups: Sequence[Mapping[str, Any]]
    positions: Sequence[int]  # among the parameters of all groups
    params: Sequence[Tensor]
    grads: Sequence[Any]  # None only under `Settings.visits_idle`
    states: Sequence[State]
    # Takes an index into these lists, and the state that was created or converted for that parameter.
    keep: Callable[[Selection, int, State], None]
    # Names the parameter at a position.
    label: Callable[[Sequence[Mapping[str, Any]], int], str]

    def with_gradients(self) -> Selection:
        for grad in self.grads:
            if grad is None:
                present = [grad is not None for grad in self.grads]
                lists: Any = [list(compress(each, present)) for each in self[1:5]]
                return self._replace(positions=lists[0], params=lists[1], grads=lists[2], states=lists[3])
        return self

    def refused(self, index: int | None, cause: str) -> ValueError:
        return ValueError(f"{self.label(self.groups, self.positions[index or 0])}: {cause}")

    @contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise self.refused(index, refusal.cause) from None


class Planner:
    """Steps one list of parameters. `peers` is the process group among which its plain tensors are divided."""

    def __init__(self, builder: UpdateBuilder, peers: Any = None) -> None:
        self.builder, self._peers = builder, peers
        self.read = SettingsReader(builder).read
        self._param_planner = ParamPlanner(builder, PlanConditions((), (), STEP, False))
        # A step takes its schedule out of here and puts it back at its end, so no exception leaves one half changed.
        self._schedules: dict[tuple[ParamPlanner, int | None], Schedule] = {}
        self._exchange: tuple[ParamPlanner, Exchange] | None = None

    def param_planner(self, settings: Settings, occasion: Occasion = STEP) -> ParamPlanner:
        is_traced = is_in_torch_dispatch_mode() or _is_tracing() or forward_ad._current_level >= 0
        conditions = settings.choices, settings.sizes, occasion, is_traced
        param_planner = self._param_planner
        if conditions != param_planner.conditions:
            self._schedules, self._exchange = {}, None
            param_planner = self._param_planner = ParamPlanner(self.builder, PlanConditions(*conditions), param_planner)
        return param_planner

    @property
    def last_inputs(self) -> tuple[str, ...]:
        return self._param_planner.conditions.occasion.inputs

    def step(
        self,
        settings: Settings,
        selection: Selection,
        inputs: Mapping[str, Number],
        part: int | None = None,
        action: str = "step",
    ) -> Mapping[str, Number]:
        """Returns the step's shared numbers. Callers that step their parameters in several parts number them."""
        param_planner = self.param_planner(
            settings, Occasion(action, tuple(inputs)) if inputs or action != "step" else STEP
        )
        schedule = self._schedules.pop((param_planner, part), None)
        # Unlike a context manager's exit, no Python runs here that an interrupt could cut short.
        was_enabled = is_grad_enabled()
        try:
            _set_grad_enabled(param_planner.is_differentiable)
            try:
                schedule, bindings, states = self._bind(param_planner, schedule, settings, selection)
            except CountsFull:
                _widen_counts(selection.states, self.builder.scalar_keys)
                schedule, bindings, states = self._bind(param_planner, None, settings, selection)
            shared = schedule.read(inputs)
            # Nothing can refuse the step any more.
            for index in states:
                selection.keep(selection, index, states[index])
            schedule.write(bindings, shared)
        except Refusal as refusal:
            raise selection.refused(refusal.index, refusal.cause) from None
        finally:
            _set_grad_enabled(was_enabled)
        self._schedules[param_planner, part] = schedule
        return shared

    def _bind(
        self, param_planner: ParamPlanner, last: Schedule | None, settings: Settings, selection: Selection
    ) -> tuple[Schedule, Bindings, dict[int, State]]:
        """A bound schedule, and the states that are new. It tries the last schedule, then the last plans."""
        _, keys, params, grads, states, _, _ = selection
        if settings.visits_idle:
            keys = [key if grad is not None else ~key for key, grad in zip(keys, grads, strict=True)]
        lists: Lists = params, grads, states
        is_same = last is not None and last.keys == keys
        if last and is_same and (bindings := last.bind(lists, settings.values)) is not None:
            return last, bindings, {}

        plans: list[ParamPlan | None] = list(map(param_planner.plans.get, keys))
        changed: dict[int, State] = {}
        for is_careful in (True,) if is_same else (False, True):
            wanting = [
                index
                for index, plan in (enumerate(plans) if is_careful or not all(plans) else ())
                if plan is None or (is_careful and TensorFetcher([plan], [index]).fetch(lists) is None)
            ]
            is_complete = _plan(param_planner, settings, selection, wanting, plans, changed)
            if changed:
                lists = params, grads, [changed.get(index, state) for index, state in enumerate(states)]
            exchange = self._exchange_for(param_planner, settings, selection, plans)
            schedule = Schedule(keys if is_complete else None, plans, exchange)
            if schedule.turns and (newly_tied := _tied(selection, schedule) - param_planner.tied):
                if is_careful:  # before that, a plan's memory may have passed to another tensor
                    param_planner.tie(newly_tied)
                    return self._bind(param_planner, None, settings, selection)
            elif (bindings := schedule.bind(lists, settings.values)) is not None:
                return schedule, bindings, changed
        raise RuntimeError("the parameters or their state changed while a step was checking them")

    def _exchange_for(
        self, param_planner: ParamPlanner, settings: Settings, selection: Selection, plans: Sequence[ParamPlan | None]
    ) -> Exchange:
        if not (_HAS_DISTRIBUTED and torch.distributed.is_initialized()):
            return _NO_EXCHANGE
        if self._exchange and self._exchange[0] is param_planner:
            exchange = self._exchange[1]
            if all(exchange.covers(plan) for plan in plans if plan and plan.member.sharding):
                return exchange
        everyone = enumerate(param for group in selection.groups for param in group["params"])
        sharded = {
            position: param_planner.recipe(position, param, param_planner.gradient_meta(position, param, None), {})
            for position, param in everyone
            if is_dtensor(param) and (param.is_floating_point() or param.is_complex())
        }
        typical = (
            self.builder.build(each, ProgramVariant()) for each in set(settings.choices) if self._peers is not None
        )
        programs = [each for update in typical for each in update.programs.values()]
        totals = {name: epoch for each in programs for name, (epoch, _) in each.totals.items()}
        exchange = Exchange(sharded, self._peers, totals)
        self._exchange = param_planner, exchange
        return exchange


def _plan(
    param_planner: ParamPlanner,
    settings: Settings,
    selection: Selection,
    indices: list[int],
    plans: list[ParamPlan | None],
    changed: dict[int, State],
) -> bool:
    """Put new plans into `plans` and new states into `changed`. Returns whether none had to be left out."""
    _, positions, params, grads, states, _, _ = selection
    is_complete = True
    for at in indices:
        try:
            plans[at], state = param_planner.plan(positions[at], params[at], grads[at], states[at], settings)
            if state is not states[at]:
                changed[at] = state
        except Refusal as refusal:
            if grads[at] is not None or param_planner.conditions.occasion.action != "step":
                raise Refusal(refusal.cause, at) from None
            plans[at], is_complete = None, False  # an idle parameter may be in any condition, such as offloaded
    return is_complete


def _tied(selection: Selection, schedule: Schedule) -> set[int]:
    """The positions of the parameters that take turns."""
    firsts: dict[int, int] = {}
    for at in sorted(schedule.turns):
        if firsts.setdefault(id(selection.params[at]), at) != at:
            raise Refusal("it is listed twice", at)
    return {selection.positions[at] for at in schedule.turns}


def _widen_counts(states: Sequence[State], keys: Sequence[str]) -> None:
    for state in states:
        for key in keys:
            if isinstance(count := state.get(key), Tensor) and count.is_cpu and count.item() >= COUNT_LIMIT:
                with lasting_tensors():
                    state[key] = count.double()
