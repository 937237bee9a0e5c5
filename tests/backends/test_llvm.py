"""The llvm backend: code generation for other CPUs, threading, compilation and fallback."""

import gc
import re
import sys
import warnings
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import schuss
from schuss.backends.launcher import split_into_chunks
from schuss.backends.llvm import jit
from schuss.backends.llvm.launcher import CHUNK_ELEMENTS
from schuss.backends.llvm.target import Target, get_host_target

from support.cases import (
    ALL_OPTIONS,
    assert_identical,
    clone_weights,
    get_case,
    get_params,
    make_weights,
    parametrize_optimizers,
    run_steps,
    take_snapshot,
)
from support.thin_matrices import quantize_thin_matrices

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {
    "x86-64": (Target(X86, "x86-64"), r"mulps.*xmm"),
    "AVX2": (Target(X86, "haswell", "+avx2,+f16c"), r"vmulps.*ymm"),
    "AVX-512": (Target(X86, "skylake-avx512", "+avx512f,+f16c"), r"vmulps.*zmm"),
    "AArch64": (Target(ARM, "generic", "+neon"), r"fmul\s+v\d+\.4s"),
}
FORMATS = [
    (torch.float32, {}),
    (torch.bfloat16, dict(state_dtype="int8")),
    (torch.float32, dict(state_dtype="int4")),
    (torch.float16, dict(state_dtype="bfloat16")),
    (torch.float16, dict(rounding="compensated")),
]


def get_programs(optimizer):
    return {info.program for info in optimizer._executor.get_execution_info().values()}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
@pytest.mark.parametrize("name", TARGETS)
def test_every_target_emits_vector_code_without_runtime_library_calls(name, dtype, options):
    optimizer = schuss.LAMB(make_weights((64, 64), dtype=dtype), backend="torch", **options)
    run_steps(optimizer, steps=1)
    target, vector_multiply = TARGETS[name]
    text = jit.emit_assembly(*get_programs(optimizer), target)
    assert re.search(vector_multiply, text)
    assert not re.findall(r"__(?:trunc|extend|gnu_)\w+", text)
    assert ("%" in text) == (name != "AArch64")  # only x86 prefixes registers with %


@pytest.mark.usefixtures("exact_arithmetic")
@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_baseline_cpu_target_matches_host_target_bitwise(dtype, options, monkeypatch):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    results = []
    host = get_host_target()
    for target in (
        host,
        replace(host, cpu="x86-64" if "x86" in host.triple else "generic", features=""),
    ):
        monkeypatch.setattr(
            "schuss.backends.llvm.launcher.get_host_target", lambda target=target: target
        )
        params = [every_value.to(dtype).view(256, 256).clone().requires_grad_()]
        optimizer = schuss.AdamW(params, lr=1e-5, weight_decay=30.0, backend="llvm", **options)
        run_steps(optimizer, steps=2)
        results.append(take_snapshot(optimizer))
    assert_identical(*results)


ROW_SHAPES = [(520, width) for width in (8, 9, 15, 24, 31, 136, 191)]  # each mix of vector widths


@pytest.mark.usefixtures("exact_arithmetic")
@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
@quantize_thin_matrices()
def test_all_row_lengths_match_torch_backend_bitwise(dtype, options):
    params = make_weights(*ROW_SHAPES, dtype=dtype)
    optimizers = [
        schuss.Lion(clone_weights(params), backend=name, **options) for name in ("llvm", "torch")
    ]
    run_steps(*optimizers)
    assert_identical(*map(take_snapshot, optimizers))


def test_row_reductions_match_torch_adafactor_at_all_row_lengths():
    params = make_weights(*ROW_SHAPES)
    actual = schuss.Adafactor(params)
    expected = torch.optim.Adafactor(clone_weights(params))
    run_steps(actual, expected)
    torch.testing.assert_close(get_params(actual), get_params(expected))


@pytest.fixture
def set_num_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "options", [{}, ALL_OPTIONS | {"state_dtype": "int8"}], ids=["plain", "options"]
)
def test_the_result_does_not_depend_on_the_number_of_threads(options, set_num_threads):
    shapes = [(5, 3 * CHUNK_ELEMENTS + 7), (700, 300), *[(900,)] * 40]
    params = make_weights(*shapes, dtype=torch.float64)
    results = []
    for count in (1, 2, 5):
        set_num_threads(count)
        optimizer = get_case("LAMB").build(clone_weights(params), backend="llvm", **options)
        run_steps(optimizer, steps=2)
        results.append(take_snapshot(optimizer))
    assert_identical(results[1:], results[:1] * 2)


@pytest.mark.needs("x86")  # the mode is propagated only on x86
def test_worker_threads_use_the_flush_denormal_mode_of_the_caller(set_num_threads):
    set_num_threads(2)
    (param,) = make_weights((64 * CHUNK_ELEMENTS,))
    param.grad = torch.zeros_like(param)
    optimizer = schuss.Lion([param], backend="llvm")
    optimizer.step()
    momentum = optimizer.state[param]["exp_avg"].fill_(1e-40)
    optimizer.step()
    assert momentum.view(torch.int32).all()
    try:
        torch.set_flush_denormal(True)
        optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    assert not momentum.view(torch.int32).any()
    assert (momentum.fill_(1e-40) * 0.5).view(torch.int32).all()  # the workers' mode is restored


@pytest.mark.parametrize("count", [1, 2])
def test_norm_is_identical_whether_or_not_a_tensor_is_split_among_threads(count, set_num_threads):
    set_num_threads(count)
    params = make_weights((700_000,), *[(3 * CHUNK_ELEMENTS + 1,)] * 4, (3,))
    copies = clone_weights(params)
    together = get_case("LARS").build(params, backend="llvm")
    run_steps(together, steps=1)
    for param, clone in zip(params, copies, strict=True):
        clone.grad = param.grad
        get_case("LARS").build([clone], backend="llvm").step()
    assert_identical(params, copies)


