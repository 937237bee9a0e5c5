"""Runs a batched extern call, such as Newton-Schulz, in place on the step's workspace."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor

from schuss.backends.launcher import KernelLauncher
from schuss.compiler.program import BatchedFunction, ExternCall
from schuss.distributed.batch_exchange import create_batch_exchange
from schuss.runtime.binding.bound_parameter import BoundParameter
from schuss.runtime.extern.workspace import align_size
from schuss.state.memory import are_strides_equivalent, compute_contiguous_strides


class BatchedCallRunner:
    """Runs one batched call for the parameters of a bucket that have gradients.

    One kernel writes the operands into the workspace, and a later one reads the results from the
    same addresses. A step calls `bind_buffers`, the first kernel, `start_gather`, `run_function`,
    `exchange.finish_scatter`, the later kernel and `release_buffers`, in that order.

    Attributes:
        buffer_bytes: The workspace that the call occupies from `bind_buffers` on.
        scratch_bytes: The workspace that it needs only during `run_function`.
    """

    def __init__(
        self,
        call: ExternCall,
        launcher: KernelLauncher,
        binding: BoundParameter,
        loads_by_mesh: dict[Any, list[int]],
    ) -> None:
        self.call = call
        self.positions: list[int] = launcher.active_mask.nonzero()[0].tolist()
        self._function = function = cast(BatchedFunction, call.function)
        self._launcher = launcher
        self._buffer_names = call.args[0].leaf.name, call.name
        self._use_kernels = launcher.backend == "triton"
        self._shape = tuple(binding.weight.shape)
        self._strides = binding.layout.strides
        self._buffers: tuple[Tensor, ...] = ()
        self.exchange = create_batch_exchange(
            binding.work_group,
            binding.weight,
            len(self.positions),
            is_stack=function.is_stack,
            cost=function.estimate_cost(),
            loads_by_mesh=loads_by_mesh,
        )

        item_size = function.dtype.itemsize
        self._shard_bytes = len(self.positions) * math.prod(self._shape) * item_size
        self._staging_bytes = self.exchange.staging_elements * item_size
        self.buffer_bytes = align_size(self._shard_bytes) + align_size(self._staging_bytes)
        # Kernels follow the weight's memory format, and the function needs row-major operands.
        is_row_major = are_strides_equivalent(
            self._shape, self._strides, compute_contiguous_strides(self._shape)
        )
        self._copy_bytes = 0 if is_row_major else self.exchange.operand_elements * item_size
        self.scratch_bytes = align_size(self._copy_bytes) + function.prepare(
            self.exchange.operand_elements, launcher.device, use_kernels=self._use_kernels
        )

    def bind_buffers(self, memory: Tensor) -> None:
        """Point the kernels' operand and result buffers at `memory`, which has `buffer_bytes`."""
        dtype = self._function.dtype
        shards = memory[: self._shard_bytes].view(dtype)
        shards = shards.as_strided(
            (len(self.positions), *self._shape), (math.prod(self._shape), *self._strides)
        )
        staging = memory[align_size(self._shard_bytes) :][: self._staging_bytes].view(dtype)
        self._buffers = shards, staging
        for position, shard in zip(self.positions, shards, strict=True):
            for name in self._buffer_names:
                self._launcher.bind_tensor(name, position, shard)

    def start_gather(self) -> None:
        self.exchange.start_gather(*self._buffers)

    def run_function(self, scratch: Tensor, scalars: Sequence[tuple[float, ...]]) -> None:
        """Process this rank's operands and start to return them. `scalars` follow `positions`."""
        operands = row_major_operands = self.exchange.finish_gather()
        if self._copy_bytes:
            row_major_operands = scratch[: self._copy_bytes].view(operands.dtype)
            row_major_operands = row_major_operands.view(operands.shape).copy_(operands)
            scratch = scratch[align_size(self._copy_bytes) :]

        start = 0
        with torch.no_grad():
            for arguments, run in groupby(scalars[index] for index in self.exchange.owned):
                end = start + len(list(run))
                batch = row_major_operands[start:end]
                self._function(batch, scratch, *arguments, use_kernels=self._use_kernels)
                start = end
        if self._copy_bytes:
            operands.copy_(row_major_operands)
        self.exchange.start_scatter()

    def release_buffers(self) -> None:
        """Drop every reference to the workspace."""
        self._buffers = ()
        self.exchange.release_buffers()
        for name in self._buffer_names:
            self._launcher.release_buffer(name)
