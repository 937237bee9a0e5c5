"""Which weights the matrix optimizers assign to AdamW, and with which learning rate."""

import copy
import pickle

import pytest
import torch
from torch import nn

import schuss

from support.cases import assert_all_close, assert_identical, assert_refused, get_params, run_steps
from support.resuming import save_and_load


class Orthogonal(schuss.MatrixOptimizer):
    limits = {"ns_steps": "[0, 9]"}

    @staticmethod
    def rule(w, g, *, lr, weight_decay, ns_steps):
        return schuss.Update(lr * schuss.orthogonalize(g, steps=ns_steps), decay=lr * weight_decay)

    def __init__(self, params, lr=1e-3, weight_decay=0.1, **options):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, ns_steps=5), **options)


MATRIX_OPTIMIZERS = [schuss.Muon, schuss.NorMuon, schuss.SOAP, schuss.Shampoo, Orthogonal]
pytestmark = pytest.mark.parametrize("cls", MATRIX_OPTIMIZERS)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def reload_optimizer(optimizer):
    reloaded = type(optimizer)(make_model(), lr=0.3, adamw_lr=0.2)
    reloaded.load_state_dict(save_and_load(optimizer.state_dict()))
    return reloaded


parametrize_round_trips = pytest.mark.parametrize(
    "round_trip",
    [
        lambda optimizer: optimizer,
        reload_optimizer,
        copy.deepcopy,
        lambda optimizer: pickle.loads(pickle.dumps(optimizer)),
    ],
    ids=["built", "loaded", "copied", "pickled"],
)


def get_learning_rates(optimizer):
    """Return each parameter's learning rate by name, as `report()` shows it."""
    rows = zip(optimizer.param_groups, optimizer.report().rows, strict=True)
    return {name: row.lr for group, row in rows for name in group["param_names"]}


def expect_learning_rates(matrix_lr, adamw_lr):
    return pytest.approx(
        dict.fromkeys(dict(make_model().named_parameters()), adamw_lr) | {"1.weight": matrix_lr}
    )


@pytest.mark.parametrize("lr", [1e-4, 0.02])
def test_adamw_weights_use_a_fixed_multiple_of_lr(cls, lr):
    model = make_model().double()
    reference_model = make_model().double()
    ratio = 1 / 8 if issubclass(cls, schuss.Muon) else 1
    optimizer = cls(model, lr=lr, weight_decay=0.0, adamw_betas=(0.5, 0.6), adamw_eps=0.1)
    assert get_learning_rates(optimizer) == expect_learning_rates(lr, lr * ratio)
    reference = torch.optim.AdamW(reference_model.parameters(), lr * ratio, (0.5, 0.6), 0.1, 0.0)
    for _ in range(3):
        for param, reference_param in zip(
            model.parameters(), reference_model.parameters(), strict=True
        ):
            param.grad = reference_param.grad = torch.randn_like(param)
        optimizer.step()
        reference.step()
    assert_all_close(
        *(
            [*module[0].parameters(), module[1].bias, module[2].weight]
            for module in (model, reference_model)
        )
    )
    assert not torch.allclose(model[1].weight, reference_model[1].weight, rtol=0, atol=lr / 100)


def test_match_rms_adamw_gives_all_weights_the_same_lr(cls):
    options = dict(adjust_lr_fn="match_rms_adamw") if issubclass(cls, schuss.Muon) else {}
    assert get_learning_rates(cls(make_model(), lr=0.01, **options)) == expect_learning_rates(
        0.01, 0.01
    )


def test_warmup_from_zero_lr_keeps_the_ratio_or_is_rejected(cls):
    with pytest.raises(ValueError, match="Pass the peak lr"):
        cls(make_model(), lr=0, adamw_lr=3e-4)
    optimizer = cls(make_model(), lr=0)
    for group in optimizer.param_groups:
        group["lr"] = 0.02
    assert get_learning_rates(optimizer) == get_learning_rates(cls(make_model(), lr=0.02))


