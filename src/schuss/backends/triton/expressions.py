"""Each primitive as a Triton expression. All but the `rough_` ones round as in IEEE 754."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from schuss.compiler.graph import COMPARISONS
from schuss.compiler.program import UINT4, Node

_COMMON_OPS = {
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "where": "tl.where({0}, {1}, {2})",
    "cast": "{0}.to({dtype})",
    "bitcast": "{0}.to({dtype}, bitcast=True)",
}
_INTEGER_OPS = {
    **_COMMON_OPS,
    **{op: f"tl.{op}({{0}}, {{1}}, sanitize_overflow=False)" for op in ("add", "sub", "mul")},
    "minimum": "tl.minimum({0}, {1})",
    "maximum": "tl.maximum({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to(tl.int32)",
}
_FLOAT64_OPS = {
    **_COMMON_OPS,
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fmod": "{0} % {1}",
    "neg": "{0} * -1.0",  # in Triton 3.6, -x is 0 - x, which loses the sign of a zero
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "pow": "compute_power({0}, {1})",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
}
# In float32, Triton's `/`, `sqrt` and `exp` are approximations.
_FLOAT32_OPS = {
    **_FLOAT64_OPS,
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "rough_div": "{0} / {1}",
    "rough_sqrt": "tl.sqrt_rn({0})" if torch.version.hip else "tl.sqrt({0})",  # AMD's flushes
    "mul_add": "tl.fma({0}, {1}, {2})",
    "mul_sub": "tl.fma({0}, {1}, {2} * -1.0)",
    "tame": "tl.where({0} == {0}, {0}, float('nan'))",
    "exp": "tl.exp({0}.to(tl.float64)).to(tl.float32)",
    "pow": "compute_power({0}.to(tl.float64), {1}.to(tl.float64)).to(tl.float32)",
}


def get_register_type(dtype: torch.dtype) -> str:
    """Return the Triton type that holds `dtype` in registers. int16 and uint4 use int32."""
    register_types = {torch.bool: "tl.int1", torch.int16: "tl.int32", UINT4: "tl.int32"}
    return register_types.get(dtype) or get_memory_type(dtype)


def get_memory_type(dtype: torch.dtype) -> str:
    """Return the Triton type that holds `dtype` in memory."""
    return str(dtype).replace("torch.", "tl.")


def format_constant(number: float, dtype: torch.dtype) -> str:
    """Return a scalar constant's expression. Infinity, NaN and -0.0 are written as bits."""
    if math.isfinite(number) and repr(number) != "-0.0":
        return f"tl.full((), {number!r}, {get_register_type(dtype)})"
    bits = np.array(number, f"f{dtype.itemsize}").view(f"i{dtype.itemsize}")
    integer = f"tl.full((), {bits}, tl.int{8 * dtype.itemsize})"
    return f"{integer}.to({get_register_type(dtype)}, bitcast=True)"


def format_operation(node: Node, args: Sequence[str]) -> str:
    """Return the expression that applies the operation of `node` to the variables `args`."""
    templates = {torch.float64: _FLOAT64_OPS, torch.float32: _FLOAT32_OPS}.get(
        node.dtype, _INTEGER_OPS
    )
    text = templates[node.op].format(*args, dtype=get_register_type(node.dtype))
    if node.op in COMPARISONS and not node.axes:
        # The interpreter would broadcast a scalar comparison in its operands' dtype.
        return f"tl.where({text}, True, False)"
    return text
