"""Newton-Schulz iteration on a batch of matrices, in place, within a caller's scratch memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from schuss._linalg import multiply_symmetric_with_torch
from schuss._torch_internals import has_cpu_bfloat16_matmul
from schuss.backends.symmetric_matmul import SymmetricMatmul

Coefficients = tuple[float, float, float]
"""`(a, b, c)` of one iteration, `X ← aX + b(XXᵀ)X + c(XXᵀ)²X`."""

_GRAM_BUFFER_COUNT = 4
_MIN_GRAM_ASPECT_RATIO = 1.5  # Below this ratio of the sides, the standard form is no slower.
_ITERATIONS_PER_GRAM = {
    torch.float64: (5,),
    torch.float32: (5,),
    torch.float16: (2, 3),
    torch.bfloat16: (1,),
}
"""How many iterations each successive Gram matrix serves. The last count repeats.

Each iteration multiplies the Gram matrix's rounding error by 12 or more. The first Gram matrix
serves fewer, because its spurious negative eigenvalues are the largest relative to its true ones.
"""


def select_matmul_dtype(device: torch.device, arithmetic_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the matrix products: 16 bits where the hardware multiplies those."""
    if arithmetic_dtype == torch.float64:
        return arithmetic_dtype
    if device.type == "cpu":
        return torch.bfloat16 if has_cpu_bfloat16_matmul() else torch.float32
    return torch.float16  # bfloat16 is too coarse for the Gram form


def count_scratch_elements(rows: int, columns: int) -> int:
    """Return how many elements of `scratch` `run_newton_schulz` needs for each matrix."""
    return rows * columns + _GRAM_BUFFER_COUNT * min(rows, columns) ** 2


def run_newton_schulz(
    matrices: Tensor,
    iterations: Sequence[Coefficients],
    scratch: Tensor,
    multiply_symmetric: SymmetricMatmul,
) -> None:
    """Apply `iterations` to `matrices` in place, without allocating memory.

    Args:
        matrices: A contiguous tensor (batch, rows, columns), with Frobenius norms of at most 1.
        iterations: The coefficients of each iteration.
        scratch: A flat tensor of the same dtype, with `count_scratch_elements` for each matrix.
        multiply_symmetric: The implementation of the products that have a symmetric result.
    """
    batch_size, rows, columns = matrices.shape
    size, depth = sorted((rows, columns))
    spare, gram_memory = scratch[: batch_size * count_scratch_elements(rows, columns)].split(
        [matrices.numel(), _GRAM_BUFFER_COUNT * batch_size * size**2]
    )
    buffers = _GramBuffers(*gram_memory.view(_GRAM_BUFFER_COUNT, batch_size, size, size))
    is_tall = rows > columns
    uses_gram_form = depth > _MIN_GRAM_ASPECT_RATIO * size
    segment_lengths = _ITERATIONS_PER_GRAM[matrices.dtype] if uses_gram_form else (1,)

    source = matrices
    destination = spare.view_as(matrices)
    for segment in _split_iterations(iterations, segment_lengths):
        wide_source = source.mT if is_tall else source
        multiply_symmetric(wide_source, None, buffers.gram)
        factor, identity_weight = _compute_factor(buffers, segment, multiply_symmetric)
        operands = (source, factor.mT) if is_tall else (factor, source)
        if identity_weight:
            torch.baddbmm(source, *operands, beta=identity_weight, out=destination)
        else:
            torch.bmm(*operands, out=destination)
        source, destination = destination, source
    if source is not matrices:
        matrices.copy_(source)


@dataclass
class _GramBuffers:
    gram: Tensor
    polynomial: Tensor
    factor: Tensor
    temporary: Tensor


def _split_iterations(
    iterations: Sequence[Coefficients], lengths: Sequence[int]
) -> list[Sequence[Coefficients]]:
    """Split `iterations` into consecutive segments of `lengths`, repeating the last length."""
    segments: list[Sequence[Coefficients]] = []
    while iterations:
        length = lengths[min(len(segments), len(lengths) - 1)]
        segments.append(iterations[:length])
        iterations = iterations[length:]
    return segments


def _compute_factor(
    buffers: _GramBuffers, segment: Sequence[Coefficients], multiply_symmetric: SymmetricMatmul
) -> tuple[Tensor, float]:
    """Return `Q` and `w` such that the iterations in `segment` map X to `(Q + wI) X`.

    One iteration is X ← PX, with P = aI + Z and Z = bG + cG², where G = XXᵀ is in `buffers.gram`.
    It maps G to PGP, so X is needed only at the end, for the product Q of all P. All of these
    matrices are polynomials of the first G, so they commute and their products are symmetric.
    """
    gram = buffers.gram
    polynomial = buffers.polynomial
    factor = buffers.factor
    temporary = buffers.temporary
    if len(segment) == 1:
        ((a, b, c),) = segment
        # In bfloat16, adding aI would round away too much of Z's diagonal.
        diagonal = 0.0 if gram.dtype == torch.bfloat16 else a
        multiply_symmetric(gram, gram, factor, alpha=c, addend=gram, beta=b, diagonal=diagonal)
        return factor, a - diagonal

    for index, (a, b, c) in enumerate(segment):
        multiply_symmetric(gram, gram, polynomial, alpha=c, addend=gram, beta=b)
        if index < len(segment) - 1:
            multiply_symmetric(polynomial, gram, temporary, addend=gram, beta=a)
            multiply_symmetric(polynomial, temporary, gram, addend=temporary, beta=a)
        if index == 0:
            factor, polynomial = polynomial, factor
            factor.diagonal(dim1=1, dim2=2).add_(a)
            continue
        if multiply_symmetric is multiply_symmetric_with_torch:
            # Mirroring bands of Q over five float32 iterations would multiply the error by 10.
            torch.baddbmm(factor, polynomial, factor, beta=a, out=temporary)
        else:
            multiply_symmetric(polynomial, factor, temporary, addend=factor, beta=a)
        factor, temporary = temporary, factor
    return factor, 0.0
