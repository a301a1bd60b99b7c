"""Per-tensor values: Python's numbers where the host knows their inputs, and tensors where only the device does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stepfuse.backends.eager.builders import converted
from stepfuse.graph.interpreter import evaluate, number_function
from stepfuse.graph.nodes import Level, Node, walk
from stepfuse.graph.stages import Program, is_prologue_input

# A number for all tensors or a list with one for each, or the same on the device: a 0-dim tensor or a tuple of them.
Scalar: TypeAlias = Any


@cache
def inputs_of(program: Program) -> tuple[Node, ...]:
    """What per-tensor values are computed from: hyperparameters, then shared numbers, then each tensor's own."""
    roots = [root for stage in program.stages for root in (*stage.coefficients, *stage.scalar_stores.values())]
    roots += [each for each in program.reductions if each.level is Level.TENSOR]
    leaves = [each for each in walk(roots, is_prologue_input) if is_prologue_input(each) or each.op in ("load", "fact")]
    return (*program.numbers, *sorted(leaves, key=lambda each: each.op != "shared"))


def read(scalar: Scalar) -> Scalar:
    """Bring a scalar to the host, which waits for the device. The meta device has no values, and gives ones."""
    tensor = torch.stack(scalar) if isinstance(scalar, tuple) else scalar.detach().reshape(())
    return (torch.ones(tensor.shape, device="cpu") if tensor.is_meta else tensor.cpu()).double().tolist()


class Prologue:
    """Computes `roots` from a program's inputs, which come as the given types."""

    def __init__(
        self, roots: Sequence[Node], inputs: Sequence[Node], types: Sequence[type], dtype: torch.dtype
    ) -> None:
        self._roots, self._inputs, self._dtype = roots, inputs, dtype
        self._on_device = dependents(roots, inputs, inputs_typed(inputs, types, Tensor, tuple))
        # The host computes as much as it can, in float64, and the device gets that rounded.
        handed = [arg for each in self._on_device if each not in inputs for arg in each.args]
        self._handed = [each for each in dict.fromkeys(handed) if each not in self._on_device and each.op != "const"]
        self._on_host = [each for each in roots if each not in self._on_device]
        rounded = [converted("cast", each, dtype) if each.dtype is torch.float64 else each for each in self._handed]
        self.host = number_function([*self._on_host, *rounded], inputs, inputs_typed(inputs, types, list))

    def __call__(self, inputs: Sequence[Scalar], device: torch.device) -> Sequence[Scalar]:
        if not self._on_device:
            return self.host(inputs)
        numbers = self.host([0.0 if isinstance(each, Tensor | tuple) else each for each in inputs])
        known = dict(zip(self._inputs, inputs, strict=True)) | dict(
            zip((*self._on_host, *self._handed), numbers, strict=True)
        )
        roots = [each for each in self._roots if each in self._on_device]
        given = {each: known[each] for each in (*self._inputs, *self._handed)}
        results = evaluate(roots, partial(_is_given, given), partial(self._fetch, given, device), self._dtype)
        known |= {
            root: result.unbind() if result.dim() else result for root, result in zip(roots, results, strict=True)
        }
        return [known[each] for each in self._roots]

    def _fetch(self, given: dict[Node, Scalar], device: torch.device, value: Node) -> Tensor:
        scalar = given[value] if value in given else given[value.args[0]]
        dtype = self._dtype if value.dtype is torch.float64 else value.dtype
        if isinstance(scalar, tuple):
            return torch.stack(scalar).square() if value.op == "square_sum" else torch.stack(scalar)
        if isinstance(scalar, Tensor):
            return scalar.reshape(()).to(device, dtype)
        if isinstance(scalar, list):
            # As arguments of a kernel, since a copy from the host would wait for the device.
            vector = torch.zeros(len(scalar), dtype=torch.int32 if dtype is torch.bool else dtype, device=device)
            torch._foreach_add_(vector.unbind(), [each + 0 for each in scalar])
            return vector.to(dtype)
        return torch.full((), scalar, dtype=dtype, device=device)


def _is_given(given: dict[Node, Scalar], value: Node) -> bool:
    """The device holds a sum of squares as its root."""
    return value in given or (value.op == "sqrt" and value.args[0].op == "square_sum")


def inputs_typed(inputs: Sequence[Node], types: Sequence[type], *among: type) -> list[Node]:
    return [each for each, kind in zip(inputs, types, strict=True) if issubclass(kind, among)]


def dependents(roots: Sequence[Node], inputs: Sequence[Node], sources: Sequence[Node]) -> dict[Node, None]:
    """The per-tensor values under `roots` that depend on `sources`, which are some of the inputs."""
    found: dict[Node, None] = {}
    for each in walk(roots, inputs.__contains__):
        if each in sources or (each not in inputs and any(arg in found for arg in each.args)):
            found[each] = None
    return found
