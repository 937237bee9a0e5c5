"""Counts the device's memory and the link's bytes at Llama 8B's shapes, on the meta device."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

import schuss
from benchmarks.shapes import get_llama_8b_shapes
from schuss.backends import host_memory
from schuss.backends.eager import TorchLauncher
from schuss.backends.host_memory import is_host_tensor
from schuss.runtime.gradients import quantized_gradient

from support.offload import DeviceMeter

pytestmark = pytest.mark.slow

PARAMETER_COUNT = 8_030_261_248


def build_llama_8b():
    embedding_shape, *other_shapes = get_llama_8b_shapes()
    with torch.device("meta"):
        layers = [nn.Embedding(*embedding_shape)]
        layers += [
            nn.RMSNorm(shape) if len(shape) == 1 else nn.Linear(*reversed(shape), bias=False)
            for shape in other_shapes
        ]
        model = nn.Sequential(*layers).bfloat16()
    assert sum(param.numel() for param in model.parameters()) == PARAMETER_COUNT
    return model


@pytest.fixture
def link_bytes(monkeypatch):
    """Replace each launch with a count of the host tensors' bytes that its kernels access."""
    counts = Counter()

    def count_bytes(launcher, kernel_indices):
        for kernel in map(launcher.program.kernels.__getitem__, kernel_indices):
            # A skipped store leaves memory as it is, so a compiled kernel loads only `loads`.
            for direction, names in (("to_device", kernel.loads), ("to_host", kernel.stores)):
                for name in launcher.tensors.keys() & set(names):
                    tensors = zip(launcher.tensors[name], launcher.active_mask, strict=True)
                    counts[direction] += sum(
                        tensor.nbytes
                        for tensor, is_active in tensors
                        if is_active and is_host_tensor(tensor)
                    )

    monkeypatch.setattr(TorchLauncher, "run_kernels", count_bytes)
    return counts


def list_host_tensors(optimizer):
    tensors = (tensor for entry in optimizer.state.values() for tensor in entry.values())
    return list(filter(is_host_tensor, tensors))


def take_first_step(**options):
    """Return an optimizer after a step, and the peak of the device bytes that this allocated."""
    model = build_llama_8b()
    for param in model.parameters():
        param.grad = torch.empty_like(param)
    with DeviceMeter() as meter:
        optimizer = schuss.AdamW(model, state_device="cpu", max_grad_norm=1.0, **options)
        optimizer.step()
    return optimizer, meter.peak_bytes


@pytest.mark.parametrize(("state_dtype", "host_bytes"), [("int4", 1.13), ("float32", 8.0)])
def test_adamw_state_is_on_the_host_and_crosses_the_link_once(state_dtype, host_bytes, link_bytes):
    optimizer, peak_bytes = take_first_step(state_dtype=state_dtype)
    state_sizes = [tensor.nbytes for tensor in list_host_tensors(optimizer)]
    state_bytes = sum(state_sizes)
    assert state_bytes / PARAMETER_COUNT == pytest.approx(host_bytes, rel=0.01)
    assert peak_bytes < 0.001 * PARAMETER_COUNT
    link_bytes.clear()
    optimizer.step()
    assert link_bytes == {"to_device": state_bytes, "to_host": state_bytes}

    pool = host_memory.HostMemoryPool(torch.device("meta"))
    with mock.patch.object(pool, "_pin_slab", lambda size: torch.empty(size, device="meta")):
        for size in state_sizes:
            pool._take_range(size)
    assert pool.pinned_bytes < 1.07 * state_bytes


def test_checkpoint_adds_under_half_a_byte_per_parameter(link_bytes):
    optimizer, _ = take_first_step(state_dtype="int4")
    with DeviceMeter() as meter:
        optimizer.load_state_dict(optimizer.state_dict())
    assert meter.peak_bytes < 0.5 * PARAMETER_COUNT


def test_ema_and_mode_switch_add_under_half_a_byte_per_parameter(link_bytes):
    optimizer, first_step_bytes = take_first_step(state_dtype="int4", ema_decay=0.999)
    with DeviceMeter() as meter:
        optimizer.eval()
        optimizer.train()
    assert max(first_step_bytes, meter.peak_bytes) < 0.5 * PARAMETER_COUNT


def compute_loss(model):
    """Return a loss that uses each layer once, on one token."""
    embedding, *layers = model
    losses = [embedding(torch.zeros(1, dtype=torch.long, device="meta")).sum()]
    losses += [layer(layer.weight.new_ones(layer.weight.shape[-1])).sum() for layer in layers]
    return sum(losses)


def test_training_with_both_options_peaks_under_two_and_a_half_bytes_per_parameter(link_bytes):
    options = dict(state_dtype="int4", grad_dtype="int8", state_device="cpu", grad_device="cpu")
    with DeviceMeter() as meter:
        model = build_llama_8b()
        meter.peak_bytes = meter.live_bytes  # The layers were built in float32.
        optimizer = schuss.AdamW(model, max_grad_norm=1.0, **options)
        for _ in range(2):
            for _ in range(2):
                # Meta gradients are otherwise left unquantized.
                with (
                    mock.patch.object(torch.Tensor, "is_meta", False),
                    mock.patch.multiple(quantized_gradient, has_valid_storage=lambda _: True),
                ):
                    compute_loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 2.0 < meter.peak_bytes / PARAMETER_COUNT < 2.5
    state_bytes = sum(tensor.nbytes for tensor in list_host_tensors(optimizer))
    gradient_bytes = PARAMETER_COUNT * (1 + 4 / 128)  # with a float32 scale for each block
    # Each micro-batch writes the gradients. The second one, the norm and the update read them.
    bytes_per_step = {key: count / 2 for key, count in link_bytes.items()}
    expected = dict(
        to_device=state_bytes + 3 * gradient_bytes, to_host=state_bytes + 2 * gradient_bytes
    )
    assert bytes_per_step == pytest.approx(expected, rel=1e-3)
