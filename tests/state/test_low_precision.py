"""16-bit weights, and bfloat16 and 8-bit state."""

import pytest
import torch

import schuss

from support.cases import (
    STANDARD_CASES,
    assert_all_close,
    assert_identical,
    clone_weights,
    get_case,
    make_optimizer_class,
    make_weights,
    parametrize_cases,
    parametrize_optimizers,
    run_steps,
)
from support.thin_matrices import quantize_thin_matrices

parametrize_16_bit_dtypes = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16], ids=str
)
parametrize_lossy_state_dtypes = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
SHAPE = (32, 128)


def record_gradient_rule(w, g, kept, *, lr):
    """Stores the gradient, and subtracts what it stored before."""
    return schuss.Update(lr * kept, kept=g)


RECORDING_OPTIMIZERS = {
    sign: make_optimizer_class(
        record_gradient_rule, {"kept": schuss.State(nonnegative=not sign)}, lr=1.0
    )
    for sign in (True, False)
}
AssigningOptimizer = make_optimizer_class(lambda w, g, *, lr: schuss.Update(-g, decay=1.0))


def round_trip_state(values, state_dtype, backend, signed=True):
    param = torch.zeros_like(values, requires_grad=True)
    optimizer = RECORDING_OPTIMIZERS[signed]([param], state_dtype=state_dtype, backend=backend)
    param.grad = values
    optimizer.step()
    optimizer.step()
    return -param.detach()


def round_trip_weight(values, dtype, rounding, backend):
    param = torch.zeros_like(values, dtype=dtype, requires_grad=True)
    param.grad_dtype = None
    param.grad = values
    AssigningOptimizer([param], rounding=rounding, backend=backend).step()
    return param.detach()


