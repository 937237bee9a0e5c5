"""Programs that would train with the wrong learning rate, or not at all, without any sign of it."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import schuss

from support.cases import assert_refused


def make_model():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def run_backward(model, loss_factor=1.0):
    model.zero_grad()
    (loss_factor * model(torch.ones(3, 4)).square().sum()).backward()


def run_training_steps(model, optimizer, step_count):
    for _ in range(step_count):
        run_backward(model)
        optimizer.step()
        optimizer.zero_grad()


def make_mmengine_groups(model, lr, lr_mult):
    """Return the groups of mmengine's `custom_keys={"0": {"lr_mult": lr_mult}}`."""
    custom_keys = {"lr": lr * lr_mult, "lr_mult": lr_mult}
    groups = [{"params": [param], **custom_keys} for param in model[0].parameters()]
    return groups + [{"params": [param]} for param in model[1].parameters()]


@pytest.mark.parametrize("passes_model", [False, True])
@pytest.mark.parametrize("lr_mult", [0.0, 0.1, 3.0])
def test_mmengine_lr_mult_is_applied_once(lr_mult, passes_model):
    model = make_model()
    reference = copy.deepcopy(model)
    options = {"model": model} if passes_model else {}
    optimizer = schuss.SGD(make_mmengine_groups(model, 0.02, lr_mult), lr=0.02, **options)
    torch_optimizer = torch.optim.SGD(make_mmengine_groups(reference, 0.02, lr_mult), lr=0.02)
    run_training_steps(model, optimizer, 3)
    run_training_steps(reference, torch_optimizer, 3)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("key", ["lr_mult", "lr_scale"])
def test_lr_that_may_include_its_factor_is_rejected(key):
    model = make_model()
    group = {"params": list(model[0].parameters()), "lr": 0.002, key: 0.1}
    message = f"{key}=0.1 and lr=0.002.*applied twice"
    with pytest.raises(ValueError, match=message):
        schuss.SGD([group, {"params": model[1].parameters()}], lr=0.02)
    optimizer = schuss.SGD(model[1].parameters(), lr=0.02)
    assert_refused(optimizer, ValueError, message, lambda: optimizer.add_param_group(group))


def test_lr_mult_multiplies_any_other_lr():
    model = make_model()
    optimizer = schuss.SGD(make_mmengine_groups(model, 0.5, 0.1), lr=0.02)
    assert optimizer.report().rows[0].lr == pytest.approx(0.5 * 0.1 * 0.1)
    optimizer = schuss.SGD(model, lr=0.02, overrides={"0.*": {"lr": 0.002, "lr_mult": 0.1}})
    assert optimizer.report().rows[-1].lr == pytest.approx(0.002 * 0.1)


MODEL_CHANGES = {
    "new head": lambda model: model.register_module("1", nn.Linear(4, 3)),
    "head with other names": lambda model: model.register_module("1", make_model()),
    "extra layer": lambda model: model.append(nn.Linear(2, 2)),
    "weight_norm": lambda model: nn.utils.parametrizations.weight_norm(model[1]),
    "assigned state": lambda model: model.load_state_dict(make_model().state_dict(), assign=True),
}


@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_model_change_after_construction_fails_at_first_step(change):
    model = make_model()
    optimizer = schuss.AdamW(model)
    MODEL_CHANGES[change](model)
    run_backward(model)
    for _ in range(3):
        assert_refused(optimizer, RuntimeError, r"never be updated: '[012]\..*add_param_group")


@pytest.mark.parametrize(
    ("change", "steps_until_error"), [("new head", 2), ("assigned state", 1), ("extra layer", 7)]
)
def test_model_change_during_training_fails(change, steps_until_error):
    model = make_model()
    optimizer = schuss.AdamW(model)
    run_training_steps(model, optimizer, 9)
    MODEL_CHANGES[change](model)
    with pytest.raises(RuntimeError, match="never be updated"):
        run_training_steps(model, optimizer, steps_until_error)


def test_replaced_head_trains_after_add_param_group():
    model = make_model()
    optimizer = schuss.AdamW(model)
    model[1] = nn.Linear(4, 3)
    initial_weight = model[1].weight.detach().clone()
    optimizer.add_param_group({"params": model[1].parameters()})
    run_training_steps(model, optimizer, 4)
    assert (model[1].weight != initial_weight).all()


