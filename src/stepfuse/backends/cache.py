"""Generated modules on disk, each in a folder of its own."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import torch
from filelock import FileLock

T = TypeVar("T")


@cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stepfuse-")


def in_cache_folder(key: str, work: Callable[[Path], T]) -> T:
    """Call `work` with the folder for `key`, which no other thread or process uses meanwhile."""
    name = "kernel_" + hashlib.sha256(key.encode()).hexdigest()[:24]

    def under(root: Path) -> T:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):
            (root / name).mkdir(exist_ok=True)
            return work(root / name)

    try:
        return under(Path(os.environ.get("STEPFUSE_CACHE_DIR") or Path(torch.hub.get_dir(), "stepfuse")))
    except OSError:
        return under(Path(_private_folder().name))


def import_source(source: str, folder: Path) -> ModuleType:
    """Through a file, since Triton reads a kernel's text and tracebacks show it."""
    path = folder / "kernel.py"
    if not path.exists() or path.read_bytes() != source.encode():
        path.write_bytes(source.encode())
    module = sys.modules[f"stepfuse_{folder.name}"] = ModuleType(f"stepfuse_{folder.name}")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module


@cache
def load_module(source: str) -> ModuleType:
    return in_cache_folder(source, lambda folder: import_source(source, folder))
