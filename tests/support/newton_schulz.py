"""Observes and configures Newton-Schulz in tests."""

from contextlib import contextmanager
from unittest import mock

import torch

from schuss.backends import newton_schulz


def set_matmul_dtype(monkeypatch, dtype=None):
    """Multiply in `dtype`, or by default in the arithmetic's dtype, on every device."""

    def select_dtype(device, weight_dtype):
        return dtype or torch.promote_types(weight_dtype, torch.float32)

    monkeypatch.setattr(newton_schulz, "select_matmul_dtype", select_dtype)


@contextmanager
def record_batch_sizes():
    """Yield a list that gets the number of matrices of each Newton-Schulz call."""
    batch_sizes = []
    run_newton_schulz = newton_schulz.run_newton_schulz

    def record_call(matrices, *args):
        batch_sizes.append(len(matrices))
        run_newton_schulz(matrices, *args)

    with mock.patch.object(newton_schulz, "run_newton_schulz", record_call):
        yield batch_sizes
