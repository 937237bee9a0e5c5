"""Work grows in proportion to the number of weights and groups. Calls are counted, not seconds."""

import cProfile

import pytest

import schuss

from support.cases import get_params, make_weights, run_steps


def step_with_new_lr(optimizer):
    for group in optimizer.param_groups:
        group["lr"] /= 2
    optimizer.step()


def read_all_state(optimizer):
    for param in get_params(optimizer):
        optimizer.get_state(param)


def count_calls(action, optimizer_class, param_count):
    keys = {"adamw": True} if optimizer_class is schuss.Muon else {}
    params = make_weights(*[(2,)] * param_count)
    source, optimizer = (
        optimizer_class([{"params": [param], **keys} for param in params]) for _ in range(2)
    )
    run_steps(source, steps=1)
    optimizer.load_state_dict(source.state_dict())
    with cProfile.Profile() as profile:
        action(optimizer)
        action(optimizer)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    ("action", "optimizer_class"),
    [
        (step_with_new_lr, schuss.Muon),
        (read_all_state, schuss.AdamW),
        (schuss.AdamW.export, schuss.AdamW),
        (schuss.AdamW.state_dict, schuss.AdamW),
    ],
)
def test_call_count_after_a_load_is_linear_in_the_parameter_count(action, optimizer_class):
    _, small_count, large_count = (
        count_calls(action, optimizer_class, count) for count in (2, 50, 200)
    )
    assert large_count < 4.1 * small_count
