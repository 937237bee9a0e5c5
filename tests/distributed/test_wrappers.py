"""DDP, ZeroRedundancyOptimizer, FSDP1 and `backward_and_step` on two ranks."""

import copy
import gc
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import schuss

from support.backward import step_after_backward
from support.cases import get_case
from support.shards import (
    OPTIMIZERS,
    assert_updates_close,
    build_model,
    build_optimizer,
    gather_weights,
    set_gradients,
    shard_model,
    take_steps,
)
from support.world import is_identical_on_all_ranks, run_on_ranks

BATCHES = torch.randn(4, 8, 33, generator=torch.Generator().manual_seed(0))


def compute_loss(model, batch, *, split=True):
    local_batch = batch.chunk(2)[dist.get_rank()] if split else batch
    return model(local_batch.to(next(model.parameters()).dtype)).float().square().mean()


def run_backward(model, batch, *, split=True):
    compute_loss(model, batch, split=split).backward()


def run_training(model, optimizer, batches=BATCHES, *, split=True):
    for batch in batches:
        run_backward(model, batch, split=split)
        optimizer.step()
        optimizer.zero_grad()


def freeze_plain_weights(model):
    """Freeze the replicas that tensor parallelism leaves, which `backward_and_step` refuses."""
    for param in model.parameters():
        param.requires_grad_(isinstance(param, DTensor))
    return model


def wrap_in_fsdp1(model, use_orig_params):
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, device_id=cpu, use_orig_params=use_orig_params)


def build_zero_optimizer(name, params, **options):
    return ZeroRedundancyOptimizer(params, OPTIMIZERS[name], **options)


@pytest.mark.parametrize("bucket_view", [False, True])
@run_on_ranks(2)
def test_ddp_equals_one_process(bucket_view):
    reference_model = build_model()
    start = gather_weights(build_model())
    model = DistributedDataParallel(build_model(), gradient_as_bucket_view=bucket_view)
    options = dict(eps=1e-4, layer_decay=0.5, max_grad_norm=0.1)
    run_training(model, build_optimizer("lamb", model, **options))
    run_training(reference_model, build_optimizer("lamb", reference_model, **options), split=False)
    assert_updates_close(gather_weights(model.module), gather_weights(reference_model), start, 1e-3)


@pytest.mark.slow
@run_on_ranks(2)
def test_ddp_replicas_round_identically_with_different_seeds_and_thread_counts():
    model = DistributedDataParallel(build_model(dtype=torch.bfloat16, hidden=4096))
    start = gather_weights(model)
    torch.manual_seed(100 + dist.get_rank())
    torch.set_num_threads(1 + dist.get_rank())
    try:
        optimizer = build_optimizer(
            "lamb", model, state_dtype="int8", ema_decay=0.9, max_grad_norm=0.1
        )
        run_training(model, optimizer)
    finally:
        torch.set_num_threads(1)
    for name, param in model.named_parameters():
        assert not torch.equal(param, start[name])
        assert all(map(is_identical_on_all_ranks, [param, *optimizer.state[param].values()]))


@run_on_ranks(2)
def test_wrappers_do_not_change_param_groups():
    def describe_groups(model):
        groups = schuss.AdamW(model, layer_decay=0.5, no_decay="1.gate.*").param_groups
        return [
            (g["name"], g["lr_mult"], g["weight_decay"], [tuple(p.shape) for p in g["params"]])
            for g in groups
        ]

    expected = describe_groups(build_model(3))
    assert {lr_mult for _, lr_mult, _, _ in expected} >= {0.5, 0.25}
    checkpointed = torch.nn.Sequential(*map(checkpoint_wrapper, build_model(3)))
    assert describe_groups(DistributedDataParallel(build_model(3))) == expected
    assert (
        describe_groups(torch.compile(DistributedDataParallel(build_model(3)), backend="eager"))
        == expected
    )
    assert describe_groups(shard_model(build_model(3), "fsdp")) == expected
    assert describe_groups(shard_model(build_model(3), "tp")) == expected
    assert describe_groups(shard_model(checkpointed, "fsdp")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "root", "tp"])
