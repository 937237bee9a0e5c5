"""Stores the training weights of evaluation mode under the keys and shapes of training mode.

torch reads a distributed checkpoint into a template, the `state_dict` of a new optimizer. It fails
on a key that the files lack and skips a key that the template lacks, but it converts dtypes. So the
state that holds the average is saved as complex numbers, with the training values as the imaginary
part. The template is complex too, and can therefore receive a checkpoint of either mode.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from schuss.distributed import sharding
from schuss.lowering.layout import is_thin_matrix
from schuss.rules.declaration import State
from schuss.runtime.binding import legacy_state
from schuss.runtime.binding.state_converter import StateConverter
from schuss.runtime.binding.step_counter import has_placeholder_copies
from schuss.runtime.parameters import ParameterState
from schuss.state.allocator import StateAllocator
from schuss.state.formats import FloatFormat
from schuss.state.keys import EMA_BUFFERS, STEP, get_storage_keys, infer_stored_format
from schuss.torch_api.checkpoint.metadata import TRAINING_BUFFERS, TRAINING_WEIGHT
from schuss.torch_api.ema.modes import reduce_any


def pack_entry(
    entry: ParameterState, param: Tensor, key: str, *, is_template: bool, state_device: str | None
) -> ParameterState:
    """Return `entry` with the training values as imaginary parts of `key` and of the buffers."""
    packed = dict(entry)
    if EMA_BUFFERS in packed:
        averages = packed[EMA_BUFFERS]
        training_buffers = packed.pop(TRAINING_BUFFERS, averages)
        packed[EMA_BUFFERS] = _create_complex(
            averages, training_buffers, StateAllocator(averages.device)
        )
    carrier_key = _get_carrier_key(entry, key)
    if carrier_key is None or param.is_complex():  # Its training weight keeps a key of its own.
        return packed
    weight = sharding.get_local_tensor(packed.pop(TRAINING_WEIGHT, param))
    # The copy is as large as two float32 tensors. A shard must stay on its mesh's device.
    stays_on_device = is_template or sharding.is_dtensor(param) or weight.is_meta
    allocator = StateAllocator(torch.device("cpu"))
    if stays_on_device:
        allocator = StateAllocator(sharding.get_local_tensor(param).device, state_device)
    carrier = _create_complex(sharding.get_local_tensor(entry[carrier_key]), weight, allocator)
    return packed | {carrier_key: sharding.wrap_shard_like(carrier, param, tuple(param.shape))}


def unpack_entry(
    entry: ParameterState, param: Tensor, key: str, *, is_evaluating: bool
) -> ParameterState:
    """Invert `pack_entry`. In training mode the imaginary parts are padding, and are dropped."""
    unpacked = dict(entry)
    unpacked.pop(TRAINING_BUFFERS, None)  # torch gives a flattened checkpoint the live keys.
    if _is_complex(entry.get(EMA_BUFFERS)):
        unpacked[EMA_BUFFERS] = entry[EMA_BUFFERS].real.clone()
        if is_evaluating:
            unpacked[TRAINING_BUFFERS] = entry[EMA_BUFFERS].imag.clone()
    weight = unpacked.pop(TRAINING_WEIGHT, None)
    carrier_key = _get_carrier_key(entry, key)
    if carrier_key is None:
        return unpacked
    weight = _get_shard(weight, param) if isinstance(weight, Tensor) else None
    if _is_complex(entry[carrier_key]) and not param.is_complex():
        carrier = _get_shard(entry[carrier_key], param)
        # `legacy_state.unpack_legacy_state` finds the format of a thin matrix, whose codes may be
        # floats.
        holds_codes = carrier_key != key and not is_thin_matrix(param.shape)
        values = carrier.real.to(torch.int8 if holds_codes else carrier.real.dtype, copy=True)
        unpacked[carrier_key] = sharding.wrap_shard_like(values, param, tuple(param.shape))
        weight = carrier.imag
    if is_evaluating and not has_placeholder_copies(entry.get(STEP, 1)):
        if weight is None:
            raise ValueError(
                "the checkpoint is in evaluation mode, but its training weights are missing. "
                "torch.distributed.checkpoint drops them unless the optimizer is new or in "
                "evaluation mode: call optimizer.eval() before get_state_dict, and load again"
            )
        weight = _narrow_if_exact(weight.to(sharding.get_local_tensor(param).device), param.dtype)
        unpacked[TRAINING_WEIGHT] = sharding.wrap_shard_like(weight, param, tuple(param.shape))
    return unpacked


def keep_average_exact(
    converted: ParameterState, entry: ParameterState, key: str, converter: StateConverter
) -> ParameterState:
    """Undo a lossy conversion of the state `key`, which the next step then repeats.

    `train()` recognizes the average in the model by comparing it with that state.
    """
    if TRAINING_WEIGHT not in entry or not isinstance(infer_stored_format(entry, key), FloatFormat):
        return converted
    values = converter.read_as_float(entry, key)
    unpacked = legacy_state.unpack_legacy_state(converter, converted, key, State())
    if values.is_meta or infer_stored_format(unpacked, key) == infer_stored_format(entry, key):
        return converted
    is_exact = torch.equal(converter.read_as_float(unpacked, key).to(values.dtype), values)
    if not reduce_any([not is_exact], [converter.param])[0]:
        return converted
    others = {name: value for name, value in converted.items() if name not in get_storage_keys(key)}
    return others | {
        key: sharding.wrap_shard_like(values, converter.param, tuple(converter.param.shape))
    }


def _get_carrier_key(entry: Mapping[str, Any], key: str) -> str | None:
    """Return the key of the tensor that has the weight's shape: `key`, or that of its codes."""
    stored = infer_stored_format(entry, key)
    return None if stored is None else stored.get_buffers(key)[0].name


def _is_complex(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def _get_shard(tensor: Tensor, param: Tensor) -> Tensor:
    if tensor.shape != param.shape or tensor.layout != torch.strided:
        raise ValueError(
            f"the average in the checkpoint has shape {tuple(tensor.shape)} and layout "
            f"{tensor.layout}, where a dense tensor of shape {tuple(param.shape)} is needed"
        )
    shard: Tensor = sharding.extract_shard_like(tensor, param)
    return shard


def _create_complex(real: Tensor, imaginary: Tensor, allocator: StateAllocator) -> Tensor:
    is_double = torch.float64 in (real.dtype, imaginary.dtype)
    dtype = torch.complex128 if is_double else torch.complex64
    combined = allocator.allocate_empty(real.shape, dtype)
    combined.real.copy_(real)
    combined.imag.copy_(imaginary)
    return combined


def _narrow_if_exact(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of `values`, in `dtype` unless that would round them."""
    narrowed = values.to(dtype, copy=True)
    is_exact = values.is_meta or torch.equal(narrowed.to(values.dtype), values)
    return narrowed if is_exact else values.clone()
