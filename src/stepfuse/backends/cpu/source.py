"""A program as the source of one Numba function."""

from __future__ import annotations

import torch

from stepfuse.backends.cpu.job import JOB
from stepfuse.backends.cpu.lanes import LANES
from stepfuse.backends.printer import Printer, literal, type_name
from stepfuse.graph.nodes import BLOCK_SIZE, Level, Node, walk
from stepfuse.graph.stages import Program, Stage, is_sweep_input

# How many distinct rows ahead a sparse walk prefetches, and how much of each.
_ROWS_AHEAD, _PREFETCHED_ELEMENTS = 12, 512
_BYTES_AHEAD = 2048
_SPARSE_SEGMENT = 1024
_HALVES = (torch.bfloat16, torch.float16)

_HEADER = """\
import numpy as np
from numba import boolean, float32, float64, int8, int16, int32, int64, uint8
from numpy import inf, nan

from stepfuse.backends.cpu.lanes import *

"""


def carrier(dtype: torch.dtype) -> str:
    return "int16" if dtype in _HALVES else "boolean" if dtype is torch.bool else type_name(dtype)


def conversion(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if source is target:
        return value
    if source in _HALVES:
        return conversion(f"from_{type_name(source)}({value})", torch.float32, target)
    if target in _HALVES:
        return f"to_{type_name(target)}({conversion(value, source, torch.float32)})"
    return f"convert({value}, {carrier(target)})"


def cpu_source(program: Program, sparse: bool) -> str:
    printer = _CpuPrinter(program, sparse)
    printer.kernel()
    constants = "".join(f"{name} = np.{text}\n" for text, name in printer.constants.items())
    return f"{_HEADER}{constants}\n\n{printer.text()}"


class _CpuPrinter(Printer):
    def __init__(self, program: Program, sparse: bool) -> None:
        super().__init__(program, sparse)
        self.constants: dict[str, str] = {}
        self.segment_size = BLOCK_SIZE if self.layout.by_segment else _SPARSE_SEGMENT

    def read(self, base: str, index: str | int, dtype: torch.dtype) -> str:
        return f"read({base}, {index}, {carrier(dtype)})"

    def write(self, base: str, index: str | int, value: str) -> str:
        return f"write({base}, {index}, {value})"

    def constant(self, value: Node) -> str:
        kind = "bool_" if value.dtype is torch.bool else type_name(value.dtype)
        return self.constants.setdefault(f"{kind}({literal(value.attr)})", f"c{len(self.constants)}")

    def convert(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        return conversion(value, source, target)

    def operation(self, value: Node, args: list[str]) -> str:
        if value.op == "bitcast":
            return f"{'float_bits' if value.dtype is torch.int32 else 'bits_float'}({args[0]})"
        return f"{value.op}({', '.join(args)})"

    def pointer(self, operand: Node) -> str:
        return self.read("row", self.layout.operands[operand], torch.int64)

    def fetch(self, *names: str) -> None:
        self.emit(*(f"{name} = {self.read('job', JOB[name], torch.int64)}" for name in names))

    def locate(self) -> None:
        self.emit(
            f"row = table + tensor * {8 * self.layout.table_width}",
            f"own = work + tensor * {8 * self.layout.work_width}",
        )

    def kernel(self) -> None:
        with self.block("def kernel(job):"):
            self.fetch("phase", "tensors", "chunks", "table", "numbers", "work", "owners", "partials")
            if self.sparse:
                self.fetch("bounds", "counts", "ids", "positions", "links", "heads")
            for index, stage in enumerate(self.program.stages):
                with self.block(f"if phase == {2 * index}:"):
                    self.prologue(stage)
                with self.block(f"if phase == {2 * index + 1}:"):
                    # Every other sweep runs backwards, to start on what the one before left in the cache.
                    self.sweep(stage, backwards=index % 2 == 1)

    def prologue(self, stage: Stage) -> None:
        self.emit(self.write("job", JOB["ticket"], "0"), self.write("job", JOB["phase"], "phase + 1"), "tensor = 0")
        with self.block("while tensor < tensors:"):
            self.locate()
            self.emit(self.write("own", self.program.columns[stage.active], "0.0"))
            with self.block(f"if {self.field('present')}:"):
                self.emit(f"settings = numbers + {self.field('group')} * {8 * self.layout.numbers_width}")
                self.prologue_body(stage)
            self.emit("tensor += 1")

    def sweep(self, stage: Stage, backwards: bool) -> None:
        with self.block("while True:"):
            self.emit("chunk = take_ticket(job)")
            with self.block("if chunk >= chunks:"):
                self.emit("return")
            if backwards:
                self.emit("chunk = chunks - 1 - chunk")
            self.emit("tensor = read(owners, chunk, int32)")
            self.locate()
            self.emit(*(f"{self.name(each)}_lanes = spread(0.0)" for each in stage.sums))
            with self.block(f"if {self.is_active(stage)}:"):
                self.sweep_inputs(stage)
                if self.sparse:
                    self.sparse_walk(stage)
                elif self.layout.by_segment:
                    self.segment_walk(stage)
                else:
                    self.emit(f"start = (chunk - {self.field('first_chunk')}) * {self.field('chunk_size')}")
                    self.emit(f"stop = min(start + {self.field('chunk_size')}, {self.field('size')})")
                    self.span(stage)
            for at, each in enumerate(stage.sums):
                self.emit(
                    self.write("partials", f"chunk * {len(stage.sums)} + {at}", f"lane_sum({self.name(each)}_lanes)")
                )

    def row_shape(self) -> None:
        self.emit(
            f"width = {self.field('width')}", f"blocks = (width + {self.segment_size - 1}) // {self.segment_size}"
        )

    def segment(self, stage: Stage) -> None:
        """Block number `block` of row number `line`."""
        self.emit(
            "base = line * width",
            f"start = base + block * {self.segment_size}",
            f"stop = min(start + {self.segment_size}, base + width)",
        )
        if self.program.has_factors:
            self.emit(f"columns = line // {self.field('height')} * width - base")
        if self.sparse and self.grad in self.sweep_operands(stage):
            self.sum_duplicates()
        self.span(stage)

    def segment_walk(self, stage: Stage) -> None:
        per_chunk = f"{self.field('chunk_size')} // {BLOCK_SIZE}"
        self.row_shape()
        self.emit(f"segment = (chunk - {self.field('first_chunk')}) * ({per_chunk})")
        self.emit(f"last = min(segment + {per_chunk}, {self.field('size')} // width * blocks)")
        self.emit("line = segment // blocks", "block = segment - line * blocks")
        with self.block("while segment < last:"):
            self.segment(stage)
            self.emit("segment += 1", "block += 1")
            with self.block("if block == blocks:"):
                self.emit("line += 1", "block = 0")

    def sparse_walk(self, stage: Stage) -> None:
        self.row_shape()
        self.emit(f"near = min(width, {_PREFETCHED_ELEMENTS})")
        self.emit("group = read(bounds, chunk, int64)", "last = group + read(counts, chunk, int64)")
        with self.block("while group < last:"):
            self.emit(f"ahead = read(heads, min(group + {_ROWS_AHEAD}, last - 1), int32)")
            for operand in self.sweep_operands(stage):
                if operand.level is Level.ELEMENT:
                    line = "read(positions, ahead, int32)" if operand is self.grad else "read(ids, ahead, int64)"
                    size = operand.dtype.itemsize
                    self.emit(f"prefetch({self.pointer_name(operand)} + {line} * width * {size}, near * {size})")
            self.emit("head = read(heads, group, int32)", "line = read(ids, head, int64)", "block = 0")
            with self.block("while block < blocks:"):
                self.segment(stage)
                self.emit("block += 1")
            self.emit("group += 1")

    def leaf(self, value: Node) -> str | None:
        if value.op == "offset":
            return "offsets(i)"
        if self.sparse and self.is_gradient(value):
            return f"load(summed, i, n, {carrier(value.dtype)})"
        if value not in self.layout.operands:
            return None
        base = self.pointer_name(value)
        if value.level in (Level.BLOCK, Level.ROW):
            return self.read(base, "line" if value.level is Level.ROW else "line * blocks + block", value.dtype)
        return f"load({base}, {'columns + i' if value.level is Level.COLUMN else 'i'}, n, {carrier(value.dtype)})"

    def sum_duplicates(self) -> None:
        """Point `summed` at this segment's gradient, such that `i` indexes it."""
        assert self.grad is not None
        values, stored, dtype = self.pointer_name(self.grad), self.grad.dtype, self.summed_dtype()
        entry = f"{values} + (read(positions, {{}}, int32) * width - base) * {stored.itemsize}"
        self.emit(f"summed = {entry.format('head')}", "link = read(links, head, int32)")
        with self.block("if link >= 0:" if stored is dtype else "if True:"):
            self.emit(f"summed = stack_bytes({8 * self.segment_size}) - start * {dtype.itemsize}", "i = start")
            with self.block("while i < stop:"):
                self.emit(f"store(summed, i, {LANES}, {carrier(dtype)}(0))", f"i += {LANES}")
            self.emit("link = head", "scout = read(links, head, int32)", "lead = 0")
            with self.block("while link >= 0:"):
                with self.block(f"while scout >= 0 and lead < {_ROWS_AHEAD}:"):
                    size = stored.itemsize
                    self.emit(f"prefetch({entry.format('scout')} + start * {size}, (stop - start) * {size})")
                    self.emit("scout = read(links, scout, int32)", "lead += 1")
                self.emit(f"entry = {entry.format('link')}", "i = start")
                with self.block("while i < stop:"):
                    new = self.convert(f"load(entry, i, min(stop - i, {LANES}), {carrier(stored)})", stored, dtype)
                    self.emit(f"store(summed, i, {LANES}, add(load(summed, i, {LANES}, {carrier(dtype)}), {new}))")
                    self.emit(f"i += {LANES}")
                self.emit("link = read(links, link, int32)", "lead -= 1")

    def elements(self, roots: list[Node], stores: dict[Node, Node], known: set[Node]) -> None:
        """The start of a loop body over `start` to `stop`: compute `roots`, and store the element-wise `stores`."""
        self.emit(f"n = min(stop - i, {LANES})")

        def is_known(value: Node) -> bool:
            return value.level is Level.TENSOR or value in known

        roots = [*roots, *stores.values()]
        computed = self.compute(roots, is_known, self.leaf)
        loads = [each for each in computed if each.op == "load"]
        # The hardware's prefetcher stops at page borders. Narrow formats are short of instructions, not of data.
        if not (self.sparse or self.layout.by_segment) and all(each.dtype.itemsize >= 4 for each in loads):
            for each in loads:
                address = f"{self.pointer_name(each)} + i * {each.dtype.itemsize} + {_BYTES_AHEAD}"
                self.emit(f"prefetch(({address}) & -64, 1)")
        self.emit(*(f"store({self.pointer_name(to)}, i, n, {self.name(value)})" for to, value in stores.items()))

    def span(self, stage: Stage) -> None:
        """Elements `start` to `stop`. Values that need a block's maximum wait for a second loop."""
        nodes = walk(self.sweep_roots(stage), is_sweep_input)
        maxima = [each for each in nodes if each.op == "block_max"]
        late = set(maxima)
        for each in nodes:
            if any(arg in late for arg in each.args):
                late.add(each)
        per_block = [each for each in nodes if each.level is Level.BLOCK]
        needed_late = dict.fromkeys(arg for each in nodes if each in late and each not in maxima for arg in each.args)
        carried = [each for each in needed_late if each not in late and each.level is Level.ELEMENT]
        stores = stage.stores_at(Level.ELEMENT)

        self.compute(
            [each for each in per_block if each not in late], lambda each: each.level is Level.TENSOR, self.leaf
        )
        self.emit(*(f"{self.name(each)}_lanes = spread(int32(0))" for each in maxima))
        self.emit(*(f"{self.name(each)}_kept = stack_bytes({BLOCK_SIZE * 8})" for each in carried))
        self.emit("i = start")
        with self.block("while i < stop:"):
            early_stores = {to: value for to, value in stores.items() if value not in late}
            self.elements([*(each.args[0] for each in (*stage.sums, *maxima)), *carried], early_stores, set(per_block))
            for each in (*stage.sums, *maxima):
                so_far, new = f"{self.name(each)}_lanes", f"first_lanes({self.name(each.args[0])}, n)"
                combined = (
                    f"add({so_far}, {new})" if each.op == "sum" else f"where(lt({so_far}, {new}), {new}, {so_far})"
                )
                self.emit(f"{so_far} = {combined}")
            for each in carried:
                kept = self.name(each) if each.dtype is not torch.bool else f"convert({self.name(each)}, float32)"
                self.emit(f"store({self.name(each)}_kept, i - start, {LANES}, {kept})")
            self.emit(f"i += {LANES}")
        if not maxima:
            return

        self.emit(*(f"{self.name(each)} = lane_max({self.name(each)}_lanes)" for each in maxima))
        self.compute(per_block, lambda each: each in maxima or each not in late, self.leaf)
        for to, value in stage.stores_at(Level.BLOCK).items():
            self.emit(self.write(self.pointer_name(to), "line * blocks + block", self.name(value)))
        self.emit("i = start")
        with self.block("while i < stop:"):
            for each in carried:
                dtype = torch.float32 if each.dtype is torch.bool else each.dtype
                kept = f"load({self.name(each)}_kept, i - start, {LANES}, {carrier(dtype)})"
                self.emit(f"{self.name(each)} = {self.convert(kept, dtype, each.dtype)}")
            self.elements([], {to: value for to, value in stores.items() if value in late}, {*per_block, *carried})
            self.emit(f"i += {LANES}")
