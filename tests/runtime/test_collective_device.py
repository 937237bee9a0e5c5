"""Collectives run on the weight's device, which need not be the current one."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from schuss.distributed import work_group as work_group_module
from schuss.distributed.sharding import get_collective_device
from schuss.distributed.work_group import WorkGroup

WEIGHT_DEVICE = torch.device("cuda", 1)


class CudaTransferRecorder(TorchFunctionMode):
    """Records the target of each `Tensor.to` a CUDA device, and leaves the tensor on the CPU."""

    def __init__(self):
        super().__init__()
        self.devices = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and str(args[-1]).startswith("cuda"):
            self.devices.append(torch.device(args[-1]))
            return args[0]
        return function(*args, **kwargs or {})


@pytest.fixture
def work_group():
    """The `share_work` group of a weight on `cuda:1`, as rank 1 of 2 sees it."""
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        weight = SimpleNamespace(device=WEIGHT_DEVICE, shape=(4, 4))
        yield WorkGroup.for_parameter(weight, replicated=True)
    finally:
        dist.destroy_process_group()


def test_all_reduce_uses_the_weight_device(work_group):
    with CudaTransferRecorder() as recorder:
        work_group.all_reduce_any(True)
    assert recorder.devices == [WEIGHT_DEVICE]


def test_scatter_uses_the_weight_device(work_group, monkeypatch):
    gathered = SimpleNamespace(redistribute=lambda *_: torch.ones(2, 4, 4))
    monkeypatch.setattr(work_group_module, "make_dtensor", lambda *_: gathered)
    with CudaTransferRecorder() as recorder:
        work_group.scatter_from_owners([torch.ones(4, 4)], [1], 0b11, torch.empty(0))
    assert recorder.devices == [WEIGHT_DEVICE]


def test_offloaded_weights_use_the_mesh_device_type():
    mesh = SimpleNamespace(device_type="cuda")
    assert get_collective_device(mesh, torch.device("cpu")) == torch.device("cuda")
