"""Runs a program on a GPU, with one launch for each kernel and one after its reductions."""

import numpy as np
import torch
import triton
from torch import Tensor

from schuss._torch_internals import get_triton_knobs
from schuss.backends.launcher import (
    Int64Array,
    KernelLauncher,
    compute_start_offsets,
    upload_to_device,
)
from schuss.backends.transfer import is_capturing
from schuss.backends.triton import codegen, jit, library, verification
from schuss.backends.triton.records import DEVICE_SCALARS, GROUP_INDEX, IS_ACTIVE, RecordLayout
from schuss.backends.triton.tiling import (
    LINE_WIDTHS,
    TILE_ELEMENTS,
    TILE_PARTS,
    TileShape,
    Tiling,
    compute_grid_sizes,
)
from schuss.backends.triton.uploads import UploadCache
from schuss.compiler.program import Program, Reduction

_MAX_INTERPRETED_TILE = 1 << 16
# A result with more contiguous partial results than this gets its own thread block.
_MAX_SHARED_JOB_PARTIALS = 128


class TritonLauncher(KernelLauncher):
    """Runs a program as Triton kernels, on CUDA or in Triton's interpreter."""

    backend = "triton"
    capturable = True

    def __init__(
        self,
        program: Program,
        device: torch.device,
        sizes: Int64Array,
        only_kernel: int | None = None,
    ) -> None:
        """Compile the kernels. If `only_kernel` is an index, compile and run only that one."""
        if not self.supports_device(device):
            supported = "the CPU, since TRITON_INTERPRET is set" if library.INTERPRETED else "CUDA"
            raise RuntimeError(
                f"the triton backend runs on {supported}, and cannot access tensors on {device}. "
                "Use backend='auto'"
            )
        super().__init__(program, device, sizes)
        self._slots = RecordLayout(program)
        self._records = np.zeros((len(sizes), self._slots.width), dtype=np.int64)
        self._records[:, DEVICE_SCALARS] = _compute_segment_addresses(
            self.device_scalars, np.full(len(sizes), len(program.device_scalars))
        )
        self._partials: list[Tensor] = []
        # kernel index -> (launch function, tile count, tensor index of each tile)
        self._kernels: dict[int, tuple[jit.LaunchFunction, int, Tensor]] = {}
        self._jobs: dict[int, Tensor] = {}
        self.tile_shapes: list[TileShape] = []
        for kernel_index, kernel in enumerate(program.kernels):
            if only_kernel not in (None, kernel_index):
                continue
            grid_sizes = compute_grid_sizes(kernel, sizes)
            tiling = Tiling.for_kernel(
                kernel,
                grid_sizes,
                *_select_tile_size(grid_sizes[:, 1:2] if kernel.reduces_columns else grid_sizes),
            )
            self.tile_shapes.append(tiling.shape)
            self._records[:, self._slots.kernels[kernel_index]] = np.c_[
                compute_start_offsets(tiling.tile_counts), grid_sizes
            ]
            if tiling.tile_counts.any():
                tile_to_tensor = np.repeat(
                    np.arange(len(sizes), dtype=np.int32), tiling.tile_counts
                )
                launch = jit.load_program_kernel(program, kernel_index, tiling.shape, device)
                self._kernels[kernel_index] = (
                    launch,
                    len(tile_to_tensor),
                    upload_to_device(tile_to_tensor, device),
                )
            if kernel.reductions:
                jobs = [self._plan_reduction(reduction, tiling) for reduction in kernel.reductions]
                self._jobs[kernel_index] = upload_to_device(np.concatenate(jobs), device)
                self._combine_kernel = jit.load_combine_kernel(device)
        self._stream = jit.get_current_stream(device)
        self._constant_columns = np.array(
            list(map(program.host_scalars.index, self._slots.constants)), dtype=np.int64
        )
        self._record_uploads = UploadCache(device)
        self._hyperparameter_uploads = UploadCache(device)

    @classmethod
    def check_available(cls) -> None:
        min_minor_version = (
            7 if torch.version.hip else 6
        )  # on AMD, 3.6 gets sqrt of a subnormal wrong
        if tuple(map(int, triton.__version__.split(".")[:2])) < (3, min_minor_version):
            raise RuntimeError(
                f"Triton 3.{min_minor_version} or later is required, but {triton.__version__} "
                "is installed. Upgrade Triton"
            )
        if get_triton_knobs().runtime.interpret != library.INTERPRETED:
            raise RuntimeError(
                "TRITON_INTERPRET changed after Triton was imported. Set it before the import"
            )
        if library.INTERPRETED:
            return
        if not torch.cuda.is_available():
            raise RuntimeError("torch finds no CUDA device, and TRITON_INTERPRET=1 is not set")
        jit.start_driver()

    @classmethod
    def supports_device(cls, device: torch.device) -> bool:
        return device.type == ("cpu" if library.INTERPRETED else "cuda")

    def verify_kernels(self) -> None:
        verification.verify_program(
            type(self), self.program, tuple(self.tile_shapes), self.device, self.uses_host_memory
        )

    def _plan_reduction(self, reduction: Reduction, tiling: Tiling) -> Int64Array:
        """Allocate the partial results of `reduction`, and return its `library.combine` jobs."""
        outer, count, inner = tiling.compute_partials_shape(reduction).T
        self._partials.append(self.device_scalars.new_empty(int((outer * count) @ inner)))
        partials = _compute_segment_addresses(self._partials[-1], outer * count * inner)
        self._records[:, self._slots.partials[reduction.name]] = partials
        if reduction.axes:
            results = _compute_segment_addresses(self.scratch[reduction.name], outer * inner)
        else:
            column = self.program.device_scalars.index(reduction.name)
            results = self._records[:, DEVICE_SCALARS] + 8 * column
        results_per_job = np.where(
            (count > _MAX_SHARED_JOB_PARTIALS) & (inner == 1), 1, library.RESULTS_PER_JOB
        )
        job_counts = -(-outer * inner // results_per_job)
        tensor_indices = np.repeat(np.arange(len(job_counts)), job_counts)
        start = (
            np.arange(len(tensor_indices)) - compute_start_offsets(job_counts)[tensor_indices]
        ) * results_per_job[tensor_indices]
        end = np.minimum(start + results_per_job[tensor_indices], (outer * inner)[tensor_indices])
        kind = np.full_like(start, library.REDUCTION_KINDS.index(reduction.kind))
        fields = [
            partials[tensor_indices],
            results[tensor_indices],
            start,
            end,
            count[tensor_indices],
            inner[tensor_indices],
            kind,
        ]
        return np.stack(fields, axis=1)

    def run_kernels(self, kernel_indices: range) -> None:
        with jit.use_device(self.device):
            if (stream := jit.get_current_stream(self.device)) != self._stream:
                self._switch_stream(stream)
            records, hyperparameters = self._upload_tables()
            for kernel_index in kernel_indices:
                if kernel_index in self._kernels:
                    launch, tile_count, tile_to_tensor = self._kernels[kernel_index]
                    launch(tile_count, stream, tile_to_tensor, records, hyperparameters)
                if kernel_index in self._jobs and len(jobs := self._jobs[kernel_index]):
                    self._combine_kernel(len(jobs), stream, jobs)

    def _upload_tables(self) -> tuple[Tensor, Tensor]:
        """Return device copies of the records and the hyperparameters. Only a change is copied."""
        # A CUDA graph owns its copies, and refills them at each replay.
        capacity = 0 if is_capturing() else self.upload_cache_size
        constants = self.host_scalars.take(self._constant_columns, axis=1)
        record_key = (
            self.pointers.tobytes(),
            self.active_mask.tobytes(),
            self.group_positions.tobytes(),
            constants.tobytes(),
        )
        records = self._record_uploads.get_or_upload(record_key, self._build_records, capacity)
        if not self.hyperparameter_names:
            return records, self.device_scalars  # The kernels do not read this argument.
        scalars = self.get_group_scalars()
        return records, self._hyperparameter_uploads.get_or_upload(
            scalars.tobytes(), scalars.copy, capacity
        )

    def _build_records(self) -> Int64Array:
        """Return a new table of the records, with the current addresses and constants."""
        records = self._records.copy()
        records[:, IS_ACTIVE] = self.active_mask
        records[:, GROUP_INDEX] = self.group_positions
        records[:, [*self._slots.buffers.values()]] = self.pointers
        constants = self.host_scalars.take(self._constant_columns, axis=1)
        records[:, [*self._slots.constants.values()]] = constants.view(np.int64)
        return records

    def _switch_stream(self, stream: int) -> None:
        """Call `record_stream` on all tables, so that none is reused while `stream` reads it."""
        self._stream = stream
        self._record_uploads.clear()
        self._hyperparameter_uploads.clear()
        tables = [
            self.device_scalars,
            *self.scratch.values(),
            *self._jobs.values(),
            *self._partials,
        ]
        for table in tables + [tile_to_tensor for *_, tile_to_tensor in self._kernels.values()]:
            table.record_stream(torch.cuda.current_stream(self.device))

    @classmethod
    def get_source(cls, program: Program) -> str:
        shapes = [
            TileShape(
                TILE_ELEMENTS,
                TILE_PARTS,
                LINE_WIDTHS if kernel.axis_groups[1] and not kernel.patch else (),
            )
            for kernel in program.kernels
        ]
        return "\n\n".join(
            f"# kernel {index}\n{codegen.generate_module(program, index, shape, jit.USES_PTX)}"
            for index, shape in enumerate(shapes)
        )

    def get_slowdown_reason(self) -> str:
        return "interpreted, because TRITON_INTERPRET is set" if library.INTERPRETED else ""


def _select_tile_size(sizes: Int64Array) -> tuple[int, int]:
    """Return a tile's (elements, parts). The interpreter is faster with fewer, larger tiles."""
    if not library.INTERPRETED:
        return TILE_ELEMENTS, TILE_PARTS
    typical_elements = 1 << int(sizes.prod(axis=1).mean()).bit_length()
    return min(max(typical_elements, TILE_ELEMENTS), _MAX_INTERPRETED_TILE), 1


def _compute_segment_addresses(tensor: Tensor, counts: Int64Array) -> Int64Array:
    """Return the addresses of consecutive segments of `tensor` with `counts` elements."""
    return tensor.data_ptr() + tensor.itemsize * compute_start_offsets(counts)
