"""A bucket: the parameters that share one program, bound to a backend's kernel launcher."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from schuss.backends import BackendSelector
from schuss.backends.launcher import (
    Int64Array,
    KernelLauncher,
    is_tensor_constant,
    upload_to_device,
)
from schuss.compiler.program import Axes
from schuss.distributed import sharding
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.runtime.binding.bound_parameter import BoundParameter
from schuss.runtime.extern.batched_calls import BatchedCallRunner
from schuss.runtime.extern.calls import ExternCallRunner
from schuss.runtime.gradients.codec import SCALES_BUFFER, VALUES_BUFFER
from schuss.runtime.guards.guard import ABSENT, IDLE
from schuss.runtime.step_result import BucketMetrics
from schuss.state.keys import GRAD

_GRADIENT_BUFFER_NAMES = {GRAD, VALUES_BUFFER.name, SCALES_BUFFER.name}


class Bucket:
    """Updates the parameters at `indices` of a step plan, all with the same program.

    An *index* identifies a parameter in the plan, and a *position* identifies it in this bucket.
    """

    def __init__(
        self, indices: list[int], bindings: list[BoundParameter], backend_selector: BackendSelector
    ) -> None:
        first_binding = bindings[0]
        self.indices = indices
        self.bindings = list(bindings)
        self.parameters = [binding.parameter for binding in bindings]
        self.program = first_binding.layout.traced.program
        self._finite_checks = first_binding.layout.traced.finite_checks
        self.shard_axes = first_binding.shard_axes
        self.update_order = first_binding.update_order
        kernel_shapes = np.array([binding.kernel_shape for binding in bindings], dtype=np.int64)
        launcher = backend_selector.create_launcher(
            self.program,
            first_binding.weight.device,
            kernel_shapes,
            uses_host_memory=first_binding.uses_host_memory,
        )
        self.launcher = launcher
        self.fallback_reason = backend_selector.get_fallback_reason(self.program, launcher.device)

        self._index_array = np.array(indices, dtype=np.int64)
        self.device_indices = upload_to_device(self._index_array, launcher.device)
        group_indices = [parameter.group_index for parameter in self.parameters]
        self.group_indices, self.group_positions = np.unique(group_indices, return_inverse=True)
        launcher.assign_groups(self.group_positions)
        self.staged_positions = {
            position for position, binding in enumerate(bindings) if not binding.is_in_place
        }
        for name in first_binding.tensors.keys() & self.program.buffers.keys():
            addresses = np.array([binding.addresses[name] for binding in bindings], dtype=np.int64)
            launcher.bind_tensors(name, [binding.tensors[name] for binding in bindings], addresses)
        self._gradient_buffer_names = self.program.buffers.keys() & _GRADIENT_BUFFER_NAMES
        for column, name in enumerate(self.program.host_scalars):
            if is_tensor_constant(name):
                launcher.host_scalars[:, column] = [
                    binding.get_constant_scalar(name) for binding in bindings
                ]

        # The positions that have a gradient, or None if all have one.
        self.gradient_mask: NDArray[np.bool_] | None = None
        self.has_gradients = False
        self.has_idle_parameters = False
        self.extern_runner: ExternCallRunner | None = None  # set only during a step
        self.batched_runners: list[BatchedCallRunner] = []  # set with the execution list
        self._last_configs: Sequence[GroupConfig] = ()
        self._staging_copies: dict[int, dict[str, Tensor]] = {}

    @property
    def static(self) -> StaticConfig:
        return self.bindings[0].layout.static

    def rebind_parameter(self, position: int, binding: BoundParameter) -> None:
        """Replace the binding at `position` with one that has the same `kernel_shape`."""
        self.bindings[position] = binding
        for name in binding.tensors.keys() & self.program.buffers.keys():
            self.launcher.bind_tensor(name, position, binding.tensors[name])
        for column, name in enumerate(self.program.host_scalars):
            if is_tensor_constant(name):
                self.launcher.host_scalars[position, column] = binding.get_constant_scalar(name)
        if binding.is_in_place:
            self.staged_positions.discard(position)
        else:
            self.staged_positions.add(position)

    def update_active_mask(self, statuses: Int64Array) -> None:
        """Select the parameters that kernels update, from the guard's `statuses` for the plan."""
        bucket_statuses = statuses[self._index_array]
        has_gradient = bucket_statuses > ABSENT
        self.launcher.active_mask[:] = has_gradient
        self.gradient_mask = None if has_gradient.all() else has_gradient
        self._idle_mask = bucket_statuses == IDLE
        self.has_gradients = bool(has_gradient.any())
        self.has_idle_parameters = bool(self._idle_mask.any())
        self.metrics = BucketMetrics(
            self.parameters,
            has_gradient,
            self.program.device_scalars,
            self.launcher.device_scalars,
            self._finite_checks,
        )

    def set_step_inputs(
        self, grads: list[Any], addresses: Int64Array, configs: Sequence[GroupConfig]
    ) -> None:
        """Pass this step's gradients, their addresses and the hyperparameters to the launcher."""
        launcher = self.launcher
        if len(grads) > len(self.indices):
            grads = [grads[index] for index in self.indices]
            addresses = addresses[self._index_array]
        if GRAD in self.program.buffers:
            launcher.bind_tensors(GRAD, grads, addresses)
        elif VALUES_BUFFER.name in self.program.buffers:
            launcher.bind_tensors(VALUES_BUFFER.name, grads, addresses)
            for position in launcher.active_mask.nonzero()[0].tolist():
                launcher.bind_tensor(SCALES_BUFFER.name, position, grads[position].scales)
        # A group with a tensor value has a new config in every step.
        if configs is not self._last_configs:
            bucket_configs = list(map(configs.__getitem__, self.group_indices.tolist()))
            copy_host_scalars(launcher, bucket_configs)
            if bucket_configs[0].tensor_scalars:
                copy_tensor_scalars(launcher, bucket_configs, self.group_positions)
            self._last_configs = configs
        if self.program.calls and self.has_gradients:
            self.extern_runner = ExternCallRunner(launcher, self.bindings)

    def copy_to_staging(self) -> None:
        """Copy the tensors that kernels cannot use in place."""
        for position in filter(self.launcher.active_mask.__getitem__, self.staged_positions):
            copies = self.bindings[position].create_staging_copies()
            self._staging_copies[position] = copies
            for name in copies.keys() & self.program.buffers.keys():
                self.launcher.bind_tensor(name, position, copies[name])

    def copy_from_staging(self) -> None:
        """Write the updated staging copies back to the original tensors."""
        for position, copies in self._staging_copies.items():
            self.bindings[position].write_back_copies(copies)

    def run_idle_kernels(self) -> None:
        """Run the kernels for parameters without a gradient. These kernels change no weight."""
        self.launcher.active_mask[:] = self._idle_mask
        try:
            self.copy_to_staging()
            self.launcher.run_kernels(self.program.no_grad_kernel_indices)
        finally:
            self.launcher.active_mask[:] = self.metrics.present

    def release_step_inputs(self) -> None:
        """Drop the references to this step's gradients, staging copies and temporaries."""
        for name in self._gradient_buffer_names:
            self.launcher.release_buffer(name)
        if self.extern_runner:
            self.release_extern_results()
        self.extern_runner = None
        staging_copies = self._staging_copies
        self._staging_copies = {}
        for position in staging_copies:
            self.rebind_parameter(position, self.bindings[position])

    def release_extern_results(self) -> None:
        """Drop the operands and results of this step's extern calls."""
        if self.extern_runner:
            self.extern_runner.release_temporaries()
        for runner in self.batched_runners:
            runner.release_buffers()

    def get_reduction_groups(self, reduced_axes: Axes) -> list[sharding.MeshDimGroup]:
        """Return the rank groups that hold partial results of a reduction over `reduced_axes`."""
        return [ranks for ranks, axis in self.shard_axes if axis & reduced_axes]


