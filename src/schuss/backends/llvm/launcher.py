"""Runs compiled kernels on many tensors at once, through a table of their addresses."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from schuss.backends.launcher import (
    Int64Array,
    KernelLauncher,
    compute_kernel_sizes,
    compute_partials_shape,
    compute_start_offsets,
    is_forked_process,
    split_into_chunks,
)
from schuss.backends.llvm import jit
from schuss.backends.llvm.context import CONTEXT_FIELDS, GRID_WIDTH, QUEUE_WIDTH
from schuss.backends.llvm.module import generate_module
from schuss.backends.llvm.target import get_host_target
from schuss.compiler.program import BLOCK_SIZE, KernelSpec, Program

CHUNK_ELEMENTS = 1 << 15
"""Elements that a thread claims at once. Fixed, so that sums are independent of thread count."""
# (elements, columns) of a chunk, so that per-column partial sums are few and stay in cache.
_COLUMN_REDUCTION_CHUNK = (1 << 18, 1 << 11)
_ELEMENTS_PER_THREAD = 1 << 15  # less work finishes before another thread wakes up
_TENSORS_PER_THREAD = 4  # a tensor above 1/4 of a thread's work is split among threads


def _compute_loop_sizes(kernel: KernelSpec, sizes: Int64Array) -> Int64Array:
    """Return the trip counts of `kernel`.

    Rows of full blocks merge into one long row, which fills the bands of `QuantizedLoopEmitter`.
    """
    loop_sizes = compute_kernel_sizes(kernel, sizes)
    has_full_blocks = (loop_sizes[:, 2] % BLOCK_SIZE == 0) & kernel.has_only_blocks
    loop_sizes[has_full_blocks, 2] *= loop_sizes[has_full_blocks, 1]
    loop_sizes[has_full_blocks, 1] = 1
    return loop_sizes


class _Launch:
    """A prepared call of one entry point, with `items` divided among threads by their `costs`.

    `items` are chunk or tensor indices. `module.py` lists the entry points, and `context.py` the
    fields of their argument, of which `context_fields` has those that all launches share.
    """

    def __init__(
        self,
        module: jit.CompiledModule,
        context_fields: dict[str, int],
        entry_point: str,
        items: Int64Array,
        costs: Int64Array,
        max_threads: int,
    ) -> None:
        self._prepare = module["prepare"]
        self._entry = module[entry_point]
        self._items = np.array(items)
        cumulative_costs = np.cumsum(costs)
        self._thread_count = thread_count = max(
            1, min(max_threads, len(items), int(cumulative_costs[-1]) // _ELEMENTS_PER_THREAD)
        )
        boundaries = (
            np.searchsorted(
                cumulative_costs, cumulative_costs[-1] * np.arange(1, thread_count) // thread_count
            )
            + 1
        )
        queues = np.zeros((thread_count, QUEUE_WIDTH), dtype=np.int64)
        queues[:, 0] = [0, *boundaries]
        queues[:, 1] = [*boundaries, len(items)]
        self._queues = queues.data.cast("B")  # a memoryview is faster to reset than an array
        self._initial_queues = queues.tobytes()
        launch_fields = dict(thread_count=thread_count, float_mode=0)
        launch_fields |= dict(queues=queues.ctypes.data, items=self._items.ctypes.data)
        self._context = np.array(
            [(context_fields | launch_fields)[field] for field in CONTEXT_FIELDS], dtype=np.uint64
        )
        self._context_address = self._context.ctypes.data

    def __call__(self) -> None:
        """Reset the queues and run the entry point. ctypes releases the GIL during the call."""
        self._queues[:] = self._initial_queues
        self._prepare(0, 1, self._context_address)
        if self._thread_count == 1:
            self._entry(0, 1, self._context_address)
        elif jit.get_parallel_for()(0, self._thread_count, 1, self._entry, self._context_address):
            raise RuntimeError(
                f"torch_parallel_for failed to run a kernel on {self._thread_count} threads"
            )


class LlvmLauncher(KernelLauncher):
    """Runs a program as JIT-compiled SIMD code on the CPU."""

    backend = "llvm"

    def __init__(self, program: Program, device: torch.device, sizes: Int64Array) -> None:
        super().__init__(program, device, sizes)
        self._module = jit.compile_program(program, get_host_target())
        self._launches: dict[tuple[range, int], list[_Launch]] = {}  # by kernels and thread count
        self._partials: list[NDArray[np.float64]] = []
        chunks: list[Int64Array] = []
        grids = []
        partials = [np.zeros((len(sizes), 0), np.int64)]
        for kernel in program.kernels:
            loop_sizes = _compute_loop_sizes(kernel, sizes)
            counts, kernel_chunks = split_into_chunks(
                loop_sizes,
                *(_COLUMN_REDUCTION_CHUNK if kernel.reduces_columns else (CHUNK_ELEMENTS,) * 2),
            )
            end = sum(map(len, chunks)) + counts.prod(axis=1).cumsum()
            grids += [loop_sizes, counts, end - counts.prod(axis=1), end]
            chunks.append(kernel_chunks)
            for reduction in kernel.reductions:
                shape = compute_partials_shape(reduction, loop_sizes, counts)
                self._partials.append(np.zeros(shape.prod(axis=1).sum()))
                partials += [
                    self._partials[-1].ctypes.data + 8 * compute_start_offsets(shape.prod(axis=1)),
                    shape,
                ]
        self._chunks = np.concatenate(chunks)
        self._grids = np.column_stack(grids)
        tables = dict(chunks=self._chunks, grids=self._grids, partials=np.column_stack(partials))
        tables |= dict(
            active_mask=self.active_mask, pointers=self.pointers, host_scalars=self.host_scalars
        )
        self._tables = {name: np.ascontiguousarray(table) for name, table in tables.items()}

    @classmethod
    def check_available(cls) -> None:
        jit.get_parallel_for()

    @classmethod
    def supports_device(cls, device: torch.device) -> bool:
        return device.type == "cpu"

    def run_kernels(self, kernel_indices: range) -> None:
        thread_count = 1 if is_forked_process() else torch.get_num_threads()
        key = kernel_indices, thread_count
        launches = self._launches.get(key)
        if launches is None:
            launches = self._launches[key] = list(self._plan_launches(*key))
        for launch in launches:
            launch()

    def _plan_launches(self, kernel_indices: range, thread_count: int) -> Iterator[_Launch]:
        """Yield a launch per kernel for the large tensors, and one launch for all the others.

        In the latter, one thread runs all kernels on a tensor while that tensor is in its cache.
        """
        fields = {name: table.ctypes.data for name, table in self._tables.items()}
        fields |= dict(
            device_scalars=self.device_scalars.data_ptr(),
            first_kernel=kernel_indices.start,
            end_kernel=kernel_indices.stop,
        )
        launch = partial(_Launch, self._module, fields)
        element_counts = self.sizes.prod(axis=1)
        max_unsplit_elements = max(
            CHUNK_ELEMENTS, element_counts.sum() // (_TENSORS_PER_THREAD * thread_count)
        )
        order = np.argsort(-element_counts, kind="stable")
        split_tensors, unsplit_tensors = np.split(
            order, [(element_counts > max_unsplit_elements).sum()]
        )
        for kernel_index in kernel_indices if len(split_tensors) else ():
            kernel = self.program.kernels[kernel_index]
            # The last two entries of a grid are the start and end indices of its chunks.
            bounds = self._grids[split_tensors, GRID_WIDTH * kernel_index + 6 :]
            chunks = np.concatenate([np.arange(first, end) for first, end in bounds[:, :2]])
            # Each chunk's element count: the product of end - start over the three axes.
            costs = (self._chunks[chunks, 2::3] - self._chunks[chunks, 1::3]).prod(axis=1)
            yield launch(
                f"pass{kernel_index}",
                chunks if any(kernel.axis_groups) else split_tensors,
                costs,
                thread_count,
            )
            if kernel.reductions:
                yield launch(
                    f"combine_entry{kernel_index}", split_tensors, np.ones_like(split_tensors), 1
                )
        if len(unsplit_tensors):
            round_robin = np.concatenate(
                [unsplit_tensors[thread::thread_count] for thread in range(thread_count)]
            )
            yield launch("all", round_robin, element_counts[round_robin], thread_count)

    @classmethod
    def get_source(cls, program: Program) -> str:
        return generate_module(program, get_host_target())

    def get_slowdown_reason(self) -> str:
        return (
            "one thread, because torch's thread pool does not survive a fork"
            if is_forked_process()
            else ""
        )