def enumerate_16_bit_values(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@parametrize_16_bit_dtypes
def test_nearest_rounds_as_torch_does(dtype, backend):
    exact = enumerate_16_bit_values(dtype).float()[::3]
    ties = (exact + enumerate_16_bit_values(dtype).float().roll(-1)[::3]) / 2
    values = torch.cat(
        [
            exact,
            ties,
            ties * (1 + 2**-23),
            ties * (1 - 2**-23),
            torch.tensor([65519.0, 65520.0, 1e30]),
        ]
    )
    assert_identical(round_trip_weight(values, dtype, "nearest", backend), values.to(dtype))


@parametrize_16_bit_dtypes
@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_representable_values_are_stored_exactly(dtype, rounding, backend):
    values = enumerate_16_bit_values(dtype)
    assert_identical(round_trip_weight(values.float(), dtype, rounding, backend), values)


@pytest.mark.parametrize(
    ("dtype", "low", "spacing"),
    [
        (torch.bfloat16, 1.0, 2**-7),
        (torch.bfloat16, 0.0, 2**-133),
        (torch.float16, 1.0, 2**-10),
        (torch.float16, 0.0, 2**-24),
        (torch.float16, 2**-15, 2**-24),
    ],
)
def test_stochastic_rounding_is_unbiased(dtype, low, spacing, backend):
    fractions = torch.tensor([1 / 128, 0.25, 0.5, 0.875])
    count = 2**14
    for sign in (1, -1):
        values = sign * (low + fractions * spacing)[:, None].repeat(1, count)
        rounded_up = (
            round_trip_weight(values, dtype, "stochastic", backend).float() * sign - low
        ) / spacing
        assert set(rounded_up.unique().tolist()) == {0, 1}
        assert (
            (rounded_up.mean(1) - fractions).abs()
            < 4.5 * (fractions * (1 - fractions) / count).sqrt()
        ).all()


def test_noise_is_uncorrelated_between_steps_tensors_elements_and_buffers():
    half_way = 1 + 2**-8
    count = 2**14
    optimizer_class = make_optimizer_class(
        lambda w, g, s, *, lr: schuss.Update(-g, decay=1.0, s=g), {"s": schuss.State()}
    )
    params = [torch.zeros(count, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    optimizer = optimizer_class(params)
    samples = []
    for param in params:
        param.grad_dtype = None
        param.grad = torch.full((count,), half_way)
    for _ in range(3):
        optimizer.step()
        samples += [
            t.detach().float() for param in params for t in (param, optimizer.state[param]["s"])
        ]
    samples += [samples[0].roll(shift) for shift in (1, 2, 16, 128)]
    assert (
        torch.stack(samples).corrcoef() - torch.eye(len(samples))
    ).abs().max() < 4.5 / count**0.5


@pytest.mark.parametrize("shape", [(512, 512), (384, 768), (128, 4096)], ids=str)
def test_rounding_errors_of_a_matrix_have_no_dominant_singular_value(shape):
    """The spectral norm and the autocorrelation match those of independent random signs."""
    values = torch.full(shape, 1 + 2**-8)
    signs = (round_trip_weight(values, torch.bfloat16, "stochastic", "auto") - values) * 2**8
    assert torch.linalg.matrix_norm(signs, 2) < 1.3 * (shape[0] ** 0.5 + shape[1] ** 0.5)
    by_lag = torch.fft.irfft(torch.fft.rfft(signs.flatten()).abs() ** 2) / signs.numel()
    assert by_lag[1:4097].abs().max() < 8 / signs.numel() ** 0.5


@pytest.mark.slow
def test_rounding_of_one_element_is_unbiased_and_uncorrelated_over_steps():
    steps = 4096
    fraction = 1 / 16
    param = torch.zeros(64, dtype=torch.bfloat16, requires_grad=True)
    param.grad_dtype = None
    optimizer = AssigningOptimizer([param])
    rounded_up = []
    param.grad = torch.full((64,), 1 + fraction * 2**-7)
    for _ in range(steps):
        optimizer.step()
        rounded_up.append(param > 1)
    errors = (torch.stack(rounded_up).double() - fraction) / (fraction * (1 - fraction)) ** 0.5
    assert errors.mean(0).abs().max() < 4.5 / steps**0.5
    for lag in (1, 2, 3, 16):
        assert (errors * errors.roll(lag, 0)).mean(0).abs().max() < 5 / steps**0.5


@pytest.mark.parametrize(("state_dtype", "half_way"), [("int8", 1 + 2**-5), ("int4", 1.25)])
def test_quantization_noise_is_uncorrelated_with_other_noise(
    state_dtype, half_way, long_run_backend
):
    """Each value lies half-way between two codes, and one in each block holds the scale."""

    def store_gradient_rule(w, g, a, b, c, *, lr):
        return schuss.Update(-(1 + 2**-8) * torch.ones_like(g), decay=1.0, a=g, b=g, c=g)

    states = {"a": schuss.State(), "b": schuss.State(), "c": schuss.State(nonnegative=True)}
    param = torch.zeros(256, 128, dtype=torch.bfloat16, requires_grad=True)
    samples = []
    param.grad = torch.full_like(param, half_way)
    param.grad[:, 0] = 2
    param.grad[:, 1] = 2**-5
    optimizer = make_optimizer_class(store_gradient_rule, states)(
        [param], state_dtype=state_dtype, backend=long_run_backend
    )
    for _ in range(3):
        optimizer.step()
        stored = [param.detach(), *map(optimizer.get_state(param).get, states)]
        samples += [tensor[:, 2:].float().flatten() for tensor in stored]
    samples += [samples[1].roll(shift) for shift in (1, 2, 16, 32, 126)]
    assert all(len(sample.unique()) == 2 for sample in samples)
    correlations = torch.stack(samples).corrcoef() - torch.eye(len(samples))
    assert correlations.abs().max() < 4.5 / len(samples[0]) ** 0.5


@pytest.mark.parametrize("signed", [True, False])
def test_int8_is_unbiased_over_six_decades_and_keeps_zero_and_the_largest(signed, backend):
    row = torch.cat([torch.tensor([3.7, 0.0]), 3.7 * torch.logspace(-6, 0, 126)])
    row[3::2] *= -1 if signed else 1
    rows = 512
    kept = round_trip_state(row.repeat(rows, 1), "int8", backend, signed).double()
    assert (kept[:, 1] == 0).all()
    assert_all_close([kept[:, 0]], [row[:1].expand(rows)], 1e-6)
    error = kept[:, 2:] / row[2:] - 1
    step = torch.where(row[2:].abs() > 3.7 / 32, 1 / 16, 0.5 if signed else 0.25)
    assert (error.abs() <= step).all()
    assert (error.mean(0).abs() < 4.5 * step / 2 / rows**0.5).all()
    assert (error / step).mean().abs() < 4.5 / 2 / error.numel() ** 0.5


@pytest.mark.parametrize("shape", [(512, 8), (37, 129), (2, 2**15 + 130), (16, 3, 11, 11)])
@quantize_thin_matrices()
def test_int8_blocks_stay_within_rows(shape, backend):
    sizes = 10.0 ** (torch.arange(shape[0]) % 5 * -7).view(-1, *[1] * (len(shape) - 1))
    values = (1 + torch.rand(shape)) * sizes
    assert (round_trip_state(values, "int8", backend) / values - 1).abs().max() <= 1 / 16


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["stochastic", "compensated", "nearest"])
@pytest.mark.parametrize("decay_alone", [False, True])
def test_bfloat16_weights_move_by_steps_below_their_spacing(
    rounding, decay_alone, long_run_backend
):
    param = torch.ones(2048, dtype=torch.bfloat16, requires_grad=True)
    optimizer = schuss.AdamW(
        [param],
        lr=1e-4,
        weight_decay=decay_alone * 1.0,
        rounding=rounding,
        backend=long_run_backend,
    )
    param.grad = torch.full_like(param, not decay_alone)
    for _ in range(1000):
        optimizer.step()
    moved = 1 - (1 - 1e-4) ** 1000 if decay_alone else 0.1
    assert 1 - param.float().mean().item() == pytest.approx(
        0 if rounding == "nearest" else moved, rel=0.025
    )


@parametrize_16_bit_dtypes
@parametrize_optimizers
def test_compensated_weights_are_the_float32_weights_rounded(case, dtype, backend):
    params = make_weights((8, 33), dtype=dtype)
    float32_params = [params[0].detach().float().requires_grad_()]
    options = dict(lr=case.hyperparameters["lr"] / 50, state_dtype="float32", backend=backend)
    optimizer = case.build(params, rounding="compensated", **options)
    run_steps(optimizer, case.build(float32_params, **options), steps=4)
    half_spacing = (
        2 ** float32_params[0].abs().clamp(min=2**-14).log2().floor() * torch.finfo(dtype).eps / 2
    )
    assert ((params[0].float() - float32_params[0]).abs() <= half_spacing).all()
    assert optimizer.state[params[0]]["weight_residual"].element_size() == 2


@parametrize_16_bit_dtypes
@pytest.mark.parametrize("through_data", [False, True])
def test_compensation_preserves_overwritten_weights(dtype, through_data, backend):
    params = [(1000 * torch.randn(600)).to(dtype).requires_grad_()]
    optimizer = schuss.SGD(params, lr=0.37, rounding="compensated", backend=backend)
    run_steps(optimizer)
    new = torch.tensor([0.0, 1.0, -(2.0**-9), 1e-3, 3e-7, 100.0], dtype=dtype).repeat(100)
    with torch.no_grad():
        (params[0].data if through_data else params[0]).copy_(new)
    run_steps(optimizer, steps=2, scale=0.0)
    assert_identical(params[0].detach(), new)


@pytest.mark.slow
@parametrize_lossy_state_dtypes
def test_a_second_moment_decays_as_in_float32(state_dtype, long_run_backend):
    params = make_weights(SHAPE)
    optimizer = schuss.Adam(params, state_dtype=state_dtype, backend=long_run_backend)
    exact = schuss.Adam(clone_weights(params))
    run_steps(optimizer, exact, steps=20)
    for current_optimizer in (optimizer, exact):
        grad = current_optimizer.param_groups[0]["params"][0].grad
        grad[:, 1:] *= 1e-3  # one column stays large, so a block's scale cannot do the decaying
        for _ in range(1000):
            current_optimizer.step()
    decoded = schuss.Adam(params)
    decoded.load_state_dict(optimizer.state_dict())
    actual, expected = (
        next(iter(current_optimizer.state.values()))["exp_avg_sq"][:, 1:]
        for current_optimizer in (decoded, exact)
    )
    assert (actual / expected).mean().item() == pytest.approx(1, abs=0.03)


@parametrize_optimizers
def test_float16_weights_with_tiny_gradients_stay_finite(case, backend):
    param = torch.ones(8, dtype=torch.float16, requires_grad=True)
    optimizer = type(case.build([param]))([param], lr=1e-3, backend=backend)
    param.grad = torch.tensor([0, 1e-4] * 4, dtype=torch.float16)
    for _ in range(3):
        optimizer.step()
    assert (param - 1).abs().max() < 0.05


@parametrize_optimizers
@pytest.mark.parametrize("sizes", [(0.0, 1e-6, 1.0, 1e-3), (1e-12,) * 4], ids=["mixed", "tiny"])
def test_int8_updates_match_float32_for_mixed_and_tiny_gradients(case, sizes, long_run_backend):
    grad = torch.tensor(sizes).repeat(32, 32) * (1 + torch.rand(SHAPE))
    cls = type(case.build(make_weights()))
    hyperparameters = dict(lr=1e-2, backend=long_run_backend) | (
        {"weight_decay": 0} if "weight_decay" in case.hyperparameters else {}
    )
    params = [torch.zeros(SHAPE, requires_grad=True) for _ in range(2)]
    optimizer = cls(params[:1], state_dtype="int8", **hyperparameters)
    exact = cls(params[1:], **hyperparameters)
    params[0].grad = params[1].grad = grad
    for _ in range(20):
        before = torch.stack(params).detach()
        optimizer.step()
        exact.step()
        moved, expected = (torch.stack(params) - before).abs()
        assert (moved <= 4 * expected).all()
    for column in range(4):
        moved, expected = (param[:, column::4].mean().item() for param in params)
        assert moved == pytest.approx(expected, rel=0.1, abs=0)


@parametrize_lossy_state_dtypes
@parametrize_cases(
    [case for case in STANDARD_CASES if case.name not in ("ASGD", "Rprop")]
)  # which keep exact state
def test_weights_and_ema_are_close_to_float32(case, state_dtype, backend):
    params = make_weights(SHAPE)
    start = params[0].detach().clone()
    copies = clone_weights(params)
    formats = dict(state_dtype=state_dtype, ema_dtype=state_dtype)
    optimizer = case.build(params, ema_decay=0.5, backend=backend, **formats)
    exact = case.build(copies, ema_decay=0.5, backend=backend)
    run_steps(optimizer, exact)
    limit = 0.15 if case.name == "Lion" else 0.03  # a flipped sign is a whole step
    assert (params[0] - copies[0]).norm() < limit * (copies[0] - start).norm()
    if case.name == "Lion":  # whose weights show the rounding only if it flips a sign
        assert not optimizer.get_state(params[0])["exp_avg"].equal(
            exact.state[copies[0]]["exp_avg"]
        )
    else:
        assert not params[0].equal(copies[0])
    with optimizer.averaged(), exact.averaged():
        assert (params[0] - copies[0]).norm() < 0.03 * copies[0].norm()
    sizes = {
        value.element_size()
        for value in optimizer.state[params[0]].values()
        if value.shape == SHAPE
    }
    assert sizes == {getattr(torch, state_dtype).itemsize, *[2] * ("Muon" in case.name)}


def test_state_dtype_depends_on_weight_dtype_shape_and_group():
    shapes = [(64, 64), (63, 64), (5000,), (2048, 4), (512, 8), (128, 63), (2**16 + 1, 32)]
    small_and_large = make_weights(*shapes)
    (half,) = make_weights((4,), dtype=torch.float16)
    (bfloat16_param,) = make_weights((4,), dtype=torch.bfloat16)
    optimizer = schuss.Lion(
        [{"params": small_and_large, "state_dtype": "int8"}, {"params": [half, bfloat16_param]}]
    )
    run_steps(optimizer, steps=1)
    entries = [optimizer.state[param] for param in (*small_and_large, half, bfloat16_param)]
    dtypes = [entry.get("exp_avg", entry.get("exp_avg_int8")).dtype for entry in entries]
    assert dtypes == [
        torch.int8,
        *[torch.float32] * 3,
        *[torch.bfloat16] * 2,
        torch.int8,
        torch.float32,
        torch.bfloat16,
    ]


def test_centered_rmsprop_keeps_float32_state():
    """The variance is a difference of two moving averages, which rounding could make negative."""
    (param,) = make_weights(SHAPE, dtype=torch.bfloat16)
    optimizer = schuss.RMSprop([param], alpha=0.9, centered=True, state_dtype="int8")
    for _ in range(100):
        param.grad = (1 + 0.05 * torch.randn(SHAPE)).bfloat16()
        optimizer.step()
    assert param.isfinite().all()
    assert optimizer.state[param]["grad_avg"].dtype == torch.float32


@parametrize_16_bit_dtypes
@pytest.mark.parametrize(
    "options", [{}, {"rounding": "compensated"}, {"state_dtype": "int8"}], ids=str
)
def test_a_nan_stays_visible_in_every_format(dtype, options, backend):
    (param,) = make_weights(SHAPE, dtype=dtype)
    optimizer = get_case("AdamW").build([param], backend=backend, **options)
    param.grad = torch.ones_like(param)
    param.grad[3, 5] = torch.nan
    optimizer.step()
    run_steps(optimizer, steps=1)
    assert param.isnan().nonzero().tolist() == [[3, 5]]


def test_complex_weights_reject_low_precision_state():
    params = make_weights(dtype=torch.complex64)
    with pytest.raises(ValueError, match="complex"):
        run_steps(schuss.Adam(params, state_dtype="bfloat16"))


@pytest.mark.parametrize("count", [2**31 + 5, 2**40])
def test_noise_differs_between_steps_at_large_step_counts(count, backend):
    param = torch.ones(256, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = schuss.SGD([param], lr=2**-9, backend=backend)
    optimizer.state[param]["step"] = count
    moved = []
    for _ in range(2):
        param.detach().fill_(1)
        optimizer.step()
        moved.append(param < 1)
    assert 0.3 < (moved[0] != moved[1]).float().mean() < 0.7
