"""Thin matrices are quantized only at sizes that are too large for a quick test."""

from contextlib import contextmanager
from unittest.mock import patch

from schuss.lowering import layout


@contextmanager
def quantize_thin_matrices():
    """Quantize thin matrices of any size, as release 2 did. Also usable as a decorator."""
    layout.compute_layout.cache_clear()
    try:
        with patch.object(layout, "_MAX_THIN_ELEMENTS", 0):
            yield
    finally:
        layout.compute_layout.cache_clear()
