"""Finds the bindings of the last step that are still valid, for use outside a step."""

import numpy as np

from schuss.runtime.binding.binding_set import BindingSet
from schuss.runtime.binding.bound_parameter import BoundParameter
from schuss.runtime.guards.guard import IDLE
from schuss.runtime.parameters import OptimizerState


def find_unchanged_bindings(bindings: BindingSet, state: OptimizerState) -> list[BoundParameter]:
    """Return each binding whose weight and entry in `state` match the guard's snapshot.

    The caller must compare `layout.static` with the group, which may have changed since the step.
    """
    guard = bindings.guard
    entries = list(map(state.get, bindings.tensors))
    # A signal handler may save a checkpoint during a step, which still needs these arrays.
    step_statuses = guard.statuses.copy()
    step_checks = guard.checks_without_gradient.copy()
    try:
        guard.checks_without_gradient[:] = 1
        is_unchanged = guard.check_snapshots(entries, [None] * len(entries)) == IDLE
    finally:
        guard.statuses[:] = step_statuses
        guard.checks_without_gradient[:] = step_checks
    return [bindings.by_index[index] for index in np.flatnonzero(is_unchanged).tolist()]
