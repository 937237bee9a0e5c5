"""A failed optimizer load leaves the optimizer and its schedulers unchanged."""

import copy
import math

import pytest
import torch

import schuss
from schuss.schedules import Scheduler, linear

from support.cases import assert_identical


def build_training_run(optimizer_class, *, lr, steps):
    """Return an optimizer and its schedulers, after `steps` steps."""
    param = torch.ones(2, requires_grad=True)
    optimizer = optimizer_class([param], lr=lr, momentum=0.9)
    schedulers = [Scheduler(optimizer, linear(8), key) for key in ("lr", "momentum")]
    for _ in range(steps):
        param.grad = torch.ones(2)
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return optimizer, schedulers


def copy_state_dicts(*components):
    return copy.deepcopy([component.state_dict() for component in components])


@pytest.mark.parametrize("value", ["damaged", [0.1], math.nan, torch.ones(2)], ids=repr)
@pytest.mark.parametrize("key", ["initial_lr", "initial_momentum", "lr_scale", "lr"])
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, schuss.SGD], ids=["torch", "schuss"])
def test_damaged_scheduled_value_raises_before_anything_changes(optimizer_class, key, value):
    checkpoint = build_training_run(optimizer_class, lr=2.0, steps=3)[0].state_dict()
    checkpoint["param_groups"][0][key] = value
    optimizer, schedulers = build_training_run(optimizer_class, lr=1.0, steps=1)
    expected = copy_state_dicts(optimizer, *schedulers)
    with pytest.raises((TypeError, ValueError), match=f"{key} in group 0 of the checkpoint"):
        optimizer.load_state_dict(checkpoint)
    assert_identical(copy_state_dicts(optimizer, *schedulers), expected)
    schedulers[0].step()
    assert schedulers[0].get_last_lr() == [0.75]


@pytest.mark.parametrize("key", ["lr", "lr_ratio", "lr_scale"])
def test_classic_schedule_rejects_damaged_value_before_anything_changes(key):
    optimizer = torch.optim.SGD([torch.ones(1)])
    schedule = schuss.classic.WarmupSchedule(optimizer, lr=1.0, warmup_updates=4)
    schedule.step(2)
    expected = copy_state_dicts(optimizer, schedule)
    checkpoint = optimizer.state_dict()
    checkpoint["param_groups"][0][key] = "damaged"
    with pytest.raises(TypeError, match=f"{key} in group 0 of the checkpoint"):
        optimizer.load_state_dict(checkpoint)
    assert copy_state_dicts(optimizer, schedule) == expected


def test_failing_later_hook_rolls_back_schedulers_that_already_ran():
    def raise_error(optimizer):
        raise RuntimeError("hook failed")

    checkpoint = build_training_run(schuss.SGD, lr=2.0, steps=3)[0].state_dict()
    optimizer, schedulers = build_training_run(schuss.SGD, lr=1.0, steps=1)
    optimizer.register_load_state_dict_post_hook(raise_error)
    expected = copy_state_dicts(optimizer, *schedulers)
    with pytest.raises(RuntimeError, match="hook failed"):
        optimizer.load_state_dict(checkpoint)
    assert_identical(copy_state_dicts(optimizer, *schedulers), expected)
