"""Running a kernel on torch's own threads.

Numba's `parallel=True` would reset torch's thread count and fight its team for the cores.
"""

from __future__ import annotations

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

Kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64)

# The loader finds this in whichever OpenMP library torch was linked with.
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _openmp_parallel:
    _openmp_parallel.argtypes = (Kernel, ctypes.c_int64, ctypes.c_uint, ctypes.c_uint)
    _openmp_parallel.restype = None

# A forked child has its parent's team on paper only, and would wait for it forever.
_importing_process = os.getpid()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="stepfuse")


def run_on_team(kernel: ctypes._CFunctionType, job: int) -> None:
    """Call `kernel(job)` once on each thread. The calls share out the work among themselves."""
    threads = torch.get_num_threads()
    if threads == 1 or os.getpid() != _importing_process:
        kernel(job)
    elif _openmp_parallel:
        _openmp_parallel(kernel, job, threads, 0)
    else:
        list(_pool().map(kernel, [job] * threads))
