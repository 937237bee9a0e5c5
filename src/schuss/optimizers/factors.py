"""The Kronecker factors of Shampoo and SOAP: a square matrix for each dimension of each block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from schuss._linalg import multiply_symmetric_with_torch
from schuss._warnings import emit_warning

_OVERFLOW_MARGIN = 2.0**-24  # Leaves room to sum the factors over steps, and to multiply by them.


def merge_dimensions(shape: Sequence[int], max_size: int) -> tuple[int, ...]:
    """Drop dimensions of size 1, and merge adjacent ones from the last, up to the size `max_size`.

    The first dimension is never merged, so that a small matrix does not become a vector.
    """
    first_size, *other_sizes = [size for size in shape if size != 1] or [1]
    merged_sizes: list[int] = []
    for size in reversed(other_sizes):
        if merged_sizes and size * merged_sizes[0] <= max_size:
            merged_sizes[0] *= size
        else:
            merged_sizes.insert(0, size)
    return (first_size, *merged_sizes)


@dataclass(frozen=True)
class Factors:
    """The partition of one weight into blocks. A state tensor packs the factors of all blocks."""

    shape: tuple[int, ...]  # The weight is reshaped to this.
    dims: tuple[int, ...]  # The dimensions that have a factor.
    max_block_size: int  # Along those dimensions.

    def get_packed_shape(self) -> tuple[int] | None:
        """Return the shape of the packed factors, or None if there are none."""
        return (sum(self._factor_element_counts),) if self.dims else None

    def split_into_blocks(self, x: Tensor) -> list[Tensor]:
        """Split `x` into blocks, which are views if `x` is contiguous."""
        reshaped = x.reshape(self.shape)
        return [reshaped[index] for index in self._block_indices]

    def unpack_factors(self, packed: Tensor) -> list[list[Tensor]]:
        """Return views of each block's factors in `packed`."""
        flat_factors = iter(packed.split(self._factor_element_counts))
        return [
            [next(flat_factors).view(size, size) for size in sizes] for sizes in self._factor_sizes
        ]

    def update_covariances(self, covariances: Tensor, g: Tensor, beta: float) -> Tensor:
        """Return the updated EMAs of GGᵀ, GᵀG and so on, or their sums if `beta` is 1.

        A block whose gradient could overflow its factors adds nothing to them, since an infinite
        EMA never decays. Infinite elements from an earlier release's checkpoint restart at 0.
        """
        covariances = covariances.nan_to_num(0.0, 0.0, 0.0)
        max_norm = (torch.finfo(covariances.dtype).max * _OVERFLOW_MARGIN) ** 0.5
        for block, factors in zip(
            self.split_into_blocks(g), self.unpack_factors(covariances), strict=True
        ):
            safe_block = torch.where(torch.linalg.vector_norm(block) < max_norm, block, 0.0)
            for dim, covariance in zip(self.dims, factors, strict=True):
                unfolded = safe_block.movedim(dim, 0).reshape(1, len(covariance), -1)
                multiply_symmetric_with_torch(
                    unfolded, None, covariance[None], alpha=1 - beta or 1, beta=beta
                )
        return covariances

    def multiply_along_dims(self, block: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        """Multiply `block` by one matrix along each of `dims`: AᵀXB for a matrix X."""
        for dim, matrix in zip(self.dims, matrices, strict=True):
            if dim == 0:
                block = (matrix.T @ block.reshape(len(block), -1)).view(block.shape)
            else:
                block = (block.movedim(dim, -1) @ matrix).movedim(-1, dim)
        return block

    @cached_property
    def _block_indices(self) -> list[tuple[slice, ...]]:
        slices_by_dim = []
        for dim, size in enumerate(self.shape):
            block_size = self.max_block_size if dim in self.dims else size
            starts = range(0, size, block_size)
            slices_by_dim.append([slice(start, min(start + block_size, size)) for start in starts])
        return list(product(*slices_by_dim))

    @cached_property
    def _factor_sizes(self) -> list[list[int]]:
        return [
            [index[dim].stop - index[dim].start for dim in self.dims]
            for index in self._block_indices
        ]

    @cached_property
    def _factor_element_counts(self) -> list[int]:
        return [size * size for sizes in self._factor_sizes for size in sizes]


def check_frequency(group: Mapping[str, Any]) -> None:
    frequency = group["precondition_frequency"]
    if not frequency.is_integer():
        raise ValueError(f"precondition_frequency must be a whole number of steps, not {frequency}")


def move_to_solver_device(matrix: Tensor) -> Tensor:
    """Move `matrix` to the CPU unless it is on CUDA. MPS lacks float64, `eigh` and `qr`."""
    return matrix if matrix.is_cuda else matrix.cpu()


def compute_eigenpairs(covariance: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return ascending eigenvalues and eigenvectors in float64, or warn and return None."""
    try:
        values, vectors = torch.linalg.eigh(move_to_solver_device(covariance).double())
        if values.isfinite().all() and vectors.isfinite().all():
            return values, vectors
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        pass
    emit_warning(
        "schuss: an eigendecomposition failed, so that factor of a preconditioner stays as it was"
    )
    return None
