"""Storage formats: how a tensor is kept in memory between steps.

Each is written in traced operations, so it becomes part of the rule's own pass on every backend.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch

from schuss.compiler.axis_mapping import ALL_DIMS, PER_BLOCK
from schuss.compiler.graph import Graph
from schuss.compiler.program import BLOCKS, PAIRS, UINT4, Axes, Buffer
from schuss.compiler.tracing import TensorProxy

NoiseSource = Callable[[int], TensorProxy]
"""Maps a bit width to random integers. A format that never calls it needs no step count."""

_EXPONENT_MASK = 0x7F800000
ONE_BITS = 0x3F800000
EXPONENT_UNIT = 1 << 23  # the distance between the bits of x and of 2x


class StorageFormat(ABC):
    """Describes how the tensor called `name` is encoded in one or more buffers."""

    is_coarse: ClassVar[bool] = False  # whether it rounds stochastically, to at most 11 bits

    @abstractmethod
    def get_buffers(self, name: str) -> tuple[Buffer, ...]:
        """Return the buffers of the tensor `name`, with the dtypes that they have in torch."""

    @abstractmethod
    def decode(self, *values: TensorProxy) -> TensorProxy:
        """Return the float value that the loaded `values`, one for each buffer, encode."""

    @abstractmethod
    def encode(self, x: TensorProxy, noise: NoiseSource) -> tuple[TensorProxy, ...]:
        """Return the value to store in each buffer, so that together they encode `x`."""

    def load_buffers(self, graph: Graph, name: str, axes: Axes = ALL_DIMS) -> list[TensorProxy]:
        """Add a load of each buffer of `name` to `graph`, without decoding."""
        loads = []
        for buffer in self.get_buffers(name):
            dtype = _get_kernel_dtype(buffer)
            load_axes = PER_BLOCK if buffer.axes == BLOCKS else axes
            loads.append(TensorProxy.create_leaf(graph, "load", buffer.name, dtype, load_axes))
        return loads

    def load(self, graph: Graph, name: str, axes: Axes = ALL_DIMS) -> TensorProxy:
        """Load and decode the tensor `name`, and cast it to the compute dtype."""
        value = self.decode(*self.load_buffers(graph, name, axes))
        return value.cast(graph.get_compute_dtype(axes))

    def store(
        self, graph: Graph, name: str, x: TensorProxy, noise: NoiseSource, axes: Axes = ALL_DIMS
    ) -> None:
        """Encode `x`, and add a store of each buffer of `name` to `graph`."""
        encoded = self.encode(x.cast(graph.dtype).broadcast(axes), noise)
        for buffer, value in zip(self.get_buffers(name), encoded, strict=True):
            graph.stores[buffer.name] = value.cast(_get_kernel_dtype(buffer)).index


def _get_kernel_dtype(buffer: Buffer) -> torch.dtype:
    """Return the dtype in which kernels load and store `buffer`."""
    # bfloat16 is the upper half of a float32, so integer operations convert it on any hardware.
    dtype = torch.int16 if buffer.dtype == torch.bfloat16 else buffer.dtype
    return UINT4 if buffer.axes == PAIRS else dtype


def bitcast_to_int32(x: TensorProxy) -> Any:
    return x.cast(torch.float32).bitcast(torch.int32)


def bitcast_to_float32(bits: TensorProxy) -> Any:
    return bits.bitcast(torch.float32)


def extract_upper_half(bits: TensorProxy) -> Any:
    """Return the upper 16 of the 32 `bits`, as an int16."""
    return (bits >> 16).cast(torch.int16)


def expand_upper_half(half: TensorProxy) -> Any:
    """Return the float32 whose upper 16 bits are `half`, and whose lower bits are zero."""
    return bitcast_to_float32(half.cast(torch.int32) << 16)


def where(condition: TensorProxy, a: Any, b: Any) -> Any:
    return condition.apply("where", condition, a, b)


def _round_to_bfloat16(x: TensorProxy, rounding_offset: TensorProxy | int) -> Any:
    """Return the bfloat16 bits of `x`, truncated after `rounding_offset` is added to its bits."""
    tamed = x.apply("tame", x.cast(torch.float32))  # A NaN must not carry into the sign bit.
    return extract_upper_half(bitcast_to_int32(tamed) + rounding_offset)


def _compute_float16_ulp(x: TensorProxy) -> Any:
    """Return the distance between the two float16 numbers around `x`."""
    exponent_bits = bitcast_to_int32(x) & _EXPONENT_MASK
    clamped = exponent_bits.clamp(ONE_BITS - 14 * EXPONENT_UNIT, ONE_BITS + 16 * EXPONENT_UNIT)
    return bitcast_to_float32(clamped) * 2**-10


@dataclass(frozen=True)
class FloatFormat(StorageFormat):
    """A float dtype, rounded to nearest."""

    dtype: torch.dtype

    def get_buffers(self, name: str) -> tuple[Buffer, ...]:
        return (Buffer(name, self.dtype),)

    def decode(self, *values: TensorProxy) -> TensorProxy:
        if self.dtype == torch.bfloat16:
            return cast(TensorProxy, expand_upper_half(values[0]))
        return values[0].cast(torch.float32) if self.dtype == torch.float16 else values[0]

    def encode(self, x: TensorProxy, noise: NoiseSource) -> tuple[TensorProxy, ...]:
        return (self.round_to_nearest(x),)

    def round_to_nearest(self, x: TensorProxy) -> TensorProxy:
        """Return `x` as kernels store it. Ties go to even."""
        if self.dtype == torch.bfloat16:
            return cast(
                TensorProxy, _round_to_bfloat16(x, 0x7FFF + ((bitcast_to_int32(x) >> 16) & 1))
            )
        return x.cast(torch.float32).cast(self.dtype) if self.dtype == torch.float16 else x


@dataclass(frozen=True)
class StochasticFormat(FloatFormat):
    """A 16-bit float with stochastic rounding, whose expected value is exact."""

    is_coarse = True

    def encode(self, x: TensorProxy, noise: NoiseSource) -> tuple[TensorProxy, ...]:
        if self.dtype == torch.bfloat16:
            return (_round_to_bfloat16(x, noise(16)),)
        # float16 has subnormals within float32's normal range, so adding to the bits would not do.
        ulp = _compute_float16_ulp(x)
        in_range = abs(x) < 65504
        ulp_count = where(in_range, abs(x), 0.0) / ulp
        floor = ulp_count.cast(torch.int32).cast(torch.float32)
        rounds_up = noise(16).cast(torch.float32) + 0.5 < (ulp_count - floor) * 2**16
        rounded = (floor + rounds_up) * ulp
        return (where(in_range, where(x < 0, -rounded, rounded), x),)


@dataclass(frozen=True)
class CompensatedFormat(FloatFormat):
    """A 16-bit float, and an int16 residual that holds the rounding error of the float32 value.

    The residual is a fraction of the weight's ULP, and is used only if the sum rounds back to the
    weight. So a stale residual cannot change a weight that the user has overwritten.
    """

    def get_buffers(self, name: str) -> tuple[Buffer, ...]:
        return Buffer(name, self.dtype), Buffer(f"{name}_residual", torch.int16)

    def decode(self, *values: TensorProxy) -> TensorProxy:
        x = super().decode(values[0])
        residual = values[1].cast(torch.int32)
        if self.dtype == torch.bfloat16:
            is_residual_valid = (x != 0) & x.isfinite()
            master = bitcast_to_float32(bitcast_to_int32(x) + residual)
        else:
            master = x + residual.cast(torch.float32) * (_compute_float16_ulp(x) * 2**-15)
            is_residual_valid = master.cast(torch.float16).cast(torch.float32) == x
        value: TensorProxy = where(is_residual_valid, master, x)
        return value

    def encode(self, x: TensorProxy, noise: NoiseSource) -> tuple[TensorProxy, ...]:
        if self.dtype == torch.bfloat16:
            # The store truncates the residual to the lower 16 bits, which are read as signed.
            return _round_to_bfloat16(x, 0x8000), bitcast_to_int32(x)
        rounded = x.cast(torch.float16).cast(torch.float32)
        rounding_error = where(rounded.isfinite(), x - rounded, 0.0)
        return rounded, (rounding_error / _compute_float16_ulp(rounded) * 2**15).cast(torch.int32)


FLOAT_FORMATS: dict[str, StorageFormat] = {
    "float32": FloatFormat(torch.float32),
    "bfloat16": StochasticFormat(torch.bfloat16),
}
"""The unquantized formats, by the value of `state_dtype`."""
