"""The part of `Optimizer.report()` that gives the memory of training on each device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from schuss.backends.host_memory import is_offloaded
from schuss.distributed import sharding
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.options.grad_dtype import GradDtype
from schuss.runtime.binding.bound_parameter import BoundParameter
from schuss.runtime.gradients.codec import QuantizedValues
from schuss.runtime.memory_estimate import (
    HOST_DEVICE,
    DeviceBytes,
    count_local_bytes,
    count_tensor_bytes,
    create_meta_binding,
    estimate_state_bytes,
    estimate_workspace_bytes,
)
from schuss.runtime.parameters import OptimizerState, ParameterInfo
from schuss.torch_api.gradient_hooks import can_offload_gradient, can_quantize_gradient
from schuss.torch_api.tables import Column, Table


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes that training needs on one device in this process, without activations.

    Attributes:
        device: The name of the device. "cpu" includes what is offloaded to the host.
        weight_bytes: The parameters, frozen ones too, and the module's buffers.
        gradient_bytes: A gradient for each trainable parameter.
        state_bytes: The optimizer's state after the next step.
        workspace_bytes: The peak of the temporary memory: in a step, or for the largest gradient
            before it is quantized or offloaded.
    """

    device: str
    weight_bytes: int
    gradient_bytes: int
    state_bytes: int
    workspace_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.state_bytes + self.workspace_bytes


@dataclass(frozen=True, repr=False)
class MemoryTable(Table):
    """Renders a line for each device."""

    devices: Sequence[DeviceMemory]

    def _build_columns(self) -> list[Column]:
        columns = [Column("device", "<", [memory.device for memory in self.devices])]
        for category in ("weight", "gradient", "state", "workspace", "total"):
            cells = [f"{getattr(memory, f'{category}_bytes'):,}" for memory in self.devices]
            columns.append(Column(f"{category} bytes", ">", cells))
        return columns


@dataclass(frozen=True)
class MemoryEstimate:
    devices: tuple[DeviceMemory, ...]
    state_bytes_by_group: Sequence[int]
    notes: tuple[str, ...]  # Why the estimate is incomplete, if it is.


def estimate_memory(
    parameters: Iterable[ParameterInfo],
    configs: Sequence[GroupConfig],
    state: OptimizerState,
    module: nn.Module | None,
) -> MemoryEstimate:
    """Return the memory of a step in which every trainable parameter has a gradient."""
    weights = {} if module is None else dict.fromkeys(chain(module.parameters(), module.buffers()))
    gradient_bytes = DeviceBytes()
    dense_gradient_bytes = (
        DeviceBytes()
    )  # The largest gradient that is then quantized or offloaded.
    state_bytes = DeviceBytes()
    state_bytes_by_group = [0] * len(configs)
    bindings: list[BoundParameter] = []
    errors: list[str] = []
    for parameter in parameters:
        tensor = parameter.tensor
        config = configs[parameter.group_index]
        entry = state.get(tensor, {})
        if nn.parameter.is_lazy(tensor):
            errors.append(f"{parameter}: it is uninitialized. Run a forward pass first")
            continue
        weights[tensor] = None
        entry_bytes = count_tensor_bytes(entry.values())
        if tensor.requires_grad or tensor.grad is not None:
            stored_bytes, transient_bytes = _estimate_gradient_bytes(tensor, config.static)
            gradient_bytes += stored_bytes
            dense_gradient_bytes |= transient_bytes
            try:
                bindings.append(create_meta_binding(parameter, config, entry))
            except Exception as error:  # A rule may raise anything, but only a step should fail.
                errors.append(f"{parameter}: {error}")
            else:
                entry_bytes = estimate_state_bytes(bindings[-1], entry)
        state_bytes += entry_bytes
        state_bytes_by_group[parameter.group_index] += entry_bytes.total()

    weight_bytes = count_tensor_bytes(
        weight for weight in weights if not nn.parameter.is_lazy(weight)
    )
    persistent_bytes, step_bytes = estimate_workspace_bytes(bindings)
    workspace_bytes = persistent_bytes + (step_bytes | dense_gradient_bytes)  # `|` is the maximum.
    devices = tuple(
        DeviceMemory(
            device=str(device),
            weight_bytes=weight_bytes[device],
            gradient_bytes=gradient_bytes[device],
            state_bytes=state_bytes[device],
            workspace_bytes=workspace_bytes[device],
        )
        for device in weight_bytes + gradient_bytes + state_bytes
    )
    notes = [
        f"The bytes are incomplete for {len(errors)} of the parameters, such as {error}"
        for error in errors[:1]
    ]
    return MemoryEstimate(devices, state_bytes_by_group, tuple(notes))


def _estimate_gradient_bytes(
    tensor: Tensor, static: StaticConfig
) -> tuple[DeviceBytes, DeviceBytes]:
    """Return the size of the stored gradient, and of a dense one that backward then frees.

    A sparse gradient's size depends on the batch, so it counts as dense until one exists.
    """
    weight = sharding.get_local_tensor(tensor)
    if tensor.grad is not None and tensor.grad.is_sparse:
        return count_tensor_bytes([tensor.grad]), DeviceBytes()
    grad_dtype = (tensor.grad_dtype if tensor.is_leaf else None) or weight.dtype
    dense_grad = torch.empty(weight.shape, dtype=grad_dtype, device="meta")
    dense_bytes = DeviceBytes({weight.device: count_local_bytes(dense_grad)})
    if not static.get_option(GradDtype):
        return dense_bytes, DeviceBytes()
    is_on_host = is_offloaded(static.grad_device, weight.device) and can_offload_gradient(tensor)
    device = HOST_DEVICE if is_on_host else weight.device
    if can_quantize_gradient(tensor):
        quantized = QuantizedValues.allocate_like(dense_grad)
        return count_tensor_bytes([quantized, quantized.scales], device), dense_bytes
    return count_tensor_bytes([dense_grad], device), dense_bytes if is_on_host else DeviceBytes()
