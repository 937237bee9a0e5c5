"""The results of `Optimizer.report()` and `Optimizer.explain()`."""

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from schuss import backends
from schuss.distributed import sharding
from schuss.groups import ROLES, Role, infer_roles, list_matrix_notes
from schuss.lowering.config import GroupConfig
from schuss.runtime.execution_info import ExecutionInfo
from schuss.runtime.parameters import OptimizerState, ParamGroup, collect_parameters
from schuss.runtime.step_executor import StepExecutor
from schuss.torch_api.memory_report import DeviceMemory, MemoryTable, estimate_memory
from schuss.torch_api.param_groups.base_width import get_width_scaling
from schuss.torch_api.tables import Column, Table


@dataclass(frozen=True)
class Row:
    """One parameter group. Counts and bytes are local to this process. `lr` includes `lr_mult`.

    `tensors` and `elements` count trainable parameters. `frozen` counts the other elements.
    """

    name: str
    tensors: int
    elements: int
    lr: float
    weight_decay: float
    state_bytes: int  # After the next step, on all devices.
    backend: str  # Empty before the group's first step.
    reason: str  # Why a slower path was used, or "".
    roles: tuple[Role, ...] = ()  # Empty unless the optimizer was given a module.
    algorithm: str = ""
    frozen: int = 0
    width_factors: Mapping[str, float] = field(default_factory=dict)  # Already applied.


@dataclass(frozen=True, repr=False)
class Report(Table):
    """A row for each group, and the memory on each device. Print it, or show it in a notebook."""

    rows: tuple[Row, ...]
    widths: tuple[int, int] | None = None  # `base_width`, and the width of the module.
    notes: tuple[str, ...] = ()  # Which rule some unusual weights use, and why.
    devices: tuple[DeviceMemory, ...] = ()  # Empty in a pickle of an earlier release.

    def __repr__(self) -> str:
        memory_lines = ["", repr(MemoryTable(self.devices))] if self.devices else []
        return "\n".join([super().__repr__(), *memory_lines, *self.notes])

    def _repr_html_(self) -> str:
        paragraphs = (f"<p>{html.escape(note)}</p>" for note in self.notes)
        memory_table = MemoryTable(self.devices)._repr_html_() if self.devices else ""
        return "".join([super()._repr_html_(), memory_table, *paragraphs])

    def _build_columns(self) -> list[Column]:
        def make_text_column(
            header: str, get_cell: Callable[[Row], str], total: str = ""
        ) -> Column:
            return Column(header, "<", [*map(get_cell, self.rows), total][:line_count])

        def make_float_column(header: str, get_cell: Callable[[Row], float]) -> Column:
            return Column(
                header, ">", [*(f"{get_cell(row):.3g}" for row in self.rows), ""][:line_count]
            )

        def make_count_column(header: str, get_cell: Callable[[Row], int]) -> Column:
            counts = [*map(get_cell, self.rows)]
            return Column(
                header, ">", [f"{count:,}" for count in (*counts, sum(counts))][:line_count]
            )

        line_count = len(self.rows) + (len(self.rows) > 1)  # Several rows get a line of totals.
        columns = [
            make_text_column("group", lambda row: row.name, "total"),
            make_text_column("roles", lambda row: ", ".join(row.roles)),
            make_text_column("rule", lambda row: row.algorithm),
            make_count_column("tensors", lambda row: row.tensors),
            make_count_column("elements", lambda row: row.elements),
        ]
        if any(row.frozen for row in self.rows):
            columns.append(make_count_column("frozen", lambda row: row.frozen))
        columns.append(make_float_column("lr", lambda row: row.lr))
        columns.append(make_float_column("weight decay", lambda row: row.weight_decay))
        if self.widths:
            columns.append(
                make_text_column("from width {} to {}".format(*self.widths), _format_width_factors)
            )
        return [
            *columns,
            make_count_column("state bytes", lambda row: row.state_bytes),
            make_text_column("backend", _format_backend),
        ]


def _format_width_factors(row: Row) -> str:
    return ", ".join(
        f"{key} × {factor:.3g}" for key, factor in row.width_factors.items() if factor != 1
    )


def _format_backend(row: Row) -> str:
    if row.reason:
        return f"{row.backend} ({row.reason})"
    return row.backend or "not run yet"


def _count_elements(param: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(param) else sharding.get_local_tensor(param).numel()


def build_report(
    groups: Sequence[ParamGroup],
    configs: Sequence[GroupConfig],
    optimizer_state: OptimizerState,
    runs: Mapping[int, ExecutionInfo],
    module: nn.Module | None,
) -> Report:
    """Build the report from the groups, their state, and how each parameter was last updated."""
    params_by_group: list[list[Tensor]] = [[] for _ in groups]
    parameters = collect_parameters(groups)
    memory = estimate_memory(parameters, configs, optimizer_state, module)
    for parameter in parameters:
        params_by_group[parameter.group_index].append(parameter.tensor)
    rows = []
    roles = {} if module is None else infer_roles(module)
    scalings = [get_width_scaling(group) for group in groups]
    for index, group in enumerate(groups):
        params = params_by_group[index]
        scalars = configs[index].scalars
        group_roles = {roles.get(param) for param in params}
        group_runs = [runs[id(param)] for param in params if id(param) in runs]
        rows.append(
            Row(
                name=str(group.get("name", index)),
                tensors=sum(param.requires_grad for param in params),
                elements=sum(_count_elements(param) for param in params if param.requires_grad),
                frozen=sum(_count_elements(param) for param in params if not param.requires_grad),
                width_factors=scalings[index].get("factors", {}),
                lr=scalars["lr"] * scalars["lr_mult"],
                weight_decay=scalars.get("weight_decay", 0.0),
                state_bytes=memory.state_bytes_by_group[index],
                backend=", ".join(sorted({run.backend for run in group_runs})),
                reason="; ".join(sorted({remark for run in group_runs for remark in run.remarks})),
                roles=tuple(role for role in ROLES if role in group_roles),
                algorithm=configs[index].static.rule.name,
            )
        )
    widths = next(((scaling["base"], scaling["width"]) for scaling in scalings if scaling), None)
    rule_names = [row.algorithm for row in rows]
    notes = [] if module is None else list_matrix_notes(module, groups, rule_names)
    return Report(
        rows=tuple(rows), widths=widths, notes=(*notes, *memory.notes), devices=memory.devices
    )


def format_explanation(executor: StepExecutor, *, code: bool) -> str:
    """Return the last step's operations and all programs, or with `code` their source."""
    runs = {(run.program, run.backend): None for run in executor.get_execution_info().values()}
    if not runs:
        raise RuntimeError(
            "explain() describes the last step, so it is not available before the first step"
        )
    if code:
        return "\n\n".join(
            backends.load_backend(backend).get_source(program) for program, backend in runs
        )
    program_indices = {program: index for index, (program, _) in enumerate(runs)}
    execution_lists = {
        plan.execution_list.describe(program_indices): None for plan in executor.plans.values()
    }
    program_texts = [
        f"program {index}:\n{program.text}" for program, index in program_indices.items()
    ]
    return "\n\n".join([*execution_lists, *program_texts])
