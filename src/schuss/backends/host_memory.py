"""Tensors that belong to a GPU, but whose bytes are in pinned host memory.

Under unified addressing, a CUDA kernel can use the address of pinned memory as it is. So such a
*host tensor* is given the GPU as its `device`. Every access to it, by a kernel or by torch, is then
queued on a stream like an access to any other tensor of that GPU, and `tensor.to(device)` does not
copy it. The host never reads or writes the bytes itself. Only their reuse needs a synchronization.
"""

import math
import threading
import weakref
from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from schuss._torch_internals import wrap_address_as_storage
from schuss.backends.transfer import CaptureError, is_accelerator, is_capturing
from schuss.compiler.program import Shape

_ALIGNMENT = 512  # as in torch's CUDA allocator, so that kernels take the same vectorized branches
_MIN_SLAB_BYTES = 1 << 21
_MAX_SHARED_SLAB_BYTES = 1 << 29
_SYSTEM_RESERVE_BYTES = 1 << 28  # Pinned memory cannot be swapped out, so some must remain.
_MEMINFO_PATH = Path("/proc/meminfo")
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_LOCATION_TAG_PRIORITY = 7  # Lower than those of torch's own devices, which begin at 10.

_host_storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def is_offloaded(option_value: str | None, device: torch.device) -> bool:
    """Return whether this `state_device` or `grad_device` has an effect for weights on `device`."""
    return option_value == "cpu" and is_accelerator(device)


