"""The pool of pinned memory, on a simulated device whose writes arrive late."""

import random

import pytest
import torch

from schuss.backends import host_memory
from schuss.backends.host_memory import allocate_host_tensor, get_pool, is_host_tensor

from support.offload import simulate_offload_device

CPU = torch.device("cpu")
MIB = 1 << 20


@pytest.fixture
def device():
    with simulate_offload_device() as simulated:
        get_pool(CPU)
        yield simulated


def allocate_filled(byte_count, value):
    return allocate_host_tensor((byte_count,), (1,), torch.uint8, CPU).fill_(value)


def test_memory_is_reused_only_after_queued_writes_have_arrived(device):
    address = allocate_filled(1000, 1).data_ptr()
    reused = allocate_filled(1000, 2)
    device.synchronize()
    assert reused.data_ptr() == address
    assert (reused == 2).all()


def test_allocation_does_not_synchronize_if_nothing_was_freed(device):
    initial_count = device.synchronization_count
    tensors = [allocate_filled(MIB, value) for value in range(5)]
    assert [tensor[0] for tensor in tensors] == list(range(5))
    assert device.synchronization_count == initial_count


def test_view_keeps_its_memory_allocated(device):
    view = allocate_filled(1000, 1)[10:20].detach()
    allocate_filled(1000, 2)
    device.synchronize()
    assert is_host_tensor(view)
    assert not is_host_tensor(view.clone())
    assert (view == 1).all()


def test_random_allocations_never_overlap_and_freed_ranges_merge(device):
    generator = random.Random(0)
    live = {}
    for _ in range(500):
        value = generator.randrange(20)
        live[value] = allocate_filled(generator.randrange(300_000), value)
    device.synchronize()
    assert all((tensor == value).all() for value, tensor in live.items())
    assert all(tensor.data_ptr() % 64 == 0 for tensor in live.values())
    pinned_bytes = device.pinned_bytes
    assert pinned_bytes < 9 * MIB
    live.clear()
    allocate_filled(2 * MIB, 0)
    assert device.pinned_bytes == pinned_bytes


def test_saved_host_tensor_is_tagged_as_a_cpu_tensor(device):
    meta_tensor = allocate_host_tensor((4,), (1,), torch.float32, torch.device("meta"))
    assert torch.serialization.location_tag(meta_tensor.untyped_storage()) == "cpu"
    assert torch.serialization.location_tag(meta_tensor.clone().untyped_storage()) == "meta"


def test_device_that_sees_other_bytes_is_refused(monkeypatch):
    monkeypatch.setattr(
        host_memory, "wrap_address_as_storage", lambda _, size, device: torch.UntypedStorage(size)
    )
    with simulate_offload_device(), pytest.raises(RuntimeError, match="Omit state_device"):
        allocate_filled(8, 0)


def test_device_other_than_cuda_is_refused():
    with pytest.raises(ValueError, match="need weights on a CUDA device, not on mps"):
        allocate_host_tensor((4,), (1,), torch.float32, torch.device("mps"))


@pytest.mark.parametrize(("limit", "free_mib"), [("max", 744), (str(900 * MIB), 144)])
def test_system_and_container_limits_are_checked_before_pinning(
    limit, free_mib, device, tmp_path, monkeypatch
):
    (tmp_path / "meminfo").write_text("MemTotal: 9000000 kB\nMemAvailable: 1024000 kB\n")
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.current").write_text(f"{700 * MIB}\n")
    (tmp_path / "memory.stat").write_text(f"anon 1\ninactive_file {200 * MIB}\n")
    monkeypatch.setattr(host_memory, "_MEMINFO_PATH", tmp_path / "meminfo")
    monkeypatch.setattr(host_memory, "_CGROUP_DIRECTORY", tmp_path)
    with pytest.raises(MemoryError, match=f"needs 1024 MiB .* only {free_mib} MiB are free"):
        allocate_filled(1024 * MIB, 0)
    assert device.pinned_bytes < MIB
