"""Evaluation mode with sharded weights, through torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

import schuss

from support.cases import assert_identical
from support.shards import build_model, gather_weights, set_gradients, shard_model, take_steps
from support.world import run_on_ranks

pytestmark = pytest.mark.slow

CONFIGS = {
    "ema": (schuss.AdamW, torch.float32, dict(ema_decay=0.8)),
    "ema_int8": (schuss.SGD, torch.bfloat16, dict(ema_decay=0.8, ema_dtype="int8")),
    "schedule_free": (schuss.ScheduleFreeAdamW, torch.float32, {}),
}


def build_pair(config, layout="fsdp", step_count=0):
    optimizer_class, dtype, options = CONFIGS[config]
    model = shard_model(build_model(1, dtype), layout)
    optimizer = optimizer_class(model, lr=0.05, **options)
    if step_count:
        optimizer.train()
        take_steps(model, optimizer, range(step_count))
    return model, optimizer


def get_pair_state(pair, options=None):
    return dict(zip("mo", get_state_dict(*pair, options=options), strict=True))


def set_pair_state(pair, state, options=None):
    set_optimizer_state_dict(*pair, state["o"], options=options)
    set_model_state_dict(pair[0], state["m"], options=options)


def assert_continues_uninterrupted_run(config, pair):
    expected = build_pair(config, step_count=5)
    pair[1].train()
    take_steps(*pair, range(3, 5))
    for _ in range(2):  # The training weights, and then their average.
        assert_identical(gather_weights(pair[0]), gather_weights(expected[0]))
        pair[1].eval()
        expected[1].eval()


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("mode", ["train", "eval"])
@run_on_ranks(2)
def test_a_sharded_checkpoint_resumes_and_reshards(config, mode, tmp_path):
    pair = build_pair(config, step_count=3)
    training_weights = gather_weights(pair[0])
    getattr(pair[1], mode)()
    dcp.save(get_pair_state(pair), checkpoint_id=tmp_path)
    for layout in (None, "fsdp"):
        resumed = build_pair(config, layout)
        state = get_pair_state(resumed)
        dcp.load(state, checkpoint_id=tmp_path)
        set_pair_state(resumed, state)
        resumed[1].train()
        assert_identical(gather_weights(resumed[0]), training_weights)
    assert_continues_uninterrupted_run(config, resumed)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("broadcasts", [False, True])
@run_on_ranks(2)
def test_a_full_state_dict_resumes(config, mode, broadcasts):
    pair = build_pair(config, step_count=3)
    getattr(pair[1], mode)()
    state = get_pair_state(pair, StateDictOptions(full_state_dict=True, cpu_offload=broadcasts))
    resumed = build_pair(config)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    set_pair_state(resumed, state, options)
    assert_continues_uninterrupted_run(config, resumed)


@pytest.mark.parametrize("broadcasts", [False, True])
@run_on_ranks(2)
def test_an_unsharded_full_state_dict_restores_ema_steps_on_all_ranks(broadcasts):
    """A parameter that had no gradient in some step has `ema_steps > step`."""
    pair = build_pair("ema", layout=None, step_count=2)
    take_steps(*pair, [2], without=["0.up.weight"])
    state = get_pair_state(pair)
    if broadcasts and dist.get_rank():
        state = {"m": {}, "o": {}}
    model, optimizer = build_pair("ema")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    set_pair_state((model, optimizer), state, options)
    counts = optimizer.get_state(model[0].up.weight)
    assert (counts["step"], counts["ema_steps"]) == (2, 3)


@run_on_ranks(2)
def test_train_keeps_a_weight_on_all_ranks_if_one_rank_overwrote_it():
    model, optimizer = build_pair("ema", step_count=3)
    expected = gather_weights(model)
    optimizer.eval()
    if dist.get_rank() == 0:
        model[0].up.weight.detach().to_local().zero_()
    expected["0.up.weight"] = gather_weights(model)["0.up.weight"]
    optimizer.train()
    assert_identical(gather_weights(model), expected)


@run_on_ranks(2)
def test_an_averaged_model_with_an_optimizer_in_training_mode_is_refused_on_all_ranks():
    model, optimizer = build_pair("ema", step_count=3)
    resumed_model, resumed = build_pair("ema")
    resumed_model.load_state_dict(optimizer.averaged_state_dict(model))
    resumed.load_state_dict(optimizer.state_dict())
    set_gradients(resumed_model, seed=0)
    with pytest.raises(RuntimeError, match="holds the average of the loaded checkpoint"):
        resumed.step()


@pytest.mark.parametrize("is_flat", [False, True])
@run_on_ranks(2)
def test_a_sharded_schedule_free_average_is_refused_on_all_ranks(is_flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    model, optimizer = pair = build_pair("schedule_free", step_count=3)
    state = get_pair_state(pair, options) | {"m": optimizer.averaged_state_dict(model)}
    dcp.save(state, checkpoint_id=tmp_path)
    resumed = build_pair("schedule_free")
    state = get_pair_state(resumed, options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_pair_state(resumed, state, options)
    set_gradients(resumed[0], seed=0)
    with pytest.raises(RuntimeError, match="holds the average of the loaded checkpoint"):
        resumed[1].step()


@run_on_ranks(2)
def test_sharded_weights_loaded_in_training_mode_stay_under_schedule_free():
    model, optimizer = build_pair("schedule_free", step_count=3)
    other_model, _ = build_pair("schedule_free")
    model.load_state_dict(other_model.state_dict())
    optimizer.eval()
    assert_identical(gather_weights(model), gather_weights(other_model))
