"""Tests specific to the Triton backend. Without a GPU, they run in Triton's interpreter."""

import copy
import math
import re
import warnings

import numpy as np
import pytest
import torch

import schuss
from schuss import backends
from schuss.backends.host_memory import is_host_tensor
from schuss.backends.triton import (
    codegen,
    jit,
    launcher,
    library,
    records,
    tiling,
    uploads,
    verification,
)
from schuss.compiler.program import COLUMN, ROW, STACK, KernelSpec

from support.cases import (
    ALL_OPTIONS,
    assert_all_close,
    assert_identical,
    clone_weights,
    get_case,
    make_optimizer_class,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.offload import ensure_offload_device
from support.thin_matrices import quantize_thin_matrices

DEVICE = torch.device("cpu" if library.INTERPRETED else "cuda:0")


@pytest.fixture(autouse=True)
def use_gpu_tile_size(monkeypatch):
    """Use a GPU's tile size. By default, the interpreter uses larger tiles."""
    monkeypatch.setattr(
        launcher, "_select_tile_size", lambda sizes: (tiling.TILE_ELEMENTS, tiling.TILE_PARTS)
    )


def copy_to_device(params):
    return [clone.detach().to(DEVICE).requires_grad_() for clone in clone_weights(params)]


def build_pair(build, params, **options):
    """Return an optimizer on the triton backend, and an equal one on llvm as the reference."""
    return (
        build(copy_to_device(params), backend="triton", **options),
        build(params, backend="llvm", **options),
    )


def get_cpu_tensors(optimizer):
    state = take_snapshot(optimizer)
    tensors = [value for entry in state["state"] for value in entry.values()]
    return [tensor.cpu() for tensor in state["weights"] + tensors]


def get_program(optimizer):
    (program,) = {info.program for info in optimizer._executor.get_execution_info().values()}
    return program


@pytest.mark.usefixtures("exact_arithmetic")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float64, {}),
        (torch.bfloat16, {}),
        (torch.float16, dict(rounding="compensated")),
    ],
    ids=str,
)
def test_full_and_partial_tiles_match_llvm_bitwise(dtype, options):
    params = make_weights(
        0,
        1,
        8,
        tiling.TILE_ELEMENTS,
        tiling.TILE_ELEMENTS + 8,
        tiling.TILE_ELEMENTS + 515,
        dtype=dtype,
    )
    actual, expected = build_pair(get_case("RMSprop").build, params, **options)
    run_steps(actual, expected, steps=2)
    assert_identical(get_cpu_tensors(actual), get_cpu_tensors(expected))


