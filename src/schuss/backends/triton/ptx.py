# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Shorter instruction sequences for NVIDIA GPUs, where quantized kernels are bound by arithmetic.

`select_instructions` replaces some nodes of a kernel by calls of the inline assembly below. All
results keep their bits, except that of the approximate division.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton.language as tl

from schuss.backends.triton.bounds import has_normal_reciprocal
from schuss.backends.triton.library import device_function
from schuss.compiler.program import ELEMENT, UINT4, Node

OPERATIONS = {
    "bounded_div": "{0} * approximate_reciprocal({1})",
    "integer_abs": "clear_sign_bit({0})",
    # An `and` and an `or` are one instruction if only one has a constant. num_programs(1) is 1.
    "or_register": "{0} | ({1} * tl.num_programs(1))",
    "shl_by_mul": "tl.mul({0}, hide_bits(1 << {1}), sanitize_overflow=False)",  # fuses with an add
    "hidden_cast": "hide_bits({0})",
}
"""The expression for each operation that `select_instructions` introduces."""

_SPLIT_NIBBLES = tl.constexpr(
    "{ .reg .b32 low, high; and.b32 low, $8, 0x0F0F0F0F; shr.u32 high, $8, 4; "
    "and.b32 high, high, 0x0F0F0F0F; "
    + "".join(
        f"prmt.b32 ${index}, {('low', 'high')[index // 4]}, 0, {0x4440 + index % 4}; "
        for index in range(8)
    )
    + "}"
)


def select_instructions(nodes: Sequence[Node]) -> list[Node]:
    """Return `nodes`, with one of the OPERATIONS in place of each that has a shorter form."""
    bitcast_inputs = {node.args[0] for node in nodes if node.op == "bitcast"}

    def select_operation(index: int, node: Node) -> str:
        operands = [nodes[arg] for arg in node.args]
        match node.op:
            case "rough_div" if has_normal_reciprocal(nodes, node.args[1]):
                return "bounded_div"
            case _ if node.axes != ELEMENT:
                return node.op
            case "abs" if node.dtype == torch.float32 and index in bitcast_inputs:
                return "integer_abs"
            case "or" if [x.op for x in operands] == ["and", "const"] and node.dtype != torch.bool:
                return "or_register"
            case "shl" if operands[1].axes not in (0, ELEMENT):
                return "shl_by_mul"
            case "cast" if node.dtype == UINT4:
                return "hidden_cast"
        return node.op

    return [replace(node, op=select_operation(index, node)) for index, node in enumerate(nodes)]


@device_function
def approximate_reciprocal(x):
    """Return 1 / x within an ulp, in one instruction. x and 1 / x must be normal numbers."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@device_function
def hide_bits(x):
    """Return the int32 `x`, and keep LLVM from merging it into its uses at a higher cost."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)


@device_function
def clear_sign_bit(x):
    """Return the absolute value of a float32, computed as an integer for its integer uses."""
    return hide_bits(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@device_function
def permute_uint4(pairs):
    """Unpack as `library.unpack_uint4` does, with one byte permutation for each value."""
    low, high = tl.inline_asm_elementwise(
        _SPLIT_NIBBLES, "=r,=r,=r,=r,=r,=r,=r,=r,r", [pairs], (tl.int32, tl.int32), True, 4
    )
    return tl.interleave(low, high)
