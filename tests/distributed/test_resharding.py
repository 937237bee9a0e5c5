"""torch.distributed.checkpoint: save at one world size, and resume at another."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import schuss

from support.shards import (
    NORM_BASED_OPTIMIZERS,
    OPTIMIZERS,
    WORLD_SIZES,
    assert_updates_close,
    build_model,
    build_optimizer,
    gather_full_tensor,
    gather_weights,
    set_gradients,
    shard_model,
    take_steps,
)
from support.world import run_in_world, run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# One block for each format, so that one checkpoint holds them all.
FORMATS = [
    (torch.float32, dict(state_dtype="int8", ema_decay=0.5)),
    (torch.float32, dict(state_dtype="int4", spike_clip=1.05)),
    (torch.bfloat16, dict(l1=0.01, l2=0.01)),
    (torch.float16, dict(rounding="compensated", ema_decay=0.9)),
]
LATE_PARAM_NAMES = [
    "0.up.weight",
    "1.gate.bias",
]  # without a gradient until after the first checkpoint


def build_mixed_format_run(name, layout, **options):
    model = build_model(len(FORMATS))
    for block, (dtype, _) in zip(model, FORMATS, strict=True):
        block.to(dtype)
    model[2].norm.requires_grad_(False)
    shard_model(model, layout)
    groups = [
        {"params": list(block.named_parameters(prefix=str(i))), **FORMATS[i][1]}
        for i, block in enumerate(model)
    ]
    return model, build_optimizer(name, groups, **options)


def take_snapshot(model, optimizer):
    """Return the weights and state as full tensors, and the parameter groups."""
    saved = optimizer.state_dict()
    state = {
        i: {k: gather_full_tensor(v) for k, v in entry.items()}
        for i, entry in saved["state"].items()
    }
    # torch's full state dicts turn tuples into lists.
    groups = [
        {key: list(value) if isinstance(value, tuple) else value for key, value in group.items()}
        for group in saved["param_groups"]
    ]
    return {"weights": gather_weights(model), "state": state}, groups


def assert_snapshots_equal(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert actual[1] == expected[1], f"the groups differ:\n{actual[1]}\n{expected[1]}"


def save_checkpoint(model, optimizer, directory, **options):
    state_dicts = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    dcp.save(dict(zip(("model", "optimizer"), state_dicts, strict=True)), checkpoint_id=directory)


def load_checkpoint(model, optimizer, directory, **options):
    options = StateDictOptions(**options)
    state_dicts = get_state_dict(model, optimizer, options=options)
    loaded = dict(zip(("model", "optimizer"), state_dicts, strict=True))
    dcp.load(loaded, checkpoint_id=directory)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
        options=options,
    )


def run_segment(segment_index, layout, name, options, directory, flatten):
    """Load the previous segment's checkpoint, take two steps, and save a checkpoint."""
    model, optimizer = build_mixed_format_run(
        name, layout, **options | ({"lr": 7.0} if segment_index else {})
    )
    if segment_index:
        load_checkpoint(
            model,
            optimizer,
            directory / f"{segment_index - 1}",
            flatten_optimizer_state_dict=flatten,
        )
        assert_snapshots_equal(
            take_snapshot(model, optimizer), torch.load(directory / f"{segment_index - 1}.pt")
        )
    take_steps(
        model,
        optimizer,
        [2 * segment_index, 2 * segment_index + 1],
        () if segment_index else LATE_PARAM_NAMES,
    )
    save_checkpoint(
        model, optimizer, directory / f"{segment_index}", flatten_optimizer_state_dict=flatten
    )
    final = take_snapshot(model, optimizer)
    if layout is None or dist.get_rank() == 0:
        torch.save(final, directory / f"{segment_index}.pt")


