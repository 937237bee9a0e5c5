"""Creates, validates, decodes and converts the tensors that hold a state in a storage format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schuss.backends import BackendSelector
from schuss.compiler.axis_mapping import ALL_DIMS, AxisMapping
from schuss.compiler.graph import Graph
from schuss.compiler.partitioner import partition_graph
from schuss.compiler.program import ELEMENT, Axes, Buffer, Program, Shape
from schuss.distributed import sharding
from schuss.lowering.layout import (
    SUPPORTED_DTYPES,
    compute_buffer_shape,
    get_matrix_shape,
)
from schuss.state.allocator import StateAllocator
from schuss.state.formats import FloatFormat, StorageFormat
from schuss.state.keys import infer_stored_format
from schuss.state.memory import compute_contiguous_strides, has_valid_storage
from schuss.state.noise import get_midpoint_noise
from schuss.state.quantization import (
    BlockQuantizedFormat,
    Int4Format,
    RelativeInt4Format,
    apply_relative_encoding,
)

FLOAT32_FORMAT = FloatFormat(torch.float32)


@lru_cache
def _build_conversion_program(source: StorageFormat, target: StorageFormat) -> Program:
    """Return a program that converts the state "from" into "to", rounding to nearest."""
    graph = Graph(torch.float32, (), AxisMapping.create_shape_agnostic(has_rows=True))
    if isinstance(source, RelativeInt4Format):
        value = source.load_with_reference(graph, "from", FLOAT32_FORMAT.load(graph, "reference"))
    else:
        value = source.load(graph, "from")
    if isinstance(target, RelativeInt4Format):
        value = target.divide_by_reference(value, FLOAT32_FORMAT.load(graph, "reference"))
    target.store(graph, "to", value, partial(get_midpoint_noise, graph))
    return partition_graph(graph)


@dataclass(frozen=True)
class StateConverter:
    """Converts the state of `param`. `weight` is its local shard, as are the tensors returned."""

    param: Tensor
    weight: Tensor
    backend_selector: BackendSelector
    state_device: str | None = None  # for the tensors that become state

    @property
    def allocator(self) -> StateAllocator:
        return StateAllocator(self.weight.device, self.state_device)

    def read_as_float(
        self, entry: Mapping[str, Any], name: str, relative_to: str | None = None
    ) -> Tensor:
        """Return the weight-shaped state `name` as floats, decoding it if it is quantized."""
        source = infer_stored_format(entry, name)
        if source is None:
            raise ValueError(f"the state has no {name!r}")
        return self._decode_buffers(
            self.fetch_buffers(entry, name, source),
            apply_relative_encoding(source, relative_to),
            entry,
        )

    def has_data(self, tensor: Tensor) -> bool:
        """Return whether `tensor` has valid storage. A meta tensor suits only a meta weight."""
        return has_valid_storage(tensor) and (self.weight.is_meta or not tensor.is_meta)

    def create_buffers(
        self,
        initial: Tensor | float,
        target: StorageFormat,
        strides: Shape,
        entry: Mapping[str, Any],
    ) -> list[Tensor]:
        """Return new tensors that hold `initial` in the format `target`."""
        if isinstance(initial, Tensor):
            return self.encode_values(initial, target, strides, entry)
        if initial == 0:  # all zero bits, in every format
            return [self.allocate_zeros(buffer, strides) for buffer in target.get_buffers("")]
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        fill_value = self.weight.new_full(
            (), initial * (1 + 1j if dtype.is_complex else 1), dtype=dtype
        )
        return self.encode_values(fill_value, target, strides, entry)

    def are_formats_compatible(
        self, name: str, source: StorageFormat, target: StorageFormat
    ) -> bool:
        """Return whether the tensors of `source` can be used for `target` without conversion."""
        return source.get_buffers(name) == tuple(
            map(self._match_complex_dtype, target.get_buffers(name))
        )

    def _match_complex_dtype(self, buffer: Buffer) -> Buffer:
        """Return `buffer` with the weight's dtype if that is complex. Kernels see real pairs."""
        return Buffer(buffer.name, self.weight.dtype) if self.weight.is_complex() else buffer

    def allocate_zeros(self, buffer: Buffer, strides: Shape) -> Tensor:
        """Return a state tensor of zeros for `buffer`."""
        return self.allocator.allocate_empty(*self._describe_buffer(buffer, strides)).zero_()

    def create_temporary(self, buffer: Buffer, strides: Shape) -> Tensor:
        """Return zeros for `buffer` on the weight's device, for use in a conversion."""
        shape, dtype, strides = self._describe_buffer(buffer, strides)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.weight.device).zero_()

    def _describe_buffer(self, buffer: Buffer, strides: Shape) -> tuple[Shape, torch.dtype, Shape]:
        """Return the local shape, dtype and strides of `buffer`, given the weight's `strides`."""
        shape = self.get_buffer_shape(buffer, self.weight)
        dtype = self._match_complex_dtype(buffer).dtype
        return (
            shape,
            dtype,
            strides if buffer.axes == ELEMENT else compute_contiguous_strides(shape),
        )

    def get_buffer_shape(self, buffer: Buffer, weight: Tensor | None = None) -> Shape:
        """Return the shape of `buffer` for `weight`, by default for the unsharded parameter."""
        return compute_buffer_shape(buffer, tuple((self.param if weight is None else weight).shape))

    def fetch_buffers(
        self, entry: Mapping[str, Any], name: str, source: StorageFormat
    ) -> list[Tensor]:
        """Return the validated local tensors that hold the state `name` in the format `source`."""
        tensors = [self.get_validated_buffer(entry, buffer) for buffer in source.get_buffers(name)]
        dtype = tensors[0].dtype
        if isinstance(source, FloatFormat) and (
            dtype not in SUPPORTED_DTYPES or dtype.is_complex != self.weight.is_complex()
        ):
            raise ValueError(
                f"the weight is {self.weight.dtype}, but its state {name!r} is {dtype}"
            )
        return tensors

    def move_buffers(
        self, tensors: list[Tensor], format: StorageFormat, strides: Shape
    ) -> list[Tensor]:
        """Return the `tensors` of `format` as state for a weight with `strides`."""
        return [
            self.allocator.move_tensor(tensor, strides if buffer.axes == ELEMENT else None)
            for buffer, tensor in zip(format.get_buffers(""), tensors, strict=True)
        ]

    def get_validated_buffer(self, entry: Mapping[str, Any], buffer: Buffer) -> Tensor:
        """Return the local shard of `entry[buffer.name]`. Raise if its shape or dtype is wrong."""
        tensor = entry[buffer.name]
        expected = self.get_buffer_shape(buffer)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise ValueError(f"state {buffer.name!r} must be a dense tensor")
        if (tuple(tensor.shape), tensor.dtype) != (expected, buffer.dtype):
            raise ValueError(
                f"state {buffer.name!r} is {tensor.dtype} of shape {tuple(tensor.shape)}, where "
                f"{buffer.dtype} of shape {expected} is needed. After resizing a weight, resize "
                "its state alike or delete optimizer.state[parameter]"
            )
        local: Tensor = sharding.extract_shard_like(tensor, self.param)
        if local.shape != self.get_buffer_shape(buffer, self.weight) or not self.has_data(local):
            raise ValueError(
                f"state {buffer.name!r} has no data for this rank's shard: its storage is freed, "
                "on the meta device, or sharded differently from the weight"
            )
        return self.allocator.ensure_addressable(local)

    def wrap_shard(
        self, local: Tensor, shape: Shape, previous: Any, dims: Axes = ALL_DIMS
    ) -> Tensor:
        """Wrap `local` like the parameter, reusing `previous` if that already wraps it."""
        is_same_kind = sharding.is_dtensor(previous) == bool(
            dims and sharding.is_dtensor(self.param)
        )
        if (
            is_same_kind
            and isinstance(previous, Tensor)
            and sharding.get_local_tensor(previous) is local
        ):
            return previous
        return sharding.wrap_shard_like(local, self.param, shape, dims)

    def _decode_buffers(
        self, tensors: list[Tensor], source: StorageFormat, entry: Mapping[str, Any]
    ) -> Tensor:
        """Return the values of `tensors`, dequantized to float32 if `source` is quantized."""
        if not isinstance(source, BlockQuantizedFormat):
            return tensors[0]
        strides = compute_contiguous_strides(
            self.weight.shape, source.channels_last and self.weight.ndim > 2
        )
        tensors = replace(self, state_device=None).move_buffers(tensors, source, strides)
        return self.convert_buffers(tensors, source, FLOAT32_FORMAT, strides, entry)[0]

    def encode_values(
        self, values: Tensor, target: StorageFormat, strides: Shape, entry: Mapping[str, Any]
    ) -> list[Tensor]:
        """Return new tensors that hold `values`, broadcast to the weight, in format `target`."""
        float_format = target if isinstance(target, FloatFormat) else FLOAT32_FORMAT
        floats = self.create_temporary(float_format.get_buffers("")[0], strides)
        floats.copy_(values)
        if float_format is target:
            return [floats]
        return self.convert_buffers([floats], float_format, target, strides, entry)

    def convert_buffers(
        self,
        tensors: list[Tensor],
        source: StorageFormat,
        target: StorageFormat,
        strides: Shape,
        entry: Mapping[str, Any],
    ) -> list[Tensor]:
        """Run a kernel that converts `tensors` from `source` to `target`, and return the result.

        If either format is relative to another state, that state is read from `entry`.
        """
        sizes = np.array([(1, *get_matrix_shape(self.weight.shape))])
        launcher = self.backend_selector.create_launcher(
            _build_conversion_program(source, target), self.weight.device, sizes
        )
        results = [self.create_temporary(buffer, strides) for buffer in target.get_buffers("to")]
        buffers = source.get_buffers("from") + target.get_buffers("to")
        for buffer, tensor in zip(buffers, tensors + results, strict=True):
            launcher.bind_tensor(buffer.name, 0, tensor)
        for format in (source, target):
            if isinstance(format, RelativeInt4Format):
                values = self.read_as_float(entry, format.reference)
                (reference,) = self.encode_values(values, FLOAT32_FORMAT, strides, entry)
                launcher.bind_tensor("reference", 0, reference)
        launcher.run_kernels(range(len(launcher.program.kernels)))
        return results


def has_relative_blocks(entry: Mapping[str, Any], name: str) -> bool:
    """Return whether this rank holds `RelativeInt4Format` blocks of `name`. This synchronizes."""
    scales = get_signed_int4_scales(entry, name)
    return scales is not None and bool((scales < 0).any())


def get_signed_int4_scales(entry: Mapping[str, Any], name: str) -> Tensor | None:
    """Return the local scales of `name` if it is valid signed int4 state, and else None."""
    if isinstance(format := infer_stored_format(entry, name), Int4Format):
        values, scales = (entry[buffer.name] for buffer in format.get_buffers(name))
        if getattr(values, "dtype", None) == torch.int8 and isinstance(scales, Tensor):
            local_scales: Tensor = sharding.get_local_tensor(scales)
            is_valid = (local_scales.layout, local_scales.dtype) == (
                torch.strided,
                torch.float32,
            ) and not local_scales.is_meta
            if is_valid and has_valid_storage(local_scales):
                return local_scales
    return None