def copy_host_scalars(launcher: KernelLauncher, configs: Sequence[GroupConfig]) -> None:
    """Copy the hyperparameters of `configs`, one for each of the launcher's groups, into it."""
    names = launcher.hyperparameter_names
    scalars = [config.scalars[name] for config in configs for name in names]
    launcher.set_group_scalars(np.array(scalars).reshape(len(configs), len(names)))


def copy_tensor_scalars(
    launcher: KernelLauncher, configs: Sequence[GroupConfig], config_indices: Int64Array
) -> None:
    """Copy the tensor-valued hyperparameters into the launcher's device scalars.

    `config_indices` gives the index into `configs` for each of the launcher's tensors.
    """
    device = launcher.device
    for name in configs[0].tensor_scalars:
        if name not in launcher.device_scalars_by_name:
            continue
        tensors = [config.tensor_scalars[name] for config in configs]
        if all(tensor is tensors[0] for tensor in tensors):
            values = upload_to_device(tensors[0].detach().reshape(()), device)
        else:
            scalars = [upload_to_device(tensor.detach().reshape(()), device) for tensor in tensors]
            values = torch.stack(scalars)[upload_to_device(config_indices, device)]
        launcher.device_scalars_by_name[name].copy_(values)


def check_reductions_consistent(buckets: Iterable[Bucket]) -> None:
    """Raise if a rule's global reductions or shared-state updates differ between `buckets`."""
    first_seen: dict[Hashable, object] = {}
    for bucket in buckets:
        rule = bucket.static.rule
        traced = bucket.bindings[0].layout.traced
        totals = [(total.name, total.phase) for total in bucket.program.totals]
        shared_text = traced.shared_state_program and traced.shared_state_program.text
        expected_totals = first_seen.setdefault(rule, totals)
        expected_text = first_seen.setdefault((bucket.static, traced.graph.dtype), shared_text)
        if totals != expected_totals or shared_text != expected_text:
            raise TypeError(
                f"{rule.name}.rule must call schuss.total and compute its shared state alike for "
                "every weight, whatever its shape"
            )
