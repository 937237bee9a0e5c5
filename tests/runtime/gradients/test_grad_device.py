"""With grad_device="cpu", gradients are in host memory, and every result is bitwise the same."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import schuss
from schuss._torch_internals import get_local_tensors
from schuss.backends.host_memory import is_host_tensor
from schuss.runtime.gradients.quantized_gradient import get_quantized_values

from support.cases import assert_identical
from support.offload import DeviceMeter, simulate_offload_device
from support.world import run_on_ranks

OFFLOADED = dict(grad_dtype="int8", grad_device="cpu")


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 136), nn.Tanh(), nn.Linear(136, 128))


def compute_loss(model, seed):
    x = torch.randn(4, 128, generator=torch.Generator().manual_seed(seed))
    return (model(x) - x).square().mean()


def is_in_host_memory(grad):
    if (quantized := get_quantized_values(grad)) is not None:
        return is_host_tensor(quantized) and is_host_tensor(quantized.scales)
    return is_host_tensor(get_local_tensors([grad])[0])


def train(model, optimizer, edit=lambda params: None, set_to_none=True, seed=0):
    """Take three steps, and return the set of `is_in_host_memory` over the matrices' gradients."""
    placements = set()
    params = list(model.parameters())
    for step in range(3):
        for micro_batch in range(2):
            compute_loss(model, seed + 2 * step + micro_batch).backward()
        edit(params)
        placements |= {is_in_host_memory(p.grad) for p in params if p.ndim == 2}
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return placements


@pytest.mark.parametrize("backend", ["llvm", "torch"])
@pytest.mark.parametrize(
    ("options", "edit", "set_to_none"),
    [
        ({"max_grad_norm": 0.01, "state_device": "cpu"}, lambda params: None, True),
        ({}, lambda params: clip_grad_norm_(params, 0.01), True),
        ({}, lambda params: clip_grad_value_(params, 0.001), False),
    ],
)
def test_training_is_bitwise_equal(backend, options, edit, set_to_none):
    models = build_model(), build_model()
    with simulate_offload_device():
        for model, grad_device in zip(models, (None, "cpu"), strict=True):
            optimizer = schuss.AdamW(
                model, backend=backend, grad_dtype="int8", grad_device=grad_device, **options
            )
            assert train(model, optimizer, edit, set_to_none) == {grad_device == "cpu"}
    assert_identical(*(list(model.parameters()) for model in models))


def test_nonfinite_gradient_skips_the_step_and_does_not_reach_the_next():
    weight = nn.Parameter(torch.zeros(32, 128))
    with simulate_offload_device(), warnings.catch_warnings(action="ignore"):
        optimizer = schuss.SGD([weight], 1.0, skip_nonfinite=True, **OFFLOADED)
        for value in (math.inf, 1.0):
            weight.backward(torch.full_like(weight, value))
            optimizer.step()
            optimizer.zero_grad()
    assert weight.eq(-1).all()


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_later_steps_neither_allocate_nor_synchronize(backend):
    model = build_model()
    with simulate_offload_device() as device:
        optimizer = schuss.AdamW(model, backend=backend, **OFFLOADED)
        train(model, optimizer)
        counts = device.allocation_count, device.synchronization_count
        assert train(model, optimizer, lambda params: clip_grad_norm_(params, 0.01)) == {True}
        schuss.backward_and_step(optimizer, compute_loss(model, 0))
        assert (device.allocation_count, device.synchronization_count) == counts


def test_kept_gradient_is_not_overwritten_and_its_memory_is_reused_after_a_synchronization():
    weight = nn.Parameter(torch.zeros(32, 128))
    with simulate_offload_device() as device:
        optimizer = schuss.SGD([weight], 1.0, **OFFLOADED)
        previous_grad = None
        for value in (1.0, 2.0, 4.0, 8.0):
            weight.backward(torch.full_like(weight, value))
            device.synchronize()  # Delivers the late writes to memory that was freed.
            assert previous_grad is None or previous_grad.eq(value / 2).all()
            previous_grad = weight.grad
            optimizer.step()
            optimizer.zero_grad()
    assert weight.eq(-15).all()


