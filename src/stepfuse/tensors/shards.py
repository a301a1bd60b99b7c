"""DTensors, and their local parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def is_dtensor(tensor: object) -> bool:
    # Importing DTensor is slow, and anyone who has one has done it.
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def is_flattened_shard(param: Tensor) -> bool:
    """The original FSDP hands out plain tensors that are pieces of parameters, and marks them so."""
    return hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")


def local(tensor: Any) -> Any:
    part = getattr(tensor, "_local_tensor", tensor)
    return part if type(part) is Tensor or not hasattr(part, "trigger_wait") else part.trigger_wait()


def placed_like(tensor: Any, param: Any) -> Any:
    """A DTensor gradient with its parameter's placements. Tensor parallelism leaves some as partial sums."""
    own, wanted = getattr(tensor, "_spec", None), getattr(param, "_spec", None)
    if own is not None and wanted is not None and own.placements != wanted.placements:
        return tensor.redistribute(placements=param.placements)
    return tensor


class Sharding(NamedTuple):
    """How a whole tensor of `shape` lies on a mesh."""

    mesh: DeviceMesh
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Any) -> Sharding | None:
        return (
            Sharding(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape)) if is_dtensor(tensor) else None
        )

    @property
    def split_dims(self) -> list[int | None]:
        """For each dimension of the mesh, the tensor dimension that it splits."""
        return [getattr(placement, "dim", None) for placement in self.placements]

    def reshaped(self, shape: Sequence[int]) -> Sharding:
        """The same for a tensor of per-row, per-column or per-block values."""
        whole = self.replicated(tuple(shape))
        placements = tuple(
            placement if dim is None or shape[dim] == self.shape[dim] else whole.placements[0]
            for placement, dim in zip(self.placements, self.split_dims, strict=True)
        )
        return whole._replace(placements=placements)

    def replicated(self, shape: tuple[int, ...]) -> Sharding:
        from torch.distributed.tensor import Replicate

        return Sharding(self.mesh, (Replicate(),) * self.mesh.ndim, shape)

    def wrap(self, part: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        stride = torch.empty(self.shape, device="meta").stride()
        whole = DTensor.from_local(part, self.mesh, self.placements, shape=torch.Size(self.shape), stride=stride)
        whole._local_tensor = part  # from_local moves offloaded parts to the mesh's device
        return whole

    def part_of(self, whole: Any) -> Tensor:
        """This rank's part of a DTensor or of a plain tensor that every rank has."""
        from torch.distributed.tensor import distribute_tensor

        if is_dtensor(whole) and whole.device_mesh == self.mesh:
            same = tuple(whole.placements) == self.placements
            return local(whole if same else whole.redistribute(placements=self.placements))
        plain = whole.full_tensor() if is_dtensor(whole) else whole
        return local(distribute_tensor(plain.detach(), self.mesh, self.placements, src_data_rank=None))

    def _stacked(self, length: int) -> Sharding:
        from torch.distributed.tensor import Shard

        def one_further(placement: Any) -> Any:
            if hasattr(placement, "split_factor"):
                return type(placement)(placement.dim + 1, split_factor=placement.split_factor)
            return Shard(placement.dim + 1) if placement.is_shard() else placement

        return Sharding(self.mesh, tuple(map(one_further, self.placements)), (length, *self.shape))

    def map_whole(
        self, function: Callable[..., Sequence[Tensor | None]], stacks: Sequence[Tensor], are_parts: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """Apply `function` to stacks of whole tensors. Each rank does its share.

        Stacks are given and returned as this rank's parts, or else in full. A result of None stands for its argument.
        """
        from torch.distributed.tensor import Shard

        pairs = zip(stacks, are_parts, strict=True)
        given = [self._stacked(len(each)) if is_part else self.replicated(tuple(each.shape)) for each, is_part in pairs]
        shares = [each._replace(placements=(Shard(0),) * self.mesh.ndim) for each in given]
        mine = [
            share.part_of(own.wrap(stack.to(self.mesh.device_type)))
            for stack, own, share in zip(stacks, given, shares, strict=True)
        ]
        # Ranks may differ in what they leave unchanged, and must all make the same collectives.
        return [
            own.part_of(share.wrap((old if new is None else new).contiguous())).to(stacks[0].device).contiguous()
            for old, new, own, share in zip(mine, function(*mine), given, shares, strict=True)
        ]