@pytest.mark.usefixtures("exact_arithmetic")
@pytest.mark.slow
@pytest.mark.parametrize("columns", [9, 16, 27, 64, 147, 260, 4100])
@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
@quantize_thin_matrices()
def test_quantized_state_matches_llvm_bitwise_at_any_row_length(columns, state_dtype):
    actual, expected = build_pair(
        get_case("Lion").build,
        make_weights((4096 // columns + 1, columns)),
        state_dtype=state_dtype,
    )
    run_steps(actual, expected, steps=2)
    assert_identical(get_cpu_tensors(actual), get_cpu_tensors(expected))


def test_max_weight_norm_matches_llvm_for_mixed_row_lengths():
    params = make_weights(
        (130, 9), (3, 17), (3, 64), (70, 147), (2, 2200), (2, 16_900), (0, 4), (4, 0)
    )
    actual, expected = build_pair(schuss.SGD, params, lr=0.1, max_weight_norm=3.0)
    run_steps(actual, expected, steps=1)
    assert_all_close(get_cpu_tensors(actual), get_cpu_tensors(expected), 1e-6)


@pytest.mark.parametrize(
    ("columns", "min_utilization"), [(9, 0.5), (27, 0.8), (64, 1), (147, 0.5), (10**6, 0.99)]
)
def test_most_threads_have_an_element_at_any_row_length(columns, min_utilization):
    sizes, row_kernel = np.array([(1, 1024, columns)]), KernelSpec((0, STACK | ROW, COLUMN), (), {})
    (tiles,) = tiling.Tiling.for_kernel(
        row_kernel, sizes, tiling.TILE_ELEMENTS, tiling.TILE_PARTS
    ).tile_counts
    assert min_utilization <= sizes.prod() / (tiles * tiling.TILE_ELEMENTS) <= 1


def test_misaligned_tensors_do_not_overwrite_adjacent_memory():
    pool = torch.zeros(200, device=DEVICE)
    grads = torch.arange(200.0, device=DEVICE)
    starts = [16, 49, 82, 115]
    params = [pool[start : start + 16].requires_grad_() for start in starts]
    optimizer = schuss.SGD(params, lr=1.0, backend="triton")
    expected = pool.clone()
    for shift in (0, 1, 4):
        for param, start in zip(params, starts, strict=True):
            param.grad = grads[start + shift : start + shift + 16]
            expected[start : start + 16] -= param.grad
        optimizer.step()
    assert_identical(pool, expected)


@pytest.mark.parametrize("shape", [(1, 2**32 + 8), (2**22 + 1, 1024)], ids=["flat", "rows"])
def test_offsets_have_64_bits(shape):
    """Run only the last tile of a huge tensor, of which only the end is allocated."""
    options = dict(max_weight_norm=1.0) if shape[0] > 1 else {}
    small = schuss.SGD(copy_to_device(make_weights((2, 2))), lr=1.0, backend="triton", **options)
    run_steps(small, steps=1)
    program = get_program(small)
    huge = launcher.TritonLauncher(program, DEVICE, np.array([(1, *shape)]))
    huge.host_scalars[:] = 1.0
    for scalars in (huge.device_scalars, *huge.scratch.values()):
        scalars.fill_(1.0)
    count = math.prod(shape) - 2**32
    last = len(program.kernels) - 1
    ends = {"weight": torch.zeros(count, device=DEVICE), "grad": torch.ones(count, device=DEVICE)}
    for name, end in ends.items():
        huge.pointers[0, [*program.buffers].index(name)] = end.data_ptr() - 4 * 2**32
    kernel, _, tile_to_tensor = huge._kernels[last]
    huge._records[0, huge._slots.kernels[last][records.FIRST_TILE]] = 1 - len(tile_to_tensor)
    huge._kernels[last] = kernel, 1, tile_to_tensor[:1]
    huge.run_kernels(range(last, last + 1))
    assert ends["weight"].tolist() == [-1.0] * count


SPECIAL_VALUES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.0,
    3.0,
    -2.5,
    1e-40,
    1e30,
    math.inf,
    -math.inf,
    math.nan,
]
FUNCTIONS = {
    "div": torch.div,
    "pow": torch.pow,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "sqrt": lambda a, b: a.sqrt(),
    "exp": lambda a, b: a.exp(),
    "log": lambda a, b: a.log(),
    "neg": lambda a, b: 1 / -a,
    "constants": lambda a, b: torch.where(a < b, 1 / (a * -0.0), math.inf),
    "scalar pow": lambda a, b: a**2.5 + 1.5**b,
    "scalar logic": lambda a, b: (((a > 0).to(a.dtype).sum() > 1) & (b > 0)).to(a.dtype),
    "logic": lambda a, b: ((a <= b) ^ (a != b) | (a == 1) & ~(b > 0)).to(a.dtype),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_treat_special_values_as_torch_does(name, dtype):
    a, b = torch.cartesian_prod(*[torch.tensor(SPECIAL_VALUES, dtype=dtype)] * 2).T.contiguous()

    def rule(w, g, saved, *, lr):
        return schuss.Update(lr * g, saved=FUNCTIONS[name](w, g))

    (weight,) = copy_to_device([a])
    weight.grad = b.to(DEVICE)
    optimizer = make_optimizer_class(rule, {"saved": schuss.State()})([weight], backend="triton")
    optimizer.step()
    assert not get_program(optimizer).calls
    actual = optimizer.state[weight]["saved"].cpu()
    limit = 1e-6 if dtype.itemsize == 4 else 1e-13
    expected = FUNCTIONS[name](a, b)
    torch.testing.assert_close(actual, expected, rtol=limit, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize("outlier", [-3.0, 1e20, math.nan])
def test_reductions_include_every_tile_and_exclude_padding(outlier):
    def rule(w, g, top, total, norm, *, lr):
        return schuss.Update(lr * g, top=g.max(), total=g.sum(), norm=g.norm())

    states = dict.fromkeys(("top", "total", "norm"), schuss.State())
    (weight,) = copy_to_device(make_weights(tiling.TILE_ELEMENTS + 5))
    grad = -1 - torch.rand(weight.shape)
    grad[-1] = outlier
    weight.grad = grad.to(DEVICE)
    optimizer = make_optimizer_class(rule, states)([weight], backend="triton")
    optimizer.step()
    actual = torch.stack([optimizer.state[weight][name][0] for name in states]).cpu()
    expected = torch.stack([grad.max(), grad.double().sum(), grad.double().norm()]).float()
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize(("name", "element_kernels"), [("AdamW", 1), ("Lion", 1), ("LAMB", 2)])
def test_unchanged_step_launches_the_expected_kernels_without_uploads(
    name, element_kernels, monkeypatch
):
    events = []

    def record_calls(kind, function):
        return lambda *args: events.append(kind) or function(*args)

    load_kernel, load_combine = jit.load_program_kernel, jit.load_combine_kernel
    monkeypatch.setattr(
        jit, "load_program_kernel", lambda *args: record_calls("kernel", load_kernel(*args))
    )
    monkeypatch.setattr(
        jit, "load_combine_kernel", lambda *args: record_calls("combine", load_combine(*args))
    )
    monkeypatch.setattr(
        uploads, "upload_to_device", record_calls("upload", uploads.upload_to_device)
    )
    first, second = copy_to_device(make_weights(3, 8, (2, 5))), copy_to_device(make_weights(4, 1))
    groups = [{"params": first}, {"params": second, "lr": 0.01}]
    optimizer = get_case(name).build(groups, backend="triton")
    run_steps(optimizer, steps=1)
    events.clear()
    optimizer.step()
    kernel_launches = ["kernel", "kernel"]  # the first computes the per-tensor scalars
    assert events == [*kernel_launches, "combine"] * (element_kernels - 1) + kernel_launches


def test_new_learning_rates_upload_one_row_for_each_group_and_no_addresses(monkeypatch):
    def build_optimizer(params, backend):
        groups = [{"params": params[index::2], "lr": 0.1 / (index + 1)} for index in range(2)]
        return schuss.AdamW(groups, backend=backend)

    actual, expected = copy_to_device(params := make_weights(*[8] * 6)), copy_to_device(params)
    optimizers = build_optimizer(actual, "triton"), build_optimizer(expected, "torch")
    run_steps(*optimizers, steps=1)
    tables = []
    upload = uploads.upload_to_device
    monkeypatch.setattr(
        uploads, "upload_to_device", lambda table, _: tables.append(table) or upload(table, DEVICE)
    )
    for optimizer in optimizers:
        optimizer.param_groups[1]["lr"] = 0.3
        optimizer.step()
    assert [(table.dtype, len(table)) for table in tables] == [(np.float64, 2)]
    assert_all_close(actual, expected)


def test_upload_cache_evicts_its_oldest_table_and_is_bypassed_without_capacity():
    cache = uploads.UploadCache(DEVICE)
    built_keys = []

    def get_table(key, capacity=2):
        table = cache.get_or_upload(
            key, lambda: built_keys.append(key) or np.array([key]), capacity
        )
        return table.item()

    keys = [1, 1, 2, 1, 3, 2, 1]
    assert [*map(get_table, keys), get_table(1, capacity=0)] == [*keys, 1]
    assert built_keys == [1, 2, 3, 1, 1]


def test_program_with_extern_calls_matches_llvm():
    def rule(w, g, saved, *, lr):
        saved = 0.5 * saved + g
        mixed = saved @ saved.T @ g * lr
        return schuss.Update(mixed / mixed.norm(), saved=saved)

    actual, expected = build_pair(
        make_optimizer_class(rule, {"saved": schuss.State()}), make_weights((5, 7), (5, 7))
    )
    run_steps(actual, expected)
    assert get_program(actual).calls
    assert_all_close(get_cpu_tensors(actual), get_cpu_tensors(expected))


def test_bucket_that_is_rebuilt_each_step_compiles_once(monkeypatch):
    weight = torch.randn(6, 8, device=DEVICE)[:, ::2].requires_grad_()
    optimizer = get_case("Adam").build([weight], backend="triton")
    run_steps(optimizer, steps=1)
    before = weight.clone()
    monkeypatch.setattr(codegen, "generate_module", lambda *args: pytest.fail("generated again"))
    run_steps(optimizer, steps=1)
    assert not torch.equal(weight, before)


def test_unsupported_device_raises():
    optimizer = schuss.SGD(make_weights(3), lr=0.1, backend="torch")
    run_steps(optimizer, steps=1)
    other_device = torch.device("cuda" if library.INTERPRETED else "cpu")
    with pytest.raises(RuntimeError, match=f"cannot access tensors on {other_device}"):
        launcher.TritonLauncher(get_program(optimizer), other_device, np.array([(1, 1, 3)]))


def test_changing_triton_interpret_after_import_raises(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not library.INTERPRETED)))
    with pytest.raises(RuntimeError, match="changed after Triton was imported"):
        schuss.SGD(make_weights(3), lr=0.1, backend="triton")


def test_amd_requires_triton_3_7(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    monkeypatch.setattr(torch.version, "hip", None)
    schuss.SGD(make_weights(3), lr=0.1, backend="triton")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match=r"Triton 3\.7 or later is required"):
        schuss.SGD(make_weights(3), lr=0.1, backend="triton")


@pytest.mark.parametrize("size", [1e-42, 1e-25, 1.0, 1e25, 3e38])
def test_float32_sums_neither_overflow_nor_underflow(size):
    def rule(w, g, *, lr):
        return schuss.Update(torch.ones_like(w) * (g.sum() / g.norm()), decay=1.0)

    (param,) = copy_to_device(make_weights(3000))
    param.grad = size * torch.rand_like(param)
    make_optimizer_class(rule)([param], backend="triton").step()
    grad64 = param.grad.double()
    assert param[0].item() == pytest.approx(-(grad64.sum() / grad64.norm()).item(), rel=1e-6)


class TestAuto:
    @pytest.fixture(autouse=True)
    def prefer_triton(self, monkeypatch):
        monkeypatch.setitem(backends._FASTEST_BACKENDS, DEVICE.type, "triton")
        for cached in (verification.verify_program, jit.load_program_kernel):
            cached.cache_clear()
        yield
        jit.load_program_kernel.cache_clear()

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("name", "dtype", "options"),
        [
            ("LAMB", torch.float64, {}),
            ("Adam", torch.float16, dict(rounding="compensated", max_grad_norm=1.0)),
            ("Lion", torch.bfloat16, dict(state_dtype="int8", **ALL_OPTIONS)),
            ("AdamW", torch.bfloat16, dict(state_dtype="int4")),
            ("Adam", torch.float32, dict(state_dtype="int4", spike_clip=2.0, adaptive_clip=0.1)),
        ],
        ids=str,
    )
    def test_correct_kernels_are_verified_once_and_used(self, name, dtype, options, monkeypatch):
        for _ in range(2):
            optimizer = get_case(name).build(
                copy_to_device(make_weights((64, 64), dtype=dtype)), **options
            )
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                run_steps(optimizer, steps=1)
            assert optimizer.report().rows[0].backend == "triton"
            monkeypatch.setattr(
                verification, "_run_on_test_inputs", lambda *_: pytest.fail("checked again")
            )

    @pytest.mark.parametrize("loses_host_stores", [False, True])
    def test_verification_covers_host_memory(self, loses_host_stores, monkeypatch):
        run_kernels = launcher.TritonLauncher.run_kernels

        def run_without_host_stores(self, kernel_indices):
            tensors = [t for row in self.tensors.values() for t in row if t is not None]
            snapshots = [(t, t.clone()) for t in tensors if is_host_tensor(t)]
            run_kernels(self, kernel_indices)
            for tensor, snapshot in snapshots:
                tensor.copy_(snapshot)

        if loses_host_stores:
            monkeypatch.setattr(launcher.TritonLauncher, "run_kernels", run_without_host_stores)
        params = copy_to_device(make_weights(300))
        with ensure_offload_device(DEVICE), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            expected = get_case("SGD").build(copy.deepcopy(params))
            actual = get_case("SGD").build(params, state_device="cpu")
            run_steps(expected, actual, steps=2)
        assert_identical(params, expected.param_groups[0]["params"])
        assert expected.report().rows[0].backend == "triton"
        assert actual.report().rows[0].backend == ("torch" if loses_host_stores else "triton")
        assert sum("with host memory" in str(w.message) for w in caught) == loses_host_stores

    @pytest.mark.parametrize(
        ("name", "options"),
        [("AdamW", dict(state_dtype="int8", max_grad_norm=1.0)), ("Adafactor", {})],
    )
    def test_verification_compiles_only_the_kernels_of_the_step(self, name, options, monkeypatch):
        def collect_sources(backend):
            sources = set()

            def record_source(source, device):
                sources.add(source)
                return lambda *_: None

            jit.load_program_kernel.cache_clear()
            monkeypatch.setattr(jit, "_load_source_kernel", record_source)
            params = make_weights((64, 256), (200, 40), (16, 16, 3, 3), (9,))
            run_steps(get_case(name).build(params, backend=backend, **options), steps=1)
            return sources

        monkeypatch.setattr(
            launcher, "_select_tile_size", lambda _: (tiling.TILE_ELEMENTS, tiling.TILE_PARTS)
        )
        monkeypatch.setattr(verification, "_run_on_test_inputs", lambda *_: {})
        monkeypatch.setattr(jit, "load_combine_kernel", lambda _: lambda *_: None)
        try:
            assert collect_sources("auto") == collect_sources("triton") != set()
        finally:
            verification.verify_program.cache_clear()

    @pytest.mark.parametrize(
        ("pattern", "replacement", "cause"),
        [
            ("tl.sqrt_rn", "1.01 * tl.sqrt_rn", "differs from the torch backend"),
            ("lane <", "lane <=", "differs from the torch backend"),
            (
                r"tl.sqrt_rn\((\w+)\)",
                r"tl.where((\1 > 0) & (\1 < 1e-38), 0.0 / (0 * \1), \g<0>)",
                "differs",
            ),
            ("columns, 4, 1, 512", "columns, 3, 1, 512", "differs from the torch backend"),
            ("tl.div_rn", "tl.no_such_function", "no_such_function"),
        ],
        ids=["arithmetic", "overrun", "subnormal", "unaligned-branch", "error"],
    )
    def test_faulty_kernels_warn_once_and_fall_back_to_torch(
        self, pattern, replacement, cause, monkeypatch
    ):
        generate = codegen.generate_module
        monkeypatch.setattr(
            codegen, "generate_module", lambda *a: re.sub(pattern, replacement, generate(*a))
        )
        actual, expected = copy_to_device(params := make_weights((4, 8), 3)), copy_to_device(params)
        optimizer = get_case("Adam").build(actual)
        with pytest.warns(UserWarning, match=f"(?s){cause}.*using the slower torch") as caught:
            run_steps(optimizer, get_case("Adam").build(expected, backend="torch"))
        assert len(caught) == 1
        assert optimizer.report().rows[0].backend == "torch"
        assert_identical(actual, expected)


