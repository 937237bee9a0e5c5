"""Roll back a trial run: weights, buffers, optimizer and random number generators."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from schuss._torch_internals import clear_autocast_cache, get_buffer_dict


@contextmanager
def preserve_training_state(model: nn.Module, optimizer: Optimizer, data: object) -> Iterator[None]:
    """Restore everything that training changes when the block exits, also on an exception."""
    with ExitStack() as stack:
        stack.callback(clear_autocast_cache)
        _preserve_rng_state(stack, model, data)
        _preserve_model(stack, model, optimizer)
        _preserve_optimizer(stack, optimizer)
        yield


def _preserve_rng_state(stack: ExitStack, model: nn.Module, data: object) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    accelerators = {
        param.device for param in model.parameters() if not (param.is_cpu or param.is_meta)
    }
    device_type = next((device.type for device in accelerators), "cpu")
    stack.enter_context(torch.random.fork_rng(accelerators, device_type=device_type))
    for source in (data, getattr(data, "sampler", None)):
        if isinstance(generator := getattr(source, "generator", None), torch.Generator):
            stack.callback(generator.set_state, generator.get_state())


def _preserve_model(stack: ExitStack, model: nn.Module, optimizer: Optimizer) -> None:
    optimized_params = {param for group in optimizer.param_groups for param in group["params"]}
    for tensor in {*model.parameters(), *model.buffers(), *optimized_params}:
        if nn.parameter.is_lazy(tensor):
            raise ValueError("model has uninitialized lazy parameters: run a forward pass first")
        stack.callback(_restore_tensor, tensor, tensor.detach().clone())
        if tensor.is_leaf:
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
    for module in model.modules():
        stack.callback(setattr, module, "training", module.training)
        # A forward pass may rebind a buffer, as well as write to it.
        stack.callback(_restore_dict, get_buffer_dict(module), dict(get_buffer_dict(module)))


def _preserve_optimizer(stack: ExitStack, optimizer: Optimizer) -> None:
    """Save the state and the groups, and give the trial run a deep copy of them.

    A round trip through `load_state_dict` is lossy: torch casts state to the weight's dtype.
    """
    groups = optimizer.param_groups
    # The memo keeps `deepcopy` from copying the parameters.
    memo: dict[int, Any] = {id(param): param for group in groups for param in group["params"]}
    stack.callback(_restore_dict, vars(optimizer), dict(vars(optimizer)))
    mappings: list[dict[Any, Any]] = [optimizer.state, *groups]
    for mapping in mappings:
        stack.callback(_restore_dict, mapping, dict(mapping))
        mapping.update({key: deepcopy(value, memo) for key, value in mapping.items()})


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape != saved.shape:
        tensor.data = saved  # Resized in place, as by a quantization observer.
    elif not torch.equal(tensor, saved):  # An unchanged tensor may be expanded, and so read-only.
        tensor.detach().copy_(saved)


def _restore_dict(mapping: dict[Any, Any], saved: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(saved)
