"""torch loads a distributed checkpoint into a template state dict and drops all other keys."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import schuss

from support.cases import assert_identical, assert_refused, get_case
from support.shards import build_model, gather_weights, set_gradients, take_steps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build_run(name="AdamW", dtype=torch.float32, **options):
    model = build_model(2, dtype, width=4, hidden=6)
    return model, get_case(name).build(model, **options)


def build_trained_run(*args, **options):
    pair = build_run(*args, **options)
    take_steps(*pair, range(2))
    return pair


def save_checkpoint(model, optimizer, directory, **options):
    saved = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(**options))
    dcp.save({"optimizer": saved}, checkpoint_id=directory)


def load_checkpoint(model, optimizer, directory, **options):
    options = StateDictOptions(**options)
    template = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(template, checkpoint_id=directory)
    set_optimizer_state_dict(model, optimizer, template["optimizer"], options=options)


def assert_runs_continue_identically(first, second):
    second[0].load_state_dict(first[0].state_dict())
    for model, optimizer in (first, second):
        take_steps(model.requires_grad_(), optimizer, [7, 8])
    assert_identical(gather_weights(second[0]), gather_weights(first[0]))


@pytest.mark.parametrize("name", ["AdamW", "SGD", "SOAP"])
def test_a_fresh_state_dict_is_refused_as_a_template_and_the_remedy_works(name, tmp_path):
    first = build_trained_run(name, ema_decay=0.5)
    (model, optimizer) = build_run(name, ema_decay=0.5)
    dcp.save({"optimizer": first[1]}, checkpoint_id=tmp_path)

    def load_into_optimizer():
        dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path)

    assert_refused(
        optimizer, ValueError, r"saved with \[.*'ema'.*set_state\(p\)", load_into_optimizer
    )
    for param in model.parameters():
        optimizer.set_state(param)
    load_into_optimizer()
    assert_identical(optimizer.state_dict()["state"], first[1].state_dict()["state"])
    assert_runs_continue_identically(first, (model, optimizer))


def test_loading_is_refused_if_gradients_prevent_state_initialization(tmp_path):
    save_checkpoint(*build_trained_run(), tmp_path)
    model, optimizer = build_run()
    set_gradients(model, 0)
    assert_refused(
        optimizer, ValueError, "set_state", lambda: load_checkpoint(model, optimizer, tmp_path)
    )


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("has_state", [False, True])
def test_loading_into_a_frozen_trained_layer_is_refused(has_state, flatten, tmp_path):
    options = dict(flatten_optimizer_state_dict=flatten)
    first = build_trained_run()
    first[0][1].up.requires_grad_(False)
    save_checkpoint(*first, tmp_path, **options)
    model, optimizer = build_trained_run() if has_state else build_run()
    model[1].up.requires_grad_(False)
    with pytest.raises(ValueError, match=r"'1.up.weight' was saved with.*requires_grad to True"):
        load_checkpoint(model, optimizer, tmp_path, **options)

    second = build_run()
    load_checkpoint(*second, tmp_path, **options)
    assert_runs_continue_identically(first, second)


def test_loading_a_full_state_dict_into_a_frozen_layer_is_refused():
    options = StateDictOptions(full_state_dict=True)
    full = get_optimizer_state_dict(*build_trained_run(), options=options)
    (model, optimizer) = build_run()
    model[0].norm.requires_grad_(False)
    with pytest.raises(ValueError, match="requires_grad to True"):
        set_optimizer_state_dict(model, optimizer, full, options=options)


def test_a_layer_that_was_never_trained_may_be_frozen(tmp_path):
    first = build_run()
    second = build_run()
    take_steps(*first, range(2), without=["1.up.weight", "1.up.bias"])
    save_checkpoint(*first, tmp_path)
    second[0][1].up.requires_grad_(False)
    load_checkpoint(*second, tmp_path)
    assert_runs_continue_identically(first, second)


def test_a_flattened_load_into_a_parameter_without_state_is_refused(tmp_path):
    save_checkpoint(*build_trained_run(), tmp_path, flatten_optimizer_state_dict=True)
    second = build_run()
    take_steps(*second, [0], without=["0.gate.bias"])
    with pytest.raises(ValueError, match=r"'0.gate.bias' was saved with.*set_state"):
        load_checkpoint(*second, tmp_path, flatten_optimizer_state_dict=True)


@pytest.mark.parametrize(
    ("options", "key"),
    [(dict(rounding="compensated"), "weight_residual"), (dict(spike_clip=2.0), "spike_norm")],
)
def test_loading_the_state_of_a_disabled_option_is_refused(options, key, tmp_path):
    save_checkpoint(*build_trained_run(dtype=torch.bfloat16, **options), tmp_path)
    with pytest.raises(ValueError, match=f"{key}.*the options that it was saved with"):
        load_checkpoint(*build_run(dtype=torch.bfloat16), tmp_path)


def test_state_deleted_from_a_checkpoint_is_reset():
    first = build_trained_run()
    (model, optimizer) = build_run()
    saved = first[1].state_dict()
    del saved["state"][0]
    optimizer.load_state_dict(saved)
    assert len(optimizer.state) == len(first[1].state) - 1
    optimizer.load_state_dict(saved | {"state": {}})
    assert not optimizer.state

    named = get_optimizer_state_dict(*first)
    del named["state"]["0.up.weight"]
    set_optimizer_state_dict(model, optimizer, named, options=StateDictOptions(strict=False))
    assert optimizer.state.keys() == {*model.parameters()} - {model[0].up.weight}


def test_a_checkpoint_that_torch_has_converted_to_one_file_keeps_its_state(tmp_path):
    first = build_trained_run()
    second = build_run()
    dcp.save({"optimizer": first[1]}, checkpoint_id=tmp_path / "checkpoint")
    dcp_to_torch_save(tmp_path / "checkpoint", tmp_path / "file.pt")
    second[1].load_state_dict(torch.load(tmp_path / "file.pt")["optimizer"])
    assert_runs_continue_identically(first, second)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("group_index", range(3))
@pytest.mark.parametrize("name", ["Prodigy", "AdamW"])
def test_a_checkpoint_with_an_empty_group_resumes(name, group_index, named, tmp_path):
    def build_grouped_run():
        model = build_model(2, width=4, hidden=6)
        groups = [
            {"params": [*(block.named_parameters(f"{n}") if named else block.parameters())]}
            for n, block in enumerate(model)
        ]
        groups.insert(group_index, {"params": []} | ({"param_names": []} if named else {}))
        return model, schuss.create(name, groups, max_grad_norm=50.0)

    first = build_grouped_run()
    second = build_grouped_run()
    take_steps(*first, [0] * 6)
    set_gradients(first[0], 0)
    first[0][0].up.weight.grad[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="skipped"):
        first[1].step()
    save_checkpoint(*first, tmp_path)
    load_checkpoint(*second, tmp_path)
    assert second[1].skipped_steps == 1
    assert [len(group["params"]) for group in second[1].param_groups].index(0) == group_index
    assert_runs_continue_identically(first, second)
