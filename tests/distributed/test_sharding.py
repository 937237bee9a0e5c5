"""A step on DTensor parameters matches a step in a single process."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import schuss
from schuss.lowering import trace
from schuss.runtime.binding import binding_set

from support.cases import get_case, make_optimizer_class
from support.shards import (
    NORM_BASED_OPTIMIZERS,
    OPTIMIZERS,
    WORLD_SIZES,
    assert_updates_close,
    build_model,
    build_optimizer,
    distribute_like,
    gather_full_tensor,
    gather_weights,
    get_mesh,
    run_on_layout_ranks,
    set_gradients,
    shard_model,
    take_steps,
)
from support.thin_matrices import quantize_thin_matrices
from support.world import is_identical_on_all_ranks, record_collectives, run_on_ranks

parametrize_layouts = pytest.mark.parametrize("layout", WORLD_SIZES)
REDUCTION_OPTIONS = dict(max_grad_norm=50.0, cautious=True, max_weight_norm=0.55)
ELEMENTWISE_OPTIONS = dict(l1=0.01, l2=0.01, ema_decay=0.5)


def compare_with_unsharded(layout, optimizer_factory, tolerance, dtype=torch.float32):
    """Assert that a sharded and an unsharded model update alike, and return both optimizers."""
    sharded = shard_model(build_model(1, dtype), layout)
    unsharded = build_model(1, dtype)
    start = gather_weights(unsharded)
    optimizer = optimizer_factory(sharded)
    reference = optimizer_factory(unsharded)
    take_steps(sharded, optimizer, range(3))
    take_steps(unsharded, reference, range(3))
    assert_updates_close(gather_weights(sharded), gather_weights(unsharded), start, tolerance)
    return optimizer, reference


def build_parameter_lists(*entries):
    """Return sharded and unsharded parameters, one for each (shape, mesh, placements)."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape, _, _ in entries]
    sharded = [
        tensor.clone() if mesh is None else distribute_tensor(tensor.clone(), mesh, placements)
        for tensor, (_, mesh, placements) in zip(tensors, entries, strict=True)
    ]
    return nn.ParameterList(sharded), nn.ParameterList(tensors)


@pytest.mark.parametrize("name", OPTIMIZERS)
@run_on_ranks(2)
def test_every_optimizer_with_every_option_matches_the_unsharded_run(name):
    options = get_case(OPTIMIZERS[name].algorithm).filter_supported_options(
        REDUCTION_OPTIONS | ELEMENTWISE_OPTIONS
    )
    for layout in ("fsdp", "tp"):
        compare_with_unsharded(
            layout, lambda model: build_optimizer(name, model.parameters(), **options), 1e-4
        )


@pytest.mark.slow
@parametrize_layouts
@pytest.mark.parametrize("backend", ["llvm", "torch"])
@run_on_layout_ranks
def test_norms_are_computed_over_full_tensors(layout, backend):
    for name in NORM_BASED_OPTIMIZERS:
        optimizer, reference = compare_with_unsharded(
            layout,
            lambda m, n=name: build_optimizer(n, m, backend=backend, **REDUCTION_OPTIONS),
            1e-4,
        )
        torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm, rtol=1e-6, atol=0)
        assert optimizer.grad_norm > REDUCTION_OPTIONS["max_grad_norm"]
        assert is_identical_on_all_ranks(optimizer.grad_norm)


@parametrize_layouts
@run_on_layout_ranks
def test_training_with_autograd_matches_the_unsharded_run(layout):
    sharded = shard_model(build_model(), layout)
    unsharded = build_model()
    start = gather_weights(unsharded)
    replica_count = {"tp": 1, "fsdp+tp": 2}.get(layout, WORLD_SIZES[layout])
    replica_index = dist.get_rank() * replica_count // WORLD_SIZES[layout]
    batches = torch.randn(3, 8, 33)
    for model in (sharded, unsharded):
        optimizer = schuss.LAMB(model, lr=0.05, eps=1e-4, layer_decay=0.5, max_grad_norm=0.1)
        for batch in batches:
            local_batch = batch.chunk(replica_count)[replica_index] if model is sharded else batch
            model(local_batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_updates_close(gather_weights(sharded), gather_weights(unsharded), start, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "hybrid"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float16, dict(state_dtype="int8")),
        (torch.bfloat16, dict(state_dtype="int4")),
        (torch.bfloat16, dict(rounding="compensated", state_dtype="int8", ema_decay=0.5)),
    ],
)
@run_on_layout_ranks
def test_row_shards_round_like_the_unsharded_run(layout, dtype, options):
    compare_with_unsharded(
        layout, lambda model: build_optimizer("adamw", model, **options), 0, dtype
    )


