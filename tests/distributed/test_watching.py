"""The EMA and the statistics of a sharded model, and FSDP2's CPU offloading."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import schuss

from support.cases import assert_identical, get_case
from support.shards import (
    build_model,
    gather_full_tensor,
    gather_weights,
    get_mesh,
    run_on_layout_ranks,
    set_gradients,
    shard_model,
    take_steps,
)
from support.world import run_on_ranks

pytestmark = pytest.mark.slow


def transfer_checkpoint(model, optimizer, resumed_model, resumed, directory):
    def get_checkpoint(*pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    dcp.save(get_checkpoint(model, optimizer), checkpoint_id=directory)
    saved = get_checkpoint(resumed_model, resumed)
    dcp.load(saved, checkpoint_id=directory)
    states = dict(model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    set_state_dict(resumed_model, resumed, **states)


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Muon"])
@pytest.mark.parametrize("layout", ["fsdp", "fsdp+tp"])
@run_on_layout_ranks
def test_stats_match_the_unsharded_run(layout, name):
    actual = []
    for model_layout in (layout, None):
        model = shard_model(build_model(3, torch.float64), model_layout)
        optimizer = get_case(name).build(model, track_stats=True)
        take_steps(model, optimizer, range(2))
        rows = optimizer.stats().values()
        actual.append([n for s in rows for n in (s.grad_norm, s.update_norm, s.weight_norm)])
    assert actual[0] == pytest.approx(actual[1], rel=1e-8)


@run_on_ranks(2)
def test_every_rank_names_a_gradient_that_is_not_finite_on_one():
    model = shard_model(build_model(), "fsdp")
    optimizer = schuss.AdamW(model, max_grad_norm=1.0)
    set_gradients(model, 0)
    if dist.get_rank() == 1:
        model[1].up.weight.grad.to_local()[0, 0] = torch.nan
    with pytest.warns(UserWarning, match=r"\(parameter '1.up.weight'\)"):
        optimizer.step()


@run_on_ranks(2)
def test_ema_with_buffers_resumes_and_matches_the_unsharded_run(tmp_path):
    def build_run(layout):
        model = build_model()
        model.register_buffer("seen", torch.zeros(3))
        options = dict(ema_decay=0.8, ema_warmup=True, ema_every=2, ema_buffers=True)
        return shard_model(model, layout), schuss.AdamW(model, 0.1, **options)

    def run_training(model, optimizer, seeds):
        for seed in seeds:
            model.seen += 1
            take_steps(model, optimizer, [seed])
        return {
            key: gather_full_tensor(x) for key, x in optimizer.averaged_state_dict(model).items()
        }

    expected = run_training(*build_run(None), range(6))
    first = build_run("fsdp")
    run_training(*first, range(3))
    second = build_run("fsdp")
    transfer_checkpoint(*first, *second, tmp_path)
    torch.testing.assert_close(run_training(*second, range(3, 6)), expected)
    assert 1 < expected["seen"][0] < 6


def build_fsdp_model(policy):
    model = build_model(hidden=256, width=128)
    for module in (*model, model):
        fully_shard(module, mesh=get_mesh(dist.get_world_size()), **policy)
    return model


@pytest.mark.parametrize("state_dtype", [None, "int8", "int4"])
@pytest.mark.parametrize("ranks", [1, 2])
@run_on_ranks(lambda arguments: arguments["ranks"])
def test_cpu_offloading_resumes_and_does_not_change_the_result(state_dtype, ranks, tmp_path):
    def build_run(**policy):
        model = build_fsdp_model(policy)
        return model, schuss.AdamW(model, 0.01, state_dtype=state_dtype, max_grad_norm=1.0)

    def run_training(model, optimizer, seeds):
        for seed in seeds:
            inputs = torch.randn(4, 128, generator=torch.Generator().manual_seed(seed))
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert {row.backend for row in optimizer.report().rows} == {"llvm"}
        return gather_weights(model)

    policy = dict(offload_policy=CPUOffloadPolicy(pin_memory=False))
    first = build_run(**policy)
    run_training(*first, range(2))
    second = build_run(**policy)
    transfer_checkpoint(*first, *second, tmp_path)
    assert_identical(run_training(*second, [2, 3]), run_training(*build_run(), range(4)))
