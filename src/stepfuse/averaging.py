"""Using the weight average: swapping it in, and exporting it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepfuse.selection import params_of
from stepfuse.tensors.shards import local
from stepfuse.update.average import EMA, EMA_STEP


def _averages(optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
    """A parameter that has not been stepped yet, or not since it was resized, is its own average, and is left out."""
    states = {param: optimizer.state.get(param, {}) for param in params_of(optimizer.param_groups)}
    averages = {
        param: state[EMA]
        for param, state in states.items()
        if getattr(state.get(EMA), "shape", None) == param.shape and state.get(EMA_STEP, 1) > 0
    }
    if not averages and all(group.get("ema_decay") is None for group in optimizer.param_groups):
        raise RuntimeError("this optimizer keeps no average; construct it with ema_decay")
    return averages


class Swap:
    """The averages in the parameters, and the trained weights beside them."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._averages = _averages(optimizer)
        self._trained = {param: local(param).detach().clone() for param in self._averages}
        # Once it is false, whoever finds this finishes `undo`, which Ctrl-C may have cut short.
        self.is_wanted = True

    def do(self) -> None:
        for param, average in self._averages.items():
            local(param).detach().copy_(local(average))

    def undo(self) -> None:
        for param, weights in self._trained.items():
            local(param).detach().copy_(weights)


def export(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> dict[str, Any]:
    averages = _averages(optimizer)
    exported = model.state_dict(keep_vars=True)
    tensors = {name: value for name, value in exported.items() if isinstance(value, Tensor)}
    if averages and not any(tensor in averages for tensor in tensors.values()):
        raise ValueError("none of this model's parameters is averaged by this optimizer")
    # One copy of each, so that tied weights stay tied.
    copies = {tensor: averages.get(tensor, tensor).detach().clone() for tensor in set(tensors.values())}
    exported.update({name: copies[tensor] for name, tensor in tensors.items()})
    return exported
