"""A program as the source of Triton kernels. A stage has up to three: a prologue, a sweep, and a finish of its sums.

The prologue is a launch of its own, or the chunks of one tensor would race on its count. Sums are left in parts, which
the finish adds in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache

import torch

from stepfuse.backends.gpu.duplicates import BAD_KEY, ID_BITS, Runs
from stepfuse.backends.gpu.reductions import Accumulator
from stepfuse.backends.gpu.spelling import (
    SETTINGS,
    TritonPrinter,
    as_pointer,
    carrier,
    coarse_values,
    gradient_slot,
    row_width,
)
from stepfuse.backends.gpu.walks import BRANCHES, FLAT_CHUNK, FLAT_TILE, PER_THREAD, SPARSE, Walk, walk_of
from stepfuse.graph.nodes import Level, Node, walk
from stepfuse.graph.stages import Program, Stage, is_prologue_input, is_sweep_input, row_sum_passes

_HEADER = """\
import triton
import triton.language as tl

from stepfuse.backends.gpu.library import add_parts, largest, number_at, power
"""
# Every kernel's first arguments: the addresses of the members' rows and of their records.
_TABLES = {"table": torch.int64, "records": torch.float64}

Arguments = dict[str, torch.dtype | None]  # the dtype that each one points to, if it is an address


@cache
def gpu_source(program: Program) -> str:
    printer = _KernelPrinter(program)
    for index, stage in enumerate(program.stages):
        printer.stage_kernels(index, stage)
    if program.sparse:
        printer.way = SPARSE
        printer.make_keys()
        printer.add_duplicates()
    return _HEADER + printer.text()


def shared_names(stage: Stage) -> list[str]:
    """The shared numbers that a stage's prologue takes, in the order of its arguments."""
    values = walk([*stage.coefficients, *stage.scalar_stores.values()], is_prologue_input)
    return list(dict.fromkeys(each.attr for each in values if each.op == "shared"))