def is_host_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor`, a local tensor, shares a storage from `allocate_host_tensor`."""
    return tensor.layout == torch.strided and tensor.untyped_storage() in _host_storages


def allocate_host_tensor(
    shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return an uninitialized host tensor of `device`. `strides` must be dense.

    Raises:
        MemoryError: If the host has too little memory.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    if device.type == "meta" or not byte_count:
        storage = UntypedStorage(byte_count, device=device)
    else:
        storage = get_pool(device).allocate_storage(byte_count)
    _host_storages.add(storage)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def stage_on_device(tensor: Tensor) -> Tensor:
    """Return a copy in device memory if `tensor` is a host tensor, and else `tensor`."""
    return tensor.clone() if is_host_tensor(tensor) else tensor


@dataclass(eq=False)
class _Slab:
    """One pinned allocation, and its unused byte ranges in ascending order."""

    memory: Tensor
    free_ranges: list[tuple[int, int]] = field(init=False)

    def __post_init__(self) -> None:
        self.free_ranges = [(0, len(self.memory))]

    def take_range(self, size: int) -> int | None:
        """Mark the first free `size` bytes as used, and return their offset, or None."""
        for index, (start, end) in enumerate(self.free_ranges):
            if end - start >= size:
                self.free_ranges[index : index + 1] = [(start + size, end)] * (start + size < end)
                return start
        return None

    def free_range(self, start: int, end: int) -> None:
        """Mark a range as unused, and merge it with adjacent ones."""
        insort(self.free_ranges, (start, end))
        merged = self.free_ranges[:1]
        for range_start, range_end in self.free_ranges[1:]:
            if merged[-1][1] == range_start:
                merged[-1] = (merged[-1][0], range_end)
            else:
                merged.append((range_start, range_end))
        self.free_ranges = merged


class HostMemoryPool:
    """Divides pinned slabs among the host tensors of one device, and keeps them for reuse.

    torch rounds a pinned allocation up to a power of two, which would waste up to half of it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slabs: list[_Slab] = []
        # The ranges of dead storages, which queued kernels may still access. A finalizer only
        # appends here, since it may run in any thread, in a forked child or during a capture.
        self._released: deque[tuple[_Slab, int, int]] = deque()
        self._lock = threading.Lock()

    @property
    def pinned_bytes(self) -> int:
        return sum(len(slab.memory) for slab in self._slabs)

    def allocate_storage(self, byte_count: int) -> UntypedStorage:
        """Return a storage of the pool's device, which returns to the pool when it dies."""
        if is_capturing():
            raise CaptureError("host memory must be allocated in a step outside the graph")
        size = -(-byte_count // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            self._reclaim_released()
            slab, offset = self._take_range(size)
        storage = wrap_address_as_storage(slab.memory.data_ptr() + offset, byte_count, self._device)
        weakref.finalize(storage, self._released.append, (slab, offset, offset + size))
        return storage

    def _reclaim_released(self) -> None:
        """Wait for all streams of the device, and free the ranges that were released before."""
        released = [self._released.popleft() for _ in range(len(self._released))]
        if released:
            synchronize_device(self._device)
        for slab, start, end in released:
            slab.free_range(start, end)

    def _take_range(self, size: int) -> tuple[_Slab, int]:
        """Return the slab and offset of `size` unused bytes. Slabs grow with the pool."""
        for slab in self._slabs:
            if (offset := slab.take_range(size)) is not None:
                return slab, offset
        shared_size = min(max(self.pinned_bytes, _MIN_SLAB_BYTES), _MAX_SHARED_SLAB_BYTES)
        slab = _Slab(self._pin_slab(1 << (max(size, shared_size) - 1).bit_length()))
        slab.take_range(size)
        self._slabs.append(slab)
        return slab, 0

    def _pin_slab(self, size: int) -> Tensor:
        """Return `size` pinned bytes. Linux would end the process rather than refuse them."""
        message = (
            f"state_device='cpu' or grad_device='cpu' needs {size >> 20} MiB of pinned host memory "
            f"beyond the {self.pinned_bytes >> 20} MiB in use, but {{}}. Free host memory, choose "
            "a smaller state_dtype, or set the option for only some parameter groups"
        )
        available = read_available_bytes() - _SYSTEM_RESERVE_BYTES
        if size > available:
            raise MemoryError(message.format(f"only {int(max(available, 0)) >> 20} MiB are free"))
        try:
            return allocate_pinned_bytes(size)
        except RuntimeError as error:
            raise MemoryError(message.format(f"the allocation failed ({error})")) from error


@cache
def get_pool(device: torch.device) -> HostMemoryPool:
    """Return the pool of `device`, or raise if its kernels cannot address host memory."""
    if not supports_host_tensors(device):
        raise ValueError(
            f"state_device='cpu' and grad_device='cpu' need weights on a CUDA device, not on "
            f"{device}. Omit these options"
        )
    _verify_addressing(device)
    _register_location_tag()
    return HostMemoryPool(device)


def _verify_addressing(device: torch.device) -> None:
    """Raise unless the host and the device see the same bytes at a pinned address."""
    memory = allocate_pinned_bytes(_ALIGNMENT).fill_(1)
    storage = wrap_address_as_storage(memory.data_ptr(), len(memory), device)
    device_view = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    # Use a kernel, and a copy in each direction that state can take.
    device_view.copy_(device_view.clone() + 1)
    device_view.copy_(device_view.cpu() + 1)
    device_view.add_(1)
    synchronize_device(device)
    if not (memory == 4).all():
        raise RuntimeError(
            f"{device} does not read and write pinned host memory correctly. Omit state_device "
            "and grad_device"
        )


@cache
def _register_location_tag() -> None:
    """Make `torch.save` record host tensors as CPU tensors."""
    torch.serialization.register_package(
        _LOCATION_TAG_PRIORITY,
        lambda storage: "cpu" if storage in _host_storages else None,
        lambda storage, location: None,
    )


def read_available_bytes() -> float:
    """Return the memory that the system and the container can still give, or inf if unknown."""
    if not _MEMINFO_PATH.exists():
        return math.inf
    available = _read_counters(_MEMINFO_PATH).get("MemAvailable:", math.inf) * 1024
    limit_path = _CGROUP_DIRECTORY / "memory.max"
    if limit_path.exists() and (limit := limit_path.read_text().strip()) != "max":
        counters = _read_counters(_CGROUP_DIRECTORY / "memory.stat")
        reclaimable = counters.get("active_file", 0) + counters.get("inactive_file", 0)
        used = int((_CGROUP_DIRECTORY / "memory.current").read_text()) - reclaimable
        available = min(available, int(limit) - used)
    return available


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


# Only the next three functions differ between a GPU and the simulated device of the tests.


def supports_host_tensors(device: torch.device) -> bool:
    return device.type == "cuda"


def allocate_pinned_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def synchronize_device(device: torch.device) -> None:
    torch.cuda.synchronize(device)
