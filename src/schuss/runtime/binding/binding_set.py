"""The bound parameters of a step plan, and the guard that detects when a binding is stale."""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schuss._warnings import emit_warning
from schuss.backends import BackendSelector
from schuss.backends.launcher import Int64Array
from schuss.backends.transfer import CaptureError, is_capturing
from schuss.distributed import sharding
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.lowering.layout import Layout
from schuss.runtime.binding.bound_parameter import BoundParameter, create_binding, try_update_layout
from schuss.runtime.binding.step_counter import has_placeholder_copies
from schuss.runtime.guards.guard import (
    ABSENT,
    IDLE_AND_STALE,
    NEEDS_COPY,
    READY,
    Guard,
    PythonGuard,
)
from schuss.runtime.parameters import OptimizerState, ParameterInfo
from schuss.state.keys import STEP


class DirtyLevel(IntEnum):
    """The earliest stage whose result is out of date. Each level implies those below it."""

    CLEAN = 0
    BUCKETS = 1  # A binding was replaced or dropped, so kernel tables may hold old addresses.
    ALIASING = 2  # A binding has new tensors, which may overlap others.


class BindingSet:
    """Holds a binding for each parameter that has had work, by the parameter's index in the plan.

    A binding changes only through the methods below, and each of them increases `dirty_level`.
    The guard has a snapshot only of a binding whose state is in `optimizer.state`. Any other
    binding is reported as STALE, so a step that raised before `commit_state` is bound again.
    """

    def __init__(
        self, parameters: Sequence[ParameterInfo], backend_selector: BackendSelector
    ) -> None:
        self.parameters = parameters
        self.tensors = [parameter.tensor for parameter in parameters]
        self.has_dtensors = any(map(sharding.is_dtensor, self.tensors))
        self.guard = select_guard_class()(len(parameters), has_dtensors=self.has_dtensors)
        self.by_index: dict[int, BoundParameter] = {}
        self.dirty_level = DirtyLevel.CLEAN
        self.uncommitted_indices: list[int] = []  # bindings of which the guard has no snapshot yet
        self._backend_selector = backend_selector
        self._group_indices = np.array(
            [parameter.group_index for parameter in parameters], np.int64
        )
        self._has_work_without_gradient = False
        self._sparse_indices: set[int] = set()  # bound to the rows of one sparse gradient
        self._zero_step_tensors: dict[int, object] = {}  # `step` tensors that are known to hold 0
        self._state_entries: list[Any] = []  # each parameter's dict in `optimizer.state`, or None
        self._cached_state_items: tuple[list[Any], list[Any]] | None = None

    def reconfigure(self, static_configs: Sequence[StaticConfig]) -> bool:
        """Apply the groups' static arguments, and return whether any binding was dropped."""
        group_has_idle_state = np.array([bool(static.idle_state_keys) for static in static_configs])
        self.guard.checks_without_gradient[:] = group_has_idle_state[self._group_indices]
        self._has_work_without_gradient = bool(self.guard.checks_without_gradient.any())

        binding_count = len(self.by_index)
        new_layouts: dict[tuple[Layout, int], Layout | None] = {}
        for index, binding in list(self.by_index.items()):
            group_index = binding.parameter.group_index
            key = binding.layout, group_index
            if key not in new_layouts:
                new_layouts[key] = try_update_layout(binding.layout, static_configs[group_index])
            layout = new_layouts[key]
            if layout is None:
                self.drop_binding(index)
            elif layout is not binding.layout:
                binding.layout = layout
                self._mark_dirty(DirtyLevel.BUCKETS)
        return len(self.by_index) < binding_count

    def compute_statuses(
        self,
        state: OptimizerState,
        grads: list[Any],
        configs: Sequence[GroupConfig],
        excluded: list[bool] | None = None,
    ) -> Int64Array:
        """Return the guard's status of each parameter. `excluded` ones get no work of any kind."""
        self.uncommitted_indices = []
        statuses = self.guard.check_snapshots(self._get_state_entries(state), grads)
        for index in self._sparse_indices:
            if statuses[index] == READY:
                statuses[index] = NEEDS_COPY
        if self._has_work_without_gradient:
            if excluded is not None:
                statuses[excluded] = ABSENT
            for index in np.flatnonzero(statuses == IDLE_AND_STALE).tolist():
                if not self._needs_step_without_gradient(index, configs):
                    statuses[index] = ABSENT
        return statuses

    def bind_parameter(
        self, index: int, configs: Sequence[GroupConfig], grad: Tensor | None = None
    ) -> None:
        """Validate a parameter and build its state, without changing `optimizer.state`."""
        parameter = self.parameters[index]
        if is_capturing():
            raise CaptureError(
                f"the state of {parameter} must be initialized before CUDA graph capture. "
                "First take a step outside the graph, in which that parameter has a gradient"
            )
        entry = self._state_entries[index] or {}
        binding = create_binding(
            parameter, configs[parameter.group_index], entry, self._backend_selector, grad
        )
        self.set_binding_with_new_state(index, binding)

    def set_binding(self, index: int, binding: BoundParameter) -> None:
        """Store a binding that has the same weight and state tensors as the current one."""
        if binding is self.by_index.get(index):
            return
        self.by_index[index] = binding
        self._mark_dirty(DirtyLevel.BUCKETS)
        if binding.sparse_rows is None:
            self._sparse_indices.discard(index)
        else:
            self._sparse_indices.add(index)

    def set_binding_with_new_state(self, index: int, binding: BoundParameter) -> None:
        """Store a binding whose state tensors are not yet in `optimizer.state`."""
        self.guard.discard_snapshot(index)
        self._zero_step_tensors.pop(index, None)
        self.set_binding(index, binding)
        self.uncommitted_indices.append(index)
        self._mark_dirty(DirtyLevel.ALIASING)

    def drop_binding(self, index: int) -> None:
        """Remove the binding at `index`, so that the parameter is validated and bound again."""
        self.guard.discard_snapshot(index)
        del self.by_index[index]
        self._mark_dirty(DirtyLevel.BUCKETS)

    def commit_state(self, state: OptimizerState, grads: list[Any]) -> None:
        """Move new and converted state into `state`, and give the guard its snapshots."""
        reference_counts = Counter(map(id, self._state_entries))
        for index in dict.fromkeys(self.uncommitted_indices):
            binding = self.by_index[index]
            entry = self._state_entries[index]
            if entry is not None or binding.entry:
                # A dict that two parameters share could hold the state of only one.
                if not isinstance(entry, dict) or reference_counts[id(entry)] > 1:
                    reference_counts[id(entry)] -= 1
                    entry = state[self.tensors[index]] = {}
                entry.clear()
                entry.update(binding.entry)

            expected_grad = grads[index] if binding.sparse_rows is None else binding.weight
            if expected_grad is None:  # matches no real gradient, so the first one is validated
                expected_grad = torch.empty(0, device="meta")
            guarded = [self.tensors[index], *binding.state.values()]
            self.guard.record_snapshot(
                index, entry, guarded, binding.state.get(STEP), expected_grad
            )

    def _mark_dirty(self, level: DirtyLevel) -> None:
        self.dirty_level = max(self.dirty_level, level)

    def _needs_step_without_gradient(self, index: int, configs: Sequence[GroupConfig]) -> bool:
        """Return whether the parameter has state, such as an EMA, that advances in every step."""
        parameter = self.parameters[index]
        entry = self._state_entries[index]
        if not entry or configs[parameter.group_index].static.idle_state_keys.isdisjoint(entry):
            return False
        step_tensor = entry.get(STEP, 1)
        if self._zero_step_tensors.get(index) is step_tensor:  # reading it would synchronize
            return False
        with parameter.annotate_errors():
            if is_capturing() or not has_placeholder_copies(step_tensor):
                return True
        self._zero_step_tensors[index] = step_tensor
        return False

    def _get_state_entries(self, state: OptimizerState) -> list[Any]:
        """Look up each parameter in `state` only if `state` has changed: tensors hash slowly."""
        if len(self.tensors) < len(state) // 4:  # comparing would take longer than the lookups
            self._cached_state_items = None
        else:
            if self._cached_state_items is not None:
                keys, values = self._cached_state_items
                has_same_keys = len(state) == len(keys) and all(map(is_, state, keys))
                if has_same_keys and all(map(is_, state.values(), values)):
                    return self._state_entries
            self._cached_state_items = list(state), list(state.values())
        self._state_entries = list(map(state.get, self.tensors))
        return self._state_entries


@cache
def select_guard_class() -> type[Guard]:
    """Return `NativeGuard` if it compiles and passes its self-test, and else `PythonGuard`."""
    try:
        from schuss.runtime.guards.native_guard import NativeGuard

        NativeGuard.run_self_test()
    except Exception as error:
        emit_warning(
            f"schuss: the checks before a step cannot be compiled ({type(error).__name__}: "
            f"{error}); making them in Python, which is slower for many small tensors"
        )
        return PythonGuard
    return NativeGuard
