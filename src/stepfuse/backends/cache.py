"""Generated modules, and a place on disk for what is compiled from them."""

from __future__ import annotations

import hashlib
import linecache
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import torch
from filelock import FileLock

T = TypeVar("T")


def name_for(key: str) -> str:
    return "kernel_" + hashlib.sha256(key.encode()).hexdigest()[:24]


def with_cache_file(name: str, work: Callable[[Path | None], T]) -> T:
    """Call `work` with the file of that name, which nobody else uses meanwhile, or with None if that is unwritable."""
    try:
        root = Path(os.environ.get("STEPFUSE_CACHE_DIR") or Path(torch.hub.get_dir(), "stepfuse"))
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):
            return work(root / f"{name}.bin")
    except OSError:
        return work(None)


@cache
def load_module(source: str) -> ModuleType:
    module = ModuleType(f"stepfuse_{name_for(source)}")
    module.__file__ = f"{module.__name__}.py"
    # Triton reads a kernel's text, and tracebacks show it.
    linecache.cache[module.__file__] = len(source), None, source.splitlines(keepends=True), module.__file__
    sys.modules[module.__name__] = module
    exec(compile(source, module.__file__, "exec"), module.__dict__)
    return module
