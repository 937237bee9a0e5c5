"""Checkpoint support for the int8 state that an output head has under `state_dtype="int4"`.

torch reads a distributed checkpoint into the keys and shapes of the new optimizer's `state_dict`,
and casts the dtypes. Release 3 stored a head's state in int4. So checkpoints keep the keys and
shapes of int4, with int32 codes that can receive either format: two int8 codes above `_MARKER`, or
one byte of int4 codes. The sign of the scales cannot identify the format as in
`legacy_state.py`, because relative int4 state has negative scales too.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from schuss.distributed import sharding
from schuss.lowering.layout import compute_buffer_shape, is_thin_matrix
from schuss.rules.declaration import State
from schuss.state.keys import infer_stored_format
from schuss.state.quantization import Int4Format, Int8Format

_MARKER = 0x4C19
"""The low 16 bits of a packed pair. No byte that was cast to int32 has them, and no block of int4
codes consists of their low byte, which is all that a cast to 8 bits preserves."""


def uses_head_packing(state: State, param: Tensor) -> bool:
    """Return whether `state` is wider than int4 only if `param` is an output head."""
    return not (state.former_bits or is_thin_matrix(param.shape))


def pack_head_codes(codes: Tensor) -> Tensor:
    """Return int8 `codes` as marked int32 pairs, in the shape of int4 codes."""
    rows = codes.flatten(1).view(torch.uint8)
    row_count, column_count = rows.shape
    pairs = rows.new_full((row_count, math.ceil(column_count / 2), 1), _MARKER, dtype=torch.int32)
    pair_bytes = pairs.view(torch.uint8)
    pair_bytes[:, :, 2] = rows[:, 0::2]
    pair_bytes[:, : column_count // 2, 3] = rows[:, 1::2]
    return pairs.squeeze(-1)


def unpack_head_state(
    entry: Mapping[str, Any], param: Tensor, states: Mapping[str, State]
) -> Mapping[str, Any]:
    """Return `entry` with its int32 codes converted to the format that they hold.

    If there are any, this is a collective for a sharded `param`.
    """
    for name, int4_format in _find_int4_formats(entry, param, states).items():
        int4_buffer = int4_format.get_buffers(name)[0]
        if entry[int4_buffer.name].dtype != torch.int32:
            continue
        entry = dict(entry)
        pairs = entry.pop(int4_buffer.name)
        local_pairs = sharding.extract_shard_like(pairs, param)
        if not _has_marker(local_pairs, param):
            entry[int4_buffer.name] = pairs.to(int4_buffer.dtype)
            continue
        int8_buffer = Int8Format(int4_format.signed).get_buffers(name)[0]
        local_shape = sharding.get_local_tensor(param).shape
        pair_bytes = local_pairs.contiguous().unsqueeze(-1).view(int8_buffer.dtype)
        rows = pair_bytes[:, :, 2:].flatten(1)[:, : local_shape[1:].numel()]
        codes = rows.reshape(local_shape)
        entry[int8_buffer.name] = sharding.wrap_shard_like(codes, param, tuple(param.shape))
    return entry


def has_int4_state(entry: Mapping[str, Any], param: Tensor, states: Mapping[str, State]) -> bool:
    """Return whether the unpacked `entry` holds int4 state, in which case a head keeps it."""
    return bool(_find_int4_formats(entry, param, states))


def check_codes_not_truncated(
    entry: Mapping[str, Any], param: Tensor, states: Mapping[str, State]
) -> None:
    """Raise if torch has read a head's packed int8 codes into a tensor of int4 codes."""
    for name, int4_format in _find_int4_formats(entry, param, states).items():
        codes = entry[int4_format.get_buffers(name)[0].name]
        if codes.itemsize != 1 or codes.is_meta:
            continue
        first_row = sharding.get_local_tensor(codes)[:1]
        if first_row.numel() and (first_row == _MARKER & 0xFF).all():
            raise ValueError(
                f"the state {name!r} was saved in int8, the default for an output head, but the "
                "distributed checkpoint was read into int4 state. Load it into a new optimizer "
                "that is built from the module, without a state_dtype in the head's group"
            )


def _find_int4_formats(
    entry: Mapping[str, Any], param: Tensor, states: Mapping[str, State]
) -> dict[str, Int4Format]:
    """Return the formats of the states that `entry` holds in the keys and shapes of int4."""
    formats = {}
    for name, state in states.items():
        stored_format = infer_stored_format(entry, name)
        if isinstance(stored_format, Int4Format) and uses_head_packing(state, param):
            buffer = stored_format.get_buffers(name)[0]
            codes = entry[buffer.name]
            expected_shape = compute_buffer_shape(buffer, tuple(param.shape))
            is_dense = isinstance(codes, Tensor) and codes.layout == torch.strided
            if is_dense and codes.shape == expected_shape:  # StateBuilder rejects any other.
                formats[name] = replace(stored_format, signed=not state.nonnegative)
    return formats


def _has_marker(local_pairs: Tensor, param: Tensor) -> bool:
    """Return whether int32 codes come from `pack_head_codes`, also for an empty shard."""
    if local_pairs.is_meta:
        return True
    is_marked = (local_pairs[:1] & 0xFFFF == _MARKER).any().int()
    for mesh_group, _ in sharding.get_shard_dims(param):
        (is_marked,) = mesh_group.all_reduce([is_marked], is_max=True)
    return bool(is_marked)
