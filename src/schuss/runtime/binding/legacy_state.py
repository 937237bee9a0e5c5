"""Converts state between its current formats and the layouts that earlier releases stored.

This is not part of `torch_api/checkpoint/`, because state also reaches a step without
`load_state_dict`: from pickles, and from wrappers that write into `optimizer.state`.

Some state has a wider format than in earlier releases. torch reads a distributed checkpoint into
the tensors of the new optimizer's `state_dict()`: keys and shapes must match the files, but dtypes
are converted. So widened state is saved *packed*, under the keys and shapes of its legacy format
and in a dtype that can receive either format. The scales identify the contents: positive for the
legacy format, negated for int8 values, and -0 for floats.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from schuss.compiler.program import Shape
from schuss.distributed import sharding
from schuss.lowering.layout import Layout, is_thin_matrix, select_state_format
from schuss.rules.declaration import State
from schuss.runtime.binding.output_head import pack_head_codes, uses_head_packing
from schuss.runtime.binding.state_converter import StateConverter, get_signed_int4_scales
from schuss.runtime.parameters import ParameterState
from schuss.state.formats import FloatFormat, StorageFormat
from schuss.state.keys import get_storage_keys, infer_stored_format
from schuss.state.memory import compute_contiguous_strides, copy_with_strides
from schuss.state.quantization import BlockQuantizedFormat, Int8Format

_PACKED_DTYPES = {4: (torch.int32,), 8: (torch.bfloat16, torch.float32, torch.float64)}
"""The dtypes of packed values, by the bits of the legacy format. Collectives cannot send int16."""


def get_legacy_keys(layout: Layout) -> list[str]:
    """Return the keys under which checkpoints store the widened state of `layout`."""
    return [
        buffer.name
        for name, legacy_format in _get_legacy_formats(layout).items()
        for buffer in legacy_format.get_buffers(name)
    ]


def pack_legacy_state(
    converter: StateConverter, entry: ParameterState, layout: Layout
) -> ParameterState:
    """Return `entry`, which matches `layout`, with its widened state packed for a checkpoint."""
    for name, legacy_format in _get_legacy_formats(layout).items():
        values, *scales = converter.fetch_buffers(entry, name, layout.state_formats[name])
        if uses_head_packing(layout.static.state_declarations[name], converter.param):
            tensors = [pack_head_codes(values), *scales]
            entry = _replace_state(converter, entry, name, legacy_format, tensors)
            continue
        if not scales:  # The current format is a float dtype.
            scales = [converter.create_temporary(legacy_format.get_buffers(name)[1], ())]
        packed_values = _pack_pairs(values) if legacy_format.bits == 4 else values
        entry = _replace_state(converter, entry, name, legacy_format, [packed_values, -scales[0]])
    return entry


def unpack_legacy_state(
    converter: StateConverter, entry: Mapping[str, Any], name: str, declaration: State
) -> Mapping[str, Any]:
    """Return `entry` with the state `name` unpacked, or `entry` itself if that is not packed."""
    stored_format = infer_stored_format(entry, name)
    may_be_packed = declaration.former_bits or is_thin_matrix(converter.param.shape)
    if not (isinstance(stored_format, BlockQuantizedFormat) and may_be_packed):
        return entry
    legacy_format = replace(stored_format, signed=not declaration.nonnegative)
    values_buffer, scales_buffer = legacy_format.get_buffers(name)
    dtype: Any = getattr(entry[values_buffer.name], "dtype", None)
    if dtype not in _PACKED_DTYPES[legacy_format.bits]:
        return entry
    values = converter.get_validated_buffer(entry, replace(values_buffer, dtype=dtype))
    scales = converter.get_validated_buffer(entry, scales_buffer)
    format, tensors = _unpack_values(name, legacy_format, values, scales, converter.weight.shape)
    return _replace_state(converter, entry, name, format, tensors)


def decode_legacy_residual(residual: Any, param: Tensor) -> Any:
    """Convert a residual that is stored as pairs of bytes to int16. Return any other unchanged."""
    metadata = [getattr(residual, name, None) for name in ("layout", "dtype", "shape")]
    if metadata != [torch.strided, torch.uint8, (*param.shape, 2)]:
        return residual
    byte_pairs = sharding.extract_shard_like(residual, param)
    byte_pairs = copy_with_strides(byte_pairs, compute_contiguous_strides(byte_pairs.shape))
    values = byte_pairs.view(torch.int16).squeeze(-1)
    return sharding.wrap_shard_like(values, param, tuple(param.shape))


def has_absolute_blocks(entry: Mapping[str, Any], declarations: Mapping[str, State]) -> bool:
    """Return whether state with `relative_to` has absolute int4 blocks, as release 2 wrote them.

    This synchronizes with the device.
    """
    names = (name for name, declaration in declarations.items() if declaration.relative_to)
    all_scales = (get_signed_int4_scales(entry, name) for name in names)
    return any(scales is not None and (scales > 0).any() for scales in all_scales)


@lru_cache(maxsize=4096)
def _get_legacy_formats(layout: Layout) -> Mapping[str, BlockQuantizedFormat]:
    """Return the quantized format that each widened state had in earlier releases."""
    legacy_formats = {}
    spec = replace(layout.spec, is_int8_head=False)
    for name, current_format in layout.state_formats.items():
        declaration = layout.static.state_declarations[name]
        if declaration.former_bits:
            declaration = replace(declaration, exact=False, min_bits=declaration.former_bits)
        legacy_format = select_state_format(
            layout.static, spec, name, declaration, widens_thin=False
        )
        if isinstance(legacy_format, BlockQuantizedFormat) and legacy_format != current_format:
            legacy_formats[name] = legacy_format
    return legacy_formats


def _replace_state(
    converter: StateConverter,
    entry: Mapping[str, Any],
    name: str,
    format: StorageFormat,
    tensors: list[Tensor],
) -> ParameterState:
    """Return a copy of `entry` in which the local `tensors` of `format` hold the state `name`."""
    new_entry = {key: value for key, value in entry.items() if key not in get_storage_keys(name)}
    for buffer, tensor in zip(format.get_buffers(name), tensors, strict=True):
        shape = converter.get_buffer_shape(buffer)
        new_entry[buffer.name] = converter.wrap_shard(tensor, shape, None)
    return new_entry


def _unpack_values(
    name: str, legacy_format: BlockQuantizedFormat, values: Tensor, scales: Tensor, shape: Shape
) -> tuple[StorageFormat, list[Tensor]]:
    """Return the format of packed `values`, which may be `legacy_format`, and its tensors."""
    quantized_dtype = legacy_format.get_buffers(name)[0].dtype
    if not _has_negated_scales(name, scales):
        return legacy_format, [values.to(quantized_dtype), scales]
    if legacy_format.bits == 8:
        return FloatFormat(values.dtype), [values.clone()]
    if scales.is_meta or not scales.any():
        floats = _unpack_pairs(values, shape, torch.int16).view(torch.bfloat16)
        return FloatFormat(torch.bfloat16), [floats]
    int8_format = Int8Format(legacy_format.signed, legacy_format.channels_last)
    return int8_format, [_unpack_pairs(values, shape, quantized_dtype), -scales]


def _has_negated_scales(name: str, scales: Tensor) -> bool:
    """Return whether no scale is positive. This synchronizes with the device.

    A scale of +0 belongs to a block of zeros, which has the same bits in every format.
    """
    if scales.is_meta or not (scales > 0).any():
        return True
    if scales.signbit().any():
        raise ValueError(f"state {name!r} is damaged: its scales have both signs")
    return False


def _pack_pairs(values: Tensor) -> Tensor:
    """Pack each pair of 8-bit or 16-bit values in a row into one int32."""
    rows = values.flatten(1).view(torch.int16 if values.itemsize == 2 else torch.uint8).int()
    rows = pad(rows, (0, rows.shape[1] % 2))
    return (rows[:, ::2] & 0xFFFF) | (rows[:, 1::2] << 16)


def _unpack_pairs(pairs: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Invert `_pack_pairs`, and return a tensor of `shape` and `dtype`."""
    rows = torch.stack([pairs.to(dtype), (pairs >> 16).to(dtype)], -1).flatten(1)
    return rows[:, : torch.Size(shape[1:]).numel()].reshape(shape)
