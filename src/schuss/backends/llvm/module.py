"""Emits a program as an LLVM module: its kernels, and the entry points that distribute work.

Each entry point runs on any number of threads, which claim its items from work-stealing queues:

| Entry point        | Item     | Work                                                       |
|--------------------|----------|------------------------------------------------------------|
| `pass<n>`          | a chunk  | Runs kernel n. For a scalar kernel, the item is a tensor   |
| `combine_entry<n>` | a tensor | Combines the partial results of kernel n's reductions      |
| `all`              | a tensor | Runs several kernels in order, while the tensor is cached  |

`prepare` runs before each entry point, on the calling thread, and records its floating-point mode.
"""

import torch

from schuss.backends.llvm.blocks import QuantizedLoopEmitter
from schuss.backends.llvm.codegen import LoopNestEmitter, RowLoopEmitter
from schuss.backends.llvm.context import GRID_WIDTH, KernelFunctionBuilder
from schuss.backends.llvm.instructions import Register, make_constant
from schuss.backends.llvm.packed import PackedLoopEmitter
from schuss.backends.llvm.patches import PatchLoopEmitter
from schuss.backends.llvm.reductions import Accumulator
from schuss.backends.llvm.target import Target
from schuss.compiler.program import COLUMN, ELEMENT, KernelSpec, Program

_ZERO = make_constant(0, "i64")


def generate_module(program: Program, target: Target) -> str:
    """Return the LLVM IR of `program` for `target`."""
    is_x86 = target.is_x86
    prepare = KernelFunctionBuilder(program)
    if is_x86:
        _emit_mxcsr(prepare, "st", prepare.get_field_address("float_mode"))
    functions = {"prepare": prepare}
    for index, kernel in enumerate(program.kernels):
        functions[f"kernel{index}"] = _select_emitter(kernel)(program, index, target)
        functions[f"pass{index}"] = _build_entry_point(program, f"kernel{index}", is_x86)
        if kernel.reductions:
            functions[f"combine{index}"] = _build_combine_function(program, kernel)
            functions[f"combine_entry{index}"] = _build_entry_point(
                program, f"combine{index}", is_x86
            )
    functions |= {
        "tensor": _build_per_tensor_function(program),
        "all": _build_entry_point(program, "tensor", is_x86),
    }
    declarations = sorted({line for builder in functions.values() for line in builder.declarations})
    return "\n\n".join(
        [
            *(builder.render_function(name) for name, builder in functions.items()),
            "\n".join(declarations),
        ]
    )


def _select_emitter(kernel: KernelSpec) -> type[LoopNestEmitter]:
    """Return the emitter class for the loop structure and the dtypes of `kernel`."""
    if not any(kernel.axis_groups):
        return LoopNestEmitter
    if kernel.patch:
        return PatchLoopEmitter
    if kernel.has_blocks:
        return QuantizedLoopEmitter
    has_int16 = any(node.dtype == torch.int16 and node.axes & COLUMN for node in kernel.nodes)
    return PackedLoopEmitter if has_int16 else RowLoopEmitter


def _emit_mxcsr(builder: KernelFunctionBuilder, direction: str, address: Register) -> None:
    """Store ("st") or load ("ld") the floating-point mode of an x86 thread."""
    builder.declarations.add(f"declare void @llvm.x86.sse.{direction}mxcsr(ptr)")
    builder.lines.append(f"  call void @llvm.x86.sse.{direction}mxcsr({address})")


def _build_entry_point(program: Program, callee: str, is_x86: bool) -> KernelFunctionBuilder:
    """Build a thread's loop, which calls `callee` on its queue's items and then steals others."""
    builder = KernelFunctionBuilder(program)
    thread_count = builder.load_field("thread_count", "i64")
    saved_mode = builder.alloca("i32")
    if is_x86:  # torch.set_flush_denormal affects one thread, but any thread may claim any item.
        _emit_mxcsr(builder, "st", saved_mode)
        _emit_mxcsr(builder, "ld", builder.get_field_address("float_mode"))
    with builder.loop(
        "queue", builder.item, builder.binary("add", builder.item, thread_count), 1
    ) as queue_offset:
        queue = builder.binary("urem", queue_offset, thread_count)
        head = builder.get_entry_address("queues", queue)
        end = builder.load(builder.get_entry_address("queues", queue, 1), "i64")
        builder.jump("claim")
        builder.label("claim")
        index = builder.emit(f"atomicrmw add {head}, i64 1 monotonic", "i64")
        builder.branch(builder.binary("icmp slt", index, end), "work", "drained")
        builder.label("work")
        builder.emit_call(callee, builder.load(builder.get_entry_address("items", index), "i64"))
        builder.jump("claim")
        builder.label("drained")
    if is_x86:
        _emit_mxcsr(builder, "ld", saved_mode)
    return builder


def _build_combine_function(program: Program, kernel: KernelSpec) -> KernelFunctionBuilder:
    """Build a function that reduces one tensor's partial results to the final results."""
    builder = KernelFunctionBuilder(program)
    builder.return_unless_active(builder.item)
    for reduction in kernel.reductions:
        partials, outer, count, inner = builder.load_partials_info(reduction.name, builder.item)
        results = builder.get_buffer_address(reduction.name, builder.item)
        with (
            builder.loop("outer", _ZERO, outer, 1) as i,
            builder.loop("inner", _ZERO, inner, 1) as j,
        ):
            total = Accumulator(builder, reduction.kind, "double")
            with builder.loop("count", _ZERO, count, 1) as k:
                index = builder.compute_offset([i, k, j], [outer, count, inner])
                total.add_partial(
                    builder.load(builder.get_element_pointer(partials, "double", index), "double")
                )
            builder.store(
                builder.get_element_pointer(
                    results, "double", builder.compute_offset([i, j], [outer, inner])
                ),
                total.get_result(),
            )
    return builder


def _build_per_tensor_function(program: Program) -> KernelFunctionBuilder:
    """Build a function that runs kernels `first_kernel` to `end_kernel` on one tensor."""
    builder = KernelFunctionBuilder(program)
    is_reversed = False
    for index, kernel in enumerate(program.kernels):
        builder.return_unless(
            builder.binary("icmp sgt", builder.load_field("end_kernel", "i64"), index)
        )
        builder.branch(
            builder.binary("icmp sle", builder.load_field("first_kernel", "i64"), index),
            f"run{index}",
            f"done{index}",
        )
        builder.label(f"run{index}")
        if any(kernel.axis_groups):
            first, end = builder.load_entries("grids", builder.item, GRID_WIDTH * index + 6, 2)
            index_sum = builder.binary("sub", builder.binary("add", first, end), 1)
            with builder.loop("chunk", first, end, 1) as chunk:
                builder.emit_call(
                    f"kernel{index}",
                    builder.binary("sub", index_sum, chunk) if is_reversed else chunk,
                )
        else:
            builder.emit_call(f"kernel{index}", builder.item)
        if kernel.reductions:
            builder.emit_call(f"combine{index}", builder.item)
        builder.jump(f"done{index}")
        builder.label(f"done{index}")
        # Alternate the direction, so that a kernel starts with the most recently cached chunks.
        is_reversed ^= sum(kernel.axis_groups) == ELEMENT
    return builder
