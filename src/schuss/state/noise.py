"""Noise for stochastic rounding: a hash of step, tensor and element.

It has no state and leaves torch's generator alone, so resumed runs and replicas agree bit for bit.
"""

import zlib
from typing import Any

import torch

from schuss.compiler.graph import Graph
from schuss.compiler.tracing import TensorProxy
from schuss.state.keys import WEIGHT

SEED_SCALAR = "tensor.seed"
"""The name of the host scalar that holds a parameter's seed, which is below 2**31."""
OFFSET_SCALAR = "tensor.offset"
"""The name of the host scalar that holds the index of a shard's first element, below 2**31."""
_SLOPE = 2 * 0x9E3779B1


def _hash_int32(x: TensorProxy) -> Any:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    return (x ^ (x >> 15)) * 0x846CA68B


def wrap_to_int32(number: TensorProxy) -> Any:
    """Return an integer-valued `number` modulo 2**31, as an int32."""
    return number.apply("fmod", number, 2**31).cast(torch.int32)


def _compute_start_index(step: TensorProxy) -> Any:
    """Return a hash of `step` and the seed, plus the shard's offset.

    For a float `step`, the per-tensor kernel computes this. An int32 `step` avoids that launch.
    """
    seed, offset = (
        TensorProxy.create_leaf(step.graph, "host_scalar", name)
        for name in (SEED_SCALAR, OFFSET_SCALAR)
    )
    is_integer = step.node.dtype == torch.int32
    step_int32 = step if is_integer else wrap_to_int32(step)
    hashed = _hash_int32(_hash_int32(step_int32 * 0x846CA68B) + seed.cast(torch.int32)) >> 1
    if is_integer:
        return hashed + offset.cast(torch.int32)
    return wrap_to_int32(hashed.cast(torch.float64) + offset)


def generate_noise(step: TensorProxy, stream: str, bits: int) -> TensorProxy:
    """Return uniform integers in [0, 2**bits), independent for each `step` and `stream` name.

    They are the upper bits of the square of an odd number, times a factor for the stream. The odd
    number grows linearly with the element's index. Without the square, the rounding errors of a
    matrix would have a low rank, and those of two steps would be correlated.
    """
    start = _compute_start_index(step) * _SLOPE + 1
    odd: Any = TensorProxy(step.graph, step.graph.add_ramp(start.index, _SLOPE))
    square = odd * odd
    if stream != WEIGHT:
        square = square * (zlib.crc32(stream.encode()) | 1)
    uniform: TensorProxy = square >> (32 - bits)
    return uniform


def get_midpoint_noise(graph: Graph, bits: int) -> TensorProxy:
    """Return the constant 2**(bits - 1), which turns stochastic rounding into round-to-nearest."""
    return TensorProxy(graph, graph.add_constant(2 ** (bits - 1), torch.int32))
