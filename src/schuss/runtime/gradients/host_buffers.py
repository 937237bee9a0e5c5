"""The host memory of a weight's gradient under `grad_device="cpu"`, which is kept between steps."""

import torch
from torch import Tensor

from schuss._torch_internals import count_storage_tensors
from schuss.compiler.program import Shape
from schuss.state.allocator import StateAllocator


class HostBufferCache:
    """Allocates the host tensors of one weight's gradient, and reuses those of the previous one.

    Returning memory to the pool would cost a device synchronization. A reused buffer needs none,
    since its next write is queued after the step that read it.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[Shape, torch.dtype, torch.device, Shape | None], Tensor] = {}

    def allocate_empty(
        self,
        shape: Shape,
        *,
        dtype: torch.dtype,
        device: torch.device,
        strides: Shape | None = None,
    ) -> Tensor:
        """Return an uninitialized host tensor, which is contiguous if `strides` is None."""
        key = tuple(shape), dtype, device, strides
        buffer = self._buffers.get(key)
        # A gradient that the user has kept must not be overwritten.
        if buffer is None or count_storage_tensors(buffer.untyped_storage()) > 1:
            buffer = StateAllocator(device, "cpu").allocate_empty(shape, dtype, strides)
            self._buffers[key] = buffer
        return buffer.detach()
