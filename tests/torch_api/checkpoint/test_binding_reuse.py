"""`state_dict()` reuses the last step's bindings only while they are valid."""

import copy
from unittest import mock

import pytest
import torch

import schuss
from schuss.runtime import plan
from schuss.torch_api.checkpoint import saving

from support.cases import assert_identical, make_weights, run_steps


def build_trained_optimizer(**options):
    params = make_weights((32, 130), (5,))
    optimizer = schuss.AdamW(params, **options)
    run_steps(optimizer)
    return optimizer, params


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.9, "state_dtype": "int8"}], ids=str)
def test_state_dict_after_a_step_creates_no_binding(backend, options):
    optimizer, _ = build_trained_optimizer(backend=backend, **options)
    expected = copy.deepcopy(optimizer).state_dict()  # A copy has no bindings.
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] /= 2
    with mock.patch.object(saving, "create_binding", side_effect=AssertionError):
        assert_identical(optimizer.state_dict()["state"], expected["state"])


def replace_state_tensor(optimizer, weight):
    optimizer.state[weight]["exp_avg"] = torch.ones_like(weight)


def replace_state_data(optimizer, weight):
    optimizer.state[weight]["exp_avg"].data = torch.ones_like(weight, dtype=torch.float64)


def replace_entry(optimizer, weight):
    optimizer.state[weight] = {key: 2 * value for key, value in optimizer.state[weight].items()}


def add_custom_key(optimizer, weight):
    optimizer.state[weight]["custom"] = 1


def delete_entry(optimizer, weight):
    del optimizer.state[weight]


def cast_weight(optimizer, weight):
    weight.grad = None
    weight.data = weight.data.double()


def change_state_dtype(optimizer, weight):
    optimizer.param_groups[0]["state_dtype"] = "bfloat16"


def move_to_another_group(optimizer, weight):
    del optimizer.param_groups[0]["params"][0]
    optimizer.add_param_group({"params": [weight], "amsgrad": True})


@pytest.mark.parametrize(
    "apply_change",
    [
        replace_state_tensor,
        replace_state_data,
        replace_entry,
        add_custom_key,
        delete_entry,
        cast_weight,
        change_state_dtype,
        move_to_another_group,
    ],
)
def test_state_dict_follows_a_change_after_the_step(apply_change):
    optimizer, params = build_trained_optimizer()
    apply_change(optimizer, params[0])
    expected = copy.deepcopy(optimizer).state_dict()
    assert_identical(optimizer.state_dict()["state"], expected["state"])


def test_state_dict_during_a_step_does_not_change_the_update():
    """A signal handler can save a checkpoint after the guard has computed the statuses."""
    optimizer, params = build_trained_optimizer()
    reference = copy.deepcopy(optimizer)
    reference_params = reference.param_groups[0]["params"]
    for weight, bias in (params, reference_params):
        weight.grad = torch.ones_like(weight)
        bias.grad = None
    reference.step()
    apply_status_changes = plan.StepPlan._apply_status_changes

    def save_and_apply(*args):
        optimizer.state_dict()
        apply_status_changes(*args)

    with mock.patch.object(
        plan.StepPlan, "_apply_status_changes", autospec=True, side_effect=save_and_apply
    ) as patched_method:
        optimizer.step()
    patched_method.assert_called_once()
    assert_identical(params, reference_params)
