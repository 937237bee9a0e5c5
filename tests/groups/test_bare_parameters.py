"""Bare parameters and groups, with and without `model=`, and `min_lr_mult`."""

import pytest
import torch
from torch import nn

import schuss

from support.cases import assert_identical, get_case, parametrize_cases, run_steps

over_matrix_optimizers = parametrize_cases(
    [get_case(name) for name in ("Muon", "NorMuon", "SOAP", "Shampoo")]
)


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 3))


def get_values_by_name(optimizer, key):
    groups = optimizer.param_groups
    return {name: group[key] for group in groups for name in group["param_names"]}


@parametrize_cases([get_case(name) for name in ("AdamW", "LAMB", "Muon", "SOAP")])
def test_bare_parameters_with_model_match_module(case):
    model = build_model()
    reference_model = build_model()
    optimizer = case.build(model.parameters(), model=model, layer_decay=0.5)
    run_steps(optimizer, case.build(reference_model, layer_decay=0.5))
    assert_identical(model.state_dict(), reference_model.state_dict())


def test_framework_groups_keep_weight_decay_and_gain_layer_decay():
    model = build_model()
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [dict(params=matrices, weight_decay=0.0), dict(params=vectors[:2], weight_decay=0.3)]
    optimizer = schuss.AdamW(groups, model=model, layer_decay=0.5)
    decays = {"0.weight": 0, "1.weight": 0, "3.weight": 0, "1.bias": 0.3, "2.weight": 0.3}
    assert get_values_by_name(optimizer, "weight_decay") == decays
    module_lr_mults = get_values_by_name(schuss.AdamW(model, layer_decay=0.5), "lr_mult")
    assert get_values_by_name(optimizer, "lr_mult") == {
        name: module_lr_mults[name] for name in decays
    }


def test_invalid_or_missing_model_raises():
    with pytest.raises(ValueError, match="do not belong to model="):
        schuss.AdamW(build_model().parameters(), model=build_model())
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        schuss.AdamW(build_model().parameters(), model="gpt2")
    with pytest.raises(ValueError, match="add model="):
        schuss.AdamW(build_model().parameters(), layer_decay=0.5)


@over_matrix_optimizers
def test_vectors_without_model_raise(case):
    with pytest.raises(ValueError, match=r"include vectors.*add model="):
        case.build(build_model().parameters())


@over_matrix_optimizers
def test_by_shape_gives_vectors_to_adamw_without_model(case):
    model = build_model()
    reference_model = build_model()
    groups = [{"params": list(layer.parameters()), "adamw": "by_shape"} for layer in model]
    optimizer = case.build(groups, adamw_lr=0.01, adamw_betas=(0.5, 0.6))
    reference = torch.optim.AdamW([reference_model[1].bias], 0.01, (0.5, 0.6), weight_decay=0.3)
    for _ in range(3):
        model[1].bias.grad = reference_model[1].bias.grad = torch.randn(6)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(model[1].bias, reference_model[1].bias)
    for group in optimizer.param_groups:
        assert {param.ndim for param in group["params"]} == {1 if group["adamw"] else 2}


def test_min_lr_mult_bounds_layer_decay():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(4)))
    optimizer = schuss.AdamW(model, layer_decay=0.5, min_lr_mult=0.3)
    assert sorted(get_values_by_name(optimizer, "lr_mult").values()) == [0.3, 0.3, 0.5, 1]
    groups = schuss.param_groups(model, 2.0, 0.0, layer_decay=0.5, min_lr_mult=0.3)
    assert sorted(group["lr"] for group in groups) == [0.6, 0.6, 1, 2]
    with pytest.raises(ValueError, match="min_lr_mult must be from 0 to 1"):
        schuss.AdamW(model, layer_decay=0.5, min_lr_mult=2)


@pytest.mark.parametrize("container", [set, frozenset])
@pytest.mark.parametrize("optimizer_class", [schuss.AdamW, schuss.Muon])
def test_set_of_parameters_raises(optimizer_class, container):
    model = build_model()
    with pytest.raises(TypeError, match=r"params is a set.*pass a list"):
        optimizer_class(container(model.parameters()), model=model)