@pytest.mark.parametrize("name", ["lamb", "classic.sgd"])
@run_on_ranks(2)
def test_backward_and_step_on_shards_equals_the_loop(name, layout):
    def build_run():
        model = build_model()
        fully_shard(model) if layout == "root" else shard_model(model, layout)
        return model, build_optimizer(name, freeze_plain_weights(model), ema_decay=0.5)

    model, optimizer = build_run()
    reference_model, reference_optimizer = build_run()
    start = gather_weights(model)
    split = layout != "tp"
    run_backward(model, BATCHES[3], split=split)
    run_backward(reference_model, BATCHES[3], split=split)
    for batch in BATCHES[:3]:
        schuss.backward_and_step(optimizer, compute_loss(model, batch, split=split))
    run_training(reference_model, reference_optimizer, BATCHES[:3], split=split)
    assert_updates_close(gather_weights(model), gather_weights(reference_model), start, 0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "tp"])
@run_on_ranks(2)
def test_backward_and_step_frees_sharded_gradients_during_backward(layout):
    model = freeze_plain_weights(shard_model(build_model(4), layout))
    optimizer = build_optimizer("adamw", model)
    params = [param for param in model.parameters() if param.requires_grad]
    gradient_sizes = []

    def record_gradient_size(_):
        gradient_sizes.append(sum(param.numel() for param in params if param.grad is not None))

    for param in params:
        param.register_post_accumulate_grad_hook(record_gradient_size)
    with warnings.catch_warnings(action="error", category=schuss.SchussWarning):
        for batch in BATCHES[:2]:
            schuss.backward_and_step(optimizer, compute_loss(model, batch, split=layout != "tp"))
    assert 0 < max(gradient_sizes) < sum(param.numel() for param in params) / 4


@pytest.mark.slow
@run_on_ranks(2)
def test_backward_and_step_equals_the_loop_if_fsdp2_runs_modules_twice():
    models = [shard_model(build_model(), "fsdp") for _ in range(2)]
    start = gather_weights(models[0])
    for model, step in zip(models, (schuss.backward_and_step, step_after_backward), strict=True):
        optimizer = build_optimizer("lamb", model)
        for batch in BATCHES[:2]:
            step(optimizer, model(model(batch)).square().mean())
    assert_updates_close(*map(gather_weights, models), start, 0)


@pytest.mark.slow
@run_on_ranks(2)
def test_backward_and_step_defers_a_tensor_parallel_weight_that_is_used_detached():
    models = [freeze_plain_weights(shard_model(build_model(), "tp")) for _ in range(2)]
    start = gather_weights(models[0])
    for model, step in zip(models, (schuss.backward_and_step, step_after_backward), strict=True):
        with torch.autograd.graph.save_on_cpu():
            hidden = model[0](BATCHES[0])
            hidden = hidden + hidden @ model[1].up.weight.detach().to_local()[:33]
            loss = model[1](hidden).square().mean()
        with warnings.catch_warnings(action="ignore", category=schuss.SchussWarning):
            step(schuss.SGD(model, lr=0.5), loss)
    assert_updates_close(*map(gather_weights, models), start, 0)


@run_on_ranks(2)
def test_backward_and_step_refuses_to_recompute_with_a_detached_tensor_parallel_weight():
    model = freeze_plain_weights(shard_model(build_model(), "tp"))
    weight = model[1].up.weight
    initial_weight = model[0].up.weight.full_tensor()

    def run_block(detach):
        return (model[0](BATCHES[0]) @ detach()[:33]).sin()

    for detach in (
        lambda: weight.detach().to_local(),
        lambda: weight.to_local().detach(),
        lambda: weight.full_tensor().detach(),
    ):
        loss = model[1](checkpoint(run_block, detach, use_reentrant=False)).square().mean()
        with (
            pytest.warns(schuss.SchussWarning, match="backward raised"),
            pytest.raises(RuntimeError, match="already updated"),
        ):
            schuss.backward_and_step(schuss.SGD(model, lr=0.5), loss)
        assert type(weight) is DTensor
        assert torch.equal(model[0].up.weight.full_tensor(), initial_weight)
        model.zero_grad()


