"""The symmetric matmul kernel, alone and within Newton-Schulz, on a GPU or in the interpreter."""

import pytest
import torch

from schuss.backends import newton_schulz
from schuss.backends.triton import jit, library, symmetric_matmul

DEVICE = torch.device("cpu" if library.INTERPRETED else "cuda:0")
COEFFICIENTS = (3.4445, -4.775, 2.0315)


@pytest.mark.parametrize("is_column_major", [False, True])
@pytest.mark.parametrize(("size", "depth"), [(16, 16), (128, 64), (144, 80), (400, 208)])
def test_kernel_matches_float64_and_writes_only_its_output(size, depth, is_column_major):
    operand = torch.randn(3, size, depth, device=DEVICE).half()
    if is_column_major:
        operand = operand.mT.contiguous().mT
    memory = torch.full((5, size, size), torch.nan, dtype=torch.float16, device=DEVICE)

    symmetric_matmul.multiply_symmetric(operand, None, memory[1:4], alpha=0.25, diagonal=2.0)

    expected = 0.25 * operand.double() @ operand.double().mT + 2 * torch.eye(size, device=DEVICE)
    torch.testing.assert_close(memory[1:4].double(), expected, rtol=1e-3, atol=1e-3)
    assert torch.equal(memory[1:4], memory[1:4].mT)
    assert memory[[0, 4]].isnan().all()


def test_verification_accepts_the_kernel_and_rejects_missing_tiles(monkeypatch):
    verify_kernel = symmetric_matmul.verify_kernel.__wrapped__
    verify_kernel(DEVICE)
    launch = jit.launch_with_jit

    def launch_without_last_tile(kernel, grid, *args, **kwargs):
        launch(kernel, (grid[0] - 1, grid[1]), *args, **kwargs)

    monkeypatch.setattr(jit, "launch_with_jit", launch_without_last_tile)
    with pytest.raises(RuntimeError, match="symmetric matmul kernel"):
        verify_kernel(DEVICE)


INDICES = torch.arange(1.0, 145.0, dtype=torch.float64, device="cpu")
SPECTRA = {
    "flat": torch.ones_like(INDICES),
    "power law": 1 / INDICES,
    "rank 8 and noise": (INDICES <= 8) + 1e-3,
}


@pytest.mark.parametrize("shape", [(144, 144), (144, 288), (288, 144)], ids=str)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_newton_schulz_in_float16_is_near_float64(shape, spectrum):
    left, right = (torch.linalg.qr(torch.randn(side, 144).double()).Q for side in shape)
    singular_values = SPECTRA[spectrum] / SPECTRA[spectrum].norm()
    matrices = (left * singular_values @ right.T)[None].to(DEVICE, torch.float16)
    a, b, c = COEFFICIENTS
    for _ in range(5):
        singular_values = a * singular_values + b * singular_values**3 + c * singular_values**5
    expected = left * singular_values @ right.T

    scratch = matrices.new_full([newton_schulz.count_scratch_elements(*shape)], torch.nan)
    newton_schulz.run_newton_schulz(
        matrices, [COEFFICIENTS] * 5, scratch, symmetric_matmul.multiply_symmetric
    )

    assert (matrices[0].cpu() - expected).norm() < 0.04 * expected.norm()
