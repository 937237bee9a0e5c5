"""Rules that need full tensors, or sums over all parameters, on sharded models."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import schuss

from support.cases import SPECIAL_HYPERPARAMETERS, get_case
from support.newton_schulz import record_batch_sizes
from support.rules import Factored, LowRank, Normalised
from support.shards import (
    WORLD_SIZES,
    assert_updates_close,
    build_model,
    gather_weights,
    run_on_layout_ranks,
    set_gradients,
    shard_model,
    take_steps,
)
from support.world import record_collectives, run_on_ranks

pytestmark = pytest.mark.slow

OPTIONS = dict(max_grad_norm=50.0, l2=0.01)


@pytest.mark.parametrize("layout", WORLD_SIZES)
@run_on_layout_ranks
def test_the_result_matches_the_unsharded_run(layout):
    for name in SPECIAL_HYPERPARAMETERS:
        options = OPTIONS | ({} if "Free" in name else {"cautious": True})
        options |= {"max_weight_norm": 0.55} if name not in ("Prodigy", "ScheduleFreeAdamW") else {}
        if name == "SOAP":  # beyond a covariance's rank, rounding decides the eigenvectors
            options |= dict(max_precond_dim=33, overrides={"*gate*": {"adamw": True}})
        actual = []
        for model_layout in (layout, None):
            model = shard_model(build_model(3, torch.float64), model_layout)
            optimizer = get_case(name).build(model, **options)
            take_steps(model, optimizer, range(3))
            getattr(optimizer, "eval", lambda: None)()
            actual.append(gather_weights(model))
        assert_updates_close(*actual, gather_weights(build_model(3, torch.float64)), 1e-6)


@pytest.mark.parametrize("layout", ["fsdp", "hybrid"])
@run_on_layout_ranks
def test_muon_orthogonalizes_each_matrix_once_with_a_constant_collective_count(layout):
    collective_counts = []
    for depth in (4, 8):
        model = shard_model(build_model(depth), layout)
        matrices = [param for param in model.parameters() if param.ndim == 2]
        optimizer = schuss.Muon(matrices)
        take_steps(model, optimizer, [0])
        for param in matrices:
            param.grad = torch.ones_like(param)
        with record_collectives() as names, record_batch_sizes() as batch_sizes:
            optimizer.step()
        collective_counts.append(len(names))
        assert sum(batch_sizes) == len(matrices) // dist.get_world_size()
    assert collective_counts[0] == collective_counts[1]


@pytest.mark.parametrize("name", SPECIAL_HYPERPARAMETERS)
@run_on_ranks(2)
def test_a_sharded_checkpoint_resumes_sharded_and_unsharded(name, tmp_path):
    def build_run(layout):
        model = shard_model(build_model(2), layout)
        return model, get_case(name).build(model, state_dtype="int8", **OPTIONS)

    def get_checkpoint(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, optimizer = build_run("fsdp")
    take_steps(model, optimizer, range(2))
    dcp.save(get_checkpoint(model, optimizer), checkpoint_id=tmp_path)
    start = gather_weights(model)
    take_steps(model, optimizer, [2, 3])
    for layout, tolerance in (("fsdp", 0), (None, 1e-3)):
        resumed_model, resumed = build_run(layout)
        saved = get_checkpoint(resumed_model, resumed)
        dcp.load(saved, checkpoint_id=tmp_path)
        set_state_dict(
            resumed_model,
            resumed,
            model_state_dict=saved["model"],
            optim_state_dict=saved["optimizer"],
        )
        take_steps(resumed_model, resumed, [2, 3])
        assert_updates_close(gather_weights(resumed_model), gather_weights(model), start, tolerance)


@run_on_ranks(2)
def test_zero_redundancy_is_refused_where_all_weights_are_needed():
    for cls in (schuss.Prodigy, schuss.ScheduleFreeAdamW):
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
            ZeroRedundancyOptimizer(list(build_model().parameters()), cls)


@pytest.mark.parametrize("cls", [Factored, Normalised, LowRank], ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("layout", ["fsdp", "columns", "fsdp+tp"])
@run_on_layout_ranks
def test_custom_shaped_and_shared_state_matches_the_unsharded_run(layout, cls):
    actual = []
    for model_layout in (layout, None):
        model = shard_model(build_model(2, torch.float64), model_layout)
        matrices = [param for param in model.parameters() if param.ndim == 2]
        options = dict(rank=1) if cls is LowRank else {}
        take_steps(model, cls(matrices, max_grad_norm=50.0, **options), range(3))
        actual.append(gather_weights(model))
    assert_updates_close(*actual, gather_weights(build_model(2, torch.float64)), 1e-8)


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
@run_on_layout_ranks
def test_adafactor_gathers_nothing_and_its_collectives_do_not_grow_with_the_depth(layout):
    collective_counts = []
    for depth in (1, 3):
        model = shard_model(build_model(depth), layout)
        optimizer = schuss.Adafactor(model)
        take_steps(model, optimizer, [0])
        set_gradients(model, 1)
        with record_collectives() as names:
            optimizer.step()
        assert set(names) == {"gloo:all_reduce"}
        collective_counts.append(len(names))
    # The first is the gradient presence check.
    assert collective_counts[0] == collective_counts[1] <= 1 + 3
