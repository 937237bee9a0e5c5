"""Detects, before each step, any change to the tensors whose addresses are in kernel tables."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schuss._torch_internals import get_local_tensors
from schuss.backends.launcher import Int64Array, get_address
from schuss.backends.transfer import is_accelerator
from schuss.runtime.binding.step_counter import EXACT_FLOAT32_STEPS
from schuss.state.memory import AddressRangeSet, get_address_ranges, has_valid_storage

# The status of a parameter. Those above ABSENT have a gradient.
IDLE_AND_STALE = -2  # As STALE, but without a gradient. Needs `checks_without_gradient`.
IDLE = -1  # Unchanged, and without a gradient. Needs `checks_without_gradient`.
ABSENT = 0  # No gradient, and nothing was checked.
READY = 1  # Unchanged, and kernels can read the gradient in place.
NEEDS_COPY = 2  # Unchanged, but the gradient must be validated, and may need a copy.
STALE = 3  # The weight or state differs from the snapshot, and must be bound again.


class Guard(ABC):
    """Keeps a snapshot of each parameter, and checks that its recorded addresses are still valid.

    - The state dict must be the same object, and hold the same keys and values.
    - The weight and state tensors must be the same objects, with the same storage and metadata.
    - A step count on the CPU must be an integer within `get_valid_count_range`.
    - The gradient may be a new tensor. It must have the same metadata and enough storage, and must
      not overlap `written_ranges`.
    """

    def __init__(self, parameter_count: int, *, has_dtensors: bool) -> None:
        self.statuses = np.zeros(parameter_count, dtype=np.int64)
        self.addresses = np.zeros(parameter_count, dtype=np.int64)  # of the READY gradients
        # 1 for each parameter that is checked even if it has no gradient.
        self.checks_without_gradient = np.zeros(parameter_count, dtype=np.int64)
        self.written_ranges = AddressRangeSet(get_address_ranges([]))
        self._has_dtensors = has_dtensors
        self._guarded_tensors: list[Sequence[Tensor]] = [()] * parameter_count
        self._tensor_offsets = np.zeros(parameter_count + 1, dtype=np.int64)
        self._flat_tensors: list[Tensor] | None = None
        # Snapshots compare objects by address, so keep them alive to prevent reuse of an address.
        self._retained: list[object] = [None] * parameter_count

    def check_snapshots(self, entries: list[Any], grads: list[Any]) -> Int64Array:
        """Compare each parameter's state dict and gradient with its snapshot. Return `statuses`."""
        if self._flat_tensors is None:
            self._flat_tensors = list(chain.from_iterable(self._guarded_tensors))
            self._tensor_offsets[1:] = np.cumsum(list(map(len, self._guarded_tensors)))
        tensors = self._flat_tensors
        if self._has_dtensors:
            tensors = get_local_tensors(tensors)
        self._check_snapshots(entries, tensors, grads)
        return self.statuses

    def record_snapshot(
        self, index: int, entry: Any, tensors: list[Tensor], count: Tensor | None, grad: Tensor
    ) -> None:
        """Record the state dict `entry` and the `tensors` of the parameter at `index`.

        `count` is the step counter among `tensors`, if there is one. Later gradients must have the
        metadata of `grad`.
        """
        local_tensors = get_local_tensors(tensors)
        self._guarded_tensors[index] = tensors
        self._flat_tensors = None
        items = list((entry or {}).items())
        types = [type(tensor) for tensor in (*local_tensors, grad)]
        self._retained[index] = entry, items, local_tensors, types
        cpu_count = None if count is None or is_accelerator(count.device) else count
        self._record_snapshot(index, entry, local_tensors, cpu_count, grad)

    def discard_snapshot(self, index: int) -> None:
        """Discard the snapshot at `index`, so that the next check reports it as STALE."""
        self._guarded_tensors[index] = ()
        self._retained[index] = None
        self._flat_tensors = None

    @abstractmethod
    def _record_snapshot(
        self, index: int, entry: Any, tensors: list[Tensor], count: Tensor | None, grad: Tensor
    ) -> None:
        """Store the snapshot at `index`, given local tensors and a `count` only on the CPU."""

    @abstractmethod
    def _check_snapshots(self, entries: list[Any], tensors: list[Tensor], grads: list[Any]) -> None:
        """Fill `statuses` and `addresses`. `tensors` is split by `_tensor_offsets`."""


