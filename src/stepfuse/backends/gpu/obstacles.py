"""Finding out whether Triton works here, and if not, why and what to do."""

from __future__ import annotations

import importlib
import os
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import torch

from stepfuse.backends.gpu.launcher import Kernel

_OLDEST_CAPABILITY = (7, 0)
_SAME_TRITON = "the version of Triton that this torch requires"


@cache
def triton_obstacle(device: torch.device) -> str | None:
    """Triton builds its driver and launcher with a C compiler on first use, so only a launch can tell."""
    try:
        triton = importlib.import_module("triton")
        library = importlib.import_module("stepfuse.backends.gpu.library")
        cache_folder = triton.knobs.cache.dir
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return f"Triton is not installed; install {_SAME_TRITON} (on Windows, triton-windows)"
        return f"Triton cannot be imported ({_summary(error)}); reinstall {_SAME_TRITON}"
    if triton.knobs.runtime.interpret and device.type == "cuda":
        return "Triton's interpreter is on, and cannot follow a GPU's addresses; unset TRITON_INTERPRET"
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CAPABILITY:
        return "Triton does not support this GPU, of compute capability {}.{}; use one of {}.{} or later".format(
            *capability, *_OLDEST_CAPABILITY
        )
    try:
        # A launch alone would pass on a read-only cache that already holds its kernel.
        os.makedirs(cache_folder, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder).close()
    except OSError as error:
        return f"Triton cannot write its cache ({_summary(error)}); set TRITON_CACHE_DIR to a writable folder"
    try:
        Kernel(device, library.nothing, 1)
    except Exception as error:
        return _diagnosis(error)
    return None


def _summary(error: Exception) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def _diagnosis(error: Exception) -> str:
    compiler = os.environ.get("CC")
    if "C compiler" in str(error) or (isinstance(error, OSError) and compiler and error.filename == compiler):
        return "Triton finds no C compiler; install gcc or clang, or set CC to one"
    if isinstance(error, subprocess.CalledProcessError):
        if not Path(sysconfig.get_path("include", "nt" if os.name == "nt" else "posix_prefix"), "Python.h").exists():
            return "Triton finds no Python.h; install this Python's headers, such as the python3-dev package"
        return f"Triton's C compiler, {error.cmd[0]}, failed; check that it finds libc's headers and libcuda, or set CC"
    if "libcuda" in str(error):
        return "Triton finds no libcuda.so.1; run ldconfig, or set TRITON_LIBCUDA_PATH to the folder that holds it"
    return f"Triton cannot start ({_summary(error)}); check the GPU's driver, and install {_SAME_TRITON}"