@pytest.mark.parametrize("layout", ["columns", "tp", "fsdp+tp"])
@run_on_layout_ranks
def test_column_shards_support_int8_state(layout):
    with quantize_thin_matrices():
        optimizer, _ = compare_with_unsharded(
            layout, lambda model: build_optimizer("adamw", model, state_dtype="int8"), 0.05
        )
    shapes = {
        gather_full_tensor(s["exp_avg_scale"]).shape
        for s in optimizer.state.values()
        if "exp_avg_int8" in s
    }
    assert shapes == {(256, 1), (33, 2)}


@run_on_ranks(2)
def test_column_shards_support_int4_state():
    with quantize_thin_matrices():
        optimizer, _ = compare_with_unsharded(
            "tp", lambda model: build_optimizer("adamw", model, state_dtype="int4"), 0.3
        )
    shapes = {
        gather_full_tensor(s["exp_avg_int4"]).shape
        for s in optimizer.state.values()
        if "exp_avg_int4" in s
    }
    assert shapes == {(256, 17), (33, 128)}


@pytest.mark.slow
@parametrize_layouts
@run_on_layout_ranks
def test_per_tensor_and_per_unit_clipping_use_global_norms(layout):
    def optimizer_factory(model, name):
        optimizer = build_optimizer(name, model, spike_clip=1.05, adaptive_clip=2.0)
        for param in model.parameters():
            optimizer.set_state(
                param, spike_norm=torch.tensor(9.0), spike_steps=torch.tensor(100.0)
            )
        return optimizer

    for name in ("sgd", "lamb"):
        compare_with_unsharded(layout, functools.partial(optimizer_factory, name=name), 1e-4)


@run_on_ranks(2)
def test_a_nan_in_one_shard_leaves_all_shards_unchanged():
    param = nn.Parameter(distribute_tensor(torch.ones(4, 3), get_mesh(2), [Shard(0)]))
    param.grad = torch.ones_like(param)
    param.grad.to_local()[0, 0] = [1, math.nan][dist.get_rank()]
    with pytest.warns(UserWarning, match="parameter 0 of group 0 was not finite"):
        schuss.SGD([param], lr=0.5, spike_clip=1.05).step()
    assert (gather_full_tensor(param) == 1).all()


@run_on_ranks(2)
def test_shards_of_columns_draw_different_noise():
    ones = torch.ones(64, 256, dtype=torch.bfloat16)
    param = nn.Parameter(distribute_tensor(ones, get_mesh(2), [Shard(1)]))
    param.grad = torch.ones_like(param)
    schuss.SGD([param], lr=2**-9).step()  # Half a bfloat16 ULP.
    assert not is_identical_on_all_ranks(param.to_local())
    assert gather_full_tensor(param).double().mean() == pytest.approx(1 - 2**-9, abs=1e-4)


@run_on_ranks(2)
def test_random_numbers_in_a_rule_do_not_depend_on_the_rank_seed():
    def rule(w, g, *, lr):
        return schuss.Update(torch.randn_like(g) + torch.rand_like(lr) + g.sigmoid().bernoulli())

    placements = Shard(0), Replicate(), Shard(1)
    sharded, unsharded = build_parameter_lists(
        *(((5, 8), get_mesh(2), [placement]) for placement in placements)
    )
    torch.manual_seed(dist.get_rank())
    for model in (sharded, unsharded):
        for param in model:
            param.detach().zero_()
            param.grad = torch.zeros_like(param)
        make_optimizer_class(rule)(model).step()
    *row_sharded_and_replicated, column_sharded = map(gather_full_tensor, sharded)
    assert all(map(torch.equal, row_sharded_and_replicated, unsharded))
    assert len(column_sharded.unique()) == column_sharded.numel()


