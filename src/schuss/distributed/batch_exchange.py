"""Moves a batch of equally shaped tensors to the ranks that process them, and the results back.

Every rank holds its shard of each tensor, in one buffer of shape (count, *shard shape). Rank r
processes `counts[r]` consecutive tensors. Collectives are asynchronous where the sharding allows,
so that a rank can process one batch while another is in transit.
"""

import math
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from schuss.compiler.axis_mapping import ALL_DIMS
from schuss.distributed.work_group import WorkGroup


class BatchExchange:
    """The interface, and the case in which this rank processes its own buffer in place.

    Attributes:
        owned: The positions in the batch of the tensors that this rank processes.
        operand_elements: The number of elements that `finish_gather` returns.
        staging_elements: The size of the `staging` buffer that `start_gather` needs.
        is_collective: Whether other ranks take part.
    """

    is_collective = False

    def __init__(self, count: int, shard_elements: int) -> None:
        self.owned = range(count)
        self.operand_elements = count * shard_elements
        self.staging_elements = 0
        self._pending: list[Any] = []
        self._buffers: list[Tensor] = []

    def start_gather(self, shards: Tensor, staging: Tensor) -> None:
        """Begin to send `shards` to their owners. They must not change until `finish_scatter`."""
        self._buffers = [shards, staging]

    def finish_gather(self) -> Tensor:
        """Return the tensors in `owned`, unsharded and stacked, for an update in place."""
        return self._buffers[0][self.owned.start : self.owned.stop]

    def start_scatter(self) -> None:
        """Begin to send the updated tensors back into the `shards` of all ranks."""

    def finish_scatter(self) -> None:
        """Wait until `shards` holds the results, and release the buffers."""
        self._wait_for_collectives()
        self.release_buffers()

    def release_buffers(self) -> None:
        self._buffers = []
        self._pending = []

    def _wait_for_collectives(self) -> None:
        while self._pending:
            self._pending.pop().wait()


class _CollectiveExchange(BatchExchange):
    is_collective = True

    def __init__(self, work_group: WorkGroup, counts: list[int]) -> None:
        self._work_group = work_group
        self._counts = counts
        self._tensor_elements = math.prod(work_group.shape)
        super().__init__(counts[work_group.rank], self._tensor_elements)
        start = [0, *accumulate(counts)][work_group.rank]
        self.owned = range(start, start + counts[work_group.rank])


class _ReplicaExchange(_CollectiveExchange):
    """Every rank already has whole tensors, so each owner only broadcasts its results."""

    def start_scatter(self) -> None:
        (mesh_group,) = self._work_group.mesh_groups
        for owner, results in enumerate(self._buffers[0].split_with_sizes(self._counts)):
            if results.numel():
                storage = results.as_strided((results.numel(),), (1,)).view(torch.uint8)
                work = dist.broadcast(
                    storage, group=mesh_group.process_group, async_op=True, group_src=owner
                )
                self._pending.append(work)