@run_on_ranks(2)
def test_backward_and_step_equals_the_loop_with_checkpointed_tensor_parallel_blocks():
    models = [freeze_plain_weights(shard_model(build_model(), "tp")) for _ in range(2)]
    start = gather_weights(models[0])
    for model, step in zip(models, (schuss.backward_and_step, step_after_backward), strict=True):
        hidden = BATCHES[0]
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        step(schuss.SGD(model, lr=0.5), hidden.square().mean())
    assert_updates_close(*map(gather_weights, models), start, 0)


@run_on_ranks(2)
def test_backward_and_step_refuses_replicated_weights():
    model = DistributedDataParallel(build_model())
    start = gather_weights(model.module)
    gc.freeze()  # Hides the wrapper from gc.get_objects().
    try:
        with pytest.raises(ValueError, match=r"plain tensor \(world_size=2\)"):
            schuss.backward_and_step(
                build_optimizer("lion", model), compute_loss(model, BATCHES[0])
            )
    finally:
        gc.unfreeze()
    torch.testing.assert_close(gather_weights(model.module), start, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:schuss. backward_and_step kept")
@pytest.mark.parametrize("bucket_view", [False, True])
@run_on_ranks(1)
def test_backward_and_step_under_ddp_on_one_rank_equals_the_loop(bucket_view):
    model = DistributedDataParallel(build_model(), gradient_as_bucket_view=bucket_view)
    reference_model = build_model()
    start = gather_weights(reference_model)
    optimizer = build_optimizer("lamb", model)
    run_backward(model, BATCHES[3])
    run_backward(reference_model, BATCHES[3])
    for batch in BATCHES[:3]:
        schuss.backward_and_step(optimizer, compute_loss(model, batch))
    run_training(reference_model, build_optimizer("lamb", reference_model), BATCHES[:3])
    assert_updates_close(gather_weights(model.module), gather_weights(reference_model), start, 0)


@pytest.mark.parametrize("name", OPTIMIZERS)
@run_on_ranks(2)
def test_zero_redundancy_equals_one_process_through_a_checkpoint(name, tmp_path):
    options = get_case(OPTIMIZERS[name].algorithm).filter_supported_options(
        dict(lr=0.02, cautious=True, max_weight_norm=0.55)
    )
    options |= dict(momentum=0.9, decay=0.002) if name == "classic.sgd" else {}
    reference_model = build_model(1)
    model = build_model(1)
    start = gather_weights(reference_model)
    take_steps(reference_model, OPTIMIZERS[name](reference_model.parameters(), **options), range(4))

    optimizer = build_zero_optimizer(name, model.parameters(), **options)
    take_steps(model, optimizer, range(2))
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), tmp_path / "zero.pt")
    dist.barrier()
    unwrapped_model = copy.deepcopy(model)
    for run_model, resumed in (
        (model, build_zero_optimizer(name, model.parameters(), lr=7.0)),
        (unwrapped_model, OPTIMIZERS[name](unwrapped_model.parameters(), lr=7.0)),
    ):
        resumed.load_state_dict(torch.load(tmp_path / "zero.pt", weights_only=True))
        take_steps(run_model, resumed, range(2, 4))
        assert_updates_close(gather_weights(run_model), gather_weights(reference_model), start, 0)


