"""What the functional forms share: stepping lists of tensors that the caller owns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.graph.rule import Rule
from stepfuse.plan.engine import Engine, Operands, engine_for, remembered_engine, scaler_numbers
from stepfuse.rewrites import VERSION


def _new_engine(rule: Rule, *keys: str) -> Engine:
    return engine_for(rule, dict.fromkeys(keys), caller_owns_state=True)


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
    columns = {key: column for key, column in state.items() if len(column)}
    for key, column in (("gradients", grads), *columns.items()):
        if len(column) != len(params):
            raise ValueError(f"got {len(params)} parameters, but {len(column)} entries for {key}")
    states: list[Any] = [dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=True)] or [
        {}
    ] * len(params)

    def keep(index: int, new: dict[str, Any]) -> None:
        for key, column in columns.items():
            # A buffer from a skipped step would count as used.
            if column[index] is None and not (found_inf is not None and found_inf):
                column[index] = new[key]

    settings[VERSION] = 1.0 if params[0].is_inference() else params[0]._version + 1.0
    engine = remembered_engine(_new_engine, (rule, *settings), id(params[0]), len(params))
    # There is nowhere to keep a remainder, so 16-bit weights round stochastically.
    group = {**settings, "params": params, "master_bits": 16}
    engine.step(
        Operands([group], params, list(grads), states, keep, "params[{}]".format), scaler_numbers(grad_scale, found_inf)
    )
