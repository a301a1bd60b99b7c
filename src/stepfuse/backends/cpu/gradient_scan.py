"""Finding the few parameters that have a gradient among many, ten times as fast as reading `.grad` in Python."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from stepfuse.backends.cpu.native import compile_kernel

Scan = Callable[[list[Tensor]], Sequence[int]]

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TYPE_WORD = object.__basicsize__ // _WORD - 1
_FIELDS = (
    "items",
    "count",
    "found",
    "get_size",
    "get_item",
    "get_grad",
    "tensor",
    "parameter",
    "impl_word",
    "undefined",
)
_SOURCE = f"""\
from numba import int64

from stepfuse.backends.cpu.lanes import call, read, write


def kernel(job):
    {"; ".join(f"{name} = read(job, {at}, int64)" for at, name in enumerate(_FIELDS))}
    count = min(count, call(get_size, items, 0))
    at = length = 0
    while at < count:
        item = call(get_item, items, at)
        kind = read(item, {_TYPE_WORD}, int64)
        is_known = kind == tensor or kind == parameter
        if not is_known or read(call(get_grad, read(item, impl_word, int64), 0), 0, int64) != undefined:
            write(found, length, at)
            length += 1
        at += 1
    return length
"""


def _in_python(params: list[Tensor]) -> list[int]:
    return [at for at, param in enumerate(params) if param.grad is not None]


@cache
def gradient_scan(has_kernels: bool) -> Scan:
    """A function from a list to the indices of the tensors that may have a gradient. Subclasses are among them.

    It calls torch's `TensorImpl::grad()`. Where that is not exported, as on Windows, it is a Python loop.
    """
    get_grad = getattr(ctypes.CDLL(torch._C.__file__), "_ZNK3c1010TensorImpl4gradEv", None)
    with torch._C._DisableTorchDispatch():
        probe = torch.empty(0, device="cpu")
    words = list((ctypes.c_int64 * (torch._C.TensorBase.__basicsize__ // _WORD)).from_address(id(probe)))
    if not (has_kernels and get_grad and probe._cdata in words):
        return _in_python
    get_grad.argtypes, get_grad.restype = [ctypes.c_void_p], ctypes.POINTER(ctypes.c_int64)
    api = ctypes.pythonapi
    functions = (
        ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (api.PyList_Size, api.PyList_GetItem, get_grad)
    )
    known = *functions, id(Tensor), id(torch.nn.Parameter), words.index(probe._cdata), get_grad(probe._cdata)[0]
    # Unlike other kernels it keeps the interpreter's lock, so the list cannot change under it.
    kernel = ctypes.cast(compile_kernel(_SOURCE), ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64))

    def scan(params: list[Tensor]) -> list[int]:
        found = array("q", (0,)) * len(params)
        job = array("q", (id(params), len(found), found.buffer_info()[0], *known))
        return found[: kernel(job.buffer_info()[0])].tolist()

    return scan