def test_replacement_that_reuses_the_id_of_a_freed_parameter_is_rejected():
    model = make_model()
    optimizer = schuss.AdamW(model[0].parameters(), model=model)
    # Moving a parameter of the other layer gives the same id under a new name, deterministically.
    moved = model[1].weight
    model[1] = nn.Linear(4, 3).requires_grad_(False)
    moved.data = torch.ones(4, 4)
    model[0].weight = moved
    with pytest.raises(RuntimeError, match=r"never be updated: '0\.weight'"):
        run_training_steps(model, optimizer, 1)


def test_optimizer_for_a_subset_rejects_only_replacements():
    model = make_model()
    optimizer = schuss.AdamW(model[0].parameters(), model=model)
    model[1] = nn.Linear(4, 3)  # left to another optimizer
    run_training_steps(model, optimizer, 3)
    model[0].weight = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(RuntimeError, match=r"never be updated: '0\.weight'"):
        run_training_steps(model, optimizer, 1)


def test_two_optimizers_of_one_module_may_each_add_their_replaced_layer():
    model = make_model()
    optimizers = [schuss.AdamW(layer.parameters(), model=model) for layer in model]
    for index, optimizer in enumerate(optimizers):
        model[index] = nn.Linear(model[index].in_features, model[index].out_features)
        optimizer.add_param_group({"params": model[index].parameters()})
    for optimizer in optimizers:
        run_training_steps(model, optimizer, 3)
    model[0].weight = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(RuntimeError, match=r"never be updated: '0\.weight'"):
        run_training_steps(model, optimizers[0], 1)


def test_steady_steps_do_not_walk_the_module():
    model = make_model()
    optimizer = schuss.AdamW(model)
    run_training_steps(model, optimizer, 16)
    run_backward(model)
    with mock.patch.object(model, "named_parameters") as named_parameters:
        for _ in range(15):
            optimizer.step()
    named_parameters.assert_not_called()


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "spike_clip": 2.0}], ids=str)
@pytest.mark.parametrize("capturable", [False, True])
def test_hundredth_consecutive_overflow_under_grad_scaler_fails(capturable, options):
    model = make_model()
    optimizer = schuss.AdamW(model, capturable=capturable, **options)
    optimizer = pickle.loads(pickle.dumps(optimizer)) if options else optimizer
    params = [param for group in optimizer.param_groups for param in group["params"]]
    scaler = torch.amp.GradScaler(params[0].device.type, backoff_factor=0.99)

    def run_steps(step_count, loss_factor):
        for _ in range(step_count):
            optimizer.zero_grad()
            scaler.scale(loss_factor * params[0].sum() + params[1].sum()).backward()
            bool(optimizer._step_supports_amp_scaling)  # as in Lightning, which must not count
            scaler.step(optimizer)
            scaler.update()

    for _ in range(2):
        run_steps(1, 1.0)
        run_steps(99, math.nan)
    with pytest.raises(RuntimeError, match=r"10\d steps in a row \(parameter '0\.weight'\)"):
        run_steps(1 if params[0].is_cpu else 5, math.nan)  # a GPU reports a few steps late


@pytest.mark.filterwarnings("ignore:schuss. the gradient of")
def test_hundredth_consecutive_skip_by_spike_clip_fails():
    model = make_model()
    optimizer = schuss.AdamW(model, spike_clip=2.0)

    def run_steps(step_count, non_finite_param):
        for _ in range(step_count):
            run_backward(model)
            non_finite_param.grad.fill_(math.nan)
            optimizer.step()

    run_steps(99, model[0].weight)
    run_steps(99, model[1].weight)
    run_steps(99, model[0].weight)
    with pytest.raises(RuntimeError, match=r"'0\.weight' was not finite in 100 steps in a row"):
        run_steps(1 if model[0].weight.is_cpu else 5, model[0].weight)


def test_replaced_head_fails_under_backward_and_step():
    model = make_model()
    optimizer = schuss.AdamW(model)
    model[1] = nn.Linear(4, 3)
    with pytest.raises(RuntimeError, match=r"never be updated: '1\.weight', '1\.bias'"):
        schuss.backward_and_step(optimizer, model(torch.ones(3, 4)).sum())


@pytest.mark.filterwarnings("ignore:schuss. the gradient of")
def test_hundredth_consecutive_skip_fails_under_backward_and_step():
    model = make_model()
    optimizer = schuss.AdamW(model, spike_clip=2.0)

    def run_steps(step_count):
        for _ in range(step_count):
            schuss.backward_and_step(optimizer, math.nan * model[0].bias.sum())

    run_steps(99)
    with pytest.raises(RuntimeError, match=r"'0\.bias' was not finite in 100 steps in a row"):
        run_steps(1 if model[0].bias.is_cpu else 5)