@pytest.mark.parametrize("bucket_view", [False, True])
@run_on_ranks(2)
def test_zero_redundancy_resumes_low_precision_groups_exactly(bucket_view, tmp_path):
    def build_run():
        model = DistributedDataParallel(build_model(dtype=torch.bfloat16))
        groups = schuss.param_groups(model, lr=0.02, weight_decay=0.1, layer_decay=0.5)
        options = dict(state_dtype="int8", parameters_as_bucket_view=bucket_view)
        return model, build_zero_optimizer("adamw", groups, **options)

    (model, optimizer) = build_run()
    (resumed_model, resumed) = build_run()
    run_training(model, optimizer, BATCHES[:2])
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), tmp_path / "zero.pt")
    dist.barrier()
    start = gather_weights(model)
    resumed_model.load_state_dict(start)
    resumed.load_state_dict(torch.load(tmp_path / "zero.pt", weights_only=True))
    run_training(model, optimizer, BATCHES[2:])
    run_training(resumed_model, resumed, BATCHES[2:])
    assert_updates_close(gather_weights(resumed_model), gather_weights(model), start, 0)
    assert all(map(is_identical_on_all_ranks, model.parameters()))
    assert any("exp_avg_int8" in entry for entry in resumed.optim.state.values())


@run_on_ranks(2)
def test_zero_redundancy_refuses_what_needs_all_parameters():
    model = build_model(1)
    message = "ZeroRedundancyOptimizer shows each rank a part"
    for options in (dict(max_grad_norm=1.0), dict(skip_nonfinite=True)):
        with pytest.raises(ValueError, match=message):
            build_zero_optimizer("adamw", model.parameters(), **options)

    optimizer = build_zero_optimizer("adamw", model.parameters(), ema_decay=0.9)
    with (
        pytest.raises(RuntimeError, match=r"averaged\(\) need all weights, but ZeroRedundancy"),
        optimizer.optim.averaged(),
    ):
        pass
    optimizer.load_state_dict(schuss.AdamW(model.parameters(), max_grad_norm=1.0).state_dict())
    set_gradients(model, 0)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    torch.testing.assert_close(
        gather_weights(model), gather_weights(build_model(1)), rtol=0, atol=0
    )


@pytest.mark.parametrize("use_orig_params", [False, True])
@run_on_ranks(2)
def test_fsdp1_runs_elementwise_rules(use_orig_params):
    reference_model = build_model()
    model = wrap_in_fsdp1(build_model(), use_orig_params)
    start = gather_weights(reference_model)
    options = dict(eps=1e-4, l2=0.01)
    run_training(model, build_optimizer("adamw", model.parameters(), **options))
    run_training(
        reference_model,
        build_optimizer("adamw", reference_model.parameters(), **options),
        split=False,
    )
    with FullyShardedDataParallel.summon_full_params(model):
        assert_updates_close(gather_weights(model), gather_weights(reference_model), start, 1e-3)


@pytest.mark.parametrize("use_orig_params", [False, True])
@run_on_ranks(2)
def test_fsdp1_refuses_options_that_need_full_tensors(use_orig_params):
    model = wrap_in_fsdp1(build_model(), use_orig_params)
    run_backward(model, BATCHES[0])
    start = gather_weights(model)
    options = dict(
        max_grad_norm=1.0, skip_nonfinite=True, cautious=True, max_weight_norm=1, state_dtype="int8"
    )
    cases = [("lamb", {}), ("lars", {}), *(("adamw", {k: v}) for k, v in options.items())]
    for name, option in cases:
        with pytest.raises(ValueError, match="flat shard of FullyShardedDataParallel"):
            build_optimizer(name, model.parameters(), **option).step()
    loss = torch.ones((), requires_grad=True)
    with pytest.raises(ValueError, match="backward_and_step requires DTensor weights"):
        schuss.backward_and_step(build_optimizer("adamw", model.parameters()), loss)
    for group_builder in (schuss.AdamW, lambda module: schuss.param_groups(module, lr=0.1)):
        with pytest.raises(ValueError, match="FullyShardedDataParallel has flattened"):
            group_builder(model)
    torch.testing.assert_close(gather_weights(model), start, rtol=0, atol=0)
