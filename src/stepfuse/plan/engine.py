"""Keeping a plan that fits the tensors, and making a new one when it does not."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import count, zip_longest
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.gpu.runner import is_capturing
from stepfuse.backends.runner import Number
from stepfuse.graph.nodes import PARAM, Level
from stepfuse.graph.rule import Rule
from stepfuse.graph.tracing import level_of
from stepfuse.options import COMMON, OPTIONS, check_agreement
from stepfuse.plan.batch import Member
from stepfuse.plan.held import Held
from stepfuse.plan.memory import Look, Refusal, check_storage, look_of
from stepfuse.plan.plan import Plan
from stepfuse.plan.recipe import Build, Recipe, Situation, clean_gradient, make_recipe
from stepfuse.plan.settings import GroupSettings
from stepfuse.plan.shards import MeshSums, Sharding, is_dtensor, is_flattened_shard, local, placed_like
from stepfuse.plan.state import adopt, conform
from stepfuse.rewrites import FOUND_INF, GRAD_SCALE, ROUNDING_STEP, build_update

_STATE_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@lru_cache(maxsize=4096)
def _recipe(build: Build, situation: Situation, mesh_id: int) -> Recipe:
    """Meshes of one layout compare equal even if their process groups differ, hence the id."""
    return make_recipe(build, situation)


@dataclass(slots=True)
class Operands:
    """What a step works on. The lists run over the parameters of all groups."""

    groups: Sequence[Mapping[str, Any]]
    params: Sequence[Tensor]
    grads: list[Any]
    states: Sequence[dict[str, Any] | None]
    # Receives the state of each parameter whose state was created or converted.
    keep: Callable[[int, dict[str, Any]], None]
    # Names a parameter in an error.
    label: Callable[[int], str]


def scaler_numbers(grad_scale: Number | None, found_inf: Number | None) -> dict[str, Number]:
    if grad_scale is None and found_inf is None:
        return {}
    return {GRAD_SCALE: 1.0 if grad_scale is None else grad_scale, FOUND_INF: 0.0 if found_inf is None else found_inf}


def refused(refusal: Refusal, label: Callable[[int], str]) -> ValueError:
    assert refusal.index is not None
    cause = refusal.cause if refusal.other is None else refusal.cause.replace("{other}", label(refusal.other))
    return ValueError(f"{label(refusal.index)}: {cause}")


@contextmanager
def blaming(index: int, label: Callable[[int], str]) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refused(Refusal(refusal.cause, index), label) from None


class Engine:
    """Steps one list of parameters.

    Args:
        build: makes the programs for a parameter.
        fallbacks: every hyperparameter that they may read, with its value where a group lacks it.
        scalar_keys: the state entries that hold one number per tensor.
        caller_owns_state: state tensors are updated as they are, never replaced.
        first_position: the optimizer's index of the first parameter.
    """

    def __init__(
        self,
        build: Build,
        fallbacks: Mapping[str, Any],
        scalar_keys: Sequence[str] = (),
        *,
        caller_owns_state: bool = False,
        first_position: int = 0,
    ) -> None:
        self._build, self._fallbacks, self._scalar_keys = build, {**COMMON, **fallbacks}, scalar_keys
        self._caller_owns_state, self._first_position = caller_owns_state, first_position
        self._lock = threading.RLock()
        self._settings: list[GroupSettings] = []
        self._sizes: list[int] = []
        self._numbers_version = 0
        self._scaled = False
        self.plan: Plan | None = None
        # The parameter and gradient that each index last had, as a guess for when it has no gradient.
        self._last_looks: dict[int, tuple[Look, Look]] = {}

    def read_groups(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Take up the groups' current settings. A change that selects another kernel drops the plan."""
        sizes = [len(group["params"]) for group in groups]
        if sizes != self._sizes:
            self._settings, self._sizes, self.plan = [GroupSettings(self._fallbacks) for _ in groups], sizes, None
        changed = False
        try:
            for settings, group in zip(self._settings, groups, strict=True):
                choices = settings.choices
                if settings.refresh(group):
                    changed = True
                    if settings.choices is not choices:
                        self.plan = None
            if changed:
                self._numbers_version += 1
                if len(groups) > 1:
                    check_agreement(groups)
        except BaseException:
            self._sizes = []  # read it all again, so that the next step is refused too
            raise

    def settings_per_param(self) -> list[GroupSettings]:
        return [settings for settings, size in zip(self._settings, self._sizes, strict=True) for _ in range(size)]

    def recipe(
        self, index: int, param: Tensor, grad: Tensor | None, state: Mapping[str, Any], settings: GroupSettings
    ) -> Recipe:
        look = look_of(local(param))
        if grad is not None:
            if is_dtensor(grad) != is_dtensor(param):
                raise Refusal("only one of it and its gradient is a DTensor")
            grad_look = look_of(local(placed_like(grad, param)))
            self._last_looks[index] = look, grad_look
        else:
            last_look, grad_look = self._last_looks.get(index, (None, look))
            grad_look = grad_look if last_look == look else clean_gradient(look)
        dtypes = [state[key].dtype for key in self._scalar_keys if isinstance(state.get(key), Tensor)] or [
            torch.get_default_dtype()
        ]
        scalars = torch.float64 if torch.float64 in dtypes else torch.float32
        given = None
        if self._caller_owns_state:
            tensors = (
                (key, value)
                for key, value in state.items()
                if isinstance(value, Tensor) and key not in self._scalar_keys
            )
            given = tuple(
                (key, value.dtype.to_real()) for key, value in tensors if value.dtype.to_real() in _STATE_DTYPES
            )
        sharding = Sharding.of(param)
        situation = Situation(look, grad_look, sharding, settings.choices, scalars, self._scaled, given)
        return _recipe(self._build, situation, id(sharding.mesh) if sharding else 0)

    def initials(self, settings: GroupSettings) -> dict[str, Any]:
        """What state may start from. As in torch, that is the constructor's values and the group's rate."""
        return {**self._fallbacks, "lr": settings.values.get("lr")}

    def _enlist(
        self, operands: Operands, states: list[dict[str, Any] | None], wanted: Callable[[Tensor], bool] | None
    ) -> tuple[list[Member], list[MeshSums]]:
        """The parameters with a gradient or with state, so that gradients may come and go under one plan.

        The states that they need are put in `states`. Nothing of the operands is changed.
        """
        chosen: list[tuple[int, Recipe, GroupSettings]] = []
        sharded: dict[Any, dict[int, Recipe]] = defaultdict(dict)
        initials = {settings: self.initials(settings) for settings in self._settings}
        for index, (param, grad, settings) in enumerate(
            zip(operands.params, operands.grads, self.settings_per_param(), strict=True)
        ):
            state = states[index] or {}
            needed = grad is not None or (wanted is not None and wanted(param))
            if not (needed or state or (is_dtensor(param) and param.requires_grad)):
                continue
            try:
                recipe = self.recipe(index, param, grad, state, settings)
                if recipe.situation.sharding:
                    sharded[recipe.situation.sharding.mesh][index] = recipe
                if needed or state:
                    states[index] = self._ready_state(param, state, recipe, initials[settings])
                    chosen.append((index, recipe, settings))
            except Refusal as refusal:
                if needed:  # an idle parameter may be in any condition, such as offloaded
                    raise Refusal(refusal.cause, index) from None

        places = count(len(chosen))
        members = [
            Member(
                index,
                self._first_position + index,
                recipe,
                settings,
                {PARAM: at} | {spec.key: next(places) for spec in recipe.tensor_specs},
            )
            for at, (index, recipe, settings) in enumerate(chosen)
        ]
        return members, list(map(_mesh_sums, sharded.values()))

    def _ready_state(
        self, param: Tensor, state: dict[str, Any], recipe: Recipe, initials: Mapping[str, Any]
    ) -> dict[str, Any]:
        check_storage(local(param), "the parameter")
        if len(recipe.update.main.stages) > 1 and is_flattened_shard(param):
            raise Refusal("this step needs norms of whole tensors, which the original FSDP hides; use fully_shard")
        ready = adopt(state, recipe) if self._caller_owns_state else conform(state, recipe, initials)
        if self._settings[0].values["differentiable"]:
            for tensor in (param, *ready.values()):
                if isinstance(tensor, Tensor) and tensor.is_leaf and tensor.requires_grad:
                    raise Refusal("differentiable=True cannot write to a leaf that requires grad; step on clones")
        if is_capturing(recipe.situation.param.device) and any(new is not state.get(key) for key, new in ready.items()):
            raise Refusal("its state would be created or converted inside a CUDA graph; call preinitialize() first")
        return ready

    def _replan(
        self, operands: Operands, wanted: Callable[[Tensor], bool] | None = None
    ) -> tuple[Plan, list[dict[str, Any] | None], Callable[[], None]]:
        self.plan, states, values = None, list(operands.states), self._settings[0].values
        differentiable = bool(values["differentiable"])
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
            members, meshes = self._enlist(operands, states, wanted)
        # Outside that block, since a guard also records the thread's modes.
        held = Held(members, operands.params, states, self._caller_owns_state)
        self.plan = Plan(members, held, meshes, values["max_grad_norm"] is not None, differentiable)

        def commit() -> None:
            for index, (old, new) in enumerate(zip(operands.states, states, strict=True)):
                if new and new is not old:
                    operands.keep(index, new)

        return self.plan, states, commit

    def step(self, operands: Operands, shared: Mapping[str, Number], peers: Any = None) -> Number | None:
        """Returns the sum of all squared gradients, if the groups clip."""
        with self._lock:
            try:
                self.read_groups(operands.groups)
                plan, commit = self.plan, None
                fitting = plan and bool(shared) == self._scaled
                bound = plan.bind(operands.params, operands.grads, operands.states) if plan and fitting else None
                if not (plan and bound):
                    self._scaled = bool(shared)
                    plan, states, commit = self._replan(operands)
                    bound = plan.bind(operands.params, operands.grads, states)
                    assert bound is not None
                return plan.run(operands.params, *bound, shared, self._numbers_version, commit, peers)
            except Refusal as refusal:
                raise refused(refusal, operands.label) from None

    def allocate(
        self, operands: Operands, wanted: Callable[[Tensor], bool], scaled: bool, compile_kernels: bool
    ) -> None:
        """Create the state of the wanted parameters now."""
        with self._lock:
            try:
                self.read_groups(operands.groups)
                self._scaled = scaled
                plan, _, commit = self._replan(operands, wanted)
            except Refusal as refusal:
                raise refused(refusal, operands.label) from None
            for batch in plan.batches if compile_kernels else ():
                batch.runner.compile()
            commit()

    def expect_sparse(self, index: int, param: Tensor) -> None:
        """Plan for a gradient that is sparse in whole rows, until one shows otherwise."""
        look = look_of(local(param))
        self._last_looks.setdefault(index, (look, clean_gradient(look)._replace(strides=None, sparse_dims=1)))


