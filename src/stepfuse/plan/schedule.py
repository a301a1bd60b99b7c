"""The order of work in a step: bind every batch, read, add up across batches and ranks, and only then write."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from graphlib import TopologicalSorter
from operator import attrgetter
from struct import iter_unpack
from typing import Any

from stepfuse.backends.runner import Number, Runner
from stepfuse.graph.stages import Time
from stepfuse.plan.batch import Batch, Binding, Lists
from stepfuse.plan.exchange import Exchange
from stepfuse.plan.param_plan import ParamPlan
from stepfuse.tensors.memory import are_apart

Bindings = list[tuple[Batch, Binding]]

_bounds_of = attrgetter("bounds")


class Schedule:
    """The batches for one choice of parameters. `keys` says which those are, if it may be used again."""

    def __init__(self, keys: Sequence[int] | None, plans: Sequence[ParamPlan | None], exchange: Exchange) -> None:
        self.keys, self._exchange = keys, exchange
        present = list(filter(None, plans))
        self.turns = {} if are_apart(map(_bounds_of, present)) else _turns(plans)
        if len(present) == len(plans) and not self.turns and len({plan.recipe.batch_key for plan in present}) == 1:
            self.batches = [Batch(present, None, -1)]
        else:
            alike: dict[tuple[int, Hashable], dict[int, ParamPlan]] = defaultdict(dict)
            for at, plan in enumerate(plans):
                if plan:
                    alike[self.turns.get(at, -1), plan.recipe.batch_key][at] = plan
            in_turn = sorted(alike.items(), key=lambda pair: pair[0][0])
            self.batches = [Batch(list(some.values()), list(some), turn) for (turn, _), some in in_turn]

        self._names_in_turns = _in_order([each for each in self.batches if each.takes_turns]) if self.turns else ()

        # The stages that run ahead of all writes by their time, and the epoch of each total over all tensors.
        self._reading: dict[Time, list[tuple[Batch, Runner, range]]] = {time: [] for time in exchange.times}
        self._totals = dict(exchange.totals)
        self._zeros: dict[str, Number] = {}
        for batch in self.batches:
            for runner, ahead in zip(batch.runners, batch.ahead):  # noqa: B905
                if (program := runner.program).shared or ahead:
                    self._zeros |= dict.fromkeys(program.shared, 0.0)
                    self._totals |= {name: epoch for name, (epoch, _) in program.totals.items()}
                    for time, stages in program.by_time(ahead):
                        self._reading.setdefault(time, []).append((batch, runner, stages))
        self._epochs = self._by_epoch() if self._reading or self._totals else []

    def _by_epoch(self) -> list[tuple[list[Time], list[str]]]:
        times, names = sorted(self._reading), sorted(self._totals)
        return [
            ([time for time in times if time.epoch == epoch], [name for name in names if self._totals[name] == epoch])
            for epoch in sorted({*(time.epoch for time in times), *self._totals.values()})
        ]

    def bind(self, lists: Lists, settings: Sequence[Mapping[str, Any]]) -> Bindings | None:
        bindings = []
        for batch in self.batches:
            if (binding := batch.bind(lists, settings)) is None:
                return None
            bindings.append((batch, binding))
        return bindings

    def read(self, inputs: Mapping[str, Number]) -> Mapping[str, Number]:
        """Run the stages that must come before all writes. Returns the step's shared numbers."""
        shared = {**self._zeros, **inputs}
        for times, names in self._epochs:
            parts: dict[str, list[tuple[Any, Number]]] = {name: [] for name in names}
            for time in times:
                work = self._reading[time]
                for _, runner, stages in work:
                    runner.run(stages, shared)
                if self._exchange.meshes:
                    self._exchange.across_shards(time, work, parts)
            for name in names:
                for batch in self.batches:
                    for runner in () if batch.sharding else batch.runners:
                        if name in runner.program.totals:
                            parts[name].append((None, runner.total(runner.program.totals[name][1])))
                shared[name] = self._exchange.total(parts[name])
        return shared

    def write(self, bindings: Bindings, shared: Mapping[str, Number]) -> None:
        for name in self._names_in_turns:
            for batch, binding in bindings:
                if batch.takes_turns:
                    batch.write(binding, shared, name)
        for batch, binding in bindings:
            if not batch.takes_turns:
                batch.write(binding, shared)


def _in_order(batches: Sequence[Batch]) -> list[str]:
    """The names of their programs, in an order that agrees with each one's."""
    order: TopologicalSorter[str] = TopologicalSorter()
    for batch in batches:
        names = list(batch.recipe.update.programs)
        for at, name in enumerate(names):
            order.add(name, *names[:at])
    return list(order.static_order())


def _turns(plans: Sequence[ParamPlan | None]) -> dict[int, int]:
    """For each parameter whose memory or state's lies among another's: how many such go before it."""
    spans = sorted((*span, at) for at, plan in enumerate(plans) if plan for span in iter_unpack("2q", plan.bounds))
    clusters_of: dict[int, list[int]] = defaultdict(list)
    cluster = reach = -1
    for start, end, at in spans:
        cluster += start >= reach
        reach = max(reach, end)
        clusters_of[at].append(cluster)
    turns, taken = {}, [0] * (cluster + 1)
    for at, clusters in sorted(clusters_of.items()):
        turns[at] = max(map(taken.__getitem__, clusters))
        for each in clusters:
            taken[each] = turns[at] + 1
    users = Counter(each for clusters in clusters_of.values() for each in set(clusters))
    return {at: turn for at, turn in turns.items() if any(users[each] > 1 for each in clusters_of[at])}