@pytest.mark.parametrize("options", [{}, {"adamw_lr": 0.003}], ids=str)
@pytest.mark.parametrize(
    "group_values", [{}, {"lr": 0.05}, {"lr_mult": 2, "betas": (0.1, 0.2)}], ids=str
)
def test_all_spellings_of_an_adamw_group_are_equivalent(cls, options, group_values):
    spellings = {"adamw": True}, {"use_muon": False}, {"algorithm": "adamw"}, {"algorithm": "AdamW"}
    optimizers = [
        cls([{"params": make_model().parameters(), **spelling, **group_values}], lr=0.2, **options)
        for spelling in spellings
    ]
    run_steps(*optimizers)
    assert_identical(
        [get_params(optimizer) for optimizer in optimizers], [get_params(optimizers[0])] * 4
    )
    assert not torch.equal(get_params(optimizers[0])[0], make_model()[0].weight)


def test_explicit_lr_is_scaled_for_adamw_only_if_it_covers_a_matrix(cls):
    ratio = cls.adamw_ratio(cls(make_model()).defaults)
    model = make_model()
    as_group = cls([{"params": model.parameters(), "lr": 0.4}], model=model)
    assert get_learning_rates(as_group) == expect_learning_rates(0.4, 0.4 * ratio)
    patterns = {"*": {"lr": 0.4}, "2.*": {"lr": 0.001}}
    actual = get_learning_rates(cls(model, overrides=patterns))
    assert (actual["1.weight"], actual["1.bias"], actual["2.bias"]) == (0.4, 0.4 * ratio, 0.001)


def test_added_group_is_split_by_the_roles_in_the_module(cls, recwarn):
    model = make_model()
    optimizer = cls(model[0].parameters(), lr=0.1, adamw_lr=0.01, model=model)
    optimizer.add_param_group({"params": model[1:].parameters()})
    assert get_learning_rates(optimizer) == expect_learning_rates(0.1, 0.01)
    assert not recwarn


def test_defaults_and_group_dicts_can_be_reused(cls):
    first = cls(make_model(), lr=0.1, adamw_lr=0.01)
    assert get_learning_rates(cls(make_model(), **first.defaults)) == get_learning_rates(first)
    groups = [{"params": list(make_model().named_parameters()), "adamw": True}]
    once, twice = (get_learning_rates(cls(groups, lr=0.1, adamw_lr=0.01)) for _ in range(2))
    assert once == twice == expect_learning_rates(0.01, 0.01)


@parametrize_round_trips
@pytest.mark.parametrize(
    ("edit", "match"),
    [
        ({"adamw_lr": 0.05}, "change lr or lr_mult"),
        ({"adamw_betas": (0.1, 0.2)}, "change betas"),
        ({"adamw_eps": 0.3}, "change eps"),
        ({"adamw": False}, "contradicts"),
    ],
    ids=str,
)
def test_edit_that_would_be_ignored_is_rejected(cls, round_trip, edit, match):
    run_steps(optimizer := round_trip(cls(make_model(), lr=0.1, adamw_lr=0.01)), steps=1)
    optimizer.param_groups[-1].update(edit)
    assert_refused(optimizer, ValueError, match)


@parametrize_round_trips
def test_betas_and_eps_can_be_changed_later(cls, round_trip):
    edited = round_trip(cls(make_model(), lr=0.1))
    built = cls(make_model(), lr=0.1, adamw_betas=(0.1, 0.2), adamw_eps=0.3)
    for group in (group for group in edited.param_groups if group["adamw"]):
        group.update(betas=(0.1, 0.2), eps=0.3)
    run_steps(edited, built)
    assert_identical(get_params(edited), get_params(built))


def test_adamw_weights_keep_their_lr_when_only_matrices_are_loaded(cls):
    model = make_model()
    optimizer = cls(model, adamw_lr=3e-4)
    with pytest.warns(UserWarning, match="lacks 5 weights"):
        optimizer.load_from(cls([model[1].weight], lr=0.02))
    assert get_learning_rates(optimizer) == expect_learning_rates(0.02, 3e-4)


def test_a_checkpoint_of_bare_parameters_in_one_group_loads_and_resumes(cls):
    params = list(make_model().parameters())
    supports_vectors = cls in (schuss.SOAP, schuss.Shampoo)
    run_steps(optimizer := cls([{"params": params, "adamw": not supports_vectors}], lr=0.1))
    for _ in range(2):  # The second load uses the groups that the first one produced.
        reference_model = make_model()
        for param, value in zip(reference_model.parameters(), params, strict=True):
            param.detach().copy_(value)
        resumed = cls([{"params": reference_model.parameters(), "adamw": "by_shape"}])
        resumed.load_state_dict(save_and_load(optimizer.state_dict()))
        for param, reference_param in zip(params, reference_model.parameters(), strict=True):
            param.grad = reference_param.grad = torch.randn_like(param)
        optimizer.step()
        resumed.step()
        assert_identical(list(reference_model.parameters()), params)
        optimizer = resumed
        params = list(reference_model.parameters())


