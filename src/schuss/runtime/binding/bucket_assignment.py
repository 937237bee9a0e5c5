"""Partitions the bound parameters into buckets, each of which runs one program on one device."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import batched

from schuss.backends import BackendSelector
from schuss.runtime.binding.binding_set import BindingSet
from schuss.runtime.binding.bound_parameter import BoundParameter
from schuss.runtime.binding.bucket import Bucket, check_reductions_consistent
from schuss.runtime.guards.guard import ABSENT

_CPU_CHUNK_ELEMENTS = 2**22
_ACCELERATOR_CHUNK_ELEMENTS = 2**28
_MULTI_BUFFER_DIVISOR = 8  # for chunks that have staging buffers or several float32 temporaries


def assign_buckets(
    bindings: BindingSet, old_buckets: Mapping[Hashable, Bucket], backend_selector: BackendSelector
) -> dict[Hashable, Bucket]:
    """Return buckets whose kernel tables hold the current addresses of all `bindings`."""
    buckets = {
        key: _update_or_create_bucket(bindings, indices, old_buckets.get(key), backend_selector)
        for key, indices in partition_bindings(bindings.by_index).items()
    }
    check_reductions_consistent(buckets.values())
    return buckets


def partition_bindings(bindings: Mapping[int, BoundParameter]) -> dict[Hashable, list[int]]:
    """Return the indices of the `bindings` in each bucket, by a key that identifies the bucket."""
    indices_by_key: dict[Hashable, list[int]] = defaultdict(list)
    for index, binding in sorted(bindings.items()):
        indices_by_key[binding.layout.program_key, binding.placement_key].append(index)
    chunks: dict[Hashable, list[int]] = {}
    for key, indices in indices_by_key.items():
        chunk_size = _get_chunk_size(bindings[indices[0]]) or len(indices)
        for chunk_index, chunk in enumerate(batched(indices, chunk_size)):
            chunks[key, chunk_index] = list(chunk)
    return chunks


def _get_chunk_size(binding: BoundParameter) -> int | None:
    """Return the most weights like `binding` in one bucket, or None if there is no limit.

    All ranks compute the same size, and it is a multiple of the number that share the work.
    """
    layout = binding.layout
    program = layout.traced.program
    if not program.is_streamable:
        return None
    max_elements = _CPU_CHUNK_ELEMENTS if binding.weight.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    if binding.work_group or not all(call.stacked for call in program.calls):
        max_elements //= _MULTI_BUFFER_DIVISOR
    element_count = sum(map(math.prod, (layout.spec.shape, *layout.custom_state_shapes.values())))
    rank_count = binding.work_group.size if binding.work_group else 1
    return rank_count * max(1, max_elements // max(element_count, 1))


def _update_or_create_bucket(
    bindings: BindingSet,
    indices: list[int],
    old_bucket: Bucket | None,
    backend_selector: BackendSelector,
) -> Bucket:
    """Reuse `old_bucket` if its parameters and their sizes are unchanged."""
    members = [bindings.by_index[index] for index in indices]
    if old_bucket and old_bucket.indices == indices:
        old_sizes = [binding.kernel_shape for binding in old_bucket.bindings]
        if old_sizes == [binding.kernel_shape for binding in members]:
            for position, binding in enumerate(members):
                if binding is not old_bucket.bindings[position]:
                    old_bucket.rebind_parameter(position, binding)
            return old_bucket

    for index in indices:
        if bindings.guard.statuses[index] == ABSENT:
            # The new table gets this parameter's addresses, which the guard has not checked.
            bindings.guard.discard_snapshot(index)
    return Bucket(indices, members, backend_selector)
