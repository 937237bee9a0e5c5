"""DTensor parameters. Kernels run on local shards, and partial results are all-reduced between."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from schuss._torch_internals import (
    get_dtensor_specs,
    get_local_tensors,
    make_dtensor,
    wait_for_collectives,
)
from schuss.compiler.axis_mapping import ALL_DIMS
from schuss.compiler.program import BLOCK_SIZE, Axes, Shape
from schuss.state.memory import compute_contiguous_strides


@dataclass(frozen=True)
class MeshDimGroup:
    """The ranks along one dimension of a device mesh, and the device for their collectives."""

    process_group: Any
    device: torch.device = field(compare=False)

    @classmethod
    def from_mesh(cls, mesh: Any, dim: int, weight_device: torch.device) -> "MeshDimGroup":
        return cls(mesh.get_group(dim), get_collective_device(mesh, weight_device))

    def all_reduce(self, tensors: Sequence[Tensor], *, is_max: bool = False) -> list[Tensor]:
        """Return the sum or the maximum of each tensor over these ranks, using one collective."""
        flat = torch.cat([tensor.reshape(-1).to(self.device) for tensor in tensors])
        dist.all_reduce(
            flat, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM, self.process_group
        )
        pieces = flat.split([tensor.numel() for tensor in tensors])
        return [
            piece.view(tensor.shape).to(tensor.device)
            for piece, tensor in zip(pieces, tensors, strict=True)
        ]


def get_collective_device(mesh: Any, weight_device: torch.device) -> torch.device:
    """Return the weight's device, or the mesh's current device if the weight is offloaded.

    Without `torch.cuda.set_device`, the current device is `cuda:0` on all ranks, which NCCL
    rejects.
    """
    if weight_device.type == mesh.device_type:
        return weight_device
    return torch.device(mesh.device_type)


def _get_dtensor_module() -> Any:
    """Return torch.distributed.tensor, or None if it is not imported and so no DTensor exists."""
    return sys.modules.get("torch.distributed.tensor")


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, getattr(_get_dtensor_module(), "DTensor", ()))


def get_local_tensor(tensor: Any) -> Any:
    return get_local_tensors([tensor])[0]


def _get_mesh_placements(param: Any) -> list[tuple[int, Any]]:
    """Return each mesh dimension with more than one rank, and the placement of `param` on it."""
    if not is_dtensor(param) or param.device_mesh.get_coordinate() is None:
        return []
    return [
        (dim, placement)
        for dim, placement in enumerate(param.placements)
        if param.device_mesh.size(dim) > 1
    ]


def _get_shard_placements(param: Any) -> list[tuple[int, Any]]:
    """Return each mesh dimension that shards `param`, with its placement."""
    placements = _get_mesh_placements(param)
    if any(placement.is_partial() for _, placement in placements):
        raise ValueError(
            f"the weight has a Partial placement (placements={param.placements}). Redistribute it "
            "to Shard or Replicate"
        )
    return [(dim, placement) for dim, placement in placements if not placement.is_replicate()]


def get_mesh_groups(param: Any) -> list[MeshDimGroup]:
    """Return the mesh groups over which `param` is sharded or replicated."""
    return [
        MeshDimGroup.from_mesh(param.device_mesh, dim, param.device)
        for dim, _ in _get_mesh_placements(param)
    ]


def get_shard_dims(param: Any) -> tuple[tuple[MeshDimGroup, int], ...]:
    """Return each mesh group that shards `param`, with the tensor dimension that it shards."""
    return tuple(
        (MeshDimGroup.from_mesh(param.device_mesh, dim, param.device), placement.dim)
        for dim, placement in _get_shard_placements(param)
    )


def has_block_aligned_shards(param: Any) -> bool:
    """Return whether each quantization block of the unsharded `param` lies within one shard."""
    column_placements = [
        (dim, placement) for dim, placement in _get_shard_placements(param) if placement.dim != 0
    ]
    if not column_placements:
        return True
    (dim, placement), *other_placements = column_placements
    is_even = param.shape[1] % param.device_mesh.size(dim) == 0
    local_columns = math.prod(param.shape[1:]) // param.device_mesh.size(dim)
    return (
        not other_placements
        and placement == _get_dtensor_module().Shard(1)
        and is_even
        and local_columns % BLOCK_SIZE == 0
    )


def compute_noise_offset(param: Any) -> int:
    """Return the offset of this rank's shard of `param` in the rounding noise sequence.

    Shards along dimension 0 get the same noise as in a single process. Other shards get disjoint
    ranges, each as long as the largest shard.
    """
    shard_index = 0
    max_shard_shape = list(param.shape)
    for dim, placement in _get_shard_placements(param):
        shard_count = param.device_mesh.size(dim)
        shard_index = shard_index * shard_count + param.device_mesh.get_coordinate()[dim]
        max_shard_shape[placement.dim] = -(-max_shard_shape[placement.dim] // shard_count)
    return int(shard_index * math.prod(max_shard_shape) % 2**31)


# In the next three functions, `dims` is a bit mask of the dimensions in which a tensor is sharded
# like `param`. It is replicated in the others. With `dims == 0` it is not a DTensor.


def restrict_placements(placements: Sequence[Any], dims: Axes) -> tuple[Any, ...]:
    """Return `placements`, with Replicate for each dimension that is not in `dims`."""
    replicate = _get_dtensor_module().Replicate()
    return tuple(
        placement if dims >> getattr(placement, "dim", 0) & 1 else replicate
        for placement in placements
    )


def wrap_shard_like(shard: Tensor, param: Any, shape: Shape, dims: Axes = ALL_DIMS) -> Tensor:
    """Return `shard` as a DTensor of global `shape` that is placed like `param`, if that is one."""
    if not (dims and is_dtensor(param)):
        return shard
    placements = restrict_placements(param.placements, dims)
    return make_dtensor(
        shard, param.device_mesh, placements, shape, compute_contiguous_strides(shape)
    )


def extract_shard_like(tensor: Any, param: Any, dims: Axes = ALL_DIMS) -> Any:
    """Return the local shard of `tensor` that corresponds to this rank's shard of `param`."""
    if not is_dtensor(param):
        if is_dtensor(tensor):
            raise ValueError(
                "the weight is not a DTensor, but its gradient or state is. Convert that with "
                "full_tensor()"
            )
        return tensor
    mesh = param.device_mesh
    placements = restrict_placements(param.placements, dims)
    if not is_dtensor(tensor):
        if not dims:
            return tensor
        tensor = _get_dtensor_module().distribute_tensor(
            tensor, mesh, placements, src_data_rank=None
        )
    elif tensor.placements != placements or tensor.device_mesh != mesh:
        tensor = tensor.redistribute(mesh, placements)
    return wait_for_collectives([get_local_tensor(tensor)])[0]


