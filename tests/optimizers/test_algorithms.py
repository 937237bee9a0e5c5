"""A rule for each group, and `register`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import schuss
from schuss.optimizers import OPTIMIZERS_BY_NAME

from support.cases import (
    CLASSES_BY_ALGORITHM,
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    get_params,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.resuming import save_and_load
from support.rules import Factored

GROUP_ALGORITHMS = [
    optimizer_class.algorithm
    for optimizer_class in OPTIMIZERS_BY_NAME.values()
    if not optimizer_class.implicit_average
]


@pytest.mark.slow
@pytest.mark.parametrize("default_algorithm", ["RMSprop", "Muon"])
@pytest.mark.parametrize("group_algorithm", GROUP_ALGORITHMS)
def test_group_matches_its_algorithm_with_that_algorithms_defaults(
    default_algorithm, group_algorithm
):
    params = make_weights((6, 6), (6, 6), dtype=torch.float64)
    reference_params = clone_weights(params)
    common_options = dict(lr=0.07, weight_decay=0.2, l2=0.1)
    group_values = (
        get_case(group_algorithm).hyperparameters if group_algorithm == default_algorithm else {}
    )
    has_weight_decay = (
        "weight_decay" in CLASSES_BY_ALGORITHM[group_algorithm].declaration.hyperparameter_names
    )
    group_values = group_values | ({"weight_decay": 0.3} if has_weight_decay else {})

    def build_optimizer(params):
        keys = {"algorithm": group_algorithm, "lr": 0.07} | (
            {"weight_decay": 0.3} if has_weight_decay else {}
        )
        return get_case(default_algorithm).build(
            [{"params": params[:1]}, {"params": params[1:], **keys}], **common_options
        )

    mixed = build_optimizer(params)
    reference_options = group_values | {"lr": 0.07, "l2": 0.1}
    reference_options |= (
        {"betas": (0.9, 0.95)} if (default_algorithm, group_algorithm) == ("Muon", "AdamW") else {}
    )  # adamw_betas
    references = (
        get_case(default_algorithm).build(reference_params[:1], **common_options),
        schuss.create(group_algorithm, reference_params[1:], **reference_options),
    )
    for step in range(3):
        run_steps(mixed, steps=1, seed=step)
        for param, reference_param, optimizer in zip(
            params, reference_params, references, strict=True
        ):
            reference_param.grad = param.grad
            optimizer.step()
    assert_identical(params, reference_params)
    resumed = build_optimizer(clone_weights(params))
    resumed.load_state_dict(save_and_load(mixed.state_dict()))
    copied = pickle.loads(pickle.dumps(mixed))
    run_steps(mixed, resumed, copied)
    assert_identical([take_snapshot(resumed), take_snapshot(copied)], [take_snapshot(mixed)] * 2)


def test_the_global_norm_and_maximize_span_all_algorithms(backend):
    params = make_weights((4,), (4,), dtype=torch.float64)
    before = clone_weights(params)
    groups = [
        {"params": params[:1]},
        {"params": params[1:], "algorithm": "lars", "trust_ratio": False},
    ]
    optimizer = schuss.SGD(groups, lr=1.0, max_grad_norm=1.0, maximize=True, backend=backend)
    params[0].grad, params[1].grad = (torch.full_like(params[0], n) for n in (1.5, 2.0))
    optimizer.step()
    assert_all_close(params, [before[0] + 0.3, before[1] + 0.4])


def test_overrides_choose_an_algorithm_and_its_hyperparameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = schuss.Lion(
        model, weight_decay=0.1, overrides={"1.*": {"algorithm": "lamb", "eps": 0.5}}
    )
    run_steps(optimizer)
    actual = {
        group["param_names"][0]: (
            group["betas"],
            group.get("eps"),
            group.get("trust_ratio"),
            group["weight_decay"],
        )
        for group in optimizer.param_groups
    }
    assert actual["0.weight"] == ((0.9, 0.99), None, None, 0.1)
    assert actual["1.weight"] == ((0.9, 0.999), 0.5, True, 0.1)
    assert actual["1.bias"] == ((0.9, 0.999), 0.5, False, 0.0)
    assert "exp_avg_sq" in optimizer.state[model[1].bias].keys() - optimizer.state[model[0].bias]


@pytest.mark.parametrize(
    ("default_algorithm", "group_algorithm", "inherited"),
    [
        (dict(name="adamw"), dict(algorithm="adagrad"), 0),
        (dict(name="adamw"), dict(algorithm="adam"), 0),
        (dict(name="adamw"), dict(algorithm="rprop"), 0),
        (dict(name="adamw"), dict(algorithm="adam", decoupled_weight_decay=True), 0.2),
        (dict(name="adamw"), dict(algorithm="lion"), 0.2),
        (dict(name="adamw"), dict(algorithm="adagrad", weight_decay=0.3), 0.3),
        (dict(name="schedulefreeadamw"), dict(algorithm="adagrad"), 0),
        (dict(name="sgd"), dict(algorithm="adagrad"), 0.2),
        (dict(name="sgd"), dict(algorithm="adamw"), 0.01),
        (dict(name="adam", decoupled_weight_decay=True), dict(algorithm="adamw"), 0.2),
    ],
    ids=str,
)
def test_weight_decay_is_inherited_only_if_coupling_matches(
    default_algorithm, group_algorithm, inherited
):
    optimizer = schuss.create(
        params=[{"params": make_weights(), **group_algorithm}],
        weight_decay=0.2,
        **default_algorithm,
    )
    assert optimizer.param_groups[0]["weight_decay"] == inherited


def test_unused_embedding_rows_are_unchanged_under_adagrad():
    model = nn.ModuleDict({"emb": nn.Embedding(9, 4), "out": nn.Linear(4, 1)})
    optimizer = schuss.AdamW(model, overrides={"emb.*": {"algorithm": "adagrad", "lr": 0.1}})
    before = model["emb"].weight.detach().clone()
    model["out"](model["emb"](torch.tensor([0]))).backward()
    optimizer.step()
    assert (model["emb"].weight == before).all(1).tolist() == [False] + [True] * 8


@pytest.mark.parametrize(
    ("group", "match"),
    [
        (dict(algorithm="loin"), "no algorithm is called 'loin'; did you mean 'lion'"),
        (dict(algorithm="rprop", weight_decay=0.1), "would ignore weight_decay"),
        (dict(algorithm="muon"), "Muon is for matrices"),
        (dict(algorithm="lion", betas=(0.9, 2)), r"betas\[1\]"),
        (dict(algorithm="schedulefreeadamw"), "needs its eval"),
    ],
)
def test_group_invalid_for_its_algorithm_is_rejected(group, match):
    optimizer = schuss.AdamW(make_weights())
    assert_refused(
        optimizer,
        ValueError,
        match,
        lambda: optimizer.add_param_group({"params": make_weights()} | group),
    )


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("before", "after"),
    [(None, "rprop"), (None, "prodigy"), (None, "schedulefreeadamw"), ("lion", None)],
)
def test_changing_a_groups_algorithm_is_rejected_until_reverted(before, after, steps):
    def build_optimizer(params):
        groups = [{"params": params[:1]}, {"params": params[1:], "algorithm": before}]
        return schuss.SGD(groups, lr=0.1, weight_decay=0.1)

    params = make_weights((4, 4), (4, 4))
    edited = build_optimizer(params)
    reference = build_optimizer(clone_weights(params))
    run_steps(edited, reference, steps=steps)
    for param in params:
        param.grad = torch.ones_like(param)
    edited.param_groups[1]["algorithm"] = after
    for optimizer in (edited, copy.deepcopy(edited)):
        assert_refused(optimizer, ValueError, "group 1: .* the algorithm (SGD|Lion), but")
    edited.param_groups[1]["algorithm"] = before
    run_steps(edited, reference)
    assert_identical(params, get_params(reference))


def test_groups_keep_their_own_algorithms_through_a_skipped_step_and_an_added_group():
    first, second, third = make_weights((4, 4), (4, 4), (4, 4))
    groups = [{"params": [first], "algorithm": "lion"}, {"params": [second]}]
    optimizer = schuss.SGD(groups, lr=0.1, skip_nonfinite=True)
    first.grad = torch.full_like(first, torch.nan)
    with pytest.warns(UserWarning, match="skipped a step"):
        optimizer.step()
    optimizer.add_param_group({"params": [third]})
    optimizer = copy.deepcopy(optimizer)
    for param in get_params(optimizer):
        param.grad = torch.full_like(param, 3.0)
    optimizer.step()
    assert_all_close(get_params(optimizer), [first - 0.1, second - 0.3, third - 0.3])


def test_algorithm_label_in_a_release_1_checkpoint_selects_no_rule():
    params = make_weights()
    run_steps(old := schuss.AdamW(params))
    saved = copy.deepcopy(old.state_dict())
    record = dict(format=1, algorithm="AdamW", skipped_steps=0, skipped_in_a_row=0)
    saved["param_groups"][0] |= {"algorithm": "lion", "schuss": record}  # with no "follows"
    (new := schuss.AdamW(clone_weights(params))).load_state_dict(saved)
    assert new.param_groups[0]["algorithm_label"] == "lion"
    run_steps(old, new)
    assert_identical(params, get_params(new))


def test_registered_rule_is_found_by_name_and_required_by_its_checkpoint():
    assert schuss.register(Factored) is schuss.register(Factored) is Factored
    assert type(schuss.create("factored", make_weights((3, 3)))) is Factored
    params = make_weights((3, 3))
    run_steps(optimizer := schuss.SGD([{"params": params, "algorithm": "Factored"}]))
    assert "rows" in optimizer.state[params[0]]
    with pytest.raises(ValueError, match="would ignore weight_decay"):
        schuss.AdamW([{"params": params, "algorithm": "Factored", "weight_decay": 0.1}])
    saved = optimizer.state_dict()
    target = schuss.SGD(params)
    del OPTIMIZERS_BY_NAME["factored"]
    assert_refused(
        target,
        ValueError,
        "checkpoint, no algorithm is called 'Factored'",
        lambda: target.load_state_dict(saved),
    )


def test_register_rejects_a_duplicate_name_and_a_class_without_rule():
    with pytest.raises(ValueError, match="is taken"):
        schuss.register(type("Lion", (Factored,), {}))
    with pytest.raises(TypeError, match="that has a rule"):
        schuss.register(torch.optim.SGD)


@pytest.mark.parametrize("group_algorithm", ["Muon", "NorMuon"])
@pytest.mark.parametrize("default_algorithm", ["AdamW", "Muon"])
def test_muon_group_reads_the_weight_layout_from_the_module(default_algorithm, group_algorithm):
    layers = torch.nn.Linear(2, 8), torch.nn.Conv1d(8, 16, 3), torch.nn.ConvTranspose1d(16, 4, 3)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(4, 2)).double()
    reference_model = copy.deepcopy(model)
    hyperparameters = dict(lr=0.02, weight_decay=0)
    group_values = {
        "algorithm": group_algorithm,
        "momentum": 0.5,
        "ns_coefficients": "polar_express",
    }
    optimizer = schuss.create(
        default_algorithm,
        model,
        **hyperparameters,
        overrides={"1.weight": group_values, "2.weight": group_values},
    )
    reference = schuss.create(
        group_algorithm,
        reference_model,
        **hyperparameters,
        momentum=0.5,
        ns_coefficients="polar_express",
    )
    for param, reference_param in zip(
        model.parameters(), reference_model.parameters(), strict=True
    ):
        param.grad = reference_param.grad = torch.randn_like(param)
    optimizer.step()
    reference.step()
    assert_identical(
        *(
            [module[index].weight.detach() for index in (1, 2)]
            for module in (model, reference_model)
        )
    )


def test_loading_adam_into_adamw_keeps_the_decay_of_other_algorithms():
    def build_optimizer(optimizer_class):
        return optimizer_class(
            [{"params": make_weights(), "algorithm": "nadam"}, {"params": make_weights()}]
        )

    run_steps(saved := build_optimizer(schuss.Adam))
    (optimizer := build_optimizer(schuss.AdamW)).load_state_dict(saved.state_dict())
    assert [group["decoupled_weight_decay"] for group in optimizer.param_groups] == [False, True]
