"""Tensors that outlast a step must not be made in inference mode, or no later step could write to them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch

_NOTHING = nullcontext()


def lasting_tensors() -> AbstractContextManager[object]:
    """Leaving inference mode also turns gradients on, and its guard outlives an interrupt, so only where needed."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING
