"""How a kind of parameter gets stepped. It follows from metadata alone, so parameters that look alike share one."""

from __future__ import annotations

import math
from collections.abc import Hashable
from enum import Enum
from typing import NamedTuple

import torch

from stepfuse.backends import choice
from stepfuse.backends.runner import Geometry, Runner
from stepfuse.graph.nodes import GRAD, PARAM
from stepfuse.storage.choice import SHORTEST_CODED_ROW, working_dtype
from stepfuse.tensors.memory import ADDRESSABLE, overlaps_itself
from stepfuse.tensors.meta import Refusal, TensorMeta, contiguous_strides
from stepfuse.tensors.shards import Sharding
from stepfuse.tensors.specs import StateSpec, TensorSpec
from stepfuse.update.update import Choices, Occasion, ProgramVariant, Update, UpdateBuilder

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64, torch.complex128)


class GradientRoute(Enum):
    """How a gradient reaches the programs."""

    NONE = "no gradients"
    DIRECT = "dense gradients"
    COPIED = "dense gradients, copied into the kernel's layout"
    SPARSE = "sparse gradients"
    DENSIFIED = "sparse gradients, made dense"


class ParamSignature(NamedTuple):
    """All that a recipe depends on."""

    param: TensorMeta
    grad: TensorMeta | None
    sharding: Sharding | None
    mesh_id: int  # meshes of one layout compare equal even if their process groups differ
    has_wide_scalars: bool
    placed: tuple[tuple[str, torch.dtype], ...]
    choices: Choices
    occasion: Occasion
    is_traced: bool
    is_tied: bool


