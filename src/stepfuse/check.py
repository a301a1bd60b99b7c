"""`python -m stepfuse check`: every optimizer and format on a device, against float64 on the CPU."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, bfloat16, float16

import stepfuse
from stepfuse.backends import choice

_STEPS = 6


@dataclass
class Trial:
    """Some steps of one optimizer. Its error is that of the weights, relative to how far they moved."""

    optimizer: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    formats: Mapping[str, Any] = field(default_factory=dict)  # settings that the float64 run goes without
    dtype: torch.dtype = torch.float32
    # Odd sizes, and one that is more than a thread's or a block's share.
    shapes: Sequence[tuple[int, ...]] = ((260, 301), (3, 5, 67), (7,))
    sparse: bool = False
    tolerance: float = 1e-4

    def __str__(self) -> str:
        settings = (f"{key}={value}" for key, value in {**self.settings, **self.formats}.items())
        words = ", ".join((self.optimizer, str(self.dtype), *["sparse"] * self.sparse, *settings))
        return words.replace("torch.", "")


# An exported optimizer that is not named here is tried with its defaults, in float32.
TRIALS = [
    Trial("SGD", {"momentum": 0.9}),
    Trial("LARS", {"momentum": 0.9, "trust_coefficient": 1.0}),
    Trial("SparseAdam", sparse=True),
    Trial("RowwiseAdagrad", sparse=True),
    Trial("Prodigy", {"lr": 1.0, "d0": 1e-3, "d_coef": 20.0}),  # by default its first steps are near float32's spacing
    Trial("AdamW", {"caution": True, "cautious_decay": True}),
    Trial("Muon", shapes=((260, 301), (67, 5)), tolerance=5e-2),  # it multiplies in bfloat16
    # On a side that is longer than the gradient's rank, the first basis is arbitrary.
    Trial(
        "SOAP", {"precondition_frequency": 2, "max_precond_dim": 5, "eps": 1e-2}, shapes=((5, 9001), (3, 5, 67), (7,))
    ),
    Trial("AdamW", {"max_grad_norm": 1.0, "eps": 1e-2}),
    Trial("AdamW", dtype=bfloat16, tolerance=1e-2),
    Trial("AdamW", dtype=float16, tolerance=2e-3),
    Trial("AdamW", formats={"state_dtype": bfloat16}, tolerance=1e-2),
    Trial("AdamW", formats={"master_bits": 24, "state_dtype": torch.int8}, dtype=bfloat16, tolerance=5e-2),
    Trial("AdamW", formats={"master_bits": 16}, dtype=bfloat16, tolerance=2e-2),
]


def trials() -> Iterator[Trial]:
    listed = {each.optimizer for each in TRIALS}
    for name, export in sorted(vars(stepfuse).items()):
        is_optimizer = isinstance(export, type) and issubclass(export, stepfuse.Optimizer)
        if is_optimizer and export is not stepfuse.Optimizer and name not in listed:
            yield Trial(name)
    yield from TRIALS


def _movement(trial: Trial, device: torch.device, is_reference: bool) -> Tensor:
    random = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int], scale: float) -> Tensor:
        numbers = torch.randn(shape, generator=random).mul_(scale).to(trial.dtype)
        return numbers.double() if is_reference else numbers

    def gradient(shape: torch.Size) -> Tensor:
        if not trial.sparse:
            return draw(shape, 1.0)
        ids = torch.randint(shape[0], (1, shape[0]), generator=random)
        return torch.sparse_coo_tensor(ids, draw(shape, 1.0), shape, check_invariants=True)

    starts = [draw(shape, 0.02) for shape in trial.shapes]
    params = [torch.nn.Parameter(start.to(device, copy=True)) for start in starts]
    settings = {"lr": 0.01, **trial.settings, **({} if is_reference else trial.formats)}
    # The reference shares no kernel with what it checks, and compiles none.
    with patch.dict(os.environ, STEPFUSE_KERNELS="0") if is_reference else nullcontext():
        optimizer = getattr(stepfuse, trial.optimizer)(params, **settings)
        for _ in range(_STEPS):
            for param in params:
                param.grad = gradient(param.shape).to(device)
            optimizer.step()
    pairs = zip(params, starts, strict=True)
    return torch.cat([(param.detach().cpu().double() - start.double()).flatten() for param, start in pairs])


def _passes(trial: Trial, device: torch.device) -> bool:
    """Run a trial, and print its line."""
    backend = choice.backend_for(device, {trial.dtype})[0].name
    try:
        expected = _movement(trial, torch.device("cpu"), True)
        error = float((_movement(trial, device, False) - expected).norm() / expected.norm())
        passed, outcome = error <= trial.tolerance, f"error {error:.0e}, limit {trial.tolerance:.0e}"
    except Exception as failure:
        passed, outcome = False, f"{type(failure).__name__}: {failure}"
    print(f"{'ok' if passed else 'FAILED':6} {backend:6} {trial!s:52} {outcome}", flush=True)
    return passed


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """The exit status."""
    default = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser.description = __doc__
    parser.add_argument("--device", default=str(default), help="default: %(default)s")
    name = parser.parse_args(argv).device
    try:
        device = torch.zeros(1, device=name).device
        torch.zeros(1, device=device).item()
    except Exception as error:  # torch raises a different type for each missing device
        parser.error(f"torch cannot compute on {name!r}: {str(error).splitlines()[0]}")

    backend, obstacle = choice.backend_for(device, {torch.float32})
    modules = (sys.modules[each] for each in ("stepfuse", "torch", "numba", "triton") if sys.modules.get(each))
    print(f"Python {platform.python_version()}", *(f"{each.__name__} {each.__version__}" for each in modules), sep=", ")
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"{device} ({model}): the {backend.name} back end{f', since {obstacle}' if obstacle else ''}\n")
    verdicts = [_passes(trial, device) for trial in trials()]
    failed = verdicts.count(False)
    print(f"\n{f'FAILED: {failed} of' if failed else 'Passed: all'} {len(verdicts)} trials on {device}.")
    return int(failed > 0)
