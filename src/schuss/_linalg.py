"""Linear algebra helpers that the built-in optimizers share with the engine."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_CPU_BAND_ROWS = 192  # of a symmetric product; with fewer, a GEMM no longer runs at full speed


def multiply_symmetric_with_torch(
    left: Tensor,
    right: Tensor | None,
    output: Tensor,
    *,
    alpha: float = 1.0,
    addend: Tensor | None = None,
    beta: float = 0.0,
    diagonal: float = 0.0,
) -> None:
    """Write `alpha * left @ right + beta * addend + diagonal * I`, a batch of symmetric matrices.

    `right` defaults to `left.mT`, and `addend` to `output`. On a CPU, a large result's lower
    triangle is computed in bands of rows and then mirrored, which saves up to half of the FLOPs.
    """
    size = output.shape[-1]
    right = left.mT if right is None else right
    addend = output if addend is None else addend  # With beta=0, torch ignores its values.
    if not output.is_cpu or size < 2 * _CPU_BAND_ROWS:
        torch.baddbmm(addend, left, right, beta=beta, alpha=alpha, out=output)
    else:
        for index, matrix in enumerate(output):
            for start in range(0, size, _CPU_BAND_ROWS):
                end = start + _CPU_BAND_ROWS
                band = matrix[start:end, :end]
                operands = left[index, start:end], right[index, :, :end]
                band_addend = addend[index, start:end, :end]
                torch.addmm(band_addend, *operands, beta=beta, alpha=alpha, out=band)
                matrix[:start, start:end] = band[:, :start].T
    if diagonal:
        output.diagonal(dim1=1, dim2=2).add_(diagonal)


def check_newton_schulz_coefficients(name: str, coefficients: object) -> None:
    """Raise unless the argument `name` is a triple, a sequence of triples or "polar_express"."""
    if isinstance(coefficients, str):
        is_valid = coefficients == "polar_express"
    elif isinstance(coefficients, Sequence) and coefficients:
        is_valid = _is_triple(coefficients) or all(map(_is_triple, coefficients))
    else:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{name} must be 3 numbers, 3 for each iteration, or 'polar_express', but is "
            f"{coefficients!r}"
        )


def _is_triple(value: object) -> bool:
    return isinstance(value, Sequence) and len(value) == 3 and all(map(_is_coefficient, value))


def _is_coefficient(value: object) -> bool:
    """Return False for an infinity or a non-numeric group value. Traced values are accepted."""
    if isinstance(value, float):
        return not math.isinf(value)
    return not isinstance(value, Sequence | bool | None)
