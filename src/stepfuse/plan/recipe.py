"""How a parameter gets stepped. It follows from metadata alone, so parameters that look alike share one recipe."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import torch

from stepfuse.backends import choice
from stepfuse.backends.eager import EagerRunner
from stepfuse.backends.runner import Runner
from stepfuse.graph.nodes import BLOCK_SIZE, Level, Node
from stepfuse.graph.stages import Program
from stepfuse.plan.memory import Look, Refusal, contiguous_strides, is_dense, is_plain, same_order
from stepfuse.plan.shards import Sharding
from stepfuse.rewrites import Choices, Form, Update
from stepfuse.storage.choice import SHORTEST_CODED_ROW, working_dtype

Build = Callable[[Choices, Form, bool], Update]

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64, torch.complex128)


class Route(Enum):
    """How a gradient reaches the kernel."""

    DIRECT = "dense gradients"
    COPIED = "dense gradients, copied into the kernel's layout"
    SPARSE = "sparse gradients"
    DENSIFIED = "sparse gradients, made dense"


class Spec(NamedTuple):
    """What one state tensor must look like."""

    key: str
    dtype: torch.dtype
    shape: torch.Size  # of the local part
    strides: tuple[int, ...]
    sharding: Sharding | None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.sharding.shape if self.sharding else tuple(self.shape)


class Situation(NamedTuple):
    param: Look
    grad: Look
    sharding: Sharding | None
    choices: Choices
    scalars: torch.dtype
    scaled: bool
    given: tuple[tuple[str, torch.dtype], ...] | None


@dataclass(frozen=True, eq=False)
class Recipe:
    situation: Situation
    update: Update
    backend: type[Runner]
    reason: str | None  # why the back end is not a fused one
    route: Route
    strides: tuple[int, ...]  # the order in which the kernel walks elements
    size: int
    width: int
    height: int

    @cached_property
    def param_is_copied(self) -> bool:
        param = self.situation.param
        return param.is_lazy_view or not same_order(param.shape, param.strides or (), self.strides)

    @cached_property
    def whole_shape(self) -> tuple[int, ...]:
        sharding = self.situation.sharding
        return sharding.shape if sharding else tuple(self.situation.param.shape)

    @cached_property
    def specs(self) -> Mapping[str, tuple[Spec, ...]]:
        """The tensors of each state entry."""
        return {name: tuple(map(self.spec_of, entry.format.slots)) for name, entry in self.update.entries.items()}

    @cached_property
    def tensor_specs(self) -> tuple[Spec, ...]:
        return tuple(spec for specs in self.specs.values() for spec in specs)

    def batch_key(self, program: Program) -> Hashable:
        """Equal for the parameters that one launch of `program` can serve."""
        param, sharding = self.situation.param, self.situation.sharding
        return program, self.backend, param.device, self.route is Route.SPARSE, sharding.mesh if sharding else None

    def spec_of(self, stored: Node) -> Spec:
        param, sharding = self.situation.param, self.situation.sharding
        if stored.level is Level.TENSOR:
            return Spec(stored.attr, stored.dtype, torch.Size(), (), None)
        if stored.level is Level.ELEMENT:
            dtype = stored.dtype.to_complex() if param.dtype.is_complex else stored.dtype
            return Spec(stored.attr, dtype, param.shape, self.strides, sharding)
        shape = level_shape(stored.level, param.shape)
        sharding = sharding.reshaped(level_shape(stored.level, sharding.shape)) if sharding else None
        return Spec(stored.attr, stored.dtype, torch.Size(shape), contiguous_strides(shape), sharding)


def level_shape(level: Level, shape: tuple[int, ...]) -> tuple[int, ...]:
    if level is Level.BLOCK:
        return (*shape[:1], -(-math.prod(shape[1:]) // BLOCK_SIZE))
    if level is Level.ROW:
        return (*shape[:-1], 1)
    return (*shape[:-2], 1, shape[-1]) if level is Level.COLUMN else tuple(shape)


def clean_gradient(param: Look) -> Look:
    """The gradient that autograd would give."""
    strides = (
        param.strides if param.strides and is_dense(param.shape, param.strides) else contiguous_strides(param.shape)
    )
    return Look(
        torch.Tensor if is_plain(param.kind) else param.kind, param.dtype, param.device, param.shape, strides, 0, False
    )


def _check_pair(param: Look, grad: Look, sharding: Sharding | None) -> None:
    if param.strides is None:
        raise Refusal("it is sparse, and only gradients may be")
    for what, look in (("its", param), ("its gradient's", grad)):
        if look.dtype not in _DTYPES:
            raise Refusal(
                f"{what} dtype is {look.dtype}; the dtypes that can be stepped are {', '.join(map(str, _DTYPES))}"
            )
    if grad.shape != param.shape:
        raise Refusal(f"its shape is {tuple(param.shape)}, but its gradient's is {tuple(grad.shape)}")
    if grad.device != param.device:
        raise Refusal(f"it is on {param.device}, but its gradient is on {grad.device}")
    if grad.dtype.is_complex != param.dtype.is_complex:
        raise Refusal(f"its dtype is {param.dtype}, but its gradient's is {grad.dtype}")
    if (
        any(size > 1 and not stride for size, stride in zip(param.shape, param.strides, strict=True))
        and param.shape.numel()
    ):
        raise Refusal("several of its elements share one memory location, as after expand(); clone it")
    if sharding and any(placement.is_partial() for placement in sharding.placements):
        raise Refusal("it is a DTensor of partial values")


def _backend(situation: Situation, differentiable: bool) -> tuple[type[Runner], str | None]:
    param, grad = situation.param, situation.grad
    if differentiable:
        return EagerRunner, "differentiable=True needs autograd"
    for look in (param, grad):
        if not is_plain(look.kind):
            return EagerRunner, f"{look.kind.__name__} is a tensor subclass with operations of its own"
    return choice.backend_for(param.device, {param.dtype, grad.dtype})


def make_recipe(build: Build, situation: Situation) -> Recipe:
    param, grad, sharding, choices, scalars, scaled, given = situation
    _check_pair(param, grad, sharding)
    assert param.strides is not None
    shape, settings = param.shape, dict(choices)
    parts = 2 if param.dtype.is_complex else 1
    whole = sharding.shape if sharding else shape
    if parts == 2 and settings["state_dtype"] in (torch.bfloat16, torch.int8):
        raise Refusal(f"it is complex, and state_dtype={settings['state_dtype']} has no complex form")
    if sharding and settings["differentiable"]:
        raise Refusal("it is a DTensor, which differentiable=True does not take")

    # Blocks must not depend on how a tensor is split, or a checkpoint could not be split another way.
    whole_rows = not sharding or all(dim in (None, 0) for dim in sharding.split_dims)
    codable = math.prod(whole[1:]) >= SHORTEST_CODED_ROW and whole_rows and not settings["differentiable"]
    form = Form(param.dtype.to_real(), grad.dtype.to_real(), scalars, len(shape) > 1, codable, scaled, given)
    is_sparse = grad.strides is None
    update = build(choices, form, is_sparse and shape.numel() > 0)
    walks_rows = is_sparse and update.lazy and shape.numel() > 0
    if is_sparse and not walks_rows:
        # Duplicates are added in at least float32.
        update = build(choices, form._replace(grad=working_dtype(form.grad)), False)

    main = update.main
    if main.scratch and parts == 2:
        raise Refusal("it is complex, and matrix rules take only real parameters")
    if main.has_factors and len(shape) < 2:
        raise Refusal("this rule needs at least two dimensions")
    if walks_rows and main.has_blocks and grad.sparse_dims != 1:
        raise Refusal("8-bit state needs gradients that are sparse in whole rows; give it state_dtype=torch.bfloat16")

    needs_rows = walks_rows or main.has_blocks or main.scratch
    strides = param.strides if not needs_rows and is_dense(shape, param.strides) else contiguous_strides(shape)
    if is_sparse:
        route = Route.SPARSE if walks_rows else Route.DENSIFIED
    else:
        route = (
            Route.DIRECT if same_order(shape, grad.strides or (), strides) and not grad.is_lazy_view else Route.COPIED
        )
    row_dims = grad.sparse_dims if walks_rows else -1 if main.has_factors else 1
    width, height = max(math.prod(shape[row_dims:]) * parts, 1), max(math.prod(shape[-2:-1]), 1)
    backend, reason = _backend(situation, bool(settings["differentiable"]))
    return Recipe(situation, update, backend, reason, route, strides, shape.numel() * parts, width, height)
