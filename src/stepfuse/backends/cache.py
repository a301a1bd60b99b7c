"""Generated modules on disk, where the compilers keep their machine code beside them."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import ModuleType

from filelock import FileLock
from platformdirs import user_cache_path

_importing = threading.RLock()


@cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stepfuse-")


def load_module(source: str, stamp: str) -> ModuleType:
    """Import `source`. `stamp` names everything else that its machine code depends on."""
    name = "stepfuse_kernel_" + hashlib.sha256((stamp + source).encode()).hexdigest()[:24]
    with _importing:
        if name not in sys.modules:
            try:
                _import_under(Path(os.environ.get("STEPFUSE_CACHE_DIR") or user_cache_path("stepfuse")), name, source)
            except OSError:
                _import_under(Path(_private_folder().name), name, source)
        return sys.modules[name]


def _import_under(root: Path, name: str, source: str) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lock"):
        folder = root / name
        was_cached = folder.exists()
        try:
            _import(folder, name, source)
        except Exception:
            if not was_cached:
                raise
            # Damaged cache files fail in many ways, and all have one cure.
            shutil.rmtree(folder)
            _import(folder, name, source)


def _import(folder: Path, name: str, source: str) -> None:
    folder.mkdir(exist_ok=True)
    path = folder / "kernel.py"
    # Numba drops its cache when the file's time changes, so an intact file is left alone.
    if not path.exists() or path.read_bytes() != source.encode():
        path.write_bytes(source.encode())
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        exec(compile(source, path, "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
