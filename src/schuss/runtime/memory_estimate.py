"""Predicts the memory of a step, by binding the parameters to state on the meta device.

The layouts, state tensors, buckets and workspace come from the code that a step runs. Only the
launcher differs: it compiles and runs nothing.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from schuss._torch_internals import has_own_storage
from schuss.backends import BackendSelector
from schuss.backends.host_memory import is_host_tensor, is_offloaded
from schuss.backends.launcher import Int64Array, KernelLauncher, compute_extents
from schuss.compiler.program import Program
from schuss.distributed import sharding
from schuss.lowering.config import GroupConfig
from schuss.runtime.binding.bound_parameter import BoundParameter, get_work_group, select_layout
from schuss.runtime.binding.bucket import Bucket
from schuss.runtime.binding.bucket_assignment import partition_bindings
from schuss.runtime.binding.state_builder import StateBuilder
from schuss.runtime.binding.state_converter import StateConverter
from schuss.runtime.extern.operations import ExternOperationBuilder
from schuss.runtime.parameters import ParameterInfo
from schuss.state.keys import STEP, get_storage_keys

DeviceBytes = Counter[torch.device]
"""A number of bytes for each device."""

HOST_DEVICE = torch.device("cpu")
_META_DEVICE = torch.device("meta")


class _DryRunLauncher(KernelLauncher):
    """Has the tables of a launcher for `device`, with its scratch tensors on the meta device."""

    backend = "dry run"

    def __init__(self, program: Program, device: torch.device, sizes: Int64Array) -> None:
        super().__init__(program, _META_DEVICE, sizes)
        self.device = device

    def run_kernels(self, kernel_indices: range) -> None:
        """Do nothing, since meta tensors have no values."""


class _DryRunSelector(BackendSelector):
    def create_launcher(
        self,
        program: Program,
        device: torch.device,
        sizes: Int64Array,
        *,
        uses_host_memory: bool = False,
    ) -> KernelLauncher:
        return _DryRunLauncher(program, device, sizes)


_DRY_RUN_SELECTOR = _DryRunSelector("auto")


def count_local_bytes(tensor: Tensor) -> int:
    """Return the bytes of this rank's shard of `tensor`, which may be sparse."""
    local = sharding.get_local_tensor(tensor)
    if local.is_sparse:
        coalesced = local.detach().coalesce()
        return int(coalesced.indices().nbytes + coalesced.values().nbytes)
    return int(local.numel() * local.itemsize)


def count_tensor_bytes(values: Iterable[object], device: torch.device | None = None) -> DeviceBytes:
    """Return the local bytes of the tensors among `values`, by the device that stores them.

    `device`, if given, replaces the device of all tensors that are not in host memory.
    """
    byte_counts = DeviceBytes()
    for value in values:
        if isinstance(value, Tensor):
            local = sharding.get_local_tensor(value)
            is_plain = local.layout == torch.strided and has_own_storage(local)
            is_on_host = is_plain and is_host_tensor(local)
            memory_device = HOST_DEVICE if is_on_host else device or local.device
            byte_counts[memory_device] += count_local_bytes(local)
    return byte_counts


def create_meta_binding(
    parameter: ParameterInfo, config: GroupConfig, entry: Mapping[str, Any]
) -> BoundParameter:
    """Return the binding that the next step would create from `entry`, with meta state tensors."""
    tensor = parameter.tensor
    weight = sharding.get_local_tensor(tensor)
    layout = select_layout(parameter, config, entry, None)
    work_group = get_work_group(tensor, layout)
    owner_rank = (
        work_group.get_owner_rank(parameter.shape_ordinal, entry.values()) if work_group else 0
    )
    meta_weight = torch.empty(weight.shape, dtype=weight.dtype, device=_META_DEVICE)
    state_device = "cpu" if is_offloaded(config.static.state_device, weight.device) else None
    converter = StateConverter(tensor, meta_weight, _DRY_RUN_SELECTOR, state_device)
    with _META_DEVICE, torch.no_grad():  # A state's `initial` function may allocate.
        builder = StateBuilder(converter, layout, {}, config.scalars)
        state = builder.build_state(work_group, owner_rank)
    if layout.has_step_count:  # Its dtype depends on the weight's real device.
        state[STEP] = state[STEP].to(layout.spec.count_dtype)
    return BoundParameter(
        parameter, weight, layout, state, converter.allocator, work_group, owner_rank
    )


def estimate_state_bytes(binding: BoundParameter, entry: Mapping[str, Any]) -> DeviceBytes:
    """Return the size of the state after the next step, given the current `entry`."""
    replaced_keys = set(binding.entry).union(*map(get_storage_keys, binding.layout.state_formats))
    retained_bytes = count_tensor_bytes(entry[key] for key in entry.keys() - replaced_keys)
    return retained_bytes + count_tensor_bytes(binding.entry.values(), binding.weight.device)


def estimate_workspace_bytes(bindings: Iterable[BoundParameter]) -> tuple[DeviceBytes, DeviceBytes]:
    """Return the memory that kernels keep between steps, and the further peak during a step."""
    bindings_by_index = dict(enumerate(bindings))
    buckets = [
        Bucket(indices, [bindings_by_index[index] for index in indices], _DRY_RUN_SELECTOR)
        for indices in partition_bindings(bindings_by_index).values()
    ]
    persistent_bytes = DeviceBytes()
    temporary_bytes = ExternOperationBuilder(buckets).workspace.count_bytes()
    for bucket in buckets:
        launcher = bucket.launcher
        tables = launcher.device_scalars, *launcher.scratch.values()
        persistent_bytes[launcher.device] += sum(table.nbytes for table in tables)
        for position in bucket.staged_positions:  # The weight and its gradient are both copied.
            weight = bucket.bindings[position].weight
            temporary_bytes[launcher.device] += 2 * count_local_bytes(weight)
        if bucket.program.calls and not bucket.program.is_streamable:
            temporary_bytes[launcher.device] += _count_retained_results(bucket)
    return persistent_bytes, temporary_bytes


def _count_retained_results(bucket: Bucket) -> int:
    """Return the bytes of extern calls' results that are kept until the step's first store."""
    program = bucket.program
    last_kernels = (program.kernels[index] for index in program.phases[-1][-1].kernel_indices)
    loaded_names = frozenset().union(*(kernel.loads for kernel in last_kernels))
    result_names = {call.name for call in program.calls if not call.stacked}
    spill_names = {name for name in program.buffers if name.startswith("spill.")}
    byte_count = 0
    for name in loaded_names & (result_names | spill_names).difference(program.scratch):
        buffer = program.buffers[name]
        element_counts = compute_extents(bucket.launcher.sizes, buffer.axes).prod(axis=1)
        byte_count += int(element_counts.sum()) * buffer.dtype.itemsize
    for binding in bucket.bindings:
        byte_count += sum(binding.tensors[name].nbytes for name in program.side_stores)
    return byte_count
