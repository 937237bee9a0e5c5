"""torch.optim continues from `export()` with the same updates, or one side raises."""

import warnings

import pytest
import torch

import schuss

from support.cases import (
    TORCH_CASES,
    assert_identical,
    clone_weights,
    get_params,
    make_weights,
    parametrize_cases,
    run_steps,
)
from support.peers import assert_same_updates, make_network, save_and_load


def make_torch_optimizer(optimizer):
    """Build torch's optimizer of the same algorithm, over the same groups of tensors."""
    groups = [{"params": group["params"]} for group in optimizer.param_groups]
    return getattr(torch.optim, optimizer.algorithm)(groups)


@parametrize_cases(TORCH_CASES)
def test_torch_continues_from_an_export_with_layer_decay(case):
    source = case.build(make_network(), layer_decay=None if case.name == "Rprop" else 0.5)
    run_steps(source)
    target = make_torch_optimizer(source)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        target.load_state_dict(save_and_load(source.export()))
    assert_same_updates(source, target, get_params(source), 1e-4)


@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw", "spectral_unclamped"])
def test_torch_continues_from_an_export_of_muon(adjust_lr_fn):
    source = schuss.Muon(make_weights((8, 32), (32, 8)), lr=0.02, adjust_lr_fn=adjust_lr_fn)
    run_steps(source)
    target = make_torch_optimizer(source)
    target.load_state_dict(save_and_load(source.export()))
    assert_same_updates(source, target, get_params(source), 0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("has_stepped", [False, True])
def test_export_keeps_the_initial_accumulator_of_a_parameter_without_state(has_stepped, dtype):
    params = make_weights((3,), (4,), dtype=dtype)
    source = schuss.Adagrad(params, lr=0.1, initial_accumulator_value=2.0)
    if has_stepped:
        params[0].grad = torch.ones_like(params[0])
        source.step()
    target = torch.optim.Adagrad(clone_weights(params))
    target.load_state_dict(save_and_load(source.export()))
    run_steps(source, target)
    torch.testing.assert_close(get_params(target), params)


def test_step_count_is_saved_as_a_cpu_tensor(backend):
    optimizer = schuss.Adam(make_weights((3,)), backend=backend)
    run_steps(optimizer)
    for checkpoint in (optimizer.export(), optimizer.state_dict()):
        assert_identical(checkpoint["state"][0]["step"], torch.tensor(3.0, device="cpu"))


@pytest.mark.parametrize("state_dtype", ["int8", "int4", "bfloat16"])
def test_export_dequantizes_and_warns_of_dropped_options(state_dtype):
    (param,) = make_weights((64, 64))
    groups = [{"params": [param], "lr_mult": 0.5}]
    optimizer = schuss.AdamW(groups, 0.1, state_dtype=state_dtype, ema_decay=0.9, max_grad_norm=1.0)
    schuss.Scheduler(optimizer, schuss.schedules.linear(10))
    run_steps(optimizer)
    with pytest.warns(schuss.SchussWarning, match="without max_grad_norm, ema_decay, state_dtype"):
        checkpoint = save_and_load(optimizer.export())
    state = optimizer.get_state(param)
    expected = {key: state[key] for key in ("step", "exp_avg", "exp_avg_sq")}
    assert_identical(checkpoint["state"][0], expected)
    (group,) = checkpoint["param_groups"]
    assert group["lr"] == group["initial_lr"] == 0.05
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("name", "options", "match"),
    [
        ("rprop", dict(layer_decay=0.5), "lr_mult=0.5"),
        ("adafactor", dict(layer_decay=0.5), "lr_mult=0.5"),
        ("adamw", dict(overrides={"role:head": {"algorithm": "lion"}}), "algorithm='lion'"),
        ("adamw", dict(cautious=True), "cautious=True"),
        ("sgd", dict(l2=0.1), "l2=0.1"),
        ("muon", {}, "algorithm='adamw'"),
        ("normuon", {}, "torch.optim has no NorMuon"),
        ("ademamix", {}, "torch.optim has no AdEMAMix"),
    ],
    ids=str,
)
def test_export_refuses_settings_that_torch_would_ignore(name, options, match):
    with pytest.raises(ValueError, match=match):
        schuss.create(name, make_network(), **options).export()


@pytest.mark.parametrize(
    ("shape", "options", "match"),
    [
        ((4, 4), dict(split=2), "split=2"),
        ((4, 4), dict(transposed=True), "transposed=True"),
        ((4, 4), dict(maximize=True), "maximize=True"),
        ((4, 4), dict(ns_coefficients="polar_express"), "ns_coefficients"),
        ((2, 4, 4), {}, "more than two dimensions"),
    ],
    ids=str,
)
def test_export_refuses_what_torch_muon_lacks(shape, options, match):
    with pytest.raises(ValueError, match=match):
        schuss.Muon(make_weights(shape), **options).export()


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Adagrad"])
def test_float16_run_is_exported_only_after_conversion_to_float32(name):
    model = make_network().half()
    source = schuss.create(name, model)
    run_steps(source, scale=1e-4)
    with pytest.raises(ValueError, match=r"float16 parameters.*model\.float\(\)"):
        source.export()
    model.float()
    target = make_torch_optimizer(source)
    target.load_state_dict(save_and_load(source.export()))
    assert_same_updates(source, target, get_params(source), 1e-3)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "RMSprop", "Adafactor"])
@pytest.mark.parametrize("options", [dict(layer_decay=0.5), dict(cautious=True)], ids=str)
def test_torch_cannot_step_from_a_state_dict_with_settings_that_it_ignores(name, options):
    model = make_network()
    source = schuss.create(name, model, weight_decay=0.1, **options)
    run_steps(source)
    checkpoint = save_and_load(source.state_dict())
    target = make_torch_optimizer(source)
    target.load_state_dict(checkpoint)
    with pytest.raises(TypeError):
        target.step()

    resumed = schuss.create(name, model, weight_decay=0.7)
    resumed.load_state_dict(save_and_load(source.state_dict()))
    assert_same_updates(resumed, source, get_params(source), 0)


def test_torch_continues_from_a_state_dict_without_such_settings():
    source = schuss.AdamW(make_network(), weight_decay=0.1)
    run_steps(source)
    target = make_torch_optimizer(source)
    target.load_state_dict(save_and_load(source.state_dict()))
    assert_same_updates(source, target, get_params(source), 1e-4)


@parametrize_cases(TORCH_CASES)
def test_torch_initializes_the_state_of_a_parameter_that_has_not_stepped(case):
    params = make_weights((3,), (3,))
    source = case.build(params)
    params[0].grad = torch.ones(3)
    source.step()
    source.load_state_dict(source.state_dict())
    target_params = clone_weights(params)
    target = getattr(torch.optim, case.name)(target_params, **case.hyperparameters)
    checkpoint = save_and_load(source.export())
    # torch's Adagrad creates its state in the constructor, and not in the first step.
    checkpoint["state"] = target.state_dict()["state"] | checkpoint["state"]
    target.load_state_dict(checkpoint)
    run_steps(source, target)
    torch.testing.assert_close(params[1], target_params[1])
