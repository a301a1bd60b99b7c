"""Putting a fused graph in order as Python code, which works in place wherever a value is dead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from stepfuse.backends.eager.builders import COMMUTATIVE, is_scalar
from stepfuse.graph.nodes import Level, Node, walk
from stepfuse.graph.stages import is_sweep_input

# torch turns a number into a tensor for each call of these, which takes longer than a small tensor's arithmetic.
_TAKE_TENSORS = frozenset(
    {"add", "sub", "rsub", "mul", "div", "bit_and", "bit_or", "bit_xor", "shift_left", "shift_signed"}
)
_TAKE_DTYPE = ("cast", "bitcast", "expand", "select")


def _is_input(value: Node) -> bool:
    return is_sweep_input(value) or not value.args


def _memory_of(value: Node) -> Node:
    return _memory_of(value.args[0]) if value.op == "bitcast" and not is_scalar(value) else value


class Listing:
    """The code of `sweep(*tensors, *scalars)`, which makes the stores and returns the results."""

    def __init__(
        self, stores: Mapping[Node, Node], results: Sequence[Node], functions: Mapping[str, Callable[..., Any]]
    ) -> None:
        roots = [*stores.values(), *results]
        nodes = walk([*roots, *stores], _is_input)
        self.tensors = [each for each in nodes if _is_input(each) and not is_scalar(each)]
        # Each scalar, and whether its operation would rather have it as a tensor.
        self.scalars: list[tuple[Node, bool]] = []
        self.temporaries = 0  # the most of full size that are alive at once
        self._functions, self._lines = functions, list[str]()
        self._names = {each: f"x{at}" for at, each in enumerate(self.tensors)}
        self._kept, self._owned = list(map(_memory_of, roots)), set[Node]()
        self._aliases: dict[Node, list[str]] = defaultdict(list)  # every name that keeps a value's memory alive
        self._unread: dict[Node, list[Node]] = defaultdict(list)
        for each in nodes:
            for arg in () if _is_input(each) or each.op == "bitcast" else each.args:
                self._unread[_memory_of(arg)].append(each)
        # The slot whose memory holds a value, and the slot on whose way from old to new a value lies.
        self._inside, self._towards = {each: each for each in stores}, dict[Node, Node]()
        self._hurried, self._changed = set[Node](), set[Node]()
        self.late_reads: set[tuple[Node, Node]] = set()  # a value, and a slot that has changed when it is read
        for slot, value in stores.items():
            self._find_way(value, slot)
        late = {slot: value for slot, value in stores.items() if slot.dtype.itemsize >= 4}
        for each in late.values():
            self._emit(each)
        # A narrow slot is never computed in place. It is written at once, which frees the wide value.
        for slot in sorted((each for each in stores if each not in late), key=lambda each: nodes.index(stores[each])):
            self._emit(value := stores[slot])
            if self._unread[slot] or slot in self._kept:
                late[slot] = value
            else:
                self._copy({slot: value})
                self._changed.add(slot)
                self._kept.remove(_memory_of(value))
                self._free(self._dead([_memory_of(value)]))
        for each in results:
            self._emit(each)
        self._copy({slot: value for slot, value in late.items() if self._inside.get(value) is not slot})
        self.calls = len(self._lines)

        parameters = [*map(self._names.__getitem__, self.tensors), *(f"s{at}" for at in range(len(self.scalars)))]
        self._lines.append(f"return [{', '.join(self._names[each] for each in results)}]")
        self.text = "\n    ".join((f"def sweep({', '.join(parameters)}):", *self._lines)) + "\n"

    def _overwritable(self, value: Node) -> list[Node]:
        """The arguments whose memory this operation could use for its result."""
        if _is_input(value) or value.op + "_" not in self._functions:
            return []
        args = value.args[: 2 if value.op in COMMUTATIVE else 1]
        return [arg for arg in args if arg.level is value.level]

    def _find_way(self, value: Node, slot: Node) -> bool:
        if value not in self._towards and any(
            arg is slot or self._find_way(arg, slot) for arg in self._overwritable(value)
        ):
            self._towards[value] = slot
        return self._towards.get(value) is slot

    def _emit(self, value: Node) -> None:
        if value in self._names or is_scalar(value):
            return
        for arg in sorted(value.args, key=self._towards.__contains__):  # a slot is changed as late as can be
            self._emit(arg)
        homes = [arg for arg in self._overwritable(value) if self._inside.get(arg, arg) is self._towards.get(value)]
        if homes and value not in self._hurried:
            # Whatever else needs the slot's old content goes first.
            self._hurried.add(value)
            for reader in [each for each in self._unread[homes[0]] if each is not value]:
                self._emit(reader)
        if value not in self._names:
            self._call(value, homes)

    def _call(self, value: Node, homes: list[Node]) -> None:
        memories = list(dict.fromkeys(map(_memory_of, value.args)))
        self.late_reads.update(product(memories, self._changed))
        for each in memories:
            self._unread[each] = [reader for reader in self._unread[each] if reader is not value]
        dead = self._dead(memories)
        spare = [*homes, *(arg for arg in self._overwritable(value) if _memory_of(arg) in self._owned)]
        target = next((arg for arg in spare if _memory_of(arg) in dead), None)
        args = value.args[::-1] if target and target is not value.args[0] else value.args
        words = [self._names.get(arg) or self._scalar(arg, value.op in _TAKE_TENSORS) for arg in args]
        if target:
            self._names[value], self._aliases[value] = words[0], self._aliases[_memory_of(target)]
            self._lines.append(f"{value.op}_({', '.join(words)})")
            dead.remove(_memory_of(target))
            self._owned.discard(_memory_of(target))
        else:
            self._names[value] = f"x{len(self._names)}"
            self._aliases[_memory_of(value)].append(self._names[value])
            words += [str(value.dtype)] * (value.op in _TAKE_DTYPE)
            self._lines.append(f"{self._names[value]} = {value.op}({', '.join(words)})")
        if target in homes:
            self._inside[value] = self._towards[value]
            self._changed.add(self._towards[value])
        elif value.op != "bitcast":
            self._owned.add(value)
        self.temporaries = max(
            self.temporaries, sum(each.level in (Level.ELEMENT, Level.BLOCK) for each in self._owned)
        )
        self._free(dead)

    def _dead(self, memories: list[Node]) -> list[Node]:
        return [each for each in memories if not self._unread[each] and each not in self._kept]

    def _free(self, dead: list[Node]) -> None:
        for each in filter(self._owned.__contains__, dead):
            self._owned.remove(each)
            self._lines[-1] += f"; del {', '.join(self._aliases[each])}"

    def _scalar(self, value: Node, as_tensor: bool) -> str:
        if (value, as_tensor) not in self.scalars:
            self.scalars.append((value, as_tensor))
        return f"s{self.scalars.index((value, as_tensor))}"

    def _copy(self, stores: Mapping[Node, Node]) -> None:
        self.late_reads.update(product(map(_memory_of, stores.values()), {*self._changed, *stores}))
        sources = {slot: self._names[value] for slot, value in stores.items()}
        for at, (slot, value) in enumerate(stores.items()):
            if self._inside.get(value) in stores:
                self._lines.append(f"old{at} = clone({sources[slot]})")
                sources[slot] = f"old{at}"
        self._lines += [f"copy_({self._names[slot]}, {source})" for slot, source in sources.items()]
