"""What an optimizer keeps besides its groups and state.

Lightning runs an optimizer's methods on a wrapper, so all of it lives in one object that both can reach.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from stepfuse.averaging import Swap
from stepfuse.backends.runner import Number
from stepfuse.graph.rule import Rule
from stepfuse.group_state import GroupState
from stepfuse.plan.planner import Planner, Selection
from stepfuse.plan.survey import Survey
from stepfuse.selection import GradientScan, params_of, select_where
from stepfuse.tensors.inference import lasting_tensors
from stepfuse.tensors.meta import is_plain
from stepfuse.update.gradient import FOUND_INF, GRAD_SCALE, GRAD_SQUARES, scaler_inputs
from stepfuse.update.rule_builder import RuleBuilder
from stepfuse.update.update import Occasion

# The key of a group that says which mode a rule with two is in.
TRAIN_MODE = "train_mode"
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Runtime:
    # In eval mode, what it takes to restore each parameter exactly.
    trained: Mapping[Tensor, Any] = MappingProxyType({})

    def __init__(self, rule: Rule, defaults: Mapping[str, Any], peers: Any) -> None:
        with lasting_tensors():
            self.grad_norm = torch.zeros((), dtype=torch.float32, device="cpu")
            self.skipped_steps = torch.zeros((), dtype=torch.int64, device="cpu")
        self.start(rule, defaults, peers)

    def start(self, rule: Rule, defaults: Mapping[str, Any], peers: Any = None) -> None:
        """Set up the part that is not pickled: it holds addresses, or belongs to this process."""
        self.rule, self.peers = rule, peers
        self.builder = RuleBuilder(rule, defaults)
        self.planner = Planner(self.builder, peers)
        self._scan = GradientScan()
        self.group_state = GroupState(self.builder) if rule.group_state else None
        self.has_modes = "eval" in rule.actions
        self.swapped: Swap | None = None
        self.backward_hooks: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"grad_norm": self.grad_norm, "skipped_steps": self.skipped_steps, "trained": dict(self.trained)}

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        own, state = optimizer.__dict__, optimizer.state  # GradScaler sets its numbers around its call
        inputs = scaler_inputs(own.get("grad_scale"), own.get("found_inf"))
        settings = self.planner.read(optimizer.param_groups)
        selection = self._scan.select(optimizer)
        if settings.visits_idle and type(selection.positions) is not range:
            selection = select_where(optimizer, lambda param: param.grad is not None or state.get(param))
        shared = self.planner.step(settings, selection, inputs)
        if self.group_state:
            self.group_state.advance(settings, optimizer.param_groups, shared, tuple(inputs))
        if settings.values[0]["max_grad_norm"] is not None:
            self._record(shared.get(GRAD_SQUARES, 0.0), inputs)
        elif inputs:
            self._record(None, inputs)

    def act(self, optimizer: torch.optim.Optimizer, action: str, skipped: Container[Tensor] = ()) -> None:
        """Do one of the rule's actions to every parameter that has state."""
        self.refuse_while_swapped(f"{action}()")
        selection = select_where(optimizer, lambda param: optimizer.state.get(param) and param not in skipped)
        planner = Planner(self.builder)  # the step's keeps its plans, whose tables a CUDA graph may be using
        selection = selection._replace(grads=[None] * len(selection.params))
        planner.step(planner.read(selection.groups), selection, {}, action=action)

    def _survey(self, selection: Selection, inputs: tuple[str, ...] = (), **options: Any) -> Survey:
        settings = self.planner.read(selection.groups)
        return Survey(self.planner.param_planner(settings, Occasion(inputs=inputs)), selection, **options)

    def allocate(self, optimizer: torch.optim.Optimizer) -> None:
        """Create the state of every parameter that could ever be trained."""
        floats = select_where(optimizer, lambda param: param.is_floating_point() or param.is_complex())
        self._survey(floats).allocate(self.planner.read(optimizer.param_groups))

    def preinitialize(self, optimizer: torch.optim.Optimizer, sparse_too: bool = False) -> None:
        self.follow_device(optimizer.param_groups)
        trainable = select_where(optimizer, lambda param: param.requires_grad or param.grad is not None)
        tables = select_where(optimizer, lambda param: sparse_too and param.requires_grad and param.dim() == 2)
        may_be_scaled = getattr(optimizer, "_step_supports_amp_scaling", False)
        for inputs in ((), tuple(scaler_inputs(1.0, 0.0)))[: 1 + may_be_scaled]:
            self._survey(trainable, inputs).compile()
            self._survey(trainable, inputs, gradient=lambda _: None).compile()
            self._survey(tables, inputs, gradient=lambda dense: dense._replace(strides=None, sparse_dims=1)).compile()
        self._survey(trainable).allocate(self.planner.read(optimizer.param_groups))

    def explain(self, optimizer: torch.optim.Optimizer, code: bool) -> str:
        state = optimizer.state
        used = select_where(optimizer, lambda param: param.requires_grad or param.grad is not None or state.get(param))
        return self._survey(used, self.planner.last_inputs).explain(code)

    def follow_device(self, groups: Sequence[Mapping[str, Any]]) -> None:
        device = next((param.device for param in params_of(groups) if param.is_cuda), None)
        if device is not None:
            self._move_to(device)

    def _move_to(self, device: torch.device) -> None:
        with lasting_tensors():
            self.grad_norm, self.skipped_steps = self.grad_norm.to(device), self.skipped_steps.to(device)

    def _record(self, squares: Number | None, scaler: Mapping[str, Number]) -> None:
        """Note a step's norm and whether it was skipped. The writes are in place, so a CUDA graph replays them."""
        if isinstance(squares, float) and not scaler and squares < _FLOAT32_MAX**2:
            self.grad_norm.fill_(math.sqrt(squares))
            return
        tensors = [each for each in (squares, *scaler.values()) if isinstance(each, Tensor)]
        if not all(map(is_plain, tensors)):  # a tracer's stand-ins have no values
            return
        if tensors and tensors[0].device != self.grad_norm.device:
            self._move_to(tensors[0].device)

        def here(number: Number) -> Any:
            return number.detach().reshape(()).to(self.grad_norm.device) if isinstance(number, Tensor) else number

        skipped = here(scaler[FOUND_INF]) != 0 if scaler else False
        if squares is not None:
            norm = (
                here(squares).sqrt()
                if isinstance(squares, Tensor)
                else torch.tensor(squares, dtype=torch.float64).sqrt()
            )
            norm = norm / here(scaler[GRAD_SCALE]) if scaler else norm
            self.grad_norm.copy_(norm)
            skipped = ~(norm < math.inf) | skipped if scaler else ~(norm < math.inf)
        self.skipped_steps += skipped

    def finish_swap(self) -> None:
        if self.swapped and not self.swapped.is_wanted:
            self.swapped.undo()
            self.swapped = None

    def refuse_while_swapped(self, action: str) -> None:
        self.finish_swap()
        if self.swapped:
            raise RuntimeError(f"{action} is not allowed inside ema_weights(): the parameters hold the average")

    def refuse_in_eval_mode(self, action: str, groups: Sequence[Mapping[str, Any]]) -> None:
        if self.has_modes and not groups[0].get(TRAIN_MODE, True):
            raise RuntimeError(f"{action} is not allowed in eval mode; call the optimizer's train() first")

    def refuse_in_backward_mode(self, action: str) -> None:
        if self.backward_hooks:
            raise RuntimeError(
                f"{action} is not allowed while step_in_backward() is on: every backward() is a step already, "
                "so gradients cannot be accumulated, scaled or clipped"
            )
