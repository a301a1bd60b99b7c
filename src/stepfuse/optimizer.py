"""torch's optimizer protocol over the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Unpack, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stepfuse import averaging, checkpoint
from stepfuse.backward import BackwardHandle
from stepfuse.graph.rule import Rule
from stepfuse.options import FLAGS, OPTIONS, FlagsAndOptions, check_agreement, check_options, dtype_name, dtype_of
from stepfuse.runtime import Runtime, label_of
from stepfuse.wrappers import zero_redundancy_peers

_profiler_enabled = torch.autograd._profiler_enabled
_TORCH_ALGORITHMS = {getattr(torch.optim, name) for name in torch.optim.__all__} - {torch.optim.Optimizer}


class Optimizer(torch.optim.Optimizer):
    """The base of every stepfuse optimizer. A subclass sets `rule` and passes its hyperparameters as `defaults`.

    Args:
        params: tensors, named tensors or groups, as in torch.
        defaults: the hyperparameters that the rule reads, as `hp.<name>`.
    """

    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], **options: Unpack[FlagsAndOptions]) -> None:
        if not isinstance(getattr(self, "rule", None), Rule):
            raise TypeError(f"{type(self).__name__} needs a `rule`, made with @stepfuse.ops.rule(...)")
        peers = options.pop("process_group", None)
        for key in options.keys() - OPTIONS.keys() - FLAGS.keys():
            raise TypeError(f"{type(self).__name__}.__init__() got an unexpected keyword argument {key!r}")
        # Keys that torch's groups lack appear only when set, or its distributed checkpoints would not load.
        settings = _without(defaults, self.rule.fallbacks) | _without(options, OPTIONS | FLAGS)
        check_options(settings)
        if settings.get("fused"):
            if settings.get("differentiable"):
                raise RuntimeError("`fused` does not support `differentiable`")
            if settings.get("foreach"):
                raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
            # Lightning refuses to clip for an optimizer that claims this, so it stays opt-in.
            self._step_supports_amp_scaling = True
        self._runtime = Runtime(self.rule, settings, zero_redundancy_peers() or peers)
        _past_namesakes(self).__init__(params, settings)
        self._runtime.follow_device(self.param_groups)

    def check_param(self, param: Tensor, group: Mapping[str, Any]) -> str | None:
        """Why this optimizer cannot take `param`, if it cannot."""
        return "it is sparse, and only gradients may be" if param.layout is not torch.strided else None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._runtime.refuse_in_backward_mode("add_param_group()")
        if isinstance(param_group, dict) and self.param_groups and "max_grad_norm" in self.param_groups[0]:
            # It may have changed since construction, as by a load.
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
        super().add_param_group(param_group)
        try:
            groups = self.param_groups
            check_options(param_group)
            _read_dtype_name(param_group)
            check_agreement([groups[0], param_group])
            self._runtime.check_peers(param_group)
            seen = set()
            for index, param in enumerate(param_group["params"]):
                cause = "it is listed twice" if id(param) in seen else self.check_param(param, param_group)
                if cause:
                    raise ValueError(f"{label_of(groups, len(groups) - 1, index)}: {cause}")
                seen.add(id(param))
        except BaseException:
            self.param_groups.pop()
            raise

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        runtime = self._runtime
        if runtime.swapped or runtime.backward_hooks:
            runtime.refuse_while_swapped("step()")
            runtime.refuse_in_backward_mode("step()")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        runtime.step(self)
        return loss

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch.compiler.disable
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. `closure` recomputes the loss, which is returned."""
        # torch's wrapper for hooks and the profiler costs more than a small step, so it runs only when it has work.
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        observed = hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or _profiler_enabled()
        # A subclass's own step has been wrapped by torch already.
        if observed and type(self).step is Optimizer.step:
            return self._observed_step() if closure is None else self._observed_step(closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def preinitialize(self) -> None:
        """Allocate the state of all trainable parameters and compile the kernels now. No result changes."""
        self._runtime.preinitialize(self)

    def explain(self, code: bool = False) -> str:
        """For each batch: its tensors, back end and state bytes, and with `code` the generated source."""
        return self._runtime.explain(self, code)

    @property
    def grad_norm(self) -> Tensor:
        """Under `max_grad_norm`, the norm of the last step's gradients before clipping."""
        return self._runtime.grad_norm.clone()

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for gradients that were not finite. Reading it waits for the device."""
        return int(self._runtime.skipped_steps)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Put the averaged weights into the parameters, and the trained ones back on exit."""
        self._runtime.refuse_while_swapped("ema_weights()")
        with averaging.swapped_in(self):
            self._runtime.swapped = True
            try:
                yield
            finally:
                self._runtime.swapped = False

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the averaged weights, in at least float32."""
        return averaging.export(self, model)

    def step_in_backward(self) -> BackwardHandle:
        """Update each parameter as soon as `backward()` has its gradient, and free that gradient."""
        return BackwardHandle(self, self._runtime)

    def state_dict(self) -> StateDict:
        self._runtime.refuse_while_swapped("state_dict()")
        handle = self.register_state_dict_post_hook(
            lambda _, saved: _with_dtype_names(checkpoint.portable(saved, self.rule)), prepend=True
        )
        with handle:
            return super().state_dict()

    @torch.compiler.disable
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of a checkpoint of this optimizer or of its torch namesake. A refused one changes nothing."""
        self._runtime.refuse_while_swapped("load_state_dict()")
        state_dict = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            replacement = hook(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        if "param_groups" in state_dict:
            state_dict["param_groups"] = [_read_dtype_name(dict(group)) for group in state_dict["param_groups"]]
        checkpoint.load(self, state_dict, self._runtime)
        self.__setstate__({"state": self.state, "param_groups": self.param_groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._runtime.refuse_while_swapped("copying the optimizer")
        own = {key: self.__dict__[key] for key in ("_runtime", "_step_supports_amp_scaling") if key in self.__dict__}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        had_flag = "differentiable" in (vars(self) | state)["defaults"]
        _past_namesakes(self).__setstate__(state)
        if not had_flag:
            del self.defaults["differentiable"]  # torch adds it, and new groups would get a key that the others lack
        if not hasattr(self._runtime, "rule"):  # a shallow copy shares a runtime that is in use
            self._runtime.start(self.rule, self.defaults)


def _past_namesakes(optimizer: Optimizer) -> Any:
    """`super()`, without torch's algorithms: ours inherit from them for `isinstance` alone."""
    order = type(optimizer).__mro__
    skipped = [cls for cls in order if cls is Optimizer or cls in _TORCH_ALGORITHMS]
    return super(skipped[-1], optimizer)


def _without(settings: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that differ from their usual values."""
    return {
        key: value
        for key, value in settings.items()
        if key not in usual or isinstance(value, Tensor) or value != usual[key]
    }


def _read_dtype_name(group: dict[str, Any]) -> dict[str, Any]:
    if "state_dtype" in group:
        group["state_dtype"] = dtype_of(group["state_dtype"])
    return group


def _with_dtype_names(saved: StateDict) -> StateDict:
    """torch's distributed checkpoints refuse a dtype."""
    for group in saved["param_groups"]:
        group |= {key: dtype_name(value) for key, value in group.items() if isinstance(value, torch.dtype)}
    return saved
