"""The format of gradients under `grad_dtype="int8"`."""

from dataclasses import dataclass, replace

import torch

from schuss.compiler.tracing import TensorProxy
from schuss.state.formats import (
    EXPONENT_UNIT,
    ONE_BITS,
    NoiseSource,
    bitcast_to_float32,
    bitcast_to_int32,
    expand_upper_half,
    extract_upper_half,
    where,
)
from schuss.state.quantization import MAGNITUDE_MASK, Codebook, Int8Format

_SIGN_BIT = 0x80
_INFINITY_LEVEL = 126
_NAN_LEVEL = 127
# Added to these two levels, it gives the bfloat16 bits of infinity and of a NaN.
_NONFINITE_OFFSET = 0x7F80 - _INFINITY_LEVEL
_MAX_SCALE_BITS = ONE_BITS + 126 * EXPONENT_UNIT  # Up to here, 1 / scale is a normal float.


@dataclass(frozen=True)
class _GradientFormat(Int8Format):
    """Signed int8, with the two highest levels reserved for infinity and NaN.

    A block's scale comes from its finite elements. So a non-finite element does not affect the
    others, and clamping or masking removes it as from an unquantized gradient.
    """

    @property
    def codebook(self) -> Codebook:
        return replace(super().codebook, max_level=_INFINITY_LEVEL - 1)

    def decode(self, *values: TensorProxy) -> TensorProxy:
        code = values[0].cast(torch.int16)
        level = code & (_SIGN_BIT - 1)
        half = where(
            level < _INFINITY_LEVEL, self.codebook.decode_level(level), level + _NONFINITE_OFFSET
        )
        value: TensorProxy = expand_upper_half(half | (code & -0x8000)) * values[1]
        return value

    def encode(self, x: TensorProxy, noise: NoiseSource) -> tuple[TensorProxy, ...]:
        scale = _compute_finite_scale(x)
        finite_level = self.codebook.encode_ratio(abs(x) * (1 / scale), noise, 0)
        half = extract_upper_half(bitcast_to_int32(x))
        # For a finite `x`, this is positive only above the largest scale, and so at the top level.
        nonfinite_level = ((half & 0x7FFF) - _NONFINITE_OFFSET).clamp(max=_NAN_LEVEL)
        return finite_level.maximum(nonfinite_level) | ((half >> 8) & _SIGN_BIT), scale


def _compute_finite_scale(x: TensorProxy) -> TensorProxy:
    """Return the largest finite magnitude in each block of `x`."""
    # The increment overflows the exponent of a non-finite value into the sign bit.
    incremented = (bitcast_to_int32(x) & MAGNITUDE_MASK) + EXPONENT_UNIT
    largest = incremented.block_max().clamp(2 * EXPONENT_UNIT, _MAX_SCALE_BITS + EXPONENT_UNIT)
    scale: TensorProxy = bitcast_to_float32(largest - EXPONENT_UNIT)
    return scale


QUANTIZED_GRADIENT_FORMAT = _GradientFormat(signed=True)
