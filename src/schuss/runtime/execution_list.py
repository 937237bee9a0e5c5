"""The ordered operations of a step: copies, extern calls, kernels and all-reduces.

The list is rebuilt when the plan's bindings or statuses change. All ranks build the same order.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from torch import Tensor

from schuss.compiler.program import Program, Stage
from schuss.distributed import sharding
from schuss.runtime.binding.bucket import Bucket
from schuss.runtime.extern.calls import ExternCallRunner
from schuss.runtime.extern.operations import ExternOperationBuilder, interleave_pipeline
from schuss.runtime.extern.workspace import Workspace
from schuss.runtime.global_reducer import GlobalReducer, GlobalReductionRunner
from schuss.runtime.step_operation import StepOperation
from schuss.runtime.step_result import StepResult


@dataclass(frozen=True)
class ExecutionList:
    """The operations of one step, in order.

    Attributes:
        reduction_operations: Those up to the last global reduction. They modify no weight or state.
        update_operations: The remaining ones, which write the weights and the state.
        begins_with_global_reduction: Whether the step's first collective is a global reduction.
        workspace: The temporary memory of the extern calls.
    """

    reduction_operations: Sequence[StepOperation] = ()
    update_operations: Sequence[StepOperation] = ()
    begins_with_global_reduction: bool = False
    workspace: Workspace = field(default_factory=Workspace)

    def describe(self, program_indices: Mapping[Program, int]) -> str:
        """Return one line for each operation, with programs numbered by `program_indices`."""
        lines = ["step:"]
        for description, bucket, *_ in (*self.reduction_operations, *self.update_operations):
            line = f"    {description}"
            if bucket:
                line += f": program {program_indices[bucket.program]}"
                line += f", tensors {len(bucket.bindings)}"
            lines.append(line)
        return "\n".join(lines)


def build_execution_list(
    buckets: Sequence[Bucket], global_reducer: GlobalReducer, step_result: StepResult
) -> ExecutionList:
    """Order the operations of `buckets`: each global reduction's phase, and then the update."""
    active = [bucket for bucket in buckets if bucket.has_gradients]
    extern = ExternOperationBuilder(sorted(active, key=lambda bucket: bucket.update_order))
    reduction_operations: list[StepOperation] = []
    begins_with_global_reduction = False
    phase_count = max((len(bucket.program.phases) for bucket in active), default=1)
    for phase in range(phase_count - 1):
        unfinished = [bucket for bucket in active if phase < len(bucket.program.phases) - 1]
        reduction_operations += _iter_phase_operations(unfinished, phase, extern)
        begins_with_global_reduction |= not any(
            operation.is_collective for operation in reduction_operations
        )
        reductions = [
            (bucket, reduction)
            for bucket in buckets
            for reduction in bucket.program.totals
            if reduction.phase == phase
        ]
        names = ", ".join(dict.fromkeys(reduction.name for _, reduction in reductions))
        reduction_operations.append(
            StepOperation(
                f"totals ({names})",
                None,
                GlobalReductionRunner(global_reducer, reductions, step_result).run,
                is_collective=True,
            )
        )

    update_operations: list[StepOperation] = []
    # Weights that overlap in memory differ in `update_order`, and are updated one after another.
    for update_order in sorted({bucket.update_order for bucket in active}):
        concurrent = [bucket for bucket in active if bucket.update_order == update_order]
        streamed = [bucket for bucket in concurrent if bucket.program.is_streamable]
        unstreamed = [bucket for bucket in concurrent if not bucket.program.is_streamable]
        update_operations += (
            StepOperation("copy in", bucket, bucket.copy_to_staging)
            for bucket in streamed
            if bucket.staged_positions
        )
        update_operations += _iter_phase_operations(unstreamed, -1, extern)
        update_operations += (
            operation
            for bucket in unstreamed
            for operation in _iter_extern_stores(bucket, step_result)
        )
        update_operations += _iter_streamed_operations(streamed, extern, step_result)
    update_operations += (
        _make_idle_operation(bucket) for bucket in buckets if bucket.has_idle_parameters
    )
    return ExecutionList(
        reduction_operations, update_operations, begins_with_global_reduction, extern.workspace
    )


def _iter_streamed_operations(
    buckets: Sequence[Bucket], extern: ExternOperationBuilder, step_result: StepResult
) -> Iterator[StepOperation]:
    """Yield the last phase of `buckets`, a chunk at a time."""
    remaining_stages = {bucket: list(bucket.program.phases[-1]) for bucket in buckets}
    # A sharded chunk's norms need no workspace, so all chunks share one all-reduce for them.
    yield from _iter_stage_operations(
        {
            bucket: stages.pop(0)
            for bucket, stages in remaining_stages.items()
            if bucket.shard_axes and _is_reduction_stage(bucket.program, stages[0])
        }
    )
    chunks: list[list[StepOperation | None]] = []
    for bucket, stages in remaining_stages.items():
        operations: list[StepOperation | None] = []
        for stage in stages:
            operations += extern.iter_call_operations(bucket, stage)
            operations += _iter_stage_operations({bucket: stage})
        operations += _iter_extern_stores(bucket, step_result)
        operations.append(
            StepOperation("release temporaries", bucket, bucket.release_extern_results)
        )
        chunks.append(operations)
    yield from interleave_pipeline(chunks)


