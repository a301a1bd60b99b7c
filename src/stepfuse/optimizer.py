"""torch's optimizer protocol over the engine."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any, ClassVar, Unpack, overload

import torch
from torch import Tensor
from torch.optim.optimizer import (
    ParamsT,
    StateDict,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepfuse import averaging, checkpoint, group_state
from stepfuse.backward import BackwardHandle
from stepfuse.graph.rule import Rule
from stepfuse.inheritance import Reported, only_with_rule, past_namesakes, uncompiled, with_step_hooks
from stepfuse.options import FLAGS, OPTIONS, FlagsAndOptions, check_agreement, check_options, dtype_of
from stepfuse.runtime import Runtime
from stepfuse.saved_groups import from_saved, to_saved
from stepfuse.selection import label_of
from stepfuse.wrappers import zero_redundancy_owner

__all__ = ["Optimizer", "register_optimizer_step_post_hook", "register_optimizer_step_pre_hook"]


def __getattr__(name: str) -> Any:
    """The other names of `torch.optim.optimizer`, such as `required`."""
    return getattr(import_module("torch.optim.optimizer"), name)


class Optimizer(torch.optim.Optimizer):
    """The base of every stepfuse optimizer. A subclass sets `rule` and passes its hyperparameters as `defaults`.

    A subclass with a `step` of its own and no rule is an ordinary torch optimizer.

    Args:
        params: tensors, named tensors or groups, as in torch.
        defaults: the hyperparameters that the rule reads, as `hp.<name>`.
    """

    rule: ClassVar[Rule] = None  # type: ignore[assignment]
    # A weak reference to the ZeroRedundancyOptimizer that holds this one.
    _zero: Callable[[], Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):  # Dynamo reads an optimizer's groups, and these do not exist yet
            cls.__init__ = uncompiled(cls.__init__)  # type: ignore[method-assign]

    @only_with_rule
    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], **options: Unpack[FlagsAndOptions]) -> None:
        peers = options.pop("process_group", None)
        for key in options.keys() - OPTIONS.keys() - FLAGS.keys():
            raise TypeError(f"{type(self).__name__}.__init__() got an unexpected keyword argument {key!r}")
        # Keys that torch's groups lack appear only when set, or its distributed checkpoints would not load.
        settings = _without(defaults, self.rule.fallbacks) | _without(options, OPTIONS | FLAGS)
        self._accept_options(settings)
        if settings.get("fused"):
            if settings.get("differentiable"):
                raise RuntimeError("`fused` does not support `differentiable`")
            if settings.get("foreach"):
                raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
            # Lightning refuses to clip for an optimizer that claims this, so it stays opt-in.
            self._step_supports_amp_scaling = True
        if (zero := zero_redundancy_owner()) is not None:
            self._zero, peers = weakref.ref(zero), zero.process_group
        self._runtime = Runtime(self.rule, settings, peers)
        past_namesakes(Optimizer, self).__init__(params, settings)
        self._runtime.follow_device(self.param_groups)

    def check_param(self, param: Tensor, group: Mapping[str, Any]) -> str | None:
        """Why this optimizer cannot take `param`, if it cannot."""
        return "it is sparse, and only gradients may be" if param.layout is not torch.strided else None

    def convert_checkpoint(self, saved: StateDict) -> StateDict:
        """Another library's checkpoint of this rule, in our form. `saved` must not be changed."""
        return saved

    def _accept_options(self, group: dict[str, Any]) -> None:
        check_options(group)
        if "state_dtype" in group:
            group["state_dtype"] = dtype_of(group["state_dtype"])
        if "process_group" in group:
            raise ValueError("process_group is the same for all groups; give it to the constructor")
        if self._zero and group.get("ema_decay") is not None:
            raise ValueError(
                "ema_decay cannot work under ZeroRedundancyOptimizer: each rank would average only its own parameters"
            )

    @only_with_rule
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._runtime.refuse_in_backward_mode("add_param_group()")
        if isinstance(param_group, dict) and self.param_groups and "max_grad_norm" in self.param_groups[0]:
            # It may have changed since construction, as by a load.
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
        super().add_param_group(param_group)
        try:
            groups = self.param_groups
            self._accept_options(param_group)
            check_agreement([groups[0], param_group])
            group_state.start(self.rule, param_group, groups[0])
            if param_group.get("capturable"):
                group_state.move_to_gpu(self.rule, [param_group])
            seen = set()
            for index, param in enumerate(param_group["params"]):
                cause = "it is listed twice" if id(param) in seen else self.check_param(param, param_group)
                if cause:
                    raise ValueError(f"{label_of(groups, len(groups) - 1, index)}: {cause}")
                seen.add(id(param))
        except BaseException:
            self.param_groups.pop()
            raise

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @with_step_hooks
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. `closure` recomputes the loss, which is returned."""
        if not isinstance(self.rule, Rule):
            raise NotImplementedError(f"{type(self).__name__} needs a `step`, or a `rule` made with @stepfuse.ops.rule")
        runtime = self._runtime
        if runtime.swapped or runtime.backward_hooks or runtime.has_modes:
            runtime.refuse_in_eval_mode("step()", self.param_groups)
            runtime.refuse_while_swapped("step()")
            runtime.refuse_in_backward_mode("step()")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        runtime.step(self)
        return loss

    def preinitialize(self) -> None:
        """Allocate the state of all trainable parameters and compile the kernels now. No result changes."""
        self._runtime.preinitialize(self)
        group_state.move_to_gpu(self.rule, self.param_groups)

    def explain(self, code: bool = False) -> str:
        """For each batch: its tensors, back end and state bytes, and with `code` the generated source."""
        return self._runtime.explain(self, code)

    @Reported
    def grad_norm(self) -> Tensor:
        """Under `max_grad_norm`, the norm of the last step's gradients before clipping."""
        return self._runtime.grad_norm.clone()

    @Reported
    def skipped_steps(self) -> int:
        """How many steps were skipped for gradients that were not finite. Reading it waits for the device."""
        return int(self._runtime.skipped_steps)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Put the averaged weights into the parameters, and the trained ones back on exit."""
        self._runtime.refuse_while_swapped("ema_weights()")
        swap = averaging.Swap(self)
        try:
            self._runtime.swapped = swap
            swap.do()
            yield
        finally:
            swap.is_wanted = False
            self._runtime.finish_swap()

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the averaged weights, in at least float32."""
        return averaging.export(self, model)

    def step_in_backward(self) -> BackwardHandle:
        """Update each parameter as soon as `backward()` has its gradient, and free that gradient."""
        return BackwardHandle(self, self._runtime)

    @only_with_rule
    def state_dict(self) -> StateDict:
        self._runtime.refuse_while_swapped("state_dict()")

        def portable(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            groups = [to_saved(group_state.as_floats(self.rule, group)) for group in saved["param_groups"]]
            return checkpoint.portable(saved | {"param_groups": groups}, self.rule)

        # Ahead of the user's hooks, and under a fixed key, so that interrupts cannot pile it up.
        hooks = self._optimizer_state_dict_post_hooks
        try:
            hooks[-1] = portable
            hooks.move_to_end(-1, last=False)
            return super().state_dict()
        finally:
            hooks.pop(-1, None)

    @only_with_rule
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of a checkpoint of this optimizer or of its torch namesake. A refused one changes nothing."""
        self._runtime.refuse_while_swapped("load_state_dict()")
        state_dict = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            replacement = hook(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        if {"state", "param_groups"} <= state_dict.keys():  # the loader refuses any other
            state_dict = self.convert_checkpoint(state_dict)
            groups = [group_state.as_floats(self.rule, from_saved(group)) for group in state_dict["param_groups"]]
            state_dict = state_dict | {"param_groups": groups}
            for group in state_dict["param_groups"]:
                self._accept_options(group)
        on_gpu = [group for group in self.param_groups if group_state.is_on_gpu(self.rule, group)]
        checkpoint.load(self, state_dict, self._runtime)
        group_state.move_to_gpu(self.rule, on_gpu)
        self.__setstate__({"state": self.state, "param_groups": self.param_groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    @only_with_rule
    def __getstate__(self) -> dict[str, Any]:
        self._runtime.refuse_while_swapped("copying the optimizer")
        own = {key: self.__dict__[key] for key in ("_runtime", "_step_supports_amp_scaling") if key in self.__dict__}
        return super().__getstate__() | own

    @only_with_rule
    def __setstate__(self, state: dict[str, Any]) -> None:
        # A load passes no defaults, and an optimizer that is being unpickled has none yet.
        had_flag = "differentiable" in state.get("defaults", getattr(self, "defaults", {}))
        past_namesakes(Optimizer, self).__setstate__(state)
        if not had_flag:
            del self.defaults["differentiable"]  # torch adds it, and new groups would get a key that the others lack
        if not hasattr(self._runtime, "rule"):  # a shallow copy shares a runtime that is in use
            self._runtime.start(self.rule, self.defaults)


def _without(settings: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that differ from their usual values."""
    return {
        key: value
        for key, value in settings.items()
        if key not in usual or isinstance(value, Tensor) or value != usual[key]
    }
