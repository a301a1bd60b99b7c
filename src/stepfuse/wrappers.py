"""Optimizers that hold other optimizers."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate, Lightning and Opacus; any other optimizer as it is."""
    for name in ("optimizer", "original_optimizer"):
        inner = getattr(optimizer, name, None)
        if isinstance(inner, torch.optim.Optimizer) and inner is not optimizer:
            return unwrap(inner)
    return optimizer


def zero_redundancy_owner() -> Any:
    """The ZeroRedundancyOptimizer that is constructing the caller, if one is.

    It hands its inner optimizer one rank's parameters and says nothing of the others, so the call stack is
    the only way to learn that a global norm needs them too.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    for frame, _ in traceback.walk_stack(sys._getframe()) if module else ():
        if frame.f_globals is module.__dict__ and hasattr(frame.f_locals.get("self"), "process_group"):
            return frame.f_locals["self"]
    return None