@pytest.mark.needs("CUDA")
class TestOnCuda:
    @pytest.mark.parametrize("backend_name", ["triton", "torch"])
    def test_step_does_not_synchronize(self, backend_name):
        options = ALL_OPTIONS | dict(skip_nonfinite=False, state_dtype="int8")
        params = copy_to_device(make_weights((64, 64), 5))
        optimizer = get_case("LAMB").build(params, backend=backend_name, **options)
        run_steps(optimizer, steps=1)
        before = params[0].clone()
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not torch.equal(params[0], before)

    def test_queued_steps_on_another_stream_each_use_their_lr(self):
        weight = torch.zeros(1 << 24, device=DEVICE, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        optimizer = schuss.SGD([weight], lr=1.0, backend="triton")
        optimizer.step()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for lr in range(2, 101):
                optimizer.param_groups[0]["lr"] = float(lr)
                optimizer.step()
            assert weight.unique().tolist() == [-5050]

    def test_one_optimizer_updates_parameters_on_all_devices(self):
        devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        expected = make_weights(*[(5, 7)] * len(devices))
        actual = [
            p.detach().to(d, copy=True).requires_grad_()
            for p, d in zip(expected, devices, strict=True)
        ]
        run_steps(
            *(get_case("LAMB").build(params, max_grad_norm=1.0) for params in (actual, expected))
        )
        assert_all_close(actual, expected)
