# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""A batched float16 matrix product that computes one triangle of a symmetric result."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from schuss.backends.triton import jit

TILE_SIZE = 128
LAUNCH_OPTIONS = dict(num_warps=4, num_stages=3, enable_fp_fusion=True)
CONSTANTS = dict(TILE_SIZE=TILE_SIZE, TILE_DEPTH=64)
ALIGNMENT = 16
"""Both matrix dimensions must be multiples of this. Triton then compiles one specialization."""


@triton.jit
def symmetric_matmul_kernel(
    left,
    right,
    addend,
    output,
    size,
    depth,
    alpha,
    beta,
    diagonal,
    TILE_SIZE: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    IS_COLUMN_MAJOR: tl.constexpr,
    HAS_ADDEND: tl.constexpr,
):
    # Program t computes tile t of the lower triangle, counted row by row. The margin of 0.5 under
    # the root keeps the approximate sqrt from rounding across an integer.
    tile_index = tl.program_id(0)
    tile_row = ((tl.sqrt(8.0 * tile_index + 1.5) - 1.0) * 0.5).to(tl.int32)
    tile_column = tile_index - tile_row * (tile_row + 1) // 2
    rows = tile_row * TILE_SIZE + tl.arange(0, TILE_SIZE)
    columns = tile_column * TILE_SIZE + tl.arange(0, TILE_SIZE)
    inner = tl.arange(0, TILE_DEPTH)

    batch_index = tl.program_id(1).to(tl.int64)
    left += batch_index * size * depth
    right += batch_index * size * depth
    if IS_COLUMN_MAJOR:
        left_pointers = left + (rows[:, None] + inner[None, :] * size)
        right_pointers = right + (columns[None, :] + inner[:, None] * size)
        advance = TILE_DEPTH * size
    else:
        left_pointers = left + (rows[:, None] * depth + inner[None, :])
        right_pointers = right + (columns[None, :] * depth + inner[:, None])
        advance = TILE_DEPTH

    accumulator = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
    for start in range(0, depth, TILE_DEPTH):
        left_mask = (rows[:, None] < size) & (inner[None, :] < depth - start)
        right_mask = (columns[None, :] < size) & (inner[:, None] < depth - start)
        left_tile = tl.load(left_pointers, left_mask, 0.0)
        right_tile = tl.load(right_pointers, right_mask, 0.0)
        accumulator = tl.dot(left_tile, right_tile, accumulator)
        left_pointers += advance
        right_pointers += advance

    matrix_offset = batch_index * size * size
    offsets = rows[:, None] * size + columns[None, :]
    mask = (rows[:, None] < size) & (columns[None, :] < size)
    accumulator *= alpha
    if HAS_ADDEND:
        accumulator += beta * tl.load(addend + matrix_offset + offsets, mask, 0.0).to(tl.float32)
    accumulator += tl.where(rows[:, None] == columns[None, :], diagonal, 0.0)
    result = accumulator.to(tl.float16)
    transposed_result = tl.trans(result)
    if tile_row == tile_column:  # Later products amplify any asymmetry, so mirror this tile too.
        is_lower = rows[:, None] >= columns[None, :]
        tl.store(
            output + matrix_offset + offsets, tl.where(is_lower, result, transposed_result), mask
        )
    else:
        mirrored_offsets = columns[:, None] * size + rows[None, :]
        tl.store(output + matrix_offset + offsets, result, mask)
        tl.store(output + matrix_offset + mirrored_offsets, transposed_result, tl.trans(mask))


def count_tiles(size: int) -> int:
    """Return the number of thread blocks for one result of shape (size, size)."""
    tiles_per_side = -(-size // TILE_SIZE)
    return tiles_per_side * (tiles_per_side + 1) // 2


def multiply_symmetric(
    left: Tensor,
    right: Tensor | None,
    output: Tensor,
    *,
    alpha: float = 1.0,
    addend: Tensor | None = None,
    beta: float = 0.0,
    diagonal: float = 0.0,
) -> None:
    """Write `alpha * left @ right + beta * addend + diagonal * I`, which must be symmetric.

    `right` is exactly symmetric, as `output` will be, or None for `left.mT`. All tensors are
    contiguous batches, but without `right`, `left` may be a transposed view of one. `output`
    overlaps no input, and has at most 65,535 matrices. Each matrix has fewer than 2**31 elements.
    """
    batch_size, size, depth = left.shape
    jit.launch_with_jit(
        symmetric_matmul_kernel,
        (count_tiles(size), batch_size),
        left.device,
        *(left, left if right is None else right, output if addend is None else addend, output),
        *(size, depth, float(alpha), float(beta), float(diagonal)),
        IS_COLUMN_MAJOR=not left.is_contiguous(),
        HAS_ADDEND=addend is not None,
        **CONSTANTS,
        **LAUNCH_OPTIONS,
    )


@cache
def verify_kernel(device: torch.device) -> None:
    """Compile each variant that Newton-Schulz launches, and raise if one differs from float64."""
    generator = torch.Generator().manual_seed(0)
    size = 2 * TILE_SIZE + ALIGNMENT  # reaches diagonal, mirrored and partial tiles
    depth = 13 * ALIGNMENT
    row_major = torch.randn(2, size, depth, generator=generator, device="cpu").half()
    product = row_major.double() @ row_major.double().mT
    addend = product.flip(0).half()
    identity = torch.eye(size, dtype=torch.float64, device="cpu")
    variants = {
        "row-major": (row_major, None),
        "column-major": (row_major.mT.contiguous().mT, None),
        "with an addend": (row_major, addend),
    }
    for name, (operand, optional_addend) in variants.items():
        expected = 0.5 * product + 3 * identity
        if optional_addend is not None:
            expected -= 2 * optional_addend.double()
            optional_addend = optional_addend.to(device)
        operand = operand.to(device)
        output = torch.full_like(addend, torch.nan, device=device)
        multiply_symmetric(
            operand, None, output, alpha=0.5, addend=optional_addend, beta=-2.0, diagonal=3.0
        )
        if not torch.allclose(output.cpu().double(), expected, rtol=2e-3, atol=1e-2):
            raise RuntimeError(f"on {device}, the symmetric matmul kernel ({name}) is incorrect")
