"""Making a parameter's state fit it: on first use, after a load, and after the parameter or an option has changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.interpreter import evaluate, from_blocks, to_blocks
from stepfuse.graph.nodes import Level, slot
from stepfuse.graph.rule import Count, Signed
from stepfuse.graph.values import Value, cast
from stepfuse.plan.memory import Refusal, check_storage, is_plain, prefer_huge_pages, same_order
from stepfuse.plan.recipe import Recipe, Spec
from stepfuse.plan.shards import Sharding, is_dtensor, local
from stepfuse.rewrites import EMA, EMA_STEP, ROUNDING_STEP
from stepfuse.storage.formats import CODES, REMAINDERS, SCALES, Blocks

_HALF_DRAW = 0x8000
ENGINE_KEYS = (EMA, EMA_STEP, ROUNDING_STEP, *REMAINDERS)


def fits(tensor: Any, spec: Spec, recipe: Recipe) -> bool:
    if not isinstance(tensor, Tensor) or Sharding.of(tensor) != spec.sharding:
        return False
    part: Tensor = local(tensor)
    return (
        part.dtype is spec.dtype
        and part.shape == spec.shape
        and part.device == recipe.situation.param.device
        and part.layout is torch.strided
        and same_order(spec.shape, part.stride(), spec.strides)
        and not (part.is_conj() or part.is_neg())
        and (is_plain(type(part)) or recipe.reason is not None)
    )


def holds(state: Mapping[str, Any], name: str) -> bool:
    return state.get(name) is not None or name + CODES in state


def conform(
    state: dict[str, Any], recipe: Recipe, initials: Mapping[str, Any], *, copy: bool = False, fill: bool = True
) -> dict[str, Any]:
    """`state` in the recipe's formats and layouts. The argument is left as it is, and returned if it fits already.

    Args:
        initials: the values of the hyperparameters that state may start from.
        copy: share no memory with `state`.
        fill: allocate the entries that it lacks.
    """
    if not state:
        fresh = (part for name in recipe.specs for part in _initial(state, name, recipe, initials))
        return _entries(recipe.tensor_specs, fresh) if fill and recipe.specs else state
    changed: dict[str, Any] = {}
    stale = [key for key in REMAINDERS if key not in recipe.specs]
    for name, specs in recipe.specs.items():
        is_coded = len(specs) > 1
        overridden = is_coded and isinstance(state.get(name), Tensor)
        if not (copy or overridden) and all(fits(state.get(spec.key), spec, recipe) for spec in specs):
            continue
        stale += name, name + CODES, name + SCALES
        if holds(state, name):
            parts = _converted(state, name, recipe)
        elif fill:
            parts = _initial(state, name, recipe, initials)
        else:
            continue
        changed |= _entries(specs, parts)
    if not (copy or changed or any(key in state for key in stale)):
        return state
    kept = {key: value for key, value in state.items() if key not in stale}
    if copy:
        kept = torch.utils._pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), kept)
    return kept | changed


def _entries(specs: Iterable[Spec], parts: Iterable[Tensor]) -> dict[str, Tensor]:
    return {
        spec.key: spec.sharding.wrap(part) if spec.sharding else part for spec, part in zip(specs, parts, strict=True)
    }


def _empty(spec: Spec, recipe: Recipe) -> Tensor:
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=recipe.situation.param.device)
    prefer_huge_pages(tensor)
    return tensor


def _initial(state: Mapping[str, Any], name: str, recipe: Recipe, initials: Mapping[str, Any]) -> list[Tensor]:
    entries, specs = recipe.update.entries, recipe.specs[name]
    kind = entries[name].kind
    value = initials[kind.initial] if isinstance(kind.initial, str) else kind.initial
    if state and isinstance(kind, Count) and name != ROUNDING_STEP:
        # A buffer that comes without its count has been used.
        buffers = [EMA] if name == EMA_STEP else [key for key in entries if key not in ENGINE_KEYS]
        value = kind.optional and any(isinstance(entries[key].kind, Signed) and holds(state, key) for key in buffers)
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if not number:
        return [_empty(spec, recipe).zero_() for spec in specs]
    if len(specs) > 1:
        return _encoded(_empty(specs[0]._replace(dtype=torch.float32), recipe).fill_(number), name, recipe)
    return [_empty(specs[0], recipe).fill_(complex(number, number) if specs[0].dtype.is_complex else number)]


def _local_copy(value: Any, spec: Spec, recipe: Recipe) -> Tensor:
    """Check a saved tensor's shape, and copy this rank's part of it into the spec's form."""
    if isinstance(value, Real) and not spec.shape:
        return _empty(spec, recipe).fill_(float(value))
    if not isinstance(value, Tensor):
        raise Refusal(f"state {spec.key!r} must be a tensor, not {type(value).__name__}")
    if not spec.shape and value.numel() == 1:
        value = value.reshape(())
    if tuple(value.shape) != spec.whole_shape:
        raise Refusal(f"state {spec.key!r} has shape {tuple(value.shape)}, but needs {spec.whole_shape}")
    if value.is_complex() != spec.dtype.is_complex or (
        spec.shape and value.is_floating_point() != spec.dtype.is_floating_point
    ):
        raise Refusal(f"state {spec.key!r} has dtype {value.dtype}, which cannot stand for {spec.dtype}")
    if value.is_meta and recipe.situation.param.device.type != "meta":
        raise Refusal(f"state {spec.key!r} is on the meta device, so it holds no values")
    if value.is_sparse:  # torch's SGD keeps a sparse buffer for sparse gradients
        value = torch.sparse_coo_tensor(
            value._indices(), value._values(), value.shape, check_invariants=True
        ).to_dense()
    if spec.sharding:
        value = spec.sharding.part_of(value)
    elif is_dtensor(value):
        value = value.full_tensor()
    check_storage(value, f"state {spec.key!r}")
    return _empty(spec, recipe).copy_(value)


