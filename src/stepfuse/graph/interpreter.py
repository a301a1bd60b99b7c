"""Evaluating graphs operation by operation: on tensors, and per-tensor values on Python's numbers."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_float
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfuse.graph.nodes import BLOCK_SIZE, Node, walk


def _sqrt(x: Tensor) -> Tensor:
    if not x.requires_grad:
        return x.sqrt()
    # The slope at zero is infinite, and would turn the zero gradient of an idle element into NaN.
    return torch.where(x == 0, 0.0, torch.where(x == 0, 1.0, x).sqrt())


def _shift_right(x: Tensor, bits: Tensor) -> Tensor:
    return (x >> bits) & ((1 << (32 - bits)) - 1)


def to_blocks(x: Tensor) -> Tensor:
    """Rows by blocks by BLOCK_SIZE, padded with zeros."""
    rows = x.flatten(1)
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % BLOCK_SIZE)).unflatten(1, (-1, BLOCK_SIZE))


def from_blocks(per_block: Tensor, shape: torch.Size) -> Tensor:
    """Each block's value at each of its elements, which is how block values are held here."""
    return per_block.repeat_interleave(BLOCK_SIZE, 1)[:, : shape[1:].numel()].reshape(shape)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "power": operator.pow,
    "neg": operator.neg,
    "absolute": torch.abs,
    "sqrt": _sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "floor": torch.floor,
    "flush": lambda x: x,  # only kernels gain by it
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "where": torch.where,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": _shift_right,
    "row_sum": lambda x: x.sum(-1, keepdim=True),
    "block_max": lambda x: from_blocks(to_blocks(x).amax(2), x.shape),
}


def _compute(value: Node, args: list[Tensor], widest: torch.dtype) -> Tensor:
    dtype = widest if value.dtype is torch.float64 else value.dtype
    if value.op == "const":
        return torch.tensor(value.attr, dtype=dtype, device="cpu")
    if value.op == "bitcast":
        return args[0].view(dtype)
    if value.op == "cast":
        wraps = dtype is torch.int32 and args[0].is_floating_point()
        return (args[0].long() if wraps else args[0]).to(dtype)
    if value.op == "where":
        # Given a constant on the CPU, torch.where would wait for the device to take it.
        pairs = zip(value.args, args, strict=True)
        args = [args[0].new_full((), arg.attr, dtype=dtype) if arg.op == "const" else each for arg, each in pairs]
    return OPERATIONS[value.op](*args)


def evaluate(
    roots: Sequence[Node],
    is_input: Callable[[Node], bool],
    fetch: Callable[[Node], Tensor],
    widest: torch.dtype = torch.float64,
) -> list[Tensor]:
    """The values of `roots`, with `widest` for float64. Graph leaves other than constants count as inputs too."""

    def is_leaf(value: Node) -> bool:
        return value.op != "const" and (not value.args or is_input(value))

    order = walk(roots, is_leaf)
    uses = Counter([*roots, *(arg for value in order if not is_leaf(value) for arg in value.args)])
    known: dict[Node, Tensor] = {}
    for value in order:
        if is_leaf(value):
            known[value] = fetch(value)
            continue
        known[value] = _compute(value, [known[arg] for arg in value.args], widest)
        for arg in value.args:
            uses[arg] -= 1
            if not uses[arg]:
                del known[arg]  # these can be as large as the parameter
    return [known[root] for root in roots]


_ON_NUMBERS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "power": "pow({}, {})",
    "neg": "-{}",
    "absolute": "abs({})",
    "sqrt": "sqrt({})",
    "exp": "exp({})",
    "log": "log({})",
    "floor": "float(floor({}))",
    "flush": "{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "where": "{1} if {0} else {2}",
    "bit_and": "{} & {}",
    "bit_or": "{} | {}",
    "bit_xor": "{} ^ {}",
    "shift_left": "{} << {}",
    "shift_right": "({} & 0xFFFFFFFF) >> {}",
}
_ON_FLOATS = ("pow", "sqrt", "exp", "log", "floor")
_FAST = {name: getattr(math, name) for name in _ON_FLOATS} | {"float": float}
# Python raises where IEEE arithmetic gives an infinity or NaN. NumPy does not, and is slower.
_TOTAL = {name: getattr(np, name.replace("pow", "power")) for name in _ON_FLOATS} | {"float": np.float64}


def _number_expression(value: Node, args: list[str]) -> str:
    if value.op == "const":
        return f"float('{value.attr}')" if value.dtype.is_floating_point else repr(value.attr)
    if value.op == "bitcast":
        source, target = (str(each.dtype).removeprefix("torch.") for each in (value.args[0], value))
        text = f"np.{source}({args[0]}).view(np.{target}).item()"
        return f"float({text})" if value.dtype.is_floating_point else text
    text = args[0] if value.op == "cast" else _ON_NUMBERS[value.op].format(*args)
    if value.dtype is torch.float32:
        return f"float(c_float({text}).value)"
    if value.op == "cast" and value.dtype is torch.int32:
        text = f"(int({text}) if isfinite({text}) else 0)"
    elif value.op == "cast":
        return f"{'bool' if value.dtype is torch.bool else 'float'}({text})"
    wraps = value.dtype is torch.int32 and value.op in ("add", "sub", "mul", "shift_left", "cast")
    return f"(({text}) + 0x80000000 & 0xFFFFFFFF) - 0x80000000" if wraps else text


def number_function(
    roots: Sequence[Node], inputs: Sequence[Node], lists: Iterable[Node] = ()
) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A function from the numbers of `inputs` to those of `roots`. All are per-tensor values.

    The inputs in `lists` come as a list with a number for each tensor, and so does whatever depends on them.
    """
    listed = set(lists)
    names = {each: f"v{at}" for at, each in enumerate(inputs)}
    lines = [f"def function({', '.join(names.values())}):"]
    for value in walk(roots, names.__contains__):
        if value not in names:
            text = _number_expression(value, [names[arg] for arg in value.args])
            if looped := [names[arg] for arg in dict.fromkeys(value.args) if arg in listed]:
                each = ", ".join(looped)
                text = f"[({text}) for {each} in {f'zip({each})' if len(looped) > 1 else each}]"
                listed.add(value)
            lines.append(f"    v{len(names)} = {text}")
            names[value] = f"v{len(names)}"
    lines.append(f"    return ({''.join(names[root] + ', ' for root in roots)})")
    code = compile("\n".join(lines), "<stepfuse prologue>", "exec")

    def define(functions: dict[str, Any]) -> Callable[..., tuple[Any, ...]]:
        defined: dict[str, Any] = {}
        exec(code, {"np": np, "c_float": c_float, "isfinite": math.isfinite, **functions}, defined)
        return defined["function"]

    fast, total = define(_FAST), define(_TOTAL)

    def function(numbers: Sequence[Any]) -> tuple[Any, ...]:
        try:
            return fast(*numbers)
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                # A device's values are among the inputs of other functions, and these roots do not use them.
                wide = (0.0 if isinstance(each, Tensor | tuple) else np.float64(each) for each in numbers)
                return tuple(np.asarray(each).tolist() for each in total(*wide))

    return function
