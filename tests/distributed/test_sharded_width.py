"""`base_width` uses the global shapes of sharded weights, and its factors are checkpointed."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import schuss

from support.shards import assert_updates_close, gather_weights, shard_model, take_steps
from support.world import run_on_ranks


def build_run(layout):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 4))
    nn.init.zeros_(model[2].weight)
    return shard_model(model, layout), schuss.AdamW(model, lr=0.01, base_width=4)


@run_on_ranks(2)
def test_a_sharded_model_matches_the_unsharded_one_after_a_resume(tmp_path):
    (reference_model, reference_optimizer) = build_run(None)
    (model, optimizer) = build_run("fsdp")
    initial_weights = gather_weights(reference_model)
    take_steps(reference_model, reference_optimizer, range(4))
    take_steps(model, optimizer, range(2))
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)

    model, optimizer = build_run("fsdp")
    state = dict(enumerate(get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    take_steps(model, optimizer, range(2, 4))
    assert_updates_close(
        gather_weights(model), gather_weights(reference_model), initial_weights, 1e-5
    )
    factors = [
        [row.width_factors for row in run_optimizer.report().rows]
        for run_optimizer in (optimizer, reference_optimizer)
    ]
    assert factors[0] == factors[1]
    assert optimizer.report().widths == (4, 16)
