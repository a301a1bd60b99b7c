"""Which back end serves a parameter."""

from __future__ import annotations

import os
import warnings
from functools import cache

import torch

from stepfuse.backends.cpu.runner import CpuRunner
from stepfuse.backends.eager import EagerRunner, ObservedRunner
from stepfuse.backends.gpu.runner import GpuRunner
from stepfuse.backends.runner import Runner

_KERNELS: dict[str, type[Runner]] = {"cpu": CpuRunner, "cuda": GpuRunner}


@cache
def _warn_once(obstacle: str) -> None:
    message = f"stepfuse is using torch's operations, which are slower than its GPU kernels: {obstacle}"
    warnings.warn(f"{message}. STEPFUSE_KERNELS=0 chooses them without this warning.", stacklevel=1)


def backend_for(device: torch.device, dtypes: set[torch.dtype]) -> tuple[type[Runner], str | None]:
    """The back end for plain tensors, and the reason if it is not a fused one."""
    kernels = _KERNELS.get(device.type)
    if os.environ.get("STEPFUSE_KERNELS") == "0":
        return EagerRunner, "STEPFUSE_KERNELS=0 is set"
    if kernels is None:
        return EagerRunner, f"there are no kernels for {device.type} tensors"
    obstacle = kernels.obstacle(device, dtypes)
    if obstacle and device.type == "cuda":
        _warn_once(obstacle)
    return EagerRunner if obstacle else kernels, obstacle


def observed_backend() -> type[Runner]:
    """The back end for a step that autograd, a tracer or a tensor subclass must see in full."""
    return ObservedRunner
