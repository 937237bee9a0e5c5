"""What every optimizer promises, for those that `cases.EACH` leaves out."""

import contextlib
import copy
import warnings

import pytest
import torch

import schuss

from support.backward import step_after_backward
from support.cases import (
    ALL_OPTIONS,
    SPECIAL_HYPERPARAMETERS,
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    get_params,
    make_weights,
    parametrize_cases,
    run_steps,
    take_snapshot,
)
from support.newton_schulz import set_matmul_dtype
from support.resuming import assert_resumes, save_and_load

each_special = parametrize_cases([get_case(name) for name in SPECIAL_HYPERPARAMETERS])
SHAPES = [(6, 6), (6, 6), (4, 3, 3, 2), (4, 5, 6)]  # SOAP's first covariances have full rank


@pytest.fixture(autouse=True)
def muon_in_full_precision(monkeypatch):
    """Whatever the hardware, so that tolerances can be tight."""
    set_matmul_dtype(monkeypatch)


def options_for(case):
    return case.filter_supported_options(ALL_OPTIONS)


@each_special
def test_the_options_are_those_of_plain_torch_calls_around_the_rule(case, backend):
    params, options = make_weights(*SHAPES, dtype=torch.float64), options_for(case)
    copies, averages = clone_weights(params), [param.detach().clone() for param in params]
    ours = case.build(params, weight_decay=0, backend=backend, **options)
    plain = case.build(copies, weight_decay=0, backend="torch")
    for step in range(3):
        run_steps(ours, steps=1, seed=step)
        with torch.no_grad():
            norm = torch.cat([param.grad.flatten() for param in params]).norm()
            for param, w in zip(params, copies, strict=True):
                w.grad = param.grad * min(1, 3.0 / norm) + 0.02 * w.sign() + 0.1 * w
            before = [w.clone() for w in copies]
            plain.step()
            for w, old, average in zip(copies, before, averages, strict=True):
                if "cautious" in options:
                    mask = ((old - w) * w.grad > 0).double()
                    w.copy_(old - (old - w) * mask / mask.mean().clamp(min=1e-3))
                if "max_weight_norm" in options:
                    w.copy_(
                        w
                        / (w.flatten(1).norm(dim=1) / 1.5)
                        .clamp(min=1)
                        .view(-1, *[1] * (w.ndim - 1))
                    )
                average.lerp_(w, 1 - (2 + step) / (11 + step))
    assert_all_close(params, copies, 1e-8)
    if "ema_decay" in options:
        with ours.averaged():
            assert_all_close(params, averages, 1e-8)


@each_special
def test_lr_mult_scales_the_step(case):
    params = make_weights(*SHAPES, dtype=torch.float64)
    copies, start = clone_weights(params), clone_weights(params)
    hyper = {"weight_decay": 0} | ({"lr": 2.0} if case.name == "Adafactor" else {})  # over its cap
    steps = 2 if case.name == "SOAP" else 1
    run_steps(
        case.build([{"params": params, "lr_mult": 0.25}], **hyper),
        case.build(copies, **hyper),
        steps=steps,
    )
    assert not torch.equal(copies[0], start[0])
    assert_all_close(
        [4 * (p - s) for p, s in zip(params, start, strict=True)],
        [c - s for c, s in zip(copies, start, strict=True)],
    )


@each_special
def test_any_layout_gives_the_contiguous_result(case, backend):
    buffer = torch.randn(6, 12, dtype=torch.float64)
    skipped = buffer[:, 1::2].clone()
    last = torch.randn(4, 3, 3, 2, dtype=torch.float64).contiguous(
        memory_format=torch.channels_last
    )
    params = [
        each.requires_grad_()
        for each in (buffer[:, ::2], torch.randn(6, 6, dtype=torch.float64).T, last)
    ]
    copies = clone_weights(params)
    run_steps(case.build(params, backend=backend), case.build(copies, backend=backend))
    assert_all_close(params, copies, 1e-9)
    assert_identical(buffer[:, 1::2], skipped)


@each_special
def test_empty_and_idle_parameters_and_sparse_gradients(case):
    busy, empty, idle = make_weights((6, 6), (0, 3), (2, 2))
    twin, before = clone_weights([busy, idle])
    ours, plain = case.build([busy, empty, idle]), case.build([twin])
    for _ in range(3):
        twin.grad = torch.randn(6, 6)
        busy.grad, empty.grad = twin.grad.to_sparse(), torch.zeros(0, 3)
        ours.step()
        plain.step()
    assert_identical([busy, idle], [twin, before])
    assert idle not in ours.state


@each_special
@pytest.mark.parametrize(
    ("dtype", "formats"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"state_dtype": "int8"}),
        (torch.float16, {"rounding": "compensated"}),
    ],
    ids=str,
)
def test_a_resumed_run_is_the_unbroken_one(case, dtype, formats, backend):
    assert_resumes(
        case,
        make_weights((64, 64), (4, 5, 1, 1), dtype=dtype),
        backend=backend,
        **formats,
        **options_for(case),
    )


