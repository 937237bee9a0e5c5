"""Rewrites the nodes of a kernel into expressions that cause less memory traffic in torch.

A compiled kernel keeps intermediate values in registers, but each eager operation reads and writes
memory. The rewrites introduce these operations, which programs do not contain:

| Operation                         | Meaning                                                  |
|-----------------------------------|----------------------------------------------------------|
| `upper_half`                      | An int16 view of the upper halves of 32-bit values       |
| `sar`                             | torch's arithmetic right shift                           |
| `chunk_offset`                    | The index of a chunk's first element                     |
| `chunk_ramp`                      | An element's index in its chunk, times the slope `name`  |
| `pack unpack`                     | Convert between 4-bit values and bytes that hold two     |
| `add_mul sub_mul add_div sub_div` | a ± b · c and a ± b / c                                  |

If one operand has the result's dtype, the others may be narrower: torch promotes them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from schuss.compiler.program import COLUMN, PAIRS, UINT4, Axes, KernelSpec


@dataclass(frozen=True, eq=False)
class Expression:
    """A graph node that references its operands directly, for structural pattern matching."""

    op: str
    args: tuple["Expression", ...]
    dtype: torch.dtype
    axes: Axes = 0
    name: str = ""
    has_multiple_uses: bool = False


Rewrite = Callable[[Expression], Expression | None]


def wrap_integer(number: int, dtype: torch.dtype) -> int:
    """Wrap `number` into the range of `dtype`, keeping its low bits."""
    info = torch.iinfo(dtype)
    return (number - info.min) % (1 << info.bits) + info.min


def _make_integer(number: int, dtype: torch.dtype) -> Expression:
    return Expression("const", (), dtype, name=str(wrap_integer(number, dtype)))


def _make_binary(op: str, a: Expression, b: Expression) -> Expression:
    return Expression(op, (a, b), b.dtype, a.axes | b.axes)


def _expand_relaxed_op(expr: Expression) -> Expression | None:
    """Replace a fused or approximate operation by the exact one, which costs torch the same."""
    if expr.op in ("mul_add", "mul_sub"):
        product = replace(expr, op="mul", args=expr.args[:2], has_multiple_uses=False)
        return replace(expr, op=expr.op.removeprefix("mul_"), args=(product, expr.args[2]))
    if expr.op.startswith("rough_"):
        return replace(expr, op=expr.op.removeprefix("rough_"))
    return None


def _widen_bfloat16(expr: Expression) -> Expression | None:
    """Replace a 16-bit left shift from int16 into float32 by a cast from bfloat16."""
    match expr:
        case Expression(
            "bitcast",
            [Expression("shl", [Expression("cast", [x]), Expression("const", name="16")])],
            torch.float32,
        ) if x.dtype == torch.int16:
            return replace(
                expr, op="cast", args=(Expression("bitcast", (x,), torch.bfloat16, x.axes),)
            )
    return None


def _lower_logical_shift(expr: Expression) -> Expression | None:
    """Lower a logical right shift, which torch lacks, to an arithmetic shift and a mask."""
    if expr.op != "shr":
        return None
    x, amount = expr.args
    width = torch.iinfo(expr.dtype).bits
    shifted = replace(expr, op="sar")
    if not expr.dtype.is_signed:
        return shifted
    if amount.op != "const":  # The mask avoids a shift by the full width, which is undefined.
        complement = _make_binary("sub", _make_integer(width - 1, expr.dtype), amount)
        high_bits = _make_binary("shl", _make_integer(-2, expr.dtype), complement)
        mask = _make_binary("xor", high_bits, _make_integer(-1, expr.dtype))
        return replace(expr, op="and", args=(shifted, mask))
    if (width, amount.name) == (32, "16") and expr.axes:
        shifted = Expression("upper_half", (x,), torch.int16, x.axes)
    mask = _make_integer((1 << width - int(amount.name)) - 1, expr.dtype)
    return replace(expr, op="and", args=(shifted, mask))


def _remove_redundant_cast(expr: Expression) -> Expression | None:
    """Simplify `int16(x & 0xFFFF)` to `x`, if `x` is int16."""
    match expr:
        case Expression(
            "cast", [Expression("and", [x, Expression("const", name="65535")])], torch.int16
        ) if x.dtype == expr.dtype:
            return x
    return None


def _split_ramp(expr: Expression) -> Expression | None:
    """Split a ramp into a tensor that all chunks share, plus a scalar for each chunk."""
    if expr.op != "ramp":
        return None
    intercept, slope = expr.args
    chunk_offset = Expression("chunk_offset", (), expr.dtype)
    chunk_base = _make_binary("add", intercept, _make_binary("mul", chunk_offset, slope))
    chunk_ramp = replace(expr, op="chunk_ramp", args=(), name=slope.name)
    return _make_binary("add", chunk_ramp, chunk_base)


def _lower_uint4(expr: Expression) -> Expression | None:
    """Lower uint4 loads and casts to `unpack` and `pack`, since torch has no uint4 arithmetic."""
    packed_axes = expr.axes & ~COLUMN | PAIRS
    match expr:
        case Expression("load") if expr.dtype == UINT4:
            return Expression(
                "unpack",
                (replace(expr, dtype=torch.uint8, axes=packed_axes),),
                torch.int32,
                expr.axes,
            )
        case Expression("cast", [x]) if expr.dtype == UINT4:
            return Expression("pack", (x,), torch.uint8, packed_axes)
    return None


def _fuse_multiply_add(expr: Expression) -> Expression | None:
    """Fuse a product or quotient into its addition, as addcmul or addcdiv. Rounding may differ."""
    if expr.op in ("add", "sub") and expr.dtype.is_floating_point and expr.axes:
        for total, term in (expr.args, expr.args[::-1]) if expr.op == "add" else (expr.args,):
            if term.op in ("mul", "div") and not term.has_multiple_uses and total.axes == term.axes:
                return replace(expr, op=f"{expr.op}_{term.op}", args=(total, *term.args))
    return None


def _promote_operands(expr: Expression) -> Expression | None:
    """Remove casts from 16-bit floats where torch's type promotion does the same."""
    if expr.op.partition("_")[0] not in ("add", "sub", "mul", "div") or expr.dtype != torch.float32:
        return None
    half_dtypes = (torch.bfloat16, torch.float16)
    args = tuple(
        x.args[0] if x.op == "cast" and x.args[0].dtype in half_dtypes else x for x in expr.args
    )
    return replace(expr, args=args) if any(x.dtype == expr.dtype for x in args) else None


