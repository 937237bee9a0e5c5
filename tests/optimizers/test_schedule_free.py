"""Schedule-Free's modes, and weights that change behind its back."""

import copy
import gc
import pickle

import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import schuss

from support.cases import (
    assert_all_close,
    assert_identical,
    assert_refused,
    run_steps,
    take_snapshot,
)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def trained(steps=3, lr=0.01):
    model = network()
    optimizer = schuss.ScheduleFreeAdamW(model.parameters(), lr=lr)
    optimizer.train()
    run_steps(optimizer, steps=steps)
    return model, optimizer


def values(model):
    return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("lr", [0.1, 0.0], ids=["plain", "warm-up from 0"])
def test_a_program_that_never_calls_train_fails_at_its_first_step(lr):
    optimizer = schuss.ScheduleFreeAdamW(model := network(), lr=lr)
    model(torch.randn(3, 4)).sum().backward()
    assert_refused(optimizer, RuntimeError, r"train\(\).*eval\(\)")


def test_a_checkpoint_in_training_mode_needs_no_call():
    model, optimizer = trained()
    resumed = schuss.ScheduleFreeAdamW(copy.deepcopy(model).parameters())
    resumed.load_state_dict(optimizer.state_dict())
    unpickled = pickle.loads(pickle.dumps(optimizer))
    run_steps(optimizer, resumed, unpickled)
    assert_identical(
        [take_snapshot(resumed), take_snapshot(unpickled)], [take_snapshot(optimizer)] * 2
    )


def test_a_distributed_checkpoint_loads_into_a_new_optimizer():
    model, optimizer = trained()
    other = network(1)
    resumed = schuss.ScheduleFreeAdamW(other.parameters())
    get_state_dict(other, resumed)
    weights, state = get_state_dict(model, optimizer)
    set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state)
    run_steps(optimizer, resumed)
    assert_identical(values(other), values(model))


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("then", ["go on", "find_lr", "resume"])
def test_loaded_weights_stay(mode, then):
    model, optimizer = trained(lr=1e-4)
    getattr(optimizer, mode)()
    model.load_state_dict(loaded := values(network(1)))
    if then == "find_lr":
        batches = torch.randn(4, 8, 4)
        schuss.find_lr(model, optimizer, batches, lambda x: model(x).square().mean(), steps=20)
    if then == "resume":
        saved, optimizer = optimizer.state_dict(), schuss.ScheduleFreeAdamW(model.parameters())
        optimizer.load_state_dict(saved)
    for switch in (optimizer.eval, optimizer.train):
        switch()
        assert_identical(values(model), loaded)
    run_steps(optimizer)
    assert_all_close(values(model).values(), loaded.values(), 1e-3)


def test_a_step_right_after_a_load_starts_from_it():
    model, optimizer = trained(lr=1e-4)
    model[1].load_state_dict(loaded := values(network(1)[1]))
    run_steps(optimizer)
    assert_all_close(values(model[1]).values(), loaded.values(), 1e-3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_weights_loaded_in_place_by_a_distributed_checkpoint_stay(mode, tmp_path):
    model, optimizer = trained(lr=1e-4)
    dcp.save(loaded := values(network(1)), checkpoint_id=tmp_path)
    getattr(optimizer, mode)()
    dcp.load(state_dict := model.state_dict(), checkpoint_id=tmp_path)
    model.load_state_dict(state_dict)
    optimizer.train()
    run_steps(optimizer)
    assert_all_close(values(model).values(), loaded.values(), 1e-3)


def test_loaded_weights_stay_after_gc_freeze():
    model = network()
    gc.freeze()
    try:
        optimizer = schuss.ScheduleFreeAdamW(model.parameters(), lr=1e-4)
        optimizer.train()
        run_steps(optimizer)
        model.load_state_dict(loaded := values(network(1)))
        run_steps(optimizer)
    finally:
        gc.unfreeze()
    assert_all_close(values(model).values(), loaded.values(), 1e-3)


def test_an_earlier_checkpoint_of_the_same_run_stays():
    model, optimizer = trained()
    earlier = values(model)
    run_steps(optimizer, seed=4)
    model.load_state_dict(earlier)
    optimizer.eval()
    assert_identical(values(model), earlier)


def test_weights_that_are_loaded_and_put_back_change_nothing():
    (model, optimizer), (_, undisturbed) = trained(), trained()
    own = values(model)
    model.load_state_dict(values(network(1)))
    model.load_state_dict(own)
    run_steps(optimizer, undisturbed)
    assert_identical(take_snapshot(optimizer), take_snapshot(undisturbed))


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
@pytest.mark.parametrize("steps", [0, 5], ids=["new", "rewound"])
def test_a_resume_is_exact_in_either_order(order, steps):
    unbroken, resumed = trained(), trained(steps)
    for source, target in [*zip(unbroken, resumed, strict=True)][::order]:
        target.load_state_dict(source.state_dict())
    run_steps(unbroken[1], resumed[1])
    assert_identical(take_snapshot(resumed[1]), take_snapshot(unbroken[1]))


def clamp_and_mask(model):
    model[0].weight.copy_(model[0].weight.clamp(-0.2, 0.2))
    model[1].weight.mul_(torch.eye(2, 4))


def normalize_rows(model):
    model[0].weight.mul_(0.6 / model[0].weight.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("edit", [clamp_and_mask, normalize_rows])
def test_a_loop_that_edits_weights_after_each_step_trains_as_in_the_original(edit):
    models = network().double(), network().double()
    kinds = schuss.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree
    both = [kind(model.parameters(), 0.05) for kind, model in zip(kinds, models, strict=True)]
    for step in range(5):
        for model, optimizer in zip(models, both, strict=True):
            optimizer.train()
            run_steps(optimizer, steps=1, seed=step)
            with torch.no_grad():
                edit(model)
    assert_all_close(*(model.parameters() for model in models))


def test_an_embedding_with_max_norm_trains_as_in_the_original():
    """Each forward pass rescales a few rows, which in most steps hold no sampled element."""
    models = []
    for optimizer_class in (schuss.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(2000, 16, max_norm=1.0), nn.Linear(16, 2)).double()
        optimizer = optimizer_class(model.parameters(), lr=0.01)
        optimizer.train()
        for tokens in torch.randint(2000, (30, 16)):
            model(tokens).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
        models.append(model)
    assert_all_close(*(model.parameters() for model in models))


def test_a_pickle_of_the_model_needs_no_schuss():
    model, optimizer = trained()
    data = pickle.dumps(model)
    assert b"schuss" not in data
    before = take_snapshot(optimizer)
    for twin in (pickle.loads(data), copy.deepcopy(model)):
        twin.load_state_dict(values(network(1)))
    optimizer.state_dict()
    assert_identical(take_snapshot(optimizer), before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.needs("TorchScript")
def test_a_scripted_model_trains_as_the_plain_one():
    optimizer = schuss.ScheduleFreeAdamW(torch.jit.script(network()).parameters(), lr=0.01)
    optimizer.train()
    run_steps(optimizer)
    assert_identical(take_snapshot(optimizer), take_snapshot(trained()[1]))