@each_special
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_state_follows_float32(case, state_dtype):
    params = make_weights((64, 64), (64, 64, 1, 1))
    copies, start = clone_weights(params), clone_weights(params)
    run_steps(case.build(params, state_dtype=state_dtype), case.build(copies, state_dtype=None))
    assert 0 < (params[1] - copies[1]).norm() < 0.1 * (copies[1] - start[1]).norm()
    assert (params[0] - copies[0]).norm() < 0.1 * (copies[0] - start[0]).norm()


@each_special
def test_a_skipped_step_and_a_first_step_of_nothing_leave_no_trace(case):
    params = make_weights(*SHAPES)
    ours, clean = (
        case.build(each, skip_nonfinite=True) for each in (params, clone_weights(params))
    )
    ours.param_groups[0]["lr"] = 0.0
    run_steps(ours, steps=1, scale=0.0)
    ours.param_groups[0]["lr"] = case.hyperparameters["lr"]
    assert len(ours.state) == len(params)
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run_steps(ours, steps=1, scale=torch.nan)
        run_steps(ours, clean, steps=2)
    for part in ("weights", "state"):
        assert_identical(take_snapshot(ours)[part], take_snapshot(clean)[part])


@each_special
def test_a_nan_gradient_shows_and_zero_gradients_stay_finite(case):
    poisoned, still = make_weights((6, 6), (6, 6))
    optimizer = case.build([poisoned, still])
    poisoned.grad, still.grad = torch.ones(6, 6), torch.zeros(6, 6)
    poisoned.grad[2, 3] = torch.nan
    for _ in range(3):
        optimizer.step()
    assert poisoned[2, 3].isnan()
    assert still.isfinite().all()


@each_special
def test_state_of_the_wrong_size_is_an_error(case):
    params = make_weights((6, 6))
    optimizer = case.build(params)
    run_steps(optimizer, steps=2)
    for key in optimizer.state[params[0]].keys() - {"step"}:
        saved = copy.deepcopy(optimizer.state_dict())
        saved["state"][0][key] = torch.ones(2)
        assert_refused(
            optimizer, ValueError, key, lambda saved=saved: optimizer.load_state_dict(saved)
        )
        good, optimizer.state[params[0]][key] = optimizer.state[params[0]][key], torch.ones(2)
        assert_refused(optimizer, ValueError, key)
        optimizer.state[params[0]][key] = good


@parametrize_cases([get_case(name) for name in SPECIAL_HYPERPARAMETERS if name != "Prodigy"])
def test_backward_and_step_gives_the_weights_of_the_ordinary_loop(case):
    params = make_weights(*SHAPES[1:])
    copies = clone_weights(params)
    plain = case.build(copies)
    optimizer = case.build(params)
    for _ in range(3):
        schuss.backward_and_step(optimizer, sum(weight.sin().sum() for weight in params))
        step_after_backward(plain, sum(weight.sin().sum() for weight in copies))
    assert_identical(params, copies)


@each_special
def test_autocast_around_the_step_changes_nothing(case, backend):
    params = make_weights((8, 40), (6, 6))
    copies = clone_weights(params)
    with torch.autocast(params[0].device.type):
        run_steps(case.build(params, backend=backend))
    run_steps(case.build(copies, backend=backend))
    assert_identical(params, copies)


@pytest.mark.parametrize("name", ["Prodigy", "ScheduleFreeAdamW", "Lion"])
def test_copies_of_the_weights_are_taken_at_the_first_real_step(name):
    params, options = make_weights((6, 6)), {"ema_decay": 0.9} if name == "Lion" else {}
    early = get_case(name).build(params, **options)
    early.param_groups[0]["lr"] = 0.0
    run_steps(early, steps=1, scale=0.0)
    early.param_groups[0]["lr"] = get_case(name).hyperparameters["lr"]
    params[0].data.add_(1)  # pretrained weights arrive
    late = get_case(name).build(clone_weights(params), **options)
    with early.averaged() if options else contextlib.nullcontext():
        assert_identical(params, get_params(late))
    run_steps(early, late)
    assert_identical(take_snapshot(early), take_snapshot(late))


def test_groups_whose_averages_differ_stay_apart():
    named = list(zip("ab", make_weights((3,), (3,)), strict=True))
    apart = schuss.ScheduleFreeAdamW([{"params": named[:1], "lr": 0.1}, {"params": named[1:]}])
    apart.train()
    run_steps(apart)
    joined = schuss.ScheduleFreeAdamW(named)
    joined.load_state_dict(apart.state_dict())
    sums = [[group["weight_sum"] for group in each.param_groups] for each in (joined, apart)]
    assert sums[0] == sums[1] != sums[0][::-1]


@parametrize_cases([get_case("Adafactor"), get_case("Muon")])
def test_checkpoints_travel_between_torch_and_schuss(case):
    params = make_weights((6, 9))
    theirs = getattr(torch.optim, case.name)(params, **case.hyperparameters)
    run_steps(theirs)
    ours = schuss.create(case.name, clone_weights(params))
    ours.load_state_dict(save_and_load(theirs.state_dict()))
    back = getattr(torch.optim, case.name)(clone_weights(params))
    back.load_state_dict(save_and_load(ours.state_dict()))
    run_steps(theirs, ours, back, steps=1)
    assert_identical(get_params(back), params)
    assert_all_close(
        get_params(ours), params, 3e-3 if case.name == "Muon" else None
    )  # torch's bfloat16
