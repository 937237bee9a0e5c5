"""State that belongs to parameter groups, such as Prodigy's estimate or the skip counts.

It is stored and updated on the device, and mirrored in the group dicts as Python numbers:
immediately on a CPU, and otherwise when an asynchronous copy completes. A value that the user
writes into a group overrides the device's.
"""

from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from schuss.backends import BackendSelector
from schuss.backends.launcher import upload_to_device
from schuss.backends.transfer import CaptureError, HostCopyQueue, is_capturing, is_host_readable
from schuss.compiler.program import Program, find_reachable_nodes
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.lowering.layout import compute_example_layout
from schuss.options.global_norm import CONSECUTIVE_SKIPS, build_skip_counter_program
from schuss.rules.declaration import Rule
from schuss.rules.hyperparameters import OutOfRangeError
from schuss.runtime.binding.bucket import Bucket, copy_host_scalars, copy_tensor_scalars
from schuss.runtime.global_reducer import get_reduction_key
from schuss.runtime.parameters import ParamGroup
from schuss.runtime.step_result import GlobalValues, StepResult


class SharedState:
    """An optimizer's shared state: a table for the skip counts, and one for each static config."""

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        configs: Sequence[GroupConfig],
        skip_counts: MutableMapping[str, int],
        buckets: Sequence[Bucket],
        device: torch.device,
        backend_selector: BackendSelector,
    ) -> None:
        self._current_configs: Sequence[GroupConfig] | None = None  # None between steps.
        self._skip_counts = skip_counts
        self._skip_table: _SharedStateTable | None = None
        if configs[0].static.skips_nonfinite:
            self._skip_table = _SharedStateTable(
                None, build_skip_counter_program(), [skip_counts], device, backend_selector
            )
            self._skip_table.read_from_groups()
        self.tables: dict[StaticConfig, _SharedStateTable] = {}  # Most rules have no shared state.
        group_indices: dict[StaticConfig, list[int]] = defaultdict(list)
        for index, config in enumerate(configs):
            group_indices[config.static].append(index)
        shapes = {bucket.static.rule: bucket.bindings[0].layout.spec.shape for bucket in buckets}
        for static, indices in group_indices.items():
            if not static.rule.shared:
                continue
            layout = compute_example_layout(static, shapes.get(static.rule))
            if program := layout.traced.shared_state_program:
                table_groups = [groups[index] for index in indices]
                self.tables[static] = _SharedStateTable(
                    static.rule, program, table_groups, device, backend_selector
                )
        self._group_indices = {
            static: np.array(group_indices[static], dtype=np.int64) for static in self.tables
        }
        self._all_tables = list(filter(None, [self._skip_table, *self.tables.values()]))

    def copy_to_buckets(self, configs: Sequence[GroupConfig], buckets: Sequence[Bucket]) -> None:
        """Copy the current values into the device scalars of the buckets that read them."""
        if configs is not self._current_configs:
            self._read_groups(configs)
        for static, table in self.tables.items():
            group_indices = self._group_indices[static]
            for bucket in buckets:
                if bucket.static != static:
                    continue
                values = table.values
                if len(group_indices) > 1:
                    row_indices = np.searchsorted(group_indices, bucket.group_indices)[
                        bucket.group_positions
                    ]
                    values = values[upload_to_device(row_indices, values.device)]
                launcher = bucket.launcher
                launcher.device_scalars[:, : len(table.keys)] = upload_to_device(
                    values, launcher.device
                )

    def _read_groups(self, configs: Sequence[GroupConfig]) -> None:
        """Read hyperparameters and user edits from the groups. This runs once in each step."""
        for static, table in self.tables.items():
            if len(configs) > 1:
                _check_shared_inputs_equal(static.rule, table, configs)
            table_configs = [configs[index] for index in self._group_indices[static].tolist()]
            if table.read_from_groups(table_configs):
                self._discard_pending_values()
        self._current_configs = configs

    def _discard_pending_values(self) -> None:
        """Discard the copies in flight, which predate a user's edit."""
        for table in self._all_tables:
            table.pending_values.clear()

    def advance(self, step_result: StepResult) -> None:
        """Update every table from the step's global reductions, and mirror completed copies."""
        self._current_configs = None
        tables = list(self.tables.values())
        # A step that is known not to be skipped only ends a sequence of skipped ones.
        if self._skip_table and (
            step_result.may_skip_for_norm or self._skip_counts[CONSECUTIVE_SKIPS]
        ):
            if self._skip_table.read_from_groups():
                self._discard_pending_values()
            tables = self._all_tables
        if not tables:
            return
        global_values = step_result.get_shared_state_inputs()
        for table in tables:
            table.advance(global_values)
        # Write all tables or none, so that all groups show values of the same step.
        if all(table.pending_values.is_ready for table in tables):
            for table in tables:
                table.write_to_groups(wait=False)

    def synchronize(self) -> None:
        """Wait for the device, and write its current values into the groups."""
        if is_capturing():
            return
        for table in self._all_tables:
            table.read_from_groups()
            table.write_to_groups(wait=True)


