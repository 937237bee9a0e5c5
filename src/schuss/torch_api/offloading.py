"""Keeps the state of `state_device="cpu"` off the device when a framework moves or loads it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from schuss._optimizer_wrappers import unwrap_optimizer
from schuss._torch_internals import find_loading_optimizers
from schuss.runtime.parameters import OptimizerState, ParamGroup
from schuss.state.allocator import mark_offloaded
from schuss.torch_api.param_groups.parser import ParamGroupParser

_DESERIALIZER_PRIORITY = 8  # Lower than those of torch's own devices, which begin at 10.


def mark_offloaded_entries(
    groups: Sequence[ParamGroup], state: Mapping[Any, Any], group_parser: ParamGroupParser
) -> OptimizerState:
    """Return the entries of the offloaded groups, with each plain tensor as an `OffloadedTensor`.

    A checkpoint, a pickle and the copies in a state dict have plain tensors, which a framework's
    `to(device)` would copy into the device's memory.
    """
    return {
        param: {key: mark_offloaded(value) for key, value in state[param].items()}
        for group in _list_offloaded_groups(groups, group_parser)
        for param in group["params"]
        if param in state
    }


@cache
def register_deserializer() -> None:
    """Make Trainer and accelerate read an offloaded optimizer's checkpoint onto the CPU.

    On several GPUs, both pass the GPU as `map_location`, before they call the optimizer.
    """
    torch.serialization.register_package(
        _DESERIALIZER_PRIORITY, lambda storage: None, _restore_storage
    )


def _restore_storage[Storage](storage: Storage, location: str) -> Storage | None:
    """Return `storage`, which is on the CPU, or None to let torch move it to `location`."""
    if location != "cpu":
        for optimizer in map(unwrap_optimizer, find_loading_optimizers()):
            group_parser = getattr(optimizer, "_group_parser", None)  # None in other libraries.
            if group_parser and _list_offloaded_groups(optimizer.param_groups, group_parser):
                return storage
    return None


def _list_offloaded_groups(
    groups: Sequence[ParamGroup], group_parser: ParamGroupParser
) -> list[ParamGroup]:
    with suppress(TypeError, ValueError):  # The next step rejects an invalid `state_device`.
        return list(filter(group_parser.get_state_device, groups))
    return []
