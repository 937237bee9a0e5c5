"""The step-indexed schedules, against recorded results of the original implementations."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import schuss
from schuss import classic

REFERENCE = json.loads((Path(__file__).parents[1] / "data/classic_reference.json").read_text())
every_schedule = pytest.mark.parametrize(
    "case", REFERENCE["schedules"], ids=lambda case: case["schedule"]
)


def build_optimizer(lr=9.0):
    groups = [{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr_scale": 0.5}]
    return torch.optim.SGD(groups, lr=lr)


def build_schedule(case, **options):
    cls = getattr(classic, case["schedule"].removeprefix("classic."))
    return cls(build_optimizer(**options), **case["kwargs"])


def get_lrs(schedule):
    return [float(group["lr"]) for group in schedule.optimizer.param_groups]


@every_schedule
@pytest.mark.parametrize("lr", [9.0, torch.tensor(9.0, dtype=torch.float64)])
def test_values_match_the_original(case, lr):
    schedule = build_schedule(case, lr=lr * 1)
    assert schedule.get_lr() == pytest.approx(case["lrs"][0], rel=1e-12, abs=0)
    for step, expected in zip(case["steps"], case["lrs"], strict=True):
        actual = schedule.step(num_updates=step)
        assert type(actual) is float
        assert actual == pytest.approx(expected, rel=1e-9, abs=0)
        assert get_lrs(schedule) == [actual, actual / 2]
        assert schedule.get_lr() == schedule.get_last_lr() == actual
        is_cosine = isinstance(schedule, classic.CosineSchedule)
        assert schedule.lr == (case["kwargs"]["lr"] if is_cosine else actual)


@every_schedule
def test_resumed_schedule_continues_from_saved_position(case):
    schedule = build_schedule(case)
    resumed = build_schedule(case)
    schedule.step(4999)
    resumed.load_state_dict(schedule.state_dict())
    assert get_lrs(resumed) == get_lrs(schedule)
    assert resumed.step() == pytest.approx(case["lrs"][case["steps"].index(5000)])


@every_schedule
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_copy_is_independent_and_accepts_torch_names(case, clone):
    schedule = build_schedule(case)
    schedule.step(epoch=4999)
    schedule_copy = clone(schedule)
    assert schedule_copy.step() == pytest.approx(case["lrs"][case["steps"].index(5000)])
    assert (schedule.last_epoch, schedule_copy.last_epoch) == (4999, 5000)


@pytest.mark.parametrize("position", [np.int64(5), torch.tensor(5), 5.0])
@pytest.mark.parametrize("name", ["num_updates", "last_epoch"])
def test_integer_valued_position_is_saved_as_int(name, position):
    schedule = classic.WarmupSchedule(build_optimizer(), 1.0, 10)
    schedule.load_state_dict({name: position})
    assert get_lrs(schedule) == [0.5, 0.25]
    schedule.step()
    setattr(schedule, name, position)
    assert repr(schedule.state_dict()) == "{'num_updates': 5}"


@pytest.mark.parametrize("state", [None, {}, {"num_updates": None}, {"last_epoch": -1}])
def test_state_without_position_raises(state):
    schedule = classic.WarmupSchedule(build_optimizer(), 1.0, 10)
    with pytest.raises((TypeError, ValueError), match=r"state|must be"):
        schedule.load_state_dict(state)
    assert schedule.num_updates == 0


def test_sequential_lr_raises_at_construction():
    sgd = build_optimizer()
    members = [lr_scheduler.LinearLR(sgd), classic.NoneSchedule(sgd, 0.1)]
    with pytest.raises(ValueError, match=r"use schuss\.Scheduler"):
        lr_scheduler.SequentialLR(sgd, members, [1000])


def test_step_overwrites_modified_lr():
    schedule = classic.NoneSchedule(build_optimizer(), 1.0)
    schedule.optimizer.param_groups[0]["lr"] = 0.1
    assert schedule.step() == schedule.get_lr() == 1.0


def test_zero_warmup_starts_at_peak_lr():
    assert classic.WarmupSchedule(build_optimizer(), 0.1, 0).get_lr() == 0.1
    assert classic.RSQRTSchedule(build_optimizer(), 2.0, 0, 16).get_lr() == 0.5
    assert classic.CosineSchedule(build_optimizer(), 0.1, 0, 10).get_lr() == 0.1


def test_cosine_stays_at_zero_past_the_end():
    schedule = classic.CosineSchedule(build_optimizer(), 0.1, 10, 10)
    assert [schedule.step(t) for t in (9, 10, 25)] == [0.1, 0, 0]


def test_assign_learning_rate_applies_lr_scale():
    schedule = classic.CosineSchedule(build_optimizer(), 0.1, 0, 10)
    schedule.assign_learning_rate(schedule.optimizer, 4)
    assert get_lrs(schedule) == [4, 2]


every_optimizer = pytest.mark.parametrize(
    "cls", [torch.optim.SGD, schuss.SGD], ids=["torch", "schuss"]
)
every_order = pytest.mark.parametrize(
    "order", ["build optimizer schedule", "build schedule optimizer", "optimizer build schedule"]
)


def build_optimizer_with_lrs(*lrs, cls=torch.optim.SGD):
    return cls([{"params": [torch.zeros(1)], "lr": lr} for lr in lrs], lr=lrs[0])


def resume_schedule(original, new_optimizer, order, total=8):
    for action in order.split():
        if action == "build":
            schedule = classic.CosineSchedule(new_optimizer, 1.0, 0, total)
        elif action == "optimizer":
            new_optimizer.load_state_dict(original.optimizer.state_dict())
        else:
            schedule.load_state_dict(original.state_dict())
    return schedule


@every_optimizer
@every_schedule
@pytest.mark.parametrize("lr_type", [float, torch.tensor])
def test_group_lr_ratios_are_preserved(case, lr_type, cls):
    schedule_class = getattr(classic, case["schedule"].removeprefix("classic."))
    schedule = schedule_class(
        build_optimizer_with_lrs(*map(lr_type, (0.9, 9.0, 0.0)), cls=cls), **case["kwargs"]
    )
    for step in case["steps"]:
        lr = schedule.step(step)
        assert get_lrs(schedule) == pytest.approx([lr / 10, lr, 0], rel=1e-6, abs=0)


def test_group_with_schedule_lr_is_the_reference():
    assert get_lrs(classic.WarmupSchedule(build_optimizer_with_lrs(1.0, 10.0), 1.0, 0)) == [1, 10]


@pytest.mark.parametrize(("options", "expected"), [({}, 0.5), ({"lr": 0.25}, 0.125)])
def test_group_added_later_peaks_at_its_lr(options, expected):
    schedule = classic.WarmupSchedule(build_optimizer_with_lrs(9.0), 1.0, 4)
    schedule.optimizer.add_param_group({"params": [torch.zeros(1)], **options})
    schedule.step(2)
    assert get_lrs(schedule) == [0.5, expected]


@every_order
@every_optimizer
@pytest.mark.parametrize("lrs", [(1.0, 1.0), (1.0, 10.0), (1.0, 0.1)], ids=str)
def test_finished_run_resumes_on_longer_schedule(lrs, cls, order):
    original = classic.CosineSchedule(build_optimizer_with_lrs(*lrs, cls=cls), 1.0, 0, 4)
    assert original.step(4) == 0
    restored = resume_schedule(original, build_optimizer_with_lrs(3.0, 5.0, cls=cls), order)
    assert get_lrs(restored) == pytest.approx([lr / 2 for lr in lrs])


@every_order
def test_lr_scale_is_not_treated_as_ratio_after_load(order):
    original = classic.CosineSchedule(build_optimizer(), 1.0, 0, 8)
    original.step(4)
    restored = resume_schedule(original, build_optimizer(), order)
    assert get_lrs(restored) == get_lrs(original)
    assert restored.optimizer.state_dict() == original.optimizer.state_dict()


@every_order
def test_checkpoint_with_applied_lr_scale_keeps_effective_lrs(order):
    original = classic.CosineSchedule(build_optimizer(), 1.0, 0, 8)
    original.step(3)
    groups = [{"params": [torch.zeros(1)], "lr_scale": scale} for scale in (1.0, 0.5)]
    restored = resume_schedule(original, schuss.SGD(groups), order)
    assert restored.step() == original.step()
    assert [group["lr"] * group["lr_mult"] for group in restored.optimizer.param_groups] == get_lrs(
        original
    )


def test_equal_lrs_add_no_ratio_key():
    schedule = classic.NoneSchedule(build_optimizer(), 1.0)
    assert [*map(set, schedule.optimizer.param_groups)] == [
        *map(set, build_optimizer().param_groups)
    ]


def test_loading_only_optimizer_keeps_saved_lr():
    original, restored = (classic.WarmupSchedule(build_optimizer(), 1.0, 4) for _ in range(2))
    original.step(2)
    restored.optimizer.load_state_dict(original.optimizer.state_dict())
    assert get_lrs(restored) == [0.5, 0.25]


def test_get_rejects_options_that_differ_from_instance():
    instance = classic.SGD([torch.zeros(1)], lr=0.5, clipnorm=2)
    assert classic.get(instance, lr=0.5, clipnorm=2, maxnorm=0) is instance
    with pytest.raises(ValueError, match=r"already built.*\['lr'\]"):
        classic.get(instance, lr=0.1, clipnorm=2)


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (classic.NoneSchedule, (-1,), "lr"),
        (classic.WarmupSchedule, (0.1, -1), "warmup_updates"),
        (classic.RSQRTSchedule, (2.0, 10, 0), "hidden_size"),
        (classic.RSQRTSchedule, (1e-3, 8000, 256), "never change"),
        (classic.CosineSchedule, (0.1, 11, 10), "must not exceed total_updates"),
    ],
)
def test_invalid_argument_raises_and_changes_nothing(cls, arguments, message):
    sgd = build_optimizer()
    with pytest.raises(ValueError, match=message):
        cls(sgd, *arguments)
    assert sgd.state_dict() == build_optimizer().state_dict()


@pytest.mark.parametrize("optimizer_first", [False, True])
def test_chained_scheduler_resumes_in_either_load_order(optimizer_first):
    def build_chain():
        sgd = build_optimizer_with_lrs(1.0)
        members = [classic.WarmupSchedule(sgd, 1.0, 4), lr_scheduler.ExponentialLR(sgd, 0.5)]
        return lr_scheduler.ChainedScheduler(members)

    original = build_chain()
    original.optimizer.step()
    original.step()
    restored = build_chain()
    loads = [(restored, original), (restored.optimizer, original.optimizer)]
    for target, source in reversed(loads) if optimizer_first else loads:
        target.load_state_dict(source.state_dict())
    assert get_lrs(restored) == [0.25 * 0.5]
