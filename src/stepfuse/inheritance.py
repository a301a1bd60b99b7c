"""How stepfuse's optimizers share torch's class tree."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Generic, TypeVar, cast

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stepfuse.graph.rule import Rule

Method = TypeVar("Method", bound=Callable[..., Any])
Figure = TypeVar("Figure")

_TORCH_CLASSES = {getattr(torch.optim, name) for name in torch.optim.__all__}
_profiler_enabled = torch.autograd._profiler_enabled


def past_namesakes(base: type, optimizer: torch.optim.Optimizer) -> Any:
    """`super(base, optimizer)` without torch's algorithms, which ours inherit from for `isinstance` alone."""
    *skipped, _ = (cls for cls in type(optimizer).__mro__ if cls is base or cls in _TORCH_CLASSES)
    return super(skipped[-1], optimizer)


def uncompiled(method: Method) -> Method:
    """Keep Dynamo out of a method. Its signature is set for `inspect.getfullargspec`, which unwraps nothing."""
    wrapper = torch.compiler.disable(method)
    wrapper.__signature__ = inspect.signature(method)
    return cast(Method, wrapper)


def only_with_rule(method: Method) -> Method:
    """A subclass without a rule is an ordinary torch optimizer, and gets the method that this one overrides."""

    @wraps(method)
    def choose(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.rule, Rule):
            return method(self, *args, **kwargs)
        owner = next(cls for cls in type(self).__mro__ if vars(cls).get(method.__name__) is wrapper)
        return getattr(super(owner, self), method.__name__)(*args, **kwargs)

    wrapper: Any = uncompiled(choose)
    return cast(Method, wrapper)


def with_step_hooks(step: Method) -> Method:
    """torch's wrapper for hooks and the profiler, run only when it has work: it costs more than a small step."""
    observed = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def choose(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        has_work = hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or _profiler_enabled()
        # A subclass's own step has been wrapped by torch already.
        if has_work and type(self).step is wrapper:
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper: Any = uncompiled(choose)
    wrapper.hooked = True
    return cast(Method, wrapper)


class Reported(Generic[Figure]):
    """A property that yields to an attribute of its name, which a subclass written for torch may set."""

    def __init__(self, getter: Callable[[Any], Figure]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, optimizer: Any, cls: type | None = None) -> Figure:
        return cast(Figure, self) if optimizer is None else self._getter(optimizer)
