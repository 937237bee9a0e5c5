"""Strides, storage bounds and address ranges of tensors, which are checked before a kernel runs."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from schuss.backends.launcher import Int64Array, get_address
from schuss.compiler.program import Shape

_MIN_ADDRESS = np.iinfo(np.int64).min  # of addresses, which are signed


def compute_dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Return the strides of a dense tensor whose dimensions are in `order`, outermost first."""
    strides = [0] * len(shape)
    size = 1
    for dim in reversed(order):
        strides[dim] = size
        size *= max(shape[dim], 1)
    return tuple(strides)


def compute_contiguous_strides(shape: Shape, channels_last: bool = False) -> Shape:
    dims = list(range(len(shape)))
    return compute_dense_strides(shape, [0, *dims[2:], 1] if channels_last else dims)


def are_strides_equivalent(shape: Shape, first: Shape, second: Shape) -> bool:
    """Return whether two sets of strides give the same offset for every element of `shape`."""
    if first == second or 0 in shape:
        return True
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def has_strides(tensor: Tensor, strides: Shape) -> bool:
    """Return whether `tensor` has `strides`, and no lazy negation or conjugation."""
    has_lazy_flag = tensor.is_neg() or tensor.is_conj()
    return not has_lazy_flag and are_strides_equivalent(tensor.shape, tensor.stride(), strides)


def copy_with_strides(tensor: Tensor, strides: Shape) -> Tensor:
    """Return a copy of `tensor` with `strides`. It is a `torch.Tensor`, and never a subclass."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    copy.copy_(tensor)
    return copy


def compute_span_bytes(tensor: Tensor) -> int:
    """Return the number of bytes from the first element of `tensor` to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def has_valid_storage(tensor: Tensor) -> bool:
    """Return whether the storage covers `tensor`. Offloading code may shrink or free it."""
    size = compute_span_bytes(tensor)
    storage = tensor.untyped_storage()
    fits = tensor.storage_offset() * tensor.itemsize + size <= storage.nbytes()
    return not size or (bool(fits) and (tensor.is_meta or tensor.data_ptr() != 0))


def has_internal_overlap(shape: Shape, strides: Shape) -> bool:
    """Return whether two elements of a tensor with `shape` and `strides` share an address."""
    covered = 1
    for stride, size in sorted((s, n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < covered and 0 not in shape:  # The dimensions interleave: count the offsets.
            offsets = sum(np.ix_(*(np.arange(n) * s for n, s in zip(shape, strides, strict=True))))
            return np.unique(offsets).size < np.size(offsets)
        covered += stride * (size - 1)
    return False


def get_address_ranges(tensors: Sequence[Tensor]) -> Int64Array:
    """Return an array with the start and the exclusive end address of each tensor."""
    ranges = np.zeros((len(tensors), 2), dtype=np.int64)
    for row, tensor in zip(ranges, tensors, strict=True):
        if tensor.device.type in ("cpu", "cuda", "xpu"):
            start = get_address(tensor)
        else:  # a handle and an offset, not an address
            handle = tensor.untyped_storage().data_ptr()
            start = (handle << 32) % 2**62 + tensor.data_ptr() - handle
        row[:] = start, start + (compute_span_bytes(tensor) if tensor.data_ptr() else 0)
    return ranges


def find_overlapping_ranges(ranges: Int64Array) -> list[list[int]]:
    """Return the indices of each cluster of `ranges` that overlap, directly or transitively."""
    nonempty = np.flatnonzero(ranges[:, 1] > ranges[:, 0])
    order = nonempty[np.argsort(ranges[nonempty, 0], kind="stable")]
    starts_cluster = ranges[order[1:], 0] >= np.maximum.accumulate(ranges[order, 1])[:-1]
    if starts_cluster.all():
        return []
    clusters = np.split(order, np.flatnonzero(starts_cluster) + 1)
    return [sorted(cluster.tolist()) for cluster in clusters if len(cluster) > 1]


class AddressRangeSet:
    """A union of address ranges.

    `starts` is sorted, and `ends[n]` is the highest end address among the first `n` ranges.
    """

    def __init__(self, ranges: Int64Array) -> None:
        ranges = ranges[ranges[:, 1] > ranges[:, 0]]
        ranges = ranges[np.argsort(ranges[:, 0])]
        self.starts = ranges[:, 0].copy()
        self.ends = np.concatenate([[_MIN_ADDRESS], np.maximum.accumulate(ranges[:, 1])])

    def intersects(self, starts: Int64Array, ends: Int64Array) -> NDArray[np.bool_]:
        """Return whether each range `[starts[i], ends[i])` overlaps the set."""
        highest_ends = self.ends[np.searchsorted(self.starts, ends)]
        intersects: NDArray[np.bool_] = np.logical_and(highest_ends > starts, ends > starts)
        return intersects
