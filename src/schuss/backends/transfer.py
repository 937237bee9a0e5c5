"""Asynchronous copies between the host and a device, including during CUDA graph capture."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_HOST_DEVICE_TYPE = "cpu"
_ALIGNMENT = 64
_MIN_RESERVED_BYTES = 1 << 20
# The unused end of each pinned block. These views keep the blocks alive for graph replays.
_reserved_blocks: list[Tensor] = []


class CaptureError(RuntimeError):
    """Raised for a step that a CUDA graph could not replay correctly."""

    def __str__(self) -> str:
        return f"this step cannot be captured in a CUDA graph: {self.args[0]}"


def is_capturing() -> bool:
    """Return whether the current stream is being captured into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_accelerator(device: torch.device) -> bool:
    """Return whether reading a value on `device` requires a synchronization."""
    return device.type != _HOST_DEVICE_TYPE


def is_host_readable(tensor: Tensor) -> bool:
    """Return whether `tensor` can be read now without a synchronization."""
    return not (is_accelerator(tensor.device) or is_capturing())


def reserve_pinned_memory(size: int) -> None:
    """Reserve at least `size` pinned bytes, which torch 2.10 cannot allocate during a capture."""
    size += _MIN_RESERVED_BYTES
    use_pinned_memory = torch.cuda.is_initialized()
    if (
        not _reserved_blocks
        or len(_reserved_blocks[-1]) < size
        or (use_pinned_memory and not _reserved_blocks[-1].is_pinned())
    ):
        with torch.inference_mode(False):
            block = torch.empty(
                2 * size, dtype=torch.uint8, device="cpu", pin_memory=use_pinned_memory
            )
        _reserved_blocks.append(block)


def copy_to_reserved_memory(table: Tensor) -> Tensor:
    """Return a copy of `table` in reserved memory. Replays read it, so it is never reused."""
    size = -(-table.nbytes // _ALIGNMENT) * _ALIGNMENT
    if not _reserved_blocks or len(_reserved_blocks[-1]) < size:
        raise CaptureError(
            "the pinned memory for kernel tables is exhausted. Take a step outside a graph, which "
            "reserves more"
        )
    copy = _reserved_blocks[-1][: table.nbytes].view(table.dtype).view(table.shape)
    copy.numpy()[...] = table.numpy()
    _reserved_blocks[-1] = _reserved_blocks[-1][size:]
    return copy


class AsyncHostCopy:
    """An asynchronous copy of a tensor's current values to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor if tensor.is_meta else tensor.to("cpu", non_blocking=True, copy=True)
        self._event = None if tensor.is_meta or tensor.is_cpu else torch.Event(tensor.device)
        if self._event:
            self._event.record(torch.accelerator.current_stream(tensor.device))

    @property
    def is_ready(self) -> bool:
        return not self._copy.is_meta and (self._event is None or self._event.query())

    def get_values(self) -> Any:
        """Wait until the copy has completed, and return the values as nested lists."""
        if self._event:
            self._event.synchronize()
        return self._copy.tolist()


class HostCopyQueue[Context]:
    """Reads device values without synchronizing: each is returned later, in FIFO order.

    Every value carries a context, which is whatever the reader needs to interpret it. During CUDA
    graph capture the queue neither accepts nor returns values.
    """

    def __init__(self) -> None:
        self._entries: deque[tuple[AsyncHostCopy, Context]] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def is_ready(self) -> bool:
        """Whether every copy has completed, so that `pop_completed` would empty the queue."""
        return not is_capturing() and all(copy.is_ready for copy, _ in self._entries)

    def start_copy(self, tensor: Tensor, context: Context) -> None:
        """Start copying the current values of `tensor`. A meta tensor has none, and is ignored."""
        if not (tensor.is_meta or is_capturing()):
            self._entries.append((AsyncHostCopy(tensor), context))

    def pop_completed(self, *, wait: bool = False) -> Iterator[tuple[Any, Context]]:
        """Remove and yield the values and context of each completed copy, or with `wait` of all."""
        while self._entries and not is_capturing() and (wait or self._entries[0][0].is_ready):
            copy, context = self._entries.popleft()
            yield copy.get_values(), context

    def clear(self) -> None:
        self._entries.clear()