def get_valid_count_range(dtype: torch.dtype) -> tuple[int, int]:
    """Return the half-open range of step counts that need no rebinding in a counter of `dtype`."""
    return (1, EXACT_FLOAT32_STEPS) if dtype == torch.float32 else (EXACT_FLOAT32_STEPS, 2**53)


class PythonGuard(Guard):
    """The reference implementation of the checks, used where `NativeGuard` cannot run."""

    def __init__(self, parameter_count: int, *, has_dtensors: bool) -> None:
        super().__init__(parameter_count, has_dtensors=has_dtensors)
        self._snapshots: dict[int, tuple[object, Tensor | None, object]] = {}

    def _record_snapshot(
        self, index: int, entry: Any, tensors: list[Tensor], count: Tensor | None, grad: Tensor
    ) -> None:
        self._snapshots[index] = _take_snapshot(entry, tensors), count, _get_tensor_metadata(grad)

    def _check_snapshots(self, entries: list[Any], tensors: list[Tensor], grads: list[Any]) -> None:
        for index, (entry, grad) in enumerate(zip(entries, grads, strict=True)):
            guarded = tensors[self._tensor_offsets[index] : self._tensor_offsets[index + 1]]
            if grad is None and not self.checks_without_gradient[index]:
                self.statuses[index] = ABSENT
            elif self._is_unchanged(index, entry, guarded):
                self.statuses[index] = IDLE if grad is None else self._check_gradient(index, grad)
            else:
                self.statuses[index] = IDLE_AND_STALE if grad is None else STALE

    def _is_unchanged(self, index: int, entry: Any, tensors: list[Tensor]) -> bool:
        if not tensors:
            return False
        snapshot, count, _ = self._snapshots[index]
        if _take_snapshot(entry, tensors) != snapshot:
            return False
        if count is None:
            return True
        min_count, count_limit = get_valid_count_range(count.dtype)
        return min_count <= float(count) < count_limit and float(count).is_integer()

    def _check_gradient(self, index: int, grad: Tensor) -> int:
        """Return READY and record the address of `grad` if it is usable, and else NEEDS_COPY."""
        expected_metadata = self._snapshots[index][2]
        if (
            _get_tensor_metadata(grad) != expected_metadata
            or not has_valid_storage(grad)
            or self.written_ranges.intersects(*get_address_ranges([grad]).T)
        ):
            return NEEDS_COPY
        self.addresses[index] = get_address(grad)
        return READY


def _take_snapshot(entry: Any, tensors: list[Tensor]) -> object:
    """Return a comparable record of the identities in `entry` and the storage of `tensors`."""
    item_ids = None
    if isinstance(entry, dict):
        item_ids = [(id(key), id(value)) for key, value in entry.items()]
    tensor_records = []
    for tensor in tensors:
        metadata = _get_tensor_metadata(tensor)
        tensor_records.append((id(tensor), metadata, metadata and _get_storage_location(tensor)))
    return id(entry), item_ids, tensor_records


def _get_tensor_metadata(tensor: Tensor) -> object:
    """Return all that determines how a kernel reads `tensor`, or None if it is not strided."""
    if tensor.layout != torch.strided:
        return None
    lazy_flags = tensor.is_neg(), tensor.is_conj()
    return type(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), lazy_flags


def _get_storage_location(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.untyped_storage().nbytes(), tensor.storage_offset()