def _converted(state: Mapping[str, Any], name: str, recipe: Recipe) -> list[Tensor]:
    specs, value = recipe.specs[name], state.get(name)
    if name in REMAINDERS and isinstance(value, Tensor) and value.is_floating_point():
        # It has been through a torch optimizer, which cast it and let it go stale.
        return [_empty(specs[0], recipe).zero_()]
    if name + CODES in state and not isinstance(value, Tensor):
        dtype = getattr(state[name + CODES], "dtype", None)
        if dtype not in (torch.int8, torch.uint8):
            raise Refusal(
                f"state {name + CODES!r} has dtype {dtype}; a torch optimizer that loads 8-bit state ruins it"
            )
        saved = Blocks(name, dtype)
        parts = [_local_copy(state.get(each.attr), recipe.spec_of(each), recipe) for each in saved.slots]
        if saved == recipe.update.entries[name].format:
            return parts
        inputs = {saved.slots[0]: parts[0], saved.slots[1]: from_blocks(parts[1], parts[0].shape)}
        (exact,) = evaluate([saved.decode().node], lambda _: False, inputs.__getitem__)
    elif len(specs) > 1:
        exact = _local_copy(value, specs[0]._replace(key=name, dtype=torch.float32), recipe)
    else:
        return [_local_copy(value, specs[0], recipe)]
    return _encoded(exact, name, recipe) if len(specs) > 1 else [_empty(specs[0], recipe).copy_(exact)]


def _encoded(exact: Tensor, name: str, recipe: Recipe) -> list[Tensor]:
    """8-bit codes and scales, rounded to nearest."""
    stored = recipe.update.entries[name].format
    values = stored.encode(Value(slot(name, torch.float32, Level.ELEMENT)), lambda: cast(_HALF_DRAW, torch.int32))
    codes, scales = evaluate([each.node for each in values], lambda _: False, lambda _: exact)
    return [
        _empty(spec, recipe).copy_(part)
        for spec, part in zip(recipe.specs[name], (codes, to_blocks(scales)[..., 0]), strict=True)
    ]


def adopt(state: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """The functional forms' counterpart of `conform`: the caller's tensors stay, and only a None is filled."""
    filled = dict(state)
    for spec in recipe.tensor_specs:
        tensor = state.get(spec.key)
        if tensor is None and spec.key in state and recipe.update.entries[spec.key].kind.optional:
            filled |= _entries([spec], [_empty(spec, recipe).zero_()])
        elif not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            raise Refusal(f"state {spec.key!r} must be a dense tensor, not {tensor!r:.40}")
        elif local(tensor).shape != spec.shape and (spec.shape or tensor.numel() != 1):
            raise Refusal(f"state {spec.key!r} has shape {tuple(tensor.shape)}, but needs {spec.whole_shape}")
        elif spec.shape and tensor.dtype is not spec.dtype:
            raise Refusal(f"state {spec.key!r} has dtype {tensor.dtype}, which cannot stand for {spec.dtype}")
    return filled
