"""Finds weights that were replaced in training mode, for an average that is implicit in them.

The state of such an algorithm would pull replaced weights back to the old ones. A version counter
shows that a weight was written, and a sample of its values tells a replacement from an edit that is
part of training. A step in which nothing was written never waits for the device.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from schuss._torch_internals import get_local_tensors, get_version_counters
from schuss.backends.launcher import Int64Array
from schuss.backends.storage_aliases import register_cached_alias
from schuss.runtime.parameters import OptimizerState

_SAMPLE_SIZE = 64
_ROUNDING_TOLERANCE = 1e-6  # Relative to a sample's largest magnitude.
_LARGE_CHANGE = 0.5  # Relative to the norm of the samples.


class _Write(IntEnum):
    """The most general kind of write to the weights between two steps."""

    NONE = auto()
    PROJECTION = auto()  # A clamp, a mask, or a write that changed no sampled element.
    EDIT = auto()


class _SampleReader:
    """Reads the samples of the weights that share a device and a dtype into one vector.

    Args:
        views: The sample of each weight, by its index in `WeightSamples.params`.
    """

    def __init__(self, views: dict[int, Tensor]) -> None:
        self.indices = list(views)
        self.sizes = list(map(len, views.values()))
        self._views = list(views.values())  # They keep the memory at the addresses below alive.
        self._offsets: Int64Array | None = None  # In elements, from `_start_address`.
        if all(view.is_cpu and view.data_ptr() % view.itemsize == 0 for view in self._views):
            itemsize = self._views[0].itemsize
            addresses = np.concatenate(list(map(_compute_element_addresses, self._views)))
            self._start_address = int(addresses.min())
            self._memory_type = ctypes.c_byte * (
                int(addresses.max()) + itemsize - self._start_address
            )
            self._offsets = (addresses - self._start_address) // itemsize

    def read_values(self) -> Tensor:
        """Return the concatenated samples. On a CPU, one gather replaces a copy for each view."""
        if self._offsets is None:
            return torch.cat(self._views)
        # This range may have unmapped gaps. As a tensor, a user's dispatch mode could read them.
        memory = self._memory_type.from_address(self._start_address)
        dtype = self._views[0].dtype
        bits = np.frombuffer(memory, f"i{dtype.itemsize}").take(self._offsets)
        return torch.from_numpy(bits).view(dtype)


@dataclass(frozen=True)
class WeightSamples:
    """Values of each weight after the optimizer last wrote it. Immutable, so `find_lr` can undo."""

    params: list[Tensor]
    addresses: list[int]
    readers: list[_SampleReader]
    values: list[Tensor]  # From each of `readers`.
    versions: list[int]
    current_write: _Write  # Since the last step.
    previous_write: _Write  # Between the last step and the one before it.

    @classmethod
    def from_state(
        cls, state: OptimizerState, key: str, previous: Self | None, *, after_step: bool
    ) -> Self:
        """Sample the weights that have the state `key`."""
        params = [param for param, entry in state.items() if type(entry) is dict and key in entry]
        shards = get_local_tensors(params)
        addresses = list(map(Tensor.data_ptr, shards))
        is_cached = previous is not None and previous.addresses == addresses
        readers = previous.readers if previous and is_cached else _create_readers(shards)
        # Before a step has been observed, assume a loop that edits its weights after every step.
        previous_write = _Write.EDIT
        current_write = _Write.NONE
        if previous is not None and previous.params:
            previous_write = previous.current_write if after_step else previous.previous_write
            current_write = _Write.NONE if after_step else previous.current_write
        return cls(
            params=params,
            addresses=addresses,
            readers=readers,
            values=[reader.read_values() for reader in readers],
            versions=get_version_counters(params),
            current_write=current_write,
            previous_write=previous_write,
        )

    def find_written(self) -> set[int]:
        """Return the indices of the weights whose version counter has advanced."""
        versions = get_version_counters(self.params)
        if versions == self.versions:
            return set()
        return {index for index, version in enumerate(versions) if version != self.versions[index]}

    def classify_writes(self, written: set[int]) -> tuple[list[Tensor], Self]:
        """Return the replaced weights among `written`, and these samples with the edit recorded.

        A mask or a clamp is part of training. So is a small change that follows every step, such
        as a normalization, and a norm constraint, which shrinks other elements in each step.
        """
        pairs = list(self._read_pairs(written))
        if all(_is_projection(old, new) for old, new in pairs):
            return [], replace(self, current_write=max(self.current_write, _Write.PROJECTION))
        old_values, new_values = map(torch.cat, zip(*pairs, strict=True))
        is_small = (new_values - old_values).norm() < _LARGE_CHANGE * old_values.norm()
        is_repeated_edit = is_small and self.previous_write is _Write.EDIT
        is_constraint = self.previous_write is not _Write.NONE and _shrinks(old_values, new_values)
        replaced = [] if is_repeated_edit or is_constraint else sorted(written)
        return [self.params[index] for index in replaced], replace(self, current_write=_Write.EDIT)

    def _read_pairs(self, indices: set[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the old and the current sample of each of these weights, on the host."""
        for reader, values in zip(self.readers, self.values, strict=True):
            sizes = reader.sizes
            shards = get_local_tensors([self.params[index] for index in reader.indices])
            current = list(map(_get_sample, shards))
            if sizes != list(map(len, current)):  # A resize, after which the user sets the state.
                continue
            old_samples = values.cpu().double().split(sizes)
            new_samples = torch.cat(current).cpu().double().split(sizes)
            for index, old, new in zip(reader.indices, old_samples, new_samples, strict=True):
                if index in indices:
                    yield old, new


def _create_readers(shards: list[Tensor]) -> list[_SampleReader]:
    batches: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for index, shard in enumerate(shards):
        if shard.data_ptr():  # It is 0 for empty and meta tensors, and for wrapper subclasses.
            batches[shard.device, shard.dtype][index] = register_cached_alias(_get_sample(shard))
    return list(map(_SampleReader, batches.values()))


def _compute_element_addresses(view: Tensor) -> Int64Array:
    """Return the address of each element of the 1-D tensor `view`."""
    return view.data_ptr() + view.itemsize * view.stride(0) * np.arange(len(view))


def _get_sample(shard: Tensor) -> Tensor:
    """Return a 1-D view of some of the elements of `shard`."""
    values = shard.detach().real
    if values.is_contiguous():
        line = values.view(-1)
    else:
        longest_dim = max(range(values.ndim), key=values.size)
        line = values.movedim(longest_dim, -1)[(0,) * (values.ndim - 1)]
    return line[:: len(line) // _SAMPLE_SIZE | 1]  # An odd stride visits different columns.


def _is_projection(old: Tensor, new: Tensor) -> bool:
    """Return whether every element is unchanged, was set to 0, or was clamped to a bound."""
    is_unchanged = (new - old).abs() <= _ROUNDING_TOLERANCE * old.abs().max()
    is_clamped = ((new == new.max()) & (old > new)) | ((new == new.min()) & (old < new))
    return bool((is_unchanged | is_clamped | (new == 0)).all())


def _shrinks(old: Tensor, new: Tensor) -> bool:
    """Return whether every element of `new` lies between 0 and that of `old`."""
    return bool((new * (old - new) >= 0).all())
