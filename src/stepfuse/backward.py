"""Stepping each parameter during backward(), so that its gradient can be freed at once."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from stepfuse.plan.settings import Settings
from stepfuse.runtime import Runtime
from stepfuse.selection import label_at, params_of, select
from stepfuse.tensors.shards import is_dtensor
from stepfuse.update.update import ProgramVariant


class _Pass:
    """One backward(). Autograd owns it, so it is gone when that call has ended, even by an exception."""

    def __init__(self, finish: Callable[[set[int]], None], settings: Settings) -> None:
        self.stepped: set[int] = set()
        self.settings = settings
        self._finish = finish

    def wait_for_the_end(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._at_the_end)

    def _at_the_end(self) -> None:
        outer = torch._C._current_autograd_node()
        if outer is None:
            self._finish(self.stepped)
            return

        # Reentrant checkpointing runs a backward() inside a node of the real one.
        def after_outer(*_: object) -> None:
            hook.remove()
            self.wait_for_the_end()

        hook = outer.register_hook(after_outer)


class BackwardHandle:
    """Keeps `step_in_backward()` on until `remove()`, or the end of a `with` block."""

    def __init__(self, optimizer: torch.optim.Optimizer, runtime: Runtime) -> None:
        runtime.refuse_in_backward_mode("step_in_backward()")
        self._optimizer, self._runtime = optimizer, runtime
        self._params, self._label = list(params_of(optimizer.param_groups)), partial(label_at, optimizer.param_groups)
        self._groups = [number for number, group in enumerate(optimizer.param_groups) for _ in group["params"]]
        trainable = [index for index, param in enumerate(self._params) if param.requires_grad]
        for index in trainable:
            self._check(index)
            if self._params[index].grad is not None:
                raise RuntimeError(
                    f"{self._label(index)} has a gradient, which the first step would add; call zero_grad() first"
                )
        builder, settings = runtime.builder, runtime.planner.read(optimizer.param_groups)
        programs = (
            each for choices in settings.choices for each in builder.build(choices, ProgramVariant()).programs.values()
        )
        if total := next((name for each in programs for name in each.totals), None):
            raise RuntimeError(
                f"step_in_backward() cannot run {type(optimizer).__name__}: it needs a sum over all parameters "
                f"({total}), which is known only after backward()"
            )
        self._lock = threading.Lock()
        self._pass: Callable[[], _Pass | None] = lambda: None
        self._hooks = []
        for index, param in enumerate(self._params):
            if param.is_floating_point() or param.is_complex():
                # A hook outlasts a change of requires_grad, so a frozen parameter can be thawed later.
                was_trainable = param.requires_grad
                param.requires_grad_(True)
                self._hooks.append(param.register_post_accumulate_grad_hook(partial(self._on_gradient, index)))
                param.requires_grad_(was_trainable)
        runtime.backward_hooks = self._hooks

    def _check(self, index: int) -> None:
        if self._optimizer.param_groups[self._groups[index]].get("max_grad_norm") is not None:
            raise RuntimeError(
                "step_in_backward() cannot honour max_grad_norm: the norm is known only after backward()"
            )
        if (
            dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size() > 1
            and not is_dtensor(self._params[index])
        ):
            raise RuntimeError(
                f"step_in_backward() would update {self._label(index)} before its gradient is averaged over the ranks; "
                "it works with several ranks only on sharded parameters"
            )

    def _current_pass(self) -> _Pass:
        with self._lock:
            current = self._pass()
            if current is None:
                groups = self._optimizer.param_groups
                if list(map(id, params_of(groups))) != list(map(id, self._params)):
                    raise RuntimeError(
                        "the optimizer's parameters have changed; call remove() and step_in_backward() again"
                    )
                current = _Pass(self._finish, self._runtime.planner.read(groups))
                current.wait_for_the_end()
                self._pass = weakref.ref(current)
            return current

    def _on_gradient(self, index: int, param: Tensor) -> None:
        self._runtime.refuse_while_swapped("backward() under step_in_backward()")
        self._runtime.refuse_in_eval_mode("backward() under step_in_backward()", self._optimizer.param_groups)
        self._check(index)
        if param.grad is None:
            return
        try:
            current = self._current_pass()
            if index in current.stepped:
                raise RuntimeError(
                    f"{self._label(index)} got two gradients in one backward(), which step_in_backward() cannot add; "
                    "with activation checkpointing, pass use_reentrant=False"
                )
            current.stepped.add(index)
            self._step(current.settings, [index], index)
        except BaseException:
            self._pass = lambda: None  # the traceback keeps it alive
            raise
        param.grad = None

    def _step(self, settings: Settings, positions: list[int], part: int | None) -> None:
        selection = select(self._optimizer, positions, [self._params[at] for at in positions])
        self._runtime.planner.step(settings, selection, {}, part)

    def _finish(self, stepped: set[int]) -> None:
        self._pass = lambda: None
        settings = self._runtime.planner.read(self._optimizer.param_groups)
        if settings.visits_idle:
            state, params = self._optimizer.state, enumerate(self._params)
            self._step(
                settings,
                [at for at, param in params if at not in stepped and param.grad is None and state.get(param)],
                None,
            )
        if self._runtime.group_state:
            self._runtime.group_state.advance(settings, self._optimizer.param_groups, {})
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # or schedulers warn of a missing step

    def remove(self) -> None:
        """Go back to stepping in `step()`."""
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()

    def __enter__(self) -> BackwardHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
