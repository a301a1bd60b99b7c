"""State dicts in and out. torch's own loader is bypassed, since it casts all state to the parameter's dtype."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch.optim.optimizer import StateDict

from stepfuse.graph.rule import Count, Rule
from stepfuse.options import OPTIONS
from stepfuse.plan.engine import blaming, engine_for
from stepfuse.plan.memory import Refusal
from stepfuse.plan.recipe import Recipe
from stepfuse.plan.state import ENGINE_KEYS, conform, holds
from stepfuse.runtime import Runtime, operands_of
from stepfuse.storage.formats import CODES, SCALES

# torch's SGD would take a missing buffer for a fresh one. This number in its place makes it fail instead.
_CODED_MARK = 8


def portable(saved: StateDict, rule: Rule) -> StateDict:
    """What torch packed, in a form that loads with `weights_only=True` and that torch cannot misread."""

    def entry(state: dict[str, Any]) -> dict[str, Any]:
        state = dict(state)
        for name, kind in rule.state.items():
            if isinstance(kind, Count) and kind.saved_as_int and name in state:
                state[name] = int(state[name])
            if kind.optional and name + CODES in state:
                state[name] = _CODED_MARK
        return state

    groups = [{key: value for key, value in group.items() if not callable(value)} for group in saved["param_groups"]]
    states = {key: entry(state) if isinstance(state, dict) else state for key, state in saved["state"].items()}
    return {"state": states, "param_groups": groups}


def load(optimizer: torch.optim.Optimizer, saved: StateDict, runtime: Runtime) -> None:
    if not ("state" in saved and "param_groups" in saved):
        raise ValueError(f"an optimizer's state dict has the keys 'state' and 'param_groups', not {list(saved)[:5]}")
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise ValueError("loaded state dict has a different number of parameter groups")
    groups = [
        _merged(own, theirs, runtime.rule)
        for own, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True)
    ]
    for group in groups:
        runtime.check_peers(group)
    engine = engine_for(runtime.rule, optimizer.defaults)
    engine.read_groups(groups)

    operands, remaining, states = operands_of(optimizer), dict(saved["state"]), {}
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for index, (key, param, settings) in enumerate(
        zip(keys, operands.params, engine.settings_per_param(), strict=True)
    ):
        # JSON and some checkpoint formats turn keys into strings.
        state = remaining.pop(key if key in remaining else str(key), None)
        if state:
            with blaming(index, operands.label), torch.inference_mode(False), torch.no_grad():
                recipe = engine.recipe(index, param, None, state, settings)
                _check_complete(state, recipe, runtime.rule)
                states[param] = conform(state, recipe, engine.initials(settings), copy=True, fill=False)

    # In place, so that wrappers and schedulers that hold these see the change.
    optimizer.state.clear()
    optimizer.state.update(remaining | states)
    for own, merged in zip(optimizer.param_groups, groups, strict=True):
        own.update(merged)
    runtime.engine.plan = None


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


def _check_complete(state: Mapping[str, Any], recipe: Recipe, rule: Rule) -> None:
    """Refuse a state that would go on as if it were fresh."""
    update = recipe.update
    saved = [key for key, value in state.items() if value is not None and key not in ENGINE_KEYS]
    needed = {name: entry.kind for name, entry in update.entries.items() if name not in ENGINE_KEYS}
    foreign = [key for key in saved if key.removesuffix(CODES).removesuffix(SCALES) not in rule.state]
    for name, kind in needed.items():
        may_lack = (
            (name not in update.counts_read or kind.optional)
            if isinstance(kind, Count)
            else kind.optional and not foreign
        )
        if saved and not holds(state, name) and not may_lack:
            raise Refusal(f"the checkpoint has no {name!r} for it, only {saved}; is it from another optimizer?")
