"""After a load each parameter has its saved hyperparameters, even if the groups differ."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import schuss

from support.cases import (
    assert_all_close,
    assert_identical,
    assert_refused,
    make_weights,
    run_steps,
)
from support.resuming import save_and_load

pytestmark = pytest.mark.filterwarnings("error:schuss", "ignore:torch.distributed is disabled")


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).double()


def train_models(*runs, steps=3):
    """Step all `runs` with equal gradients. A run is a model, then its optimizer and schedulers."""
    for _ in range(steps):
        for params in zip(*(model.parameters() for model, *_ in runs), strict=True):
            grad = torch.randn_like(params[0])
            for param in params:
                param.grad = grad.clone()
        for _, *steppers in runs:
            for stepper in steppers:
                stepper.step()


def make_two_lr_optimizer(model, optimizer_class=torch.optim.AdamW, **options):
    named = list(model.named_parameters())
    return optimizer_class(
        [{"params": named[:3], "lr": 0.01}, {"params": named[3:], "lr": 0.1}], **options
    )


SOURCE_BUILDERS = {
    "two rates": make_two_lr_optimizer,
    "a decay": lambda model: torch.optim.AdamW(model.named_parameters(), lr=0.1, weight_decay=0.3),
    "layer decay": lambda model: schuss.AdamW(model, lr=0.1, layer_decay=0.5),
    "overrides": lambda model: schuss.AdamW(
        model, lr=0.1, overrides={"role:head": {"betas": (0.1, 0.2)}}
    ),
    "an option": lambda model: schuss.AdamW(
        model, lr=0.1, overrides={"1.*": {"adaptive_clip": 0.01}}
    ),
    "an algorithm": lambda model: schuss.AdamW(
        model, lr=0.1, overrides={"1.*": {"algorithm": "lion"}}
    ),
    "one group": lambda model: schuss.AdamW(model.named_parameters(), lr=0.1, ema_decay=0.9),
}
TARGET_BUILDERS = {
    "defaults": schuss.AdamW,
    "other layers": lambda model: schuss.AdamW(model, lr=0.7, layer_decay=0.9, weight_decay=0.5),
    "other algorithm": lambda model: schuss.AdamW(model, overrides={"0.*": {"algorithm": "lamb"}}),
}


@pytest.mark.parametrize("is_live", [False, True], ids=["checkpoint", "load_from"])
@pytest.mark.parametrize("target_name", TARGET_BUILDERS)
@pytest.mark.parametrize("source_name", SOURCE_BUILDERS)
def test_run_continues_with_saved_hyperparameters_under_other_groups(
    source_name, target_name, is_live
):
    model = make_model()
    model_copy = make_model()
    source = SOURCE_BUILDERS[source_name](model)
    uninterrupted = SOURCE_BUILDERS[source_name](model_copy)
    train_models((model, source), (model_copy, uninterrupted))
    optimizer = TARGET_BUILDERS[target_name](model)
    if is_live:
        optimizer.load_from(source)
    else:
        optimizer.load_state_dict(save_and_load(source.state_dict()))
    names = [group["name"] for group in optimizer.param_groups]
    assert len(set(names)) == len(names)

    resumed = TARGET_BUILDERS[target_name](resumed_model := copy.deepcopy(model))
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    train_models((model, optimizer), (model_copy, uninterrupted), (resumed_model, resumed))
    assert_all_close(model.parameters(), model_copy.parameters())
    assert_identical(resumed_model.state_dict(), model.state_dict())


def test_load_reuses_group_dicts_if_no_regrouping_is_needed():
    model = make_model()
    groups = [{"params": layer.parameters(), "tag": index} for index, layer in enumerate(model)]
    optimizer = schuss.AdamW(groups)
    optimizer.load_from(torch.optim.AdamW(model.parameters(), lr=0.3))
    assert list(map(id, optimizer.param_groups)) == list(map(id, groups))
    assert [(group["tag"], group["lr"]) for group in groups] == [(0, 0.3), (1, 0.3), (2, 0.3)]


def test_regrouped_unnamed_parameters_resume_from_a_later_checkpoint():
    model = make_model()
    model_copy = make_model()
    first, second, *others = model.parameters()
    source = torch.optim.AdamW([{"params": [second], "lr": 0.1}, {"params": [*others, first]}])
    train_models((model, source))
    (optimizer := schuss.AdamW(model.parameters())).load_from(source)
    model_copy.load_state_dict(model.state_dict())
    (resumed := schuss.AdamW(model_copy.parameters())).load_state_dict(
        save_and_load(optimizer.state_dict())
    )
    train_models((model, optimizer), (model_copy, resumed))
    assert_identical(model_copy.state_dict(), model.state_dict())


def test_regrouping_keeps_state_dtype_of_each_parameter():
    model = make_model()
    optimizer = schuss.AdamW(model, overrides={"role:hidden": {"state_dtype": "bfloat16"}})
    train_models((model, source := make_two_lr_optimizer(model)))
    optimizer.load_from(source)
    bfloat16_names = [
        name for name, p in model.named_parameters() if optimizer.state[p]["exp_avg"].itemsize == 2
    ]
    assert bfloat16_names == ["1.weight"]


def test_parameters_missing_from_the_source_get_its_common_values():
    model = make_model()
    optimizer = schuss.Prodigy(model)
    train_models(
        (model, source := schuss.Prodigy(model[1:].parameters(), lr=0.5, max_grad_norm=2.0))
    )
    with pytest.warns(UserWarning, match="lacks 2 weights"):
        optimizer.load_from(source)
    actual = {(group["lr"], group["d"], group["max_grad_norm"]) for group in optimizer.param_groups}
    assert actual == {(0.5, source.param_groups[0]["d"], 2.0)}


@pytest.mark.parametrize(
    "is_scheduler_built_first", [False, True], ids=["built after", "built before"]
)
def test_schuss_scheduler_continues_from_loaded_lrs(is_scheduler_built_first):
    model = make_model()
    schedule = schuss.schedules.linear(4)
    optimizer = schuss.AdamW(model)
    scheduler = is_scheduler_built_first and schuss.Scheduler(optimizer, schedule)
    optimizer.load_from(make_two_lr_optimizer(model))
    train_models((model, optimizer, scheduler or schuss.Scheduler(optimizer, schedule)), steps=2)
    assert [row.lr for row in optimizer.report().rows] == pytest.approx([0.005, 0.05])


def test_regrouping_is_rejected_if_a_torch_scheduler_is_attached():
    source, optimizer = (schuss.AdamW(make_model(), layer_decay=decay) for decay in (0.5, None))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    saved = source.state_dict()
    assert_refused(
        optimizer, ValueError, "scheduler after loading", lambda: optimizer.load_state_dict(saved)
    )


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("muon", "split", 2), ("soap", "merge_dims", True), ("lars", "nesterov", True)],
)
def test_disabled_hyperparameter_is_loaded(name, key, value):
    source = schuss.create(name, make_weights((4, 4)), lr=0.1)
    target = schuss.create(name, make_weights((4, 4)), lr=0.1, **{key: value})
    target.load_state_dict(save_and_load(source.state_dict()))
    assert not target.param_groups[0][key]


def test_adam_loads_decoupled_weight_decay_from_adamw():
    run_steps(source := schuss.AdamW(make_weights(), weight_decay=0.1))
    (target := schuss.Adam(make_weights())).load_state_dict(source.state_dict())
    assert target.param_groups[0]["decoupled_weight_decay"] is True


def transfer_distributed_checkpoint(model, source, model_copy, target, directory, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    saved, loaded = (
        dict(zip("mo", get_state_dict(*pair, options=options), strict=True))
        for pair in ((model, source), (model_copy, target))
    )
    dcp.save(saved, checkpoint_id=directory)
    dcp.load(loaded, checkpoint_id=directory)
    set_state_dict(
        model_copy,
        target,
        model_state_dict=loaded["m"],
        optim_state_dict=loaded["o"],
        options=options,
    )


@pytest.mark.parametrize("flat", [False, True])
def test_distributed_checkpoint_restores_values_missing_from_the_template(flat, tmp_path):
    model = make_model()
    model_copy = make_model()
    options = dict(split=2, adaptive_clip=0.1, cautious_decay=True)
    source = schuss.Muon(model, 0.1, ema_decay=0.9, adamw_betas=(0.1, 0.2), **options)
    # torch refuses a flattened one that has a key which the new optimizer was not given.
    target = schuss.Muon(model_copy, ema_decay=0.5, **options if flat else {})
    train_models((model, source))
    model[0].bias.grad = None
    source.step()  # its average now counts more steps than it has taken
    source.zero_grad()
    transfer_distributed_checkpoint(model, source, model_copy, target, tmp_path, flat)
    train_models((model, source), (model_copy, target))
    assert_identical(
        dict(target.averaged_state_dict(model_copy)), dict(source.averaged_state_dict(model))
    )


@pytest.mark.parametrize("flat", [False, True])
def test_distributed_checkpoint_with_more_groups_is_rejected(flat, tmp_path):
    model = make_model()
    model_copy = make_model()
    source = schuss.AdamW(model, layer_decay=0.5)
    target = schuss.AdamW(model_copy)
    with pytest.raises(ValueError, match="distributed checkpoint has other groups"):
        transfer_distributed_checkpoint(model, source, model_copy, target, tmp_path, flat)


def test_stored_groups_can_be_copied_directly_into_param_groups():
    """As ZeroRedundancyOptimizer and Lightning's BackboneFinetuning do."""
    model = make_model()
    model_copy = make_model()
    source = schuss.Muon(model, lr=0.1, adamw_betas=(0.1, 0.2))
    target = schuss.Muon(model_copy)
    for live, saved in zip(target.param_groups, source.state_dict()["param_groups"], strict=True):
        live.update(saved, params=live["params"])
    train_models((model, source), (model_copy, target))
    assert_identical(model_copy.state_dict(), model.state_dict())
