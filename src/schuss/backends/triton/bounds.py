"""Proves that a divisor is far from zero and infinity, so that its division needs no scaling."""

from collections.abc import Sequence

import torch

from schuss.compiler.program import Node

_MAX_INT32 = 2**31 - 1
_MIN_NORMAL_BITS = 0x00800000  # 2**-126
_MAX_INVERTIBLE_BITS = 0x7E800000  # 2**126, whose reciprocal is the smallest normal number
_UNBOUNDED = (-_MAX_INT32 - 1, _MAX_INT32)


def has_normal_reciprocal(nodes: Sequence[Node], node_index: int) -> bool:
    """Return whether a float32 node and its reciprocal are normal numbers for every input."""
    low, high = _compute_bit_bounds(nodes, node_index)
    return low >= _MIN_NORMAL_BITS and high <= _MAX_INVERTIBLE_BITS


def _compute_bit_bounds(nodes: Sequence[Node], node_index: int) -> tuple[int, int]:
    """Return the least and the greatest value of a node's bits, read as an int32."""
    node = nodes[node_index]
    if (node.op, node.dtype) == ("abs", torch.float32):
        return 0, _MAX_INT32
    if node.op == "bitcast" and node.dtype.itemsize == 4:
        return _compute_bit_bounds(nodes, node.args[0])
    if node.dtype != torch.int32:
        return _UNBOUNDED
    if node.op == "const":
        return int(node.constant), int(node.constant)
    if node.op not in ("add", "shr", "minimum", "maximum"):
        return _UNBOUNDED
    (low, high), (other_low, other_high) = (_compute_bit_bounds(nodes, arg) for arg in node.args)
    if node.op == "minimum":
        return min(low, other_low), min(high, other_high)
    if node.op == "maximum":
        return max(low, other_low), max(high, other_high)
    if node.op == "shr" and low >= 0 and other_low >= 0 and other_high < 32:
        return low >> other_high, high >> other_low
    if node.op == "add" and low + other_low >= 0 and high + other_high <= _MAX_INT32:
        return low + other_low, high + other_high
    return _UNBOUNDED
