"""Compiles LLVM IR to machine code, and loads the entry point of torch's thread pool."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from schuss._locks import create_lock
from schuss._torch_internals import get_torch_extension_path
from schuss.backends.llvm.module import generate_module
from schuss.backends.llvm.target import Target
from schuss.compiler.program import Program

EntryPoint = Callable[[int, int, int], None]
_ENTRY_POINT_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_compile_lock = create_lock()


def _parse_and_optimize(text: str, machine: Any) -> Any:
    """Parse and verify the IR `text`, and run a few cleanup passes on it."""
    # Use a separate context, so that freeing the code also frees its types and constants.
    context = llvm.create_context()
    module = llvm.parse_assembly(text, context)
    # Keep the context alive: closing it first, in a reference cycle, would cause a double free.
    weakref.finalize(module, lambda _context: None, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The loops are already vectorized, so further passes would only add compile time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def emit_assembly(program: Program, target: Target) -> str:
    """Return the assembly of `program` for `target`, which need not be the host."""
    with _compile_lock:
        machine = target.create_machine()
        return str(
            machine.emit_assembly(_parse_and_optimize(generate_module(program, target), machine))
        )


class CompiledModule(dict[str, EntryPoint]):
    """The compiled functions of a module, by name. The code lives as long as this object."""

    def __init__(self, text: str, target: Target) -> None:
        with _compile_lock:
            machine = target.create_machine()
            module = _parse_and_optimize(text, machine)
            names = [function.name for function in module.functions if not function.is_declaration]
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()
            self.update(
                {name: _ENTRY_POINT_TYPE(self._engine.get_function_address(name)) for name in names}
            )


@dataclass(frozen=True)
class _ProgramCacheKey:
    """Compares programs by structure, so that equal programs from different traces share code."""

    key: Hashable
    program: Program = field(compare=False)


@lru_cache(maxsize=256)
def _compile_cached(cache_key: _ProgramCacheKey, target: Target) -> CompiledModule:
    return CompiledModule(generate_module(cache_key.program, target), target)


@lru_cache(maxsize=256)  # avoids hashing a _ProgramCacheKey, which is slow
def compile_program(program: Program, target: Target) -> CompiledModule:
    """Return the cached machine code of `program` for `target`."""
    columns = (
        tuple(program.buffers.values()),
        program.scratch,
        program.host_scalars,
        program.device_scalars,
    )
    kernels = tuple((kernel.axis_groups, kernel.nodes) for kernel in program.kernels)
    return _compile_cached(_ProgramCacheKey((program.text, kernels, columns), program), target)


@cache
def load_libtorch() -> ctypes.CDLL:
    """Return a handle to the libtorch that is already loaded.

    Windows finds a loaded library by its file name. On other platforms, symbol lookup in torch's
    extension module also searches the libraries that it links to.
    """
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else get_torch_extension_path())


@cache
def get_parallel_for() -> Any:
    """Return `torch_parallel_for` from libtorch's stable C interface."""
    function = load_libtorch().torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [_ENTRY_POINT_TYPE, ctypes.c_void_p]
    function.restype = ctypes.c_int32
    return function
