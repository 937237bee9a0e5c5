"""Checks kernels on scratch tensors against the torch backend, before "auto" uses them.

Both run on the same device and round identically. Each kernel starts from the same inputs in both,
so summation order cannot affect a later rounding, and the tolerance can be tight.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from schuss.backends.eager import TorchLauncher
from schuss.backends.host_memory import allocate_host_tensor
from schuss.backends.launcher import (
    Int64Array,
    KernelLauncher,
    compute_extents,
    compute_start_offsets,
)
from schuss.backends.triton.tiling import TILE_ELEMENTS, TileShape
from schuss.compiler.program import BLOCK_SIZE, ELEMENT, RELAXED_OPS, Buffer, KernelSpec, Program

_PADDING_ELEMENTS = 32  # around each tensor, to detect out-of-bounds stores
_TOLERANCE = 1e-5


@lru_cache(maxsize=512)
def verify_program(
    backend: Callable[..., KernelLauncher],
    program: Program,
    shapes: tuple[TileShape, ...],
    device: torch.device,
    uses_host_memory: bool,
) -> None:
    """Raise RuntimeError if any kernel differs from the torch backend. Success is cached.

    With `uses_host_memory`, the kernels work on host tensors, and the reference does not.
    """
    location = f"{device} with host memory" if uses_host_memory else str(device)
    for kernel_index, kernel in enumerate(program.kernels):
        sizes = _make_test_sizes(program, kernel, shapes[kernel_index])
        launcher = backend(program, device, sizes, only_kernel=kernel_index)
        launcher.uses_host_memory = uses_host_memory
        actual = _run_on_test_inputs(launcher, kernel_index)
        expected = _run_on_test_inputs(TorchLauncher(program, device, sizes), kernel_index)
        for name in expected:
            mismatches = _find_mismatches(actual[name], expected[name])
            fraction = _get_allowed_mismatch_fraction(kernel, actual[name].dtype, device)
            if mismatches.sum() > mismatches.numel() * fraction:
                raise RuntimeError(
                    f"on {location}, kernel {kernel_index} differs from the torch backend in "
                    f"{int(mismatches.sum())} of {mismatches.numel()} values of {name}"
                )


def _make_test_sizes(program: Program, kernel: KernelSpec, shape: TileShape) -> Int64Array:
    """Return tensor sizes that reach every dispatch branch of `kernel`."""
    if patch := next((other.patch for other in program.kernels if other.patch), None):
        return np.array([(count, *patch) for count in (TILE_ELEMENTS + 8, 3, 8)])
    sizes = [
        (2, TILE_ELEMENTS // width + 3, width - shortfall)
        for width in shape.widths
        for shortfall in (0, 3)
    ]
    if BLOCK_SIZE in shape.widths:
        sizes += [(1, 150, BLOCK_SIZE + 24), (1, 2, 17 * BLOCK_SIZE), (1, 2, 129 * BLOCK_SIZE + 1)]
    sizes = sizes or [(1, 1, 2 * TILE_ELEMENTS + 8), (1, 1, TILE_ELEMENTS + 3), (1, 1, 1)]
    tensor_sizes = np.ones((len(sizes) + 1, 3), dtype=np.int64)
    for axes, column in zip(kernel.axis_groups, np.array([*sizes, sizes[0]]).T, strict=True):
        if axes:  # Set the innermost tensor axis of this loop's axis group.
            tensor_sizes[:, axes.bit_length() - 1] = column
    return tensor_sizes


def _run_on_test_inputs(launcher: KernelLauncher, kernel_index: int) -> dict[str, Tensor]:
    """Run one kernel on seeded inputs, and return CPU copies of all memory it can access."""
    generator = np.random.default_rng(kernel_index)
    launcher.host_scalars[:] = generator.uniform(0.1, 0.9, launcher.host_scalars.shape)
    memory = {"the device scalars": launcher.device_scalars, **launcher.scratch}
    for values in memory.values():
        values.copy_(torch.from_numpy(generator.uniform(0.1, 0.9, values.shape)))
    for name, buffer in launcher.program.buffers.items():
        if name in launcher.scratch:
            continue
        counts = compute_extents(launcher.sizes, buffer.axes).prod(axis=1)
        padded_counts = (counts // _PADDING_ELEMENTS + 2) * _PADDING_ELEMENTS
        offsets = compute_start_offsets(padded_counts) + _PADDING_ELEMENTS
        offsets[-1] += 1  # misaligns the last tensor, to reach the scalar branch
        values = _make_test_values(buffer, int(padded_counts.sum()) + _PADDING_ELEMENTS, generator)
        if buffer.axes == ELEMENT:
            # Compilers differ most on zeros and subnormals, so every buffer gets one of each.
            values[_PADDING_ELEMENTS + 1 : _PADDING_ELEMENTS + 3] = 0
            values[_PADDING_ELEMENTS + 2 :].view(torch.uint8)[0] = 64
        if launcher.uses_host_memory:
            pool = allocate_host_tensor(values.shape, (1,), values.dtype, launcher.device)
            pool.copy_(values)
        else:
            pool = values.to(launcher.device)
        memory[name] = pool
        for row, (offset, count) in enumerate(zip(offsets, counts, strict=True)):
            launcher.bind_tensor(name, row, pool[offset : offset + count])
    launcher.run_kernels(range(kernel_index, kernel_index + 1))
    return {name: tensor.cpu() for name, tensor in memory.items()}


def _make_test_values(buffer: Buffer, count: int, generator: np.random.Generator) -> Tensor:
    """Return `count` small values within a factor of two, which rarely lead to NaN."""
    if buffer.dtype.itemsize == 1:  # the 16 largest quantized magnitudes, of either sign if signed
        quantized = generator.integers(240, 256, count)
        quantized -= 128 * generator.integers(1 + buffer.dtype.is_signed, size=count)
        return torch.from_numpy(quantized).to(buffer.dtype)
    numbers = torch.from_numpy(generator.uniform(1 / 16, 1 / 8, count))
    if buffer.dtype == torch.int16:
        return numbers.bfloat16().view(torch.int16)
    return numbers.to(buffer.dtype)


def _find_mismatches(actual: Tensor, expected: Tensor) -> Tensor:
    """Return a mask of floats outside the tolerance, or integers that differ by more than 1."""
    if not actual.is_floating_point():
        return (actual.int() - expected.int()).abs() > 1
    tolerance = max(_TOLERANCE, 2 * torch.finfo(actual.dtype).eps)
    return ~torch.isclose(actual, expected, tolerance, tolerance / 16, equal_nan=True)


def _get_allowed_mismatch_fraction(
    kernel: KernelSpec, dtype: torch.dtype, device: torch.device
) -> float:
    """Return the fraction of values that may mismatch because of a one-ulp difference.

    The compensation term of a weight amplifies such a difference. Stochastic rounding and
    cancellation do so rarely.
    """
    operations = {node.op for node in kernel.nodes if node.axes}
    inexact = {"exp", "log", "pow"} | ({"sqrt"} if device.type == "cpu" else set())
    if dtype == torch.int16 and operations & inexact:
        return 1 / 4
    return 1 / 2000 if operations.intersection(RELAXED_OPS) else 0
