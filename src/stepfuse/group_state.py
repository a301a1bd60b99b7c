"""State that belongs to a group or to the whole optimizer. It lives in the groups, and advances after the kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from stepfuse.backends.interpreter import evaluate, number_function
from stepfuse.backends.runner import Number
from stepfuse.graph.hyperparameters import read_numbers
from stepfuse.graph.nodes import walk
from stepfuse.graph.rule import PerOptimizer, Rule
from stepfuse.plan.settings import Settings
from stepfuse.tensors.meta import is_plain
from stepfuse.update.rule_builder import RuleBuilder
from stepfuse.update.update import Choices, Occasion, Update, Variant

Group = dict[str, Any]


def start(rule: Rule, group: Group, first: Group) -> None:
    """Give a group the state that it lacks. `first` is its optimizer's first group."""
    for name, kind in rule.group_state.items():
        if isinstance(kind, PerOptimizer) and group is not first and name in first:
            group[name] = first[name]
        elif name not in group:
            rule.check_initial(name, group)
            group[name] = float(group[kind.initial] if isinstance(kind.initial, str) else kind.initial)


def as_floats(rule: Rule, group: Group) -> Group:
    """The group as checkpoints hold it."""
    return group | {name: _as_float(group[name]) for name in rule.group_state if name in group}


def _as_float(value: Any) -> Any:
    """What is no number stays, for the check that names it."""
    return float(value.detach()) if isinstance(value, Tensor) else float(value) if isinstance(value, Real) else value


class _Formula:
    """The new values of one group's state, from its settings and the step's shared numbers."""

    def __init__(self, rule: Rule, update: Update) -> None:
        self.names, self._roots = tuple(update.group_stores), tuple(update.group_stores.values())
        self.common = [name for name in self.names if isinstance(rule.state[name], PerOptimizer)]
        nodes = walk(self._roots, lambda each: each.op == "shared")
        self._numbers, self._shared = ([each for each in nodes if each.op == op] for op in ("number", "shared"))
        self._on_host = number_function(self._roots, [*self._numbers, *self._shared])

    def __call__(self, settings: Mapping[str, Any], shared: Mapping[str, Number], group: Group) -> Sequence[Number]:
        inputs = read_numbers(settings, self._numbers) + [shared.get(each.attr, 0.0) for each in self._shared]
        tensors = [each for each in inputs if type(each) is not float and isinstance(each, Tensor)]
        device = next((each.device for each in tensors if not each.is_cpu), None)
        if group["params"] and group["params"][0].is_cuda:
            device = device or (group["params"][0].device if group.get("capturable") else None)
            if torch.cuda.is_current_stream_capturing() and not all(isinstance(group[n], Tensor) for n in self.names):
                raise RuntimeError(
                    f"a CUDA graph cannot advance {', '.join(self.names)} on the host; "
                    "construct the optimizer with capturable=True, and take a step before the capture"
                )
        if not all(map(is_plain, tensors)):  # a tracer's stand-ins have no values
            return [settings[name] for name in self.names]
        if device or (tensors and (settings["differentiable"] or is_in_torch_dispatch_mode())):
            with torch.inference_mode(False), torch.set_grad_enabled(bool(settings["differentiable"])):
                return self._on_device(inputs, device or tensors[0].device)
        return self._on_host([each if type(each) is float else _as_float(each) for each in inputs])

    def _on_device(self, inputs: list[Number], device: torch.device) -> list[Tensor]:
        dtype = torch.float32 if device.type == "mps" else torch.float64

        def here(number: Number) -> Tensor:
            if isinstance(number, Tensor) and (number.device == device or not number.is_cpu):
                return number.reshape(()).to(device, dtype)
            return torch.full((), float(number), dtype=dtype, device=device)  # an upload would wait

        known = dict(zip([*self._numbers, *self._shared], map(here, inputs), strict=True))
        # A result may be one of the inputs, which are about to be overwritten.
        return [here(each).clone() for each in evaluate(self._roots, known.__contains__, known.__getitem__, dtype)]


_formula_of = cache(_Formula)


class GroupState:
    def __init__(self, builder: RuleBuilder) -> None:
        self._builder = builder
        self._last: tuple[tuple[Choices, ...], tuple[str, ...], list[_Formula]] = (), (), []

    def _new_state(
        self, settings: Settings, groups: Sequence[Group], shared: Mapping[str, Number], inputs: tuple[str, ...]
    ) -> list[Group]:
        """Each group's new state, whether it had gradients or not. The optimizer's own follows the first's settings."""
        choices, last_inputs, formulas = self._last
        if settings.choices != choices or inputs != last_inputs:
            builder, variant = self._builder, Variant(occasion=Occasion(inputs=inputs))
            formulas = [_formula_of(builder.rule, builder.build(each, variant)) for each in settings.choices]
            self._last = settings.choices, inputs, formulas
        news: list[Group] = []
        for formula, values, group in zip(formulas, settings.values, groups, strict=True):
            new = {name: news[0][name] for name in formulas[0].common} if news else {}
            if not new.keys() >= set(formula.names):
                new = dict(zip(formula.names, formula(values, shared, group), strict=True)) | new
            news.append(new)
        return news

    def advance(
        self, settings: Settings, groups: Sequence[Group], shared: Mapping[str, Number], inputs: tuple[str, ...] = ()
    ) -> None:
        kept: dict[int, Tensor] = {}
        for group, new in zip(groups, self._new_state(settings, groups, shared, inputs), strict=True):
            for name, value in new.items():
                if type(value) is not float and isinstance(value, Tensor):
                    if id(value) not in kept:
                        kept[id(value)] = _written_over(group.get(name), value)
                    value = kept[id(value)]
                group[name] = value


def _written_over(old: Any, new: Tensor) -> Tensor:
    """In place where that can be, so that a CUDA graph replays it."""
    if isinstance(old, Tensor) and (old.device, old.dtype) == (new.device, new.dtype):
        return new if old is new or old.requires_grad or new.requires_grad else old.copy_(new)
    return new
