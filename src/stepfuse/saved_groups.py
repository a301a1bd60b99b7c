"""Groups as a state dict holds them. torch's distributed checkpoints want every key, with a plain value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from stepfuse.options import dtype_name


def to_saved(group: Mapping[str, Any]) -> dict[str, Any]:
    """A function becomes an empty dict, of which a distributed checkpoint stores and expects nothing."""
    return {
        key: dtype_name(value) if isinstance(value, torch.dtype) else {} if callable(value) else value
        for key, value in group.items()
    }


def from_saved(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A function's key is left out, so that the optimizer keeps its own."""
    return {key: value for key, value in saved.items() if not (isinstance(value, dict) and not value)}
