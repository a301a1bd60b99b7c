"""What a step would do, without taking one: for `preinitialize()` and `explain()`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping

import torch

from stepfuse.backends.runner import Runner
from stepfuse.plan.param_plan import member_of
from stepfuse.plan.param_planner import ParamPlanner
from stepfuse.plan.planner import Selection
from stepfuse.plan.recipe import UpdateRecipe
from stepfuse.plan.settings import Settings
from stepfuse.tensors.meta import TensorMeta

_NAMES_SHOWN = 6


class Survey:
    """The recipes of some parameters. `gradient` may turn each one's likely gradient into another, or into none."""

    def __init__(
        self,
        param_planner: ParamPlanner,
        selection: Selection,
        gradient: Callable[[TensorMeta], TensorMeta | None] = lambda same: same,
    ) -> None:
        self._param_planner, self._selection = param_planner, selection
        self.recipes: list[UpdateRecipe] = []
        self._batches: dict[Hashable, dict[int, UpdateRecipe]] = defaultdict(dict)
        _, positions, params, grads, states, _, _ = selection
        for index, (position, param, grad, state) in enumerate(zip(positions, params, grads, states, strict=True)):
            with selection.blaming(index), torch.no_grad():
                recipe = param_planner.recipe(
                    position, param, gradient(param_planner.gradient_meta(position, param, grad)), state
                )
            self.recipes.append(recipe)
            self._batches[recipe.batch_key][position] = recipe

    @torch.no_grad()
    def allocate(self, settings: Settings) -> None:
        selection, fitted = self._selection, []
        for index, (position, state) in enumerate(zip(selection.positions, selection.states, strict=True)):
            with selection.blaming(index):
                fitted.append(self._param_planner.fitted_state(position, state, self.recipes[index], settings))
        for index, state in enumerate(fitted):
            if state is not selection.states[index]:
                selection.keep(selection, index, state)

    def _runners(self, batch: Mapping[int, UpdateRecipe]) -> list[Runner]:
        first = next(iter(batch.values()))
        members = [
            member_of(recipe, self._param_planner.group_of(position), position) for position, recipe in batch.items()
        ]
        return [first.backend(each, members, first.signature.param.device) for each in first.update.programs.values()]

    def compile(self) -> None:
        for batch in self._batches.values():
            for runner in self._runners(batch):
                runner.compile()

    def explain(self, code: bool) -> str:
        paragraphs = (self._paragraph(number, batch, code) for number, batch in enumerate(self._batches.values()))
        return "\n".join(paragraphs) or "no trainable parameters"

    def _names(self, positions: list[int]) -> str:
        shown = ", ".join(self._selection.label(self._selection.groups, each) for each in positions[:_NAMES_SHOWN])
        return shown + (f" and {len(positions) - _NAMES_SHOWN} more" if len(positions) > _NAMES_SHOWN else "")

    def _paragraph(self, number: int, batch: Mapping[int, UpdateRecipe], code: bool) -> str:
        recipes = list(batch.values())
        first = recipes[0]
        param, grad = first.signature.param, first.signature.grad or first.signature.param
        size = sum(recipe.signature.param.shape.numel() for recipe in recipes)
        state_bytes: Counter[str] = Counter()
        for spec in (spec for recipe in recipes for spec in recipe.specs if spec.key in recipe.state_keys):
            state_bytes[f"{spec.key} ({str(spec.dtype).removeprefix('torch.')})"] += (
                spec.shape.numel() * spec.dtype.itemsize
            )
        state = state_bytes.total() / max(size, 1)
        sweeps = max(each.sweeps for each in first.update.programs.values())
        lines = [
            f"batch {number}: {len(recipes)} tensors, {size:,} elements of {param.dtype} on {param.device}",
            f"  tensors: {self._names(list(batch))}",
            f"  back end: {first.backend.name}, "
            + (f"because {first.reason}" if first.reason else f"fused, {sweeps} sweep{'s' * (sweeps > 1)}"),
            f"  takes: {'; '.join(dict.fromkeys(recipe.route.value for recipe in recipes))}",
            f"  state: {state_bytes.total():,} bytes in {', '.join(state_bytes) or 'nothing'}",
            f"  bytes per parameter: {param.dtype.itemsize + grad.dtype.itemsize + state:.2f}"
            f" (weight {param.dtype.itemsize}, gradient {grad.dtype.itemsize}, state {state:.2f})",
        ]
        if copied := [position for position, recipe in batch.items() if recipe.param_is_copied]:
            lines.append(f"  copied out and back for their layout: {self._names(copied)}")
        return "\n".join(lines + [runner.source() for runner in (self._runners(batch) if code else ())])
