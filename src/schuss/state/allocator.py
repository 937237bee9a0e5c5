"""Allocates the tensors that persist in `optimizer.state`."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from schuss._torch_internals import (
    NO_TORCH_FUNCTION,
    get_local_tensors,
    has_own_storage,
    replace_local_tensor,
)
from schuss.backends.host_memory import allocate_host_tensor, is_host_tensor, is_offloaded
from schuss.compiler.program import Shape
from schuss.state.memory import compute_contiguous_strides, has_strides


class OffloadedTensor(Tensor):
    """State under `state_device="cpu"`, which `to(device)` and `deepcopy` leave in host memory.

    Frameworks move an optimizer's state with `to(device)`: Lightning to the CPU and back around
    each `fit`, and accelerate in `prepare`. On the CPU this tensor is ordinary memory, and on an
    accelerator it is a host tensor. All other operations, and pickling, give plain tensors.
    """

    __torch_function__ = NO_TORCH_FUNCTION

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        probe = self.new_empty((0,) * self.ndim)
        target = probe.to(*args, **kwargs)  # Parses the arguments of all overloads.
        is_conversion = target.dtype != self.dtype or kwargs.keys() & {"copy", "memory_format"}
        if target is probe or is_conversion:
            return super().to(*args, **kwargs)
        return _copy_to_host(self, target.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        duplicate = _copy_to_host(self, self.device)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.detach()
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)


def mark_offloaded(tensor: Tensor) -> Tensor:
    """Return a plain `tensor` as an `OffloadedTensor` with the same memory, and else `tensor`."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not tensor.ndim:
        return tensor
    alias = tensor.detach()  # `as_subclass` would keep `tensor` alive as the base of a view.
    alias.__class__ = OffloadedTensor
    vars(alias).update(vars(tensor))
    return alias


@dataclass(frozen=True)
class StateAllocator:
    """Decides which memory holds the state of a weight whose kernels run on `device`.

    Every state tensor that a kernel uses is either allocated here or passed through
    `move_tensor`. Temporaries of a conversion are ordinary tensors until they are moved.

    Attributes:
        device: The device of the weight, and of every tensor that is returned.
        memory_device: The value of `state_device` or `grad_device`. With "cpu", the tensors are
            `OffloadedTensor`s, and on an accelerator host tensors: see `backends/host_memory.py`.
    """

    device: torch.device
    memory_device: str | None = None

    @property
    def uses_host_memory(self) -> bool:
        return is_offloaded(self.memory_device, self.device)

    def allocate_empty(
        self, shape: Shape, dtype: torch.dtype, strides: Shape | None = None
    ) -> Tensor:
        """Return an uninitialized state tensor, which is contiguous if `strides` is None."""
        if strides is None:
            strides = compute_contiguous_strides(shape)
        if self.uses_host_memory:
            return mark_offloaded(allocate_host_tensor(shape, strides, dtype, self.device))
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        return self._mark_if_offloaded(tensor)

    def allocate_counter(self, count: float, dtype: torch.dtype) -> Tensor:
        """Return a 0-d step counter that holds `count`. It is always in the device's memory."""
        return torch.full((), count, dtype=dtype, device=self.device)

    def ensure_addressable(self, tensor: Tensor) -> Tensor:
        """Return `tensor` if kernels on `device` can address its memory, and else a copy."""
        return Tensor.to(tensor, self.device)  # `OffloadedTensor.to` would pin memory.

    def move_tensor(self, tensor: Tensor, strides: Shape | None = None) -> Tensor:
        """Return `tensor` if it can serve as state with `strides`, and else a copy that can.

        With `strides=None`, the result is contiguous.
        """
        if strides is None:
            strides = compute_contiguous_strides(tensor.shape)
        tensor = self.ensure_addressable(tensor)
        if has_strides(tensor, strides) and is_host_tensor(tensor) == self.uses_host_memory:
            return self._mark_if_offloaded(tensor)
        return self.allocate_empty(tensor.shape, tensor.dtype, strides).copy_(tensor)

    def clone_tensor(self, tensor: Tensor) -> Tensor:
        """Return a copy of `tensor` with the same class, sharding and kind of memory."""
        (local,) = get_local_tensors([tensor])
        if self.uses_host_memory and is_host_tensor(local):
            return replace_local_tensor(tensor, _copy_to_host(local, local.device))
        return tensor.detach().clone()

    def offload_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in host memory, with the same sharding, if this allocator uses that.

        A scalar, a tensor of another device and a quantized subclass are returned unchanged.
        """
        (local,) = get_local_tensors([tensor])
        is_plain = local.layout == torch.strided and has_own_storage(local)
        is_movable = is_plain and local.device == self.device and local.ndim > 0
        if not is_movable:
            return tensor
        if self.uses_host_memory and not is_host_tensor(local):
            return replace_local_tensor(tensor, _copy_to_host(local, local.device))
        return self._mark_if_offloaded(tensor)

    def _mark_if_offloaded(self, tensor: Tensor) -> Tensor:
        return mark_offloaded(tensor) if self.memory_device else tensor


def _copy_to_host(tensor: Tensor, device: torch.device) -> Tensor:
    """Return an `OffloadedTensor` of `device`, with the values and strides of `tensor.clone()`."""
    strides = torch.empty_like(tensor, device="meta").stride()
    duplicate = StateAllocator(device, "cpu").allocate_empty(tensor.shape, tensor.dtype, strides)
    return duplicate.copy_(tensor.detach())
