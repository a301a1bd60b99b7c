"""A program as the source of Triton kernels: a prologue and a sweep for each stage.

The prologue is a launch of its own, or the blocks of one tensor would race on its count.
"""

from __future__ import annotations

import torch

from stepfuse.backends.printer import Printer, literal, type_name
from stepfuse.graph.nodes import BLOCK_SIZE, Level, Node
from stepfuse.graph.stages import Program, Stage

# A program loops over its chunk in tiles. Larger tiles spill registers, and smaller ones lose 16-byte accesses.
CHUNK_SIZE, _TILE, _UNALIGNED_TILE = 8192, 1024, 512
# A sparse key is the tensor's index above this many bits of row id.
ID_BITS = 40
# How many numbers of a row's duplicates are loaded at a time.
_DUPLICATES_TILE = 2048

_HEADER = "import triton\nimport triton.language as tl\n"

_OPERATIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "{0} * -1",
    "absolute": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "floor": "tl.floor({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "tl.where({0}, {1}, {2})",
    "bit_and": "{0} & {1}",
    "bit_or": "{0} | {1}",
    "bit_xor": "{0} ^ {1}",
    "shift_left": "{0} << {1}",
    "shift_right": "({0}.to(tl.uint32, bitcast=True) >> {1}.to(tl.uint32)).to(tl.int32, bitcast=True)",
    "block_max": "tl.max(tl.where(mask, {0}, 0), 1, keep_dims=True)",
    "power": "power({0}, {1})",
}
# Triton's plain forms of these are approximate in float32.
_EXACT_FLOAT32 = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}

# libdevice's pow is missing from Triton's interpreter.
_POWER = """

@triton.jit
def power(base, exponent):
    size = tl.where(exponent == 0, 1.0, tl.exp(exponent * tl.log(tl.abs(base))))
    parity = exponent - 2 * tl.floor(exponent * 0.5)
    return tl.where(base >= 0, size, tl.where(parity == 0, size, tl.where(parity == 1, -size, float("nan"))))
"""


def _carrier(dtype: torch.dtype) -> str:
    """bfloat16 travels as int16, which every target and the interpreter convert alike."""
    return "tl." + {torch.bfloat16: "int16", torch.bool: "int1"}.get(dtype, type_name(dtype))


def gpu_source(program: Program, sparse: bool) -> str:
    printer = _GpuPrinter(program, sparse)
    for index, stage in enumerate(program.stages):
        printer.prologue(index, stage)
        printer.sweep(index, stage)
    return _HEADER + _POWER + printer.text()


