"""From Numba source to a callable kernel, through the disk cache.

Numba's own cache has no lock, misses changes to intrinsics, and starts the whole compiler just to load a kernel.
"""

from __future__ import annotations

import ctypes
import hashlib
import pickle
import sys
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from stepfuse.backends.cache import import_source, in_cache_folder
from stepfuse.backends.cpu import lanes
from stepfuse.backends.cpu.threads import Kernel

_DIGEST_SIZE = hashlib.sha256().digest_size


@cache
def _stamp() -> str:
    """What machine code depends on besides its source. Unlike machines may share a home folder."""
    intrinsics = hashlib.sha256(Path(lanes.__file__).read_bytes()).hexdigest()
    processor = cpu_target.target_context.codegen().magic_tuple()
    return repr((intrinsics, processor, numba.__version__, llvmlite.__version__, sys.version))


def _load_or_compile(source: str, name: str, folder: Path) -> tuple[Any, int]:
    """The library that holds the machine code, and the function's address in it."""
    path = folder / "kernel.bin"
    saved = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(saved[_DIGEST_SIZE:]).digest() == saved[:_DIGEST_SIZE]:
        symbol, state = pickle.loads(saved[_DIGEST_SIZE:])
        with global_compiler_lock:
            library = cpu_target.target_context.codegen().unserialize_library(state)
            return library, library.get_pointer_to_function(symbol)
    function = compile_function(getattr(import_source(source, folder), name), folder.name)
    saved = pickle.dumps((function.native_name, function._library.serialize_using_object_code()))
    path.write_bytes(hashlib.sha256(saved).digest() + saved)
    return function._library, function.address


def compile_function(function: Any, unique_name: str) -> Any:
    # Kernels from many processes meet in one symbol table.
    function.__qualname__ = unique_name
    return numba.cfunc("void(int64)", error_model="numpy")(function)


@cache
def _loaded(source: str, name: str) -> tuple[Any, int]:
    return in_cache_folder(_stamp() + name + source, lambda folder: _load_or_compile(source, name, folder))


def compile_kernel(source: str, name: str = "kernel") -> ctypes._CFunctionType:
    """The function of that name in `source`, which takes the address of its job."""
    return Kernel(_loaded(source, name)[1])