class UpdateRecipe:
    def __init__(self, builder: UpdateBuilder, signature: ParamSignature) -> None:
        self.signature = signature
        param, grad, sharding = signature[:3]
        _check(param, grad or param, sharding)
        self.is_differentiable = bool(dict(signature.choices).get("differentiable"))
        if sharding and self.is_differentiable:
            raise Refusal("it is a DTensor, which differentiable=True does not take")
        observer = self._observer()
        dtypes = {param.dtype, (grad or param).dtype, *(dtype for _, dtype in signature.placed)}
        backend, self.reason = (
            (choice.observed_backend(), observer) if observer else choice.backend_for(param.device, dtypes)
        )
        self.backend: type[Runner] = backend
        self.has_addresses = not observer and param.device.type in ADDRESSABLE
        self.whole_shape = sharding.shape if sharding else tuple(param.shape)

        self.update = update = self._build(builder)
        programs = update.programs.values()
        walks_rows, has_lines = any(each.sparse for each in programs), any(each.has_lines for each in programs)
        self._check_programs(walks_rows, has_lines)
        needs_rows = walks_rows or has_lines or any(each.has_blocks or each.wholes for each in programs)
        strides = contiguous_strides(param.shape) if needs_rows else param.dense_strides()
        if has_lines and not update.rows_are_slices:
            self.geometry = self._geometry(len(param.shape) - 1 if walks_rows else None)
        else:
            self.geometry = self._geometry(grad.sparse_dims if grad and walks_rows and not has_lines else 1)
        # How wide a sparse gradient's entries must be made, if the rule has rows of its own.
        self.sparse_width = self.geometry.width if has_lines else None
        if grad is None:
            self.route = GradientRoute.NONE
        elif grad.strides is None:
            self.route = GradientRoute.SPARSE if walks_rows else GradientRoute.DENSIFIED
        else:
            self.route = GradientRoute.DIRECT if grad.lies_as(strides) else GradientRoute.COPIED

        self.state = StateSpec(update, param, sharding, strides, backend.scalar_device(param.device), bool(observer))
        # What each slot's tensor must look like.
        self.specs: list[TensorSpec] = list(map(self.state.spec_of, update.slots))
        self.state_keys = tuple(each.key for each in self.specs if each.key not in (GRAD, PARAM))
        self.writes_grad = any(each.grad in each.stores for each in programs)
        self.uses_param = any(each.key == PARAM for each in self.specs)
        self.param_is_copied = self.uses_param and not param.lies_as(strides)
        if self.param_is_copied and overlaps_itself(param.shape, param.strides or ()):
            raise Refusal("several of its elements share one memory location, as after expand(); clone it")
        self.reduces = any(each.reductions or each.wholes for each in programs)
        # Whether all its tensors are plain and dense.
        self.is_ordinary = not observer and not (grad and grad.strides is None)
        # Equal for the parameters that one launch of each program can serve. A frozenset remembers its hash.
        kinds = (backend.kernel_kind(each, self.geometry) for each in programs)
        self.batch_key: Hashable = frozenset(
            [(*programs, *kinds, backend, self.has_addresses, param.device, signature.mesh_id)]
        )

    def _observer(self) -> str | None:
        """Why torch must see each operation of the step, if it must."""
        param, grad = self.signature[:2]
        if self.is_differentiable:
            return "differentiable=True needs autograd"
        if kind := param.kind or (grad and grad.kind):
            return f"{kind.__name__} is a tensor subclass with operations of its own"
        return "torch's operations are being traced" if self.signature.is_traced else None

    def _build(self, builder: UpdateBuilder) -> Update:
        param, grad, sharding, _, has_wide_scalars, placed, choices, occasion, _, is_tied = self.signature
        # Blocks must not depend on how a tensor is split, or a checkpoint could not be split another way.
        has_whole_rows = not sharding or all(dim in (None, 0) for dim in sharding.split_dims)
        is_wide = math.prod(self.whole_shape[1:]) >= SHORTEST_CODED_ROW
        variant = ProgramVariant(
            "none" if grad is None else "sparse" if grad.strides is None and param.shape.numel() else "dense",
            param.dtype.to_real(),
            (grad or param).dtype.to_real(),
            torch.float64 if has_wide_scalars else self.backend.scalar_dtype,
            len(param.shape) > 1,
            is_wide and has_whole_rows and not self.is_differentiable,
            occasion,
            placed,
            is_tied,
        )
        programs = builder.build(choices, variant).programs.values()
        if grad and grad.strides is None and not any(each.sparse for each in programs):
            variant = variant._replace(gradient="dense", grad_dtype=working_dtype(variant.grad_dtype))
        if len(param.shape) > 2 and any(each.has_lines for each in programs):
            variant = variant._replace(codable=False)  # a block would span rows
        return builder.build(choices, variant)

    def _check_programs(self, walks_rows: bool, has_lines: bool) -> None:
        param, grad = self.signature[:2]
        programs = self.update.programs.values()
        if param.dtype.is_complex:
            if has_lines or any(each.wholes for each in programs):
                raise Refusal("it is complex, and matrix rules take only real parameters")
            if any(entry.is_declared and entry.format.dtype.itemsize < 4 for entry in self.update.entries.values()):
                raise Refusal("it is complex, and a narrow state_dtype has no complex form")
        if has_lines and len(param.shape) < 2:
            raise Refusal("this rule needs at least two dimensions")
        if grad and walks_rows and grad.sparse_dims != 1 and any(each.has_blocks for each in programs):
            raise Refusal('8-bit state needs gradients that are sparse in whole rows; give it state_dtype="bfloat16"')

    def _geometry(self, row_dims: int | None) -> Geometry:
        """Rows are what the first `row_dims` dimensions index, or else those of the last two."""
        shape, whole = self.signature.param.shape, self.whole_shape
        parts = 2 if self.signature.param.dtype.is_complex else 1
        if row_dims is None:
            matrices, height, width = math.prod(shape[:-2]), shape[-2], shape[-1]
        else:
            matrices, height, width = 1, math.prod(shape[:row_dims]), math.prod(shape[row_dims:]) * parts
        facts = math.prod(whole) * parts, math.prod(whole[:1]), math.prod(whole[-2:-1]), math.prod(whole[-1:])
        return Geometry(matrices * height * width, matrices, height, width, *facts)


def _check(param: TensorMeta, grad: TensorMeta, sharding: Sharding | None) -> None:
    if param.strides is None:
        raise Refusal("it is sparse, and only gradients may be")
    for whose, meta in (("its", param), ("its gradient's", grad)):
        if meta.dtype not in _DTYPES:
            known = ", ".join(map(str, _DTYPES))
            raise Refusal(f"{whose} dtype is {meta.dtype}; the dtypes that can be stepped are {known}")
    if grad.shape != param.shape:
        raise Refusal(f"its shape is {tuple(param.shape)}, but its gradient's is {tuple(grad.shape)}")
    if grad.device != param.device:
        raise Refusal(f"it is on {param.device}, but its gradient is on {grad.device}")
    if grad.dtype.is_complex != param.dtype.is_complex:
        raise Refusal(f"its dtype is {param.dtype}, but its gradient's is {grad.dtype}")
    if sharding and any(placement.is_partial() for placement in sharding.placements):
        raise Refusal("it is a DTensor of partial values")
