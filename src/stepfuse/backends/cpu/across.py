"""The kernel for many small matrices, such as a convolution's. Their rows would leave most lanes empty, so here each
lane takes a matrix of its own, and no sum crosses lanes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stepfuse.backends.cpu.lanes import LANES
from stepfuse.backends.cpu.source import CpuPrinter, carrier, column_inputs, reaching
from stepfuse.backends.runner import Geometry
from stepfuse.graph.nodes import Level, Node, walk
from stepfuse.graph.stages import Program, Stage, is_sweep_input

_WIDEST = 7
# For each level: how many values a matrix has, and which of them is the current one.
_PLACES = {
    Level.ELEMENT: ("height * width", "row * width + column"),
    Level.ROW: ("height", "row"),
    Level.COLUMN: ("width", "column"),
    Level.MATRIX: ("1", "0"),
}


def suits(program: Program, geometry: Geometry) -> bool:
    return program.has_lines and geometry.matrices >= LANES and geometry.width <= _WIDEST and not program.sparse


class AcrossPrinter(CpuPrinter):
    def place(self, level: Level) -> str:
        stride, within = _PLACES[level]
        return f"matrix * {stride} + {within}, {stride}"

    def leaf(self, value: Node) -> str | None:
        if value.op == "offset":
            return "add(int32(matrix * height * width + row * width + column), mul(offsets(0), int32(height * width)))"
        if value in self.hoisted:
            return f"load({self.name(value)}_kept, column * {LANES}, {LANES}, {carrier(value.dtype)})"
        if value in self.operands:
            return f"gather({self.pointer_name(value)}, {self.place(value.level)}, n, {carrier(value.dtype)})"
        return None

    @contextmanager
    def loop(self, index: str, end: str | None) -> Iterator[None]:
        self.emit(f"{index} = 0")
        with self.block(f"while {index} < {end or 1}:"):
            yield
            self.emit(f"{index} += 1")

    def scatter(self, target: Node, base: str, value: str) -> None:
        self.emit(f"scatter({base}, {self.place(target.level)}, n, {value})")

    def write_sums(self, reductions: list[Node], sums: str = "{}_lanes") -> None:
        for each in reductions:
            self.scatter(
                each, self.pointer(each), self.convert(sums.format(self.name(each)), torch.float64, each.dtype)
            )

    def line_walk(self, stage: Stage) -> None:
        self.emit(*(f"{name} = {self.field(name)}" for name in ("matrices", "height", "width")))
        self.emit(f"share = (matrices // chunks + {LANES}) & -{LANES}", "matrix = chunk * share")
        self.emit("end = min(matrix + share, matrices)")
        with self.block("while matrix < end:"):
            self.emit(f"n = min(end - matrix, {LANES})")
            self.matrices(stage)
            self.emit(f"matrix += {LANES}")

    def matrices(self, stage: Stage) -> None:
        nodes, columns = walk(stage.sweep_roots, is_sweep_input), reaching(stage, Level.COLUMN)
        known = {each for each in nodes if each.level is Level.TENSOR}

        def compute(roots: list[Node]) -> list[Node]:
            return self.compute(roots, known.__contains__, self.leaf)

        known.update(compute([each for each in nodes if each.level is Level.MATRIX]))
        self.hoisted, hoisted = [], column_inputs(stage)
        self.emit(*(f"{self.name(each)}_kept = stack_bytes({8 * LANES * _WIDEST})" for each in (*hoisted, *columns)))
        if hoisted or columns:
            with self.loop("column", "width"):
                compute(hoisted)
                for each in (*hoisted, *columns):
                    value = self.name(each) if each in hoisted else "0.0"
                    self.emit(f"store({self.name(each)}_kept, column * {LANES}, {LANES}, {value})")
        self.hoisted = hoisted
        self.start_reductions(reaching(stage, Level.MATRIX))
        with self.loop("row", None if stage.domain is Level.COLUMN else "height"):
            known.update(compute([each for each in nodes if each.level is Level.ROW]))
            self.start_reductions(reaching(stage, Level.ROW))
            with self.loop("column", None if stage.domain is Level.ROW else "width"):
                compute(stage.sweep_roots)
                for target, new in stage.stores.items():
                    self.scatter(target, self.pointer_name(target), self.name(new))
                for each in stage.reductions:
                    self.accumulate(each, f"{self.name(each)}_kept, column * {LANES}, {LANES}")
            self.write_sums(reaching(stage, Level.ROW))
        self.write_sums(reaching(stage, Level.MATRIX))
        if columns:
            with self.loop("column", "width"):
                self.write_sums(columns, f"load({{}}_kept, column * {LANES}, {LANES}, float64)")

    def finish_columns(self, stage: Stage) -> None:
        self.emit("pass")  # a matrix lies in one chunk, so its sums are complete
