"""Splitting a graph into sweeps over memory. Only the last stages write, so a skipped step is atomic."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from stepfuse.graph.nodes import GRAD, Level, Node, node, walk
from stepfuse.graph.whole import results_of

# Their argument has one number per element, row or column, and their level is their reach.
REDUCTIONS = ("sum", "square_sum", "max")
_DOMAINS = (Level.ELEMENT, Level.ROW, Level.COLUMN)


class Time(NamedTuple):
    """When a stage reads. All programs of a step keep the same time, so they can add up their sums between stages."""

    epoch: int  # how many sums over all tensors it has waited for, one after the other
    depth: int  # how many of its own tensor's since then


def is_sweep_input(value: Node) -> bool:
    """Whether a sweep finds this value ready. Slots it loads, and everything else it computes."""
    return value.level is Level.TENSOR or value.op in REDUCTIONS or value.op == "whole"


def is_prologue_input(value: Node) -> bool:
    """Whether a prologue finds this per-tensor value ready, though it has arguments."""
    return value.op in (*REDUCTIONS, "call", "shared")


@dataclass(frozen=True)
class Stage:
    """A prologue that computes per-tensor values, then a sweep over the tensor's elements, rows or columns."""

    domain: Level
    time: Time | None  # None if it writes
    active: Node | None  # a per-tensor value; where it is false, nothing is swept or stored
    coefficients: tuple[Node, ...]  # what the prologue computes, for this stage and later ones
    scalar_stores: Mapping[Node, Node]  # destination: value; the prologue writes these last
    reductions: tuple[Node, ...]
    stores: Mapping[Node, Node]  # of the sweep; a destination is a slot, or a `whole` node that takes its argument

    @property
    def has_prologue(self) -> bool:
        return bool(self.coefficients or self.scalar_stores)

    @property
    def torch_calls(self) -> list[Node]:
        """Those whose arguments it stores."""
        return [each.args[1] for each in self.stores if each.op == "whole" and each.attr == 0]

    @property
    def sweep_roots(self) -> list[Node]:
        return [*(each.args[0] for each in self.reductions), *self.stores.values()]


class Program:
    """One thing that a step does to one tensor.

    Args:
        slots: the tensors that it is handed, in order. It need not use them all.
        stores: the new value of each slot that it writes.
        active: whether it writes at all; None if it always does.
        sparse: it visits only the rows that a sparse gradient names, each once for its sums and all its stores.
        counts: the float32 slots that must not be stepped once they hold `COUNT_LIMIT`.
        reported: totals over all tensors that it adds to, even if it does not use them.
    """

    def __init__(
        self,
        slots: tuple[Node, ...],
        stores: tuple[tuple[Node, Node], ...],
        active: Node | None,
        sparse: bool,
        counts: tuple[Node, ...],
        reported: tuple[Node, ...] = (),
    ) -> None:
        self.slots, self.sparse, self.counts = slots, sparse, counts
        # Its sums along rows, columns and matrices, as the rule wrote them.
        self.line_sums = [
            each
            for each in walk([*dict(stores).values(), *reported])
            if each.op in REDUCTIONS and each.level is not Level.TENSOR
        ]
        self.stores = _with_row_sums_inline(dict(stores)) if sparse else dict(stores)
        nodes = walk([*([active] if active else []), *self.stores, *self.stores.values(), *reported])
        known = _times_known(nodes)

        def having(*ops: str) -> tuple[Node, ...]:
            return tuple(each for each in nodes if each.op in ops)

        self.grad = next((each for each in having("load") if each.attr == GRAD), None)
        self.numbers, self.calls, self.active = having("number"), having("call"), active
        # Each call of torch with its results, and those of them that have one number per element.
        self.torch_calls = {call: results_of(call) for call in having("torch")}
        self.wholes = tuple(each for some in self.torch_calls.values() for each in some if each.level is Level.ELEMENT)
        self.reductions = having(*REDUCTIONS)
        # Numbers that are the same for all tensors, by name. One with an argument is the total of that over them.
        self.shared = tuple(dict.fromkeys(each.attr for each in having("shared")))
        # For each such total: the epoch at whose end it is taken, and this program's per-tensor part of it.
        self.totals = {each.attr: (known[each].epoch - 1, each.args[0]) for each in having("shared") if each.args}
        # Values per row, column, matrix or element that one sweep leaves for later ones.
        self.scratch = (*(each for each in self.reductions if each.level is not Level.TENSOR), *self.wholes)
        self.has_blocks = any(each.level is Level.BLOCK for each in nodes)
        self.has_lines = any(each.level in (Level.ROW, Level.COLUMN) for each in nodes)

        # Each tensor's float64 values, by their place in its record.
        self.places: dict[Node, int] = {}
        self._place([*(each for each in self.reductions if each.level is Level.TENSOR), *self.calls])
        self.stages = list(self._reading_stages((*self.reductions, *self.wholes), known))
        self.reading = range(len(self.stages))
        self.stages += self._writing_stages(active)
        self.writing = range(self.reading.stop, len(self.stages))
        self.sweeps = sum(stage.domain is Level.ELEMENT for stage in self.stages)
        # How many stages must run before any program writes: those that all wait for, and those that may raise.
        last_total = max((epoch for epoch, _ in self.totals.values()), default=-1)
        self.ahead = sum(bool(self.wholes) or time.epoch <= last_total for time in self._times)

    @property
    def _times(self) -> list[Time]:
        return [stage.time for stage in self.stages if stage.time]

    def by_time(self, count: int) -> list[tuple[Time, range]]:
        """The first `count` stages, in runs of the same time."""
        times = self._times[:count] if count else []
        return [
            (time, range(times.index(time), times.index(time) + times.count(time))) for time in dict.fromkeys(times)
        ]

    def _place(self, values: Iterable[Node]) -> tuple[Node, ...]:
        new = tuple(each for each in dict.fromkeys(values) if each not in self.places)
        self.places |= {each: at for at, each in enumerate(new, len(self.places))}
        return new

    def _reading_stages(self, swept: tuple[Node, ...], known: Mapping[Node, Time]) -> Iterable[Stage]:
        for time in sorted({known[each.args[-1]] for each in swept}):
            for domain in _DOMAINS:
                if due := [each for each in swept if (known[each.args[-1]], each.args[0].level) == (time, domain)]:
                    coefficients = self._place(_per_tensor_inputs(each.args[0] for each in due))
                    reductions = tuple(each for each in due if each.op != "whole")
                    exports = {each: each.args[0] for each in due if each.op == "whole"}
                    yield Stage(domain, time, None, coefficients, {}, reductions, exports)

    def _writing_stages(self, active: Node | None) -> Iterable[Stage]:
        """Elements come first, since they read the old rows and columns. One prologue serves all three."""

        def stores_at(*levels: Level) -> dict[Node, Node]:
            return {target: value for target, value in self.stores.items() if target.level in levels}

        if self.stores:
            swept = stores_at(Level.BLOCK, *_DOMAINS).values()
            coefficients = self._place([*([active] if active else []), *_per_tensor_inputs(swept)])
            elements = stores_at(Level.ELEMENT, Level.BLOCK, *[Level.ROW] * self.sparse)
            yield Stage(Level.ELEMENT, None, active, coefficients, stores_at(Level.TENSOR), (), elements)
        for domain in () if self.sparse else (Level.ROW, Level.COLUMN):
            if lines := stores_at(domain):
                yield Stage(domain, None, active, (), {}, (), lines)


