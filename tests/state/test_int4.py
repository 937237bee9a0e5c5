"""Encoding, accuracy and checkpoints of int4 state."""

import pytest
import torch

import schuss

from support.cases import (
    CLASSES_BY_ALGORITHM,
    assert_identical,
    clone_weights,
    get_case,
    make_optimizer_class,
    make_weights,
    parametrize_cases,
    run_steps,
)
from support.resuming import assert_resumes, save_and_load
from support.thin_matrices import quantize_thin_matrices

SHAPE = (32, 128)
LEVELS = torch.tensor([0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1], device="cpu")
OPTIMIZERS_WITHOUT_INT4 = {
    "Adafactor",
    "ASGD",
    "Rprop",
    "Adadelta",
    "Adamax",
    "Shampoo",
    "SOAP",
    "classic.Adadelta",
}
OPTIMIZERS_WITHOUT_INT4 |= {
    "SGD",
    "LARS",
    "Lion",
    "Muon",
    "NorMuon",
    "classic.SGD",
}  # with a momentum alone
parametrize_all_optimizers = parametrize_cases([get_case(name) for name in CLASSES_BY_ALGORITHM])


def build_recording_optimizer(param, signed, backend="auto", state_dtype="int4"):
    """Return an optimizer that stores the gradient, and subtracts the previously stored one."""
    states = {"kept": schuss.State(nonnegative=not signed)}
    optimizer_class = make_optimizer_class(
        lambda w, g, kept, *, lr: schuss.Update(lr * kept, kept=g), states, lr=1.0
    )
    return optimizer_class([param], state_dtype=state_dtype, backend=backend)


def round_trip_state(values, signed, backend):
    """Return `values` after they are stored as int4 state and decoded again."""
    param = torch.zeros_like(values, requires_grad=True)
    param.grad = values
    optimizer = build_recording_optimizer(param, signed, backend)
    optimizer.set_state(param, kept=values)  # or huge ones would be taken for a spike
    optimizer.step()
    param.detach().zero_()
    decoded = optimizer.get_state(param)["kept"]
    optimizer.step()
    assert_identical(decoded, -param.detach())
    return decoded


def test_int4_bytes_decode_to_documented_values():
    """Checkpoints hold these bytes, so their meaning is fixed."""
    param = torch.zeros(32, 129, requires_grad=True)
    codes = torch.zeros(32, 65, dtype=torch.uint8)
    codes[0, :3] = torch.tensor([0x17, 0x6F, 0x0B])
    codes[0, 64] = 0x05
    scales = torch.tensor([8.0, 3.0]).repeat(32, 1)
    optimizer = build_recording_optimizer(param, signed=True)
    optimizer.state[param] = {"kept_int4": codes.view(torch.int8), "kept_scale": scales}
    row = optimizer.get_state(param)["kept"][0]
    assert row[[0, 1, 2, 3, 4, 5, 128]].tolist() == [8, 0.25, -8, 6, -1, 0, 1.5]

    steps = torch.tensor([22, 24], dtype=torch.int32)  # half an octave, and two octaves
    scales = (torch.tensor([8.0, 2.0]).view(torch.int32) + steps).view(torch.float32).repeat(32, 1)
    optimizer = build_recording_optimizer(param, signed=False)
    optimizer.state[param] = {"kept_int4": codes, "kept_scale": scales}
    row = optimizer.get_state(param)["kept"][0]
    assert row[[0, 1, 2, 3, 4, 5, 128]].tolist() == [0.5, 2**-4, 8, 0.375, 2, 0, 2**-19]


def test_signed_values_are_unbiased_within_the_range_and_zero_far_below(backend):
    row = 3.7 * torch.cat([torch.tensor([1, 0, 0.015, 1e-9]), torch.logspace(-5, 0, 124, base=2)])
    row[5::2] *= -1
    rows = 512
    kept = round_trip_state(row.repeat(rows, 1), True, backend)
    assert (kept[:, 1:4] == 0).all()
    assert torch.isin(kept.abs(), 3.7 * LEVELS.to(kept.device)).all()
    error = kept[:, 4:] / row[4:] - 1
    assert (error.abs() < 1).all()
    assert (error.mean(0).abs() < 4.5 * 0.36 / rows**0.5).all()
    assert error.mean().abs() < 4.5 * 0.36 / error.numel() ** 0.5


@pytest.mark.parametrize(("octaves", "step"), [(0.7, 1 / 16), (3, 1 / 4), (12, 1)])
@pytest.mark.parametrize("size", [3e-30, 3.7, 1e30])
def test_non_negative_blocks_take_the_finest_step_that_spans_them(octaves, step, size, backend):
    row = size * torch.logspace(0, -octaves, 128, base=2)
    rows = 256
    row[1] = 0
    kept = round_trip_state(row.repeat(rows, 1), False, backend).double()
    assert (kept[:, 1] == 0).all()
    error = kept[:, 2:] / row[2:] - 1
    assert (error.abs() <= step).all()
    assert (error.mean(0).abs() < 4.5 * step / 2 / rows**0.5).all()
    assert error.mean().abs() < 4.5 * step / 2 / error.numel() ** 0.5


