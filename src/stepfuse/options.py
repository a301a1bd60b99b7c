"""The options that every optimizer takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypedDict

import torch

from stepfuse.storage.choice import MASTER_BITS, STATE_DTYPES


class Options(TypedDict, total=False):
    """What stepfuse adds to every constructor.

    Args:
        max_grad_norm: clip the gradients of all groups to this 2-norm, and skip a step whose norm is not finite.
        ema_decay: keep an exponential average of the weights; see `ema_weights`.
        ema_warmup: limit the average's decay to (1 + t) / (10 + t) at its t-th update.
        caution: move only the weights whose step agrees with their gradient, and those further to make up for it.
        cautious_decay: apply decoupled weight decay only where the step does not oppose it.
        state_dtype: store state as float32, bfloat16 or int8, given as a dtype or by name.
        master_bits: for 16-bit parameters, how many bits of each weight to keep: 32, 24 or 16.
        process_group: the ranks among which the plain tensors are divided, for sums over all tensors.
    """

    max_grad_norm: float | None
    ema_decay: float | None
    ema_warmup: bool
    caution: bool
    cautious_decay: bool
    state_dtype: str | torch.dtype | None
    master_bits: int
    process_group: Any


class OptionsAfterForeach(Options, total=False):
    """With torch's flags, for a constructor that writes out only `foreach`.

    Args:
        maximize: ascend the gradient.
        differentiable: let autograd follow the step, on torch's operations.
        capturable: keep state of the groups on the GPU, as a CUDA graph needs. Most rules have none, and ignore it.
        fused: take GradScaler's scale and verdict in the step, which saves a pass and a wait for the device.
    """

    maximize: bool
    differentiable: bool
    capturable: bool
    fused: bool | None


class FlagsAndOptions(OptionsAfterForeach, total=False):
    """For a constructor that writes out none of torch's flags.

    Args:
        foreach: accepted as in torch; it changes nothing.
    """

    foreach: bool | None


# The keys that a group may lack, with the values that they then have.
OPTIONS = {"max_grad_norm": None, "ema_decay": None, "ema_warmup": False, "state_dtype": None, "master_bits": 32}
OPTIONS |= {"caution": False, "cautious_decay": False}
FLAGS = {"maximize": False, "differentiable": False, "foreach": None, "capturable": False, "fused": None}
# Those of them that a step reads.
COMMON = {**OPTIONS, "maximize": False, "differentiable": False}
_SAME_IN_ALL_GROUPS = ("max_grad_norm", "differentiable")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(value: str | torch.dtype | None) -> torch.dtype | None:
    """The dtype that a value of `state_dtype` stands for."""
    dtype = vars(torch).get(value.removeprefix("torch."), value) if isinstance(value, str) else value
    if dtype not in STATE_DTYPES:
        names = ", ".join(dtype_name(each) for each in STATE_DTYPES if each)
        raise ValueError(f"state_dtype must be None, or one of {names} as a dtype or a name, not {value!r}")
    return dtype


def check_options(group: Mapping[str, Any]) -> None:
    max_norm, decay = group.get("max_grad_norm"), group.get("ema_decay")
    if max_norm is not None and not (isinstance(max_norm, Real) and 0 < float(max_norm) <= math.inf):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {max_norm!r}")
    if decay is not None and not (
        isinstance(decay, torch.Tensor) or (isinstance(decay, Real) and 0 <= float(decay) <= 1)
    ):
        raise ValueError(f"ema_decay must be between 0 and 1, or None, not {decay!r}")
    for key in ("ema_warmup", "caution", "cautious_decay"):
        if group.get(key, False) not in (False, True):
            raise ValueError(f"{key} must be True or False, not {group[key]!r}")
    if group.get("master_bits", OPTIONS["master_bits"]) not in MASTER_BITS:
        raise ValueError(f"master_bits must be one of {', '.join(map(str, MASTER_BITS))}, not {group['master_bits']!r}")
    dtype_of(group.get("state_dtype"))


def check_agreement(groups: Sequence[Mapping[str, Any]]) -> None:
    for key in _SAME_IN_ALL_GROUPS:
        values = {group.get(key, COMMON[key]) for group in groups}
        if len(values) > 1:
            raise ValueError(f"{key} applies to all groups at once, but they differ: {', '.join(map(str, values))}")