def test_module_without_hidden_matrix_raises_and_the_remedy_works(cls, recwarn):
    model = make_model()[:2]
    optimizer = cls(model, overrides={"0.weight": {"adamw": False}})
    assert [group["param_names"] for group in optimizer.param_groups if not group["adamw"]] == [
        ["0.weight"]
    ]
    assert not recwarn
    with pytest.raises(ValueError, match=r"no hidden matrix.*Use schuss\.AdamW"):
        cls(model)


def test_lazy_module_trains_like_a_materialized_one(cls):
    lazy = nn.Sequential(*(nn.LazyLinear(4) for _ in range(3)))
    materialized = make_model()
    lazy_optimizer = cls(lazy, lr=0.1)
    reference = cls(materialized, lr=0.1)
    assert [row.elements for row in lazy_optimizer.report().rows] == [0] * len(
        reference.param_groups
    )
    lazy.load_state_dict(materialized.state_dict())
    run_steps(lazy_optimizer, reference)
    assert_all_close(lazy.parameters(), materialized.parameters())
    if cls is schuss.Muon:
        norm = nn.LazyBatchNorm1d()
        optimizer = cls(norm.parameters())
        norm(torch.randn(3, 4)).sum().backward()
        assert_refused(optimizer, ValueError, "Muon is for matrices")


@pytest.mark.parametrize("marker", [{"adamw": True}, {"use_muon": False}], ids=str)
def test_betas_and_eps_take_effect_in_an_adamw_group(cls, marker):
    model = make_model().double()
    reference_model = make_model().double()
    hyperparameters = dict(lr=0.1, betas=(0.5, 0.6), eps=0.1, weight_decay=0.2)
    run_steps(
        cls([{"params": model.parameters(), **hyperparameters, **marker}]),
        torch.optim.AdamW(reference_model.parameters(), **hyperparameters),
    )
    assert_all_close(model.parameters(), reference_model.parameters())


@pytest.mark.parametrize(
    "overrides", [{"0.weight": {"adamw": False}}, {"1.weight": {"adamw": True}}], ids=str
)
def test_load_restores_the_assignment_of_weights_to_adamw(cls, overrides):
    model = make_model()
    reference_model = make_model()
    run_steps(saved := cls(model, lr=0.1, overrides=overrides))
    reference_model.load_state_dict(model.state_dict())
    resumed = cls(reference_model, lr=0.1)
    damaged = copy.deepcopy(saved.state_dict())
    damaged["state"][0] = 5
    assert_refused(resumed, ValueError, "not a dict", lambda: resumed.load_state_dict(damaged))
    resumed.load_state_dict(saved.state_dict())
    for param, reference_param in zip(
        model.parameters(), reference_model.parameters(), strict=True
    ):
        param.grad = reference_param.grad = torch.randn_like(param)
    saved.step()
    resumed.step()
    assert_identical(reference_model.state_dict(), model.state_dict())


@pytest.mark.parametrize("invalid_value", [torch.ones(3), [True], "yes", 7], ids=repr)
def test_checkpoint_with_invalid_adamw_flag_is_rejected(cls, invalid_value):
    run_steps(optimizer := cls(make_model()))
    saved = copy.deepcopy(optimizer.state_dict())
    for group in saved["param_groups"]:
        group["adamw"] = invalid_value
    message = "checkpoint, adamw must be True or False"
    assert_refused(optimizer, TypeError, message, lambda: optimizer.load_state_dict(saved))


def test_state_is_readable_under_values_that_only_a_step_rejects(cls):
    run_steps(optimizer := cls([weight := torch.randn(4, 4, requires_grad=True)]))
    before = optimizer.get_state(weight)
    saved = copy.deepcopy(optimizer.state_dict())
    key = "ns_steps" if "ns_steps" in optimizer.defaults else "precondition_frequency"
    saved["param_groups"][0][key] = 12.5
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.get_state(weight), before)
    assert_refused(optimizer, ValueError, f"{key} must be (a whole number|in)")
