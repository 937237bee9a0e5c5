"""The hooks for `grad_dtype` and `grad_device`, which store each new gradient."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from schuss._torch_internals import (
    disable_dynamo,
    get_local_tensors,
    has_own_storage,
    is_new_fsdp2_gradient,
    prepend_post_accumulate_grad_hook,
    set_local_tensor,
)
from schuss._warnings import emit_warning
from schuss.backends import BackendSelector
from schuss.backends.host_memory import is_offloaded
from schuss.distributed.sharding import is_dtensor
from schuss.lowering.layout import benefits_from_quantization
from schuss.runtime.gradients.codec import GradientCodec
from schuss.runtime.gradients.host_buffers import HostBufferCache
from schuss.runtime.gradients.quantized_gradient import (
    QuantizedGradient,
    get_unquantized_reason,
    quantize_gradient,
)
from schuss.runtime.parameters import ParamGroup, collect_parameters
from schuss.state.keys import STEP


class _HookStack(list["_QuantizationHook"]):
    """The hooks that live optimizers have on one weight, in order of registration.

    Only the last is active. The step count of an older optimizer no longer advances, so its
    rounding noise would repeat in each step.
    """


_hook_stacks = weakref.WeakValueDictionary[int, _HookStack]()  # By the id of the weight.


class GradientHooks:
    """The quantization hooks of one optimizer. They are removed when it is garbage collected."""

    def __init__(self, optimizer: torch.optim.Optimizer, backend_selector: BackendSelector) -> None:
        self.get_codec = cache(partial(GradientCodec, backend_selector))
        self.optimizer = weakref.ref(optimizer)
        self._hooks: dict[Tensor, _QuantizationHook] = {}
        self._parameter_count = 0
        self._warned_reasons: set[str] = set()

    def update_hooks(
        self,
        groups: Sequence[ParamGroup],
        default_grad_dtype: str | None,
        default_grad_device: str | None,
        first_group_index: int,
    ) -> None:
        """Register hooks on the weights of groups with a `grad_dtype`, and remove all others.

        The groups before `first_group_index` must be unchanged since the last call.
        """
        groups = groups[first_group_index:]
        parameters = collect_parameters(groups)
        index_offset = self._parameter_count if first_group_index else 0
        self._parameter_count = index_offset + len(parameters)
        outdated_tensors = set() if first_group_index else set(self._hooks)
        for parameter in parameters:
            tensor = parameter.tensor
            group = groups[parameter.group_index]
            grad_device = group.get("grad_device", default_grad_device)
            if group.get("grad_dtype", default_grad_dtype) and _needs_hook(tensor, grad_device):
                outdated_tensors.discard(tensor)
                if tensor not in self._hooks:
                    self._hooks[tensor] = _QuantizationHook(self, tensor)
                hook = self._hooks[tensor]
                hook.seed = replace(
                    parameter, global_index=index_offset + parameter.global_index
                ).seed
                hook.grad_device = grad_device
        for tensor in outdated_tensors:
            self._hooks.pop(tensor).remove()

    def get_step_count(self, tensor: Tensor) -> Any:
        """Return the weight's step count, which seeds the rounding noise reproducibly."""
        optimizer = self.optimizer()
        entry = optimizer.state.get(tensor) if optimizer else None
        return entry.get(STEP, 0) if entry else 0

    def warn_unquantized(self, reason: str) -> None:
        """Warn, once for each `reason`, that a gradient is not quantized."""
        if reason not in self._warned_reasons:
            self._warned_reasons.add(reason)
            emit_warning(f"schuss: grad_dtype leaves some gradients unquantized, because {reason}")


@contextmanager
def require_grad_temporarily(weight: Tensor) -> Iterator[None]:
    """Set `requires_grad` in the block, so that a frozen weight accepts a hook for later use."""
    required_grad = weight.requires_grad
    weight.requires_grad_(True)
    try:
        yield
    finally:
        weight.requires_grad_(required_grad)