def run_across_layouts(layouts, name, options, directory, flatten=False):
    """Run one segment per layout, each resuming from the previous one.

    Returns the final snapshot, the snapshot of an uninterrupted run, and the initial weights.
    """
    for segment_index, layout in enumerate(layouts):
        arguments = (segment_index, layout, name, options, directory, flatten)
        run_in_world(WORLD_SIZES[layout], run_segment, *arguments) if layout else run_segment(
            *arguments
        )
    model, optimizer = build_mixed_format_run(name, None, **options)
    initial_weights = gather_weights(model)
    take_steps(model, optimizer, [0, 1], LATE_PARAM_NAMES)
    take_steps(model, optimizer, range(2, 2 * len(layouts)))
    return (
        torch.load(directory / f"{segment_index}.pt"),
        take_snapshot(model, optimizer),
        initial_weights,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_and_format_reshards_from_two_ranks_to_one_and_back(name, tmp_path):
    actual, expected, initial_weights = run_across_layouts(
        ["fsdp", None, "fsdp"], name, {}, tmp_path
    )
    if name in NORM_BASED_OPTIMIZERS:  # A norm's last bit can change a rounding decision.
        assert_updates_close(actual[0]["weights"], expected[0]["weights"], initial_weights, 0.02)
    else:
        assert_snapshots_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("flatten", [False, True])
def test_every_option_resumes_across_all_layouts(flatten, tmp_path):
    options = dict(max_grad_norm=50.0, cautious=True, max_weight_norm=0.55, lr=0.1)
    layouts = ["hybrid", "tp", None] if flatten else ["columns", "fsdp+tp", "fsdp"]
    actual, expected, initial_weights = run_across_layouts(
        layouts, "lamb", options, tmp_path, flatten
    )
    assert actual[1] == expected[1]
    # Rounding noise depends on the layout. Each segment checks that loading is exact.
    exact = {k: v for k, v in expected[0]["weights"].items() if v.dtype != torch.bfloat16}
    for key, weight in exact.items():
        # Two samples of 4-bit rounding noise differ by 0.3.
        tolerance = 0.45 if key.startswith("1.") else 0.1
        assert_updates_close(
            {key: actual[0]["weights"][key]}, {key: weight}, initial_weights, tolerance
        )


@pytest.mark.slow
@pytest.mark.parametrize("broadcast", [False, True])
@run_on_ranks(2)
def test_full_state_dicts_convert_between_unsharded_and_sharded_runs(broadcast):
    unsharded = build_mixed_format_run("adam", None)
    sharded = build_mixed_format_run("adam", "fsdp")
    take_steps(*unsharded, [0, 1], LATE_PARAM_NAMES)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    full = get_state_dict(*unsharded)
    source_states = ({}, {}) if broadcast and dist.get_rank() else full
    set_model_state_dict(sharded[0], source_states[0], options=options)
    set_optimizer_state_dict(*sharded, source_states[1], options=options)
    for run in (unsharded, sharded):
        take_steps(*run, [2])
    assert_snapshots_equal(take_snapshot(*sharded), take_snapshot(*unsharded))

    gathered = get_optimizer_state_dict(*sharded, options=StateDictOptions(full_state_dict=True))
    model, optimizer = build_mixed_format_run("adam", None)
    model.load_state_dict(gather_weights(sharded[0]))
    set_optimizer_state_dict(model, optimizer, gathered)
    assert_snapshots_equal(take_snapshot(model, optimizer), take_snapshot(*unsharded))


@run_on_ranks(2)
def test_load_state_dict_accepts_full_tensors_and_local_shards(tmp_path):
    unsharded, sharded, reloaded = (
        build_mixed_format_run("adam", run) for run in (None, "fsdp", "fsdp")
    )
    for model, optimizer in (unsharded, sharded, reloaded):
        take_steps(model, optimizer, [0, 1])
        if model is not unsharded[0]:
            optimizer.state.clear()
    sharded[1].load_state_dict(unsharded[1].state_dict())
    torch.save(sharded[1].state_dict(), path := tmp_path / f"{dist.get_rank()}.pt")
    reloaded[1].load_state_dict(torch.load(path, weights_only=True))
    for run in (unsharded, sharded, reloaded):
        take_steps(*run, [2])
    assert_snapshots_equal(take_snapshot(*sharded), take_snapshot(*unsharded))
    assert_snapshots_equal(take_snapshot(*reloaded), take_snapshot(*unsharded))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam", "lamb", "classic.sgd"])
@run_on_ranks(2)
def test_the_checkpoint_of_a_fresh_optimizer_changes_nothing(name, tmp_path):
    saved, loaded, untouched = (
        build_mixed_format_run(name, "fsdp", max_grad_norm=50.0) for _ in range(3)
    )
    save_checkpoint(*saved, tmp_path)
    load_checkpoint(*loaded, tmp_path)
    for run in (saved, loaded, untouched):
        take_steps(*run, [0, 1])
    assert_snapshots_equal(take_snapshot(*saved), take_snapshot(*untouched))
    assert_snapshots_equal(take_snapshot(*loaded), take_snapshot(*untouched))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
@run_on_ranks(2)
def test_counters_are_restored_with_and_without_state(momentum, flatten, tmp_path):
    def build_run():
        model = shard_model(build_model(1), "fsdp")
        return model, build_optimizer("classic.sgd", model, momentum=momentum, clipnorm=50.0)

    first = build_run()
    second = build_run()
    take_steps(*first, [0, 1, 2])
    set_gradients(first[0], 3)
    first[0][0].up.weight.grad.mul_(torch.nan)
    with pytest.warns(UserWarning, match="skipped a step"):
        first[1].step()
    first[1].zero_grad()
    save_checkpoint(*first, tmp_path, flatten_optimizer_state_dict=flatten)
    load_checkpoint(*second, tmp_path, flatten_optimizer_state_dict=flatten)
    assert (second[1].iterations, second[1].skipped_steps) == (3, 1)
    for run in (first, second):
        take_steps(*run, [4])
    assert_snapshots_equal(take_snapshot(*second), take_snapshot(*first))


def test_a_mix_of_stateless_and_stateful_parameters_resumes(tmp_path):
    def build_run():
        model = build_model(2)
        model[1].bfloat16()  # stochastic rounding counts steps, even under plain SGD
        return model, schuss.SGD(model, lr=0.1)

    first = build_run()
    second = build_run()
    take_steps(*first, [0, 1])
    save_checkpoint(*first, tmp_path)
    load_checkpoint(*second, tmp_path)
    for run in (first, second):
        take_steps(*run, [2])
    assert_snapshots_equal(take_snapshot(*second), take_snapshot(*first))


@run_on_ranks(2)
def test_tied_weights_and_a_scheduler_resume_unsharded(tmp_path):
    def build_run(layout):
        model = build_model(2)
        model[0].tied = torch.nn.Linear(33, 256)
        model[0].tied.weight = model[0].up.weight
        optimizer = build_optimizer(
            "adamw", shard_model(model, layout), layer_decay=0.5, state_dtype="int8"
        )
        return model, optimizer, schuss.Scheduler(optimizer, schuss.schedules.linear(6))

    def run_training(model, optimizer, scheduler, seeds):
        for seed in seeds:
            take_steps(model, optimizer, [seed])
            scheduler.step()

    first = build_run("fsdp")
    second = build_run(None)
    uninterrupted = build_run(None)
    run_training(*first, range(2))
    save_checkpoint(*first[:2], tmp_path)
    load_checkpoint(*second[:2], tmp_path)
    second[2].load_state_dict(first[2].state_dict())
    run_training(*second, range(2, 4))
    run_training(*uninterrupted, range(4))
    assert_snapshots_equal(take_snapshot(*second[:2]), take_snapshot(*uninterrupted[:2]))


def test_a_rejected_checkpoint_leaves_param_groups_unchanged(tmp_path):
    model = build_model(1)
    saved_optimizer = build_optimizer("rmsprop", model.parameters())
    optimizer = build_optimizer("rmsprop", model.parameters())
    take_steps(model, saved_optimizer, [0])
    saved_optimizer.param_groups[0]["schuss"] = saved_optimizer.param_groups[0]["schuss"] | {
        "format": 3
    }
    save_checkpoint(model, saved_optimizer, tmp_path)
    before = copy.deepcopy(optimizer.param_groups[0] | {"params": []})
    with pytest.raises(ValueError, match="format version 3"):
        load_checkpoint(model, optimizer, tmp_path)
    assert [group | {"params": []} for group in optimizer.param_groups] == [before]
