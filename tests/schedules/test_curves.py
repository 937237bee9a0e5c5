"""The curves, against torch's schedulers and against values computed from the formulas."""

import io
import math
import pickle

import numpy as np
import pytest
import timm.scheduler
import torch
from torch.optim import lr_scheduler

from schuss import schedules
from schuss.schedules import (
    constant,
    cosine,
    cosine_restarts,
    exponential,
    inverse_sqrt,
    join,
    linear,
    multistep,
    polynomial,
    wsd,
)

CURVES = [
    constant(3),
    inverse_sqrt(3),
    cosine(20, warmup_steps=3),
    linear(20, warmup_steps=3),
    polynomial(20, warmup_steps=3, power=0.5),
    wsd(20, warmup_steps=3, decay_steps=5),
    exponential(0.9, warmup_steps=3),
    multistep([5, 9], warmup_steps=3),
    cosine_restarts(4, warmup_steps=3),
    join([constant(3), cosine(10)], [8]),
]


def record_factors(build_scheduler, steps=40):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = build_scheduler(optimizer)
    lrs = []
    for _ in range(steps):
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return lrs


@pytest.mark.parametrize(
    ("schedule", "build_reference"),
    [
        (
            cosine(40, min_factor=0.1),
            lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40, 0.1),
        ),
        (
            linear(30, min_factor=0.2),
            lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.2, 30),
        ),
        (polynomial(30), lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 30, 2.0)),
        (exponential(0.9), lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)),
        (multistep([5, 20]), lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [5, 20])),
        (
            cosine_restarts(7),
            lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7),
        ),
        (
            cosine_restarts(3, cycle_mult=2, min_factor=0.1),
            lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, 2, 0.1),
        ),
    ],
)
def test_curves_agree_with_torch(schedule, build_reference):
    assert [schedule(t) for t in range(40)] == pytest.approx(
        record_factors(build_reference), abs=1e-12
    )


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (inverse_sqrt(4), {3: 1, 4: math.sqrt(4 / 5), 15: 0.5}),
        (inverse_sqrt(0), {0: 1, 3: 0.5}),
        (cosine(14, warmup_steps=4, min_factor=0.2), {4: 1, 9: 0.6, 14: 0.2}),
        (polynomial(14, warmup_steps=4, min_factor=0.2), {4: 1, 9: 0.4}),
        (wsd(20, warmup_steps=4, decay_steps=10, min_factor=0.2), {4: 1, 10: 1, 15: 0.6}),
        (wsd(20, decay_steps=0), {19: 1, 20: 0}),
        (exponential(0.25, decay_steps=2, warmup_steps=4, min_factor=0.1), {5: 0.5, 99: 0.1}),
        (multistep([6], warmup_steps=4), {5: 1, 6: 0.1}),
        (cosine_restarts(4, warmup_steps=3), {3: 1, 5: 0.5, 7: 1}),
        (join([linear(4), constant(2), linear(2)], [4, 10]), {3: 0.25, 4: 0.5, 9: 1, 11: 0.5}),
    ],
    ids=repr,
)
def test_curves_match_formula_values(schedule, expected):
    assert {t: schedule(t) for t in expected} == pytest.approx(expected)


@pytest.mark.parametrize("schedule", CURVES, ids=repr)
def test_warmup_starts_above_zero(schedule):
    assert [schedule(t) for t in range(3)] == pytest.approx([1 / 3, 2 / 3, 1])


@pytest.mark.parametrize("curve", [cosine, linear, polynomial])
@pytest.mark.parametrize("warmup_steps", [0, 10])
def test_factor_is_constant_after_total_steps(curve, warmup_steps):
    schedule = curve(10, warmup_steps=warmup_steps, min_factor=0.25)
    assert schedule(9) > 0.25
    assert [schedule(t) for t in (10, 11, 10**9)] == [0.25] * 3


@pytest.mark.parametrize("schedule", CURVES, ids=repr)
def test_curve_is_immutable_and_round_trips(schedule):
    assert pickle.loads(pickle.dumps(schedule)) == schedule
    assert eval(repr(schedule), vars(schedules))(7) == schedule(7)
    with pytest.raises(AttributeError):
        schedule.total_steps = 5


@pytest.mark.parametrize("schedule", CURVES, ids=repr)
def test_curve_works_with_lambda_lr_checkpoints(schedule):
    def build_scheduler(optimizer):
        scheduler = lr_scheduler.LambdaLR(optimizer, schedule)
        file = io.BytesIO()
        torch.save(scheduler.state_dict(), file)
        file.seek(0)
        scheduler.load_state_dict(torch.load(file, weights_only=True))
        return scheduler

    assert record_factors(build_scheduler) == [schedule(t) for t in range(40)]


def test_step_counts_accept_integer_valued_numbers():
    assert cosine(1e3, warmup_steps=np.int64(10)) == cosine(1000, warmup_steps=10)


@pytest.mark.parametrize(
    ("build_schedule", "error", "message"),
    [
        (lambda: cosine(10, warmup_steps=11), ValueError, "must not exceed total_steps"),
        (lambda: cosine(0), ValueError, "total_steps"),
        (lambda: cosine("100"), TypeError, "total_steps"),
        (lambda: cosine(10, warmup_steps=0.1), ValueError, "warmup_steps must be an integer"),
        (lambda: cosine(10)(-1), ValueError, "step -1"),
        (lambda: linear(10, min_factor=1.5), ValueError, "min_factor"),
        (lambda: linear(10, min_factor=math.nan), ValueError, "min_factor"),
        (lambda: constant(-1), ValueError, "warmup_steps"),
        (lambda: polynomial(10, power=0), ValueError, "power"),
        (lambda: wsd(10, warmup_steps=5, decay_steps=6), ValueError, "do not fit"),
        (lambda: exponential(1000), ValueError, "gamma"),
        (lambda: multistep([9, 5]), ValueError, "increasing"),
        (lambda: multistep(5), TypeError, "list of steps"),
        (lambda: multistep([5], warmup_steps=6), ValueError, "first milestone"),
        (lambda: cosine_restarts(0), ValueError, "cycle_steps"),
        (lambda: join([constant()] * 3, [5]), ValueError, "3 schedules and 1 boundaries"),
        (lambda: join([constant(), 0.5], [5]), TypeError, "function from step to factor"),
        (lambda: join(constant(), [5]), TypeError, "list of schedules"),
    ],
)
def test_invalid_argument_raises(build_schedule, error, message):
    with pytest.raises(error, match=message):
        build_schedule()


@pytest.mark.parametrize("name", ["constant", "cosine", "linear", "wsd"])
def test_warmup_start_matches_timm_and_leaves_decay_unchanged(name):

    sizes = {"constant": {}, "wsd": dict(total_steps=30, decay_steps=5)}.get(
        name, dict(total_steps=30)
    )
    curve = getattr(schedules, name)
    schedule = curve(**sizes, warmup_steps=8, warmup_start=0.2)
    default_schedule = curve(**sizes, warmup_steps=8)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    reference = timm.scheduler.CosineLRScheduler(optimizer, 30, warmup_t=8, warmup_lr_init=0.2)
    for step in range(8):
        reference.step(step)
        assert schedule(step) == pytest.approx(optimizer.param_groups[0]["lr"])
    assert [schedule(step) for step in range(8, 31)] == [
        default_schedule(step) for step in range(8, 31)
    ]
    with pytest.raises(ValueError, match="warmup_start"):
        curve(**sizes, warmup_steps=8, warmup_start=-1)
