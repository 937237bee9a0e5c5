"""The base class of all backends, and the size computations that they share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from schuss.backends.transfer import copy_to_reserved_memory, is_capturing
from schuss.compiler.program import (
    AXES,
    BLOCK_SIZE,
    BLOCKS,
    PAIRS,
    Axes,
    KernelSpec,
    Program,
    Reduction,
)

Int64Array = NDArray[np.int64]
_TENSOR_CONSTANT_PREFIX = "tensor."
_parent_pids: list[int] = []  # One for each fork since the import. `getpid` is a system call.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _parent_pids.append(os.getppid()))


def is_forked_process() -> bool:
    """Return whether this process is a forked child, in which OpenMP would deadlock."""
    return bool(_parent_pids)


@cache
def get_widest_float(device: torch.device) -> torch.dtype:
    """Return float64 if `device` supports it, and float32 otherwise."""
    lacks_float64 = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if lacks_float64 else torch.float64


def upload_to_device(array: NDArray[np.generic] | Tensor, device: torch.device) -> Tensor:
    """Copy `array` to `device` without synchronizing. float64 is cast if `device` lacks it.

    torch does not reuse a pinned block until the copy that reads it has run.
    """
    tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
    if tensor is not array and is_capturing():
        return copy_to_reserved_memory(tensor).to(device, non_blocking=True)
    if tensor.device == device:
        return tensor
    tensor = tensor.to(get_widest_float(device)) if tensor.dtype == torch.float64 else tensor
    if device.type in ("cuda", "xpu") and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def get_address(tensor: Tensor) -> int:
    """Return `tensor.data_ptr()` as a signed 64-bit integer. XPU addresses set the top bit."""
    return (tensor.data_ptr() + 2**63) % 2**64 - 2**63


def is_tensor_constant(name: str) -> bool:
    """Return whether the host scalar `name` is a size, seed or offset, and no hyperparameter."""
    return name.startswith(_TENSOR_CONSTANT_PREFIX)


def list_hyperparameters(program: Program) -> list[str]:
    """Return the other host scalars of `program`, which are the columns of the groups' table."""
    return [name for name in program.host_scalars if not is_tensor_constant(name)]


def compute_start_offsets(counts: Int64Array) -> Int64Array:
    """Return the exclusive prefix sum of `counts`: the offset of each consecutive segment."""
    return np.cumsum(counts) - counts


