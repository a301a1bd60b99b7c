"""The order of work in a step: check everything, compile, read, and only then write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from stepfuse.backends.cpu.runner import CpuRunner
from stepfuse.backends.runner import Number
from stepfuse.graph.stages import GRAD_SQUARES
from stepfuse.plan.batch import Batch, Member
from stepfuse.plan.gradients import Gradients
from stepfuse.plan.held import Held, picker
from stepfuse.plan.shards import MeshSums, local, placed_like

_NO_CONTEXT = nullcontext()
_WAVE_SIZE = 1 << 20


def _batches(members: Sequence[Member], role: str) -> list[Batch]:
    sorted_members = defaultdict(list)
    for member in members:
        if program := getattr(member.recipe.update, role):
            sorted_members[member.recipe.batch_key(program)].append(member)
    batches = []
    for alike in sorted_members.values():
        program, recipe = getattr(alike[0].recipe.update, role), alike[0].recipe
        needs_others = (
            any(each.attr == GRAD_SQUARES for each in program.shared) or program.scratch or recipe.situation.sharding
        )
        if recipe.backend is CpuRunner and len(program.stages) > 1 and not needs_others:
            batches += [Batch(program, wave, reads_ahead=False) for wave in _waves(alike)]
        else:
            batches.append(Batch(program, alike, reads_ahead=True))
    return batches


def _waves(members: list[Member]) -> Iterator[list[Member]]:
    """Runs of tensors that are still in the cache when their norms are known and their update starts."""
    start = size = 0
    for at, member in enumerate(members):
        if size and size + member.recipe.size > _WAVE_SIZE:
            yield members[start:at]
            start, size = at, 0
        size += member.recipe.size
    yield members[start:]


class Plan:
    """Batches for a set of parameters. It holds metadata only, and checks it against the tensors of every step."""

    def __init__(
        self, members: Sequence[Member], held: Held, meshes: Sequence[MeshSums], clips: bool, differentiable: bool
    ) -> None:
        self.members, self._held, self._meshes = members, held, meshes
        self._clips, self._differentiable = clips, differentiable
        self._main, self._seeds, self._follows = (_batches(members, role) for role in ("main", "seed", "follow"))
        self.batches = [*self._seeds, *self._main, *self._follows]
        self._depth = max((batch.writing_stages.start for batch in self._main), default=0)
        self._depth = max(self._depth, clips, *(mesh.depth for mesh in meshes))
        self._present: list[bool] | None = None

    def _choose(self, present: list[bool]) -> bool:
        if sum(present[member.number] for member in self.members) != sum(present):
            return False  # a gradient has arrived for the first time
        for batch in (*self._main, *self._seeds):
            batch.choose([at for at, member in enumerate(batch.members) if present[member.number]])
        for batch in self._follows:
            batch.choose(
                [
                    at
                    for at, member in enumerate(batch.members)
                    if not present[member.number] or member.recipe.update.seed
                ]
            )
        self._running = [batch for batch in self.batches if batch.present]
        self._running_main = [batch for batch in self._main if batch.present]
        self._gradients = Gradients(self._running_main)

        def written(of_params: bool) -> Callable[[Sequence[Any]], Sequence[Any]]:
            batches = (batch for batch in self._running_main if batch.tables and batch.writes_param == of_params)
            return picker([batch.members[at].number for batch in batches for at in batch.present])

        self._pick_written_params, self._pick_written_grads = written(True), written(False)
        self._is_native = not (self._meshes or self._held.has_copies or self._gradients.indirect) and all(
            type(batch.runner) is CpuRunner and not batch.needs_tensors for batch in self._running
        )
        self._present = present
        return True

    def bind(
        self, params: Sequence[Tensor], grads: list[Any], states: Sequence[Any]
    ) -> tuple[list[Tensor], list[Any]] | None:
        """The held tensors and the local gradients, or None if the plan does not fit them."""
        held = self._held.gather(params, states)
        present = [grad is not None for grad in grads]
        if held is None or (present != self._present and not self._choose(present)):
            return None
        if self._meshes:
            with torch.no_grad():
                grads = list(map(local, map(placed_like, grads, params)))
        return (held, grads) if self._gradients.bind(grads) else None

    def run(
        self,
        params: Sequence[Tensor],
        held: list[Tensor],
        grads: list[Any],
        shared: Mapping[str, Number],
        numbers_version: int,
        commit: Callable[[], None] | None,
        peers: Any,
    ) -> Number | None:
        """Take the step. `commit` runs when nothing can refuse it any more.

        Returns the sum of all squared gradients if the plan clips. `peers` is a process group that shares that sum.
        """
        written = [*self._pick_written_params(params), *self._pick_written_grads(grads)]
        # A step that is all native code has no use for a grad mode, which costs a tenth of a small step.
        with _NO_CONTEXT if self._is_native else torch.set_grad_enabled(self._differentiable):
            try:
                copies = self._prepare(held, grads, shared, numbers_version)
                squares = self._read(shared, peers) if self._depth else None
                if commit:
                    commit()
                for batch in self._running:
                    for stage in batch.writing_stages:
                        batch.run(stage)
                for original, copy in copies:
                    original.copy_(copy.view_as(original))
            finally:
                for batch in self._running:
                    batch.release()
        increment_version(written + list(map(local, written)) if self._meshes else written)
        return squares

    def _prepare(
        self, held: list[Tensor], grads: list[Any], shared: Mapping[str, Number], numbers_version: int
    ) -> list[tuple[Tensor, Tensor]]:
        copies = []
        if self._held.has_copies:
            copies += self._held.copy_out(
                held, lambda member: grads[member.number] is not None or bool(member.recipe.update.follow)
            )
        if self._held.moved:
            for batch in self.batches:
                batch.point(self._held.addresses)
            self._held.moved = False
        if self._gradients.indirect:
            copies += self._gradients.convert(grads := list(grads))
        for batch in self._running:
            batch.prepare(numbers_version)
            if shared:
                batch.runner.set_shared(shared)
            if batch.runner.sparse:
                batch.group_entries()
            if batch.needs_tensors:
                batch.take_tensors(held, grads)
        return copies

    def _read(self, shared: Mapping[str, Number], peers: Any) -> Number | None:
        """Run the stages that only read."""
        squares = None
        for stage in range(self._depth):
            reading = [batch for batch in self._running_main if stage < batch.writing_stages.start]
            for batch in reading:
                batch.run(stage)
            buffers = [self._add_over(mesh, stage, reading) for mesh in self._meshes]
            if stage == 0 and self._clips:
                parts: list[Number] = [buffer[:, 0].sum() for buffer in buffers if buffer is not None]
                for batch in reading:
                    if batch.program.grad_squares and not batch.members[0].recipe.situation.sharding:
                        parts.append(batch.runner.column_total(batch.program.grad_squares))
                squares = _add(parts, peers)
                for batch in self._running:
                    batch.runner.set_shared({**shared, GRAD_SQUARES: squares})
        return squares

    def _add_over(self, mesh: MeshSums, stage: int, reading: list[Batch]) -> Tensor | None:
        buffer = mesh.new_buffer(stage)
        if buffer is not None:
            places = [
                (batch.runner, each, (mesh.rows_of(batch, [member.number for member in batch.members]), at))
                for batch in reading
                if batch.members[0].number in mesh.rows
                for at, each in enumerate(batch.program.stages[stage].sums)
            ]
            for runner, each, place in places:
                buffer[place] = runner.column(each).to(buffer.device)
            mesh.all_reduce(buffer)
            for runner, each, place in places:
                runner.set_column(each, buffer[place])
        return buffer


def _add(parts: list[Number], peers: Any) -> Number:
    tensors = [part for part in parts if isinstance(part, Tensor)]
    total: Number = 0.0 if not parts else parts[0]
    for part in parts[1:]:
        total = total + (part.to(tensors[0].device) if isinstance(part, Tensor) else part)
    if peers is not None:
        device = "cpu" if "gloo" in dist.get_backend(peers) else "cuda"
        dist.all_reduce(total := torch.as_tensor(total, dtype=torch.float64).to(device, copy=True), group=peers)
    return total
