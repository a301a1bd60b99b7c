"""Splitting a graph into sweeps over memory. Only the last stage writes, so a skipped step is atomic."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from stepfuse.graph.nodes import GRAD, Level, Node, walk

# The sum of squares of all gradients. The first stage of every batch contributes to it.
GRAD_SQUARES = "grad_squares"


def comes_from_torch(value: Node) -> bool:
    """Whether torch computes this value between sweeps, and the kernel only loads it."""
    return value.op == "whole" or value.level in (Level.ROW, Level.COLUMN)


def is_sweep_input(value: Node) -> bool:
    return value.level is Level.TENSOR or comes_from_torch(value)


def is_prologue_input(value: Node) -> bool:
    return value.op in ("sum", "call")


@dataclass(frozen=True)
class Stage:
    """A prologue per tensor, then torch's part if there is one, then a sweep over the elements."""

    active: Node  # where false, the tensor is left alone
    coefficients: tuple[Node, ...]  # what the prologue hands on
    scratch: tuple[Node, ...]  # what torch hands to the sweep
    sums: tuple[Node, ...]
    stores: dict[Node, Node]  # destination: value

    def stores_at(self, *levels: Level) -> dict[Node, Node]:
        return {target: value for target, value in self.stores.items() if target.level in levels}

    @property
    def sweep_stores(self) -> dict[Node, Node]:
        return self.stores_at(Level.ELEMENT, Level.BLOCK)

    @property
    def torch_stores(self) -> dict[Node, Node]:
        return self.stores_at(Level.ROW, Level.COLUMN)


class Program:
    """Everything that one step does to one tensor."""

    def __init__(self, stores: dict[Node, Node], active: Node, grad_squares: Node | None) -> None:
        self.stores = stores
        self.grad_squares = grad_squares
        nodes = walk([*([grad_squares] if grad_squares else []), active, *stores, *stores.values()])
        depths = _depths(nodes)
        last = max(depths.values())
        always = Node("const", (), active.dtype, Level.TENSOR, True)
        self.stages: list[Stage] = []
        for depth in range(1, last + 1):
            finished = [each for each in nodes if depths[each] == depth]
            exports = {each: each.args[0] for each in finished if each.op == "whole"}
            self.stages.append(_stage(always, tuple(each for each in finished if each.op == "sum"), exports))
        self.stages.append(_stage(active, (), stores))

        def having(op: str) -> tuple[Node, ...]:
            return tuple(each for each in nodes if each.op == op)

        self.slots = having("load")
        self.grad = next((each for each in self.slots if each.attr == GRAD), None)
        self.numbers, self.shared, self.calls = having("number"), having("shared"), having("call")
        self.facts = having("fact")
        self.scratch = tuple(dict.fromkeys(each for stage in self.stages for each in stage.scratch))
        handed_on = (each for stage in self.stages for each in (stage.active, *stage.coefficients))
        # Sums come first, stage by stage, so that each stage's sums are one run of columns.
        sums = (each for stage in self.stages for each in stage.sums)
        self.columns = {each: at for at, each in enumerate(dict.fromkeys([*sums, *self.calls, *handed_on]))}
        self.has_blocks = any(each.level is Level.BLOCK for each in nodes)
        self.has_factors = any(each.level in (Level.ROW, Level.COLUMN) for each in nodes)


@cache
def _interned_program(stores: tuple[tuple[Node, Node], ...], active: Node, grad_squares: Node | None) -> Program:
    return Program(dict(stores), active, grad_squares)


def program(stores: dict[Node, Node], active: Node, grad_squares: Node | None = None) -> Program:
    """Equal graphs give the same object, so groups that differ only in their numbers share a batch."""
    return _interned_program(tuple(stores.items()), active, grad_squares)


def _depths(nodes: list[Node]) -> dict[Node, int]:
    """How many sweeps must finish before each value is known."""
    depths: dict[Node, int] = {}
    for each in nodes:
        needs_a_sweep = each.op in ("sum", "whole") or (each.op == "shared" and each.attr == GRAD_SQUARES)
        depths[each] = max((depths[arg] for arg in each.args), default=0) + needs_a_sweep
    return depths


def _stage(active: Node, sums: tuple[Node, ...], stores: dict[Node, Node]) -> Stage:
    swept = [value for target, value in stores.items() if target.level in (Level.ELEMENT, Level.BLOCK)]
    inputs = walk([*(each.args[0] for each in sums), *swept], is_sweep_input)
    scratch = tuple(filter(comes_from_torch, inputs))
    by_torch = [*scratch, *(value for target, value in stores.items() if target.level in (Level.ROW, Level.COLUMN))]
    inputs += walk(by_torch, lambda each: each.level is Level.TENSOR or each.op == "whole")
    coefficients = dict.fromkeys(each for each in inputs if each.level is Level.TENSOR and each.op != "const")
    return Stage(active, tuple(coefficients), scratch, sums, stores)
