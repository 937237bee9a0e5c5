"""Follows `torch.optim.preserve_state_dtype_on_load()`, by setting each group's `state_dtype`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from schuss._torch_internals import preserves_state_dtype_on_load
from schuss.runtime.parameters import ParamGroup
from schuss.state.keys import WEIGHT
from schuss.torch_api.param_groups.parser import ParamGroupParser
from schuss.torch_api.registry import resolve_algorithm

_STATE_DTYPES = {torch.bfloat16: "bfloat16", torch.float32: "float32"}


def select_state_dtypes(
    groups: Sequence[ParamGroup], entries: Mapping[Tensor, Any], group_parser: ParamGroupParser
) -> None:
    """Set `state_dtype` in the groups that have none and whose saved state would be cast."""
    if not preserves_state_dtype_on_load():
        return
    for index, group in enumerate(groups):
        states = resolve_algorithm(group, group_parser.optimizer_class).declaration.states
        names = [name for name, state in states.items() if state.initial != WEIGHT]
        dtypes = {
            param: _get_saved_dtype(param, entries.get(param), names) for param in group["params"]
        }
        saved = {param: dtype for param, dtype in dtypes.items() if dtype is not None}
        is_cast = any(dtype != _widen_half(param.dtype) for param, dtype in saved.items())
        if is_cast and group.get("state_dtype") is None:
            widest = max(saved.values(), key=lambda dtype: dtype.itemsize)
            if widest not in _STATE_DTYPES:
                raise ValueError(
                    f"group {index} has state of {widest}, which no state_dtype can preserve. Load "
                    "it outside torch.optim.preserve_state_dtype_on_load()"
                )
            group["state_dtype"] = _STATE_DTYPES[widest]


def _get_saved_dtype(param: Tensor, entry: object, names: Sequence[str]) -> torch.dtype | None:
    """Return the narrowest dtype of the per-element state. Some state is always in float32."""
    values = map(entry.get, names) if isinstance(entry, Mapping) else ()
    dtypes = [
        _widen_half(value.dtype)
        for value in values
        if isinstance(value, Tensor) and value.is_floating_point() and value.shape == param.shape
    ]
    return min(dtypes, key=lambda dtype: dtype.itemsize, default=None)


def _widen_half(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which such values are stored. Second moments underflow in float16."""
    return torch.float32 if dtype == torch.float16 else dtype
