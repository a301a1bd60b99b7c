"""A program as the source of one Numba function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch

from stepfuse.backends.cpu.job import AUDIT, FINISH, GROUPING, JOB, OPERATIONS, PROLOGUE, SMALLEST_CHUNK, SWEEP, TASK
from stepfuse.backends.cpu.lanes import LANES
from stepfuse.backends.cpu.panels import PANEL_WIDTH, add_row, for_each_vector, rows_ahead, start_panel
from stepfuse.backends.cpu.spelling import carrier, conversion
from stepfuse.backends.printer import Printer, literal, type_name
from stepfuse.backends.runner import FIELDS
from stepfuse.graph.nodes import BLOCK_SIZE, COUNT_LIMIT, Level, Node, walk
from stepfuse.graph.stages import Program, Stage, is_sweep_input, row_sum_passes
from stepfuse.graph.values import constant

# How much of each row a sparse walk prefetches, and how many duplicates ahead.
_PREFETCHED_ELEMENTS, _DUPLICATES_AHEAD = 512, 12
_BYTES_AHEAD = 2048
_SPARSE_SEGMENT = 1024
# For each kind of reduction: how two results combine, and the result of nothing.
_COMBINE = {
    "sum": ("add", "0.0"),
    "square_sum": ("add", "0.0"),
    "max": ("larger", "-inf"),
    "block_max": ("larger", "int32(0)"),
}

_HEADER = """\
import numpy as np
from numba import boolean, float32, float64, int8, int16, int32, int64, uint8
from numpy import inf, nan

from stepfuse.backends.cpu.lanes import *

