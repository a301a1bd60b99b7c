"""A plan in words."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable

from stepfuse.backends.runner import Extent
from stepfuse.plan.engine import Engine, Operands, blaming
from stepfuse.plan.recipe import Recipe, Route

_NAMES_SHOWN = 6


def explain(engine: Engine, operands: Operands, code: bool) -> str:
    engine.read_groups(operands.groups)
    batches: dict[object, dict[int, Recipe]] = defaultdict(dict)
    rows = zip(operands.params, operands.grads, operands.states, engine.settings_per_param(), strict=True)
    for index, (param, grad, state, settings) in enumerate(rows):
        if param.requires_grad or grad is not None or state:
            with blaming(index, operands.label):
                recipe = engine.recipe(index, param, grad, state or {}, settings)
            batches[recipe.batch_key(recipe.update.main)][index] = recipe
    paragraphs = (_paragraph(number, recipes, operands.label, code) for number, recipes in enumerate(batches.values()))
    return "\n".join(paragraphs) or "no trainable parameters"


def _paragraph(number: int, recipes: dict[int, Recipe], label: Callable[[int], str], code: bool) -> str:
    first = next(iter(recipes.values()))
    param, grad, program = first.situation.param, first.situation.grad, first.update.main
    size = sum(recipe.situation.param.shape.numel() for recipe in recipes.values())
    state_bytes: Counter[str] = Counter()
    for recipe in recipes.values():
        for spec in recipe.tensor_specs:
            state_bytes[f"{spec.key} ({str(spec.dtype).removeprefix('torch.')})"] += (
                spec.shape.numel() * spec.dtype.itemsize
            )
    state = state_bytes.total() / max(size, 1)
    sweeps = len(program.stages)
    names = ", ".join(map(label, list(recipes)[:_NAMES_SHOWN]))
    lines = [
        f"batch {number}: {len(recipes)} tensors, {size:,} elements of {param.dtype} on {param.device}",
        f"  tensors: {names}" + (f" and {len(recipes) - _NAMES_SHOWN} more" if len(recipes) > _NAMES_SHOWN else ""),
        f"  back end: {first.backend.name}, "
        + (f"because {first.reason}" if first.reason else f"fused, {sweeps} sweep{'s' * (sweeps > 1)}"),
        f"  takes: {'; '.join(dict.fromkeys(recipe.route.value for recipe in recipes.values()))}",
        f"  state: {state_bytes.total():,} bytes in {', '.join(state_bytes) or 'nothing'}",
        f"  bytes per parameter: {param.dtype.itemsize + grad.dtype.itemsize + state:.2f}"
        f" (weight {param.dtype.itemsize}, gradient {grad.dtype.itemsize}, state {state:.2f})",
    ]
    if copied := [index for index, recipe in recipes.items() if recipe.param_is_copied]:
        lines.append(f"  copied out and back for their layout: {', '.join(map(label, copied[:_NAMES_SHOWN]))}")
    if code:
        lines.append(
            first.backend(program, [Extent(0, 1, 1, 0, 0, 0, 0)], param.device, first.route is Route.SPARSE).source()
        )
    return "\n".join(lines)
