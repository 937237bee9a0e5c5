"""Finds the weights whose memory backward may still read after their gradients are complete.

Autograd orders only the uses of a weight that it differentiates. It may read an alias at any time,
and under saved-tensor hooks, or through `.data`, it does not even check the version counter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from schuss._torch_internals import get_local_tensors, has_own_storage, is_accumulating_gradient
from schuss.backends.storage_aliases import has_external_alias
from schuss.distributed import sharding
from schuss.state import memory


def is_fsdp2_shard(param: Tensor) -> bool:
    """Return whether the model computes with a gathered copy of `param`. Call it in its hook."""
    return sharding.is_dtensor(param) and not is_accumulating_gradient(param)


def find_aliased(params: Sequence[Tensor]) -> list[Tensor]:
    """Return those of `params` whose storage another tensor shares.

    Call it once their gradients are complete. The views that autograd differentiates have been
    freed by then, so they do not count.
    """
    return [
        param
        for param, shard in zip(params, get_local_tensors(params), strict=True)
        if _get_address(shard) and has_external_alias(shard)
    ]


class OverlapCache:
    """Finds the weights that overlap in memory, and searches again only after one has moved."""

    def __init__(self) -> None:
        self._addresses: list[tuple[int, int]] = []
        self._overlapping_ids: set[int] = set()

    def find_overlapping(self, params: Sequence[Tensor]) -> set[int]:
        """Return the ids of the tensors in `params` that overlap another."""
        shards = get_local_tensors(params)
        addresses = list(zip(map(id, params), map(_get_address, shards), strict=True))
        if addresses != self._addresses:
            indices = [index for index, (_, address) in enumerate(addresses) if address]
            clusters = memory.find_overlapping_ranges(
                memory.get_address_ranges([shards[index] for index in indices])
            )
            self._overlapping_ids = {
                id(params[indices[member]]) for cluster in clusters for member in cluster
            }
            self._addresses = addresses
        return self._overlapping_ids


def _get_address(tensor: Tensor) -> int:
    """Return 0 for a tensor without addressable memory."""
    is_addressable = type(tensor) is Parameter or (not is_lazy(tensor) and has_own_storage(tensor))
    return tensor.data_ptr() if is_addressable and tensor.layout is torch.strided else 0
