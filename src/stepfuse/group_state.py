"""State that belongs to a group or to the whole optimizer. It lives in the groups, and advances after the kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from stepfuse.backends.runner import Number
from stepfuse.graph.hyperparameters import read_numbers
from stepfuse.graph.interpreter import evaluate, number_function
from stepfuse.graph.nodes import walk
from stepfuse.graph.rule import PerOptimizer, Rule
from stepfuse.plan.settings import Settings
from stepfuse.tensors.inference import lasting_tensors
from stepfuse.tensors.meta import is_plain
from stepfuse.update.rule_builder import RuleBuilder
from stepfuse.update.update import Choices, Occasion, ProgramVariant, Update

Group = dict[str, Any]

_are_plain_numbers = frozenset({float, int}).issuperset


def start(rule: Rule, group: Group, first: Group) -> None:
    """Give a group the state that it lacks. `first` is its optimizer's first group."""
    for name, kind in rule.group_state.items():
        if isinstance(kind, PerOptimizer) and group is not first and name in first:
            group[name] = first[name]
        elif name not in group:
            rule.check_initial(name, group)
            group[name] = float(group[kind.initial] if isinstance(kind.initial, str) else kind.initial)


def move_to_gpu(rule: Rule, groups: Sequence[Group]) -> None:
    """Where the parameters are on one. A CUDA graph can advance the state only there, and it then stays there."""
    for group in groups:
        for name in rule.group_state if group["params"] and group["params"][0].is_cuda else ():
            if not isinstance(group[name], Tensor):
                with lasting_tensors():
                    group[name] = torch.full((), group[name], dtype=torch.float64, device=group["params"][0].device)


def is_on_gpu(rule: Rule, group: Group) -> bool:
    return all(getattr(group.get(name), "is_cuda", False) for name in rule.group_state)


def as_floats(rule: Rule, group: Group) -> Group:
    """The group as checkpoints hold it."""
    return group | {name: _as_float(group[name]) for name in rule.group_state if name in group}


def _as_float(value: Any) -> Any:
    """What is no number stays, for the check that names it."""
    return float(value.detach()) if isinstance(value, Tensor) else float(value) if isinstance(value, Real) else value


class _Formula:
    """The new values of one group's state, from its settings and the step's shared numbers."""

    def __init__(self, rule: Rule, update: Update) -> None:
        self._rule = rule
        self._names, self._roots = tuple(update.group_stores), tuple(update.group_stores.values())
        self.common = [name for name in self._names if isinstance(rule.state[name], PerOptimizer)]
        self.own = [name for name in self._names if name not in self.common]
        nodes = walk(self._roots, lambda each: each.op == "shared")
        self._numbers, self._shared = ([each for each in nodes if each.op == op] for op in ("number", "shared"))
        self._on_host = number_function(self._roots, [*self._numbers, *self._shared])

    def advance(self, group: Group, settings: Mapping[str, Any], shared: Mapping[str, Number], is_first: bool) -> None:
        inputs = read_numbers(settings, self._numbers)
        for each in self._shared:
            inputs.append(shared.get(each.attr, 0.0))
        params = group["params"]
        if (
            params
            and params[0].is_cuda
            and torch.cuda.is_current_stream_capturing()
            and not is_on_gpu(self._rule, group)
        ):
            raise RuntimeError(
                f"a CUDA graph cannot advance {', '.join(self._names)} on the host; "
                "call preinitialize() first, or construct the optimizer with capturable=True"
            )
        if _are_plain_numbers(map(type, inputs)):
            group.update(zip(self._names, self._on_host(inputs)))  # noqa: B905
        elif all(is_plain(each) for each in inputs if isinstance(each, Tensor)):  # a tracer's stand-ins have no values
            device = _device_for(inputs, settings["differentiable"])
            news = self._on_device(inputs, device, settings) if device else self._on_host(list(map(_as_float, inputs)))
            for name, new in zip(self._names, news, strict=True):
                if is_first or name in self.own:
                    group[name] = _written_over(group.get(name), new)

    def _on_device(self, inputs: list[Number], device: torch.device, settings: Mapping[str, Any]) -> list[Tensor]:
        dtype = torch.float32 if device.type == "mps" else torch.float64

        def here(number: Number) -> Tensor:
            if isinstance(number, Tensor) and (number.device == device or not number.is_cpu):
                return (number if settings["differentiable"] else number.detach()).reshape(()).to(device, dtype)
            return torch.full((), _as_float(number), dtype=dtype, device=device)  # an upload would wait

        with lasting_tensors():
            known = dict(zip([*self._numbers, *self._shared], map(here, inputs), strict=True))
            # A result may be one of the inputs, which are about to be overwritten.
            return [here(each).clone() for each in evaluate(self._roots, known.__contains__, known.__getitem__, dtype)]


def _device_for(inputs: list[Number], differentiable: bool) -> torch.device | None:
    """Where torch must compute the state: where reading an input would wait, or where it must see the work."""
    devices = [each.device for each in inputs if isinstance(each, Tensor)]
    observed = devices[0] if devices and (differentiable or is_in_torch_dispatch_mode()) else None
    return next((each for each in devices if each.type != "cpu"), observed)


def _written_over(old: Any, new: Number) -> Number:
    """In place where that can be, so that a CUDA graph replays it."""
    if isinstance(old, Tensor) and isinstance(new, Tensor) and (old.device, old.dtype) == (new.device, new.dtype):
        return new if old.requires_grad or new.requires_grad else old.copy_(new)
    return new


_formula_of = cache(_Formula)


class GroupState:
    def __init__(self, builder: RuleBuilder) -> None:
        self._builder = builder
        self._last: tuple[tuple[Choices, ...], tuple[str, ...], list[_Formula]] = (), (), []

    def advance(
        self, settings: Settings, groups: Sequence[Group], shared: Mapping[str, Number], inputs: tuple[str, ...] = ()
    ) -> None:
        """In every group, whether it had gradients or not. The optimizer's own state is the first group's."""
        choices, last_inputs, formulas = self._last
        if settings.choices != choices or inputs != last_inputs:
            builder, variant = self._builder, ProgramVariant(occasion=Occasion(inputs=inputs))
            formulas = [_formula_of(builder.rule, builder.build(each, variant)) for each in settings.choices]
            self._last = settings.choices, inputs, formulas
        # The first comes last, since the others read the old values of the tensors that it overwrites.
        for at in range(1, len(groups)):
            if formulas[at].own:
                formulas[at].advance(groups[at], settings.values[at], shared, False)
        formulas[0].advance(groups[0], settings.values[0], shared, True)
        for group in groups[1:]:
            for name in formulas[0].common:
                group[name] = groups[0][name]
