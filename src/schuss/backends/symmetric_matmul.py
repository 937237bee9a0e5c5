"""Matrix products with a symmetric result, and the choice of their implementation."""

from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from schuss import backends
from schuss._linalg import multiply_symmetric_with_torch
from schuss._warnings import emit_warning

_MIN_KERNEL_SIZE = 512  # of the result; smaller ones have few tiles off the diagonal
_MIN_KERNEL_ELEMENTS = 2**23  # of all results; with fewer, the triangles do not fill a GPU


class SymmetricMatmul(Protocol):
    def __call__(
        self,
        left: Tensor,
        right: Tensor | None,
        output: Tensor,
        *,
        alpha: float = 1.0,
        addend: Tensor | None = None,
        beta: float = 0.0,
        diagonal: float = 0.0,
    ) -> None:
        """Write `alpha * left @ right + beta * addend + diagonal * I`, which is symmetric.

        `right` is a symmetric matrix, or None for `left.mT`.
        """


def select_symmetric_matmul(
    batch_size: int, rows: int, columns: int, dtype: torch.dtype, device: torch.device
) -> SymmetricMatmul:
    """Return the fastest implementation for Newton-Schulz on matrices of this shape.

    The Triton kernel is compiled and verified here, so that calling the result cannot fail.
    """
    size = min(rows, columns)
    is_large = size >= _MIN_KERNEL_SIZE and batch_size * size**2 >= _MIN_KERNEL_ELEMENTS
    fits_kernel = rows % 16 == columns % 16 == 0 and rows * columns < 2**31 and batch_size < 2**16
    if device.type == "cuda" and dtype == torch.float16 and is_large and fits_kernel:
        return _load_kernel(device)
    return multiply_symmetric_with_torch


@cache
def _load_kernel(device: torch.device) -> SymmetricMatmul:
    """Return the verified Triton kernel, or warn once and return torch's implementation."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return multiply_symmetric_with_torch  # The kernel is tuned for Ampere and later.
    try:
        backends.load_backend("triton")
        from schuss.backends.triton import symmetric_matmul

        symmetric_matmul.verify_kernel(device)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        emit_warning(
            f"schuss: the symmetric matmul kernel failed ({type(error).__name__}: {error}); "
            "using torch's slower full products"
        )
        return multiply_symmetric_with_torch
    return symmetric_matmul.multiply_symmetric
