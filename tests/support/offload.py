"""A simulated GPU that can address host memory, and a meter of its memory and its link."""

import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from schuss._torch_internals import get_local_tensors, has_own_storage
from schuss.backends import host_memory
from schuss.backends.host_memory import is_host_tensor

from support.accelerator import simulate_accelerator

GARBAGE_BYTE = 0xFF  # NaN in every float dtype


@dataclass
class SimulatedDevice:
    """The CPU as a GPU, with a second stream whose writes arrive as late as possible.

    Each host tensor that dies still has a write queued, which fills it with `GARBAGE_BYTE` at the
    next `synchronize()`. New pinned memory holds that byte too.
    """

    host_capacity: float = float("inf")
    pinned_bytes: int = 0
    allocation_count: int = 0  # of host tensors
    synchronization_count: int = 0
    queued_writes: list = field(default_factory=list)

    def allocate_pinned_bytes(self, size):
        if self.pinned_bytes + size > self.host_capacity:
            raise RuntimeError("CUDA error: out of memory")
        self.pinned_bytes += size
        return torch.full((size,), GARBAGE_BYTE, dtype=torch.uint8, device="cpu")

    def synchronize(self, device=None):
        self.synchronization_count += 1
        while self.queued_writes:
            self.queued_writes.pop()[:] = GARBAGE_BYTE


@contextmanager
def simulate_offload_device(host_capacity=float("inf")):
    """Make `state_device` and `grad_device` take effect for CPU weights. Yield the device."""
    device = SimulatedDevice(host_capacity)
    allocate_storage = host_memory.HostMemoryPool.allocate_storage

    def allocate_with_queued_write(pool, byte_count):
        storage = allocate_storage(pool, byte_count)
        device.allocation_count += 1
        for slab in pool._slabs:
            if 0 <= (offset := storage.data_ptr() - slab.memory.data_ptr()) < len(slab.memory):
                target = slab.memory.numpy()[offset : offset + byte_count]
                weakref.finalize(storage, device.queued_writes.append, target)
        return storage

    host_memory.get_pool.cache_clear()
    try:
        with (
            simulate_accelerator(),
            mock.patch.multiple(
                host_memory,
                supports_host_tensors=lambda device: True,
                allocate_pinned_bytes=device.allocate_pinned_bytes,
                synchronize_device=device.synchronize,
            ),
            mock.patch.object(
                host_memory.HostMemoryPool, "allocate_storage", allocate_with_queued_write
            ),
        ):
            yield device
    finally:
        host_memory.get_pool.cache_clear()


def ensure_offload_device(device):
    """Return a context in which the options take effect on `device`: a real GPU, or the CPU."""
    return simulate_offload_device() if device.type == "cpu" else nullcontext()


class DeviceMeter(TorchDispatchMode):
    """Measures the torch operations in its block, on the simulated or the meta device.

    Attributes:
        peak_bytes: The most device memory that tensors created in the block held at one time.
        live_bytes: The device memory that those tensors hold now.
        bytes_to_device: The bytes of host tensors that operations have read.
        bytes_to_host: The bytes of host tensors that operations have written.
    """

    def __init__(self):
        super().__init__()
        self.peak_bytes = 0
        self.live_bytes = 0
        self.bytes_to_device = 0
        self.bytes_to_host = 0
        self._known_storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self._known_storages.update(t.untyped_storage() for t in _list_tensors((args, kwargs)))
        result = func(*args, **kwargs)
        if not (func.is_view or func.overloadpacket is torch.ops.aten.set_):
            self._count_link_bytes(func, args, kwargs)
        is_slab = func is torch.ops.aten.full.default and args[1] == GARBAGE_BYTE
        for tensor in _list_tensors(result):
            storage = tensor.untyped_storage()
            if not (is_slab or is_host_tensor(tensor) or storage in self._known_storages):
                self._known_storages.add(storage)
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result

    def _add_bytes(self, byte_count):
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _count_link_bytes(self, func, args, kwargs):
        name = func.overloadpacket.__name__
        if name.endswith("_like") or name.startswith("new_"):
            return
        overwrites = name in ("copy_", "_foreach_copy_", "zero_", "fill_")
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            byte_count = sum(t.nbytes for t in _list_tensors(value) if is_host_tensor(t))
            is_written = bool(argument.alias_info and argument.alias_info.is_write)
            self.bytes_to_host += byte_count * is_written
            if not (is_written and (overwrites or argument.kwarg_only)):
                self.bytes_to_device += byte_count


def _list_tensors(tree):
    tensors = get_local_tensors([t for t in tree_leaves(tree) if isinstance(t, torch.Tensor)])
    return [t for t in tensors if t.layout == torch.strided and has_own_storage(t)]
