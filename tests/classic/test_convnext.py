"""The ConvNeXt fine-tuning interface, against recorded results of the original."""

import json
import logging
from pathlib import Path

import pytest
import torch
from torch import nn

from schuss import classic
from schuss.classic import LayerDecayValueAssigner, get_parameter_groups
from schuss.schedules import Scheduler, constant

REFERENCE = json.loads((Path(__file__).parents[1] / "data/classic_reference.json").read_text())


def build_convnext():
    model = nn.Module()
    model.downsample_layers = nn.ModuleList(nn.Conv2d(2, 2, 1) for _ in range(2))
    model.stages = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    model.stages[0][0].gamma = nn.Parameter(torch.ones(1, 1, 1, 2))
    model.head = nn.Linear(2, 2)
    return model


def build_layer_groups(model):
    assigner = LayerDecayValueAssigner([0.125, 0.25, 0.5, 1.0], depths=[1, 1])
    return get_parameter_groups(model, 0.05, (), assigner.get_layer_id, assigner.get_scale)


@pytest.mark.parametrize("case", REFERENCE["convnext"], ids=lambda case: case["layer_decay_type"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_layer_ids_match_the_original(case, prefix):
    assigner = LayerDecayValueAssigner(range(14), case["depths"], case["layer_decay_type"])
    actual = {name: assigner.get_layer_id(prefix + name) for name in case["layer_ids"]}
    assert actual == case["layer_ids"]


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_groups_are_ordered_by_first_appearance(wrap):
    actual = [
        (group["name"], len(group["params"]), group["weight_decay"], group["lr_scale"])
        for group in build_layer_groups(wrap(build_convnext()))
    ]
    assert actual == [
        ("layer_1_decay", 2, 0.05, 0.25),
        ("layer_1_no_decay", 3, 0.0, 0.25),
        ("layer_2_decay", 2, 0.05, 0.5),
        ("layer_2_no_decay", 2, 0.0, 0.5),
        ("layer_3_decay", 1, 0.05, 1.0),
        ("layer_3_no_decay", 1, 0.0, 1.0),
    ]


@pytest.mark.parametrize("skip_list", ["head.weight", {"head.weight"}])
def test_frozen_parameters_are_omitted_and_skip_list_has_no_decay(skip_list):
    model = build_convnext()
    model.downsample_layers.requires_grad_(False)
    decay, no_decay = get_parameter_groups(model, skip_list=skip_list)
    assert (decay["name"], decay["weight_decay"], decay["lr_scale"]) == ("decay", 1e-5, 1.0)
    assert set(decay["params"]) == {stage[0].weight for stage in model.stages}
    assert len(no_decay["params"]) == 5


@pytest.mark.parametrize("layer_decay_type", ["single", "group"])
@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("stem.0.weight", "downsample_layers.0.0.weight"),
        ("module.stem.weight", "downsample_layers.0.0.weight"),
        ("stages.2.downsample.1.weight", "downsample_layers.2.1.weight"),
        ("stages.2.blocks.7.conv_dw.weight", "stages.2.7.dwconv.weight"),
    ],
)
def test_timm_names_get_original_layer_ids(name, original, layer_decay_type):
    assigner = LayerDecayValueAssigner(range(38), layer_decay_type=layer_decay_type)
    assert assigner.get_layer_id(name) == assigner.get_layer_id(original)


def build_model(*names):
    return nn.ModuleDict({name: nn.Sequential(nn.Sequential(nn.Linear(2, 2))) for name in names})


def test_stem_gets_lowest_lr_scale():
    model = build_model("stem", "stages", "head")
    scales = {
        param: group["lr_scale"] for group in build_layer_groups(model) for param in group["params"]
    }
    assert [scales[submodule[0][0].weight] for submodule in model.values()] == [0.25, 0.25, 1.0]


def test_linear_probe_is_accepted():
    model = build_convnext().requires_grad_(False)
    model.head.requires_grad_(True)
    assert [group["name"] for group in build_layer_groups(model)] == [
        "layer_3_decay",
        "layer_3_no_decay",
    ]


def test_group_names_are_logged_not_printed(caplog, capsys):
    with caplog.at_level(logging.INFO):
        build_layer_groups(build_convnext())
    assert "layer_3_decay: head.weight" in caplog.text
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: Scheduler(optimizer, constant()),
        lambda optimizer: classic.NoneSchedule(optimizer, 1.0),
    ],
)
def test_schuss_schedulers_apply_lr_scale(schedule):
    optimizer = torch.optim.SGD(build_layer_groups(build_convnext()), lr=1.0)
    schedule(optimizer).step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.25, 0.5, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: LayerDecayValueAssigner([1.0] * 37), "38 values are needed, not 37"),
        (lambda: LayerDecayValueAssigner([1.0] * 13, layer_decay_type="group"), "14 values"),
        (lambda: LayerDecayValueAssigner([1.0] * 38, layer_decay_type="singel"), "'singel'"),
        (lambda: classic.get_num_layer_for_convnext_single("stages.0.2.w", [2, 2]), "outside"),
        (lambda: classic.get_num_layer_for_convnext("stages.4.0.w"), "outside"),
        (
            lambda: get_parameter_groups(build_convnext(), get_layer_scale=float),
            "needs get_num_layer",
        ),
        (lambda: build_layer_groups(nn.Sequential(build_convnext())), "every parameter in layer 3"),
        (
            lambda: build_layer_groups(build_model("stem", "blocks", "head")),
            "every parameter in layer 3",
        ),
        (lambda: build_layer_groups(build_model("patch_embed", "stages")), "rate of the head"),
        (lambda: build_layer_groups(build_model("downsamples", "stages")), "rate of the head"),
        (lambda: classic.get_num_layer_for_convnext("stages.0.layers.1.w"), "rate of the head"),
    ],
)
def test_invalid_argument_raises(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
