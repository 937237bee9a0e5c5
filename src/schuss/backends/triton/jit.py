"""Compiles generated source into launchable kernels, for a GPU or for Triton's interpreter.

Kernels are compiled for a fixed signature before their first step. A launch therefore skips
Triton's argument inspection, and never triggers a compilation while weights are partly updated.
"""

import hashlib
import linecache
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schuss._locks import create_lock
from schuss._torch_internals import compile_triton_kernel, get_triton_driver, load_triton_launcher
from schuss.backends.triton import codegen, library
from schuss.backends.triton.tiling import TileShape
from schuss.compiler.program import Program

LaunchFunction = Callable[..., None]
"""Called with the thread block count, the handle of a stream, and the tensor arguments."""

THREADS = 128
USES_PTX = not (library.INTERPRETED or torch.version.hip)
"""Whether this process compiles for NVIDIA GPUs, whose kernels may contain inline assembly."""
_OPTIONS = {
    "num_warps": THREADS // 32,
    "maxnreg": 168,  # fits three blocks on an SM; without a limit, ptxas spills to raise occupancy
    "enable_fp_fusion": False,  # a fused multiply-add rounds differently from the other backends
    "enable_reflect_ftz": False,  # the second moment of a small gradient is subnormal
    "sanitize_overflow": False,
}
_LOCK = create_lock()  # Triton's interpreter patches the language that its compiler reads


def define_kernel(source: str) -> Any:
    """Execute the generated module `source`, and return its kernel, not yet compiled."""
    name = f"<schuss {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    namespace: dict[str, Any] = {"__name__": "schuss_generated"}
    with _LOCK:
        # Triton reads a function's source through `inspect`, once, when it is decorated.
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        try:
            exec(compile(source, name, "exec"), namespace)
        finally:
            linecache.cache.pop(name, None)
    return namespace[codegen.KERNEL_NAME]


def compile_kernel(function: Any, signature: Mapping[str, str], target: Any = None) -> Any:
    """Compile for a `GPUTarget`, which needs no GPU, or by default for the current device."""
    with _LOCK:
        return compile_triton_kernel(function, signature, target, _OPTIONS)


@lru_cache(maxsize=512)
def load_program_kernel(
    program: Program, kernel_index: int, shape: TileShape, device: torch.device
) -> LaunchFunction:
    """Generate, compile and load one kernel of `program` for tiles of `shape`."""
    source = codegen.generate_module(program, kernel_index, shape, USES_PTX)
    return _load_source_kernel(source, device)


@lru_cache(maxsize=512)
def _load_source_kernel(source: str, device: torch.device) -> LaunchFunction:
    """Compile and load `source`. Shape-specialized programs often generate the same source."""
    return _load_kernel(define_kernel(source), codegen.SIGNATURE, device)


@cache
def load_combine_kernel(device: torch.device) -> LaunchFunction:
    """Compile and load the kernel that reduces partial results."""
    return _load_kernel(library.combine, library.COMBINE_SIGNATURE, device)


@cache
def start_driver() -> Any:
    """Return Triton's driver. Its first use on a machine builds an extension with a C compiler."""
    return get_triton_driver()


def use_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which `device` is current, so that Triton loads and launches on it."""
    needs_switch = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if needs_switch else nullcontext()


def get_current_stream(device: torch.device) -> int:
    """Return the raw handle of the current stream, without creating a `torch.cuda.Stream`."""
    return 0 if library.INTERPRETED else start_driver().get_current_stream(device.index)


def run_in_interpreter(function: Any, block_count: int, *tensors: Tensor) -> None:
    """Run the kernel `function` on the CPU, with NumPy's floating-point warnings disabled."""
    with _LOCK, np.errstate(all="ignore"):
        function[(block_count,)](*tensors)


def launch_with_jit(
    function: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **kwargs: Any
) -> None:
    """Launch through Triton's JIT, which compiles on the first call for each specialization."""
    with _LOCK, use_device(device):
        function[grid](*args, **kwargs)


def _load_kernel(
    function: Any, signature: Mapping[str, str], device: torch.device
) -> LaunchFunction:
    if library.INTERPRETED:
        return lambda block_count, _, *tensors: run_in_interpreter(function, block_count, *tensors)
    with use_device(device):
        return load_triton_launcher(compile_kernel(function, signature))