def test_non_negative_values_have_fifty_octaves_and_never_become_zero(backend):
    row = torch.logspace(0, -80, 128, base=2)
    ratio = round_trip_state(row.repeat(32, 1), False, backend) / row
    assert (ratio > 1 / 16).all()
    assert (ratio[:, row > 2**-50] < 16).all()


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(
    "shape", [(512, 9), (37, 129), (33, 127), (2, 2**15 + 131), (16, 3, 11, 11)]
)
@quantize_thin_matrices()
def test_representable_values_round_trip_for_any_row_length(shape, signed, backend):
    values = 2.0 ** -torch.randint(6, shape)
    if len(shape) > 2:
        values = values.to(memory_format=torch.channels_last)
    values *= 2.0 ** (torch.arange(shape[0]) % 5 * -20).view(-1, *[1] * (len(shape) - 1))
    values *= (torch.randint(2, shape) * 2 - 1) if signed else 1
    assert_identical(round_trip_state(values, signed, backend), values)


def test_adamws_moments_take_less_than_1_1_bytes():
    (param,) = make_weights((64, 768), dtype=torch.bfloat16)
    run_steps(optimizer := schuss.AdamW([param], state_dtype="int4"), steps=1)
    assert optimizer.report().rows[0].state_bytes < 1.1 * param.numel()


@parametrize_all_optimizers
def test_int4_trajectory_is_close_to_float32(case, long_run_backend):
    params = make_weights(SHAPE)
    start = params[0].detach().clone()
    copies = clone_weights(params)
    optimizer = case.build(params, state_dtype="int4", backend=long_run_backend)
    run_steps(optimizer, case.build(copies, backend=long_run_backend), steps=4)
    error = (params[0] - copies[0]).norm() / (copies[0] - start).norm()
    assert error < 0.2
    has_int4_state = any(
        key.endswith("_int4") and x.numel() for key, x in optimizer.state[params[0]].items()
    )
    assert has_int4_state == (case.name not in OPTIMIZERS_WITHOUT_INT4)


@parametrize_all_optimizers
def test_int4_run_resumes_exactly(case):
    assert_resumes(case, make_weights((33, 129), (4, 5), dtype=torch.bfloat16), state_dtype="int4")


def test_slow_moment_uses_int8_and_ema_uses_float32():
    (param,) = make_weights(SHAPE)
    run_steps(optimizer := schuss.AdEMAMix([param], state_dtype="int4", ema_decay=0.99), steps=1)
    state = optimizer.state[param]
    assert state["exp_avg_sq_int4"].numel() == 0  # A placeholder for the key of older checkpoints.
    codes = {key for key, tensor in state.items() if "_int" in key and tensor.numel()}
    assert codes == {"exp_avg_int4", "exp_avg_sq_int8", "exp_avg_slow_int8"}
    assert optimizer.state[param]["ema"].dtype == torch.float32


@pytest.mark.parametrize("other", ["float32", "bfloat16", "int8"])
def test_checkpoints_convert_both_ways(other):
    (param,) = make_weights((33, 129))
    run_steps(source_optimizer := schuss.AdamW([param], state_dtype=other), steps=20)
    int4_optimizer, float32_optimizer = (
        schuss.AdamW([param], state_dtype=state_dtype) for state_dtype in ("int4", "float32")
    )
    int4_optimizer.load_state_dict(save_and_load(source_optimizer.state_dict()))
    float32_optimizer.load_state_dict(save_and_load(int4_optimizer.state_dict()))
    assert_identical(float32_optimizer.get_state(param), int4_optimizer.get_state(param))
    assert int4_optimizer.state[param].keys() == {
        "step",
        *(f"{name}_{part}" for name in ("exp_avg", "exp_avg_sq") for part in ("int4", "scale")),
    }
    for name, limit in (("exp_avg", 0.2), ("exp_avg_sq", 0.1)):
        actual = int4_optimizer.get_state(param)[name]
        expected = source_optimizer.get_state(param)[name].float()
        assert (actual - expected).norm() < limit * expected.norm()


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Lion"])
def test_a_block_with_gradients_of_very_different_sizes_trains(name):
    """A noisy quadratic whose curvatures span six decades. Every decade must get near its end."""
    sizes = 10.0 ** -(torch.arange(128) % 7)
    param = torch.ones(SHAPE, requires_grad=True)
    hyperparameters = {} if name == "Lion" else dict(eps=1e-12)
    optimizer = schuss.create(
        name, [param], lr=0.05, weight_decay=0, state_dtype="int4", **hyperparameters
    )
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.linear(1000))
    for _ in range(1000):
        param.grad = sizes * (param.detach() + 0.3 * torch.randn(SHAPE))
        optimizer.step()
        scheduler.step()
    assert max(param[:, decade::7].square().mean() for decade in range(7)) < 0.02


def test_rprop_adapts_beside_a_far_larger_gradient():
    params = make_weights(SHAPE)
    copies = clone_weights(params)
    grad = torch.full(SHAPE, 1e-4).index_fill(1, torch.tensor(0), 1)
    for (param,), state_dtype in ((params, "int4"), (copies, None)):
        optimizer = schuss.Rprop([param], state_dtype=state_dtype)
        param.grad = grad
        for _ in range(10):
            optimizer.step()
    assert_identical(params, copies)


@pytest.mark.parametrize(("smallest", "limit"), [(1, 1.25), (1e-3, 1.5), (1e-6, 1.6)])
def test_a_tiny_gradient_adds_bounded_noise_to_the_steps_of_its_block(smallest, limit):
    sizes = torch.ones(128).index_fill(0, torch.tensor(0), smallest)
    displacements = []
    for state_dtype in ("int4", None):
        torch.manual_seed(0)
        optimizer = schuss.Adam(params := make_weights(SHAPE), state_dtype=state_dtype)
        for step in range(2000):
            if step == 1950:
                before = params[0].detach().clone()
            params[0].grad = sizes * torch.randn(SHAPE)
            optimizer.step()
        displacements.append((params[0].detach() - before)[:, 1:].norm())
    assert 0.8 < displacements[0] / displacements[1] < limit
