"""Runs extern calls, such as matrix products, through torch between a program's kernels."""

from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from schuss.backends.host_memory import is_host_tensor
from schuss.backends.launcher import KernelLauncher, upload_to_device
from schuss.backends.transfer import CaptureError, is_capturing
from schuss.compiler.program import ELEMENT, Buffer, ExternCall, Operand, Program, Stage
from schuss.runtime.binding.bound_parameter import BoundParameter
from schuss.runtime.step_result import StepResult
from schuss.state.memory import compute_contiguous_strides, has_strides


class ExternCallRunner:
    """Runs a bucket's extern calls during one step. Its weights share shape, layout and sharding.

    With a work group, each rank runs the calls of the weights that it owns, and receives the other
    results.
    """

    def __init__(self, launcher: KernelLauncher, bindings: Sequence[BoundParameter]) -> None:
        self._launcher = launcher
        self._program = launcher.program
        self._bindings = bindings
        self._layout = bindings[0].layout
        self._work_group = bindings[0].work_group
        self._indices: list[int] = launcher.active_mask.nonzero()[0].tolist()
        self._owners = [bindings[index].owner_rank for index in self._indices]
        rank = self._work_group.rank if self._work_group else 0
        self._owned_indices = [
            index for index in self._indices if bindings[index].owner_rank == rank
        ]
        # Unsharded operands and results by name, with one entry for each of `_owned_indices`.
        self._results: dict[str, Sequence[Any]] = {}
        self._temporary_buffers: set[str] = set()  # Bound to the launcher only during this step.
        self._failure: Exception | None = None

    def run_stage(self, stage: Stage) -> None:
        """Run the unbatched calls of `stage`, and allocate its kernels' spill buffers."""
        for position, call in enumerate(stage.calls):
            if not call.stacked:
                with disable_autocast(self._launcher.device):
                    self._run_call(call)
            self._free_dead_values(stage, position + 1)
        unallocated_names = self._launcher.tensors.keys() - self._launcher.scratch
        for kernel_index in stage.kernel_indices:
            for name in self._program.kernels[kernel_index].stores:
                if name.startswith("spill.") and name in unallocated_names:
                    self._bind_temporary(name, [self._allocate_buffer(name) for _ in self._indices])

    def propagate_failure(self) -> None:
        """Raise on all ranks if a call failed on one."""
        if self._work_group and self._work_group.all_reduce_any(self._failure is not None):
            raise self._failure or RuntimeError("an operation of the rule failed on another rank")

    def store_side_state(self, step_result: StepResult) -> None:
        """Store the state that only extern calls access, unless the step is skipped."""
        stores = self._program.side_stores
        for position, index in enumerate(self._owned_indices):
            old = {name: self._bindings[index].tensors[name] for name in stores}
            new = {name: self._results[result][position] for name, result in stores.items()}
            new = {name: value for name, value in new.items() if value is not old[name]}
            # A new value may be another state's old tensor, which the loop below overwrites.
            overwritten_ids = {id(old[name]) for name in new}
            new |= {
                name: value.clone() for name, value in new.items() if id(value) in overwritten_ids
            }
            for name, value in new.items():
                old[name].copy_(step_result.select_unless_skipped(value, old[name]))

    def release_temporaries(self) -> None:
        self._results = {}
        for name in self._temporary_buffers:
            self._launcher.release_buffer(name)

    def resolve_scalars(self, args: Sequence[Any]) -> list[tuple[float, ...]]:
        """Return the values of the scalar `args` for each parameter that has a gradient."""
        columns = [
            self._read_scalar_column(arg)
            if isinstance(arg, Operand)
            else [arg] * len(self._bindings)
            for arg in args
        ]
        return [tuple(column[index] for column in columns) for index in self._indices]

    def _read_scalar_column(self, operand: Operand) -> Any:
        """Return a scalar's value for each row of the kernel table, as Python numbers."""
        leaf = operand.leaf
        if leaf.op == "const":
            return [leaf.constant] * len(self._bindings)
        if leaf.op == "host_scalar":
            column_index = self._program.host_scalars.index(leaf.name)
            return self._launcher.host_scalars[:, column_index].tolist()
        if leaf.op == "device_scalar":
            return _read_to_host(self._launcher.device_scalars_by_name[leaf.name])
        raise TypeError(f"orthogonalize needs scalars that kernels compute, not a {leaf.op} result")

    def _run_call(self, call: ExternCall) -> None:
        """Run `call` for each owned weight, and bind its results if a kernel reads them."""
        call_arguments = call.args, dict(call.kwargs)
        columns: dict[Operand, Sequence[Any]] = {}

        def collect_operand(arg: Any) -> None:
            if isinstance(arg, Operand) and arg not in columns:
                columns[arg] = self._resolve_operand(arg, as_number=call.opaque)

        def get_arguments(position: int) -> Any:
            def get_operand_value(arg: Any) -> Any:
                return columns[arg][position] if isinstance(arg, Operand) else arg

            return map_aggregate(call_arguments, get_operand_value)

        map_aggregate(call_arguments, collect_operand)
        buffer = self._program.buffers.get(call.name)
        function = call.function
        if self._launcher.uses_host_memory:
            function = partial(_call_with_staged_operands, call.function)
        results = []
        try:
            if not self._failure:
                for args, kwargs in map(get_arguments, range(len(self._owned_indices))):
                    results.append(function(*args, **kwargs))
            self._results[call.name] = results
            results = (
                [self._validate_result(buffer, result) for result in results] if buffer else []
            )
        except Exception as error:
            if not self._work_group or self._program.is_streamable:
                raise
            # Defer the error: the other ranks wait for this one in the following collectives.
            self._failure = error
            self._results[call.name] = []
            results = []
        if buffer:
            if self._work_group:
                like = torch.empty(0, dtype=buffer.dtype, device=self._launcher.device)
                dims = self._layout.get_dim_mask(buffer.axes)
                results = self._work_group.scatter_from_owners(results, self._owners, dims, like)
            # torch's own functions may return a view of memory that a later kernel writes.
            needs_copy = not call.opaque or buffer.axes != ELEMENT
            self._bind_temporary(
                call.name,
                [
                    self._ensure_kernel_layout(call.name, result, copy=needs_copy)
                    for result in results
                ],
            )

    def _resolve_operand(self, operand: Operand, *, as_number: bool) -> Sequence[Any]:
        """Return the unsharded value of `operand` for each owned weight.

        With `as_number`, an operand without dimensions is returned as Python numbers.
        """
        leaf = operand.leaf
        launcher = self._launcher
        if leaf.op == "side":
            return [self._bindings[index].tensors[leaf.name] for index in self._owned_indices]
        returns_numbers = as_number and not operand.has_dims
        if leaf.op in ("const", "host_scalar"):
            if leaf.op == "const":
                column = np.full(len(launcher.sizes), leaf.constant)
            else:
                column = launcher.host_scalars[
                    :, self._program.host_scalars.index(leaf.name)
                ].copy()
            scalars = (
                upload_to_device(column, launcher.device)
                if operand.has_dims
                else torch.from_numpy(column)
            )
        elif leaf.op == "device_scalar":
            scalars = launcher.device_scalars_by_name[leaf.name].clone()
        else:
            if leaf.name not in self._results:
                self._results[leaf.name] = self._gather_operand(operand)
            tensors = self._results[leaf.name]
            if leaf.op == "load":
                tensors = [tensor.to(operand.dtype) for tensor in tensors]
            return [*map(_read_to_host, tensors)] if returns_numbers else tensors
        if operand.has_dims or operand.dtype != torch.float64:
            scalars = scalars.to(operand.dtype)
        if operand.has_dims:
            scalars = scalars.view(-1, *self._layout.get_local_shape(0))
        values: Any = scalars
        if returns_numbers:
            values = _read_to_host(scalars) if leaf.op == "device_scalar" else scalars.tolist()
        return [values[index] for index in self._owned_indices]

    def _gather_operand(self, operand: Operand) -> Sequence[Tensor]:
        """Return a kernel buffer's unsharded tensor for each owned weight."""
        leaf = operand.leaf
        shape = self._layout.get_local_shape(leaf.axes) if operand.has_dims else ()
        tensors: list[Any] = self._launcher.tensors[leaf.name]
        shards = [tensors[index].view(shape) for index in self._indices]
        dims = self._layout.get_dim_mask(leaf.axes)
        if self._work_group:
            return self._work_group.gather_to_owners(shards, self._owners, dims)
        return shards

    def _allocate_buffer(self, name: str) -> Tensor:
        buffer = self._program.buffers[name]
        shape = self._layout.get_local_shape(buffer.axes)
        strides = (
            self._layout.strides if buffer.axes == ELEMENT else compute_contiguous_strides(shape)
        )
        return torch.empty_strided(shape, strides, dtype=buffer.dtype, device=self._launcher.device)

    def _validate_result(self, buffer: Buffer, result: Tensor) -> Tensor:
        """Return `result`, or raise if it differs from the trace: kernels use raw addresses."""
        if self._work_group:
            shape = self._work_group.get_global_shape(self._layout.get_dim_mask(buffer.axes))
        else:
            shape = self._layout.get_local_shape(buffer.axes)
        if not buffer.axes and result.numel() == 1:
            result = result.to(self._launcher.device).reshape(shape)
        expected = shape, buffer.dtype, self._launcher.device
        if (result.shape, result.dtype, result.device) != expected:
            raise RuntimeError(
                f"an operation of the rule returned {result.dtype} of shape {tuple(result.shape)} "
                f"on {result.device}, but was traced as {buffer.dtype} of shape {shape} on "
                f"{self._launcher.device}. In schuss.call, like= must describe the result"
            )
        return result

    def _ensure_kernel_layout(self, name: str, result: Tensor, *, copy: bool) -> Tensor:
        """Return `result` with the strides that kernels expect, as a copy if `copy` is set."""
        if copy or not has_strides(result, self._layout.strides):
            return self._allocate_buffer(name).copy_(result)
        return result

    def _bind_temporary(self, name: str, tensors: Iterable[Tensor]) -> None:
        for index, tensor in zip(self._indices, tensors, strict=True):
            self._launcher.bind_tensor(name, index, tensor)
        self._temporary_buffers.add(name)

    def _free_dead_values(self, stage: Stage, finished_call_count: int) -> None:
        """Release the results and buffers that no later call or kernel reads."""
        result_names, buffer_names = _find_live_names(self._program, stage, finished_call_count)
        for name in self._results.keys() - result_names:
            del self._results[name]
        for name in self._temporary_buffers - buffer_names:
            self._launcher.release_buffer(name)


