"""Which back end serves a device."""

from __future__ import annotations

import importlib.util
import platform
from functools import cache

import llvmlite.binding
import torch

from stepfuse.backends.cpu.runner import CpuRunner
from stepfuse.backends.eager import EagerRunner
from stepfuse.backends.gpu.runner import GpuRunner
from stepfuse.backends.runner import Runner

_OLDEST_CAPABILITY = (7, 0)


@cache
def _converts_float16() -> bool:
    return platform.machine().lower() not in ("x86_64", "amd64") or llvmlite.binding.get_host_cpu_features()["f16c"]


def backend_for(device: torch.device, dtypes: set[torch.dtype]) -> tuple[type[Runner], str | None]:
    """The back end, and the reason if it is not a fused one."""
    if device.type == "cpu":
        if torch.float16 in dtypes and not _converts_float16():
            return EagerRunner, "this processor has no float16 instructions"
        return CpuRunner, None
    if device.type != "cuda":
        return EagerRunner, f"there are no kernels for {device.type} tensors"
    if importlib.util.find_spec("triton") is None:
        return EagerRunner, "Triton is not installed"
    if torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
        return EagerRunner, "Triton does not support this GPU"
    return GpuRunner, None
