"""Prepares and runs the update of a fixed list of parameters.

Kernels access tensors through raw addresses. They are safe because of one invariant, which holds
from the return of `prepare_step` until `release_step_inputs`:

    For every parameter that has work in this step, each address in its bucket's kernel table is
    that of a live, dense tensor with the dtype, size and strides that the program expects, and
    no memory that a launch writes overlaps any other tensor of that launch.

`prepare_step` restores it in four stages. A steady step runs only the first.

1. The guard compares each parameter with its snapshot (`BindingSet.compute_statuses`).
2. Stale parameters are bound again, which increases `BindingSet.dirty_level`.
3. At the level ALIASING, overlaps are resolved (`resolve_aliasing`).
4. At the level BUCKETS, the kernel tables get the new addresses (`assign_buckets`).

A stage lowers `dirty_level` only when it has finished, so after an exception it runs again.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schuss._torch_internals import clear_autocast_cache
from schuss.backends import BackendSelector
from schuss.backends.launcher import Int64Array
from schuss.backends.transfer import CaptureError, is_capturing
from schuss.distributed import sharding
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.options.grad_dtype import GradDtype
from schuss.runtime.binding.aliasing import clone_aliased_gradients, resolve_aliasing
from schuss.runtime.binding.binding_set import BindingSet, DirtyLevel
from schuss.runtime.binding.bucket import Bucket
from schuss.runtime.binding.bucket_assignment import assign_buckets
from schuss.runtime.execution_list import ExecutionList, build_execution_list
from schuss.runtime.global_reducer import GlobalReducer
from schuss.runtime.gradients.quantized_gradient import unwrap_gradient
from schuss.runtime.guards.guard import ABSENT, IDLE, IDLE_AND_STALE, READY, STALE
from schuss.runtime.parameters import OptimizerState, ParameterInfo
from schuss.runtime.step_result import BucketMetrics, StepResult

Gradients = Mapping[int, Tensor | None]
"""The gradients of a subset of parameters, by `id(param)`. None means a step without a gradient."""

_get_grad = attrgetter("grad")


class StepPlan:
    """Everything that is cached between steps for one list of parameters."""

    def __init__(
        self,
        parameters: Sequence[ParameterInfo],
        static_configs: Sequence[StaticConfig],
        backend_selector: BackendSelector,
        step_result: StepResult,
    ) -> None:
        self.parameters = parameters
        self.bindings = BindingSet(parameters, backend_selector)
        self._backend_selector = backend_selector
        self._step_result = step_result

        # Derived from the bindings.
        self.buckets: dict[Hashable, Bucket] = {}
        self.global_reducer = GlobalReducer(len(parameters), torch.device("cpu"), ())

        # Derived from the buckets and the statuses, which `_execution_key` identifies.
        self.execution_list = ExecutionList()
        self.active_buckets: list[Bucket] = []
        self.bucket_metrics: list[BucketMetrics] = []
        self._updated_tensors: list[Tensor] = []
        self._has_extern_calls = False
        self._execution_key: object = None

        # The current step's gradients, and the indices of those that are copies.
        self.grads: list[Any] = []
        self.copied_gradient_indices: set[int] = set()
        self.reconfigure(static_configs)

    def reconfigure(self, static_configs: Sequence[StaticConfig]) -> bool:
        """Apply the groups' static arguments, and return whether any binding was dropped."""
        self._steady_statuses = b""  # The last statuses, if they needed no rebinding or copy.
        self._may_have_quantized_grads = any(
            static.get_option(GradDtype) for static in static_configs
        )
        return self.bindings.reconfigure(static_configs)

    def prepare_step(
        self,
        configs: Sequence[GroupConfig],
        state: OptimizerState,
        gradient_subset: Gradients | None = None,
    ) -> None:
        """Bind this step's tensors, or raise on invalid input. No weight or state changes.

        On return, the invariant in this file's docstring holds.
        With `gradient_subset`, the step covers just those parameters, and `.grad` is not read.
        """
        bindings = self.bindings
        tensors = bindings.tensors
        if gradient_subset is None:
            grads = list(map(_get_grad, tensors))
            excluded = None
        else:
            grads = list(map(gradient_subset.get, map(id, tensors)))
            excluded = [id(tensor) not in gradient_subset for tensor in tensors]
        if self._may_have_quantized_grads:
            grads = list(map(unwrap_gradient, tensors, grads))
        if bindings.has_dtensors:
            check_ranks = (
                self._step_result.presence_check.check_pending_groups
                if gradient_subset is None
                else None
            )
            grads = sharding.get_local_gradients(tensors, grads, check_ranks)
        self.grads = grads
        self.copied_gradient_indices = set()

        statuses = bindings.compute_statuses(state, grads, configs, excluded)
        if statuses.tobytes() != self._steady_statuses:
            self._apply_status_changes(statuses, configs)
        for bucket in self.active_buckets:
            bucket.set_step_inputs(grads, bindings.guard.addresses, configs)
        if self._has_extern_calls:
            self.execution_list.workspace.allocate()

    def run_update(self, state: OptimizerState) -> None:
        """Write the weights and state, and commit new state. Kernels skip a non-finite step."""
        try:
            for operation in self.execution_list.update_operations:
                operation.run()
        except Exception:
            # An extern call may raise on a NaN, which is harmless in a skipped step.
            if not self._step_result.is_skipped(wait=not is_capturing()):
                raise
        if self._step_result.is_skipped():
            return  # If that is known without synchronizing, a skipped step creates no state.
        if self.bindings.uncommitted_indices:
            self.commit_state(state)
        # Kernels bypass autograd, and a graph that was built earlier must see the new version.
        torch.autograd.graph.increment_version(self._updated_tensors)
        if self.bindings.has_dtensors:
            torch.autograd.graph.increment_version(
                list(map(sharding.get_local_tensor, self._updated_tensors))
            )
        clear_autocast_cache()

    def commit_state(self, state: OptimizerState) -> None:
        """Move the state that this step created or converted into `state`."""
        self.bindings.commit_state(state, self.grads)

    def release_step_inputs(self) -> None:
        """Drop every reference to this step's gradients and temporary copies."""
        self.grads = []
        if self._has_extern_calls:
            self.execution_list.workspace.release()
        for bucket in self.active_buckets:
            bucket.release_step_inputs()

    def _apply_status_changes(self, statuses: Int64Array, configs: Sequence[GroupConfig]) -> None:
        """Rebind changed parameters, and rebuild the buckets and execution list if outdated."""
        self._steady_statuses = b""
        unready_indices = np.flatnonzero(statuses > READY).tolist()
        with torch.inference_mode(False), torch.no_grad():  # State must outlive inference mode.
            for index in np.flatnonzero(statuses == IDLE_AND_STALE).tolist():
                self.bindings.bind_parameter(index, configs)
                statuses[index] = IDLE
            self._rebind_parameters(unready_indices, statuses, configs)
            if self.bindings.dirty_level >= DirtyLevel.BUCKETS:
                self._rebuild_buckets()

        needs_copies = {bucket: bool(bucket.staged_positions) for bucket in self.buckets.values()}
        execution_key = statuses.tobytes(), needs_copies
        if execution_key != self._execution_key:
            self._rebuild_execution_list(statuses)
        self._execution_key = execution_key
        if not unready_indices:
            self._steady_statuses = statuses.tobytes()

    def _rebind_parameters(
        self, indices: list[int], statuses: Int64Array, configs: Sequence[GroupConfig]
    ) -> None:
        """Bind the stale parameters at `indices`, and copy gradients that kernels cannot read."""
        bindings = self.bindings
        grads = self.grads
        original_grads = list(grads)
        for index in indices:
            grad = grads[index]
            parameter = self.parameters[index]
            if is_capturing() and grad.layout != torch.strided:
                raise CaptureError(f"{parameter} has a sparse gradient")
            if statuses[index] == STALE or not bindings.by_index[index].accepts_gradient_format(
                grad
            ):
                bindings.bind_parameter(index, configs, grad)
            config = configs[parameter.group_index]
            binding, grads[index] = bindings.by_index[index].bind_gradient(grad, config)
            bindings.set_binding(index, binding)

        if bindings.dirty_level >= DirtyLevel.ALIASING:
            resolve_aliasing(bindings)
            indices = np.flatnonzero(statuses > ABSENT).tolist()  # Any gradient may now overlap.
        if indices:
            clone_aliased_gradients(bindings, grads, indices)
        for index in indices:
            if grads[index] is original_grads[index]:
                if statuses[index] > READY:  # Later steps can expect this gradient layout.
                    bindings.uncommitted_indices.append(index)
            elif bindings.by_index[index].sparse_rows is None:
                self.copied_gradient_indices.add(index)

    def _rebuild_buckets(self) -> None:
        """Assign the bindings to buckets, and choose the device and ranks for global reductions."""
        bindings = self.bindings
        buckets = assign_buckets(bindings, self.buckets, self._backend_selector)
        bound_indices = sorted(bindings.by_index) if bindings.has_dtensors else []
        mesh_groups = dict.fromkeys(
            group
            for index in bound_indices
            for group in sharding.get_mesh_groups(bindings.tensors[index])
        )
        # Global reductions run on an accelerator if there is one: a copy from it would synchronize.
        devices = (bucket.launcher.device for bucket in buckets.values())
        device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self.global_reducer = GlobalReducer(len(self.parameters), device, list(mesh_groups))
        self.buckets = buckets
        bindings.dirty_level = DirtyLevel.CLEAN

    def _rebuild_execution_list(self, statuses: Int64Array) -> None:
        """Select the buckets that have work under `statuses`, and order their operations."""
        buckets = self.buckets.values()
        for bucket in buckets:
            bucket.update_active_mask(statuses)
        self.active_buckets = [
            bucket for bucket in buckets if bucket.has_gradients or bucket.has_idle_parameters
        ]
        self.bucket_metrics = [
            bucket.metrics for bucket in self.active_buckets if bucket.has_gradients
        ]
        self.execution_list = build_execution_list(
            self.active_buckets, self.global_reducer, self._step_result
        )
        self._has_extern_calls = any(bucket.program.calls for bucket in self.active_buckets)
        self._updated_tensors = list(compress(self.bindings.tensors, (statuses > ABSENT).tolist()))


def has_parameter_state(state: OptimizerState) -> bool:
    """Return whether any parameter has state. Users may store other keys in `state` too."""
    return any(entry for key, entry in state.items() if isinstance(key, Tensor))
