"""From Numba source to a callable kernel, through the disk cache.

Numba's own cache has no lock, misses changes to intrinsics, and starts the whole compiler just to load a kernel.
"""

from __future__ import annotations

import ctypes
import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from stepfuse.backends.cache import load_module, name_for, with_cache_file
from stepfuse.backends.cpu import lanes
from stepfuse.backends.cpu.threads import Kernel

T = TypeVar("T")

_WIDENING = "define float @widen(half %x) {\n  %y = fpext half %x to float\n  ret float %y\n}"
_DIGEST_SIZE = hashlib.sha256().digest_size


@cache
def _stamp() -> str:
    """What machine code depends on besides its source. Unlike machines may share a home folder."""
    intrinsics = hashlib.sha256(Path(lanes.__file__).read_bytes()).hexdigest()
    processor = cpu_target.target_context.codegen().magic_tuple()
    return repr((intrinsics, processor, numba.__version__, llvmlite.__version__, sys.version))


def _load_or_compile(source: str, name: str, unique_name: str, path: Path | None) -> tuple[Any, int]:
    """The library that holds the machine code, and the function's address in it."""
    saved = path.read_bytes() if path and path.exists() else b""
    if hashlib.sha256(saved[_DIGEST_SIZE:]).digest() == saved[:_DIGEST_SIZE]:
        symbol, state = pickle.loads(saved[_DIGEST_SIZE:])
        with global_compiler_lock:
            library = cpu_target.target_context.codegen().unserialize_library(state)
            return library, library.get_pointer_to_function(symbol)
    function = compile_function(getattr(load_module(source), name), unique_name)
    saved = pickle.dumps((function.native_name, function._library.serialize_using_object_code()))
    if path:
        path.write_bytes(hashlib.sha256(saved).digest() + saved)
    return function._library, function.address


def compile_function(function: Any, unique_name: str) -> Any:
    # Kernels from many processes meet in one symbol table.
    function.__qualname__ = unique_name
    return numba.cfunc("int64(int64)", error_model="numpy")(function)


@cache
def _loaded(source: str, name: str) -> tuple[Any, int]:
    def load() -> tuple[Any, int]:
        unique_name = name_for(_stamp() + name + source)
        return with_cache_file(unique_name, partial(_load_or_compile, source, name, unique_name))

    return _uninterrupted(load)


def _uninterrupted(work: Callable[[], T]) -> T:
    """Ctrl-C inside Numba's compiler can break it for the process, and only the main thread receives that."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@cache
def compile_kernel(source: str, name: str = "kernel") -> ctypes._CFunctionType:
    """The function of that name in `source`, which takes the address of its job."""
    return Kernel(_loaded(source, name)[1])


@cache
def converts_float16() -> bool:
    """Whether the processor that Numba compiles for does it itself. If not, LLVM calls a function that nobody has."""

    def assembly() -> str:
        module = llvmlite.binding.parse_assembly(_WIDENING)
        return cpu_target.target_context.codegen()._tm.emit_assembly(module)

    return not re.search("extendhfsf2|h2f_ieee", _uninterrupted(assembly))
