"""A step reads nothing from the device. On the meta device, any read raises."""

import pytest
import torch

import schuss
from schuss.backends import transfer
from schuss.runtime import shared_state
from schuss.runtime.binding import state_builder, step_counter

from support.cases import (
    ALL_OPTIONS,
    CLASSES_BY_ALGORITHM,
    get_case,
    make_weights,
    parametrize_cases,
    run_steps,
)

META = torch.device("meta")


def make_meta_scalar(number):
    return torch.full((), number, device=META)


def make_meta_weights():
    shapes = [(64, 64), (6, 4)]
    return [torch.empty(s, dtype=torch.bfloat16, device=META, requires_grad=True) for s in shapes]


@parametrize_cases(
    [get_case(name) for name in CLASSES_BY_ALGORITHM if name not in ("SOAP", "Shampoo")]
)
@pytest.mark.parametrize("tensors", [False, True])
def test_step_does_not_synchronize_with_any_option(case, tensors):
    options = case.filter_supported_options(ALL_OPTIONS)
    options |= dict(spike_clip=2.0, adaptive_clip=0.1) if tensors else {}
    state_dtype = "int4" if tensors else "int8"
    optimizer = case.build(params := make_meta_weights(), state_dtype=state_dtype, **options)
    (group,) = optimizer.param_groups
    if tensors:
        keys = group.keys() & {"lr", "weight_decay", "momentum", *options} - {"cautious"}
        group |= {key: make_meta_scalar(0.1) for key in keys} | {"initial_lr": 0.1}
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.cosine(10))
    for step in range(3):
        params[0].grad = torch.empty_like(params[0])
        params[1].grad = torch.empty_like(params[1]) if step != 1 else None
        optimizer.step()
        scheduler.step()
    assert optimizer.grad_norm.is_meta
    assert all(tensor.is_meta for entry in optimizer.state.values() for tensor in entry.values())
    assert len(optimizer.state) == 2


def test_rebinding_does_not_read_the_step_count(monkeypatch):
    optimizer = schuss.AdamW(params := make_meta_weights(), lr=make_meta_scalar(0.1))
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer.step()
    count = optimizer.state[params[0]]["step"]
    for module in (step_counter, state_builder):
        monkeypatch.setattr(module, "parse_step_count", None)
    optimizer.param_groups[0]["l2"] = 0.1
    optimizer.step()
    assert optimizer.state[params[0]]["step"] is count


class FakeCudaTensor(torch.Tensor):
    """A CPU tensor that reports a CUDA device."""

    device = torch.device("cuda")


class ManualHostCopy:
    """Replaces `AsyncHostCopy`, and completes when the test sets `is_ready`."""

    is_ready = False

    def __init__(self, tensor):
        self.get_values = tensor.clone().tolist


def test_invalid_device_lr_raises_when_its_copy_completes(monkeypatch):
    monkeypatch.setattr(transfer, "AsyncHostCopy", ManualHostCopy)
    with pytest.raises(ValueError, match="lr must be in"):
        schuss.AdamW(make_weights(), lr=torch.tensor(-1.0).as_subclass(FakeCudaTensor))
    optimizer = schuss.AdamW(
        make_weights(), lr=(lr := torch.tensor(0.1).as_subclass(FakeCudaTensor))
    )
    lr.fill_(-1.0)
    run_steps(optimizer)
    monkeypatch.setattr(ManualHostCopy, "is_ready", True)
    with pytest.raises(ValueError, match=r"lr must be in .* is -1\.0"):
        optimizer.step()


def test_skipped_steps_are_reported_when_their_copy_completes(monkeypatch):
    monkeypatch.setattr(transfer, "AsyncHostCopy", ManualHostCopy)
    monkeypatch.setattr(shared_state, "is_host_readable", lambda tensor: False)
    optimizer = schuss.Lion(make_weights(), skip_nonfinite=True)
    run_steps(optimizer, steps=101, scale=torch.nan)
    monkeypatch.setattr(ManualHostCopy, "is_ready", True)
    with pytest.warns(UserWarning, match="skipped a step"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="102 steps in a row"):
        optimizer.step()
