"""`base_width`: one configuration for every size of a model."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn

import schuss
from benchmarks.studies import activations

from support.cases import (
    CLASSES_BY_ALGORITHM,
    assert_identical,
    make_optimizer_class,
    run_steps,
    set_train_mode,
)
from support.resuming import save_and_load

# For each parameter of `make_model`: whether its outputs and its inputs scale with the width.
SCALES_WITH_WIDTH = {
    "0.weight": (True, False),
    "0.bias": (True, False),
    "1.weight": (True, True),
    "1.bias": (True, False),
    "2.weight": (False, True),
    "2.bias": (False, False),
}
ELEMENTWISE = {
    "SGD": dict(momentum=0.9),
    "Adam": dict(eps=0.1),
    "AdamW": dict(eps=0.1),
    "Adamax": dict(eps=0.1),
    "NAdam": dict(eps=0.1),
    "RAdam": dict(eps=0.1),
    "RMSprop": dict(eps=0.1, centered=True),
    "Adagrad": dict(eps=0.1, initial_accumulator_value=0.5),
    "AdEMAMix": dict(eps=0.1),
    "ADOPT": dict(eps=0.5),
    "Adan": dict(eps=0.1),
    "StableAdamW": dict(eps=0.1),
    "ScheduleFreeAdamW": dict(eps=0.1),
    "Lion": {},
    "CAME": {},
}
SUPPORTS_BASE_WIDTH = {*ELEMENTWISE, "SparseAdam", "Muon", "NorMuon"}


def make_model(width=16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, width), nn.Linear(width, width), nn.Linear(width, 3))
    nn.init.zeros_(model[2].weight)
    return model


def get_group_values(optimizer, *keys):
    """Return the values of `keys` by parameter name. "effective_lr" is `lr * lr_mult`."""
    return {
        name: tuple((group | {"effective_lr": group["lr"] * group["lr_mult"]})[key] for key in keys)
        for group in optimizer.param_groups
        for name in group["param_names"]
    }


def test_adamw_gets_the_published_factors_and_no_weight_changes():
    model = make_model()
    before = copy.deepcopy(model.state_dict())
    optimizer = schuss.AdamW(model, lr=1.0, weight_decay=1.0, eps=1.0, base_width=4)
    assert get_group_values(optimizer, "effective_lr", "weight_decay", "eps") == {
        "0.weight": (1, 1, 1 / 4),
        "0.bias": (1, 0, 1 / 4),
        "1.weight": (1 / 4, 4, 1 / 4),
        "1.bias": (1, 0, 1 / 4),
        "2.weight": (1 / 4, 4, 1),
        "2.bias": (1, 0, 1),
    }
    assert {group["lr"] for group in optimizer.param_groups} == {1.0}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@pytest.mark.parametrize(
    ("scale", "factor"),
    [(None, 1), ("original", 1), ("spectral_unclamped", 1), ("match_rms_adamw", 1 / 2)],
)
def test_muon_lr_factor_matches_adjust_lr_fn_and_adamw_groups_use_adam_factors(name, scale, factor):
    options = dict(lr=1.0, weight_decay=1.0, adamw_lr=0.5, adjust_lr_fn=scale, base_width=4)
    actual = get_group_values(
        schuss.create(name, make_model(), **options), "effective_lr", "weight_decay"
    )
    assert [actual[f"{index}.weight"] for index in range(3)] == [
        (0.5, 1),
        (factor, 1 / factor),
        (0.125, 4),
    ]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_scaled_weights_and_gradients_give_a_scaled_trajectory(name):
    """A hyperparameter with a wrong factor, or with none, would show here."""
    options = ELEMENTWISE[name] | dict(lr=0.05, weight_decay=0.3, l1=0.05, l2=0.2)
    base = make_model().double()
    wide = make_model().double()
    optimizers = [
        set_train_mode(schuss.create(name, model, base_width=width, **options))
        for model, width in ((base, 16), (wide, 4))
    ]
    pairs = list(zip(base.parameters(), wide.parameters(), SCALES_WITH_WIDTH.values(), strict=True))
    for _, param, (_, inputs) in pairs:
        param.data /= 4**inputs
    for step in range(12):
        for base_param, wide_param, (outputs, _) in pairs:
            base_param.grad = torch.randn_like(base_param)
            wide_param.grad = base_param.grad / 4**outputs
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 0.05 * (step > 5)  # RAdam begins as SGD
            optimizer.step()
    for base_param, wide_param, (_, inputs) in pairs:
        torch.testing.assert_close(wide_param * 4**inputs, base_param)


@pytest.mark.parametrize("name", sorted(CLASSES_BY_ALGORITHM.keys() - SUPPORTS_BASE_WIDTH))
def test_optimizer_without_width_factors_rejects_base_width(name):
    with pytest.raises(ValueError, match="base_width has no rule for"):
        CLASSES_BY_ALGORITHM[name](make_model(), lr=0.1, base_width=4)


def test_width_factors_are_not_inherited_by_a_new_rule():
    class Renamed(schuss.Lion):
        pass

    class Changed(schuss.Lion):
        rule = staticmethod(schuss.Lion.rule)

    assert get_group_values(Renamed(make_model(), lr=1.0, base_width=4), "effective_lr")[
        "1.weight"
    ] == (0.25,)
    with pytest.raises(ValueError, match="no rule for Changed"):
        Changed(make_model(), base_width=4)


def test_custom_rule_can_define_width_factors():
    optimizer_class = make_optimizer_class(lambda w, g, *, lr: schuss.Update(lr * g.sign()), lr=1.0)
    optimizer_class.width_factors = staticmethod(lambda group, outputs, inputs: {"lr": 1 / inputs})
    assert get_group_values(optimizer_class(make_model(), base_width=4), "effective_lr")[
        "2.weight"
    ] == (0.25,)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(base_width=0), ValueError, "at least 1"),
        (dict(base_width=4.5), TypeError, "must be an integer"),
        (dict(base_width=True), TypeError, "must be an integer"),
        (dict(base_width=4, eps="small"), TypeError, "eps"),
        (dict(base_width=4, overrides={"1.*": {"weight_decay": -1}}), ValueError, "-1"),
    ],
)
def test_invalid_values_are_named_in_the_error(options, error, message):
    with pytest.raises(error, match=message):
        schuss.AdamW(make_model(), **options)


def test_base_width_requires_a_module_with_a_known_width():
    with pytest.raises(ValueError, match="base_width needs the model"):
        schuss.AdamW(make_model().parameters(), base_width=4)
    with pytest.raises(ValueError, match="cannot find the width of LayerNorm"):
        schuss.AdamW(nn.LayerNorm(8), base_width=4)


def test_steps_at_the_base_width_are_unscaled():
    scaled = make_model()
    reference = make_model()
    for pair in zip(scaled.parameters(), reference.parameters(), strict=True):
        pair[0].grad = pair[1].grad = torch.randn_like(pair[0])
    schuss.AdamW(scaled, base_width=16).step()
    schuss.AdamW(reference).step()
    assert_identical(scaled.state_dict(), reference.state_dict())


def test_factors_compose_with_layer_decay_and_overrides_from_json():
    config = """{"lr": 1.0, "layer_decay": 0.5, "overrides": {"role:head": {"lr_mult": 3}}}"""
    model = make_model()
    unscaled = get_group_values(schuss.create("adamw", model, **json.loads(config)), "effective_lr")
    options = json.loads(config) | {"base_width": 4, "model": model}
    actual = get_group_values(schuss.create("adamw", model.parameters(), **options), "effective_lr")
    assert actual == {
        name: (unscaled[name][0] / 4 ** SCALES_WITH_WIDTH[name][1],) for name in SCALES_WITH_WIDTH
    }


def test_added_group_is_scaled():
    model = make_model()
    optimizer = schuss.AdamW(model[0].parameters(), lr=1.0, model=model, base_width=4)
    optimizer.add_param_group({"params": model[1:].parameters(), "weight_decay": 1.0})
    assert get_group_values(optimizer, "effective_lr", "weight_decay")["1.weight"] == (0.25, 4)
    count = len(optimizer.param_groups)
    with pytest.raises(ValueError, match="do not belong to the module"):
        optimizer.add_param_group({"params": [torch.ones(16, 16, requires_grad=True)]})
    assert len(optimizer.param_groups) == count


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: schuss.Scheduler(optimizer, schuss.schedules.linear(10)),
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, eta_min=1e-4),
    ],
)
def test_schedulers_preserve_the_factors(schedule):
    optimizer = schuss.AdamW(make_model(), base_width=4)
    scheduler = schedule(optimizer)
    for _ in range(3):
        run_steps(optimizer, steps=1)
        scheduler.step()
    actual = get_group_values(optimizer, "effective_lr")
    assert actual["0.weight"][0] == 4 * actual["1.weight"][0] != 1e-3


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
@pytest.mark.parametrize("resumed_width", [4, 8, None])
def test_a_checkpoint_is_not_scaled_twice_and_keeps_its_factors(name, resumed_width):
    model = make_model()
    first = schuss.create(name, model, base_width=4)
    run_steps(first, steps=2)
    resumed_model = copy.deepcopy(model)
    nn.init.zeros_(resumed_model[2].weight)
    second = schuss.create(name, resumed_model, base_width=resumed_width)
    resumed_model.load_state_dict(model.state_dict())
    second.load_state_dict(save_and_load(first.state_dict()))
    assert get_group_values(second, "effective_lr", "weight_decay", "eps") == get_group_values(
        first, "effective_lr", "weight_decay", "eps"
    )
    assert second.report().widths == (4, 16)
    for pair in zip(model.parameters(), resumed_model.parameters(), strict=True):
        pair[0].grad = pair[1].grad = torch.randn_like(pair[0])
    first.step()
    second.step()
    assert_identical(resumed_model.state_dict(), model.state_dict())


def test_the_report_shows_the_factors():
    model = make_model()
    report = schuss.AdamW(model, base_width=4).report()
    (hidden,) = (row for row in report.rows if row.roles == ("hidden",))
    assert hidden.width_factors == {"lr": 0.25, "weight_decay": 4, "eps": 0.25}
    assert "from width 4 to 16" in str(report)
    assert "lr × 0.25, weight_decay × 4, eps × 0.25" in str(report)
    assert "width" not in str(schuss.AdamW(make_model()).report())


def test_a_compiled_model_gets_the_same_groups():
    model = make_model()
    optimizers = [schuss.Muon(module, base_width=4) for module in (model, torch.compile(model))]
    assert get_group_values(optimizers[0], "effective_lr", "eps") == get_group_values(
        optimizers[1], "effective_lr", "eps"
    )


@pytest.mark.parametrize(
    ("model_options", "message"),
    [
        (dict(zero_head=False), "lm_head.weight should start at zero"),
        (dict(shrinks=False), "hidden matrices must start at 0.5 times"),
        (dict(tied=True, divides=False), "divide its logits by 4"),
    ],
)
def test_wrong_initialization_is_named_in_a_warning(model_options, message):
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=message):
        run_steps(
            schuss.AdamW(activations.build_llama(128, **model_options), base_width=32), steps=1
        )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run_steps(schuss.AdamW(activations.build_llama(128), base_width=32), steps=1)
        run_steps(schuss.AdamW(activations.build_llama(128, tied=True), base_width=32), steps=1)
        run_steps(
            schuss.AdamW(activations.build_llama(32, **model_options), base_width=32), steps=1
        )


def test_a_tied_head_must_not_start_at_zero():
    model = activations.build_llama(64, tied=True)
    nn.init.zeros_(model.lm_head.weight)
    with pytest.warns(UserWarning, match="for base_width") as caught:
        run_steps(schuss.AdamW(model, base_width=32), steps=1)
    assert "must not start at zero" in str(caught[0].message)


@pytest.mark.filterwarnings("error")
def test_initialization_is_not_checked_after_a_load():
    first = schuss.AdamW(model := make_model(), lr=1.0, base_width=4)
    run_steps(first, steps=2)
    resumed = schuss.AdamW(model, base_width=4)
    resumed.load_state_dict(first.state_dict())
    run_steps(resumed, steps=1)
    with pytest.raises(UserWarning, match="should start at zero"):
        run_steps(schuss.AdamW(model, base_width=4), steps=1)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_proxy_model_is_equivalent_to_its_width(name):
    with torch.device("meta"):
        proxy_model = make_model(4)
    from_model, from_width = (
        schuss.create(name, make_model(), base_width=base_width) for base_width in (proxy_model, 4)
    )
    keys = "effective_lr", "weight_decay", "eps"
    assert get_group_values(from_model, *keys) == get_group_values(from_width, *keys)
    assert from_model.report().widths == (4, 16)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_reused_groups_are_not_scaled_twice(name):
    model = make_model()
    keys = ("effective_lr", "weight_decay", "eps")
    first = schuss.create(name, model, base_width=4)
    expected = get_group_values(first, *keys)
    groups = [dict(group) for group in first.param_groups]
    assert (
        get_group_values(schuss.create(name, groups, model=model, base_width=4), *keys) == expected
    )
    second = schuss.create(name, groups[:1], model=model, base_width=4)
    for group in groups[1:]:
        second.add_param_group(group)
    assert get_group_values(second, *keys) == expected


def test_copied_optimizer_rejects_a_group_that_it_cannot_scale():
    model = make_model()
    optimizer = schuss.AdamW(model[0].parameters(), model=model, base_width=4)
    model, optimizer = copy.deepcopy((model, optimizer))
    with pytest.raises(ValueError, match="base_width is not restored"):
        optimizer.add_param_group({"params": model[1].parameters()})


def test_copied_muon_rejects_a_group_whose_roles_are_unknown():
    model = make_model()
    optimizer = schuss.Muon(model[:2].parameters(), model=model)
    model, optimizer = copy.deepcopy((model, optimizer))
    with pytest.raises(ValueError, match="cannot tell embeddings and the head"):
        optimizer.add_param_group({"params": [model[2].weight]})


@pytest.mark.slow
@pytest.mark.parametrize("name", activations.OPTIMIZERS)
@pytest.mark.parametrize("build", [activations.build_transformer, activations.build_llama])
def test_activation_changes_are_equal_at_16_times_the_width(build, name):
    options = activations.OPTIMIZERS[name]
    assert activations.compute_change_spread(build, name, base_width=32, **options).max() < 2
    assert activations.compute_change_spread(build, name, (32, 512), **options).max() > 4
