"""Distributes a weight's extern calls, such as Muon's products or SOAP's eigh, over ranks.

Each weight has an *owner* rank. The owner gathers the unsharded operands, runs the calls, stores
the state that only calls use, and scatters the results that kernels read.
"""

import importlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from schuss._torch_internals import make_dtensor, shift_shard_dim, wait_for_collectives
from schuss.compiler.program import Axes, Shape
from schuss.distributed import sharding
from schuss.state.memory import compute_contiguous_strides

# Stored on state tensors, so that their owner is unchanged if the parameters are reordered.
_OWNER_ATTRIBUTE = "schuss_home"


def _import_dtensor() -> Any:
    return importlib.import_module("torch.distributed.tensor")


@lru_cache(maxsize=8)
def _get_device_mesh(group: Any, device_type: str) -> Any:
    return _import_dtensor().DeviceMesh.from_group(group, device_type)


@dataclass(frozen=True)
class WorkGroup:
    """The ranks that divide a weight's extern calls, with the weight's placements and global shape.

    In its methods, `dims` is a bit mask of the dimensions in which a tensor has the weight's size.
    The tensor has size 1 in the others.
    """

    mesh: Any
    placements: tuple[Any, ...]
    shape: Shape
    weight_device: torch.device

    @classmethod
    def for_parameter(cls, param: Any, *, replicated: bool) -> "WorkGroup | None":
        """Return the group of a DTensor's mesh, or of all ranks if `replicated`, or else None."""
        if sharding.get_mesh_groups(param):
            return cls(param.device_mesh, tuple(param.placements), tuple(param.shape), param.device)
        if not replicated or sharding.is_dtensor(param) or sharding.get_world_size() == 1:
            return None
        mesh = _get_device_mesh(dist.group.WORLD, param.device.type)
        return cls(mesh, (_import_dtensor().Replicate(),), tuple(param.shape), param.device)

    @cached_property
    def size(self) -> int:
        return int(self.mesh.size())

    @cached_property
    def rank(self) -> int:
        return int(np.ravel_multi_index(self.mesh.get_coordinate(), self.mesh.shape))

    @cached_property
    def mesh_groups(self) -> list[sharding.MeshDimGroup]:
        """One group for each dimension of the mesh that has more than one rank."""
        dims = (dim for dim, size in enumerate(self.mesh.shape) if size > 1)
        return [sharding.MeshDimGroup.from_mesh(self.mesh, dim, self.weight_device) for dim in dims]

    def get_owner_rank(self, ordinal: int, state: Iterable[Any]) -> int:
        """Return the owner with which `state` is tagged, or assign one round-robin by `ordinal`."""
        tagged_owners = (
            getattr(tensor, _OWNER_ATTRIBUTE) for tensor in filter(has_owner_tag, state)
        )
        return next(tagged_owners, ordinal) % self.size

    def all_reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is set on any rank. This synchronizes."""
        return bool(self._all_reduce_sum(torch.tensor(float(flag), device="cpu")))

    def get_global_shape(self, dims: Axes) -> Shape:
        """Return the unsharded shape, with size 1 in each dimension outside the bitmask `dims`."""
        return tuple(size if dims >> dim & 1 else 1 for dim, size in enumerate(self.shape))

    def gather_to_owners(
        self, shards: Sequence[Tensor], owners: Sequence[int], dims: Axes
    ) -> list[Tensor]:
        """Return the unsharded tensors that this rank owns, given its shard of every tensor."""
        owned_shards = [
            shard for shard, owner in zip(shards, owners, strict=True) if owner == self.rank
        ]
        if all(placement.is_replicate() for placement in self._get_stack_placements(dims)):
            return owned_shards
        stack_indices, slots_per_rank = _assign_stack_indices(owners)
        stack = shards[0].new_zeros(self.size * slots_per_rank, *shards[0].shape)
        for stack_index, shard in zip(stack_indices, shards, strict=True):
            stack[stack_index] = shard
        gathered = self._redistribute_stack(
            stack, slots_per_rank, dims, self._get_stack_placements(dims), self._owner_placements
        )
        return list(gathered[: len(owned_shards)])

    def scatter_from_owners(
        self, full_tensors: Sequence[Tensor], owners: Sequence[int], dims: Axes, like: Tensor
    ) -> list[Tensor]:
        """Return this rank's shard of every tensor, given the unsharded ones that it owns.

        The shards have the dtype and device of `like`.
        """
        stack_indices, slots_per_rank = _assign_stack_indices(owners)
        stack = like.new_zeros(slots_per_rank, *self.get_global_shape(dims))
        for stack_index, full_tensor in enumerate(full_tensors):
            stack[stack_index] = full_tensor
        shards = self._redistribute_stack(
            stack, slots_per_rank, dims, self._owner_placements, self._get_stack_placements(dims)
        )
        return [shards[stack_index] for stack_index in stack_indices]

    def broadcast_from_owner(self, local_state: Tensor, owner: int, shape: Shape) -> Tensor:
        """Return on every rank the `local_state` of the rank `owner`, which has `shape`."""
        return self._all_reduce_sum(
            local_state if owner == self.rank else local_state.new_zeros(shape)
        )

    def shard_evenly(self, full_tensor: Tensor) -> Tensor:
        """Return `full_tensor` as a DTensor that is sharded along dimension 0 over all ranks."""
        dtensor = _import_dtensor().distribute_tensor(
            full_tensor, self.mesh, self._owner_placements, src_data_rank=None
        )
        local_shard = sharding.get_local_tensor(dtensor).to(full_tensor.device, copy=True)
        return make_dtensor(
            local_shard,
            self.mesh,
            self._owner_placements,
            full_tensor.shape,
            compute_contiguous_strides(full_tensor.shape),
        )

    def _all_reduce_sum(self, tensor: Tensor) -> Tensor:
        for mesh_group in self.mesh_groups:
            (tensor,) = mesh_group.all_reduce([tensor])
        return tensor

    @property
    def _owner_placements(self) -> tuple[Any, ...]:
        return (_import_dtensor().Shard(0),) * self.mesh.ndim  # type: ignore[no-any-return]

    def _get_stack_placements(self, dims: Axes) -> tuple[Any, ...]:
        return tuple(map(shift_shard_dim, sharding.restrict_placements(self.placements, dims)))

    def _redistribute_stack(
        self, stack: Tensor, slots_per_rank: int, dims: Axes, source: Any, target: Any
    ) -> Tensor:
        """Return this rank's part of `stack` after a change of placements to `target`."""
        shape = (self.size * slots_per_rank, *self.get_global_shape(dims))
        dtensor: Any = make_dtensor(
            stack.to(sharding.get_collective_device(self.mesh, self.weight_device)),
            self.mesh,
            source,
            shape,
            compute_contiguous_strides(shape),
        )
        redistributed = dtensor.redistribute(self.mesh, target)
        local_stack: Tensor = wait_for_collectives([sharding.get_local_tensor(redistributed)])[0]
        return local_stack.to(stack.device)


def tag_with_owner(state: Tensor, owner: int) -> Tensor:
    """Return `state`, or an alias of it, that is marked as stored on the rank `owner`."""
    if getattr(state, _OWNER_ATTRIBUTE, None) != owner:
        state = state.detach()
        setattr(state, _OWNER_ATTRIBUTE, owner)
    return state


def has_owner_tag(state: object) -> bool:
    """Return whether `state` is a tensor whose values only its owner rank stores."""
    return hasattr(state, _OWNER_ATTRIBUTE)


def _assign_stack_indices(owners: Sequence[int]) -> tuple[list[int], int]:
    """Return each tensor's index in a stack with equal slots for each rank, and that slot count."""
    slots_per_rank = max(Counter(owners).values())
    used_slots = Counter[int]()
    stack_indices = []
    for owner in owners:
        stack_indices.append(owner * slots_per_rank + used_slots[owner])
        used_slots[owner] += 1
    return stack_indices, slots_per_rank