@lru_cache(maxsize=4096)
def _find_live_names(
    program: Program, stage: Stage, finished_call_count: int
) -> tuple[Set[str], Set[str]]:
    """Return the results and the buffers that are read after that many calls of `stage`."""
    stages = [other for phase in program.phases for other in phase]
    later_calls = [*stage.calls[finished_call_count:]]
    for later_stage in stages[stages.index(stage) + 1 :]:
        later_calls += later_stage.calls
    result_names = set(program.side_stores.values())
    result_names.update(*(call.operand_names for call in later_calls))
    later_kernels = program.kernels[stage.kernel_indices.start :]
    return result_names, result_names.union(*(kernel.loads for kernel in later_kernels))


def _call_with_staged_operands(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on device copies of host tensors, which a product would read many times.

    An operand that `function` returns is mapped back to the host tensor, so it is not stored again.
    """
    originals: dict[int, Tensor] = {}

    def stage_operand(arg: Any) -> Any:
        if not (isinstance(arg, Tensor) and is_host_tensor(arg)):
            return arg
        copy = arg.clone()
        originals[id(copy)] = arg
        return copy

    staged: Any = map_aggregate((args, kwargs), stage_operand)
    result = function(*staged[0], **staged[1])
    if type(result) is tuple:
        return tuple(originals.get(id(value), value) for value in result)
    return originals.get(id(result), result)


def _read_to_host(tensor: Tensor) -> Any:
    """Return the values of `tensor` as Python numbers. This synchronizes."""
    if is_capturing():
        raise CaptureError(
            "the rule passes a number from the device to a torch function, such as the step count "
            "for periodic work. Run this optimizer's step outside the graph"
        )
    return tensor.tolist()


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    device_type = device.type
    is_supported = torch.amp.is_autocast_available(device_type)
    if is_supported and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()
