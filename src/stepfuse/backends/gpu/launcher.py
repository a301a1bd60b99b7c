"""Compiling and launching kernels, and copying their tables to the device. None of it waits for the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

WARP_SIZE = 64 if torch.version.hip else 32

# A CUDA graph uses a step's memory for as long as it lives, and nothing says when that ends.
_captured: list[object] = []


def compiler_options(
    threads: int, warp_size: int = WARP_SIZE, is_rocm: bool = bool(torch.version.hip)
) -> dict[str, Any]:
    options = {"num_warps": max(threads // warp_size, 1), "enable_fp_fusion": True}
    # By default, NVIDIA's roots and floors take a subnormal number for zero.
    return options if is_rocm else options | {"enable_reflect_ftz": False}


def on_device(device: torch.device) -> torch.cuda.device:
    """Triton compiles for the current device and launches there. CPU tensors are its interpreter's."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


class Kernel:
    """A Triton function, compiled and loaded. It takes int64 arguments, and then its constants.

    No argument selects the code, so a launch skips Triton's look-up.
    """

    def __init__(self, device: torch.device, function: Any, threads: int, *constants: int) -> None:
        self.name, self._constants = function.fn.__name__, constants
        arguments = [0] * (len(function.arg_names) - len(constants))
        with on_device(device):  # an empty grid runs nothing
            compiled = function[(0,)](*arguments, *constants, **compiler_options(threads))
        self._compiled = compiled or function  # the interpreter compiles nothing

    def launch(self, programs: int, sharers: int, *arguments: int) -> None:
        """Run a grid of `programs` by `sharers`."""
        self._compiled[programs, sharers, 1](*arguments, *self._constants)


def upload(host: Tensor, device: torch.device, pointed_to: object = None, into: Tensor | None = None) -> Tensor:
    """The copy is asynchronous, so its source is a pinned buffer that is never written again."""
    if device.type == "cuda":
        host = host.pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _captured.append((host, pointed_to))
    return host.to(device, non_blocking=True, copy=True) if into is None else into.copy_(host, non_blocking=True)
