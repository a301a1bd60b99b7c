"""Making a parameter's state fit it: on first use, after a load, and after it or an option has changed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from stepfuse.graph.rule import Count
from stepfuse.storage.conversion import decoded, encoded
from stepfuse.storage.formats import CODES, SCALES, Blocks
from stepfuse.tensors.memory import checked_bounds
from stepfuse.tensors.meta import Refusal, is_plain
from stepfuse.tensors.param_state import CodedState, State, settled
from stepfuse.tensors.shards import is_dtensor, local
from stepfuse.tensors.specs import StateSpec, TensorSpec


def holds(state: Mapping[str, Any], name: str) -> bool:
    return state.get(name) is not None or name + CODES in state


def is_placed(value: Any, device: torch.device) -> bool:
    """Whether the user chose this tensor's memory, as in a flat buffer or between processes, so that it must stay."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided or not is_plain(value):
        return False
    is_part = value._base is not None or value.untyped_storage().nbytes() > value.nbytes
    return (is_part or (value.is_cpu and value.is_shared())) and (value.device == device or value.numel() == 1)


def fit(state: State, spec: StateSpec, initials: Callable[[str], Any]) -> State:
    """The state for a step. The argument is left as it is, and returned if it fits already.

    `initials` gives the values of the hyperparameters that state may start from.
    """
    if not state:
        fresh: State = {}
        for name, tensors in spec.tensors.items():
            if (number := spec.entries[name].kind.initial) == 0:
                for each in tensors:
                    fresh[each.key] = each.full(number)
            else:
                fresh |= _initial(name, spec, initials)
        return _presented(fresh, spec) or state
    original, state = state, settled(state)
    usable = {name for name in spec.entries if holds(state, name) and not _is_useless(state, name, spec)}
    declared = [name for name, entry in spec.entries.items() if entry.is_declared]
    if usable.intersection(declared):
        for name in declared:
            if name not in usable and not spec.entries[name].may_lack:
                raise Refusal(f"its state has no {name!r}; clear all of its state to start afresh")
    changed: dict[str, State] = {}
    for name, entry in spec.entries.items():
        if name not in usable or (entry.dates and not usable.intersection(entry.dates)):
            is_used = any(each in usable and not _is_untouched(state, each, spec) for each in entry.dates)
            changed[name] = _initial(name, spec, initials, 1.0 if is_used else None)
        elif not _fits(state, name, spec):
            changed[name] = _converted(state, name, spec)
    is_same = not changed and len(state) == len(original) and state.keys().isdisjoint(spec.obsolete)
    return original if is_same else _presented(_replaced(state, changed, spec), spec)


def copy_of(saved: State, spec: StateSpec) -> State:
    """A checkpoint's state in the formats of `spec`. What it lacks is left to the next step."""
    saved = settled(saved)
    for key in (name + CODES for name in spec.entries):
        if isinstance(codes := saved.get(key), Tensor) and codes.is_floating_point():
            raise Refusal(f"state {key!r} has dtype {codes.dtype}; a torch optimizer that loads 8-bit state ruins it")
    # Where only entries of ours have a shape, a wrong one shows a checkpoint of another model.
    shaped = any(entry.is_declared and spec.tensors[name][0].shape for name, entry in spec.entries.items())
    present = (name for name in spec.entries if holds(saved, name))
    changed = {
        name: {} if shaped and _is_outgrown(saved, name, spec) else _converted(saved, name, spec) for name in present
    }
    rest = _replaced(saved, {name: {} for name in changed}, spec)
    rest = torch.utils._pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), rest) if rest else rest
    loaded = _replaced(rest, changed, spec)
    for name in (name for name, entry in spec.entries.items() if entry.dates and name in loaded):
        loaded[name].masked_fill_(loaded[name] == 0, spec.entries[name].kind.initial)  # see `is_first`
    return _presented(loaded, spec)


def borrow(state: State, spec: StateSpec) -> State:
    """The functional forms' counterpart of `fit`: the caller's tensors stay, and only a None is filled."""
    filled: State = {}
    for name, (wanted,) in spec.tensors.items():
        tensor = state.get(name)
        if tensor is None and name in state and spec.entries[name].kind.optional:
            filled |= _initial(name, spec, lambda _: 0.0)
        elif not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            raise Refusal(f"state {name!r} must be a dense tensor, not {tensor!r:.40}")
        elif local(tensor).shape != wanted.shape and (wanted.shape or tensor.numel() != 1):
            raise Refusal(f"state {name!r} has shape {tuple(tensor.shape)}, but needs {wanted.whole_shape}")
        elif wanted.shape and tensor.dtype is not wanted.dtype:
            raise Refusal(f"state {name!r} has dtype {tensor.dtype}, which cannot stand for {wanted.dtype}")
    return state | filled if filled else state


def _replaced(state: State, changed: Mapping[str, State], spec: StateSpec) -> State:
    gone = {*spec.obsolete, *(name + suffix for name in changed for suffix in ("", CODES, SCALES))}
    kept = {key: value for key, value in state.items() if key not in gone}
    return kept | {key: part for parts in changed.values() for key, part in parts.items()}


def _presented(state: State, spec: StateSpec) -> State:
    return CodedState(state) if spec.is_coded else state


def _fits(state: State, name: str, spec: StateSpec) -> bool:
    return all(_can_stay(state.get(wanted.key), wanted, spec) for wanted in spec.tensors[name])


