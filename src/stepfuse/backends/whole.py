"""The stages that torch computes: functions of whole tensors, on stacks of those that are alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.backends.runner import Member
from stepfuse.graph.hyperparameters import read_number
from stepfuse.graph.nodes import Node
from stepfuse.tensors.forks import usable_threads


def stackable(members: Sequence[Member]) -> list[list[int]]:
    """The members that can share a call, by their index."""
    alike = defaultdict(list)
    for at, member in enumerate(members):
        alike[member.shape, member.sharding, member.group].append(at)
    return list(alike.values())


def apply_whole(value: Node, stack: Tensor, member: Member, settings: Sequence[Mapping[str, Any]]) -> Tensor:
    """The results of a `whole` node for a stack of its arguments, which it may overwrite. `member` is one of them."""

    def function(wholes: Tensor) -> Tensor:
        result = value.attr(wholes, *(read_number(settings[member.group], each) for each in value.args[1:]))
        if result.shape != wholes.shape or result.device != wholes.device:
            raise ValueError(
                f"the function given to ops.whole must keep the shape {tuple(wholes.shape)} and the device"
            )
        return result.to(wholes.dtype)

    with torch._C._DisableAutocast(), usable_threads():
        return (member.sharding.map_whole(function, stack) if member.sharding else function(stack)).contiguous()