class _KernelPrinter(TritonPrinter):
    """In a sweep, `entry` points to the member's entry in the walk's table, and `chunk` counts from its first."""

    stage: Stage
    way: Walk
    accumulators: dict[Node, Accumulator]

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.grad = gradient_slot(program) if program.sparse else program.grad
        # What a sparse walk has computed for the rows that it is at.
        self.row_values: set[Node] = set()

    def stage_kernels(self, index: int, stage: Stage) -> None:
        self.stage, self.way, self.coarse = stage, walk_of(self.program, stage), coarse_values(stage)
        per_tensor = [each for each in stage.reductions if each.level is Level.TENSOR]
        self.accumulators = {each: Accumulator.of(self.name(each), each, self.sparse) for each in per_tensor}
        if stage.has_prologue:
            self.prologue(f"prologue{index}")
        if stage.sweep_roots:
            self.sweep(f"sweep{index}")
        if stage.reductions:
            self.finish(f"finish{index}")

    @contextmanager
    def kernel(self, name: str, arguments: Arguments, tiled: bool = False) -> Iterator[None]:
        arguments = {**_TABLES, **arguments}
        signature = [f"{each}: tl.int64" for each in arguments] + [
            "ROWS: tl.constexpr",
            "COLUMNS: tl.constexpr",
        ] * tiled
        self.emit("", "", f"@triton.jit(do_not_specialize={list(arguments)})")
        with self.block(f"def {name}({', '.join(signature)}):"):
            # The interpreter gives a small argument 32 bits.
            self.emit(*(f"{each} = {as_pointer(f'{each}.to(tl.int64)', to)}" for each, to in arguments.items() if to))
            yield

    def entry(self, name: str) -> str:
        return self.read("entry", self.way.fields.index(name), torch.int64)

    def fetch(self, *names: str) -> None:
        self.emit(*(f"{each} = {self.entry(each)}" for each in names))

    def locate(self, member: str) -> None:
        self.emit(f"member = {member}", f"row = table + member * {row_width(self.program)}")
        self.emit(f"own = records + member * {len(self.program.places)}")

    def locate_entry(self) -> None:
        self.emit(f"entry = entries + tl.program_id(0).to(tl.int64) * {len(self.way.fields)}")
        self.locate(self.entry("member"))

    def locate_chunk(self) -> None:
        """A binary search, so that no table has a row for each chunk."""
        self.emit("task = first_task.to(tl.int64) + tl.program_id(0)", "entry = entries", "span = members")
        with self.block("while span > 1:"):
            self.emit("half = span // 2", f"jump = half * {len(self.way.fields)}")
            self.emit("entry += tl.where(tl.load(entry + jump) <= task, jump, 0)", "span -= half")
        self.locate(self.entry("member"))
        self.emit(f"chunk = task - {self.entry('first')}")

    def walk_arguments(self) -> Arguments:
        runs = {**dict.fromkeys(Runs._fields, torch.int64), "trees": self.summed_dtype()} if self.sparse else {}
        return {"entries": torch.int64, "members": None, "first_task": None, **runs}

    def parts_arguments(self) -> Arguments:
        return {self.parts(each): each.dtype for each in self.stage.reductions}

    def parts(self, reduction: Node) -> str:
        return f"parts{self.stage.reductions.index(reduction)}"

    def own_parts(self, reduction: Node) -> str:
        return f"{self.parts(reduction)} + {self.entry(self.way.parts_field(reduction.level))}"

    def prologue(self, name: str) -> None:
        places = map(self.program.shared.index, shared_names(self.stage))
        with self.kernel(name, dict.fromkeys(f"{part}{at}" for at in places for part in ("bits", "reference"))):
            self.locate("tl.program_id(0).to(tl.int64)")
            self.emit(f"settings = table + {self.read('row', SETTINGS, torch.int64)}")
            self.prologue_body(self.stage)

    def finish(self, name: str) -> None:
        """A program for each entry. The last entry spans all chunks, so its record gets the members' total."""
        with self.kernel(name, {"entries": torch.int64, **self.parts_arguments()}):
            self.locate_entry()
            for each in self.line_sums():
                column = each.level is Level.COLUMN
                self.emit(f"terms = {self.entry('strips' if column else 'blocks')}")
                with self.block("if terms > 1:"):
                    count = f"{self.entry('matrices')} * {self.entry('width' if column else 'height')}"
                    self.emit(f"add_parts({self.own_parts(each)}, {self.pointer(each)}, {count}, terms)")
            if self.accumulators:
                with self.block("if tl.program_id(1) == 0:"):
                    self.finish_tensor()

    def finish_tensor(self) -> None:
        totals = {
            each: Accumulator(self.name(each), "max" if each.op == "max" else "sum", torch.float64)
            for each in self.accumulators
        }
        self.emit(f"task = {self.entry('first')}", f"stop = task + {self.entry('chunks')}")
        self.emit(*(line for total in totals.values() for line in total.start(f"({FLAT_TILE},)")))
        with self.block("while task < stop:"):
            self.emit(f"i = task + tl.arange(0, {FLAT_TILE})", f"task += {FLAT_TILE}")
            for each, total in totals.items():
                self.emit(*total.add(f"tl.load({self.parts(each)} + i, mask=i < stop, other={total.identity})", None))
        for each, total in totals.items():
            self.emit(*total.combine(), self.write("own", self.program.places[each], total.name))

    def line_sums(self) -> list[Node]:
        return [each for each in self.stage.reductions if each not in self.accumulators]

    def sweep(self, name: str) -> None:
        way, active = self.way, self.stage.active
        with self.kernel(name, self.walk_arguments() | self.parts_arguments(), tiled=way.by_rows):
            self.locate_chunk()
            if way.by_rows:
                self.locate_tile()
            shape = "(ROWS, COLUMNS)" if way.by_rows else f"({FLAT_TILE},)"
            self.emit(*(line for each in self.accumulators.values() for line in each.start(shape)))
            with self.block(f"if {self.is_active(active)}:") if active else nullcontext():
                self.sweep_inputs(self.stage)
                (self.sparse_walk if way.sparse else self.rows_walk if way.by_rows else self.flat_walk)()
            for each, accumulator in self.accumulators.items():
                self.emit(*accumulator.combine(), self.write(self.parts(each), "task", accumulator.name))

    @contextmanager
    def if_aligned(self, *conditions: str) -> Iterator[None]:
        """A branch in which Triton may use 16-byte accesses."""
        vectors = [each for each in self.sweep_operands(self.stage) if each.level is self.stage.domain]
        addresses = " | ".join(map(self.address, vectors)) or "task * 0"
        with self.block(f"if {' & '.join(f'({each})' for each in (f'({addresses}) & 15 == 0', *conditions))}:"):
            self.emit(*(f"{self.pointer_name(each)} = tl.multiple_of({self.pointer(each)}, 16)" for each in vectors))
            yield

    def flat_walk(self) -> None:
        """Whole tiles of aligned tensors need no mask. A second loop takes all else."""
        self.emit(f"start = chunk * {FLAT_CHUNK}", f"stop = tl.minimum(start + {FLAT_CHUNK}, {self.entry('width')})")
        self.emit(f"column = tl.arange(0, {FLAT_TILE})")
        with self.if_aligned(), self.block(f"while start + {FLAT_TILE} <= stop:"):
            self.emit(f"base = start // {FLAT_TILE} * {FLAT_TILE}")
            self.elements(masked=False)
            self.emit(f"start += {FLAT_TILE}")
        # Narrow accesses need more registers, and the hungrier loop sets the kernel's number. Lanes fix the tile.
        tile = FLAT_TILE if self.accumulators else FLAT_TILE // 2
        self.emit(f"column = tl.arange(0, {tile})")
        with self.block("while start < stop:"):
            self.emit("base = start", "mask = column < (stop - start).to(tl.int32)")
            self.elements()
            self.emit(f"start += {tile}")

    def locate_tile(self) -> None:
        self.fetch("width", "blocks")
        self.emit("block = chunk % blocks", "first_slot = chunk // blocks * ROWS")
        self.emit("slot = first_slot + tl.arange(0, ROWS)[:, None]")
        self.emit("column = tl.arange(0, COLUMNS)[None, :]")
        self.locate_block()

    def locate_block(self) -> None:
        self.emit("left = block * COLUMNS", "room = tl.minimum(width - left, COLUMNS).to(tl.int32)")

    def rows_walk(self) -> None:
        self.fetch("matrices", "height", "strips")
        self.emit("matrix = slot // strips", "strip = slot - matrix * strips", "slots = matrix < matrices")
        # A matrix's first `longer` strips have one more row.
        self.emit("fewest = (height // strips).to(tl.int32)", "longer = height % strips", "first = first_slot % strips")
        self.emit("length = tl.where(slots, fewest + (strip < longer).to(tl.int32), 0)")
        self.emit("longest = fewest + (tl.where(first + ROWS > strips, 0, first) < longer).to(tl.int32)")
        self.compute(filter(self.is_fixed, walk(self.stage.sweep_roots, is_sweep_input)), self.is_tensors, self.leaf)
        for each in self.line_sums():
            name, terms = self.name(each), "strips" if each.level is Level.COLUMN else "blocks"
            self.emit(f"{name}_at = {self.own_parts(each)} if {terms} > 1 else {self.pointer(each)}")
            if each.level is Level.COLUMN:
                self.emit(f"{name} = tl.full((ROWS, COLUMNS), 0.0, {carrier(each.dtype)})")
            else:
                self.emit(f"{name}_at += block * matrices * height")
        self.emit(f"VECTOR: tl.constexpr = COLUMNS if COLUMNS < {PER_THREAD} else {PER_THREAD}")
        with self.if_aligned("width % VECTOR == 0"):
            self.strips("width // VECTOR * VECTOR", "room // VECTOR * VECTOR")
        with self.block("else:"):
            self.strips("width", "room")
        for each in self.line_sums():
            if each.level is Level.COLUMN:
                place = f"{self.name(each)}_at + ((strip * matrices + matrix) * width + left) + column"
                self.emit(f"tl.store({place}, {self.name(each)}, mask=slots & (column < room))")

    def strips(self, width: str, room: str) -> None:
        self.emit("line = matrix * height + strip", "done = tl.full((), 0, tl.int32)")
        with self.block("while done < longest:"):
            self.emit("lines = done < length", f"mask = lines & (column < {room})", f"base = line * ({width}) + left")
            self.elements()
            self.emit("line += strips", "done += 1")

    def make_keys(self) -> None:
        with self.kernel("make_keys", {"entries": torch.int64, "keys": torch.int64}):
            self.locate_entry()
            self.fetch("ids", "id_count", "first_id", "limit")
            self.emit(f"start = tl.program_id(1).to(tl.int64) * {FLAT_TILE}")
            with self.block("while start < id_count:"):
                self.emit(f"i = start + tl.arange(0, {FLAT_TILE})", f"start += tl.num_programs(1) * {FLAT_TILE}")
                self.emit(f"line = tl.load({as_pointer('ids', torch.int64)} + i, mask=i < id_count)")
                key = f"tl.where((line >= 0) & (line < limit), (member << {ID_BITS}) + line, member - {BAD_KEY})"
                self.emit(f"tl.store(keys + first_id + i, {key}, mask=i < id_count)")

    def add_duplicates(self) -> None:
        """One level of the trees over long runs: a node adds its `BRANCHES` children, which lie `stride` keys apart.

        The lowest nodes are stored, and higher ones replace their first child. Of `BRANCHES` keys in a row, at most
        two have a node: one in a run that began before them, and one that begins a run. Each has a slot.
        """
        with self.kernel("add_duplicates", self.walk_arguments() | {"stride": None}, tiled=True):
            self.locate_chunk()
            self.locate_tile()
            self.fetch("first_id", "id_count", "sources", "weights")
            with self.block(f"if first_slot // 2 * {BRANCHES} < id_count:"):
                self.emit(f"low = first_id + slot // 2 * {BRANCHES}", "begins = slot % 2 == 1")
                self.find_run(f"tl.load(runs + tl.minimum(low + slot % 2 * {BRANCHES - 1}, first_id + id_count - 1))")
                self.emit(f"rank = tl.where(begins, 0, (low - start + {BRANCHES - 1}) // {BRANCHES} * {BRANCHES})")
                self.emit(f"due = (length > {BRANCHES}) & (begins == (start >= low)) & (rank < length)")
                self.emit(f"due &= rank % (stride * {BRANCHES}) == 0", "mask = due & (column < room)")
                self.emit(f"terms = tl.where(due, tl.minimum((length - rank + stride - 1) // stride, {BRANCHES}), 0)")
                self.emit(f"gradient = tl.full((ROWS, COLUMNS), 0.0, {carrier(self.summed_dtype())})")
                with self.block("if stride == 1:"):
                    self.add_given_rows("rank + term")
                with self.block("else:"), self.each_term():
                    node = self.node("rank + term * stride")
                    self.emit(f"gradient += tl.load({node}, mask=mask & (term < terms), other=0)")
                self.emit(f"tl.store({self.node('rank')}, gradient, mask=mask)")

    def find_run(self, run: str) -> None:
        self.emit(f"run = starts + {run}", "start = tl.load(run)", "length = tl.load(run + 1) - start")

    def node(self, rank: str) -> str:
        """Pointers to the tree's node for the key of that rank in the run."""
        slot = f"(start - first_id + {rank}) // {BRANCHES} * 2 + ({rank} == 0).to(tl.int64)"
        return f"trees + ({self.entry('tree')} + left + ({slot}) * width) + column"

    def add_given_rows(self, rank: str) -> None:
        """Add the gradient's values for the key of that rank in the run, for each `term`."""
        assert self.grad is not None
        dtype = self.summed_dtype()
        with self.each_term():
            self.emit("wanted = term < terms", f"given = tl.load(order + start + {rank}, mask=wanted) - first_id")
            self.emit(f"scale = tl.full((ROWS, 1), 1.0, {carrier(dtype)})")
            with self.block("if weights != 0:"):
                weight = f"tl.load({as_pointer('weights', torch.float64)} + given, mask=wanted, other=0)"
                self.emit(f"scale = {self.convert(weight, torch.float64, dtype)}")
            with self.block("if sources != 0:"):
                self.emit(f"given = tl.load({as_pointer('sources', torch.int32)} + given, mask=wanted).to(tl.int64)")
            values = f"tl.load({self.pointer(self.grad)} + (given * width + left) + column, mask & wanted, other=0)"
            self.emit(f"gradient += {self.convert(values, self.grad.dtype, dtype)} * scale")

    @contextmanager
    def each_term(self) -> Iterator[None]:
        self.emit("term = tl.full((), 0, tl.int32)", "most = tl.max(terms.to(tl.int32))")
        with self.block("while term < most:"):
            yield
            self.emit("term += 1")

    def sparse_walk(self) -> None:
        """Each row of the tile takes a run. If there are values per row, the first block's program does all blocks."""
        has_rows = any(
            each.level is Level.ROW for each in (*walk(self.stage.sweep_roots, is_sweep_input), *self.stage.stores)
        )
        self.fetch("first_id", "id_count", "sources", "weights")
        self.emit("first_run = tl.load(runs + first_id)", "last_run = tl.load(runs + first_id + id_count - 1)")
        with self.block(f"if (first_run + first_slot <= last_run){' & (block == 0)' * has_rows}:"):
            self.emit("lines = first_run + slot <= last_run")
            self.find_run("tl.minimum(first_run + slot, last_run)")
            self.emit(f"terms = tl.where(lines & (length <= {BRANCHES}), length, 0).to(tl.int32)")
            self.emit(f"line = tl.load(keys + start) - (member << {ID_BITS})")
            if has_rows:
                self.visit_rows()
            else:
                self.sum_duplicates()
                self.elements()

    def sum_duplicates(self) -> None:
        """A long run's sum is at the root of its tree."""
        self.emit("mask = lines & (column < room)", "base = line * width + left")
        self.emit(f"gradient = tl.load({self.node('start * 0')}, mask=mask & (length > {BRANCHES}), other=0)")
        self.add_given_rows("term")

    def visit_rows(self) -> None:
        """A pass along the rows for each depth of their sums, and one that stores."""
        for sums in [*row_sum_passes(self.stage), []]:
            roots = [each.args[0] for each in sums] or self.stage.sweep_roots
            per_row = [each for each in walk(roots, self.is_ready) if each.level is Level.ROW]
            self.row_values.update(self.compute(per_row, self.is_known, self.leaf))
            self.emit(*(f"{self.name(each)} = tl.full((ROWS, 1), 0.0, {carrier(each.dtype)})" for each in sums))
            self.emit("block = chunk * 0")
            with self.block("while block < blocks:"):
                self.locate_block()
                self.sum_duplicates()
                if sums:
                    self.compute(roots, self.is_known, self.leaf)
                else:
                    self.elements()
                for each in sums:
                    term = f"tl.where(mask, {self.name(each.args[0])}, 0.0)"
                    self.emit(f"{self.name(each)} += tl.sum({term}, 1, keep_dims=True)")
                self.emit("block += 1")
            self.row_values.update(sums)
        self.emit("tl.debug_barrier()")  # every thread of a row reads its state, and one writes it
        for to, value in self.stage.stores.items():
            if to.level is Level.ROW:
                self.emit(self.access("tl.store", to, [self.name(value)], masked=True))
        self.row_values.clear()

    def is_tensors(self, value: Node) -> bool:
        return value.level is Level.TENSOR

    def is_fixed(self, value: Node) -> bool:
        """Whether a value stays the same down a strip."""
        return self.stage.domain is Level.ELEMENT and value.level in (Level.COLUMN, Level.MATRIX)

    def is_known(self, value: Node) -> bool:
        return self.is_tensors(value) or self.is_fixed(value) or value in self.row_values

    def is_ready(self, value: Node) -> bool:
        return self.is_known(value) or is_sweep_input(value)

    def place(self, operand: Node) -> tuple[str, str]:
        """The pointers to an operand's part of the tile, and their mask."""
        if operand.level is self.stage.domain:
            offsets, mask = "base + column", "mask"
        elif operand.level is Level.BLOCK:
            offsets, mask = "(line * blocks + block)", f"lines & {self.convert('room', torch.int32, torch.bool)}"
        elif operand.level is Level.COLUMN:
            offsets, mask = "(matrix * width + left) + column", "slots & (column < room)"
        else:
            offsets, mask = ("matrix", "slots") if self.is_fixed(operand) else ("line", "lines")
        return f"{self.pointer_name(operand)} + {offsets}", mask

    def access(self, function: str, operand: Node, values: Sequence[str], masked: bool) -> str:
        pointers, mask = self.place(operand)
        return f"{function}({', '.join([pointers, *values, *[f'mask={mask}'] * masked])})"

    def leaf(self, value: Node, masked: bool = True) -> str | None:
        if value.op == "offset":
            return "base.to(tl.int32) + column"
        if self.sparse and self.is_gradient(value):
            return "gradient"
        return self.access("tl.load", value, (), masked) if value in self.operands else None

    def elements(self, masked: bool = True) -> None:
        stage = self.stage
        # Loads come first, since the compiler moves none across the branches inside exact divisions.
        loads = [each for each in walk(stage.sweep_roots, self.is_ready) if each in self.operands]
        loads = [each for each in loads if not (self.sparse and each is self.grad)]
        self.compute([*loads, *stage.sweep_roots], self.is_known, lambda each: self.leaf(each, masked))
        for to, value in stage.stores.items():
            if to.level in (stage.domain, Level.BLOCK):
                self.emit(self.access("tl.store", to, [self.name(value)], masked))
        for each, accumulator in self.accumulators.items():
            self.emit(*accumulator.add(self.name(each.args[0]), "mask" if masked else None))
        for each in self.line_sums():
            name, term = self.name(each), self.name(each.args[0])
            term = f"tl.where(mask, {term}{f' * {term}' * (each.op == 'square_sum')}, 0.0)"
            if each.level is Level.COLUMN:
                self.emit(f"{name} += {term}")
            else:
                self.emit(f"tl.store({name}_at + line, tl.sum({term}, 1, keep_dims=True), mask=lines)")
