"""The instruction selection for NVIDIA GPUs, which Triton's interpreter cannot run."""

import numpy as np
import pytest
import torch

import schuss
from schuss.backends.triton import codegen, ptx, tiling
from schuss.backends.triton.bounds import has_normal_reciprocal
from schuss.compiler.program import ELEMENT, Node

from support.cases import make_weights, run_steps

ONE_BITS = 0x3F800000
MIN_BITS = 0x00800000
MAX_BITS = 0x7E800000
INTEGER_OPERATIONS = {
    "add": np.add,
    "shr": lambda bits, amount: (bits.view(np.uint32) >> np.uint32(amount)).view(np.int32),
    "minimum": np.minimum,
    "maximum": np.maximum,
    "xor": np.bitwise_xor,
}
# Each entry is (whether the input's sign is cleared, the operations on its bits, the verdict).
CHAINS = [
    (True, [("shr", 1), ("add", ONE_BITS >> 1)], True),
    (False, [("shr", 1), ("add", ONE_BITS >> 1)], False),
    (False, [("maximum", MIN_BITS), ("minimum", MAX_BITS)], True),
    (False, [("maximum", MIN_BITS - 1), ("minimum", MAX_BITS)], False),
    (False, [("maximum", MIN_BITS), ("minimum", MAX_BITS + 1)], False),
    (True, [("add", ONE_BITS), ("minimum", MAX_BITS)], False),  # The addition wraps.
    (False, [("maximum", ONE_BITS), ("minimum", ONE_BITS), ("xor", ONE_BITS)], False),
    (True, [], False),
]


def build_nodes(takes_abs, operations):
    nodes = [Node("load", (), torch.float32, ELEMENT, "x")]
    if takes_abs:
        nodes.append(Node("abs", (0,), torch.float32, ELEMENT))
    nodes.append(Node("bitcast", (len(nodes) - 1,), torch.int32, ELEMENT))
    for name, constant in operations:
        nodes.append(Node("const", (), torch.int32, 0, str(constant)))
        nodes.append(Node(name, (len(nodes) - 2, len(nodes) - 1), torch.int32, ELEMENT))
    return [*nodes, Node("bitcast", (len(nodes) - 1,), torch.float32, ELEMENT)]


@pytest.mark.parametrize(("takes_abs", "operations", "expected"), CHAINS)
def test_bounds_agree_with_an_evaluation_on_every_exponent(takes_abs, operations, expected):
    upper_halves = np.arange(2**16, dtype=np.uint32) << 16
    bits = np.concatenate([upper_halves, upper_halves | 0xFFFF]).view(np.int32)
    bits = bits & 0x7FFFFFFF if takes_abs else bits
    for name, constant in operations:
        bits = INTEGER_OPERATIONS[name](bits, constant)
    assert ((bits >= MIN_BITS) & (bits <= MAX_BITS)).all() == expected
    nodes = build_nodes(takes_abs, operations)
    assert has_normal_reciprocal(nodes, len(nodes) - 1) == expected


def trace_adamw(dtype, **options):
    optimizer = schuss.AdamW(make_weights((64, 128), dtype=dtype), backend="torch", **options)
    run_steps(optimizer, steps=1)
    (execution,) = optimizer._executor.get_execution_info().values()
    return execution.program


def test_only_the_divisions_of_the_format_skip_their_scaling():
    kernel = trace_adamw(torch.bfloat16, state_dtype="int4").kernels[-1]
    operations = [node.op for node in ptx.select_instructions(kernel.nodes)]
    # The update's own denominator depends on `eps`, which may be 0.
    assert (operations.count("bounded_div"), operations.count("rough_div")) == (2, 1)


def test_float32_step_has_no_replaced_operation():
    for kernel in trace_adamw(torch.float32).kernels:
        assert ptx.select_instructions(kernel.nodes) == list(kernel.nodes)


def test_portable_source_calls_no_inline_assembly():
    program = trace_adamw(torch.bfloat16, state_dtype="int4")
    shape = tiling.TileShape(tiling.TILE_ELEMENTS, tiling.TILE_PARTS, tiling.LINE_WIDTHS)
    for uses_ptx in (False, True):
        source = codegen.generate_module(program, len(program.kernels) - 1, shape, uses_ptx)
        for name in ("approximate_reciprocal", "hide_bits", "clear_sign_bit", "permute_uint4"):
            assert (name in source) == uses_ptx
