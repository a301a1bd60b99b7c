"""State dicts in and out. torch's own loader is bypassed, since it casts all state to the parameter's dtype."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict
from torch.utils._pytree import tree_map_only

from stepfuse.graph.rule import Count, Rule
from stepfuse.options import OPTIONS
from stepfuse.plan.recipe import UpdateRecipe
from stepfuse.runtime import Runtime
from stepfuse.selection import select_where
from stepfuse.storage.formats import CODES
from stepfuse.tensors.inference import lasting_tensors
from stepfuse.tensors.meta import Refusal
from stepfuse.tensors.param_state import replace_state, settled
from stepfuse.tensors.state import copy_of, holds
from stepfuse.update.rule_builder import RuleBuilder

# torch's SGD would take a missing buffer for a fresh one. This number in its place makes it fail instead.
_CODED_MARK = 8


def portable(saved: StateDict, rule: Rule) -> StateDict:
    """What torch packed, in a form that loads with `weights_only=True` and that torch cannot misread."""

    def entry(state: dict[str, Any]) -> dict[str, Any]:
        state = settled(state)
        for name, kind in rule.state.items():
            if isinstance(kind, Count) and kind.saved_as_int and name in state:
                state[name] = int(state[name])
            if kind.optional and name + CODES in state:
                state[name] = _CODED_MARK
        return state

    states = {key: entry(state) if isinstance(state, dict) else state for key, state in saved["state"].items()}
    return {"state": states, "param_groups": saved["param_groups"]}


def load(optimizer: torch.optim.Optimizer, saved: StateDict, runtime: Runtime) -> None:
    if not ("state" in saved and "param_groups" in saved):
        raise ValueError(f"an optimizer's state dict has the keys 'state' and 'param_groups', not {list(saved)[:5]}")
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    groups = [
        _merged(own, theirs, runtime.rule)
        for own, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True)
    ]
    for number, group in enumerate(saved["param_groups"]):
        lacking = [name for name, kind in runtime.rule.group_state.items() if name not in group and not kind.optional]
        if lacking and any(saved["state"].values()):
            raise ValueError(f"group {number}: the checkpoint has no {lacking[0]!r}; is it from another optimizer?")
    planner = runtime.planner
    param_planner = planner.param_planner(planner.read(groups))

    everyone, remaining, states = select_where(optimizer, lambda _: True), dict(saved["state"]), {}
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    recipes = []  # the planner forgets those that nobody holds
    for position, (key, param) in enumerate(zip(keys, everyone.params, strict=True)):
        # JSON and some checkpoint formats turn keys into strings.
        if state := remaining.pop(key if key in remaining else str(key), None):
            with everyone.blaming(position), lasting_tensors(), torch.no_grad():
                gradient = param_planner.gradient_meta(position, param, None)
                recipes.append(recipe := param_planner.recipe(position, param, gradient, state, is_saved=True))
                _check_complete(state, recipe, runtime.builder)
                states[param] = copy_of(state, recipe.state)
                for name in filter(runtime.builder.is_foreign, state):
                    states[param][name] = tree_map_only(Tensor, partial(_moved_to, param, name), states[param][name])

    # In place, so that wrappers and schedulers that hold these see the change.
    replace_state(optimizer.state, remaining | states)  # type: ignore[arg-type]
    for own, merged in zip(optimizer.param_groups, groups, strict=True):
        own.update(merged)


def _merged(own: Mapping[str, Any], saved: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    if len(own["params"]) != len(saved["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
        )
    merged = {**own, **deepcopy(dict(saved)), "params": own["params"]}
    # How this optimizer stores and runs is its owner's choice, where one was made.
    merged |= {key: own[key] for key in ("state_dtype", "master_bits") if own.get(key, OPTIONS[key]) != OPTIONS[key]}
    if "differentiable" in merged:
        merged["differentiable"] = own.get("differentiable", False)
    return merged


def _moved_to(param: Tensor, key: str, tensor: Tensor) -> Tensor:
    """State that the user has added follows its parameter, as in torch. Whole numbers stay whole."""
    if key == "step":
        return tensor
    return tensor.to(param.device, param.dtype if param.is_floating_point() and tensor.is_floating_point() else None)


def _check_complete(state: Mapping[str, Any], recipe: UpdateRecipe, builder: RuleBuilder) -> None:
    """Refuse a state that would go on as if it were fresh."""
    saved = [key for key, value in state.items() if value is not None and not builder.is_added(key)]
    has_foreign = any(map(builder.is_foreign, saved))
    for name, entry in recipe.update.entries.items():
        may_lack = entry.may_lack and (isinstance(entry.kind, Count) or not has_foreign)
        if saved and entry.is_declared and not holds(state, name) and not may_lack:
            raise Refusal(f"the checkpoint has no {name!r} for it, only {saved}; is it from another optimizer?")
