"""The built-in rules on random shapes, strides, dtypes and hyperparameters, within guard zones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import schuss

from support.cases import VARIANT_CASES, Case, assert_all_close, assert_identical, run_steps
from support.fuzzing import (
    FLOATS,
    PER_TENSOR_OPTIONS,
    ROUNDINGS,
    STATE_DTYPES,
    GuardedAllocator,
    block_shapes,
    options,
    sample_options,
    seed_rng,
    seeds,
    shapes,
)
from support.oracle import Oracle


@pytest.mark.slow
@given(
    data=st.data(), case=st.sampled_from(VARIANT_CASES), options=options, lr_mult=st.floats(0, 2)
)
def test_any_layout_and_hyperparameters_match_the_formula(backend, data, case, options, lr_mult):
    rng = seed_rng(data.draw(seeds))
    allocator = GuardedAllocator(rng)
    options |= sample_options(
        PER_TENSOR_OPTIONS | {"track_stats": True}, rng
    )  # spike_clip is still in its warmup during these steps.
    options |= (
        sample_options({"cautious_decay": True}, rng) if case.name in ("AdamW", "Lion") else {}
    )
    scaled = {
        k: v * data.draw(st.floats(0.5, 1.1))
        for k, v in case.hyperparameters.items()
        if type(v) is float
    }
    case, options = (
        Case(case.name, case.hyperparameters | scaled),
        case.filter_supported_options(options),
    )
    sizes = data.draw(st.lists(shapes, min_size=1, max_size=3))
    params = [
        allocator.allocate_copy(torch.randn(size, dtype=torch.float64)).requires_grad_()
        for size in sizes
    ]
    groups = [{"params": params, "lr_mult": lr_mult}]
    optimizer = case.build(groups, backend=backend, **{"ema_decay": None} | options)
    oracle = Oracle(case, params, lr_mult=lr_mult, **options)
    for _ in range(3):
        for param, oracle_weight in zip(params, oracle.weights, strict=True):
            oracle_weight.grad = torch.randn_like(oracle_weight)
            param.grad = allocator.allocate_copy(
                oracle_weight.grad, scramble=data.draw(st.booleans())
            )
        optimizer.step()
        oracle.step()
        allocator.reallocate_state(optimizer)
    assert_all_close(params, oracle.weights, 1e-9)
    if "ema_decay" in options:
        assert_all_close(
            [optimizer.get_state(param)["ema"] for param in params], oracle.averages, 1e-9
        )
    allocator.check_guard_zones()


@pytest.mark.usefixtures("exact_arithmetic")
@given(
    data=st.data(),
    dtype=st.sampled_from(FLOATS),
    state_dtype=st.sampled_from([*STATE_DTYPES, "int8"]),
    rounding=st.sampled_from(ROUNDINGS),
)
def test_backends_store_the_same_bits_in_every_format(backend, data, dtype, state_dtype, rounding):
    allocator = GuardedAllocator(seed_rng(data.draw(seeds)))
    sizes = data.draw(st.lists(block_shapes | shapes, min_size=1, max_size=2))
    params = [
        allocator.allocate_copy(torch.randn(size).to(dtype)).requires_grad_() for size in sizes
    ]
    copies = [
        torch.empty_strided(p.shape, p.stride(), dtype=dtype).copy_(p.detach()) for p in params
    ]
    # Lion only adds and multiplies, which every backend rounds alike.
    hyperparameters = dict(
        lr=0.01, weight_decay=0.1, ema_decay=0.6, state_dtype=state_dtype, rounding=rounding
    )
    optimizer = schuss.Lion(params, backend=backend, **hyperparameters)
    reference = schuss.Lion(
        copies,
        backend="llvm" if backend == "torch" and params[0].is_cpu else "torch",
        **hyperparameters,
    )
    for step in range(2):
        run_steps(
            optimizer, reference, steps=1, seed=step, scale=10.0 ** data.draw(st.integers(-6, 2))
        )
        allocator.reallocate_state(optimizer)
    assert_identical(
        [[p.detach() for p in params], optimizer.state_dict()], [copies, reference.state_dict()]
    )
    allocator.check_guard_zones()
