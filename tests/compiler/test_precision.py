"""Precision is relaxed only before stochastic rounding, where its effect is negligible."""

import math

import pytest
import torch

import schuss

from support.cases import (
    assert_identical,
    clone_weights,
    get_case,
    get_params,
    make_optimizer_class,
    make_weights,
    parametrize_optimizers,
    run_steps,
    take_snapshot,
)
from support.resuming import save_and_load

BF16 = torch.bfloat16
SHAPES = (32, 128), (33, 147), (4099,)
parametrize_state_dtypes = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])


def collect_relaxed_ops(optimizer):
    run_steps(optimizer, steps=1)
    programs = [
        execution.program for execution in optimizer._executor.get_execution_info().values()
    ]
    ops = {node.op for program in programs for kernel in program.kernels for node in kernel.nodes}
    return sorted(ops & {"mul_add", "rough_sqrt"})


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.float32, {}, []),
        (torch.float32, dict(state_dtype="bfloat16"), []),
        (BF16, dict(rounding="compensated"), []),
        (BF16, dict(rounding="nearest"), []),
        (BF16, dict(state_dtype="float32"), ["rough_sqrt"]),
        (BF16, {}, ["mul_add", "rough_sqrt"]),
        (BF16, dict(state_dtype="int8"), ["mul_add", "rough_sqrt"]),
    ],
    ids=str,
)
def test_storage_formats_determine_the_relaxed_operations(dtype, options, expected):
    optimizer = schuss.AdamW(make_weights(SHAPES[0], dtype=dtype), backend="torch", **options)
    assert collect_relaxed_ops(optimizer) == expected


def test_float32_state_of_bfloat16_weights_is_identical_to_a_float32_run(backend):
    bfloat16_params, float32_params = (
        make_weights(*SHAPES, dtype=dtype) for dtype in (BF16, torch.float32)
    )
    optimizers = [
        schuss.AdamW(params, state_dtype="float32", backend=backend)
        for params in (bfloat16_params, float32_params)
    ]
    for _ in range(3):
        for param, float32_param in zip(bfloat16_params, float32_params, strict=True):
            param.grad = torch.randn_like(param)
            float32_param.grad = param.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(*(take_snapshot(optimizer)["state"] for optimizer in optimizers))


@parametrize_optimizers
def test_relaxed_precision_rarely_changes_a_rounded_weight(case, request):
    initial_weights = make_weights((256, 128), dtype=BF16)
    relaxed = case.build(clone_weights(initial_weights))
    run_steps(relaxed, steps=2)
    request.getfixturevalue("exact_arithmetic")
    exact = case.build(clone_weights(initial_weights))
    run_steps(exact, steps=2)
    assert (get_params(relaxed)[0] != get_params(exact)[0]).float().mean() < 1e-3


@pytest.mark.parametrize("options", [dict(ema_decay=0.9), dict(track_stats=True)], ids=str)
def test_ema_and_statistics_leave_the_weights_identical(options):
    initial_weights = make_weights((1024, 512), dtype=BF16)
    optimizers = (
        schuss.AdamW(clone_weights(initial_weights)),
        schuss.AdamW(clone_weights(initial_weights), **options),
    )
    run_steps(*optimizers)
    assert_identical(*map(get_params, optimizers))


def test_product_minus_itself_is_exactly_zero(backend):
    cls = make_optimizer_class(lambda w, g, *, lr: schuss.Update((lr * g - lr * g).sign()), lr=0.37)
    initial_weights = make_weights(SHAPES[0], dtype=BF16)
    params = clone_weights(initial_weights)
    run_steps(cls(params, backend=backend))
    assert_identical(params, initial_weights)


@parametrize_state_dtypes
def test_results_do_not_depend_on_resuming_or_thread_count(state_dtype):
    initial_weights = make_weights((700, 256), (300, 147), *SHAPES, dtype=BF16)
    results = []
    original_thread_count = torch.get_num_threads()
    try:
        for thread_count in (1, 2, 5):
            torch.set_num_threads(thread_count)
            params = clone_weights(initial_weights)
            optimizer = get_case("LAMB").build(params, state_dtype=state_dtype)
            run_steps(optimizer, steps=2)
            if thread_count == 2:
                saved = save_and_load(optimizer.state_dict())
                optimizer = get_case("LAMB").build(params, state_dtype=state_dtype)
                optimizer.load_state_dict(saved)
            run_steps(optimizer, steps=2)
            results.append(take_snapshot(optimizer))
    finally:
        torch.set_num_threads(original_thread_count)
    assert_identical(results[1:], results[:1] * 2)


def test_sqrt_and_division_handle_zeros_subnormals_and_infinities(backend):
    """These results fit in bfloat16, so rounding does not affect them."""
    cls = make_optimizer_class(lambda w, g, *, lr: schuss.Update(-w / g.sqrt(), decay=1.0))
    grad = torch.tensor([0.0, 2.0**-130, 2.0**-126, 2.0**126, math.inf, -1.0, 4.0, 4.0])
    initial_weights = torch.tensor([1.0, 2.0**-130, 2.0**-3, 2.0**127, 1.0, 1.0, 2.0**-130, 0.0])
    param = initial_weights.repeat(5).to(BF16).requires_grad_()
    param.grad = grad.repeat(5).to(BF16)
    cls([param], backend=backend).step()
    assert_identical(
        param.detach().cpu(), (initial_weights.cpu() / grad.cpu().sqrt()).repeat(5).to(BF16)
    )


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1])
def test_rounding_noise_preserves_a_nan_with_all_mantissa_bits_set(bits, backend):
    """GPUs produce such NaNs. Here one is in a gradient, and one in a scalar state."""
    nan = torch.tensor(bits, dtype=torch.int32).view(torch.float32)

    def rule(w, g, factor, *, lr):
        return schuss.Update(factor * g, factor=factor)

    params = make_weights(SHAPES[2], SHAPES[2], dtype=BF16)
    optimizer = make_optimizer_class(rule, {"factor": schuss.State(shape=())})(
        params, backend=backend
    )
    run_steps(optimizer, steps=1)
    params[0].grad_dtype = None
    params[0].grad = nan.repeat(SHAPES[2])
    optimizer.state[params[1]]["factor"].copy_(nan)
    optimizer.step()
    assert torch.stack(params).isnan().all()


@parametrize_state_dtypes
def test_zeros_are_preserved_and_an_infinite_gradient_gives_one_nan(state_dtype, backend):
    param = torch.zeros(SHAPES[1], dtype=BF16, requires_grad=True)
    optimizer = schuss.AdamW([param], state_dtype=state_dtype, backend=backend)
    run_steps(optimizer, scale=0.0)
    state = optimizer.get_state(param)
    assert not any(tensor.any() for tensor in (param, state["exp_avg"], state["exp_avg_sq"]))
    param.grad[3, 5] = math.inf
    optimizer.step()
    assert param.nonzero().tolist() == param.isnan().nonzero().tolist() == [[3, 5]]
