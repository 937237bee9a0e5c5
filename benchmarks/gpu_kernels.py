"""Counts the instructions and registers of the compiled Triton kernels. Needs no GPU.

python -m benchmarks.gpu_kernels [--only "AdamW, bfloat16"] [--show]
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import schuss
from benchmarks.tables import print_table
from schuss.backends.launcher import compute_kernel_sizes
from schuss.backends.triton import codegen, jit
from schuss.backends.triton.tiling import (
    TALL_FACTOR,
    TILE_ELEMENTS,
    TILE_PARTS,
    Tiling,
    get_vectorized_part_count,
)
from schuss.compiler.program import ELEMENT

NVIDIA_TARGETS = {f"sm_{n}": GPUTarget("cuda", n, 32) for n in (80, 89, 90)}
AMD_TARGET = GPUTarget("hip", "gfx942", 64)
F32 = torch.float32
BF16 = torch.bfloat16
STEPS: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "Lion": ("Lion", F32, {}),
    "AdamW": ("AdamW", F32, {}),
    "AdamW, clipped": ("AdamW", F32, {"max_grad_norm": 1.0}),
    "AdamW, bfloat16": ("AdamW", BF16, {}),
    "AdamW, int8 state": ("AdamW", F32, {"state_dtype": "int8"}),
    "AdamW, bfloat16, int8 state": ("AdamW", BF16, {"state_dtype": "int8"}),
    "AdamW, bfloat16, int4 state": ("AdamW", BF16, {"state_dtype": "int4"}),
    "LAMB": ("LAMB", F32, {}),
    "Adafactor": ("Adafactor", F32, {}),
}
_SHAPE = (1024, 1024)
_CUDA_TOOLS_DIRECTORY = Path(triton.__file__).parent / "backends/nvidia/bin"
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d )?(\S+)(.*?) ?;", re.MULTILINE)


@dataclass(frozen=True)
class Cost:
    """The resource use of one kernel. Instruction counts are per element."""

    instructions: float
    float64: float
    registers: int
    spilled_bytes: int


def iter_kernel_sources(step_name: str, uses_ptx: bool = True) -> Iterator[tuple[str, int, int]]:
    """Yield (source, loop count, tile count) for each elementwise kernel of a step."""
    name, dtype, options = STEPS[step_name]
    weight = torch.zeros(64, 64, dtype=dtype, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = schuss.create(name, [weight], backend="torch", **options)
    optimizer.step()
    (execution,) = optimizer._executor.get_execution_info().values()
    for kernel_index, kernel in enumerate(execution.program.kernels):
        if sum(kernel.axis_groups) == ELEMENT:
            tiling = Tiling.for_kernel(
                kernel,
                compute_kernel_sizes(kernel, np.array([(1, *_SHAPE)])),
                TILE_ELEMENTS,
                TILE_PARTS,
            )
            tile_count = TALL_FACTOR**kernel.reduces_columns
            yield (
                codegen.generate_module(execution.program, kernel_index, tiling.shape, uses_ptx),
                tile_count * get_vectorized_part_count(kernel),
                tile_count,
            )


def _run_cuobjdump(source: str, target: GPUTarget, flag: str) -> str:
    """Compile `source` for `target`, and return the output of `cuobjdump flag`."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(
            jit.compile_kernel(jit.define_kernel(source), codegen.SIGNATURE, target).asm["cubin"]
        )
        file.flush()
        command = [_CUDA_TOOLS_DIRECTORY / "cuobjdump", flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def trace_fast_path(source: str, target: GPUTarget, loop_count: int) -> list[str]:
    """Return the instructions that one thread issues on aligned data without slow-path calls."""
    listing = _run_cuobjdump(re.sub(r"\bif \(?mis\w+ == 0.*:", "if True:", source), target, "-sass")
    code = [(int(address, 16), *rest) for address, *rest in _INSTRUCTION.findall(listing)]
    path: list[tuple[int, str]] = []
    resume_address = 0
    for address, predicate, opcode, operands in code:
        if address < resume_address:
            continue
        path.append((address, f"{predicate}{opcode}{operands}"))
        if opcode == "EXIT" and not predicate:
            break
        if opcode.startswith("BRA"):
            branch_target = int(operands.split()[-1], 16)
            skipped = [
                instruction[2] for instruction in code if address < instruction[0] < branch_target
            ]
            if branch_target < address:
                path += [instruction for instruction in path if instruction[0] >= branch_target] * (
                    loop_count - 1
                )
            elif not predicate or any(
                instruction.startswith("CALL") for instruction in skipped[:8]
            ):
                resume_address = branch_target
    return [text for _, text in path]


def compute_cost(source: str, target: GPUTarget, loop_count: int, tile_count: int) -> Cost:
    """Compile a kernel for an NVIDIA `target`, and return its cost."""
    path = trace_fast_path(source, target, loop_count)
    elements_per_thread = tile_count * TILE_ELEMENTS / jit.THREADS
    float64_instructions = [
        instruction
        for instruction in path
        if re.search(r"\bD(ADD|MUL|FMA|SETP|MNMX)\b|\.F64\b", instruction)
    ]
    usage = dict(re.findall(r"(\w+):(\d+)", _run_cuobjdump(source, target, "-res-usage")))
    return Cost(
        len(path) / elements_per_thread,
        len(float64_instructions) / elements_per_thread,
        int(usage["REG"]),
        int(usage["STACK"]),
    )


def count_amd_registers(source: str) -> tuple[int, int]:
    """Return the kernel's vector register count and spill count on the AMD target."""
    code = jit.compile_kernel(jit.define_kernel(source), codegen.SIGNATURE, AMD_TARGET).asm[
        "amdgcn"
    ]
    counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", code))
    return int(counts["vgpr_count"]), int(counts["vgpr_spill_count"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--show", action="store_true", help="print the fast path on sm_90 instead")
    args = parser.parse_args()
    rows = []
    for step_name in args.only:
        amd_sources = [source for source, *_ in iter_kernel_sources(step_name, uses_ptx=False)]
        for kernel_index, (source, loop_count, tile_count) in enumerate(
            iter_kernel_sources(step_name)
        ):
            if args.show:
                print(
                    f"# {step_name}",
                    *trace_fast_path(source, NVIDIA_TARGETS["sm_90"], loop_count),
                    sep="\n",
                )
                continue
            costs = [
                compute_cost(source, target, loop_count, tile_count)
                for target in NVIDIA_TARGETS.values()
            ]
            registers, spills = count_amd_registers(amd_sources[kernel_index])
            rows.append(
                [
                    f"{step_name}, kernel {kernel_index}",
                    *(f"{cost.instructions:.1f}" for cost in costs),
                    f"{max(cost.float64 for cost in costs):.2f}",
                    f"{max(cost.registers for cost in costs)}",
                    f"{registers}",
                    f"{spills + sum(cost.spilled_bytes for cost in costs)}",
                ]
            )
    header = [
        "instructions an element",
        *NVIDIA_TARGETS,
        "in float64",
        "registers",
        "on gfx942",
        "spills",
    ]
    if rows:
        print_table(header, rows)


if __name__ == "__main__":
    main()
