"""What an optimizer keeps besides its groups and state.

Lightning runs an optimizer's methods on a wrapper, so all of it lives in one object that both can reach.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.runner import Number
from stepfuse.graph.rule import Rule
from stepfuse.plan.engine import Operands, engine_for, scaler_numbers
from stepfuse.plan.explain import explain
from stepfuse.rewrites import FOUND_INF, GRAD_SCALE

_FLOAT32_MAX = torch.finfo(torch.float32).max


def label_of(groups: Sequence[Mapping[str, Any]], group: int, index: int) -> str:
    names = groups[group].get("param_names")
    return f"parameter {names[index]!r}" if names else f"parameter {index} of group {group}"


def _label(groups: Sequence[Mapping[str, Any]], index: int) -> str:
    for number, group in enumerate(groups):
        if index < len(group["params"]):
            return label_of(groups, number, index)
        index -= len(group["params"])
    raise IndexError(index)


def keep_state(state: Any, params: Sequence[Tensor], index: int, new: dict[str, Any]) -> None:
    """In place, since a caller may hold the dict."""
    entries = state[params[index]]
    entries.clear()
    entries.update(new)


def params_of(groups: Sequence[Mapping[str, Any]]) -> list[Tensor]:
    return groups[0]["params"] if len(groups) == 1 else [param for group in groups for param in group["params"]]


def operands_of(optimizer: torch.optim.Optimizer) -> Operands:
    groups, state = optimizer.param_groups, optimizer.state
    params = params_of(groups)
    grads = [param.grad for param in params]
    return Operands(
        groups, params, grads, list(map(state.get, params)), partial(keep_state, state, params), partial(_label, groups)
    )


class Runtime:
    def __init__(self, rule: Rule, defaults: Mapping[str, Any], peers: Any) -> None:
        with torch.inference_mode(False):
            self.grad_norm = torch.zeros((), dtype=torch.float32, device="cpu")
            self.skipped_steps = torch.zeros((), dtype=torch.int64, device="cpu")
        self.start(rule, defaults)
        self.peers = peers

    def start(self, rule: Rule, defaults: Mapping[str, Any]) -> None:
        """Set up the part that is not pickled: it holds addresses, or belongs to this process."""
        self.rule = rule
        self.engine = engine_for(rule, defaults)
        self.peers = None  # the process group of a ZeroRedundancyOptimizer
        self.swapped = False
        self.backward_hooks: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"grad_norm": self.grad_norm, "skipped_steps": self.skipped_steps}

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        own = optimizer.__dict__  # GradScaler sets these around its call
        shared = scaler_numbers(own.get("grad_scale"), own.get("found_inf"))
        squares = self.engine.step(operands_of(optimizer), shared, self.peers)
        if shared or squares is not None:
            self.record(squares, shared)

    def allocate(self, optimizer: torch.optim.Optimizer) -> None:
        """Create the state of every parameter that could ever be trained."""
        self.engine.allocate(
            operands_of(optimizer), lambda param: param.is_floating_point() or param.is_complex(), False, False
        )

    def preinitialize(self, optimizer: torch.optim.Optimizer, sparse_too: bool = False) -> None:
        self.follow_device(optimizer.param_groups)
        for scaled in (True, False) if getattr(optimizer, "_step_supports_amp_scaling", False) else (False,):
            self.engine.allocate(operands_of(optimizer), lambda param: param.requires_grad, scaled, True)
        if sparse_too:
            for index, param in enumerate(params_of(optimizer.param_groups)):
                if param.dim() == 2 and param.is_contiguous():
                    self.engine.expect_sparse(index, param)
            self.preinitialize(optimizer)

    def explain(self, optimizer: torch.optim.Optimizer, code: bool) -> str:
        return explain(self.engine, operands_of(optimizer), code)

    def follow_device(self, groups: Sequence[Mapping[str, Any]]) -> None:
        device = next((param.device for param in params_of(groups) if param.is_cuda), None)
        if device is not None:
            self._move_to(device)

    def _move_to(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.grad_norm, self.skipped_steps = self.grad_norm.to(device), self.skipped_steps.to(device)

    def record(self, squares: Number | None, scaler: Mapping[str, Number]) -> None:
        """Note a step's norm and whether it was skipped. The writes are in place, so a CUDA graph replays them."""
        if isinstance(squares, float) and not scaler and squares < _FLOAT32_MAX**2:
            self.grad_norm.fill_(math.sqrt(squares))
            return
        tensors = [each for each in (squares, *scaler.values()) if isinstance(each, Tensor)]
        if tensors and tensors[0].device != self.grad_norm.device:
            self._move_to(tensors[0].device)

        def here(number: Number) -> Any:
            return number.detach().reshape(()).to(self.grad_norm.device) if isinstance(number, Tensor) else number

        skipped = here(scaler.get(FOUND_INF, 0.0)) != 0
        if squares is not None:
            norm = torch.as_tensor(here(squares), dtype=torch.float64).sqrt() / here(scaler.get(GRAD_SCALE, 1.0))
            self.grad_norm.copy_(norm)
            skipped = ~norm.isfinite() | skipped
        self.skipped_steps += skipped

    def check_peers(self, group: Mapping[str, Any]) -> None:
        if self.peers is not None and group.get("ema_decay") is not None:
            raise ValueError(
                "ema_decay cannot work under ZeroRedundancyOptimizer: each rank would average only its own parameters"
            )

    def refuse_while_swapped(self, action: str) -> None:
        if self.swapped:
            raise RuntimeError(f"{action} is not allowed inside ema_weights(): the parameters hold the average")

    def refuse_in_backward_mode(self, action: str) -> None:
        if self.backward_hooks:
            raise RuntimeError(
                f"{action} is not allowed while step_in_backward() is on: every backward() is a step already, "
                "so gradients cannot be accumulated, scaled or clipped"
            )
