"""Running a kernel on torch's own threads.

Numba's `parallel=True` would reset torch's thread count and fight its team for the cores.
"""

from __future__ import annotations

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch

from stepfuse.tensors.forks import is_forked

Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)

# The loader finds this in whichever OpenMP library torch was linked with.
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _openmp_parallel:
    _openmp_parallel.argtypes = (Kernel, ctypes.c_int64, ctypes.c_uint, ctypes.c_uint)
    _openmp_parallel.restype = None


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="stepfuse")


def run_on_team(kernel: ctypes._CFunctionType, job: int, owner: object) -> None:
    """Call `kernel(job)` once on each thread. The calls share out the work, on memory that `owner` keeps alive."""
    threads = torch.get_num_threads()
    if threads == 1:
        kernel(job)
    elif _openmp_parallel and not is_forked():
        _openmp_parallel(kernel, job, threads, 0)
    else:
        helpers = []
        try:
            for _ in range(threads - 1):
                helpers.append(_pool(os.getpid()).submit(lambda _: kernel(job), owner))
        finally:
            kernel(job)
            wait(helpers)
