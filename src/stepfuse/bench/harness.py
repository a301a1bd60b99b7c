"""Timing optimizers side by side."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stepfuse.bench.models import Shapes

Step = Callable[[], Any]
Contender = Callable[[list[Tensor]], Step]
Gradients = Callable[[list[Tensor]], Sequence[Tensor | None]]

OURS = "stepfuse"
STREAMING = "streaming the same bytes"
_ROUNDS, _WARM_UP_STEPS, _SECONDS_PER_TURN = 5, 2, 0.03
_GRADIENT_SETS = 2


def dense_gradients(params: list[Tensor]) -> list[Tensor]:
    return [torch.randn_like(param).mul_(0.1) for param in params]


@dataclass
class Race:
    """One piece of work, and the ways to do it. `OURS` is one of the contenders."""

    work: str
    model: str
    shapes: Shapes
    contenders: Mapping[str, Contender]
    dtype: torch.dtype = torch.float32
    gradients: Gradients = dense_gradients
    memory_format: torch.memory_format = torch.contiguous_format
    threads: int | None = None
    # What one step must read and write for each parameter, where that is a fixed number.
    bytes_per_parameter: float | None = None
    # Contenders that do other work, and so are shown without counting as peers.
    yardsticks: Mapping[str, Contender] = field(default_factory=dict)
    # Whether the work changes the weights, so that a contender that leaves them alone has not done it.
    moves_weights: bool = True
    # Contenders that write to the gradients. Each gets its own, refilled before the clock starts.
    overwriting: Sequence[str] = ()


@dataclass
class Result:
    work: str
    model: str
    milliseconds: dict[str, float]
    first_step_milliseconds: dict[str, float]
    best_peer: str
    speedup: float
    gigabytes_per_second: float | None
    disqualified: list[str]


class Entrant:
    def __init__(
        self,
        contender: Contender,
        weights: list[Tensor],
        gradient_sets: list[Sequence[Tensor | None]],
        overwrites: bool,
    ) -> None:
        self.params: list[Tensor] = [torch.nn.Parameter(weight.clone()) for weight in weights]
        self._step, self._gradient_sets = contender(self.params), gradient_sets
        self.times: list[float] = []
        self._turn = 0
        self._own = [torch.empty_like(weight) for weight in weights] if overwrites else None

    def time_one_step(self) -> float:
        # As after a real backward(), the gradients are not where they were. Some peers also clear them.
        self._turn += 1
        grads: Any = self._gradient_sets[self._turn % _GRADIENT_SETS]
        if self._own:
            torch._foreach_copy_(self._own, grads)
        for param, grad in zip(self.params, self._own or grads, strict=True):
            param.grad = grad
        _wait_for(self.params[0])
        start = time.perf_counter()
        self._step()
        _wait_for(self.params[0])
        return time.perf_counter() - start


def _wait_for(tensor: Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def _moved(params: list[Tensor], weights: list[Tensor]) -> int:
    return sum(int(param.detach().ne(weight).sum()) for param, weight in zip(params[:8], weights, strict=False))


def run(race: Race, device: str) -> Result:
    """Medians over turns that alternate between the contenders, so that all meet the same machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(race.threads or threads)
    torch.manual_seed(0)
    weights = [torch.randn(shape, device=device).mul_(0.02).to(race.dtype) for shape in race.shapes]
    weights = [each.contiguous(memory_format=race.memory_format) if each.dim() == 4 else each for each in weights]
    gradient_sets = [race.gradients(weights) for _ in range(_GRADIENT_SETS)]
    entrants = {
        name: Entrant(each, weights, gradient_sets, name in race.overwriting)
        for name, each in {**race.contenders, **race.yardsticks}.items()
    }
    first = {name: entrant.time_one_step() for name, entrant in entrants.items()}
    for entrant in entrants.values():
        for _ in range(_WARM_UP_STEPS - 1):
            entrant.time_one_step()
    moved = {name: _moved(entrants[name].params, weights) for name in race.contenders}
    # A peer that moves far fewer weights than the others has skipped work.
    disqualified = [name for name in moved if race.moves_weights and moved[name] < max(moved.values()) / 2]
    gc.collect()
    for _ in range(_ROUNDS):
        for entrant in entrants.values():
            end = time.perf_counter() + _SECONDS_PER_TURN
            while time.perf_counter() < end:
                entrant.times.append(entrant.time_one_step())
    torch.set_num_threads(threads)

    medians = {name: statistics.median(entrant.times) for name, entrant in entrants.items()}
    best = min((name for name in race.contenders if name != OURS and name not in disqualified), key=medians.__getitem__)
    size = sum(map(math.prod, race.shapes))
    return Result(
        race.work,
        race.model,
        {name: 1e3 * seconds for name, seconds in medians.items()},
        {name: 1e3 * seconds for name, seconds in first.items()},
        best,
        medians[best] / medians[OURS],
        race.bytes_per_parameter and race.bytes_per_parameter * size / medians[OURS] / 1e9,
        disqualified,
    )