@cache
def _builder(rule: Rule) -> Build:
    return partial(build_update, rule)


def engine_for(rule: Rule, defaults: Mapping[str, Any], **options: Any) -> Engine:
    scalar_keys = [name for name, kind in rule.state.items() if level_of(kind) is Level.TENSOR]
    # An option that the constructor gave is in the groups; where it was taken out of one, it is off.
    return Engine(_builder(rule), {**rule.fallbacks, **defaults, **OPTIONS}, [*scalar_keys, ROUNDING_STEP], **options)


@lru_cache(maxsize=4096)
def remembered_engine(make: Callable[..., Engine], arguments: tuple[Any, ...], first_param: int, count: int) -> Engine:
    """An engine for callers that keep none. The last arguments only find one whose plan is likely to fit."""
    return make(*arguments)


def forget_plans() -> None:
    _recipe.cache_clear()
    remembered_engine.cache_clear()


def _mesh_sums(recipes: dict[int, Recipe]) -> MeshSums:
    programs = {recipe.update.main for recipe in recipes.values()}
    counts = zip_longest(*([len(stage.sums) for stage in program.stages[:-1]] for program in programs), fillvalue=0)
    shardings = {index: recipe.situation.sharding for index, recipe in recipes.items() if recipe.situation.sharding}
    return MeshSums(shardings, list(map(max, counts)))
