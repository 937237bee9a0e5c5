"""Cross-compiles each kind of kernel for real GPUs, without one, and inspects the assembly.

A process uses either the interpreter or the compiler, so this file runs itself in a subprocess.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict

import pytest
import torch

import schuss

from support.cases import get_case, make_optimizer_class, make_weights, run_steps

pytestmark = pytest.mark.slow

ARCHITECTURES = (80, 90)


def apply_every_operation(w, g, last, *, lr):
    flags = ((g < w) | (g <= 0)) & ((g == w) ^ (g != 1)) & (lr < 1) & (g.max() > 0)
    x = torch.where(flags, -g.exp(), w.abs().log() ** lr).minimum(w).maximum(g * -0.0)
    return schuss.Update(lr * (x + last) / g.max() * g.sum().clamp(-1, lr).exp(), last=g)


CUSTOM = make_optimizer_class(apply_every_operation, {"last": schuss.State()})
# The optimizer, the weights' dtype, options, and the row lengths that the kernel must serve.
KINDS = {
    "float32": (get_case("AdamW").build, torch.float32, {}, [64]),
    "bfloat16": (get_case("AdamW").build, torch.bfloat16, {}, [64]),
    "float16": (get_case("Lion").build, torch.float16, dict(rounding="compensated"), [64]),
    "float64": (get_case("Adagrad").build, torch.float64, {}, [64]),
    "norms": (get_case("LARS").build, torch.float32, dict(max_grad_norm=1.0), [64]),
    "int8": (get_case("Lion").build, torch.float32, dict(state_dtype="int8"), [9, 147]),
    "int4": (get_case("Adam").build, torch.bfloat16, dict(state_dtype="int4"), [147]),
    "rows": (schuss.SGD, torch.float32, dict(lr=0.1, max_weight_norm=1.0), [147]),
    "columns": (get_case("Adafactor").build, torch.float32, {}, [9, 147]),
    "operations": (CUSTOM, torch.float32, {}, [64]),
}


def compile_symmetric_matmul(target):
    """Return the PTX of each variant, specialized as Triton's JIT does for aligned arguments."""
    import triton
    from triton.compiler import ASTSource

    from schuss.backends.triton import symmetric_matmul

    kernel = symmetric_matmul.symmetric_matmul_kernel
    types = ["*fp16"] * 4 + ["i32"] * 2 + ["fp32"] * 3 + ["constexpr"] * 4
    signature = dict(zip(kernel.arg_names, types, strict=True))
    alignments = {(index,): [["tt.divisibility", 16]] for index in range(6)}
    listings = []
    for is_column_major, has_addend in ((False, False), (True, False), (False, True)):
        variant = dict(IS_COLUMN_MAJOR=is_column_major, HAS_ADDEND=has_addend)
        source = ASTSource(kernel, signature, symmetric_matmul.CONSTANTS | variant, alignments)
        listings.append(triton.compile(source, target, symmetric_matmul.LAUNCH_OPTIONS).asm["ptx"])
    return listings


