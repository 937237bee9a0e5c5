"""Interprets each kernel on batches of slabs, as large as the scratch memory limit allows."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from schuss.backends.eager.operations import (
    ELEMENTWISE_OPS,
    REDUCTION_COMBINERS,
    REDUCTION_IDENTITIES,
    Arrays,
    apply_elementwise,
    pack_uint4,
    reduce_dims,
    unpack_uint4,
    view_upper_half,
)
from schuss.backends.eager.rewrites import (
    EXACT_REWRITES,
    FUSED_REWRITES,
    Expression,
    Rewrite,
    wrap_integer,
)
from schuss.backends.eager.schedule import Instruction, InstructionSchedule, schedule_kernel
from schuss.backends.eager.slabs import Slab, SlabLayout, group_chunks
from schuss.backends.host_memory import is_host_tensor, stage_on_device
from schuss.backends.launcher import (
    Int64Array,
    KernelLauncher,
    compute_kernel_sizes,
    split_into_chunks,
    upload_to_device,
)
from schuss.backends.storage_aliases import register_cached_alias
from schuss.compiler.program import AXES, COLUMN, ELEMENT, REDUCTIONS, Axes, KernelSpec, Program


@dataclass(frozen=True)
class DeviceTuning:
    """Size limits and rewrites for one device type."""

    max_slab_elements: int
    max_gathered_elements: int  # up to this size, gathering a chunk is cheaper than its launches
    scratch_bytes: int  # limit on the temporaries of one batch of slabs
    rewrites: tuple[Rewrite, ...]


# On CPU and CUDA this backend is the reference for compiled kernels, so it must round as they do.
_TUNINGS = {
    "cpu": DeviceTuning(1 << 17, 1 << 13, 1 << 20, EXACT_REWRITES),  # temporaries stay in cache
    "cuda": DeviceTuning(1 << 22, 1 << 16, 192 << 20, EXACT_REWRITES),
}
_DEFAULT_TUNING = DeviceTuning(1 << 22, 1 << 16, 192 << 20, FUSED_REWRITES)
_GATHER_INDEX_BYTES = 24  # per element, to gather and scatter a ragged layout


def get_device_tuning(device: torch.device) -> DeviceTuning:
    return _TUNINGS.get(device.type, _DEFAULT_TUNING)


class _SlabPartition:
    """The active rows of one kernel, partitioned into slabs."""

    def __init__(self, launcher: "TorchLauncher", kernel: KernelSpec) -> None:
        tuning = launcher.tuning
        self._device = launcher.device
        self._uses_host_memory = launcher.uses_host_memory
        sizes = compute_kernel_sizes(kernel, launcher.sizes)
        rows = launcher.active_mask.nonzero()[0]
        groups = []
        if any(kernel.axis_groups):
            groups = group_chunks(
                sizes, launcher.active_mask, tuning.max_slab_elements, tuning.max_gathered_elements
            )
        self.slabs = [Slab(sizes, chunks, kernel.has_blocks, launcher.device) for chunks in groups]
        self._chunk_counts = [len(chunks) for chunks in groups]
        rows = np.concatenate(groups)[:, 0] if groups else rows
        ones = np.ones_like(sizes)
        # One element for each chunk, so that a slab's share of a scalar is a slice.
        self.scalar_slab = Slab(
            ones, split_into_chunks(ones, 1, 1)[1][rows], False, launcher.device
        )

    def split_into_batches(self, schedule: InstructionSchedule, scratch_bytes: int) -> list[slice]:
        """Return slices of `slabs`, such that the temporaries of each fit in `scratch_bytes`."""
        starts = []
        remaining_bytes = -1
        for index, slab in enumerate(self.slabs):
            layout = slab.get_layout(ELEMENT)
            element_bytes = (
                schedule.temporary_bytes
                + schedule.buffer_bytes * (self._uses_host_memory or not layout.is_view)
                + _GATHER_INDEX_BYTES * layout.is_ragged
            )
            slab_bytes = max(element_bytes, 1) * len(slab.rows) * layout.chunk_capacity
            if slab_bytes > remaining_bytes:
                starts.append(index)
                remaining_bytes = scratch_bytes
            remaining_bytes -= slab_bytes
        return list(map(slice, starts, [*starts[1:], None]))

    def split_scalar(self, scalar: Tensor) -> Arrays:
        """Split `scalar`, which has one entry for each chunk or one in total, among the slabs."""
        if len(self._chunk_counts) == 1 or len(scalar) == 1:
            return [scalar] * len(self._chunk_counts)
        return list(scalar.split(self._chunk_counts))

    @cached_property
    def chunk_offsets(self) -> Tensor:
        """The index of each chunk's first element."""
        offsets = np.concatenate([slab.get_layout(ELEMENT).offsets for slab in self.slabs])
        return upload_to_device(offsets.astype(np.int32), self._device).view(-1, 1, 1, 1, 1)


