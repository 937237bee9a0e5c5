"""Verifies what `share_work=True` states: that all ranks hold the same weights and gradients."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from schuss.distributed.sharding import is_dtensor
from schuss.runtime.binding.bound_parameter import BoundParameter


def find_replicated_bindings(bindings: Sequence[BoundParameter]) -> list[BoundParameter]:
    """Return the bindings with a gradient whose extern calls `share_work` distributes."""
    return [
        binding
        for binding in bindings
        if binding.work_group
        and not is_dtensor(binding.parameter.tensor)
        and binding.parameter.tensor.grad is not None
    ]


def check_replicas_are_equal(bindings: Sequence[BoundParameter]) -> None:
    """Raise on all ranks unless they agree on the extrema of each weight and gradient.

    Unlike sums, extrema do not depend on the order of reduction. This waits for the device.
    """
    params = [binding.parameter.tensor for binding in bindings]
    tensors = [tensor for param in params for tensor in (param, param.grad) if tensor is not None]
    checksum = zlib.crc32(repr([_compute_extrema(tensor) for tensor in tensors]).encode())
    bounds = torch.tensor([checksum, -checksum], dtype=torch.float64, device="cpu")
    work_group = bindings[0].work_group
    assert work_group is not None
    for mesh_group in work_group.mesh_groups:
        (bounds,) = mesh_group.all_reduce([bounds], is_max=True)
    if bounds.sum() != 0:  # The largest checksum minus the smallest.
        raise ValueError(
            f"share_work=True requires the same weights and gradients on all {work_group.size} "
            "ranks, but they differ. Run DistributedDataParallel over the default process group, "
            "or leave out share_work"
        )


def _compute_extrema(tensor: Tensor) -> list[float]:
    if tensor.is_meta or tensor.numel() == 0:
        return []
    values = tensor.detach().to_dense()
    return [bound.item() for bound in torch.aminmax(values.real)]