def compile_all():
    import numpy as np
    from triton.backends.compiler import GPUTarget

    from schuss.backends.launcher import compute_kernel_sizes
    from schuss.backends.triton import codegen, jit, library
    from schuss.backends.triton.tiling import TILE_ELEMENTS, TILE_PARTS, Tiling
    from schuss.compiler.program import ELEMENT

    functions = defaultdict(list, combine=[(library.combine, library.COMBINE_SIGNATURE)])
    amd_functions = defaultdict(list, combine=functions["combine"])
    for kind, (build, dtype, options, lengths) in (KINDS | {"patches": KINDS["columns"]}).items():
        shape = (8, 8, 3, 3) if kind == "patches" else (64, 64)
        optimizer = build(make_weights(shape, dtype=dtype), backend="torch", **options)
        run_steps(optimizer, steps=1)
        (program,) = {info.program for info in optimizer._executor.get_execution_info().values()}
        sizes = np.array([(1, 512, length) for length in lengths])
        for index, kernel in enumerate(program.kernels):
            kernel_sizes = compute_kernel_sizes(kernel, sizes)
            shape = Tiling.for_kernel(kernel, kernel_sizes, TILE_ELEMENTS, TILE_PARTS).shape
            name = kind if sum(kernel.axis_groups) == ELEMENT else f"others of {kind}"
            for uses_ptx, kernels in ((True, functions), (False, amd_functions)):
                source = codegen.generate_module(program, index, shape, uses_ptx)
                kernels[name].append((jit.define_kernel(source), codegen.SIGNATURE))
    listings = {}
    for architecture in ARCHITECTURES:
        for kind, kernels in functions.items():
            binaries = [
                jit.compile_kernel(*kernel, GPUTarget("cuda", architecture, 32)).asm
                for kernel in kernels
            ]
            assert all(kernel["cubin"].startswith(b"\x7fELF") for kernel in binaries)
            listings[f"{kind} {architecture}"] = [kernel["ptx"] for kernel in binaries]
        target = GPUTarget("cuda", architecture, 32)
        listings[f"symmetric matmul {architecture}"] = compile_symmetric_matmul(target)
    amd = GPUTarget("hip", "gfx942", 64)
    for kind in ("combine", "bfloat16", "norms", "others of norms", "int8", "columns"):
        listings[f"{kind} amd"] = [
            jit.compile_kernel(*kernel, amd).asm["amdgcn"] for kernel in amd_functions[kind]
        ]
    return listings


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Compile with an unwritable HOME, as on many clusters, and a separate cache directory."""
    cache = tmp_path_factory.mktemp("triton")
    (home := cache / "a file").touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TRITON_")}
    environment |= {"HOME": str(home), "TRITON_CACHE_DIR": str(cache)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    process = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(params=ARCHITECTURES, ids="sm_{}".format)
def ptx(request, compiled):
    """Return a function that gives the PTX of each kernel of one kind of program."""

    def get_listings(kind):
        listings = compiled[f"{kind} {request.param}"]
        assert all(f".target sm_{request.param}" in text for text in listings)
        return listings

    return get_listings


@pytest.mark.parametrize("kind", KINDS)
def test_kernels_use_16_byte_loads_and_stores(kind, ptx):
    vector_access = r"\.global\.(v4\.b32|v2\.b64)"
    assert all(re.search("ld" + vector_access, text) for text in ptx(kind))
    assert re.search("st" + vector_access, ptx(kind)[-1])


def test_misaligned_branch_uses_scalar_loads_and_stores(ptx):
    (text,) = ptx("bfloat16")
    assert "ld.global.b16" in text
    assert "st.global.b16" in text


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"operations"} | {"combine"}))
def test_no_ftz_or_atomics_and_approximations_only_with_stochastic_rounding(kind, ptx):
    for text in ptx(kind):
        # test_triton_ptx.py checks that this reciprocal never meets a subnormal number.
        text = text.replace("rcp.approx.ftz", "rcp.approx") if kind in ("int8", "int4") else text
        assert not re.findall(r"\.ftz\.|\b(?:atom|red)\.", text)
        is_approximate = bool(re.search(r"\bfma\.|\.approx\.|div\.full", text))
        assert is_approximate == (kind in ("bfloat16", "int8", "int4"))


def test_division_and_sqrt_are_correctly_rounded(ptx):
    (text,) = ptx("float32")
    assert "div.rn.f32" in text
    assert "sqrt.rn.f32" in text


def test_barrier_is_emitted_only_where_a_store_could_race_with_a_load(ptx):
    barrier = r"\bbar(rier)?\.(cta\.)?sync"
    assert not re.search(barrier, ptx("float32")[-1])
    assert re.search(barrier, ptx("operations")[-1])


def test_no_element_is_summed_in_float64(ptx):
    """A thread has 16 elements in the vectorized branch, which would need 16 conversions."""
    for text in ptx("norms")[:-1]:
        assert 0 < text.count("cvt.f64.f32") < 16


def test_symmetric_matmul_uses_tensor_cores_and_asynchronous_loads(ptx):
    for text in ptx("symmetric matmul"):
        assert ("wgmma.mma_async" if ".target sm_90" in text else "mma.sync") in text
        assert "cp.async" in text


def test_kernels_compile_for_amd_without_spills(compiled):
    listings = [text for kind, texts in compiled.items() if "amd" in kind for text in texts]
    assert len(listings) > 6
    for text in listings:
        assert "gfx942" in text
        assert re.search(r"vgpr_spill_count:\s+0\b", text)


if __name__ == "__main__":
    json.dump(compile_all(), sys.stdout)