class TorchLauncher(KernelLauncher):
    """Runs a program with eager torch operations."""

    backend = "torch"

    def __init__(self, program: Program, device: torch.device, sizes: Int64Array) -> None:
        self._flat_views: dict[str, dict[int, Tensor]] = {}
        self._partitions: dict[KernelSpec, _SlabPartition] = {}
        self._partitions_by_mask: dict[bytes, dict[KernelSpec, _SlabPartition]] = {}
        super().__init__(program, device, sizes)
        self.tuning = get_device_tuning(device)
        schedules = (
            schedule_kernel(kernel, self.tuning.rewrites, frozenset()) for kernel in program.kernels
        )
        leaves = (
            instruction.result
            for schedule in schedules
            for instruction in schedule.scalar_instructions
        )
        constants = {(expr.name, expr.dtype) for expr in leaves if expr.op == "const"}
        self.constants = {key: self._make_constant(*key) for key in constants}

    def bind_tensor(self, name: str, row: int, tensor: Tensor) -> None:
        super().bind_tensor(name, row, tensor)
        self._flat_views[name].pop(row, None)

    def release_buffer(self, name: str) -> None:
        super().release_buffer(name)
        self._flat_views[name] = {}

    @torch.inference_mode(False)  # Cached views and tables are also used outside inference mode.
    @torch.no_grad()
    def run_kernels(self, kernel_indices: range) -> None:
        # Cache two masks: a step may run on the rows with a gradient, and then on those without.
        mask_key = self.active_mask.tobytes()
        cached = self._partitions_by_mask
        self._partitions = cached.pop(mask_key, {})
        self._partitions_by_mask = dict([*cached.items()][-1:]) | {mask_key: self._partitions}
        host_scalars = upload_to_device(self.host_scalars, self.device)
        for kernel in map(self.program.kernels.__getitem__, kernel_indices):
            for reduction in kernel.reductions:
                results = (
                    self.scratch[reduction.name]
                    if reduction.axes
                    else self.device_scalars_by_name[reduction.name]
                )
                results.fill_(REDUCTION_IDENTITIES[reduction.kind])
            if self.active_mask.any():
                self._run_kernel(kernel, host_scalars)

    def _run_kernel(self, kernel: KernelSpec, host_scalars: Tensor) -> None:
        """Run the scalar instructions once, and the element instructions on each batch."""
        if kernel not in self._partitions:
            self._partitions[kernel] = _SlabPartition(self, kernel)
        partition = self._partitions[kernel]
        schedule = schedule_kernel(kernel, self.tuning.rewrites, self._find_aliased_buffers(kernel))
        if any(kernel.axis_groups) and not partition.slabs:
            return
        context = _KernelContext(self, partition, host_scalars)
        scalar_interpreter = _SlabInterpreter(context, [partition.scalar_slab], {})
        scalar_values = scalar_interpreter.run_instructions(schedule.scalar_instructions)
        scalars = {expr: partition.split_scalar(x) for expr, (x,) in scalar_values.items()}
        for batch in partition.split_into_batches(schedule, self.tuning.scratch_bytes):
            values = {expr: arrays[batch] for expr, arrays in scalars.items()}
            interpreter = _SlabInterpreter(context, partition.slabs[batch], values)
            interpreter.run_instructions(schedule.element_instructions)

    def _find_aliased_buffers(self, kernel: KernelSpec) -> frozenset[str]:
        """Return the read-only buffers of `kernel` that have the address of a stored buffer.

        This happens when an extern call returns its argument.
        """
        columns = dict(
            zip(self.program.buffers, self.pointers[self.active_mask > 0].T, strict=True)
        )
        stored = [columns[name] for name in kernel.stores if name in columns]
        return frozenset(
            name
            for name in kernel.loads - kernel.stores.keys()
            if any(columns[name][columns[name] == other].any() for other in stored)
        )

    def _make_constant(self, text: str, dtype: torch.dtype) -> Tensor:
        """Parse `text` into a 5-d tensor. A 0-d tensor would not promote a narrower operand."""
        number = float(text) if dtype.is_floating_point else int(text)
        if not dtype.is_floating_point and dtype != torch.bool:
            number = wrap_integer(int(text), dtype)
        return torch.full((1,) * 5, number, dtype=self.get_device_dtype(dtype), device=self.device)

    def get_device_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return `dtype`, or float32 in place of float64 on a device that lacks it."""
        return self.device_scalars.dtype if dtype == torch.float64 else dtype

    def get_chunk_views(self, name: str, layout: SlabLayout) -> list[Tensor]:
        """Return a flat view into buffer `name` for each chunk of `layout`."""
        flat_views = self._flat_views[name]
        views = []
        for row, start, end in layout.spans:
            if row not in flat_views:
                flat_views[row] = _view_flat(
                    self.tensors[name][row], self.program.buffers[name].dtype
                )
            flat = flat_views[row]
            views.append(flat if end - start == flat.numel() else flat[start:end])
        return views


@dataclass
class _KernelContext:
    """The state that all batches share during one run of a kernel."""

    launcher: TorchLauncher
    partition: _SlabPartition
    host_scalars: Tensor

    def __post_init__(self) -> None:
        self._ramps: dict[int, Tensor] = {}

    def compute_ramp(self, layout: SlabLayout, slope: int) -> Tensor:
        """Return `slope` times each element's index within its chunk."""
        if layout.is_ragged:
            return layout.compute_chunk_positions().int().mul_(slope)
        if slope not in self._ramps:
            longest = max(slab.get_layout(ELEMENT).chunk_capacity for slab in self.partition.slabs)
            ramp = torch.arange(longest, dtype=torch.int32, device=self.launcher.device)
            self._ramps[slope] = ramp.mul_(slope)
        return (
            self._ramps[slope][: layout.chunk_capacity].view(layout.shape[1:]).expand(layout.shape)
        )