class _GpuPrinter(Printer):
    def read(self, base: str, index: str | int, dtype: torch.dtype) -> str:
        return f"tl.load({base} + {index})"

    def write(self, base: str, index: str | int, value: str) -> str:
        return f"tl.store({base} + {index}, {value})"

    def constant(self, value: Node) -> str:
        text = literal(value.attr)
        number = f'float("{text}")' if text.lstrip("-") in ("inf", "nan") else text
        return f"tl.full((), {number}, {_carrier(value.dtype)})"

    def convert(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        if source is target:
            return value
        if source is torch.bfloat16:
            return self.convert(f"({value}.to(tl.int32) << 16).to(tl.float32, bitcast=True)", torch.float32, target)
        if target is torch.bfloat16:
            return f"({self.convert(value, source, torch.float32)}.to(tl.int32, bitcast=True) >> 16).to(tl.int16)"
        if target is torch.bool:
            return f"({value} != 0)"
        if source.is_floating_point and not target.is_floating_point:
            value += ".to(tl.int64)"
        return f"{value}.to({_carrier(target)})"

    def operation(self, value: Node, args: list[str]) -> str:
        if value.op == "bitcast":
            return f"{args[0]}.to({_carrier(value.dtype)}, bitcast=True)"
        exact = _EXACT_FLOAT32.get(value.op) if value.dtype is torch.float32 else None
        return (exact or _OPERATIONS[value.op]).format(*args)

    def address(self, operand: Node) -> str:
        return self.read("row", self.layout.operands[operand], torch.int64)

    def pointer(self, operand: Node) -> str:
        return f"{self.address(operand)}.to(tl.pointer_type({_carrier(operand.dtype)}))"

    def locate(self) -> None:
        self.emit(
            f"row = table + tensor * {self.layout.table_width}", f"own = work + tensor * {self.layout.work_width}"
        )

    def prologue(self, index: int, stage: Stage) -> None:
        self.emit("", "", "@triton.jit")
        with self.block(f"def prologue{index}(table, numbers, work):"):
            self.emit("tensor = tl.program_id(0).to(tl.int64)")
            self.locate()
            with self.block(f"if {self.field('present')} != 0:"):
                self.emit(f"settings = numbers + {self.field('group')} * {self.layout.numbers_width}")
                self.prologue_body(stage)
            with self.block("else:"):
                self.emit(self.write("own", self.program.columns[stage.active], "0.0"))

    def sweep(self, index: int, stage: Stage) -> None:
        walk_arguments = "keys, order, ends, COLUMNS: tl.constexpr" if self.sparse else "owners"
        self.emit("", "", "@triton.jit")
        with self.block(f"def sweep{index}(table, work, partials, {walk_arguments}):"):
            self.emit("chunk = tl.program_id(0).to(tl.int64)")
            condition = self.is_active(stage)
            if self.sparse:
                # One program per entry. The first of each run of equal keys takes the row.
                self.emit("key = tl.load(keys + chunk)", f"tensor = key >> {ID_BITS}")
                condition = f"({condition}) & (tl.load(keys + chunk - 1, mask=chunk > 0, other=-1) != key)"
            else:
                self.emit("tensor = tl.load(owners + chunk).to(tl.int64)")
            self.locate()
            self.emit(*(f"{self.name(each)} = tl.full((), 0.0, tl.float64)" for each in stage.sums))
            if self.sweep_roots(stage):
                with self.block(f"if {condition}:"):
                    self.sweep_inputs(stage)
                    (self.sparse_walk if self.sparse else self.dense_walk)(stage)
            for at, each in enumerate(stage.sums):
                self.emit(self.write("partials", f"chunk * {len(stage.sums)} + {at}", self.name(each)))

    def dense_walk(self, stage: Stage) -> None:
        """Two copies of the body: one that Triton may turn into 16-byte accesses, and one for all else."""
        vectors = [each for each in self.sweep_operands(stage) if each.level in (Level.ELEMENT, Level.COLUMN)]
        self.emit(f"start = (chunk - {self.field('first_chunk')}) * {CHUNK_SIZE}", f"size = {self.field('size')}")
        aligned = f"(({' | '.join(map(self.address, vectors))}) & 15) == 0"
        if self.layout.by_segment:
            self.emit(f"width = {self.field('width')}", f"blocks = (width + {BLOCK_SIZE - 1}) // {BLOCK_SIZE}")
            self.emit(
                "height = size // width", f"stop = tl.minimum(start + {CHUNK_SIZE}, height * blocks * {BLOCK_SIZE})"
            )
            bound, even = "width", "width % 16 == 0"
        else:
            self.emit(f"stop = tl.minimum(start + {CHUNK_SIZE}, size)")
            bound, even = "stop", "stop % 16 == 0"
        with self.block(f"if ({aligned}) & ({even}):"):
            self.emit(*(f"{self.pointer_name(each)} = tl.multiple_of({self.pointer(each)}, 16)" for each in vectors))
            self.tiles(stage, f"{bound} // 16 * 16", _TILE)
        with self.block("else:"):
            self.tiles(stage, bound, _UNALIGNED_TILE)

    def tiles(self, stage: Stage, bound: str, size: int) -> None:
        self.emit(f"bound = {bound}", "tile = start")
        with self.block("while tile < stop:"):
            if self.layout.by_segment:
                # 64-bit division is slow, and a tensor has fewer than 2**31 segments.
                self.emit(
                    f"segment = (tile // {BLOCK_SIZE}).to(tl.int32) + tl.arange(0, {size // BLOCK_SIZE})[:, None]"
                )
                self.emit("line = (segment // blocks.to(tl.int32)).to(tl.int64)", "block = segment - line * blocks")
                self.emit(
                    f"column = block * {BLOCK_SIZE} + tl.arange(0, {BLOCK_SIZE})[None, :]", "lines = line < height"
                )
                self.emit("i = line * bound + column", "mask = lines & (column < bound)")
            else:
                self.emit(f"i = tile + tl.arange(0, {size})", "mask = i < bound")
            self.elements(stage)
            self.emit(f"tile += {size}")

    def sparse_walk(self, stage: Stage) -> None:
        assert self.grad is not None
        values, dtype = self.pointer_name(self.grad), self.summed_dtype()
        self.emit(f"width = {self.field('width')}", f"blocks = (width + {BLOCK_SIZE - 1}) // {BLOCK_SIZE}")
        self.emit(f"first = {self.field('first_chunk')}", "end = tl.load(ends + chunk)")
        self.emit(f"line = (key - (tensor << {ID_BITS})) + tl.zeros((1, 1), tl.int64)", "lines = line >= 0")
        self.emit("block = tl.full((), 0, tl.int64)")
        with self.block("while block * COLUMNS < width:"):
            self.emit(
                "column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]",
                "i = line * width + column",
                "mask = column < width",
            )
            entry = f"tl.load({values} + (tl.load(order + chunk) - first) * width + column, mask=mask, other=0)"
            self.emit(f"gradient = {self.convert(entry, self.grad.dtype, dtype)}", "link = chunk + 1")
            with self.block("while link < end:"):
                self.emit(f"links = link + tl.arange(0, {_DUPLICATES_TILE} // COLUMNS)[:, None]")
                self.emit("positions = tl.load(order + links, mask=links < end, other=0) - first")
                entries = f"tl.load({values} + positions * width + column, mask=mask & (links < end), other=0)"
                self.emit(f"gradient += tl.sum({self.convert(entries, self.grad.dtype, dtype)}, 0, keep_dims=True)")
                self.emit(f"link += {_DUPLICATES_TILE} // COLUMNS")
            self.elements(stage)
            self.emit("block += 1")

    def place(self, operand: Node) -> tuple[str, str]:
        """The pointers to an operand's part of the tile, and their mask."""
        index = {
            Level.BLOCK: "line * blocks + block",
            Level.ROW: "line",
            Level.COLUMN: f"line // {self.field('height')} * bound + column",
        }.get(operand.level, "i")
        return f"{self.pointer_name(operand)} + ({index})", "lines" if operand.level in (
            Level.BLOCK,
            Level.ROW,
        ) else "mask"

    def leaf(self, value: Node) -> str | None:
        if value.op == "offset":
            return "i.to(tl.int32)"
        if self.sparse and self.is_gradient(value):
            return "gradient"
        return "tl.load({}, mask={}, other=0)".format(*self.place(value)) if value in self.layout.operands else None

    def elements(self, stage: Stage) -> None:
        self.compute(self.sweep_roots(stage), lambda each: each.level is Level.TENSOR, self.leaf)
        for target, value in stage.sweep_stores.items():
            pointers, mask = self.place(target)
            self.emit(f"tl.store({pointers}, {self.name(value)}, mask={mask})")
        for each in stage.sums:
            self.emit(f"{self.name(each)} += tl.sum(tl.where(mask, {self.name(each.args[0])}, 0.0))")