def get_local_gradients(
    params: Sequence[Any],
    grads: Sequence[Any],
    before_collectives: Callable[[Iterable[MeshDimGroup]], None] | None,
) -> list[Any]:
    """Return each gradient's local shard, redistributed to match its parameter.

    Partial gradients, which tensor parallelism produces, share all-reduces. `before_collectives` is
    first called with the mesh groups involved.
    """
    shards = get_local_tensors(grads)
    partial_indices = defaultdict(list)
    param_specs = get_dtensor_specs(params)
    grad_specs = get_dtensor_specs(grads)
    mismatched_indices = []
    if param_specs != grad_specs:
        mismatched_indices = [
            index
            for index, grad in enumerate(grads)
            if grad is not None and param_specs[index] != grad_specs[index]
        ]
    if before_collectives and mismatched_indices:
        params_by_spec = {
            param_specs[index]: params[index] for index in mismatched_indices if grad_specs[index]
        }
        before_collectives(
            [
                mesh_group
                for param in params_by_spec.values()
                for mesh_group in get_mesh_groups(param)
            ]
        )
    for index in mismatched_indices:
        partial_groups = _get_partial_groups(params[index], grads[index])
        for mesh_group in partial_groups:
            partial_indices[mesh_group, grads[index].dtype].append(index)
        if not partial_groups:
            shards[index] = extract_shard_like(grads[index], params[index])
    shards = wait_for_collectives(shards)
    for (mesh_group, _), indices in partial_indices.items():
        totals = mesh_group.all_reduce([shards[index] for index in indices])
        for index, total in zip(indices, totals, strict=True):
            shards[index] = total
    return shards


def _get_partial_groups(param: Any, grad: Any) -> list[MeshDimGroup]:
    """Return the groups over which summing `grad` gives it the placements of `param`, if any."""
    if not (is_dtensor(param) and is_dtensor(grad) and grad.device_mesh == param.device_mesh):
        return []
    pairs = enumerate(zip(param.placements, grad.placements, strict=True))
    differing = {dim: pair for dim, pair in pairs if pair[0] != pair[1]}
    dtensor = _get_dtensor_module()
    if set(differing.values()) != {(dtensor.Replicate(), dtensor.Partial())}:
        return []
    return [MeshDimGroup.from_mesh(param.device_mesh, dim, param.device) for dim in differing]


def all_reduce_partials(partials: Iterable[tuple[Tensor, str, Sequence[MeshDimGroup]]]) -> None:
    """All-reduce each (tensor, reduction kind, mesh groups) in place, batched by group."""
    tensors_by_collective: dict[tuple[MeshDimGroup, bool], list[Tensor]] = defaultdict(list)
    norms = []
    for partial, kind, mesh_groups in partials:
        if mesh_groups and kind == "norm":
            norms.append(partial.square_())
        for mesh_group in mesh_groups:
            tensors_by_collective[mesh_group, kind == "max"].append(partial)
    for (mesh_group, is_max), tensors in tensors_by_collective.items():
        for partial, total in zip(
            tensors, mesh_group.all_reduce(tensors, is_max=is_max), strict=True
        ):
            partial.copy_(total)
    for squares in norms:
        squares.sqrt_()


def sum_across_shards(
    parts: Sequence[tuple[Tensor, Sequence[MeshDimGroup]]],
    mesh_groups: Sequence[MeshDimGroup],
    all_reduce: Callable[[MeshDimGroup, Sequence[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """Sum each part over the groups that shard it, with one collective for each of `mesh_groups`.

    A replicated part counts once. If it is not finite, it propagates to all ranks, so that all of
    them skip the step.
    """
    sums = [part for part, _ in parts]
    for mesh_group in mesh_groups:
        sharded_flags = [mesh_group in sharding_groups for _, sharding_groups in parts]
        local_terms = [
            0 if is_sharded else value.nan_to_num(0, 0, 0)
            for value, is_sharded in zip(sums, sharded_flags, strict=True)
        ]
        totals = all_reduce(
            mesh_group,
            [value - local_term for value, local_term in zip(sums, local_terms, strict=True)],
        )
        sums = [total + local_term for total, local_term in zip(totals, local_terms, strict=True)]
    return sums
