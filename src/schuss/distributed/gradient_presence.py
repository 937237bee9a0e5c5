"""Checks that all ranks have gradients for the same parameters, in a step that has collectives.

Otherwise the collectives would hang or sum unrelated tensors. So each mesh group begins the step
with an all-reduce of fixed size. It carries the bits of a hash of which gradients are present, and
has slots for the step's global reductions, which then need no separate collective.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter, is_

import torch
import torch.distributed as dist
from torch import Tensor

from schuss.backends.launcher import upload_to_device
from schuss.backends.transfer import HostCopyQueue, is_capturing, is_host_readable
from schuss.distributed.sharding import MeshDimGroup, get_mesh_groups

_HASH_BITS = 32
_REDUCTION_SLOTS = 32  # For global reductions, in addition to one norm for each parameter.
_get_grad = attrgetter("grad")


@dataclass
class _PresenceHash:
    """The payload that this rank contributes to one mesh group's check."""

    params: Sequence[Tensor]
    missing_mask: bytes | None = None  # Which `params` had no gradient when `payload` was built.
    payload: Tensor = field(init=False)  # Zeros for global reductions, then the hash bits.
    expected_sum: Sequence[float] = ()  # The all-reduced hash bits, if all ranks agree.


class GradientPresenceCheck:
    """Runs one optimizer's check in each of `mesh_groups`, once in every step.

    With `has_global_reductions`, each group's hash covers all `params`. Otherwise it covers only
    those that are distributed over that group.
    """

    def __init__(
        self,
        params: Sequence[Tensor] = (),
        mesh_groups: Iterable[MeshDimGroup] = (),
        has_global_reductions: bool = False,
    ) -> None:
        self._params = params
        self._has_global_reductions = has_global_reductions
        self._reduction_capacity = (len(params) + _REDUCTION_SLOTS) * has_global_reductions
        self._pending_hash_sums = HostCopyQueue[Sequence[float]]()
        self.presence_hashes: dict[MeshDimGroup, _PresenceHash] = {}
        self.pending_groups: list[MeshDimGroup] = []  # Not yet checked in this step.
        self.has_failed = False
        self._register_groups(mesh_groups)

    def begin_step(self) -> None:
        """Mark every group as unchecked, and raise if an earlier step's deferred check failed.

        A captured step is not checked, because each replay has the same gradients.
        """
        self.pending_groups = [] if is_capturing() else list(self.presence_hashes)
        for hash_sum, expected_sum in self._pending_hash_sums.pop_completed():
            if hash_sum != expected_sum:
                self._raise_mismatch()

    def check_pending_groups(self, new_groups: Iterable[MeshDimGroup] = ()) -> None:
        """Check the groups that this step has not checked yet, after registering `new_groups`."""
        if new_groups:
            self._register_groups(new_groups)
        while self.pending_groups:
            self._all_reduce_with_hash(())

    def all_reduce(self, mesh_group: MeshDimGroup, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return each tensor's sum over `mesh_group`, fused with its check if the tensors fit."""
        if (
            self.pending_groups[:1] == [mesh_group]
            and sum(map(Tensor.numel, tensors)) <= self._reduction_capacity
        ):
            return self._all_reduce_with_hash(tensors)
        self.check_pending_groups()
        return mesh_group.all_reduce(tensors)

    def _register_groups(self, mesh_groups: Iterable[MeshDimGroup]) -> None:
        for mesh_group in mesh_groups:
            if (
                mesh_group in self.presence_hashes
                or dist.get_backend(mesh_group.process_group) == "fake"
            ):
                continue
            params: Sequence[Tensor] = [
                param for param in self._params if mesh_group in get_mesh_groups(param)
            ]
            # Under `share_work` the parameters are not DTensors, so none has a mesh group.
            if self._has_global_reductions or not params:
                params = self._params
            self.presence_hashes[mesh_group] = _PresenceHash(params)
            if not is_capturing():
                self.pending_groups.append(mesh_group)

    def _all_reduce_with_hash(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Check the next pending group, and return the sums of `tensors` over it.

        A mismatch can only begin on a rank whose mask has changed. So that rank synchronizes, and
        the others read the result in a later step.
        """
        mesh_group = self.pending_groups.pop(0)
        presence_hash = self.presence_hashes[mesh_group]
        missing_mask = bytes(map(is_, map(_get_grad, presence_hash.params), repeat(None)))
        is_mask_changed = missing_mask != presence_hash.missing_mask
        if is_mask_changed:
            bits = [zlib.crc32(missing_mask) >> bit & 1 for bit in range(_HASH_BITS)]
            payload = torch.tensor(
                [0] * self._reduction_capacity + bits, dtype=torch.float64, device="cpu"
            )
            presence_hash.missing_mask = missing_mask
            presence_hash.payload = upload_to_device(payload, mesh_group.device)
            presence_hash.expected_sum = [bit * mesh_group.process_group.size() for bit in bits]
        used_slots = sum(map(Tensor.numel, tensors))
        *sums, reduced_payload = mesh_group.all_reduce(
            [*tensors, presence_hash.payload[used_slots:]]
        )
        if not (is_mask_changed or is_host_readable(reduced_payload)):
            self._pending_hash_sums.start_copy(
                reduced_payload[-_HASH_BITS:], presence_hash.expected_sum
            )
        elif reduced_payload[-_HASH_BITS:].tolist() != presence_hash.expected_sum:
            # The remaining groups may agree internally, so NaNs make their check fail too.
            for pending_group in self.pending_groups:
                size = (self._reduction_capacity + _HASH_BITS,)
                pending_group.all_reduce(
                    [torch.full(size, math.nan, dtype=torch.float64, device="cpu")]
                )
            self._raise_mismatch()
        return sums

    def _raise_mismatch(self) -> None:
        self.has_failed = True
        self.pending_groups = []
        raise RuntimeError(
            "the ranks differ in which parameters have a gradient. Where one rank has none for a "
            "parameter and others do, give it a gradient of zeros"
        )
