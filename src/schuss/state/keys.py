"""The keys of a weight's state, which identify its format. They are fixed by checkpoints."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from schuss.state.formats import FloatFormat, StorageFormat
from schuss.state.quantization import QUANTIZED_FORMATS

WEIGHT = "weight"
GRAD = "grad"
STEP = "step"
EMA = "ema"
EMA_STEPS = "ema_steps"
EMA_BUFFERS = "ema_buffers"
EMA_BUFFERS_STEPS = "ema_buffers_steps"
RESIDUAL = "weight_residual"
ROUNDING_ERROR = "weight_error"
"""The residual as other libraries keep it: a float, to be added to the weight."""

_RESERVED_NAMES = {WEIGHT, GRAD, EMA_BUFFERS, EMA_BUFFERS_STEPS}
_RESERVED_NAMES |= {RESIDUAL, ROUNDING_ERROR, "delta", "decay", "grad_norm"}
_QUANTIZED_VARIANTS = [
    format_class(signed=True, channels_last=channels_last)
    for format_class in QUANTIZED_FORMATS.values()
    for channels_last in (False, True)
]


@lru_cache
def get_storage_keys(name: str) -> frozenset[str]:
    """Return every key under which the state `name` may be stored, in any format."""
    return frozenset(
        [
            name,
            *(buffer.name for format in _QUANTIZED_VARIANTS for buffer in format.get_buffers(name)),
        ]
    )


def get_reserved_names(names: Collection[str], option_state_names: Collection[str]) -> set[str]:
    """Return the names that would collide with other keys, in a rule with the states `names`."""
    buffer_keys = (get_storage_keys(name) - {name} for name in (*names, *option_state_names))
    return _RESERVED_NAMES.union(option_state_names, *buffer_keys)


def infer_stored_format(entry: Mapping[str, Any], name: str) -> StorageFormat | None:
    """Return the format of the state `name` from the keys of `entry`, or None if it is absent."""
    if entry.get(name) is not None:
        return FloatFormat(getattr(entry[name], "dtype", torch.float32))
    if get_storage_keys(name).isdisjoint(entry):  # This is faster than listing the buffers.
        return None
    for format in _QUANTIZED_VARIANTS:
        values, scales = format.get_buffers(name)
        if values.name in entry and scales.name in entry:
            return replace(format, signed=getattr(entry[values.name], "dtype", None) != torch.uint8)
    return None
