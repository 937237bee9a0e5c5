"""Finds the mesh groups in which a step may run collectives, whichever gradients are present."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from schuss.distributed import sharding
from schuss.distributed.gradient_presence import GradientPresenceCheck
from schuss.lowering.config import StaticConfig
from schuss.lowering.layout import Layout
from schuss.options.share_work import ShareWork
from schuss.runtime.binding.bound_parameter import get_work_group, try_infer_layout
from schuss.runtime.parameters import ParameterInfo


def create_presence_check(
    parameters: Iterable[ParameterInfo], static_configs: Sequence[StaticConfig]
) -> GradientPresenceCheck:
    """Return a check that covers every mesh group in which `parameters` may need a collective."""
    if sharding.get_world_size() == 1:
        return GradientPresenceCheck()
    tensors = []
    mesh_groups: dict[sharding.MeshDimGroup, None] = {}  # An ordered set.
    has_global_reductions = False
    for parameter in parameters:
        tensor = parameter.tensor
        static = static_configs[parameter.group_index]
        tensors.append(tensor)
        is_distributed = sharding.is_dtensor(tensor) or static.get_option(ShareWork)
        if is_distributed and (layout := try_infer_layout(tensor, static)):
            mesh_groups |= dict.fromkeys(_get_collective_groups(tensor, layout))
            if layout.traced.program.totals and sharding.get_mesh_groups(tensor):
                has_global_reductions = True
    return GradientPresenceCheck(tensors, mesh_groups, has_global_reductions)


def _get_collective_groups(tensor: Tensor, layout: Layout) -> list[sharding.MeshDimGroup]:
    """Return the mesh groups across which updating `tensor` runs a collective."""
    program = layout.traced.program
    if work_group := get_work_group(tensor, layout):
        return work_group.mesh_groups
    if program.totals:
        return sharding.get_mesh_groups(tensor)
    reduced_axes = 0
    for kernel in program.kernels:
        for reduction in kernel.reductions:
            reduced_axes |= reduction.reduced_axes
    reduced_dims = layout.get_dim_mask(reduced_axes)
    return [group for group, dim in sharding.get_shard_dims(tensor) if reduced_dims >> dim & 1]