def test_device_holds_no_gradient_after_backward():
    weights = [nn.Parameter(torch.zeros(128, 128)) for _ in range(32)]
    live_bytes = {}
    for grad_device in (None, "cpu"):
        with simulate_offload_device():
            optimizer = schuss.SGD(
                weights, backend="torch", grad_dtype="int8", grad_device=grad_device
            )
            weights[0].sum().backward()  # Allocates the workspace.
            optimizer.zero_grad()
            with DeviceMeter() as meter:
                sum(weight.sum() for weight in weights).backward()
            live_bytes[grad_device] = meter.live_bytes
            optimizer.zero_grad()
    element_count = sum(weight.numel() for weight in weights)
    assert live_bytes["cpu"] < 0.1 * element_count < element_count <= live_bytes[None]


def test_grad_device_applies_per_group_and_not_to_cpu_weights():
    weights = [nn.Parameter(torch.zeros(32, 128)) for _ in range(2)]
    optimizer = schuss.SGD(weights[:1], grad_dtype="int8")
    optimizer.add_param_group({"params": weights[1:], "grad_device": "cpu"})
    sum(weight.sum() for weight in weights).backward()
    assert [is_in_host_memory(weight.grad) for weight in weights] == [False, False]
    optimizer.zero_grad()
    with simulate_offload_device():
        sum(weight.sum() for weight in weights).backward()
    assert [is_in_host_memory(weight.grad) for weight in weights] == [False, True]


def test_insufficient_host_memory_raises_and_keeps_the_gradient():
    weight = nn.Parameter(torch.zeros(32, 128))
    with simulate_offload_device(host_capacity=1024):
        _optimizer = schuss.SGD([weight], **OFFLOADED)
        with pytest.raises(MemoryError, match="pinned host memory"):
            weight.sum().backward()
    assert weight.grad.eq(1).all()


@run_on_ranks(2)
def test_distributed_gradients_are_offloaded_unquantized_and_bitwise_equal():
    from torch.distributed.fsdp import fully_shard

    for wrap in (fully_shard, DistributedDataParallel):
        final_weights = []
        for options in ({}, OFFLOADED):
            model = wrap(build_model())
            with simulate_offload_device() as device, warnings.catch_warnings(action="ignore"):
                optimizer = schuss.AdamW(model, **options)
                placements = train(
                    model,
                    optimizer,
                    lambda params: clip_grad_norm_(params, 0.01),
                    seed=10 * torch.distributed.get_rank(),
                )
            assert placements == {bool(options)}
            assert device.allocation_count == (2 if options else 0)
            final_weights.append(get_local_tensors(list(model.parameters())))
        assert_identical(*final_weights)


@run_on_ranks(2)
def test_step_sees_edits_through_an_alias_of_an_fsdp2_gradient():
    from torch.distributed.fsdp import fully_shard

    for is_assigned in (False, True):
        model = fully_shard(build_model())
        weight = model[0].weight
        before = weight.to_local().detach().clone()
        with simulate_offload_device(), warnings.catch_warnings(action="ignore"):
            optimizer = schuss.SGD(model, 1.0, **OFFLOADED)
            if is_assigned:
                weight.grad = torch.zeros_like(weight)
            else:
                compute_loss(model, 0).backward()
            alias = weight.grad.to_local().view(-1)
            compute_loss(model, 1).backward()
            assert is_in_host_memory(weight.grad) != is_assigned
            alias.fill_(0.5)
            optimizer.step()
        assert weight.to_local().equal(before - 0.5)


@run_on_ranks(2)
def test_small_gradients_do_not_keep_the_reduction_buffer_of_fsdp2_alive():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(build_model())
    with simulate_offload_device(), warnings.catch_warnings(action="ignore"):
        _optimizer = schuss.SGD(model, **OFFLOADED)
        compute_loss(model, 0).backward()
    for shard in get_local_tensors([param.grad for param in model.parameters()]):
        assert shard.untyped_storage().nbytes() == shard.nbytes
