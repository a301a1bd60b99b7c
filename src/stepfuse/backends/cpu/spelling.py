"""torch's dtypes in a CPU kernel's text."""

from __future__ import annotations

import torch

from stepfuse.backends.printer import type_name

_HALVES = (torch.bfloat16, torch.float16)


def carrier(dtype: torch.dtype) -> str:
    return "int16" if dtype in _HALVES else "boolean" if dtype is torch.bool else type_name(dtype)


def conversion(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if source is target:
        return value
    if source in _HALVES:
        return conversion(f"from_{type_name(source)}({value})", torch.float32, target)
    if target in _HALVES:
        return f"to_{type_name(target)}({conversion(value, source, torch.float32)})"
    return f"convert({value}, {carrier(target)})"