@pytest.mark.parametrize("width", [CHUNK_ELEMENTS, CHUNK_ELEMENTS // 2])
def test_chunks_cover_every_element_once_beyond_32_bits(width):
    matrices = [(1, 2**31 + 5), (0, 9), (2**21 + 1, 2**11 - 1), (2, 2**32 + 1), (4, 0), (1, 1)]
    sizes = np.array([(1, *shape) for shape in matrices] + [(2**28 + 1, 3, 3), (3, 70, 5000)])
    counts, chunks = split_into_chunks(sizes, CHUNK_ELEMENTS, width)
    for tensor, size in enumerate(sizes):
        tensor_chunks = chunks[chunks[:, 0] == tensor]
        flat_indices = np.ravel_multi_index(tensor_chunks[:, 3::3].T, counts[tensor])
        assert np.array_equal(flat_indices, np.arange(counts[tensor].prod()))
        for axis in range(3):
            axis_fields = tensor_chunks[:, 1 + 3 * axis : 4 + 3 * axis]
            start, end, grid_indices = distinct = axis_fields[
                np.unique(axis_fields[:, 2], return_index=True)[1]
            ].T
            assert np.array_equal(distinct.T[axis_fields[:, 2]], axis_fields)
            assert np.array_equal(np.r_[start, size[axis]], np.r_[0, end])
            assert len(grid_indices) == counts[tensor, axis]
        assert (tensor_chunks[:, 2::3] - tensor_chunks[:, 1::3]).prod(
            axis=1
        ).max() <= CHUNK_ELEMENTS


@parametrize_optimizers
def test_a_changed_hyperparameter_or_a_new_shape_compiles_nothing(case, monkeypatch):
    options = dict(backend="llvm", max_grad_norm=1.0, l2=0.1, ema_decay=0.5, ema_warmup=True)
    optimizer = case.build(make_weights(), **options)
    run_steps(optimizer, steps=1)
    monkeypatch.setattr(jit, "generate_module", None)  # generating any code would now raise
    group = optimizer.param_groups[0]
    group.update({key: value / 2 for key, value in group.items() if isinstance(value, float)})
    if "betas" in group:
        group.update(betas=(0.1, 0.0, 0.2)[: len(group["betas"])], weight_decay=0, lr=0)
    before = take_snapshot(optimizer)["state"]
    run_steps(optimizer, case.build(make_weights(), **options), steps=1)
    run_steps(case.build(make_weights((8, 1, 3)), **options), steps=1)
    with pytest.raises(AssertionError):
        assert_identical(take_snapshot(optimizer)["state"], before)


def test_explain_shows_the_program_and_the_llvm_ir():
    optimizer = schuss.LARS(make_weights(), lr=1.0, backend="llvm")
    with pytest.raises(RuntimeError, match="before the first step"):
        optimizer.explain()
    run_steps(optimizer, steps=1)
    pattern = r"for each element:.*norm\(.*for each element:.*weight <- "
    assert re.search(pattern, optimizer.explain().partition("update:")[2], re.DOTALL)
    assert "define void @pass1" in optimizer.explain(code=True)


def test_compiled_code_is_freed_with_its_last_reference():
    optimizer = schuss.Lion(make_weights(), backend="llvm")
    run_steps(optimizer, steps=1)
    kernels = weakref.ref(jit.compile_program(*get_programs(optimizer), get_host_target()))
    jit.compile_program.cache_clear()
    jit._compile_cached.cache_clear()
    run_steps(optimizer, steps=1)
    assert kernels() is not None
    del optimizer
    gc.collect()
    assert kernels() is None


def test_compiled_code_can_be_freed_as_part_of_a_reference_cycle():
    kernels = jit.CompiledModule("define void @nothing() { ret void }", get_host_target())
    kernels.cycle = kernels
    engine = weakref.ref(kernels._engine)
    del kernels
    gc.collect()
    assert engine() is None


@pytest.fixture(params=["import", "compile"])
def broken_llvm(request, monkeypatch):
    def fail(*args):
        raise OSError("no executable memory")

    if request.param == "import":
        monkeypatch.setitem(sys.modules, "schuss.backends.llvm.launcher", None)
        return "ModuleNotFoundError"
    monkeypatch.setattr(jit, "compile_program", fail)
    return "no executable memory"


def test_auto_falls_back_with_one_warning_that_gives_the_cause(broken_llvm):
    params = [*make_weights(), *make_weights(dtype=torch.float64)]
    auto = schuss.LAMB(params, max_grad_norm=1.0)
    reference = schuss.LAMB(clone_weights(params), max_grad_norm=1.0, backend="torch")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_steps(auto, reference)
    assert [broken_llvm in str(warning.message) for warning in caught] == [True]
    assert_identical(params, get_params(reference))
    (row,) = auto.report().rows
    assert row.backend == "torch"
    assert broken_llvm in row.reason


def test_a_named_backend_never_falls_back(broken_llvm):
    params = make_weights()
    before = clone_weights(params)
    with pytest.raises((RuntimeError, OSError), match=broken_llvm):
        run_steps(schuss.Lion(params, backend="llvm"))
    assert_identical(params, before)


def test_llvm_backend_rejects_non_cpu_tensors():
    param = torch.zeros(3, device="meta", requires_grad=True)
    param.grad = torch.zeros_like(param)
    with pytest.raises(RuntimeError, match="cannot update tensors on meta"):
        schuss.Lion([param], backend="llvm").step()
