"""A forked child has its parent's OpenMP threads on paper only, and would wait for them forever."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat


@cache
def is_forked() -> bool:
    """It asks the kernel, since the fork may have come before the import."""
    with suppress(OSError):
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


if sys.platform == "linux":  # other systems' OpenMP libraries survive a fork
    os.register_at_fork(after_in_child=is_forked.cache_clear)


@contextmanager
def usable_threads() -> Iterator[None]:
    """For torch operations on stacks, which may want threads where the single tensors would not."""
    if not is_forked():
        yield
        return
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(threads)