@run_on_ranks(2)
def test_shards_that_would_split_8_bit_blocks_keep_float_state():
    model = shard_model(build_model(1, hidden=192), "tp")
    optimizer = build_optimizer("adamw", model, state_dtype="int8")
    with pytest.warns(UserWarning, match="'0.down.weight' keeps float32 state"):
        take_steps(model, optimizer, [0])
    assert optimizer.state[model[0].down.weight]["exp_avg"].dtype == torch.float32
    assert "exp_avg_int8" in optimizer.state[model[0].up.weight]


class ReductionOptimizer(schuss.Optimizer):
    """A custom rule that uses every kind of reduction and the global element count."""

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.1}, **options)

    @staticmethod
    def rule(w, g, *, lr):
        centered = g - g.mean()
        # An empty shard must not contribute 0.
        offset = (-1 - g.abs()).max() + (1 + g.abs()).min() / 2
        return schuss.Update(lr * (centered / (1 + centered.norm()) + offset + w.sum() / w.numel()))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llvm", "torch"])
@run_on_ranks(4)
def test_uneven_shards_on_several_meshes_match_the_unsharded_run(backend):
    mesh_2d = get_mesh(2, 2)
    mesh_1d = get_mesh(4)
    for optimizer_factory in (
        ReductionOptimizer,
        lambda params, **options: build_optimizer("lamb", params, **options),
    ):
        sharded, unsharded = build_parameter_lists(
            ((5, 7), mesh_2d, [Shard(0), Shard(1)]),
            ((3, 1), mesh_2d, [Replicate(), Shard(1)]),  # rows without columns
            ((3, 2, 3), mesh_2d, [Shard(2), Shard(1)]),
            ((7,), mesh_2d, [Shard(0), Shard(0)]),
            ((), mesh_2d, [Replicate(), Replicate()]),
            ((2, 9), mesh_1d, [Shard(0)]),
            ((4, 5), mesh_1d, [Shard(1)]),
            ((6, 3), mesh_2d["tp"], [Shard(0)]),
            ((4, 4), None, None),
        )
        start = gather_weights(unsharded)
        norms = []
        for model in (sharded, unsharded):
            optimizer = optimizer_factory(
                model, backend=backend, **REDUCTION_OPTIONS | dict(max_grad_norm=2.0)
            )
            take_steps(model, optimizer, range(3))
            norms.append(optimizer.grad_norm)
        assert_updates_close(gather_weights(sharded), gather_weights(unsharded), start, 1e-4)
        torch.testing.assert_close(*norms)


@run_on_ranks(2)
def test_a_matmul_rule_receives_the_full_matrix():
    class MatmulOptimizer(ReductionOptimizer):
        @staticmethod
        def rule(w, g, *, lr):
            return schuss.Update(lr * (g @ g.T @ g))

    sharded, unsharded = build_parameter_lists(((4, 4), get_mesh(2), [Shard(0)]))
    start = gather_weights(unsharded)
    for model in (sharded, unsharded):
        take_steps(model, MatmulOptimizer(model), [0])
    assert_updates_close(gather_weights(sharded), gather_weights(unsharded), start, 1e-6)