class _SlabInterpreter:
    """Runs instructions on one batch of slabs."""

    def __init__(
        self, context: _KernelContext, slabs: list[Slab], values: dict[Expression, Arrays]
    ) -> None:
        self.context = context
        self.launcher = context.launcher
        self.slabs = slabs
        self.values = values
        self._views = cache(self.launcher.get_chunk_views)
        # The indices are as large as the data, so they are cached for this batch only.
        self._gather_indices = cache(SlabLayout.compute_gather_indices)

    def run_instructions(self, instructions: tuple[Instruction, ...]) -> dict[Expression, Arrays]:
        """Run `instructions`, and return the values that are still live."""
        for instruction in instructions:
            self.values[instruction.result] = self._run_instruction(instruction)
            for expr in instruction.frees:
                del self.values[expr]
        return self.values

    def _run_instruction(self, instruction: Instruction) -> Arrays:
        """Run `instruction` on every slab, and return the results."""
        expr = instruction.result
        args = [self.values[arg] for arg in instruction.args]
        outputs = self.values[instruction.output] if instruction.output else None
        if expr.op in ELEMENTWISE_OPS:
            return apply_elementwise(expr.op, args, outputs)
        if outputs:
            return list(map(Tensor.copy_, outputs, *args))  # a cast
        if expr.op in ("store", "store_in_place", *REDUCTIONS):
            for slab, x in zip(self.slabs, *args, strict=True):
                self._store_or_reduce(expr, slab, x)
            return []
        return [
            self._evaluate_on_slab(expr, *operands)
            for operands in zip(self.slabs, *args, strict=True)
        ]

    def _evaluate_on_slab(self, expr: Expression, slab: Slab, *args: Tensor) -> Tensor:
        """Return the value of `expr`, which has no foreach form, for one slab."""
        launcher = self.launcher
        dtype = launcher.get_device_dtype(expr.dtype)
        match expr.op:
            case "load" if expr.name in launcher.device_scalars_by_name:
                return self._device_scalars[launcher.program.device_scalars.index(expr.name)]
            case "load":
                return self._read_buffer(expr, slab)
            case "bitcast":
                return args[0].view(dtype)
            case "upper_half":
                return view_upper_half(args[0])
            case "cast":
                return args[0].to(dtype, copy=True)  # later instructions may overwrite the result
            case "broadcast":
                return args[0].expand(slab.get_layout(expr.axes).shape)
            case "destination" if self._is_accessed_in_place(expr.name, slab.get_layout(expr.axes)):
                return self._read_buffer(expr, slab)
            case "destination":
                return torch.empty(
                    slab.get_layout(expr.axes).shape, dtype=dtype, device=launcher.device
                )
            case "const":
                return launcher.constants[expr.name, expr.dtype]
            case "host_scalar":
                return self._host_scalars[launcher.program.host_scalars.index(expr.name)]
            case "chunk_offset":
                return self.context.partition.chunk_offsets
            case "chunk_ramp":
                return self.context.compute_ramp(slab.get_layout(ELEMENT), int(expr.name))
            case "unpack":
                return unpack_uint4(args[0], slab.shape[-1])
            case "pack":
                return pack_uint4(_mask_padding(args[0], slab.get_layout(ELEMENT), 0))
            case "block_max":
                return _mask_padding(args[0], slab.get_layout(ELEMENT), 0).amax(-1, keepdim=True)
            case "patch_sum" | "patch_max":
                return reduce_dims(
                    expr.op.removeprefix("patch_"), args[0], _get_reduced_dims(expr.axes), dtype
                )
        raise NotImplementedError(f"the torch backend has no operation {expr.op!r}")

    @cached_property
    def _device_scalars(self) -> Tensor:
        return _select_scalar_columns(
            self.launcher.device_scalars, self.context.partition.scalar_slab
        )

    @cached_property
    def _host_scalars(self) -> Tensor:
        return _select_scalar_columns(self.context.host_scalars, self.context.partition.scalar_slab)

    def _store_or_reduce(self, expr: Expression, slab: Slab, x: Tensor) -> None:
        """Store `x` to the buffer of `expr`, or accumulate its reduction there."""
        launcher = self.launcher
        layout = slab.get_layout(expr.axes)
        if expr.op in REDUCTIONS:
            terms = _mask_padding(
                x, slab.get_layout(expr.args[0].axes), REDUCTION_IDENTITIES[expr.op]
            )
            partial_result = reduce_dims(
                expr.op, terms, _get_reduced_dims(expr.axes), launcher.device_scalars.dtype
            )
            x = REDUCTION_COMBINERS[expr.op](self._read_buffer(expr, slab), partial_result)
        if expr.name in launcher.device_scalars_by_name:
            launcher.device_scalars_by_name[expr.name][slab.row_selector] = x.flatten()
        elif not (expr.op == "store_in_place" and self._is_accessed_in_place(expr.name, layout)):
            layout.scatter(self._views(expr.name, layout), x, self._gather_indices(layout))

    def _read_buffer(self, expr: Expression, slab: Slab) -> Tensor:
        """Return the slab's values of the buffer or device scalar that `expr` names."""
        if expr.name in self.launcher.device_scalars_by_name:
            return self.launcher.device_scalars_by_name[expr.name][slab.row_selector].view(
                -1, 1, 1, 1, 1
            )
        layout = slab.get_layout(expr.axes)
        values = layout.gather(self._views(expr.name, layout), self._gather_indices(layout))
        return stage_on_device(values) if self.launcher.uses_host_memory else values

    def _is_accessed_in_place(self, name: str, layout: SlabLayout) -> bool:
        """Return whether instructions work on the memory of buffer `name`, and not on a copy.

        A host tensor is copied, since each instruction would otherwise cross the link again.
        """
        is_staged = self.launcher.uses_host_memory and is_host_tensor(self._views(name, layout)[0])
        return layout.is_view and not is_staged


def _select_scalar_columns(table: Tensor, slab: Slab) -> Tensor:
    """Return the slab's rows of `table`, as one 5-d tensor for each column."""
    return table[slab.row_selector].T.view(table.shape[1], -1, 1, 1, 1, 1)


def _mask_padding(x: Tensor, layout: SlabLayout, identity: float) -> Tensor:
    """Return `x` with its padding elements set to `identity`."""
    return x.masked_fill(layout.compute_padding_mask(), identity) if layout.is_padded else x


def _get_reduced_dims(axes: Axes) -> tuple[int, ...]:
    """Return the dimensions of a padded tensor along which a value with `axes` is constant."""
    return tuple(dim for dim, axis in enumerate((*AXES, COLUMN), start=1) if not axes & axis)


def _view_flat(tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return a 1-d view of a dense tensor, in memory order."""
    assert tensor is not None
    tensor = tensor.detach()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    flat = tensor.as_strided((tensor.numel(),), (1,))
    keeps_dtype = flat.dtype == dtype or dtype.is_floating_point
    return register_cached_alias(flat if keeps_dtype else flat.view(dtype))
