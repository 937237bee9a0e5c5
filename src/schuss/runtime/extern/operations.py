"""Builds the step operations of buckets with extern calls, and orders them to bound memory.

A *streamed* bucket is one chunk of equally shaped weights whose calls cannot raise. It runs from
its first kernel to its last store before the next chunk reuses its memory. Across ranks, chunks
overlap in a pipeline: one is gathered while the previous one is multiplied.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, cast

from schuss.compiler.program import ELEMENT, Stage
from schuss.lowering.trace import get_compute_dtype
from schuss.runtime.binding.bucket import Bucket
from schuss.runtime.extern.batched_calls import BatchedCallRunner
from schuss.runtime.extern.calls import ExternCallRunner, disable_autocast
from schuss.runtime.extern.workspace import Workspace
from schuss.runtime.step_operation import StepOperation

_SCRATCH_REGION = "scratch"
_HEADROOM_FACTOR = 4
"""The headroom for calls that allocate, as a multiple of their chunk's weight and state bytes."""


class ExternOperationBuilder:
    """Lays out the workspace for `buckets`, which are given in execution order."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.workspace = Workspace()
        self._region_keys: dict[BatchedCallRunner, Hashable] = {}
        loads_by_mesh: dict[Any, list[int]] = {}
        for bucket in buckets:
            bucket.batched_runners = [
                BatchedCallRunner(call, bucket.launcher, bucket.bindings[0], loads_by_mesh)
                for call in bucket.program.calls
                if call.stacked
            ]

        streamed = [bucket for bucket in buckets if bucket.program.is_streamable]
        pipeline_depth = max(map(_count_pipeline_segments, streamed), default=1)
        slots: dict[Bucket, Hashable] = {
            bucket: index % pipeline_depth for index, bucket in enumerate(streamed)
        }
        for bucket in buckets:
            device = bucket.launcher.device
            for call_index, runner in enumerate(bucket.batched_runners):
                key = slots.get(bucket, bucket), call_index
                self._region_keys[runner] = key
                self.workspace.reserve_region(device, key, runner.buffer_bytes)
                self.workspace.reserve_region(device, _SCRATCH_REGION, runner.scratch_bytes)
            if bucket in slots and not all(call.stacked for call in bucket.program.calls):
                self.workspace.reserve_headroom(device, _estimate_headroom(bucket))

    def iter_call_operations(self, bucket: Bucket, stage: Stage) -> Iterator[StepOperation | None]:
        """Yield what precedes the kernels of `stage`. None marks a wait for other ranks."""
        runners = [runner for runner in bucket.batched_runners if runner.call in stage.calls]
        for runner in runners:
            is_collective = runner.exchange.is_collective
            if is_collective:
                yield StepOperation("start all-to-all", bucket, runner.start_gather, True)
                yield None
            description = f"torch calls ({runner.call.function.__name__})"
            yield StepOperation(
                description, bucket, partial(self._run_batched, bucket, runner), is_collective
            )
            if is_collective:
                yield None
                yield StepOperation(
                    "finish all-to-all", bucket, runner.exchange.finish_scatter, True
                )

        names = ", ".join(call.function.__name__ for call in stage.calls if not call.stacked)
        description = f"torch calls ({names})" if names else "bind temporaries"
        is_collective = bool(names and bucket.bindings[0].work_group)
        yield StepOperation(
            description, bucket, partial(self._run_stage, bucket, stage), is_collective
        )

    def _run_stage(self, bucket: Bucket, stage: Stage) -> None:
        """Run the unbatched extern calls of `stage`, and prepare for its kernels.

        A batched call's operand is bound to its workspace region if those kernels store it.
        """
        cast(ExternCallRunner, bucket.extern_runner).run_stage(stage)
        kernels = [bucket.program.kernels[index] for index in stage.kernel_indices]
        for runner in bucket.batched_runners:
            if any(runner.call.args[0].leaf.name in kernel.stores for kernel in kernels):
                region_key = self._region_keys[runner]
                runner.bind_buffers(self.workspace.get_region(bucket.launcher.device, region_key))

    def _run_batched(self, bucket: Bucket, runner: BatchedCallRunner) -> None:
        device = bucket.launcher.device
        scalars = cast(ExternCallRunner, bucket.extern_runner).resolve_scalars(runner.call.args[1:])
        if not runner.exchange.is_collective:
            runner.start_gather()
        with disable_autocast(device):
            runner.run_function(self.workspace.get_region(device, _SCRATCH_REGION), scalars)


def interleave_pipeline(
    chunks: Sequence[Sequence[StepOperation | None]],
) -> Iterator[StepOperation]:
    """Start one chunk in each round, and advance every unfinished one to its next None."""
    running: list[Iterator[StepOperation | None]] = []
    remaining = list(reversed(chunks))
    while running or remaining:
        if remaining:
            running.insert(0, iter(remaining.pop()))
        for chunk in list(running):
            for operation in chunk:
                if operation is None:
                    break
                yield operation
            else:
                running.remove(chunk)


def _count_pipeline_segments(bucket: Bucket) -> int:
    """Return the number of rounds of `interleave_pipeline` in which the bucket is running."""
    return 1 + 2 * sum(runner.exchange.is_collective for runner in bucket.batched_runners)


def _estimate_headroom(bucket: Bucket) -> int:
    """Return an estimate of the bytes of the unbatched calls of `bucket`, and of their operands."""
    layout = bucket.bindings[0].layout
    element_count = sum(map(math.prod, (layout.spec.shape, *layout.custom_state_shapes.values())))
    work_group = bucket.bindings[0].work_group
    tensor_count = -(-len(bucket.bindings) // (work_group.size if work_group else 1))
    item_size = get_compute_dtype(layout.spec.dtype).itemsize
    spill_count = sum(
        name.startswith("spill.") and buffer.axes == ELEMENT
        for name, buffer in bucket.program.buffers.items()
        if not any(runner.call.args[0].leaf.name == name for runner in bucket.batched_runners)
    )
    spill_elements = spill_count * math.prod(layout.spec.shape)
    return tensor_count * (_HEADROOM_FACTOR * element_count + spill_elements) * item_size
