"""How a hyperparameter or a shared number reaches a kernel: by value from the host, by address from the device."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from stepfuse.backends.runner import Number

# In the order of the branches of `library.number_at`.
ADDRESSED_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_float_bytes, _int_of_bytes = struct.Struct("d").pack, struct.Struct("q").unpack


def bits_and_reference(number: Number, device: torch.device, held: list[Tensor]) -> tuple[int, int]:
    """A float64's bits and 0, or else 0 and a reference: an address and a dtype. `held` keeps that address in use."""
    if type(number) is not float and isinstance(number, Tensor):
        if number.device == device and type(number) in (Tensor, torch.nn.Parameter):
            held.append(number if number.dtype in ADDRESSED_DTYPES else number.double())
            return 0, held[-1].data_ptr() * len(ADDRESSED_DTYPES) + ADDRESSED_DTYPES.index(held[-1].dtype)
        number = number.item()
    return _int_of_bytes(_float_bytes(number))[0], 0
