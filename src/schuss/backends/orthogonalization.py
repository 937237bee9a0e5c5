"""The batched function behind `schuss.orthogonalize`: normalization, Newton-Schulz and scaling."""

import math
from dataclasses import dataclass
from itertools import batched
from typing import cast

import torch
from torch import Tensor

from schuss._linalg import multiply_symmetric_with_torch
from schuss.backends import newton_schulz
from schuss.backends.symmetric_matmul import SymmetricMatmul, select_symmetric_matmul

MIN_EFFECTIVE_EPS = 1e-6  # A smaller eps, such as torch's, only serves to avoid a division by zero.
_MAX_SCRATCH_ELEMENTS = {"cpu": 2**22}  # about the last-level cache
_MAX_ACCELERATOR_SCRATCH_ELEMENTS = 2**29


@dataclass(frozen=True)
class Orthogonalization:
    """A `BatchedFunction` that replaces each matrix by its scaled, approximate polar factor.

    Attributes:
        matrix_shape: The shape of one matrix, before it is split.
        matrices_per_tensor: The number of matrices in one weight.
        is_stack: Whether the weight's first dimension indexes its matrices.
        split_dim: The dimension of the output features: 0 for rows, and 1 for columns.
        split_sizes: The sizes of the parts along `split_dim`, which are processed separately.
        scales: The factor on each part's result.
        matmul_dtype: The dtype of the matrix products.
        dtype: The dtype of the operand and of the result.
        is_normalized: Whether a kernel has already normalized each matrix and cast it to
            `matmul_dtype`. The iteration then runs directly on the operand.
    """

    matrix_shape: tuple[int, int]
    matrices_per_tensor: int
    is_stack: bool
    split_dim: int
    split_sizes: tuple[int, ...]
    scales: tuple[float, ...]
    matmul_dtype: torch.dtype
    dtype: torch.dtype
    is_normalized: bool = False

    __name__ = "orthogonalize"

    def estimate_cost(self) -> int:
        """Return a number that is proportional to the FLOPs for one weight."""
        sides = map(sorted, self._list_part_shapes())
        return self.matrices_per_tensor * sum(n * n * (6 * m + 14 * n) for n, m in sides)

    def prepare(self, element_count: int, device: torch.device, *, use_kernels: bool) -> int:
        """Compile what a batch of `element_count` elements needs, and return its scratch bytes."""
        if not element_count:
            return 0
        matrix_count = element_count // math.prod(self.matrix_shape)
        scratch_elements = 0
        for shape in self._list_part_shapes():
            batch_size = self._get_batch_size(matrix_count, shape, device)
            self._select_matmul(batch_size, shape, device, use_kernels)
            scratch_elements = max(scratch_elements, batch_size * self._count_scratch(shape))
        return scratch_elements * self.matmul_dtype.itemsize

    def __call__(
        self, batch: Tensor, scratch: Tensor, *scalars: float, use_kernels: bool = True
    ) -> None:
        """Update the contiguous `batch` in place.

        `scalars` are the number of iterations, eps, and (a, b, c) for each iteration. The last
        triple repeats if there are too few.
        """
        if not batch.numel():
            return
        step_count, eps, *flat_coefficients = scalars
        triples = cast(list[newton_schulz.Coefficients], list(batched(flat_coefficients, 3)))
        iterations = [triples[min(step, len(triples) - 1)] for step in range(int(step_count))]
        scratch = scratch.view(self.matmul_dtype)
        matrices = batch.view(-1, *self.matrix_shape)
        parts = matrices.split_with_sizes(self.split_sizes, 1 + self.split_dim)
        for part, shape, scale in zip(parts, self._list_part_shapes(), self.scales, strict=True):
            batch_size = self._get_batch_size(len(part), shape, part.device)
            matmul = self._select_matmul(batch_size, shape, part.device, use_kernels)
            for operand in part.tensor_split(-(-len(part) // batch_size)):
                if self.is_normalized:
                    newton_schulz.run_newton_schulz(operand, iterations, scratch, matmul)
                    continue
                _normalize_matrices(operand, eps)
                converted = scratch[: operand.numel()].view(operand.shape).copy_(operand)
                remaining_scratch = scratch[operand.numel() :]
                newton_schulz.run_newton_schulz(converted, iterations, remaining_scratch, matmul)
                operand.copy_(converted)
                if scale != 1:
                    operand.mul_(scale)

    def _list_part_shapes(self) -> list[tuple[int, int]]:
        rows, columns = self.matrix_shape
        return [(rows, size) if self.split_dim else (size, columns) for size in self.split_sizes]

    def _count_scratch(self, shape: tuple[int, int]) -> int:
        """Return the scratch elements for one matrix of `shape`."""
        converted_elements = 0 if self.is_normalized else math.prod(shape)
        return newton_schulz.count_scratch_elements(*shape) + converted_elements

    def _get_batch_size(
        self, matrix_count: int, shape: tuple[int, int], device: torch.device
    ) -> int:
        """Return how many matrices are multiplied together, within the limit on scratch memory."""
        limit = _MAX_SCRATCH_ELEMENTS.get(device.type, _MAX_ACCELERATOR_SCRATCH_ELEMENTS)
        return max(1, min(matrix_count, limit // self._count_scratch(shape)))

    def _select_matmul(
        self, batch_size: int, shape: tuple[int, int], device: torch.device, use_kernels: bool
    ) -> SymmetricMatmul:
        if not use_kernels:
            return multiply_symmetric_with_torch
        return select_symmetric_matmul(batch_size, *shape, self.matmul_dtype, device)


def _normalize_matrices(matrices: Tensor, eps: float) -> None:
    """Divide each matrix by its norm, in two stages because a square can overflow or underflow.

    A matrix of only subnormal numbers counts as zero: a decaying momentum stalls among them.
    """
    largest = matrices.amax((1, 2), keepdim=True).maximum(-matrices.amin((1, 2), keepdim=True))
    largest.masked_fill_(largest < torch.finfo(matrices.dtype).tiny, math.inf)
    matrices.div_(largest)
    norm = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1)
    matrices.div_(norm if eps < MIN_EFFECTIVE_EPS else norm.maximum(eps / largest))