@parametrize_layouts
@run_on_layout_ranks
def test_a_nan_on_one_rank_makes_all_skip(layout):
    for param_name, nonfinite_value in (("0.up.weight", math.nan), ("0.norm.bias", math.inf)):
        model = shard_model(build_model(1), layout)
        reference_model = shard_model(build_model(1), layout)
        optimizer = build_optimizer("lamb", model, max_grad_norm=1.0)
        take_steps(model, optimizer, [0])
        set_gradients(model, 9)
        if dist.get_rank() == WORLD_SIZES[layout] - 1:
            grad = model.get_parameter(param_name).grad
            (grad.to_local() if isinstance(grad, DTensor) else grad).view(-1)[0] = nonfinite_value
        with pytest.warns(UserWarning, match="skipped a step"):
            optimizer.step()
        assert optimizer.skipped_steps == 1
        assert not optimizer.grad_norm.isfinite()
        take_steps(model, optimizer, [1])
        take_steps(
            reference_model, build_optimizer("lamb", reference_model, max_grad_norm=1.0), [0, 1]
        )
        torch.testing.assert_close(
            gather_weights(model), gather_weights(reference_model), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("layout", "name", "options", "expected"),
    [
        ("fsdp", "adamw", {}, 0),
        ("fsdp", "adamw", dict(max_weight_norm=1.0), 0),
        ("fsdp", "adamw", dict(max_grad_norm=1.0), 1),
        ("fsdp", "lamb", dict(max_grad_norm=1.0, state_dtype="int8"), 2),
        ("fsdp", "adamw", dict(cautious=True, max_grad_norm=1.0), 2),
        # Without a global reduction, the gradient presence check needs its own collective.
        ("fsdp", "adamw", dict(cautious=True), 1 + 1),
        ("fsdp", "lamb", dict(cautious=True), 1 + 2),
        ("hybrid", "lamb", {}, 1 + 1),
        ("tp", "lamb", REDUCTION_OPTIONS, 4),
        ("hybrid", "lamb", dict(max_grad_norm=1.0), 3),
        ("fsdp+tp", "lamb", dict(max_grad_norm=1.0), 4),
    ],
)
@run_on_layout_ranks
def test_the_collective_count_is_independent_of_the_tensor_count(layout, name, options, expected):
    for block_count in (1, 4):
        model = shard_model(build_model(block_count), layout)
        optimizer = build_optimizer(
            name, model, layer_decay=0.9 if block_count > 1 else None, **options
        )
        set_gradients(model, 0)
        with record_collectives() as names:
            optimizer.step()
            optimizer.step()
        assert names == ["gloo:all_reduce"] * 2 * expected


