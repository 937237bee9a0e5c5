"""Maps the dimensions of a tensor to the three axes that kernels iterate over.

During tracing, the axes of a value are a bitmask of the dimensions along which it varies. Each new
mask splits the dimensions into groups of adjacent ones. Kernels support up to three groups, and an
operation that needs more becomes an extern call.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Self

from schuss.compiler.program import AXES, BLOCKS, COLUMN, Axes, Shape

ALL_DIMS = BLOCKS - 1
"""The axes of an elementwise value, for a tensor of any shape."""
FIRST_DIM = 1
"""The axes of a value with one number per slice along dimension 0. No block spans two slices."""
PER_BLOCK = BLOCKS | FIRST_DIM
"""The axes of a value with one number per quantization block."""
KEEPDIM_SCALAR = BLOCKS << 1
"""The axes of a scalar that keeps the tensor's dimensions, all of size 1."""
OPAQUE = BLOCKS << 2
"""The axes of a value of any other shape, which only extern calls can use."""

_MAX_PATCH_ELEMENTS = 25
_MAX_DIMS = 64


def get_patch_shape(shape: Shape) -> tuple[int, int] | None:
    """Return the last two sizes if `shape` is a stack of small matrices, such as 3x3 filters."""
    is_stack = math.prod(shape[:-2]) != 1
    is_small = 1 < math.prod(shape[-2:]) <= _MAX_PATCH_ELEMENTS
    return (shape[-2], shape[-1]) if is_stack and is_small else None


class AxisMapping:
    """The mapping from a tensor's dimensions to kernel axes, which tracing refines.

    Attributes:
        splits: The dimensions at which a new kernel axis starts. There are at most two.
        patch: The size of the trailing matrices, once kernels keep each of them in registers.
        is_frozen: Whether `splits` can no longer change.
    """

    def __init__(self, shape: Shape, patch: tuple[int, int] | None) -> None:
        self.splits: frozenset[int] = frozenset()
        self.patch: tuple[int, int] | None = None
        self.is_frozen = False
        self._ndim = len(shape)
        self._candidate_patch = patch
        self._non_singleton_dims = [dim for dim, size in enumerate(shape) if size != 1]
        self._non_singleton_mask = sum(1 << dim for dim in self._non_singleton_dims)

    @classmethod
    def create_shape_agnostic(cls, *, has_rows: bool) -> Self:
        """Create a mapping for a graph that never reads the shape. Blocks need `has_rows`."""
        mapping = cls((2, 2), None)
        mapping.splits = frozenset([1] if has_rows else [])
        return mapping

    def get_axes(self, dims: Iterable[int]) -> Axes:
        """Return the axes of a value with the tensor's sizes along `dims`, and 1 elsewhere."""
        mask = sum(1 << dim for dim in dims) & self._non_singleton_mask
        return self.broadcast_axes(mask | KEEPDIM_SCALAR)

    def broadcast_axes(self, *operand_axes: Axes) -> Axes:
        """Return the axes that result from broadcasting operands with `operand_axes`."""
        union = 0
        for axes in operand_axes:
            union |= axes
        if not union & ALL_DIMS:
            return union
        if union & self._non_singleton_mask == self._non_singleton_mask:
            return ALL_DIMS
        return union & ~KEEPDIM_SCALAR

    def try_register_axes(self, axes: Axes) -> bool:
        """Refine the mapping so that kernels can represent `axes`, and return whether they can."""
        if axes & ALL_DIMS in (0, ALL_DIMS):
            return True
        if self.patch or (self._candidate_patch and not self.splits):
            stack_mask = self._non_singleton_mask & _get_leading_mask(self._ndim - 2)
            spans_stack = axes & stack_mask == stack_mask
            if spans_stack and not self.is_frozen:
                self.patch = self._candidate_patch
                self.splits = frozenset([self._ndim - 2, self._ndim - 1])
            if self.patch:
                return spans_stack
        required_splits = {
            dim + 1
            for dim, next_dim in pairwise(self._non_singleton_dims)
            if (axes >> dim & 1) != (axes >> next_dim & 1)
        }
        if self.is_frozen or len(self.splits | required_splits) >= len(AXES):
            return False
        self.splits |= required_splits
        return True

    def add_leading_axes(self, axes: Axes, kept: Axes) -> Axes:
        """Return `kept`, plus the dimensions of `axes` that precede the last one of `kept`."""
        leading_mask = _get_leading_mask((kept & ALL_DIMS).bit_length())
        return self.broadcast_axes(kept, axes & self._non_singleton_mask & leading_mask)

    def get_iteration_domain(self, axes: Axes) -> Axes:
        """Return the axes over which a kernel iterates to compute a value with `axes`."""
        if axes & BLOCKS or (self.patch and axes & ALL_DIMS):
            return ALL_DIMS
        return axes & ALL_DIMS

    def get_dim_groups(self) -> tuple[Axes, ...]:
        """Return the dimension masks of STACK, ROW and COLUMN. The first two may be empty."""
        boundaries = [0] * (len(AXES) - len(self.splits)) + sorted(self.splits) + [_MAX_DIMS]
        return tuple((1 << end) - (1 << start) for start, end in pairwise(boundaries))


def fold_axes(axes: Axes, groups: tuple[Axes, ...]) -> Axes:
    """Map `axes` to one bit for each of three `groups`. An empty group copies the next bit."""
    result = axes & BLOCKS
    varies = False
    for axis, group in zip(reversed(AXES), reversed(groups), strict=True):
        if group or axis == COLUMN:
            varies = bool(axes & group)
        if varies:
            result |= axis
    return result


def _get_leading_mask(dim_count: int) -> Axes:
    return (1 << dim_count) - 1
