"""Validation of hyperparameters, and the error messages."""

import math
import warnings

import numpy as np
import pytest
import torch

import schuss

from support.cases import (
    STANDARD_CASES,
    assert_identical,
    assert_refused,
    clone_weights,
    make_weights,
    parametrize_cases,
    parametrize_optimizers,
    run_steps,
    take_snapshot,
)


@parametrize_optimizers
@pytest.mark.parametrize(
    "wrap", [torch.tensor, lambda x: torch.tensor([x]), np.float32, np.int64, int]
)
def test_lr_accepts_any_numeric_type(case, wrap):
    params = make_weights()
    reference_params = clone_weights(params)
    run_steps(case.build(params, lr=wrap(2.0)), case.build(reference_params, lr=2.0))
    assert_identical(params, reference_params)


@parametrize_cases(
    [case for case in STANDARD_CASES if case.name != "Rprop"]
)  # Rprop steps by at least step_sizes[0].
def test_zero_lr_leaves_weights_unchanged_from_the_first_step(case, backend):
    params = make_weights()
    before = clone_weights(params)
    run_steps(case.build(params, lr=0, backend=backend), steps=2)
    assert_identical(params, before)


def test_in_place_changes_to_hyperparameters_take_effect():
    params = make_weights()
    lr = torch.tensor(0.5)
    betas = [0.5, 0.5]
    optimizer = schuss.Adam(params, lr=lr, betas=betas)
    reference = schuss.Adam(clone_weights(params), lr=0.5, betas=(0.5, 0.5))
    run_steps(optimizer, reference, steps=1)
    lr.fill_(0.25)
    betas[1] = 0.75
    reference.param_groups[0].update(lr=0.25, betas=(0.5, 0.75))
    run_steps(optimizer, reference, steps=1)
    assert_identical(params, reference.param_groups[0]["params"])


INVALID_VALUES = [
    (dict(lr=-0.1), ValueError, r"lr must be in \[0, inf\)"),
    (dict(lr=math.nan), ValueError, "lr must be in"),
    (dict(lr=math.inf), ValueError, "lr must be in"),
    (dict(lr="1e-3"), TypeError, r"float\('1e-3'\).*YAML"),
    (dict(lr=torch.ones(2)), ValueError, "lr must be one number"),
    (dict(lr=True), TypeError, "lr must be a number"),
    (dict(l2=-1), ValueError, "l2 must be in"),
    (dict(max_grad_norm=-1), ValueError, "max_grad_norm must be in"),
    (dict(max_weight_norm=-1), ValueError, "max_weight_norm must be in"),
    (dict(ema_decay=1.5), ValueError, "ema_decay must be in"),
    (dict(cautious="false"), TypeError, "cautious must be True or False"),
    (dict(state_dtype=torch.float16), ValueError, "state_dtype must be one of"),
    (dict(rounding="stochastik"), ValueError, "did you mean 'stochastic'"),
]


@parametrize_optimizers
def test_invalid_value_is_rejected_by_constructor_add_param_group_and_step(case):
    optimizer = case.build(make_weights())
    run_steps(optimizer, steps=1)
    for invalid_values, error, match in INVALID_VALUES:
        with pytest.raises(error, match=match):
            case.build(make_weights(), **invalid_values)
        with pytest.raises(error, match=match):
            case.build([{"params": make_weights(), **invalid_values}])
        group = {"params": make_weights(), **invalid_values}
        assert_refused(
            optimizer, error, match, lambda group=group: optimizer.add_param_group(group)
        )
        valid_values = {key: optimizer.param_groups[0][key] for key in invalid_values}
        optimizer.param_groups[0].update(invalid_values)
        before = take_snapshot(optimizer)["weights"]
        with pytest.raises(error, match=match):
            optimizer.step()
        assert_identical(take_snapshot(optimizer)["weights"], before)
        optimizer.param_groups[0].update(valid_values)