EXACT_REWRITES: tuple[Rewrite, ...] = (
    _expand_relaxed_op,
    _widen_bfloat16,
    _lower_logical_shift,
    _remove_redundant_cast,
    _split_ramp,
    _lower_uint4,
)
"""Rewrites that leave every result bitwise identical."""
FUSED_REWRITES: tuple[Rewrite, ...] = (*EXACT_REWRITES, _fuse_multiply_add, _promote_operands)
"""Adds fusion and promotion. Promotion is exact, but on a CPU it copies its operand internally."""


def rewrite_kernel(kernel: KernelSpec, rewrites: tuple[Rewrite, ...]) -> list[Expression]:
    """Return an expression for each node, after applying each rewrite once, operands first."""
    use_counts = Counter(arg for node in kernel.nodes for arg in node.args)
    use_counts.update(
        [*kernel.stores.values(), *(reduction.node for reduction in kernel.reductions)]
    )
    expressions: list[Expression] = []
    for index, node in enumerate(kernel.nodes):
        op = "load" if node.op == "device_scalar" else node.op
        args = tuple(expressions[arg] for arg in node.args)
        expr = Expression(
            op, args, node.dtype, node.axes, node.name, has_multiple_uses=use_counts[index] > 1
        )
        for rewrite in rewrites:
            expr = rewrite(expr) or expr
        expressions.append(expr)
    return expressions
