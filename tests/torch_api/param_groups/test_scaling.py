"""The work around the steady step grows linearly with the numbers of tensors and groups."""

import cProfile
import functools
import pstats

import pytest
import torch
from torch import nn

import schuss


def count_calls(function):
    """Return the result of `function`, and the number of calls that it made.

    torch's `add_param_group` hashes the tensors of all earlier groups, so those calls are omitted.
    """
    with cProfile.Profile() as profile:
        result = function()
    stats = pstats.Stats(profile).stats
    call_count = 0
    for (_, _, name), (_, _, _, _, callers) in stats.items():
        for (_, _, caller_name), (count, *_) in callers.items():
            if "__hash__" not in (name, caller_name) and caller_name != "add_param_group":
                call_count += count
    return result, call_count


def count_calls_by_operation(build_optimizer, layer_count):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layer_count)))
    groups = [{"params": [param]} for param in model.parameters()]
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    counts = {}
    optimizer, counts["constructor"] = count_calls(lambda: build_optimizer(groups, model=model))
    _, counts["first step"] = count_calls(optimizer.step)
    checkpoint, counts["state_dict"] = count_calls(optimizer.state_dict)
    _, counts["eval"] = count_calls(optimizer.eval)
    _, counts["train"] = count_calls(optimizer.train)
    _, counts["load_state_dict"] = count_calls(lambda: optimizer.load_state_dict(checkpoint))
    return counts


@pytest.mark.parametrize(
    "build_optimizer",
    [
        pytest.param(functools.partial(schuss.AdamW, ema_decay=0.9), id="AdamW"),
        pytest.param(functools.partial(schuss.AdamW, state_dtype="int4"), id="int4"),
        pytest.param(schuss.SparseAdam, id="SparseAdam"),
        pytest.param(schuss.Muon, id="Muon"),
    ],
)
def test_call_counts_are_linear_in_the_number_of_groups(build_optimizer):
    count_calls_by_operation(build_optimizer, 3)  # This fills the caches of traces and kernels.
    small, medium, large = (count_calls_by_operation(build_optimizer, n) for n in (4, 10, 16))
    for operation in small:
        first_increase = medium[operation] - small[operation]
        assert large[operation] - medium[operation] <= 1.005 * first_increase + 10, operation


def test_add_param_group_sees_a_head_that_was_replaced_after_construction():
    model = nn.Sequential(nn.Embedding(64, 128), nn.Linear(128, 128), nn.Linear(128, 64))
    groups = [{"params": list(model[:2].parameters())}]
    optimizer = schuss.AdamW(groups, model=model, state_dtype="int4")
    model[2] = nn.Linear(128, 64, bias=False)
    optimizer.add_param_group({"params": [model[2].weight]})
    model(torch.arange(4)).sum().backward()
    optimizer.step()
    assert "exp_avg_int8" not in optimizer.state[model[1].weight]
    assert "exp_avg_int8" in optimizer.state[model[2].weight]
