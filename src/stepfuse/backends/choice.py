"""Which back end serves a parameter."""

from __future__ import annotations

import os

import torch

from stepfuse.backends.cpu.runner import CpuRunner
from stepfuse.backends.eager import EagerRunner, ObservedRunner
from stepfuse.backends.gpu.runner import GpuRunner
from stepfuse.backends.runner import Runner

_KERNELS: dict[str, type[Runner]] = {"cpu": CpuRunner, "cuda": GpuRunner}


def backend_for(device: torch.device, dtypes: set[torch.dtype]) -> tuple[type[Runner], str | None]:
    """The back end for plain tensors, and the reason if it is not a fused one."""
    kernels = _KERNELS.get(device.type)
    if os.environ.get("STEPFUSE_KERNELS") == "0":
        return EagerRunner, "STEPFUSE_KERNELS=0 is set"
    if kernels is None:
        return EagerRunner, f"there are no kernels for {device.type} tensors"
    obstacle = kernels.obstacle(device, dtypes)
    return EagerRunner if obstacle else kernels, obstacle


def observed_backend() -> type[Runner]:
    """The back end for a step that autograd, a tracer or a tensor subclass must see in full."""
    return ObservedRunner
