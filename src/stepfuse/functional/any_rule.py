"""The functional form of any rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse import group_state
from stepfuse.functional.lists import label
from stepfuse.graph.rule import Rule
from stepfuse.options import FLAGS, OPTIONS
from stepfuse.plan.borrowed import planner_for
from stepfuse.plan.planner import Selection
from stepfuse.tensors.param_state import replace_state
from stepfuse.update.rule_builder import RuleBuilder


def _builder(rule: Rule, keys: tuple[str, ...], initials: tuple[tuple[str, float], ...]) -> RuleBuilder:
    return RuleBuilder(rule, dict.fromkeys(keys) | dict(initials))


def _keep(selection: Selection, index: int, new: dict[str, Any]) -> None:
    replace_state(selection.states[index], new)


@torch.compiler.disable
def apply_rule(
    rule: Rule,
    params: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    states: Sequence[dict[str, Any]],
    settings: dict[str, Any],
    *,
    action: str = "step",
) -> None:
    """Step `params` in place, as one group of an optimizer with this rule would.

    Args:
        rule: one made with `ops.rule`, or a class's, such as `stepfuse.Adan.rule`.
        grads: a gradient, or None, for each parameter.
        states: a dict for each parameter, empty at first. They are filled and updated in place.
        settings: the rule's hyperparameters and any shared options. State of the group is kept in here.
        action: one of the rule's other actions, such as "eval". It ignores `grads`.
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be made with ops.rule, as a class's `rule` attribute is, not {rule!r}")
    if action != "step" and action not in rule.actions:
        raise ValueError(f"action must be one of {', '.join(('step', *rule.actions))}, not {action!r}")
    if not len(params) == len(grads) == len(states):
        raise ValueError(f"got {len(params)} parameters, {len(grads)} gradients and {len(states)} states")
    if len(set(map(id, states))) < len(states):
        raise ValueError("each parameter needs a state dict of its own; `[{}] * n` repeats one")
    if "process_group" in settings:
        raise ValueError("process_group needs an optimizer; a functional form sums over its own tensors")
    if not params:
        return
    groups = [group := {**settings, "params": params}]
    group_state.start(rule, group, group)
    keys = tuple(key for key in settings if key not in (*OPTIONS, *FLAGS, *rule.group_state, "params"))
    named = {kind.initial for kind in rule.state.values()} - {"lr"}
    initials = tuple((key, float(settings[key])) for key in keys if key in named)
    planner = planner_for(params, _builder, rule, keys, initials)
    read = planner.read(groups)
    grads = grads if action == "step" else [None] * len(params)
    visits_idle = read.visits_idle or action != "step"
    chosen = [at for at, grad in enumerate(grads) if grad is not None or (visits_idle and states[at])]
    lists: Any = ([each[at] for at in chosen] for each in (params, grads, states))
    shared = planner.step(read, Selection(groups, chosen, *lists, _keep, label), {}, action=action)  # type: ignore[call-arg]
    if rule.group_state and action == "step":
        assert isinstance(planner.builder, RuleBuilder)
        group_state.GroupState(planner.builder).advance(read, groups, shared)
        settings.update({name: group[name] for name in rule.group_state})