_interned = cache(Program)


def program(
    slots: tuple[Node, ...],
    stores: Mapping[Node, Node],
    active: Node | None = None,
    *,
    sparse: bool = False,
    counts: tuple[Node, ...] = (),
    reported: tuple[Node, ...] = (),
) -> Program:
    """Equal graphs give the same object, so groups that differ only in their numbers share a batch."""
    return _interned(slots, tuple(stores.items()), active, sparse, counts, reported)


def _with_row_sums_inline(stores: Mapping[Node, Node]) -> dict[Node, Node]:
    """A `row_sum` is an operation of the sweep that uses it, and needs neither a stage nor scratch."""
    new: dict[Node, Node] = {}
    for each in walk(stores.values()):
        op, args = each.op, tuple(map(new.__getitem__, each.args))
        if op in REDUCTIONS and each.level is Level.ROW:
            op, args = "row_sum", args if op == "sum" else (node("mul", args * 2, each.dtype, Level.ELEMENT),)
        new[each] = node(op, args, each.dtype, each.level, each.attr)
    return {target: new[value] for target, value in stores.items()}


def row_sum_passes(stage: Stage) -> list[list[Node]]:
    """A sweep's row sums, by the pass over the row that can take them. Its stores follow in one more."""
    depths: dict[Node, int] = {}
    for each in walk(stage.sweep_roots, is_sweep_input):
        depths[each] = max((depths.get(arg, 0) for arg in each.args), default=0) + (each.op == "row_sum")
    sums = [each for each in depths if each.op == "row_sum"]
    return [[each for each in sums if depths[each] == depth] for depth in sorted({depths[each] for each in sums})]


def _per_tensor_inputs(roots: Iterable[Node]) -> list[Node]:
    return [each for each in walk(roots, is_sweep_input) if each.level is Level.TENSOR and each.op != "const"]


def _times_known(nodes: list[Node]) -> dict[Node, Time]:
    """The first time at which a stage can use each value."""
    known: dict[Node, Time] = {}
    for each in nodes:
        epoch, depth = max((known[arg] for arg in each.args), default=Time(0, 0))
        if each.op == "shared" and each.args:
            known[each] = Time(epoch + 1, 0)
        else:
            known[each] = Time(epoch, depth + (each.op in (*REDUCTIONS, "whole")))
    return known