"""


def lists_all_tasks(program: Program) -> bool:
    """If not, a small tensor needs nothing but its index, and the kernel finds those itself."""
    return program.sparse or program.has_lines


def column_inputs(stage: Stage) -> list[Node]:
    """The values per column that every row of a stage needs."""
    inputs = walk(stage.sweep_roots, lambda each: is_sweep_input(each) or each.level is Level.COLUMN)
    is_due = stage.domain is Level.ELEMENT
    return [each for each in inputs if is_due and each.level is Level.COLUMN and each.dtype.is_floating_point]


def reaching(stage: Stage, *levels: Level) -> list[Node]:
    return [each for each in stage.reductions if each.level in levels]


class CpuPrinter(Printer):
    def __init__(self, program: Program, width: int | None = None) -> None:
        """A sparse walk that is told the `width` of all its rows has no loop bounds or masks to compute."""
        super().__init__(program)
        self.width = width
        self.constants: dict[str, str] = {}
        self.segment_size = BLOCK_SIZE if program.has_blocks else _SPARSE_SEGMENT
        self.stage, self.stage_index = program.stages[0], 0
        # What a sparse walk has computed for the row that it is at.
        self.row_values: set[Node] = set()
        # The values per column that this stage has computed ahead of its rows.
        self.hoisted: list[Node] = []

    def source(self) -> str:
        self.kernel()
        constants = "".join(f"{name} = np.{text}\n" for text, name in self.constants.items())
        return f"{_HEADER}{constants}\n\n{self.text()}"

    def name(self, value: Node) -> str:
        # A row's value is a scalar in one stage and a vector in another, and a variable has one type.
        return super().name(value) + ("" if value.op == "const" else f"_{self.stage_index}")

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
        if value.op == "flush":
            tiny, zero = (self.constant(constant(each, value.dtype)) for each in (torch.finfo(value.dtype).tiny, 0.0))
            return f"where(lt(absolute({args[0]}), {tiny}), {zero}, {args[0]})"
        return f"{value.op}({', '.join(args)})"

    def pointer(self, operand: Node) -> str:
        return self.read("addresses", f"{self.operands[operand]} * tensors + tensor", torch.int64)

    def field(self, name: str) -> str:
        return self.read("record", FIELDS[name], torch.int64)

    def number(self, value: Node) -> str:
        shared, numbers = self.program.shared, self.program.numbers
        if value.op == "shared":
            return self.read("numbers", shared.index(value.attr), torch.float64)
        index = f"{self.field('group')} * {len(numbers)} + {len(shared) + numbers.index(value)}"
        return self.read("numbers", index, torch.float64)

    def fetch(self, base: str, words: Mapping[str, int], *names: str) -> None:
        self.emit(*(f"{name} = {self.read(base, words[name], torch.int64)}" for name in names))

    def kernel(self) -> None:
        with self.block("def kernel(request):"):
            self.emit(f"job = request & ~{AUDIT}")
            self.fetch("job", JOB, "tasks", "task_count", "tensors", "records", "addresses", "numbers", "work")
            if self.program.counts:
                self.audit()
            if self.sparse:
                self.fetch("job", JOB, "grouping")
                self.fetch(
                    "grouping", GROUPING, "bounds", "counts", "ids", "positions", "scales", "links", "heads", "is_far"
                )
            with self.block("while True:"):
                self.take_task()
                for index, stage in enumerate(self.program.stages):
                    self.stage, self.stage_index, self.hoisted = stage, index, []
                    self.stage_operations(stage, OPERATIONS * index)
                with self.block("if chunks > 1:"):
                    self.emit(f"take_ticket(job + ({len(JOB)} + tensor) * 8)")

    def audit(self) -> None:
        with self.block("if request != job:"):
            self.emit("tensor = 0")
            with self.block("while tensor < tensors:"):
                for count in self.program.counts:
                    with self.block(f"if {self.read(self.pointer(count), 0, count.dtype)} >= {COUNT_LIMIT}.0:"):
                        self.emit("return 1")
                self.emit("tensor += 1")
            self.emit("return 0")

    def take_task(self) -> None:
        record = f"record = records + tensor * {8 * len(FIELDS)}"
        self.emit("ticket = take_ticket(job)")
        with self.block("if ticket < task_count:"):
            self.emit(f"task = tasks + ticket * {8 * len(TASK)}")
            self.fetch("task", TASK, *TASK)
            self.emit(record, f"wait_for(job + ({len(JOB)} + tensor) * 8, after)")
        if not lists_all_tasks(self.program):
            with self.block("elif ticket - task_count < tensors:"):
                self.emit("tensor = ticket - task_count", record)
                with self.block(f"if {self.field('size')} > {SMALLEST_CHUNK}:"):
                    self.emit("continue")
                self.fetch("job", JOB, "first", "last")
                self.emit("chunk = 0", "chunks = 1", f"partials = stack_bytes({8 * len(self.program.reductions) + 8})")
        with self.block("else:"):
            self.emit("return 0")
        self.emit(f"own = work + tensor * {8 * len(self.program.places)}")

    def stage_operations(self, stage: Stage, base: int) -> None:
        def is_due(operation: int) -> str:
            return f"if (first <= {base + operation}) & ({base + operation} <= last):"

        if stage.has_prologue:
            with self.block(is_due(PROLOGUE)):
                self.prologue_body(stage)
        if stage.sweep_roots:
            with (
                self.block(is_due(SWEEP)),
                self.block(f"if {self.is_active(stage.active)}:") if stage.active else nullcontext(),
            ):
                self.sweep(stage)
        if reaching(stage, Level.TENSOR, Level.COLUMN):
            with self.block(is_due(FINISH)):
                self.finish(stage)

    def start_reductions(self, reductions: list[Node]) -> None:
        self.emit(*(f"{self.name(each)}_lanes = spread({_COMBINE[each.op][1]})" for each in reductions))

    def across_lanes(self, reduction: Node) -> str:
        return f"lane_{_COMBINE[reduction.op][0]}({self.name(reduction)}_lanes)"

    def sweep(self, stage: Stage) -> None:
        per_tensor = reaching(stage, Level.TENSOR)
        self.sweep_inputs(stage)
        self.start_reductions(per_tensor)
        if self.sparse:
            self.sparse_walk(stage)
        elif self.program.has_lines:
            self.line_walk(stage)
        elif self.program.has_blocks:
            self.block_walk(stage)
        else:
            self.emit(f"size = {self.field('size')}", f"share = (size // chunks + {BLOCK_SIZE}) & -{BLOCK_SIZE}")
            self.emit("start = chunk * share", "stop = min(start + share, size)")
            self.span(stage)
        for at, each in enumerate(per_tensor):
            self.emit(self.write("partials", f"{at} * chunks + chunk", self.across_lanes(each)))

    def finish(self, stage: Stage) -> None:
        """Chunks are fixed and added in order, so the result is the same for any number of threads."""
        for at, each in enumerate(reaching(stage, Level.TENSOR)):
            combine, nothing = _COMBINE[each.op]
            self.emit(f"result = {nothing}", "piece = 0")
            with self.block("while piece < chunks:"):
                self.emit(f"result = {combine}(result, read(partials, {at} * chunks + piece, float64))", "piece += 1")
            self.emit(self.write("own", self.program.places[each], "result"))
        self.finish_columns(stage)

    def finish_columns(self, stage: Stage) -> None:
        for each in reaching(stage, Level.COLUMN):
            self.line_shape()
            self.emit("matrix = 0")
            with self.block("while matrix < matrices:"):
                self.emit("i = 0")
                with self.block("while i < width:"):
                    self.emit(
                        f"n = min(width - i, {LANES})", "column = spread(0.0)", "piece = matrix * height // share"
                    )
                    with self.block("while piece * share < (matrix + 1) * height:"):
                        self.emit(f"column = add(column, load({self.column_sums(each, 'piece')}, i, n, float64))")
                        self.emit("piece += 1")
                    result = self.convert("column", torch.float64, each.dtype)
                    self.emit(f"store({self.pointer(each)}, matrix * width + i, n, {result})", f"i += {LANES}")
                self.emit("matrix += 1")

    def column_sums(self, reduction: Node, chunk: str) -> str:
        """Where a chunk keeps its sums for `matrix`. Matrix and chunk only grow, so their sum tells pairs apart."""
        earlier = reaching(self.stage, Level.COLUMN).index(reduction)
        before = f"{len(reaching(self.stage, Level.TENSOR))} * chunks + {earlier} * (matrices + chunks) * width"
        return f"partials + ({before} + (matrix + {chunk}) * width) * 8"

    def hoist_columns(self, stage: Stage) -> None:
        """Compute them once for the rows of `matrix` in this chunk, into the memory before the partials."""
        self.hoisted, hoisted = [], [each for each in column_inputs(stage) if each not in self.operands]
        if hoisted:
            self.emit("columns = matrix * width", "i = 0")
            with self.block("while i < width:"):
                self.emit(f"n = min(width - i, {LANES})")
                self.compute(hoisted, lambda each: each.level is Level.TENSOR, self.leaf)
                self.emit(
                    *(f"store({self.hoisted_at(at)}, i, n, {self.name(each)})" for at, each in enumerate(hoisted))
                )
                self.emit(f"i += {LANES}")
        self.hoisted = hoisted

    def hoisted_at(self, index: int) -> str:
        return f"partials - ({index + 1} * chunks - chunk) * width * 8"

    def line_shape(self) -> None:
        self.emit(*(f"{name} = {self.field(name)}" for name in ("matrices", "height", "width")))
        self.emit("share = max((matrices * height + chunks - 1) // chunks, 1)")

    def line_walk(self, stage: Stage) -> None:
        """Whole rows. A stage over rows or columns takes each matrix's as one line."""
        self.line_shape()
        if stage.domain is Level.ELEMENT:
            self.emit("line = chunk * share", "end = min(line + share, matrices * height)")
        else:
            self.emit(f"width = {'height' if stage.domain is Level.ROW else 'width'}", "height = 1")
            self.emit("line = 0", "end = matrices")
        self.emit("matrix = line // max(height, 1) - 1", "border = line")
        along, across = reaching(stage, Level.ROW, Level.MATRIX), reaching(stage, Level.COLUMN)
        with self.block("while line < end:"):
            with self.block("if line == border:"):
                self.emit("matrix += 1", "border = (matrix + 1) * height")
                self.hoist_columns(stage)
                for each in across:
                    self.emit("i = 0")
                    with self.block("while i < width:"):
                        self.emit(f"store({self.column_sums(each, 'chunk')}, i, min(width - i, {LANES}), 0.0)")
                        self.emit(f"i += {LANES}")
            self.emit("base = line * width", "columns = matrix * width - base")
            self.emit(*(f"{self.name(each)}_sums = {self.column_sums(each, 'chunk')} - base * 8" for each in across))
            self.start_reductions(along)
            if self.program.has_blocks and stage.domain is Level.ELEMENT:
                self.count_blocks()
                with self.each_block():
                    self.span(stage)
            else:
                self.emit("start = base", "stop = base + width")
                self.span(stage)
            for each in along:
                self.emit(
                    self.write(
                        self.pointer(each), "line", self.convert(self.across_lanes(each), torch.float64, each.dtype)
                    )
                )
            self.emit("line += 1")

    def count_blocks(self) -> None:
        self.emit(
            f"width = {self.width or self.field('width')}",
            f"blocks = (width + {self.segment_size - 1}) // {self.segment_size}",
        )

    def locate_block(self) -> None:
        """Block number `block` of row number `line`."""
        self.emit("base = line * width", f"start = base + block * {self.segment_size}")
        self.emit(f"stop = start + min(width - block * {self.segment_size}, {self.segment_size})")

    @contextmanager
    def each_block(self) -> Iterator[None]:
        self.emit("block = 0")
        with self.block("while block < blocks:"):
            self.locate_block()
            yield
            self.emit("block += 1")

    def block_walk(self, stage: Stage) -> None:
        self.count_blocks()
        self.emit(f"size = {self.field('height')} * blocks", "share = (size + chunks - 1) // chunks")
        self.emit("piece = chunk * share", "end = min(piece + share, size)")
        self.emit("line = piece // max(blocks, 1)", "block = piece - line * blocks")
        with self.block("while piece < end:"):
            self.locate_block()
            self.span(stage)
            self.emit("piece += 1", "block += 1")
            with self.block("if block == blocks:"):
                self.emit("line += 1", "block = 0")

    def sparse_walk(self, stage: Stage) -> None:
        self.count_blocks()
        operands = [each for each in self.sweep_operands(stage) if each.level in (Level.ELEMENT, Level.ROW)]
        row_bytes = sum(each.dtype.itemsize for each in operands if each.level is Level.ELEMENT)
        self.emit(f"near = min(width, {_PREFETCHED_ELEMENTS})", f"distance = {rows_ahead(f'near * {row_bytes}')}")
        self.emit("begin = read(bounds, first_bucket + chunk, int64)", "group = begin - distance")
        self.emit("end = begin + read(counts, first_bucket + chunk, int64)")
        self.emit(f"sums = stack_bytes({8 * self.segment_size})", "summed = sums")
        with self.block("while group < end:"):
            with self.block("if group + distance < end:"):
                self.emit("ahead = read(heads, group + distance, int32)", "line = read(ids, ahead, int64)")
                for operand in operands:
                    start, size = self.pointer_name(operand), operand.dtype.itemsize
                    line = "read(positions, ahead, int32)" if operand is self.grad else "line"
                    if operand.level is Level.ROW:
                        self.emit(f"prefetch(({start} + line * {size}) & -64, 1)")
                    else:
                        self.emit(f"prefetch({start} + {line} * width * {size}, near * {size})")
            with self.block("if group >= begin:"):
                self.emit("head = read(heads, group, int32)", "line = read(ids, head, int64)")
                self.visit_row(stage)
            self.emit("group += 1")

    def visit_row(self, stage: Stage) -> None:
        """A pass for each depth of row sums, and one that stores. The row stays in the cache between them."""
        passes = row_sum_passes(stage)
        for number, sums in enumerate([*passes, []]):
            roots = [each.args[0] for each in sums] or stage.sweep_roots
            nodes = walk(roots, lambda each: is_sweep_input(each) or each in self.row_values)
            self.row_values.update(
                self.compute([each for each in nodes if each.level is Level.ROW], self.is_known, self.leaf)
            )
            zeros = {each: self.constant(constant(0.0, each.dtype)) for each in sums}
            self.emit(*(f"{self.name(each)}_lanes = spread({zero})" for each, zero in zeros.items()))
            with self.each_block():
                if self.grad in self.sweep_operands(stage):
                    with self.block("if blocks > 1:") if number else nullcontext():
                        self.sum_duplicates()
                if sums:
                    self.add_along_row(zeros, [each for each in nodes if each.level is Level.BLOCK])
                else:
                    self.span(stage)
            self.emit(*(f"{self.name(each)} = lane_add({self.name(each)}_lanes)" for each in sums))
            self.row_values.update(sums)
        for to, value in stage.stores.items():
            if to.level is Level.ROW:
                self.emit(self.write(self.pointer_name(to), "line", self.name(value)))
        self.row_values.clear()

    def add_along_row(self, zeros: Mapping[Node, str], per_block: list[Node]) -> None:
        self.compute(per_block, self.is_known, self.leaf)
        self.emit("i = start")
        with self.block("while i < stop:"):
            self.elements([each.args[0] for each in zeros], {}, set(per_block))
            for each, zero in zeros.items():
                lanes = f"{self.name(each)}_lanes"
                self.emit(f"{lanes} = add({lanes}, first_lanes({self.name(each.args[0])}, n, {zero}))")
            self.emit(f"i += {LANES}")

    def is_known(self, value: Node) -> bool:
        return value.level is Level.TENSOR or value in self.row_values

    def is_per_span(self, value: Node) -> bool:
        """Whether it is one number for all of `start` to `stop`, and not one for the whole tensor."""
        return value.level in (Level.BLOCK, Level.MATRIX, Level.ROW) and value.level is not self.stage.domain

    def leaf(self, value: Node) -> str | None:
        if value.op == "offset":
            return "offsets(i)"
        if self.sparse and self.is_gradient(value):
            return f"load(summed, i, n, {carrier(value.dtype)})"
        if value in self.hoisted:
            return f"load({self.hoisted_at(self.hoisted.index(value))}, i - base, n, {carrier(value.dtype)})"
        if value not in self.operands:
            return None
        if self.is_per_span(value):
            index = {Level.BLOCK: "line * blocks + block", Level.MATRIX: "matrix", Level.ROW: "line"}[value.level]
            return self.read(self.pointer_name(value), index, value.dtype)
        index = "i" if value.level is self.stage.domain else "columns + i"
        return f"load({self.pointer_name(value)}, {index}, n, {carrier(value.dtype)})"

    def sum_duplicates(self) -> None:
        """Point `summed` at this segment's gradient, such that `i` indexes it."""
        assert self.grad is not None
        values, stored, dtype = self.pointer_name(self.grad), self.grad.dtype, self.summed_dtype()
        entry = f"{values} + (read(positions, {{}}, int32) * width - base) * {stored.itemsize}"
        self.emit(f"summed = {entry.format('head')}")
        is_own_row = "(read(links, head, int32) < 0) & (scales == 0)" if stored is dtype else "False"
        with self.block(f"if not ({is_own_row}):"):
            self.emit(f"summed = sums - start * {dtype.itemsize}", "i = start")
            with self.block("while i < stop:"):
                self.sum_panel(entry, stored)

    def sum_panel(self, entry: str, stored: torch.dtype) -> None:
        size = stored.itemsize
        self.emit(*start_panel("stop", stored))
        self.emit("link = head", "scout = read(links, head, int32) if i == start and is_far else int32(-1)", "lead = 0")
        with self.block("while link >= 0:"):
            with self.block(f"while scout >= 0 and lead < {_DUPLICATES_AHEAD}:"):
                self.emit(f"prefetch({entry.format('scout')} + start * {size}, (stop - start) * {size})")
                self.emit("scout = read(links, scout, int32)", "lead += 1")
            self.emit(f"entry = {entry.format('link')}", *add_row("entry", "scales", "link", stored))
            self.emit("link = read(links, link, int32)", "lead -= 1")
        self.emit(*for_each_vector(f"store(summed, {{place}}, {LANES}, {{total}})"), f"i += {PANEL_WIDTH}")

    def elements(self, roots: list[Node], stores: dict[Node, Node], known: set[Node]) -> None:
        """The start of a loop body over `start` to `stop`: compute `roots`, and store the element-wise `stores`."""
        self.emit(f"n = min(stop - i, {LANES})")

        def is_known(value: Node) -> bool:
            return self.is_known(value) or value in known

        roots = [*roots, *stores.values()]
        computed = self.compute(roots, is_known, self.leaf)
        loads = [each for each in computed if each in self.operands and each.level is Level.ELEMENT]
        # The hardware's prefetcher stops at page borders. Narrow formats are short of instructions, not of data.
        if not (self.sparse or self.program.has_blocks) and all(each.dtype.itemsize >= 4 for each in loads):
            for each in loads:
                address = f"{self.pointer_name(each)} + i * {each.dtype.itemsize} + {_BYTES_AHEAD}"
                self.emit(f"prefetch(({address}) & -64, 1)")
        self.emit(*(f"store({self.pointer_name(to)}, i, n, {self.name(value)})" for to, value in stores.items()))

    def accumulate(self, reduction: Node, column_sums: str) -> None:
        """`column_sums` is the address, index and count of the sums so far, if they are per column."""
        (combine, nothing), (summand,) = _COMBINE[reduction.op], reduction.args
        new = self.name(summand)
        if reduction.op != "block_max":
            new = self.convert(new, summand.dtype, torch.float64)
        if reduction.op == "square_sum":
            new = f"mul({new}, {new})"
        if reduction.level is Level.COLUMN:
            self.emit(f"store({column_sums}, add(load({column_sums}, float64), {new}))")
        else:
            so_far = f"{self.name(reduction)}_lanes"
            self.emit(f"{so_far} = {combine}({so_far}, first_lanes({new}, n, {nothing}))")

    def span(self, stage: Stage) -> None:
        """Elements `start` to `stop`. Values that need a block's maximum wait for a second loop."""
        nodes = walk(stage.sweep_roots, lambda each: is_sweep_input(each) or each in (*self.hoisted, *self.row_values))
        maxima = [each for each in nodes if each.op == "block_max"]
        late = set(maxima)
        for each in nodes:
            if any(arg in late for arg in each.args):
                late.add(each)
        per_block = list(filter(self.is_per_span, nodes))
        needed_late = dict.fromkeys(arg for each in nodes if each in late and each not in maxima for arg in each.args)
        carried = [each for each in needed_late if each not in late and each.level in (Level.ELEMENT, Level.COLUMN)]
        stores = {to: value for to, value in stage.stores.items() if to.level is stage.domain}

        self.compute([each for each in per_block if each not in late], self.is_known, self.leaf)
        self.start_reductions(maxima)
        self.emit(*(f"{self.name(each)}_kept = stack_bytes({BLOCK_SIZE * 8})" for each in carried))
        self.emit("i = start")
        with self.block("while i < stop:"):
            early_stores = {to: value for to, value in stores.items() if value not in late}
            self.elements(
                [*(each.args[0] for each in (*stage.reductions, *maxima)), *carried], early_stores, set(per_block)
            )
            for each in (*stage.reductions, *maxima):
                self.accumulate(each, f"{self.name(each)}_sums, i, n")
            for each in carried:
                kept = self.name(each) if each.dtype is not torch.bool else f"convert({self.name(each)}, float32)"
                self.emit(f"store({self.name(each)}_kept, i - start, {LANES}, {kept})")
            self.emit(f"i += {LANES}")
        if not maxima:
            return

        self.emit(*(f"{self.name(each)} = {self.across_lanes(each)}" for each in maxima))
        self.compute(per_block, lambda each: each in maxima or each not in late, self.leaf)
        for to, value in stage.stores.items():
            if to.level is Level.BLOCK:
                self.emit(self.write(self.pointer_name(to), "line * blocks + block", self.name(value)))
        self.emit("i = start")
        with self.block("while i < stop:"):
            for each in carried:
                dtype = torch.float32 if each.dtype is torch.bool else each.dtype
                kept = f"load({self.name(each)}_kept, i - start, {LANES}, {carrier(dtype)})"
                self.emit(f"{self.name(each)} = {self.convert(kept, dtype, each.dtype)}")
            self.elements([], {to: value for to, value in stores.items() if value in late}, {*per_block, *carried})
            self.emit(f"i += {LANES}")
