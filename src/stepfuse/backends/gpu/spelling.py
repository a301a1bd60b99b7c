"""A graph's operations and tables in Triton's language."""

from __future__ import annotations

from collections import Counter
from collections.abc import Set

import torch

from stepfuse.backends.printer import Printer, literal, type_name
from stepfuse.backends.runner import FIELDS
from stepfuse.graph.nodes import GRAD, PARAM, Level, Node, walk
from stepfuse.graph.stages import Program, Stage, is_sweep_input

# A member's row in the table: `FIELDS`, where its group's numbers are, then an address for each operand.
SETTINGS, FIRST_ADDRESS = len(FIELDS), len(FIELDS) + 1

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
    "flush": "{0} + 0.0",  # subnormals cost a GPU nothing, so only -0 changes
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
# Triton's plain forms of these are approximate in float32, and half as long or less.
_EXACT = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}


def carrier(dtype: torch.dtype) -> str:
    """bfloat16 travels as int16, which every target and the interpreter convert alike."""
    return "tl." + {torch.bfloat16: "int16", torch.bool: "int1"}.get(dtype, type_name(dtype))


def as_pointer(address: str, dtype: torch.dtype) -> str:
    return f"{address}.to(tl.pointer_type({carrier(dtype)}))"


def gradient_slot(program: Program) -> Node:
    """A sparse program has one, even if it uses only the ids."""
    return next(each for each in program.slots if each.attr == GRAD)


def row_width(program: Program) -> int:
    return FIRST_ADDRESS + len(program.slots) + len(program.scratch)


def coarse_values(stage: Stage) -> set[Node]:
    """The values of a sweep in which a number format hides an error of a float32's last two bits.

    Either they come from state of 8 bits or in bfloat16, or all that is stored from them is narrower than a float32.
    """
    coarse: set[Node] = set()
    for each in walk(stage.sweep_roots, is_sweep_input):
        is_state = each.op == "load" and each.attr not in (PARAM, GRAD)
        if (is_state and (each.dtype is torch.bfloat16 or each.level is Level.BLOCK)) or coarse & {*each.args}:
            coarse.add(each)
    stored: Counter[Node] = Counter()
    for target, value in (*stage.stores.items(), *((each, each.args[0]) for each in stage.reductions)):
        stored.update(dict.fromkeys(walk([value], is_sweep_input), target.dtype.itemsize))
    return coarse | {each for each, size in stored.items() if size < 4 and each.level is not Level.TENSOR}


class TritonPrinter(Printer):
    """Generated code has `row` in scope, which points to the member's row in the table."""

    coarse: Set[Node] = frozenset()

    def read(self, base: str, index: str | int, dtype: torch.dtype) -> str:
        return f"tl.load({base} + {index})" if index else f"tl.load({base})"

    def write(self, base: str, index: str | int, value: str) -> str:
        return f"tl.store({base} + {index}, {value})"

    def constant(self, value: Node) -> str:
        text = literal(value.attr)
        number = f'float("{text}")' if text.lstrip("-") in ("inf", "nan") else text
        return f"tl.full((), {number}, {carrier(value.dtype)})"

    def convert(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        if source is target:
            return value
        if source is torch.bfloat16:
            return self.convert(f"({value}.to(tl.int32) << 16).to(tl.float32, bitcast=True)", torch.float32, target)
        if target is torch.bfloat16:
            return f"({self.convert(value, source, torch.float32)}.to(tl.int32, bitcast=True) >> 16).to(tl.int16)"
        if target is torch.bool:
            return f"tl.where({value} != 0, True, False)"  # the interpreter mistypes a broadcast comparison
        if source.is_floating_point and not target.is_floating_point:
            value += ".to(tl.int64)"
        return f"{value}.to({carrier(target)})"

    def operation(self, value: Node, args: list[str]) -> str:
        if value.op == "bitcast":
            return f"{args[0]}.to({carrier(value.dtype)}, bitcast=True)"
        if value.op == "mul" and value in self.coarse:
            for factor, decoded in (value.args, value.args[::-1]):
                if factor.level is Level.TENSOR and decoded.op == "mul" and decoded.args[1].level is Level.BLOCK:
                    units, scale = map(self.name, decoded.args)
                    return f"{units} * ({scale} * {self.name(factor)})"  # one product per block, not one per element
        if value.dtype is torch.float32 and value.op in _EXACT and value not in self.coarse:
            return _EXACT[value.op].format(*args)
        return _OPERATIONS[value.op].format(*args)

    def address(self, operand: Node) -> str:
        return self.read("row", FIRST_ADDRESS + self.operands[operand], torch.int64)

    def pointer(self, operand: Node) -> str:
        return as_pointer(self.address(operand), operand.dtype)

    def field(self, name: str) -> str:
        return self.read("row", FIELDS[name], torch.int64)

    def number(self, value: Node) -> str:
        """Both kinds come as a float64's bits and a reference: hyperparameters in the table, others as arguments."""
        if value.op == "shared":
            at = self.program.shared.index(value.attr)
            bits, reference = f"bits{at}.to(tl.int64)", f"reference{at}.to(tl.int64)"
        else:
            at = 2 * self.program.numbers.index(value)
            bits, reference = (self.read("settings", each, torch.int64) for each in (at, at + 1))
        return f"{bits}.to(tl.float64, bitcast=True) if {reference} == 0 else number_at({reference})"
