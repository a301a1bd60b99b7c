"""Finishing sums across ranks. Sums of every reach cross shards here."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepfuse.backends.runner import Number, Runner
from stepfuse.graph.nodes import SLICE, Level, Node
from stepfuse.graph.stages import Program, Time
from stepfuse.plan.batch import Batch
from stepfuse.plan.param_plan import ParamPlan
from stepfuse.plan.recipe import UpdateRecipe

# The stages that have just run.
Work = Sequence[tuple[Batch, Runner, range]]
# Parts of a total over all tensors, each with the mesh all of whose ranks have it, or None.
Parts = list[tuple[Any, Number]]


class Exchange:
    """The collectives of a step. Every rank must make the same ones, whichever gradients it has.

    Args:
        sharded: the recipe of every DTensor parameter, by position.
        peers: the process group among which the plain tensors are divided, if they are.
        totals: the epoch of each total over all tensors that the peers take.
    """

    def __init__(
        self, sharded: Mapping[int, UpdateRecipe], peers: Any = None, totals: Mapping[str, int] | None = None
    ) -> None:
        self._sharded, self._peers = sharded, peers
        by_mesh: dict[int, dict[int, UpdateRecipe]] = defaultdict(dict)
        for position, recipe in sharded.items():
            by_mesh[recipe.signature.mesh_id][position] = recipe
        self.meshes = {mesh_id: _MeshSums(recipes) for mesh_id, recipes in by_mesh.items()}
        programs = {each for recipe in sharded.values() for each in recipe.update.programs.values()}
        self.totals = {name: epoch for each in programs for name, (epoch, _) in each.totals.items()} | dict(
            totals or {}
        )
        self.times = {time for mesh in self.meshes.values() for time, _ in mesh.columns}

    def covers(self, plan: ParamPlan) -> bool:
        known = self._sharded.get(plan.member.position)
        return known is not None and known.signature[2:4] == plan.recipe.signature[2:4]

    def across_shards(self, time: Time, work: Work, parts: Mapping[str, Parts]) -> None:
        for mesh_id, mesh in self.meshes.items():
            mine = [each for each in work if each[0].recipe.signature.mesh_id == mesh_id]
            for name, total in mesh.finish_tensor_sums(time, mine):
                parts[name].append((mesh.mesh, total))
            for batch, runner, stages in mine:
                for reduction in (each for at in stages for each in runner.program.stages[at].reductions):
                    if reduction.level is not Level.TENSOR:
                        mesh.finish_line_sums(batch, runner, reduction)

    def total(self, parts: Parts) -> Number:
        if self._peers is None:
            return _sum([part for _, part in parts])
        # Each rank of a mesh has that mesh's whole part, so only one of them brings it.
        ranks = set(dist.get_process_group_ranks(self._peers))
        mine = [
            part
            for mesh, part in parts
            if mesh is None or dist.get_rank() == min(ranks & {*mesh.mesh.flatten().tolist()})
        ]
        kinds = [each.partition(":")[0] for each in dist.get_backend_config(self._peers).split(",")]
        total = torch.as_tensor(_sum(mine), dtype=torch.float64).to("cpu" if "cpu" in kinds else kinds[0], copy=True)
        dist.all_reduce(total, group=self._peers)
        return total


def _sum(parts: list[Number]) -> Number:
    device = next((part.device for part in parts if isinstance(part, Tensor)), None)
    moved = [part.to(device) if isinstance(part, Tensor) else part for part in parts]
    return sum(moved[1:], moved[0]) if moved else 0.0


def _tensor_sums(program: Program, time: Time) -> Iterator[tuple[Node, bool, Hashable]]:
    """Each per-tensor reduction of that time, whether it is a maximum, and the key of its column in the buffer."""
    names = {part: name for name, (_, part) in program.totals.items()}
    due = (each for stage in program.stages if stage.time == time for each in stage.reductions)
    for at, each in enumerate(each for each in due if each.level is Level.TENSOR):
        yield each, each.op == "max", names.get(each, at)


class _MeshSums:
    """A buffer has a row for every parameter on the mesh, and takes an all-reduce for each axis that splits any."""

    def __init__(self, recipes: Mapping[int, UpdateRecipe]) -> None:
        shardings = [each.signature.sharding for each in recipes.values() if each.signature.sharding]
        self.mesh = mesh = shardings[0].mesh
        self._rows = {position: row for row, position in enumerate(recipes)}
        self.columns: dict[tuple[Time, bool], dict[Hashable, int]] = defaultdict(dict)
        for program in dict.fromkeys(each for recipe in recipes.values() for each in recipe.update.programs.values()):
            for time, _ in program.by_time(len(program.reading)):
                for _, is_max, key in _tensor_sums(program, time):
                    columns = self.columns[time, is_max]
                    columns.setdefault(key, len(columns))
        # For each axis, the rows that are copies: a replica counts once, on the first rank along it.
        self._copies: dict[int, Tensor] = {}
        for axis, coordinate in enumerate(mesh.get_coordinate() or ()):
            replicated = [sharding.split_dims[axis] is None for sharding in shardings]
            if not all(replicated) and mesh.size(axis) > 1:
                self._copies[axis] = self._indices([each and coordinate > 0 for each in replicated])[:, None]

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device="cpu").to(self.mesh.device_type, non_blocking=True)

    def finish_tensor_sums(self, time: Time, work: Work) -> Iterator[tuple[str, Tensor]]:
        """Yields this mesh's part of each total over all tensors."""
        for is_max in (False, True):
            if columns := self.columns.get((time, is_max)):
                nothing, op = (-math.inf, dist.ReduceOp.MAX) if is_max else (0.0, dist.ReduceOp.SUM)
                shape = len(self._rows), len(columns)
                buffer = torch.full(shape, nothing, dtype=torch.float64, device=self.mesh.device_type)
                places = []
                for batch, runner, _ in work:
                    rows = self._indices([self._rows[member.position] for member in batch.members])
                    sums = _tensor_sums(runner.program, time)
                    places += [(runner, each, (rows, columns[key])) for each, kind, key in sums if kind == is_max]
                for runner, each, place in places:
                    buffer[place] = runner.reduced(each).to(buffer)
                for axis, copies in self._copies.items():
                    dist.all_reduce(buffer.masked_fill_(copies, nothing), op, self.mesh.get_group(axis))
                for runner, each, place in places:
                    runner.set_reduced(each, buffer[place])
                yield from ((key, buffer[:, at].sum()) for key, at in columns.items() if isinstance(key, str))

    def finish_line_sums(self, batch: Batch, runner: Runner, reduction: Node) -> None:
        """Their sizes differ by parameter, so here all ranks need gradients for the same ones."""
        # The summed dimension, counted from the last.
        along = 1 if reduction.level is Level.ROW or reduction.args[0].level is Level.COLUMN else 2

        def crosses(dim: int | None, dims: int) -> bool:
            """Whether the sum runs along that dimension. `along` counts from the last."""
            return bool(dim) if reduction.attr == SLICE else dim == dims - along

        for axis in self._copies:
            split = [
                crosses(each.sharding.split_dims[axis], len(each.shape)) for each in batch.members if each.sharding
            ]
            if any(split):
                sums = runner.reduced(reduction).to(self.mesh.device_type, copy=True)
                parts = sums.split([each.geometry.count(reduction.level) for each in batch.members])
                partial = [part for part, is_split in zip(parts, split, strict=True) if is_split]
                dist.all_reduce(buffer := torch.cat(partial), group=self.mesh.get_group(axis))
                torch._foreach_copy_(partial, buffer.split([len(part) for part in partial]))
                runner.set_reduced(reduction, sums)
