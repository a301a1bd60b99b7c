"""From Numba source to a callable kernel, through the disk cache."""

from __future__ import annotations

import ctypes
import hashlib
import sys
from functools import cache
from pathlib import Path

import llvmlite.binding
import numba

from stepfuse.backends.cache import load_module
from stepfuse.backends.cpu import lanes
from stepfuse.backends.cpu.threads import Kernel


@cache
def _stamp() -> str:
    """Numba's own index would miss a change to the intrinsics, and unlike machines may share a home folder."""
    intrinsics = hashlib.sha256(Path(lanes.__file__).read_bytes()).hexdigest()
    processor = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()
    return repr((intrinsics, processor, numba.__version__, llvmlite.__version__, sys.version))


@cache
def compile_kernel(source: str, name: str = "kernel") -> ctypes._CFunctionType:
    return Kernel(getattr(load_module(source, _stamp()), name).address)
