"""Graphs as source text. Only generated names and numeric literals are printed, never a user's strings."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from stepfuse.graph.nodes import Level, Node, walk
from stepfuse.graph.stages import Program, Stage, is_prologue_input, is_sweep_input
from stepfuse.storage.choice import working_dtype


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def literal(number: float) -> str:
    """`inf` and `nan` are names that every generated module defines."""
    return repr(number)


class Printer(ABC):
    """Prints the parts of a kernel that all back ends share. A subclass spells the operations, tables and loops.

    Generated code has `own` in scope: the tensor's record of float64 values, laid out as `program.places`.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.sparse, self.grad = program, program.sparse, program.grad
        # Everything that has an address for each tensor.
        self.operands = {each: at for at, each in enumerate((*program.slots, *program.scratch))}
        self._names: dict[Node, str] = {}
        self._lines: list[str] = []
        self._depth = 0

    @abstractmethod
    def read(self, base: str, index: str | int, dtype: torch.dtype) -> str:
        """An expression for one number of a table."""

    @abstractmethod
    def write(self, base: str, index: str | int, value: str) -> str:
        """A statement that writes one number to a table."""

    @abstractmethod
    def constant(self, value: Node) -> str: ...

    @abstractmethod
    def convert(self, value: str, source: torch.dtype, target: torch.dtype) -> str: ...

    @abstractmethod
    def operation(self, value: Node, args: list[str]) -> str: ...

    @abstractmethod
    def pointer(self, operand: Node) -> str:
        """An expression for the start of an operand."""

    @abstractmethod
    def field(self, name: str) -> str:
        """An expression for one of the tensor's `FIELDS`, as int64."""

    @abstractmethod
    def number(self, value: Node) -> str:
        """An expression for a hyperparameter of the tensor's group or a shared number, as float64."""

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def emit(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line if line else "" for line in lines]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header)
        self._depth += 1
        yield
        self._depth -= 1

    def name(self, value: Node) -> str:
        if value.op == "const":
            return self.constant(value)
        return self._names.setdefault(value, f"v{len(self._names)}")

    def pointer_name(self, operand: Node) -> str:
        return f"at{self.operands[operand]}"

    def compute(
        self, roots: Iterable[Node], known: Callable[[Node], bool], leaf: Callable[[Node], str | None]
    ) -> list[Node]:
        """Print what `roots` need and is not `known`. `leaf` spells the values that come from memory."""
        computed = []
        for value in walk(roots, lambda each: known(each) or leaf(each) is not None):
            if value.op == "const" or known(value):
                continue
            text = leaf(value)
            if text is None:
                args = [self.name(arg) for arg in value.args]
                is_cast = value.op == "cast"
                text = (
                    self.convert(args[0], value.args[0].dtype, value.dtype) if is_cast else self.operation(value, args)
                )
            self.emit(f"{self.name(value)} = {text}")
            computed.append(value)
        return computed

    def own_value(self, value: Node) -> str:
        return self.convert(self.read("own", self.program.places[value], torch.float64), torch.float64, value.dtype)

    def prologue_body(self, stage: Stage) -> None:
        """Compute a tensor's coefficients, and advance its scalar state."""

        def leaf(value: Node) -> str | None:
            if value.op in ("number", "shared"):
                return self.number(value)
            if is_prologue_input(value):
                return self.own_value(value)
            if value.op == "fact":
                return self.convert(self.field(value.attr), torch.int64, torch.float64)
            return self.read(self.pointer(value), 0, value.dtype) if value.op == "load" else None

        stores = stage.scalar_stores
        self.compute([*stage.coefficients, *stores.values()], lambda _: False, leaf)
        for value in stage.coefficients:
            wide = self.convert(self.name(value), value.dtype, torch.float64)
            self.emit(self.write("own", self.program.places[value], wide))
        if stores:
            with self.block(f"if {self.name(stage.active)}:") if stage.active else nullcontext():
                self.emit(*(self.write(self.pointer(to), 0, self.name(value)) for to, value in stores.items()))

    def is_active(self, active: Node) -> str:
        return f"{self.read('own', self.program.places[active], torch.float64)} != 0"

    def sweep_operands(self, stage: Stage) -> list[Node]:
        """The operands that a sweep reads or stores. The results of its own reductions are not among them."""
        touched = dict.fromkeys([*walk(stage.sweep_roots, is_sweep_input), *stage.stores])
        return [each for each in touched if each in self.operands and each.level is not Level.TENSOR]

    def sweep_inputs(self, stage: Stage) -> None:
        """Fetch what stays the same over one tensor."""
        for value in walk(stage.sweep_roots, is_sweep_input):
            if value.level is Level.TENSOR and value.op != "const":
                self.emit(f"{self.name(value)} = {self.own_value(value)}")
        self.emit(*(f"{self.pointer_name(each)} = {self.pointer(each)}" for each in self.sweep_operands(stage)))

    def summed_dtype(self) -> torch.dtype:
        """The precision in which a sparse gradient's duplicates are added."""
        assert self.grad is not None
        return working_dtype(self.grad.dtype)

    def is_gradient(self, value: Node) -> bool:
        """Whether this is the gradient in its summed dtype."""
        stored = value.args[0] if value.op == "cast" else value
        return stored is self.grad and value.dtype is self.summed_dtype()
