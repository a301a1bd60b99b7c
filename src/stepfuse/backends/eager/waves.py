"""Dividing a sweep into waves, which bounds its temporaries and keeps them in a CPU's cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.backends.eager.noise import read_table
from stepfuse.backends.eager.operands import offsets_like
from stepfuse.backends.eager.prologue import Scalar
from stepfuse.backends.eager.sweeps import Sweep
from stepfuse.graph.interpreter import from_blocks, to_blocks
from stepfuse.graph.nodes import Level, Node

# Elements of a wave for each thread of a CPU: few enough for its cache, and enough to be worth a call.
_PER_THREAD = 1 << 17
# With fewer elements than these, a CPU would spend its time on calls, and a device on launches.
_SMALLEST_HOST_WAVE, _SMALLEST_DEVICE_WAVE = 1 << 15, 1 << 20
# torch's own foreach steps have up to this many.
_FREE_TEMPORARIES = 2
_CACHE_LINE = 64  # elements, in the narrowest dtype

_flatten, _unflatten = torch._C._nn.flatten_dense_tensors, torch._C._nn.unflatten_dense_tensors


class Wave(NamedTuple):
    """Some whole tensors, by their index, or a range of one tensor's elements."""

    members: Sequence[int]
    elements: range | None = None


@lru_cache(maxsize=32)
def _divide(sizes: tuple[int, ...], limit: int, units: tuple[int, ...] | int | None) -> list[Wave]:
    """Tensors above the limit are cut at multiples of their unit, if they have one."""
    waves, members, filled = [], list[int](), 0
    for at, size in enumerate(sizes):
        if size > limit and units:
            unit = units if isinstance(units, int) else units[at]
            length = -(-size // (-(-size // limit) * unit)) * unit
            waves += [Wave([at], range(start, min(start + length, size))) for start in range(0, size, length)]
            continue
        if members and filled + size > limit:
            waves.append(Wave(members))
            members, filled = [], 0
        members.append(at)
        filled += size
    return [*waves, Wave(members)] if members else waves


def waves_of(sweep: Sweep, models: list[Tensor], for_cache: bool) -> list[Wave]:
    sizes = tuple(map(Tensor.numel, models))
    temporaries = sweep.listing.temporaries
    for_threads = torch.get_num_threads() * _PER_THREAD
    if not sweep.on_lists:
        # Temporaries and flat copies, in no more memory than one two-byte temporary of every tensor takes.
        element = sweep.dtype.itemsize * temporaries + sum(each.dtype.itemsize for each in sweep.listing.tensors)
        limit = max(2 * sum(sizes) // max(element, 1), _SMALLEST_HOST_WAVE if for_cache else _SMALLEST_DEVICE_WAVE)
        limit = min(limit, for_threads) if for_cache else limit
    elif for_cache and (temporaries or sweep.listing.calls != 1):
        limit = for_threads
    elif temporaries > _FREE_TEMPORARIES:
        share = -(-len(sizes) // temporaries)
        return [Wave(range(start, min(start + share, len(sizes)))) for start in range(0, len(sizes), share)]
    else:
        return [Wave(range(len(sizes)))]
    # The host adds up the sums of a tensor's parts, but only on a CPU does it see them.
    cuts = all(each.op == "load" or (for_cache and each.level is Level.TENSOR) for each in sweep.results)
    if not cuts or sweep.levels - {Level.ELEMENT, Level.BLOCK}:
        return _divide(sizes, limit, None)
    return _divide(
        sizes, limit, tuple(each.shape[1:].numel() for each in models) if Level.BLOCK in sweep.levels else _CACHE_LINE
    )


def _in_memory_order(tensor: Tensor, elements: range) -> Tensor:
    return tensor.as_strided((len(elements),), (1,), tensor.storage_offset() + elements.start)


def _part(wave: Wave, tensors: list[Tensor]) -> list[Tensor]:
    if wave.elements:
        return [_in_memory_order(tensors[wave.members[0]], wave.elements)]
    return tensors if len(wave.members) == len(tensors) else [tensors[at] for at in wave.members]


def run_on_lists(sweep: Sweep, wave: Wave, operands: dict[Node, list[Tensor]], scalars: Sequence[Scalar]) -> list[Any]:
    """For each of the sweep's results, a tensor for each member of the wave."""
    members, args = wave.members, [operands[each] for each in sweep.listing.tensors]
    if wave.elements or len(members) != len(operands[sweep.model]):
        args = [_part(wave, each) for each in args]
        scalars = [[each[at] for at in members] if type(each) in (list, tuple) else each for each in scalars]
    return sweep.function(*args, *[[each] * len(members) if type(each) is Tensor else each for each in scalars])


class Packer:
    """Runs a sweep that has no foreach form: on a flat copy of a wave, or on each tensor if their shapes matter."""

    def __init__(
        self, sweep: Sweep, operands: dict[Node, list[Tensor]], scalars: Sequence[Scalar], starts: dict[Node, Scalar]
    ) -> None:
        self._sweep, self._scalars, self._starts = sweep, scalars, starts
        self._operands = {each: operands[each] for each in sweep.operands}
        self._models = operands[sweep.model]
        self._device = self._models[0].device
        self._ramp: Tensor | None = None

    def run(self, wave: Wave) -> list[Any]:
        """As `run_on_lists`. Stores are made here."""
        if self._sweep.levels <= {Level.ELEMENT}:
            return self._run_flat(wave)
        return list(zip(*(self._run_shaped(at, wave.elements) for at in wave.members), strict=True))

    def _scalars_for(self, members: Sequence[int], sizes: Sequence[int]) -> list[Any]:
        """Those that differ between members are spread over their elements."""
        scalars = list(self._scalars)
        for index, dtype in self._sweep.tensor_scalars:
            scalar = scalars[index]
            if type(scalar) in (list, tuple) and len(members) > 1:
                flat = scalars[index] = torch.empty(sum(sizes), dtype=dtype, device=self._device)
                for at, part in zip(members, flat.split_with_sizes(sizes), strict=True):
                    part.fill_(scalar[at])
                continue
            one = scalar[members[0]] if type(scalar) in (list, tuple) else scalar
            scalars[index] = (
                one if isinstance(one, Tensor) else torch.scalar_tensor(one, dtype=dtype, device=self._device)
            )
        return scalars

    def _offsets(self, sizes: Sequence[int], start: int) -> Tensor:
        if self._ramp is None or len(self._ramp) < max(sizes):
            self._ramp = torch.arange(max(sizes), dtype=torch.int32, device=self._device)
        ramps = {size: self._ramp[:size] for size in set(sizes)}
        return (
            torch.cat([ramps[size] for size in sizes])
            if len(sizes) > 1
            else ramps[sizes[0]] + ((start + 2**31) % 2**32 - 2**31)
        )

    def _draws(self, value: Node, members: Sequence[int], sizes: Sequence[int], skipped: int) -> Tensor:
        start = self._starts[value]
        starts = [start[at] for at in members] if type(start) is list else [start] * len(members)
        return read_table(starts, sizes, skipped, self._device)

    def _run_flat(self, wave: Wave) -> list[Any]:
        sweep, models = self._sweep, _part(wave, self._models)
        sizes = list(map(Tensor.numel, models))
        parts = {
            value: _part(wave, self._operands[value]) for value in sweep.listing.tensors if value in self._operands
        }
        if 0 in sizes or not all(map(Tensor.is_contiguous, models)):
            parts = {value: list(map(_in_memory_order, tensors, map(range, sizes))) for value, tensors in parts.items()}
        start = wave.elements.start if wave.elements else 0
        flats = {value: tensors[0] if wave.elements else _flatten(tensors) for value, tensors in parts.items()}
        flats |= {each: self._draws(each, wave.members, sizes, start) for each in self._starts}
        inputs = [flats[each] if each in flats else self._offsets(sizes, start) for each in sweep.listing.tensors]
        results = sweep.function(*inputs, *self._scalars_for(wave.members, sizes))
        for slot in sweep.stored if len(sizes) > 1 else ():  # one tensor is flattened into a view
            torch._foreach_copy_(parts[slot], _unflatten(flats[slot], parts[slot]))
        return [list(map(Tensor.view_as, each.split_with_sizes(sizes), models)) for each in results]

    def _run_shaped(self, at: int, elements: range | None) -> list[Any]:
        sweep, width = self._sweep, self._models[at].shape[1:].numel()
        rows = slice(elements.start // width, elements.stop // width) if elements else ...
        parts = {value: tensors[at][rows] for value, tensors in self._operands.items()}
        model, start = parts[sweep.model], elements.start if elements else 0

        def fetch(value: Node) -> Tensor:
            if value.op == "offset":
                return offsets_like(model, start)
            if value.op == "noise":
                return self._draws(value, [at], [model.numel()], start).as_strided(model.shape, model.stride())
            return from_blocks(parts[value], model.shape) if value.level is Level.BLOCK else parts[value]

        results = sweep.function(*map(fetch, sweep.listing.tensors), *self._scalars_for([at], ()))
        for target, result in zip(sweep.results, results, strict=True):
            if target.op == "load":
                parts[target].copy_(to_blocks(result.expand(model.shape))[..., 0])
        return results