@pytest.mark.parametrize(
    ("cls", "hyperparameters", "match"),
    [
        (schuss.Adam, dict(betas=(0.9, 1)), r"betas\[1\] must be in \[0, 1\)"),
        (schuss.LAMB, dict(betas=(1.0, 0.9)), r"betas\[0\]"),
        (schuss.AdamW, dict(betas=(0.9, 0.9, 0.9)), "betas must be 2 numbers"),
        (schuss.AdamW, dict(betas=0.9), "betas must be 2 numbers"),
        (schuss.AdamW, dict(betas=torch.tensor(0.9)), "betas must be 2 numbers"),
        (schuss.AdamW, dict(eps="1e-8"), "eps is the string"),
        (schuss.AdamW, dict(amsgrad="no"), "amsgrad must be True or False"),
        (schuss.AdamW, dict(capturable="yes"), "capturable must be True or False"),
        (schuss.SGD, dict(differentiable=True), "differentiable=True is not supported"),
        (schuss.SGD, dict(nesterov=True), "needs a momentum"),
        (schuss.SGD, dict(nesterov=True, momentum=0.9, dampening=0.1), "no dampening"),
        (schuss.Lion, dict(betas=(0.9, 1.01)), r"betas\[1\]"),
        (schuss.Lion, dict(lr=0, decoupled_weight_decay=True), "divides by"),
        (schuss.LARS, dict(lr=1, momentum=-0.1), "momentum"),
        (schuss.LARS, dict(lr=1, weight_decay=-0.1), "weight_decay"),
        (schuss.LARS, dict(lr=1, eta=-0.1), "eta"),
        (schuss.LARS, {}, "needs lr"),
        (schuss.Lion, dict(weight_deacy=0.1), "did you mean 'weight_decay'"),
        (schuss.Lion, dict(max_grad_nrom=0.1), "did you mean 'max_grad_norm'"),
        (schuss.Lion, dict(backend="lvm"), "did you mean 'llvm'"),
        (schuss.Lion, dict(layer_decay=0.9), "pass the module"),
        (schuss.classic.SGD, dict(clipnorm=-1), "clipnorm must be in"),
        (schuss.classic.SGD, dict(clipnorm=1, max_grad_norm=2), "only one"),
    ],
)
def test_errors_name_the_argument(cls, hyperparameters, match):
    with pytest.raises((TypeError, ValueError), match=match):
        cls(make_weights(), **hyperparameters)


def test_lars_needs_no_lr_if_every_group_has_one():
    params = make_weights()
    reference_params = clone_weights(params)
    run_steps(schuss.LARS([{"params": params, "lr": 2.0}]), schuss.LARS(reference_params, lr=2.0))
    assert_identical(params, reference_params)


def test_foreach_and_fused_have_no_effect():
    params = make_weights()
    reference_params = clone_weights(params)
    run_steps(schuss.AdamW(params, foreach=True, fused=True), schuss.AdamW(reference_params))
    assert_identical(params, reference_params)


@pytest.mark.parametrize(
    ("misspelled", "intended"),
    [
        ("weight_deacy", "weight_decay"),
        ("beta", "betas"),
        ("LR", "lr"),
        ("lr_multi", "lr_mult"),
        ("epz", "eps"),
    ],
)
def test_group_key_within_one_edit_of_a_known_key_is_rejected(misspelled, intended):
    with pytest.raises(ValueError, match=f"'{misspelled}'; did you mean '{intended}'"):
        schuss.AdamW([{"params": make_weights(), misspelled: 0.1}])


def test_custom_group_keys_are_preserved():
    custom_keys = dict(name="head", layer=3, id=7, lr_scale=1.0, wd=0, initial_lr=0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = schuss.AdamW([{"params": make_weights(), **custom_keys}])
        run_steps(optimizer)
    assert custom_keys.items() <= optimizer.param_groups[0].items()


@parametrize_optimizers
def test_nan_gradient_affects_only_its_own_weight(case, backend):
    (param,) = make_weights((40,))
    (other,) = make_weights((3,))
    param.grad = torch.ones(40)
    other.grad = torch.ones(3)
    param.grad[[3, 39]] = torch.nan
    optimizer = case.build([param, other], backend=backend)
    for _ in range(2 if case.name == "ADOPT" else 1):  # ADOPT's first step changes no weight.
        optimizer.step()
    assert param[[3, 39]].isnan().all()
    assert other.isfinite().all()


def test_closures_and_hooks_work_as_in_torch():
    (param,) = make_weights((3,))
    calls = []
    optimizer = schuss.SGD([param], lr=0.5)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        loss = param.square().sum()
        loss.backward()
        return loss

    expected = param.square().sum()
    with torch.no_grad():
        assert optimizer.step(closure) == expected
    assert calls == ["before", "closure", "after"]
    assert (param == 0).all()


@parametrize_optimizers
def test_added_group_uses_its_own_hyperparameters(case):
    first, second = make_weights((4,), (5,))
    optimizer = case.build([first])
    run_steps(optimizer)
    optimizer.add_param_group({"params": second, "lr": 0.3})
    (reference_param,) = clone_weights([second])
    reference = case.build([reference_param], lr=0.3)
    if "iterations" in reference.defaults:
        reference.param_groups[0]["iterations"] = 3
    second.grad = reference_param.grad = torch.randn(5)
    optimizer.step()
    reference.step()
    assert_identical(second, reference_param)


def test_momentum_and_amsgrad_can_be_enabled_later():
    for name, change in (
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {"momentum": 0.5}),
        ("Adam", {"amsgrad": True}),
    ):
        params = make_weights()
        optimizer = schuss.create(name, params, lr=0.1)
        run_steps(optimizer, steps=1)
        before = set(optimizer.state[params[0]])
        optimizer.param_groups[0].update(change)
        run_steps(optimizer, steps=1)
        (added_key,) = set(optimizer.state[params[0]]) - before
        assert optimizer.state[params[0]][added_key].abs().min() > 0


