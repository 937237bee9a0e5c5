"""Block-quantized formats of 8 and 4 bits, in which a block of elements shares a scale.

Quantization levels are spaced evenly in the bit pattern of a float32, which approximates a
logarithm. Within an octave the bit pattern is linear, so stochastic rounding is unbiased there.
Level 0 is zero. Below the range, a signed value becomes zero and a non-negative one gets level 1,
so that underflow can only shrink the ratio of a first to a second moment.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from schuss.compiler.graph import Graph
from schuss.compiler.program import BLOCKS, ELEMENT, PAIRS, Buffer
from schuss.compiler.tracing import TensorProxy
from schuss.state.formats import (
    EXPONENT_UNIT,
    ONE_BITS,
    NoiseSource,
    StorageFormat,
    bitcast_to_float32,
    bitcast_to_int32,
    expand_upper_half,
    extract_upper_half,
    where,
)

MAGNITUDE_MASK = 0x7FFFFFFF
_SIGN_MASK = ~MAGNITUDE_MASK
_BFLOAT16_ONE_BITS = ONE_BITS >> 16
_TWO_BITS = ONE_BITS + EXPONENT_UNIT
_MAX_SCALE_BITS = ONE_BITS + 126 * EXPONENT_UNIT  # Up to here, 1 / scale is a normal float.
_MAX_RELATIVE_UNITS = 22 - 2.0**-16  # just below the top level, which rounding must not exceed
_INT4_INTERVAL_COUNT = 14.01  # between 15 levels, with a margin for rounding
_MIN_STEP_LOG2 = 19  # 1/16 of an octave, in a float32's bit pattern
_MAX_STEP_LOG2 = 25  # 4 octaves

# Used by `BlockQuantizedFormat.detect_outliers`.
_DEFAULT_SCALE = 2.0**-24
_MIN_OUTLIER_VALUE = 2.0**40
_MIN_OUTLIER_RATIO = 2.0**20
_OUTLIER_SCALE_GROWTH = 2.0**4


@dataclass(frozen=True)
class Codebook:
    """Maps levels from 0 to `max_level` to ratios of a block's scale, where the top level is 1.

    Steps are measured in the bfloat16 bit pattern of the ratio. The highest `fine_step_count` steps
    have the size 2**`fine_step_log2`. Those below the knee are 2**`coarse_ratio_log2` times larger.
    """

    max_level: int
    fine_step_count: int
    fine_step_log2: int
    coarse_ratio_log2: int

    def decode_level(self, level: TensorProxy) -> Any:
        """Return the bfloat16 bits of the ratio for `level`: the minimum of two linear maps."""
        coarse_step_log2 = self.fine_step_log2 + self.coarse_ratio_log2
        knee = _BFLOAT16_ONE_BITS - (self.fine_step_count << self.fine_step_log2)
        fine_bits = (level << self.fine_step_log2) + self._base_bits
        coarse_bits = (level << coarse_step_log2) + (
            knee - ((self.max_level - self.fine_step_count) << coarse_step_log2)
        )
        return where(level == 0, 0, fine_bits.minimum(coarse_bits))

    def encode_ratio(
        self, ratio: TensorProxy, noise: NoiseSource, min_level: TensorProxy | int
    ) -> Any:
        """Round `ratio` stochastically to a level of at least `min_level`."""
        bits = bitcast_to_int32(ratio)
        knee = ONE_BITS - (self.fine_step_count << (16 + self.fine_step_log2))
        # Compress the bits below the knee, so that all steps have the same size.
        uniform_bits = bits.maximum(
            (bits >> self.coarse_ratio_log2) + (knee - (knee >> self.coarse_ratio_log2))
        )
        steps = (
            extract_upper_half(uniform_bits + noise(16 + self.fine_step_log2))
            >> self.fine_step_log2
        )
        return (steps - (self._base_bits >> self.fine_step_log2)).clamp(min_level, self.max_level)

    @property
    def _base_bits(self) -> int:
        return _BFLOAT16_ONE_BITS - (self.max_level << self.fine_step_log2)


@dataclass(frozen=True)
class BlockQuantizedFormat(StorageFormat):
    """Quantized values with a float32 scale for each block, which is its largest magnitude."""

    signed: bool
    channels_last: bool = False  # blocks follow memory, so their meaning depends on the layout
    is_coarse = True
    bits: ClassVar[int]
    key_suffix: ClassVar[str]  # of the values' key, which identifies the format in a checkpoint

    @property
    @abstractmethod
    def codebook(self) -> Codebook: ...

    def get_buffers(self, name: str) -> tuple[Buffer, ...]:
        scale_key = f"{name}_scale_channels_last" if self.channels_last else f"{name}_scale"
        dtype = torch.int8 if self.signed else torch.uint8
        axes = {8: ELEMENT, 4: PAIRS}[self.bits]
        values = Buffer(f"{name}_{self.key_suffix}", dtype, axes)
        return values, Buffer(scale_key, torch.float32, BLOCKS)

    def decode(self, *values: TensorProxy) -> TensorProxy:
        code = values[0].cast(torch.int16)
        scale = values[1]
        half = self.codebook.decode_level(code & self.codebook.max_level if self.signed else code)
        sign = (code if self.bits == 8 else code << 12) & -0x8000  # int8 is sign-extended
        value: TensorProxy = expand_upper_half(half | sign if self.signed else half) * scale
        return value

    def encode(self, x: TensorProxy, noise: NoiseSource) -> tuple[TensorProxy, ...]:
        magnitude = bitcast_to_int32(abs(x))
        scale = bitcast_to_float32(magnitude.block_max().clamp(EXPONENT_UNIT, _MAX_SCALE_BITS))
        min_level = 0 if self.signed else _compute_min_level(magnitude)
        level = self.codebook.encode_ratio(abs(x) * (1 / scale), noise, min_level)
        sign = (extract_upper_half(bitcast_to_int32(x)) >> (16 - self.bits)) & (
            self.codebook.max_level + 1
        )
        return level | sign if self.signed else level, scale

    def detect_outliers(self, graph: Graph, name: str, new: TensorProxy) -> tuple[Any, Any]:
        """Return a mask of the inliers among the `new` values of `name`, and a replacement value.

        An outlier is not finite, or is both huge and far above its block's previous scale. The
        replacement is a multiple of that scale, so the scale soon reaches a lasting change.
        """
        scale: Any = self.load_buffers(graph, name)[1]
        scale = where(scale > 2.0**-110, scale, _DEFAULT_SCALE)  # A block of zeros has no scale.
        threshold = (scale * _MIN_OUTLIER_RATIO).clamp(_MIN_OUTLIER_VALUE, 2.0**126)
        return new <= threshold, scale * _OUTLIER_SCALE_GROWTH


def _compute_min_level(magnitude: TensorProxy) -> Any:
    """Return 1 for a non-zero `magnitude` and else 0, so that no value underflows to zero."""
    return extract_upper_half(magnitude).clamp(max=1)


@dataclass(frozen=True)
class Int8Format(BlockQuantizedFormat):
    """8 bits: 16 levels per octave near the scale, and fewer below, for a wider range."""

    bits = 8
    key_suffix = "int8"

    @property
    def codebook(self) -> Codebook:
        return Codebook(127, 80, 3, 3) if self.signed else Codebook(255, 112, 3, 2)


@dataclass(frozen=True)
class Int4Format(BlockQuantizedFormat):
    """4 bits. Signed levels are 0, 1/32, 1/16, 1/8, 1/4, 1/2, 3/4 and 1 times the scale.

    A second moment needs a far wider range in some blocks, and finer steps in most. So a non-
    negative block uses the finest step, from 1/16 to 4 octaves, with which 15 levels span its
    values. The levels are floats whose bit patterns are multiples of the step, so they do not drift
    as the block changes. The scale is the top level, with log2 of the step in its lowest five bits.
    """

    bits = 4
    key_suffix = "int4"
    codebook = Codebook(7, 2, 6, 1)

    def decode(self, *values: TensorProxy) -> TensorProxy:
        if self.signed:
            return super().decode(*values)
        level = values[0].cast(torch.int16)
        scale = bitcast_to_int32(values[1])
        step_log2 = (scale & 15).cast(torch.int16)  # within the upper half
        base_bits = extract_upper_half(scale) - (step_log2.lift(15) << step_log2)
        value: TensorProxy = expand_upper_half(
            where(level == 0, 0, (level << step_log2) + base_bits)
        )
        return value

    def encode(self, x: TensorProxy, noise: NoiseSource) -> tuple[TensorProxy, ...]:
        if self.signed:
            return super().encode(x, noise)
        magnitude = bitcast_to_int32(abs(x))
        largest = magnitude.block_max().clamp(max=_MAX_SCALE_BITS - 4 * EXPONENT_UNIT)
        smallest = (0 - (_SIGN_MASK - magnitude).block_max()) & MAGNITUDE_MASK  # but not zero
        min_step = (largest - smallest).cast(torch.float32) * (1 / _INT4_INTERVAL_COUNT)
        min_step_log2 = (bitcast_to_int32(min_step) >> 23) - ((ONE_BITS >> 23) - 1)  # rounded up
        step_log2 = min_step_log2.clamp(_MIN_STEP_LOG2, _MAX_STEP_LOG2)
        top_in_steps = (((largest - 1).clamp(min=0) >> step_log2) + 1).clamp(min=15)
        value_in_steps = extract_upper_half((magnitude >> (step_log2 - 16)) + noise(16))
        level = value_in_steps - (top_in_steps - 15).cast(torch.int16)
        level = level.clamp(_compute_min_level(magnitude), 15)
        return level, bitcast_to_float32((top_in_steps << step_log2) + step_log2)


@dataclass(frozen=True)
class RelativeInt4Format(Int4Format):
    """4 bits for a signed state, stored divided by the square root of the state `reference`.

    A first moment divided by the root of the second has a similar magnitude in all elements, so it
    needs little range. The levels are 0, 1, 2, 4, 6, 10, 14 and 22 units: the floats from 2 up with
    one mantissa bit, minus 2. The scale is the negated unit. A block with a positive scale is
    *absolute*: it holds `Int4Format` values, as release 2 wrote them under the same keys.

    A step divides by the reference before that is rounded. The update depends on the ratio, which
    is therefore unaffected by the rounding of the reference.
    """

    reference: str = ""
    reads_absolute_blocks: bool = True  # False omits that code from the kernel

    def load_with_reference(self, graph: Graph, name: str, reference: TensorProxy) -> TensorProxy:
        """Load the state `name`, and multiply it by the square root of `reference`."""
        quantized, scale = self.load_buffers(graph, name)
        value: TensorProxy = self.decode(quantized, scale) * _approximate_sqrt(reference)
        if self.reads_absolute_blocks:
            value = where(scale > 0, super().decode(quantized, scale), value)
        return value.cast(graph.dtype)

    def divide_by_reference(self, x: TensorProxy, reference: TensorProxy) -> Any:
        """Return `x / sqrt(reference)`, which is the value to pass to `store`."""
        return x / _approximate_sqrt(reference)

    def decode(self, *values: TensorProxy) -> TensorProxy:
        code = values[0].cast(torch.int16)
        scale = values[1]
        # The multiplication shifts the sign left by 12 bits, and the level by 6.
        half = (code * 0x1040) & -0x7E40 | _TWO_BITS >> 16
        shifted = expand_upper_half(half)
        signed_two = bitcast_to_float32(bitcast_to_int32(shifted) & _SIGN_MASK | _TWO_BITS)
        value: TensorProxy = (signed_two - shifted) * scale
        return value

    def encode(self, x: TensorProxy, noise: NoiseSource) -> tuple[TensorProxy, ...]:
        magnitude = bitcast_to_int32(abs(x))
        largest = bitcast_to_float32(
            magnitude.block_max().clamp(4 * EXPONENT_UNIT, _MAX_SCALE_BITS)
        )
        shifted = bitcast_to_float32(magnitude) * (_MAX_RELATIVE_UNITS / largest) + 2
        level = (extract_upper_half(bitcast_to_int32(shifted) + noise(22)) >> 6) & 7
        sign = (extract_upper_half(bitcast_to_int32(x)) >> 12) & 8
        return level | sign, largest * (-1 / 22)


def _approximate_sqrt(x: TensorProxy) -> Any:
    """Return sqrt(|x|) within 7%: never zero or infinite, and identical on all hardware."""
    return bitcast_to_float32((bitcast_to_int32(abs(x)) >> 1) + (ONE_BITS >> 1))


def apply_relative_encoding(
    format: StorageFormat, relative_to: str | None, *, reads_absolute_blocks: bool = True
) -> StorageFormat:
    """Return the relative variant of a signed int4 `format` if `relative_to` names a state."""
    if relative_to and isinstance(format, Int4Format) and format.signed:
        return RelativeInt4Format(True, format.channels_last, relative_to, reads_absolute_blocks)
    return format


QUANTIZED_FORMATS: dict[str, type[BlockQuantizedFormat]] = {
    format_class.key_suffix: format_class for format_class in (Int8Format, Int4Format)
}
"""The quantized formats, by the value of `state_dtype`."""