def can_quantize_gradient(weight: Tensor) -> bool:
    """Return whether `grad_dtype` applies to `weight`, or would once it leaves the meta device."""
    return can_offload_gradient(weight) and not get_unquantized_reason(weight)


def can_offload_gradient(weight: Tensor) -> bool:
    """Return whether `weight` is trainable and large enough for `grad_device` and `grad_dtype`."""
    return _is_trainable(weight) and benefits_from_quantization(weight.shape)


def _is_trainable(weight: Tensor) -> bool:
    return weight.is_floating_point() and weight.is_leaf and not nn.parameter.is_lazy(weight)


def _needs_hook(weight: Tensor, grad_device: str | None) -> bool:
    """Return whether the gradient of `weight` is to be quantized or moved.

    FSDP2's gradients are views of one buffer for each module, which is freed only if all move.
    """
    is_offloaded_shard = grad_device is not None and is_dtensor(weight) and _is_trainable(weight)
    return is_offloaded_shard or can_offload_gradient(weight)


class _QuantizationHook:
    """Quantizes a gradient that backward just created. Any other may have outside references."""

    def __init__(self, hooks: GradientHooks, tensor: Tensor) -> None:
        self.seed = 0
        self.grad_device: str | None = None
        self._tensor = tensor
        self._hooks = hooks
        self._host_buffers = HostBufferCache()
        self._is_new_gradient: bool | None = None  # None unless autograd is accumulating.
        self._stack = _hook_stacks.setdefault(id(tensor), _HookStack())
        with require_grad_temporarily(tensor):
            self._handles = [
                tensor.register_hook(unserializable_hook(partial(self._before_accumulation))),
                # Other hooks run later, so a `.grad` that they keep is the one that is stepped.
                prepend_post_accumulate_grad_hook(tensor, self._after_accumulation),
            ]
        self._stack.append(self)
        self.remove = weakref.finalize(hooks.optimizer(), self._unregister)

    def _unregister(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._stack.remove(self)

    @disable_dynamo
    def _before_accumulation(self, _: Tensor) -> None:
        grad = self._tensor.grad
        is_active = self._stack[-1:] == [self]
        self._is_new_gradient = is_active and grad is None
        if is_active and isinstance(grad, QuantizedGradient):
            grad.shared_storage.step_count = self._hooks.get_step_count(self._tensor)

    @disable_dynamo
    def _after_accumulation(self, tensor: Tensor) -> None:
        is_new_gradient = self._is_new_gradient
        self._is_new_gradient = None
        if is_new_gradient is None:  # FSDP2 sets `.grad` itself, and then calls this hook.
            (shard,) = get_local_tensors([tensor.grad])
            is_new_gradient = self._stack[-1:] == [self] and is_new_fsdp2_gradient(shard)
        if not is_new_gradient or (grad := tensor.grad) is None:
            return
        uses_host_memory = is_offloaded(self.grad_device, tensor.device)
        if reason := get_unquantized_reason(tensor):
            self._hooks.warn_unquantized(reason)
            if uses_host_memory:
                self._move_unquantized(grad)
            return
        tensor.grad = quantize_gradient(
            grad,
            self._hooks.get_codec(grad.shape, grad.device, uses_host_memory),
            self.seed,
            self._hooks.get_step_count(tensor),
            self._host_buffers if uses_host_memory else None,
        )

    def _move_unquantized(self, grad: Tensor) -> None:
        """Move `grad`, or its local shard, to host memory, unless it is sparse or has a graph.

        A small gradient is copied within its device instead.
        """
        (local,) = get_local_tensors([grad])
        is_movable = local.layout == torch.strided and has_own_storage(local)
        if not is_movable or grad.requires_grad:
            return
        if benefits_from_quantization(grad.shape):
            strides = torch.empty_like(local, device="meta").stride()
            buffer = self._host_buffers.allocate_empty(
                local.shape, dtype=local.dtype, device=local.device, strides=strides
            )
            buffer.copy_(local)
        else:
            buffer = local.clone()
        if local is grad:
            self._tensor.grad = buffer
        else:
            set_local_tensor(grad, buffer)