class _RowShardExchange(_CollectiveExchange):
    """Tensors are sharded along their first dimension: one all-to-all each way, with no padding."""

    def __init__(self, work_group: WorkGroup, counts: list[int]) -> None:
        super().__init__(work_group, counts)
        self.staging_elements = 2 * self.operand_elements
        row_count, *row_shape = work_group.shape
        rows_per_rank = -(-row_count // work_group.size)
        self._shard_elements = [
            min(rows_per_rank, max(0, row_count - rank * rows_per_rank)) * math.prod(row_shape)
            for rank in range(work_group.size)
        ]
        self._shard_splits = [count * self._shard_elements[work_group.rank] for count in counts]
        self._message_splits = [len(self.owned) * size for size in self._shard_elements]

    def start_gather(self, shards: Tensor, staging: Tensor) -> None:
        messages, unsharded = staging.view(2, self.operand_elements)
        self._buffers = [shards.view(-1), messages, unsharded]
        self._start_all_to_all(messages, self._message_splits, shards.view(-1), self._shard_splits)

    def finish_gather(self) -> Tensor:
        self._wait_for_collectives()
        for message, part in self._pair_messages_with_parts():
            part.copy_(message)
        return self._buffers[2].view(len(self.owned), *self._work_group.shape)

    def start_scatter(self) -> None:
        for message, part in self._pair_messages_with_parts():
            message.copy_(part)
        shards, messages, _ = self._buffers
        self._start_all_to_all(shards, self._shard_splits, messages, self._message_splits)

    def _pair_messages_with_parts(self) -> list[tuple[Tensor, Tensor]]:
        """Return each rank's message, with the part of the unsharded tensors that it holds."""
        _, messages, unsharded = self._buffers
        tensors = unsharded.view(len(self.owned), self._tensor_elements)
        parts = tensors.split_with_sizes(self._shard_elements, 1)
        pairs = zip(messages.split_with_sizes(self._message_splits), parts, strict=True)
        return [(message.view(part.shape), part) for message, part in pairs]

    def _start_all_to_all(
        self, received: Tensor, received_splits: list[int], sent: Tensor, sent_splits: list[int]
    ) -> None:
        (mesh_group,) = self._work_group.mesh_groups
        work = dist.all_to_all_single(
            received, sent, received_splits, sent_splits, mesh_group.process_group, async_op=True
        )
        self._pending.append(work)


class _RedistributingExchange(_CollectiveExchange):
    """Any other sharding, through DTensor's synchronous redistribution."""

    def __init__(self, work_group: WorkGroup, counts: list[int]) -> None:
        super().__init__(work_group, counts)
        self.staging_elements = self.operand_elements
        self._owners = [rank for rank, count in enumerate(counts) for _ in range(count)]

    def finish_gather(self) -> Tensor:
        shards, staging = self._buffers
        unsharded = self._buffers[1] = staging.view(len(self.owned), *self._work_group.shape)
        if gathered := self._work_group.gather_to_owners(list(shards), self._owners, ALL_DIMS):
            torch.stack(gathered, out=unsharded)
        return unsharded

    def start_scatter(self) -> None:
        shards, unsharded = self._buffers
        torch.stack(
            self._work_group.scatter_from_owners(list(unsharded), self._owners, ALL_DIMS, shards),
            out=shards,
        )


def create_batch_exchange(
    work_group: WorkGroup | None,
    shard: Tensor,
    count: int,
    *,
    is_stack: bool,
    cost: int,
    loads_by_mesh: dict[Any, list[int]],
) -> BatchExchange:
    """Return the cheapest exchange for `count` tensors like `shard`. All ranks choose alike.

    Args:
        work_group: The ranks that share the work, or None.
        shard: This rank's shard of one tensor.
        count: The number of tensors.
        is_stack: Whether the slices along the first dimension can be processed separately.
        cost: The work for one tensor.
        loads_by_mesh: The work that each rank already has in this step. It is updated.
    """
    if work_group is None:
        return BatchExchange(count, shard.numel())
    mesh = work_group.mesh
    placements = [
        placement for dim, placement in enumerate(work_group.placements) if mesh.size(dim) > 1
    ]
    shard_dims = {placement.dim for placement in placements if not placement.is_replicate()}
    if is_stack and shard_dims == {0}:  # Each matrix is whole on one rank.
        return BatchExchange(count, shard.numel())

    loads = loads_by_mesh.setdefault(mesh, [0] * work_group.size)
    counts = _assign_counts(count, cost, loads)
    if len(placements) == 1 and shard.device.type == mesh.device_type:
        if not shard_dims:
            return _ReplicaExchange(work_group, counts)
        if shard_dims == {0} and not hasattr(placements[0], "split_factor"):
            return _RowShardExchange(work_group, counts)
    return _RedistributingExchange(work_group, counts)


def _assign_counts(count: int, cost: int, loads: list[int]) -> list[int]:
    """Divide `count` tensors evenly, give the remainder to the least loaded, and update `loads`."""
    quotient, remainder = divmod(count, len(loads))
    counts = [quotient] * len(loads)
    for rank in sorted(range(len(loads)), key=loads.__getitem__)[:remainder]:
        counts[rank] += 1
    for rank, rank_count in enumerate(counts):
        loads[rank] += rank_count * cost
    return counts
