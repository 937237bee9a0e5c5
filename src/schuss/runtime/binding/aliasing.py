"""Ensures that no kernel writes memory that another thread of the same launch reads or writes."""

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from schuss.backends.launcher import Int64Array, get_address
from schuss.distributed import sharding
from schuss.runtime.binding.binding_set import BindingSet, DirtyLevel
from schuss.runtime.guards.guard import ABSENT
from schuss.state import memory
from schuss.state.keys import WEIGHT


def resolve_aliasing(bindings: BindingSet) -> None:
    """Clone state tensors that overlap, and update overlapping weights in sequence, as torch does.

    This lowers `bindings.dirty_level` from ALIASING to BUCKETS.
    """
    overlapping_indices = {index for cluster in _find_overlaps(bindings) for index, _ in cluster}
    for index in overlapping_indices:
        if bindings.guard.statuses[index] == ABSENT:  # the guard has not checked its addresses
            bindings.drop_binding(index)

    update_orders: dict[int, int] = {}
    for cluster in _find_overlaps(bindings):
        weight_indices = [index for index, key in cluster if key == WEIGHT]
        update_orders |= {index: order for order, index in enumerate(weight_indices)}
        for index, key in cluster:
            if key != WEIGHT:
                binding = bindings.by_index[index]
                entry = binding.entry | {key: binding.allocator.clone_tensor(binding.entry[key])}
                bindings.set_binding_with_new_state(index, replace(binding, entry=entry))

    for index, binding in bindings.by_index.items():
        update_order = update_orders.get(index, 0)
        if binding.update_order != update_order:
            if sharding.is_dtensor(bindings.tensors[index]):
                raise ValueError(f"{binding.parameter} shares its shard with another weight")
            bindings.set_binding(index, replace(binding, update_order=update_order))
    bindings.guard.written_ranges = memory.AddressRangeSet(_get_address_ranges(bindings))
    bindings.dirty_level = DirtyLevel.BUCKETS


def clone_aliased_gradients(bindings: BindingSet, grads: list[Any], indices: list[int]) -> None:
    """Clone the `grads` at `indices` that overlap a weight or state, and record their addresses."""
    guard = bindings.guard
    address_ranges = memory.get_address_ranges([grads[index] for index in indices])
    for index in compress(indices, guard.written_ranges.intersects(*address_ranges.T)):
        grads[index] = grads[index].clone()
    guard.addresses[indices] = [get_address(grads[index]) for index in indices]


def _get_address_ranges(bindings: BindingSet) -> Int64Array:
    """Return the range of every bound weight and state tensor, in the order of the parameters."""
    ranges = (bindings.by_index[index].address_ranges for index in sorted(bindings.by_index))
    return np.concatenate([memory.get_address_ranges([]), *ranges])


def _find_overlaps(bindings: BindingSet) -> list[list[tuple[int, str]]]:
    """Return each cluster of tensors that share memory, as (parameter index, state key) pairs."""
    clusters = memory.find_overlapping_ranges(_get_address_ranges(bindings))
    if not clusters:
        return []
    by_index = bindings.by_index
    tensor_ids = [(index, key) for index in sorted(by_index) for key in by_index[index].tensors]
    return [[tensor_ids[position] for position in cluster] for cluster in clusters]