class _SharedStateTable:
    """A kernel table with one row for each of `groups`. Its first device scalars are the state."""

    def __init__(
        self,
        rule: Rule | None,
        program: Program,
        groups: Sequence[MutableMapping[str, Any]],
        device: torch.device,
        backend_selector: BackendSelector,
    ) -> None:
        self.rule = rule
        self.groups = groups
        self.keys = program.device_scalars[: len(program.kernels[-1].stores)]
        self.launcher = backend_selector.create_launcher(
            program, device, np.ones((len(groups), 3), dtype=np.int64)
        )
        self.values = self.launcher.device_scalars[:, : len(self.keys)]
        self._written_values = [[np.nan] * len(self.keys)] * len(groups)
        self._tensor_scalar_names: frozenset[str] = frozenset()
        self.pending_values = HostCopyQueue[None]()

    def read_from_groups(self, configs: Sequence[GroupConfig] = ()) -> bool:
        """Upload hyperparameters and edited state, and return whether any state was edited."""
        if configs:
            copy_host_scalars(self.launcher, configs)
            copy_tensor_scalars(self.launcher, configs, np.arange(len(configs)))
            self._tensor_scalar_names = configs[0].static.tensor_scalar_names
        group_values = [[float(group[key]) for key in self.keys] for group in self.groups]
        if is_edited := group_values != self._written_values:
            if is_capturing():
                raise CaptureError(f"{self.keys} were edited since the last step outside a graph")
            device = self.launcher.device
            values = np.array(group_values)
            edited_mask = upload_to_device(values != self._written_values, device)
            self.values.copy_(
                torch.where(edited_mask, upload_to_device(values, device), self.values)
            )
            self._written_values = group_values
        return is_edited

    def advance(self, global_values: GlobalValues) -> None:
        """Run the program once. A reduction that is missing from `global_values` counts as 0."""
        columns = self.launcher.device_scalars_by_name
        for name in columns.keys() - self._tensor_scalar_names - {*self.keys}:
            total = global_values.get(get_reduction_key(self.rule, name))
            if total is None:
                columns[name].zero_()
            else:
                columns[name].copy_(total)
        self.launcher.run_kernels(range(len(self.launcher.program.kernels)))

    def write_to_groups(self, *, wait: bool) -> None:
        """Write the state into `groups`. Without `wait`, values on a device arrive steps later."""
        if self.values.is_meta:
            return
        if wait or is_host_readable(self.values):
            self.pending_values.clear()
            self._write_values(self.values.tolist())
        else:
            for values, _ in self.pending_values.pop_completed():
                self._write_values(values)
            self.pending_values.start_copy(self.values, None)

    def _write_values(self, values: list[list[float]]) -> None:
        self._written_values = values
        for group, group_values in zip(self.groups, values, strict=True):
            for key, value in zip(self.keys, group_values, strict=True):
                is_integer = isinstance(group[key], int) and value.is_integer()
                group[key] = type(group[key])(value) if is_integer else value


def _check_shared_inputs_equal(
    rule: Rule, table: _SharedStateTable, configs: Sequence[GroupConfig]
) -> None:
    """Raise if groups differ in an input of a shared value, since their copies would diverge."""
    scalars_by_group = [config.scalars for config in configs if config.static.rule is rule]
    for key in (key for key in table.keys if rule.shared[key].shared is True):
        for name in _find_input_scalars(table.launcher.program, key):
            if len({scalars.get(name) for scalars in scalars_by_group}) > 1:
                raise OutOfRangeError(
                    f"all groups share one {key}, so {name} cannot differ among them. "
                    f"Use the same {name} in every group"
                )


@lru_cache(maxsize=256)
def _find_input_scalars(program: Program, key: str) -> list[str]:
    """Return the names of the state and hyperparameters on which the update of `key` depends."""
    (kernel,) = program.kernels
    indices = sorted(find_reachable_nodes(kernel.nodes, [kernel.stores[key]]))
    nodes = (kernel.nodes[index] for index in indices)
    return [key, *(node.name for node in nodes if node.op in ("host_scalar", "device_scalar"))]