def compute_extents(sizes: Int64Array, axes: Axes) -> Int64Array:
    """Return the (matrices, rows, columns) of a value with `axes`, for each tensor in `sizes`."""
    extents = np.where([axes & axis for axis in AXES], sizes, 1)
    if axes & (BLOCKS | PAIRS):
        extents[:, 2] = -(-sizes[:, 2] // (BLOCK_SIZE if axes & BLOCKS else 2))
    return extents


def compute_kernel_sizes(kernel: KernelSpec, sizes: Int64Array) -> Int64Array:
    """Return the trip counts of the three loops of `kernel`, for each tensor in `sizes`."""
    return np.stack(
        [compute_extents(sizes, axes).prod(axis=1) for axes in kernel.axis_groups], axis=1
    )


def split_into_chunks(
    sizes: Int64Array, max_elements: int, max_columns: int
) -> tuple[Int64Array, Int64Array]:
    """Split tensors of `sizes` into chunks of at most `max_elements` and `max_columns`.

    A chunk is several matrices, several rows of one matrix, or a column range of several rows. An
    empty tensor gets one empty chunk.

    Returns:
        Each tensor's chunk count along each axis, and a table with a row for each chunk: its
        tensor index, and then (start, end, grid index) for each of the three axes.
    """
    matrices, rows, columns = np.maximum(sizes, 1).T
    height = np.maximum(max_elements // np.minimum(columns, max_columns), 1)
    chunk_shapes = np.stack(
        [np.maximum(max_elements // (rows * columns), 1), height, np.full_like(rows, max_columns)],
        1,
    )
    counts = -(-np.stack([matrices, rows, columns], 1) // chunk_shapes)
    tensor_indices = np.repeat(np.arange(len(sizes)), counts.prod(axis=1))
    remaining = (
        np.arange(len(tensor_indices)) - compute_start_offsets(counts.prod(axis=1))[tensor_indices]
    )
    fields: list[Int64Array] = []
    for axis in (2, 1, 0):
        remaining, grid_index = np.divmod(remaining, counts[tensor_indices, axis])
        start = grid_index * chunk_shapes[tensor_indices, axis]
        fields[:0] = (
            start,
            np.minimum(start + chunk_shapes[tensor_indices, axis], sizes[tensor_indices, axis]),
            grid_index,
        )
    return counts, np.stack([tensor_indices, *fields], axis=1)


def compute_partials_shape(
    reduction: Reduction, sizes: Int64Array, chunk_counts: Int64Array
) -> Int64Array:
    """Return the shape (outer, count, inner) of each tensor's partial results of `reduction`.

    They are combined along `count`. An axis that the reduction keeps has one result for each
    element, and a reduced axis has one for each chunk.
    """
    is_kept = [bool(reduction.axes & axis) for axis in AXES]
    shape = np.where(is_kept, sizes, chunk_counts)
    end = 3 - is_kept[::-1].index(False)
    start = max((axis + 1 for axis in range(end) if is_kept[axis]), default=0)
    return np.stack([part.prod(axis=1) for part in np.split(shape, [start, end], axis=1)], axis=1)


class KernelLauncher(ABC):
    """Runs one program on a list of tensors on one device. Each backend is a subclass.

    Each table has a row for each tensor. The caller fills `host_scalars` and `active_mask`, binds
    each buffer, and calls `run_kernels`. Backends assume, without checking, that the tensors of an
    active row are dense, have their buffer's dtype and size, and share one memory layout.

    Rows with equal `group_positions` have equal hyperparameters, which are the columns of
    `host_scalars` other than the tensor constants. So a backend that uploads its tables can follow
    a new `lr` with only `get_group_scalars()`. Until `assign_groups`, each row is its own group.
    """

    backend: ClassVar[str]
    capturable: ClassVar[bool] = False  # whether a CUDA graph may replay `run_kernels`
    uses_host_memory = False  # whether buffers may be host tensors: see `host_memory.py`
    upload_cache_size = 1  # number of distinct table contents cached on the device

    def __init__(self, program: Program, device: torch.device, sizes: Int64Array) -> None:
        self.program = program
        self.device = device
        self.sizes = sizes
        zeros = partial(torch.zeros, device=device)
        self.active_mask = np.ones(len(sizes), dtype=np.int64)
        self.host_scalars = np.zeros((len(sizes), len(program.host_scalars)))
        self.hyperparameter_names = list_hyperparameters(program)
        self._hyperparameter_columns = np.array(
            list(map(program.host_scalars.index, self.hyperparameter_names)), dtype=np.int64
        )
        self.assign_groups(np.arange(len(sizes)))
        self.device_scalars = zeros(
            len(sizes), len(program.device_scalars), dtype=get_widest_float(device)
        )
        columns = self.device_scalars.unbind(1)
        self.device_scalars_by_name = dict(zip(program.device_scalars, columns, strict=True))
        self.pointers = np.zeros((len(sizes), len(program.buffers)), dtype=np.int64)
        self._addresses = self.pointers.view(np.uint64).data  # Faster for single elements.
        self.tensors: dict[str, list[Tensor | None]] = {}
        self.scratch: dict[str, Tensor] = {}
        self._buffer_columns = {name: column for column, name in enumerate(program.buffers)}
        for name, buffer in program.buffers.items():
            self.release_buffer(name)
            if name in program.scratch:
                counts = compute_extents(sizes, buffer.axes).prod(axis=1).tolist()
                dtype = self.device_scalars.dtype if buffer.dtype == torch.float64 else buffer.dtype
                self.scratch[name] = zeros(sum(counts), dtype=dtype)
                for row, segment in enumerate(self.scratch[name].split(counts)):
                    self.bind_tensor(name, row, segment)

    @classmethod
    def check_available(cls) -> None:
        """Raise if the backend cannot run on this machine."""
        return

    @classmethod
    def supports_device(cls, device: torch.device) -> bool:
        """Return whether the backend can update tensors on `device`."""
        return True

    def verify_kernels(self) -> None:
        """Raise if the kernels fail a self-test. "auto" calls this before it uses them."""
        return

    def assign_groups(self, group_positions: Int64Array) -> None:
        """Set each row's group. The positions must cover 0 to the group count, without gaps."""
        self.group_positions = group_positions
        _, first_rows = np.unique(group_positions, return_index=True)
        row_offsets = np.arange(len(self.sizes))[:, None] * len(self.program.host_scalars)
        # Flat indices into `host_scalars`, for each row and for the first row of each group.
        self._hyperparameter_offsets = row_offsets + self._hyperparameter_columns
        self._group_offsets = self._hyperparameter_offsets[first_rows]

    def set_group_scalars(self, scalars: NDArray[np.float64]) -> None:
        """Fill `host_scalars` from a table of the `hyperparameter_names` for each group."""
        row_scalars = scalars.take(self.group_positions, axis=0)
        self.host_scalars.ravel()[self._hyperparameter_offsets] = row_scalars

    def get_group_scalars(self) -> NDArray[np.float64]:
        """Return a new table of the `hyperparameter_names` for each group."""
        return self.host_scalars.take(self._group_offsets)

    def bind_tensor(self, name: str, row: int, tensor: Tensor) -> None:
        """Set the tensor and the address of buffer `name` in one row."""
        self.tensors[name][row] = tensor
        self._addresses[row, self._buffer_columns[name]] = tensor.data_ptr()

    def bind_tensors(
        self, name: str, tensors: Sequence[Tensor | None], addresses: Int64Array
    ) -> None:
        """Set the tensors and the addresses of buffer `name` in all rows."""
        self.tensors[name] = list(tensors)
        self.pointers[:, self._buffer_columns[name]] = addresses

    def release_buffer(self, name: str) -> None:
        """Drop the references to the tensors of buffer `name`. Rebind it before the next run."""
        self.tensors[name] = [None] * len(self.sizes)

    @abstractmethod
    def run_kernels(self, kernel_indices: range) -> None:
        """Run these kernels on the active rows. A backend may run them tensor by tensor."""

    @classmethod
    def get_source(cls, program: Program) -> str:
        """Return the source code that this backend generates for `program`."""
        return program.text

    def get_slowdown_reason(self) -> str:
        """Return why this launcher runs below the backend's normal speed, or ""."""
        return ""
