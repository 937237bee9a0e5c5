"""The kernels that quantize a gradient to 8 bits, dequantize it, and compute its norm."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schuss._locks import create_lock
from schuss._torch_internals import NO_TORCH_FUNCTION
from schuss.backends import BackendSelector
from schuss.backends.launcher import KernelLauncher, upload_to_device
from schuss.compiler.axis_mapping import AxisMapping
from schuss.compiler.graph import Graph
from schuss.compiler.partitioner import partition_graph
from schuss.compiler.program import Program, Shape
from schuss.compiler.tracing import TensorProxy
from schuss.lowering.layout import compute_buffer_shape, get_matrix_shape
from schuss.runtime.gradients.host_buffers import HostBufferCache
from schuss.state.formats import FloatFormat
from schuss.state.gradient_format import QUANTIZED_GRADIENT_FORMAT
from schuss.state.keys import GRAD, WEIGHT
from schuss.state.noise import OFFSET_SCALAR, SEED_SCALAR, generate_noise, get_midpoint_noise

VALUES_BUFFER, SCALES_BUFFER = QUANTIZED_GRADIENT_FORMAT.get_buffers(GRAD)
_DENSE = "dense"
_STEP_COUNT = "time"
_NORM = "norm"
# The same addresses recur in each step: one table for each weight of a shape and each micro-batch.
_UPLOAD_CACHE_SIZE = 4096


class QuantizedValues(Tensor):
    """A gradient's int8 values, in its shape, with one scale for each block."""

    __torch_function__ = NO_TORCH_FUNCTION
    scales: Tensor

    @classmethod
    def allocate_like(
        cls, grad: Tensor, host_buffers: HostBufferCache | None = None
    ) -> "QuantizedValues":
        """Return uninitialized values for `grad`, in `host_buffers` or else in device memory."""
        allocate: Callable[..., Tensor] = (
            host_buffers.allocate_empty if host_buffers else torch.empty
        )
        shape = grad.shape
        device = grad.device
        quantized: Any = allocate(shape, dtype=VALUES_BUFFER.dtype, device=device)
        quantized.__class__ = cls  # `as_subclass` would create a second tensor.
        scales_shape = _compute_scales_shape(shape)
        quantized.scales = allocate(scales_shape, dtype=SCALES_BUFFER.dtype, device=device)
        return quantized  # type: ignore[no-any-return]


@cache
def _compute_scales_shape(shape: Shape) -> Shape:
    return compute_buffer_shape(SCALES_BUFFER, tuple(shape))


def _create_graph() -> Graph:
    return Graph(torch.float32, (), AxisMapping.create_shape_agnostic(has_rows=True))


@cache
def _build_encode_program(dtype: torch.dtype, count_dtype: torch.dtype, adds: bool) -> Program:
    graph = _create_graph()
    value: Any = FloatFormat(dtype).load(graph, _DENSE)
    if adds:
        value = QUANTIZED_GRADIENT_FORMAT.load(graph, GRAD) + value
    step_count = TensorProxy.create_leaf(graph, "load", _STEP_COUNT, count_dtype).cast(torch.int32)
    # The weight's stream is the cheapest. A different seed makes the noise independent of it.
    noise = partial(generate_noise, step_count, WEIGHT)
    QUANTIZED_GRADIENT_FORMAT.store(graph, GRAD, value, noise)
    return partition_graph(graph)


@cache
def _build_decode_program(dtype: torch.dtype) -> Program:
    graph = _create_graph()
    FloatFormat(dtype).store(
        graph,
        _DENSE,
        QUANTIZED_GRADIENT_FORMAT.load(graph, GRAD),
        partial(get_midpoint_noise, graph),
    )
    return partition_graph(graph)


@cache
def _build_norm_program() -> Program:
    graph = _create_graph()
    graph.measures.append(
        graph.add_measure("norm", QUANTIZED_GRADIENT_FORMAT.load(graph, GRAD).index, _NORM)
    )
    return partition_graph(graph)


class GradientCodec:
    """Runs these kernels on the gradients of one shape, on one device, in one kind of memory.

    Dense arguments are contiguous, and have that shape and device.
    """

    def __init__(
        self,
        backend_selector: BackendSelector,
        shape: Shape,
        device: torch.device,
        uses_host_memory: bool,
    ) -> None:
        self._device = device
        self._lock = create_lock()
        self._launchers: dict[Program, KernelLauncher] = {}
        self._create_launcher = partial(
            backend_selector.create_launcher,
            device=device,
            sizes=np.array([(1, *get_matrix_shape(shape))]),
            uses_host_memory=uses_host_memory,
        )

    def encode(
        self,
        quantized: QuantizedValues,
        dense: Tensor,
        seed: int,
        step_count: Tensor | float,
        *,
        adds: bool,
    ) -> None:
        """Quantize `dense` into `quantized`, or with `adds`, add `dense` to it.

        `seed` and `step_count` determine the rounding noise. `seed` must differ from the weight's.
        """
        count = _to_device_counter(self._device, step_count)
        self._run_program(
            _build_encode_program(dense.dtype, count.dtype, adds),
            quantized,
            {_DENSE: dense, _STEP_COUNT: count},
            {SEED_SCALAR: seed, OFFSET_SCALAR: 0},
        )

    def decode(self, quantized: QuantizedValues, dtype: torch.dtype) -> Tensor:
        dense = torch.empty(quantized.shape, dtype=dtype, device=self._device)
        self._run_program(_build_decode_program(dtype), quantized, {_DENSE: dense}, {})
        return dense

    def compute_norm(self, quantized: QuantizedValues, dtype: torch.dtype) -> Tensor:
        with self._lock:
            launcher = self._run_program(_build_norm_program(), quantized, {}, {})
            return launcher.device_scalars_by_name[_NORM][0].to(dtype, copy=True)

    def _run_program(
        self,
        program: Program,
        quantized: QuantizedValues,
        other_buffers: Mapping[str, Tensor],
        host_scalars: Mapping[str, int],
    ) -> KernelLauncher:
        """Run all kernels of `program` on these buffers, and keep no reference to them."""
        tensors = {
            VALUES_BUFFER.name: quantized,
            SCALES_BUFFER.name: quantized.scales,
            **other_buffers,
        }
        with self._lock:
            launcher = self._launchers.get(program) or self._add_launcher(program)
            for column, name in enumerate(program.host_scalars):
                launcher.host_scalars[0, column] = host_scalars[name]
            try:
                for name, tensor in tensors.items():
                    launcher.bind_tensor(name, 0, tensor)
                launcher.run_kernels(range(len(program.kernels)))
            finally:
                for name in tensors:
                    launcher.release_buffer(name)
        return launcher

    def _add_launcher(self, program: Program) -> KernelLauncher:
        with torch.inference_mode(False):  # The launcher must outlive inference mode.
            launcher = self._create_launcher(program)
        launcher.upload_cache_size = _UPLOAD_CACHE_SIZE
        self._launchers[program] = launcher
        return launcher


def _to_device_counter(device: torch.device, step_count: Tensor | float) -> Tensor:
    """Return `step_count` as a float tensor on `device`, without a copy if it already is one."""
    if not isinstance(step_count, Tensor):
        return torch.full((), step_count, dtype=torch.float32, device=device)
    count = step_count if step_count.device == device else upload_to_device(step_count, device)
    return count if count.dtype in (torch.float32, torch.float64) else count.float()
