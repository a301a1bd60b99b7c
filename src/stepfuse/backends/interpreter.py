"""Evaluating graphs with torch operations."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence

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


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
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
    "block_max": lambda x: from_blocks(to_blocks(x).amax(2), x.shape),
}


def _compute(value: Node, args: list[Tensor]) -> Tensor:
    if value.op == "const":
        return torch.tensor(value.attr, dtype=value.dtype, device="cpu")
    if value.op == "bitcast":
        return args[0].view(value.dtype)
    if value.op == "cast":
        if value.dtype is torch.float64 and args[0].is_mps:
            return args[0].cpu().double()  # Apple's GPUs have no float64, and only sums ask for it
        wraps = value.dtype is torch.int32 and args[0].is_floating_point()
        return (args[0].long() if wraps else args[0]).to(value.dtype)
    if value.op == "where":
        # Given a constant on the CPU, torch.where would wait for the device to take it.
        pairs = zip(value.args, args, strict=True)
        args = [args[0].new_full((), arg.attr, dtype=arg.dtype) if arg.op == "const" else each for arg, each in pairs]
    return _OPERATIONS[value.op](*args)


def evaluate(roots: Sequence[Node], is_input: Callable[[Node], bool], fetch: Callable[[Node], Tensor]) -> list[Tensor]:
    """The values of `roots`. Graph leaves other than constants count as inputs too."""

    def is_leaf(value: Node) -> bool:
        return value.op != "const" and (not value.args or is_input(value))

    order = walk(roots, is_leaf)
    uses = Counter([*roots, *(arg for value in order if not is_leaf(value) for arg in value.args)])
    known: dict[Node, Tensor] = {}
    for value in order:
        if is_leaf(value):
            known[value] = fetch(value)
            continue
        known[value] = _compute(value, [known[arg] for arg in value.args])
        for arg in value.args:
            uses[arg] -= 1
            if not uses[arg]:
                del known[arg]  # these can be as large as the parameter
    return [known[root] for root in roots]