def _is_reduction_stage(program: Program, stage: Stage) -> bool:
    """Return whether `stage` neither runs an extern call nor writes an operand of one."""
    operand_names = frozenset().union(*(call.operand_names for call in program.calls))
    kernels = (program.kernels[index] for index in stage.kernel_indices)
    return not stage.calls and all(operand_names.isdisjoint(kernel.stores) for kernel in kernels)


def _iter_phase_operations(
    buckets: Sequence[Bucket], phase: int, extern: ExternOperationBuilder
) -> Iterator[StepOperation]:
    """Yield the operations of `buckets` in the phase with index `phase`.

    Extern calls may raise, so all of them precede the first store. They run one bucket at a time,
    which bounds their temporary memory. Sharded buckets without calls advance in lockstep, so that
    they share all-reduces.
    """
    stages = {bucket: bucket.program.phases[phase] for bucket in buckets}
    for bucket, (*earlier_stages, last_stage) in stages.items():
        if bucket.staged_positions:
            yield StepOperation("copy in", bucket, bucket.copy_to_staging)
        if bucket.program.calls:
            for stage in earlier_stages:
                yield from filter(None, extern.iter_call_operations(bucket, stage))
                yield from _iter_stage_operations({bucket: stage})
            yield from filter(None, extern.iter_call_operations(bucket, last_stage))
            if bucket.bindings[0].work_group and any(stage.calls for stage in stages[bucket]):
                yield StepOperation(
                    "propagate failures", bucket, partial(_propagate_failure, bucket), True
                )
    sharded = {
        bucket: bucket_stages[:-1]
        for bucket, bucket_stages in stages.items()
        if bucket.shard_axes and not bucket.program.calls
    }
    for stage_index in range(max(map(len, sharded.values()), default=0)):
        yield from _iter_stage_operations(
            {
                bucket: bucket_stages[stage_index]
                for bucket, bucket_stages in sharded.items()
                if stage_index < len(bucket_stages)
            }
        )
    for bucket, bucket_stages in stages.items():
        first_stage = (
            bucket_stages[-1] if bucket.shard_axes or bucket.program.calls else bucket_stages[0]
        )
        yield _make_kernel_operation(
            bucket, range(first_stage.kernel_indices.start, bucket_stages[-1].kernel_indices.stop)
        )
    yield from _iter_all_reduces(
        {bucket: bucket_stages[-1] for bucket, bucket_stages in stages.items()}
    )


def _iter_stage_operations(stages: Mapping[Bucket, Stage]) -> Iterator[StepOperation]:
    """Yield each bucket's kernels for its stage, and then one all-reduce for all of them."""
    for bucket, stage in stages.items():
        yield _make_kernel_operation(bucket, stage.kernel_indices)
    yield from _iter_all_reduces(stages)


def _make_kernel_operation(bucket: Bucket, kernel_indices: range) -> StepOperation:
    launcher = bucket.launcher
    return StepOperation(
        f"{launcher.backend} kernels {list(kernel_indices)}",
        bucket,
        partial(launcher.run_kernels, kernel_indices),
    )


def _make_idle_operation(bucket: Bucket) -> StepOperation:
    """Return the operation that updates state, such as the EMA, of weights without a gradient."""
    kernel_indices = list(bucket.program.no_grad_kernel_indices)
    description = f"{bucket.launcher.backend} kernels {kernel_indices} without a gradient"
    return StepOperation(description, bucket, bucket.run_idle_kernels)


def _propagate_failure(bucket: Bucket) -> None:
    cast(ExternCallRunner, bucket.extern_runner).propagate_failure()


def _iter_extern_stores(bucket: Bucket, step_result: StepResult) -> Iterator[StepOperation]:
    """Yield the writes that follow a bucket's kernels: staging copies and side state."""
    if bucket.staged_positions:
        yield StepOperation("copy out", bucket, bucket.copy_from_staging)
    if bucket.program.side_stores:
        description = f"torch stores ({', '.join(bucket.program.side_stores)})"
        yield StepOperation(
            description,
            bucket,
            lambda: cast(ExternCallRunner, bucket.extern_runner).store_side_state(step_result),
        )


def _iter_all_reduces(stages: Mapping[Bucket, Stage]) -> Iterator[StepOperation]:
    """Yield the all-reduce of the per-tensor reductions in `stages`, if any is sharded."""
    partials: list[tuple[Tensor, str, Sequence[sharding.MeshDimGroup]]] = []
    for bucket, stage in stages.items():
        launcher = bucket.launcher
        program = bucket.program
        global_names = {global_reduction.name for global_reduction in program.totals}
        for kernel_index in stage.kernel_indices:
            for reduction in program.kernels[kernel_index].reductions:
                mesh_groups = bucket.get_reduction_groups(reduction.reduced_axes)
                if mesh_groups and reduction.name not in global_names:
                    results = (
                        launcher.scratch if reduction.axes else launcher.device_scalars_by_name
                    )
                    partials.append((results[reduction.name], reduction.kind, mesh_groups))
    if partials:
        yield StepOperation(
            "all-reduce", None, partial(sharding.all_reduce_partials, partials), True
        )