def test_lr_a_rounding_error_below_zero_is_treated_as_zero():
    optimizer = schuss.SGD(make_weights(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, end_factor=0.0, total_iters=10)
    for _ in range(12):
        run_steps(optimizer, steps=1)
        scheduler.step()
    assert optimizer.report().rows[0].lr == 0


def test_reused_groups_take_the_new_optimizers_options():
    groups = [{"params": make_weights()}]
    schuss.AdamW(groups)
    assert schuss.AdamW(groups, max_grad_norm=1.0).param_groups[0]["max_grad_norm"] == 1.0


@pytest.mark.parametrize(
    ("name", "expected_suffix"),
    [
        ("AdamW8bit", "use 'adamw' with state_dtype='int8'"),
        ("paged_adamw_8bit", "use 'adamw' with state_dtype='int8'. State is never paged"),
        ("adamw_torch_4bit", "use 'adamw' with state_dtype='int4'"),
        ("PagedLion32bit", "did you mean 'lion'?"),
        ("adamw_torch_fused", "did you mean 'adamw'?"),
        ("galore_adamw_8bit", "is called 'galore_adamw_8bit'"),
        ("AdaBelief", "is called 'AdaBelief'"),
    ],
)
def test_foreign_optimizer_name_gets_a_correct_hint_or_none(name, expected_suffix):
    with pytest.raises(ValueError, match="no optimizer among") as error:
        schuss.create(name, make_weights())
    assert str(error.value).endswith(expected_suffix)


def test_8bit_class_name_suggests_state_dtype():
    with pytest.raises(AttributeError, match="use 'AdamW' with state_dtype='int8'"):
        schuss.AdamW8bit(make_weights())


@pytest.mark.parametrize(
    ("cls", "key", "match"),
    [
        (schuss.Adafactor, "relative_step", "lr=0.01 gives"),
        (schuss.Adafactor, "scale_parameter", r"eps=\(None, 1.0\)"),
        (schuss.Adafactor, "clip_threshold", "called d here"),
        (schuss.AdamW, "relative_step", "no option 'relative_step'$"),
        (schuss.AdamW, "optim_bits", "state_dtype='int8'"),
    ],
)
def test_foreign_argument_error_names_the_remedy(cls, key, match):
    with pytest.raises(TypeError, match=match):
        cls(make_weights(), **{key: False})


def test_group_is_translated_when_added_or_loaded_but_not_in_a_step():
    translated_groups = []

    class HalfLifeSGD(schuss.SGD):
        @staticmethod
        def translate_group(group):
            translated_groups.append(group)
            if group.get("half_life") is None:
                return group
            return {**group, "momentum": 0.5 ** (1 / group["half_life"]), "half_life": None}

    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = HalfLifeSGD([{"params": [weight], "half_life": 1}], lr=0.1)
    assert optimizer.param_groups[0]["momentum"] == 0.5

    checkpoint = optimizer.state_dict()
    checkpoint["param_groups"][0]["half_life"] = 0.5
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["momentum"] == 0.25

    translated_groups.clear()
    weight.grad = torch.ones(3)
    optimizer.step()
    assert not translated_groups
