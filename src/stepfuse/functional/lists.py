"""What the functional forms share: stepping lists of tensors that the caller owns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from stepfuse.graph.rule import Rule
from stepfuse.plan.borrowed import planner_for
from stepfuse.plan.planner import Selection
from stepfuse.selection import NO_STATE
from stepfuse.update.formats import BORROWS_STATE, VERSION
from stepfuse.update.gradient import scaler_inputs
from stepfuse.update.rule_builder import RuleBuilder


def _builder(rule: Rule, *keys: str) -> RuleBuilder:
    return RuleBuilder(rule, dict.fromkeys(keys))


@lru_cache(maxsize=16)
def _same_pair(pair: tuple[float, float]) -> tuple[float, float]:
    """Settings are compared by identity, and the callers make their pair anew for each step."""
    return pair


def _other_length(params: Sequence[Tensor], column: Sequence[Any], key: str) -> ValueError:
    return ValueError(f"got {len(params)} parameters, but {len(column)} entries for {key}")


def label(_: object, position: int) -> str:
    return f"params[{position}]"


def count_tensors(counts: Iterable[float], params: Sequence[Tensor]) -> Sequence[Tensor]:
    """Throwaway counts, for the functional forms that take none as tensors."""
    on_gpu = bool(params) and params[0].is_cuda
    host = torch.tensor(list(counts), dtype=torch.float64, device="cpu", pin_memory=on_gpu)
    return (host.to(params[0].device, non_blocking=True) if on_gpu else host).unbind()


@torch.compiler.disable
def step_lists(
    rule: Rule,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    state: Mapping[str, Any],
    settings: dict[str, Any],
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """`state` has a list for each entry. It is empty if the settings do not use it."""
    if not params:
        return
    if len(grads) != len(params):
        raise _other_length(params, grads, "gradients")
    columns, states = {}, [NO_STATE] * len(params)
    for key, column in state.items():
        if len(column) == len(params):
            columns[key] = column
        elif len(column):
            raise _other_length(params, column, key)
    if columns:
        states = [{} for _ in params]
        for key, column in columns.items():
            for own, value in zip(states, column):  # noqa: B905
                own[key] = value

    def keep(selection: Selection, index: int, new: dict[str, Any]) -> None:
        for key, column in columns.items():
            # A buffer from a skipped step would count as used.
            if column[selection.positions[index]] is None and not (found_inf is not None and found_inf):
                column[selection.positions[index]] = new.get(key)

    settings[BORROWS_STATE] = True
    if (betas := settings.get("betas")) and type(betas[0]) is type(betas[1]) is float:
        settings["betas"] = _same_pair(betas)
    inputs = scaler_inputs(grad_scale, found_inf)
    inputs[VERSION] = 1.0 if params[0].is_inference() else params[0]._version + 1.0
    planner = planner_for(params, _builder, rule, *settings)
    # There is nowhere to keep a remainder, so 16-bit weights round stochastically.
    groups = [{**settings, "params": params, "master_bits": 16}]
    selection = Selection(groups, range(len(params)), params, grads, states, keep, label).with_gradients()
    planner.step(planner.read(groups), selection, inputs)