@run_on_ranks(2)
def test_each_parameter_is_bound_once():
    for layout in ("fsdp", "tp"):
        model = shard_model(build_model(), layout)
        binding_calls = []
        optimizer = build_optimizer("lamb", model, max_grad_norm=1.0, state_dtype="int8")
        with pytest.MonkeyPatch.context() as patch:
            create_binding = binding_set.create_binding
            patch.setattr(
                binding_set,
                "create_binding",
                lambda *a, m=create_binding, p=binding_calls: p.append(a) or m(*a),
            )
            for _ in range(3):
                model(torch.randn(4, 33)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert len(binding_calls) == len(list(model.parameters()))


@run_on_ranks(2)
def test_ranks_with_different_trace_caches_reduce_the_same_tensors():
    sharded, unsharded = build_parameter_lists(
        *(((n, 11), get_mesh(2), [Shard(0)]) for n in (4, 6, 8))
    )
    start = gather_weights(unsharded)
    for model in (sharded, unsharded):
        optimizer = build_optimizer("lamb", model)
        take_steps(model, optimizer, [0], without=["1"])
        if dist.get_rank() == 0:
            trace._get_trace_cache.cache_clear()
        take_steps(model, optimizer, [1])
    assert_updates_close(gather_weights(sharded), gather_weights(unsharded), start, 1e-4)


@run_on_ranks(2)
def test_sequence_parallel_gradients_are_summed_in_one_collective():
    torch.manual_seed(0)
    unsharded = nn.Sequential(*(nn.LayerNorm(6) for _ in range(3)))
    sharded = parallelize_module(copy.deepcopy(unsharded), get_mesh(2), {"*": SequenceParallel()})
    start = gather_weights(unsharded)
    (batch, target) = torch.randn(2, 3, 4, 6)
    (unsharded(batch) * target).sum().backward()
    output = sharded(batch.chunk(2, 1)[dist.get_rank()]).to_local()
    (output * target.chunk(2, 1)[dist.get_rank()]).sum().backward()
    grads = [param.grad for param in sharded.parameters()]
    assert {grad.placements for grad in grads} == {(Partial(),)}
    before = [grad.to_local().clone() for grad in grads]
    with record_collectives() as names:
        schuss.SGD(sharded, lr=0.1).step()
    schuss.SGD(unsharded, lr=0.1).step()
    assert len(names) == 2  # The first is the gradient presence check.
    assert_updates_close(gather_weights(sharded), gather_weights(unsharded), start, 1e-4)
    assert all(map(torch.equal, before, (grad.to_local() for grad in grads)))


@run_on_ranks(2)
def test_gradients_with_other_placements_or_pending_collectives_are_supported():
    all_placements = [[Shard(0)], [Shard(0)], [Replicate()], [Replicate()]]
    sharded, unsharded = build_parameter_lists(
        *(((4, 6), get_mesh(2), placements) for placements in all_placements), ((4, 6), None, None)
    )
    start = gather_weights(unsharded)
    set_gradients(unsharded, 0)
    grads = [param.grad for param in unsharded]

    def start_all_reduce(grad):
        return functional.all_reduce(grad / 2, "sum", get_mesh(2))

    sharded[0].grad = distribute_tensor(grads[0], get_mesh(2), [Shard(1)])
    sharded[1].grad = DTensor.from_local(grads[1] / 2, get_mesh(2), [Partial()])
    sharded[2].grad = DTensor.from_local(
        grads[2] * 2 * dist.get_rank(), get_mesh(2), [Partial("avg")]
    )
    sharded[3].grad = DTensor.from_local(start_all_reduce(grads[3]), get_mesh(2), [Replicate()])
    sharded[4].grad = start_all_reduce(grads[4])
    for model in (sharded, unsharded):
        schuss.SGD(model, lr=0.1, max_grad_norm=1.0).step()
    assert_updates_close(gather_weights(sharded), gather_weights(unsharded), start, 1e-4)


@run_on_ranks(2)
def test_replaced_state_is_used_and_a_partial_weight_is_refused():
    sharded, unsharded = build_parameter_lists(((5, 3), get_mesh(2), [Shard(0)]))
    start = gather_weights(unsharded)
    for model in (sharded, unsharded):
        optimizer = build_optimizer("adamw", model)
        take_steps(model, optimizer, [0, 1])
        optimizer.state[model[0]]["exp_avg"] = distribute_like(torch.ones(5, 3), model[0])
        take_steps(model, optimizer, [2])
    assert_updates_close(gather_weights(sharded), gather_weights(unsharded), start, 0)

    partial = nn.Parameter(DTensor.from_local(torch.ones(3), get_mesh(2), [Partial()]))
    partial.grad = DTensor.from_local(torch.ones(3), get_mesh(2), [Partial()])
    with pytest.raises(ValueError, match=r"parameter 0 of group 0: .*has a Partial placement"):
        schuss.SGD([partial]).step()


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
@run_on_ranks(2)
def test_averaged_swaps_the_weights_that_fsdp_keeps_unsharded(state_dtype):
    outputs = []
    for model in (
        build_model(1)[0],
        torch.distributed.fsdp.fully_shard(build_model(1)[0], mesh=get_mesh(2)),
    ):
        optimizer = build_optimizer("adamw", model, ema_decay=0.8, state_dtype=state_dtype)
        take_steps(model, optimizer, range(3))
        batch = torch.linspace(-1, 1, 66).view(2, 33)
        with torch.no_grad():  # the root stays gathered after a forward without backward
            before = model(batch)
            with optimizer.averaged():
                inside = model(batch)
            outputs.append((before, inside, model(batch)))
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(before, inside, atol=1e-3)


@run_on_ranks(2)
def test_report_counts_local_shards():
    model = shard_model(build_model(1), "fsdp")
    optimizer = build_optimizer("lion", model.parameters())
    take_steps(model, optimizer, [0])
    (row,) = optimizer.report().rows
    assert row.elements == sum(param.to_local().numel() for param in model.parameters())
    assert (row.state_bytes, row.backend, row.reason) == (4 * row.elements, "llvm", "")
