"""Splits tensors into tiles, each of which one GPU thread block processes.

If a kernel has no row axis, a tile is a range of consecutive elements, or of small matrices.
Otherwise rows are split into *lines* of up to BLOCK_SIZE elements, and a tile is a set of lines.
A line is then one quantization block, and a long row spans many tiles. Short rows get narrower
lines, so that few threads are idle. For a per-column reduction, a tile is taller, and takes the
same columns from a *band* of consecutive rows.
"""

from dataclasses import dataclass

import numpy as np

from schuss.backends.launcher import Int64Array, compute_kernel_sizes, compute_partials_shape
from schuss.compiler.program import BLOCK_SIZE, COLUMN, ROW, KernelSpec, Reduction

TILE_ELEMENTS = 2048
"""Elements in a tile on a GPU. Fixed, so that sums do not depend on the device."""
TILE_PARTS = 4
"""Without vector loads, a tile is processed in this many parts. Each element then needs more
registers, and the branch that needs the most determines the kernel's occupancy."""
TALL_FACTOR = 8
"""The size multiplier for tiles of a per-column reduction, which limits its partial results."""
LINE_WIDTHS = (16, 32, 64, BLOCK_SIZE)
_MAX_LINES = 2**31 - 2**20  # line indices are int32, since 64-bit division is slow on a GPU


@dataclass(frozen=True)
class TileShape:
    """The compile-time parameters of a tiling."""

    elements: int
    parts: int
    widths: tuple[int, ...] = ()  # line widths in ascending order; empty without a row axis


def get_segment_count(kernel: KernelSpec) -> int:
    """Return the number of column ranges of a line, of which each thread takes one vector.

    All threads of a line repeat the arithmetic on its block's scale, so fewer threads do less.
    """
    return 2 if kernel.has_only_blocks else 1


def get_vectorized_part_count(kernel: KernelSpec) -> int:
    """Return a tile's part count with vector loads. Quantized state needs two, or two segments."""
    return 2 // get_segment_count(kernel) if kernel.has_blocks else 1


def compute_grid_sizes(kernel: KernelSpec, sizes: Int64Array) -> Int64Array:
    """Return the trip counts of `kernel`. Rows of full blocks become one row per block."""
    grid_sizes = compute_kernel_sizes(kernel, sizes)
    if kernel.has_only_blocks:
        has_full_blocks = grid_sizes[:, 2] % BLOCK_SIZE == 0
        grid_sizes[has_full_blocks, 1] *= grid_sizes[has_full_blocks, 2] // BLOCK_SIZE
        grid_sizes[has_full_blocks, 2] = BLOCK_SIZE
    return grid_sizes


def pad_to_power_of_two(patch: tuple[int, int]) -> list[int]:
    """Round each size in `patch` up to a power of two, as Triton's tensors require."""
    return [1 << (size - 1).bit_length() for size in patch]


@dataclass(frozen=True)
class Tiling:
    """The tiles of one kernel. Each array has a row for each tensor."""

    shape: TileShape
    sizes: Int64Array
    tile_counts: Int64Array
    counts: Int64Array  # along each axis: matrices, bands of rows, and lines in a row

    @classmethod
    def for_kernel(
        cls, kernel: KernelSpec, sizes: Int64Array, elements: int, parts: int
    ) -> "Tiling":
        """Tile tensors of `sizes`, with `elements` in each tile, processed in `parts` parts."""
        matrices, rows, columns = sizes.T
        if kernel.patch:
            tile_counts = -(
                -matrices // (elements // int(np.prod(pad_to_power_of_two(kernel.patch))))
            )
            return cls(TileShape(elements, 1), sizes, tile_counts, sizes)
        width = np.full_like(columns, elements)
        widths: tuple[int, ...] = ()
        if kernel.axis_groups[1]:
            width = np.take(LINE_WIDTHS, np.searchsorted(LINE_WIDTHS, columns), mode="clip")
            widths = tuple(np.unique(width[sizes.all(axis=1)]).tolist()) or (BLOCK_SIZE,)
        height = elements // width
        lines_per_row = -(-columns // width)
        if (matrices * rows * lines_per_row > _MAX_LINES).any():
            raise ValueError(
                f"the triton backend supports at most {_MAX_LINES:,} row segments in a tensor, "
                f"but one has {(matrices * rows * lines_per_row).max():,}. Use backend='torch'"
            )
        counts = np.stack([matrices, -(-rows // (height * TALL_FACTOR)), lines_per_row], axis=1)
        tile_counts = (
            counts.prod(1)
            if kernel.reduces_columns
            else -(-matrices * rows * lines_per_row // height)
        )
        return cls(TileShape(elements, parts, widths), sizes, tile_counts, counts)

    def compute_partials_shape(self, reduction: Reduction) -> Int64Array:
        """Return the shape of the partial results: one per tile, per tile column, or per line."""
        counts = self.counts.copy()
        if not reduction.axes:
            counts[:, :2] = 1
            counts[:, 2] = self.tile_counts
        elif reduction.axes & (ROW | COLUMN) != COLUMN:
            counts[:, 1] = self.sizes[:, 1]
        return compute_partials_shape(reduction, self.sizes, counts)
