"""Detects state that torch dropped while loading a distributed checkpoint.

torch fills a template, the new optimizer's `state_dict()`, and ignores any other data in the files.
So each group stores a manifest of its state keys. A checksum of that list is also stored as the key
of an empty dict, which torch does not load. If the two checksums differ, the checkpoint passed
through a different template. That distinguishes lost state from state that a user deleted.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from schuss._torch_internals import is_fsdp1_shard
from schuss.groups import clean_name
from schuss.runtime.binding.step_counter import has_placeholder_copies
from schuss.runtime.parameters import ParamGroup
from schuss.state.keys import STEP
from schuss.torch_api.checkpoint.matching import (
    CheckpointKeys,
    get_param_names,
    is_distributed_checkpoint,
)
from schuss.torch_api.checkpoint.metadata import get_evaluation


@dataclass(frozen=True)
class StateManifest:
    """The state keys with which the parameters of one group were saved."""

    saved_keys: Sequence[str]  # For each parameter: space-separated keys, or "" if never stepped.
    checksum: str
    is_in_template: bool = False  # Whether it was loaded into a template with another checksum.

    @classmethod
    def from_group(cls, group: ParamGroup, state: Mapping[Any, Any]) -> "StateManifest":
        entries = [state.get(key) for key in group["params"]]
        joined_keys = list(map(_join_keys, entries))
        saved_keys = [
            "" if holds_initial_values(entry) else keys
            for entry, keys in zip(entries, joined_keys, strict=True)
        ]
        return cls(saved_keys, str(zlib.crc32(repr(joined_keys).encode())))


def check_state_complete(
    groups: Sequence[ParamGroup],
    manifests: Sequence[StateManifest | None],
    state: Mapping[Any, Any],
    checkpoint_keys: CheckpointKeys,
    live_state: Mapping[Any, Any],
) -> None:
    """Raise if `state` lacks saved keys, unless the user may have deleted them on purpose."""
    parameters_by_key = {key: parameter for parameter, key in checkpoint_keys.items()}
    parameters_by_name = {
        clean_name(parameter.name): parameter for parameter in checkpoint_keys if parameter.name
    }
    is_distributed = is_distributed_checkpoint(groups)
    for group, manifest in zip(groups, manifests, strict=True):
        if manifest is None:
            continue
        if not (manifest.is_in_template or is_distributed):
            _check_training_weights(group, manifest, state)
            continue
        names = get_param_names(group) if len(parameters_by_name) == len(checkpoint_keys) else None
        members = (
            [*map(parameters_by_name.get, names)]
            if names
            else [*map(parameters_by_key.get, group["params"])]
        )
        if len(members) != len(manifest.saved_keys):  # The template's members, which have no names.
            continue
        for parameter, saved_keys in zip(members, manifest.saved_keys, strict=True):
            if parameter is None:
                continue
            entry = state.get(checkpoint_keys[parameter])
            is_frozen = is_distributed and not parameter.tensor.requires_grad
            if is_fsdp1_shard(parameter.tensor):  # Each rank has state for different shards.
                is_dropped_by_torch = manifest.is_in_template and not state
            else:
                # For a weight with no live state, torch makes an empty entry, or from 2.16 on none.
                has_no_template = is_distributed and not live_state.get(parameter.tensor)
                is_dropped_by_torch = manifest.is_in_template or is_frozen or has_no_template
                is_dropped_by_torch |= entry is not None
            loaded_keys = set(_join_keys(entry).split())
            expected_keys = set(saved_keys.split())
            if is_dropped_by_torch and loaded_keys < expected_keys:
                raise ValueError(
                    f"{parameter} was saved with {sorted(expected_keys - loaded_keys)}, but torch "
                    "reads a distributed checkpoint only into the state that the optimizer "
                    "already has. " + _format_remedy(is_frozen, bool(loaded_keys))
                )


def _check_training_weights(
    group: ParamGroup, manifest: StateManifest, state: Mapping[Any, Any]
) -> None:
    """Raise if an entry was deleted in evaluation mode, where it holds the training weight."""
    if get_evaluation(group):
        for key, saved_keys in zip(group["params"], manifest.saved_keys, strict=False):
            if saved_keys and not state.get(key):
                raise ValueError(
                    f"the state of parameter {key} was removed from a checkpoint in evaluation "
                    "mode, and its training weight with it. Load the whole checkpoint, call "
                    "optimizer.train(), and then delete optimizer.state[parameter]"
                )


def _join_keys(entry: object) -> str:
    """Return the sorted keys of `entry` as one string."""
    return _join_sorted(tuple(entry)) if isinstance(entry, (dict, Mapping)) else ""


@lru_cache
def _join_sorted(keys: tuple[object, ...]) -> str:
    """Equal `keys` give the same string object, which pickle stores once."""
    return " ".join(sorted(map(str, keys)))


def holds_initial_values(entry: object) -> bool:
    """Return whether `entry` was created without a step, and so holds only initial values."""
    try:
        return isinstance(entry, (dict, Mapping)) and has_placeholder_copies(entry.get(STEP, 1))
    except ValueError:  # Raised for an invalid step count.
        return False


def _format_remedy(is_frozen: bool, has_partial_state: bool) -> str:
    if is_frozen:
        return "Set its requires_grad to True before get_state_dict, and freeze it after the load"
    if has_partial_state:
        return "Build the optimizer with the options that it was saved with"
    return "Create that first, by optimizer.set_state(p) for each weight p that was trained"