def _can_stay(value: Any, wanted: TensorSpec, spec: StateSpec) -> bool:
    if not wanted.has_its_shape(value) or not (spec.takes_subclasses or is_plain(local(value))):
        return False
    has_its_dtype = value.dtype is wanted.dtype or not wanted.shape
    return wanted.describes(local(value)) or (has_its_dtype and is_placed(value, wanted.device))


def _is_useless(state: Mapping[str, Any], name: str, spec: StateSpec) -> bool:
    """A trace with fake tensors leaves state that holds no values."""
    return (isinstance(state.get(name), FakeTensor) and not spec.takes_subclasses) or _is_outgrown(state, name, spec)


def _is_outgrown(state: Mapping[str, Any], name: str, spec: StateSpec) -> bool:
    """Whether code that knows only torch's keys has resized or cast an entry of ours out of use."""
    value, (wanted, *_) = state.get(name), spec.tensors[name]
    if spec.entries[name].is_declared or isinstance(spec.entries[name].kind, Count) or not isinstance(value, Tensor):
        return False
    if not wanted.dtype.is_floating_point and not wanted.dtype.is_complex:  # it holds less than a rounding error
        return value.is_floating_point() or tuple(value.shape) != wanted.whole_shape
    if outgrown := tuple(value.shape) != wanted.whole_shape:
        warnings.warn(
            f"state {name!r} has shape {tuple(value.shape)} and its parameter now has {wanted.whole_shape}, so it "
            "starts again; to keep it, resize it with the rest of the state",
            stacklevel=2,
        )
    return outgrown


def _is_untouched(state: State, name: str, spec: StateSpec) -> bool:
    """An entry that starts from negative zero shows whether it has been stepped: a step leaves positive zeros."""
    initial, value = spec.entries[name].kind.initial, state.get(name + SCALES, state.get(name))
    if initial != 0 or math.copysign(1, float(initial)) > 0 or not isinstance(value, Tensor) or value.is_sparse:
        return False
    real = torch.view_as_real(local(value)) if value.is_complex() else local(value)
    return not real.is_meta and bool((real.signbit() & (real == 0)).all())


def _initial(name: str, spec: StateSpec, initials: Callable[[str], Any], number: float | None = None) -> State:
    stored, kind, *_ = spec.entries[name]
    if number is None:
        value = initials(kind.initial) if isinstance(kind.initial, str) else kind.initial
        number = float(value.detach() if isinstance(value, Tensor) else value)
    if number and isinstance(stored, Blocks):
        return _coded(local(spec.tensors[name][0]._replace(dtype=torch.float32).full(number)), stored, spec)
    return {each.key: each.full(number) for each in spec.tensors[name]}


def _converted(state: Mapping[str, Any], name: str, spec: StateSpec) -> State:
    entry, (wanted, *_), value = spec.entries[name], spec.tensors[name], state.get(name)
    if name + CODES in state:
        saved = Blocks.of(name, entry.kind)
        specs = list(map(spec.spec_of, saved.slots))
        parts = [_local_copy(state.get(each.key), each) for each in specs]
        if saved == entry.format:
            return {each.key: each.wrap(part) for each, part in zip(specs, parts, strict=True)}
        return {name: wanted.wrap(wanted.empty().copy_(decoded(saved, parts)))}
    if isinstance(entry.format, Blocks):
        return _coded(_local_copy(value, wanted._replace(key=name, dtype=torch.float32)), entry.format, spec)
    return {name: wanted.wrap(_local_copy(value, wanted))}


def _coded(exact: Tensor, stored: Blocks, spec: StateSpec) -> State:
    pairs = zip(spec.tensors[stored.key], encoded(stored, exact), strict=True)
    return {each.key: each.wrap(each.empty().copy_(part)) for each, part in pairs}


def _local_copy(value: Any, wanted: TensorSpec) -> Tensor:
    """Check a saved tensor, and copy this rank's part of it into the wanted form."""
    if isinstance(value, Real) and not wanted.shape:
        return wanted.empty().fill_(float(value))
    if not isinstance(value, Tensor):
        raise Refusal(f"state {wanted.key!r} must be a tensor, not {type(value).__name__}")
    if not wanted.shape and value.numel() == 1:
        value = value.reshape(())
    if tuple(value.shape) != wanted.whole_shape:
        raise Refusal(f"state {wanted.key!r} has shape {tuple(value.shape)}, but needs {wanted.whole_shape}")
    lacks_fractions = wanted.shape and wanted.dtype.is_floating_point and not value.is_floating_point()
    if value.is_complex() != wanted.dtype.is_complex or lacks_fractions:
        raise Refusal(f"state {wanted.key!r} has dtype {value.dtype}, which cannot stand for {wanted.dtype}")
    if value.is_meta and wanted.device.type != "meta":
        raise Refusal(f"state {wanted.key!r} is on the meta device, so it holds no values")
    if value.is_sparse:  # torch's SGD keeps a sparse buffer for sparse gradients
        checked = torch.sparse_coo_tensor(value._indices(), value._values(), value.shape, check_invariants=True)
        value = checked.to_dense()
    if wanted.sharding:
        value = wanted.sharding.part_of(value)
    elif is_dtensor(value):
        value = value.full_tensor()
    checked_bounds(value, f"state {wanted.key!r}")
    return wanted.empty().copy_(value)
