"""Converts groups and state to and from their stored form, in every format version.

torch loads a distributed checkpoint into the keys of a new optimizer's `state_dict()`, and fails on
any key that the files lack. So the stored form exposes exactly the keys that format 1 had for the
same program. Any newer key holds the placeholder `{}`, for which torch reads nothing. Its value is
in the envelope: a tuple, which torch loads as one object, under a key that every format has.
`state/legacy_packing.py` likewise keeps the keys and shapes of state whose dtype has widened.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch

from schuss.options import STORED_KEYS
from schuss.runtime.parameters import ParameterState, ParamGroup
from schuss.state.keys import EMA_STEPS, STEP, get_storage_keys
from schuss.torch_api.algorithm import Algorithm
from schuss.torch_api.checkpoint.manifest import StateManifest
from schuss.torch_api.checkpoint.metadata import (
    DISABLED_OPTIONS,
    EVALUATION,
    EVALUATION_FORMAT_VERSION,
    FORMAT_VERSION,
    GROUP_ALGORITHM,
    INITIAL_KEYS,
    METADATA,
    create_metadata,
    make_corruption_error,
    make_version_error,
)
from schuss.torch_api.registry import ALGORITHM_KEY, OPTIMIZERS_BY_NAME, get_algorithm_or_default

_ENVELOPE = "switched_off"
"""The envelope's metadata key. It holds space-separated names in format 1, later `(dict,)`."""
_EXTRAS = "extras"
"""In the envelope, as one JSON string: the entries whose structure varies during a run.

`set_optimizer_state_dict` flattens even the tuple of a full state dict. It then fails on a leaf
that the template lacks, or with `broadcast_from_rank0` delivers that leaf to rank 0 only.
"""
_BLOCKED = "blocked"
_CHECKSUMS = "checksums"
_MANIFEST_CHECKSUM = "stamp"
"""The metadata key of `{checksum: {}}`, which a distributed load leaves as is. See manifest.py."""
_TORCH_BLOCKER = "torch.optim cannot continue from this state_dict(): use optimizer.export()"
"""Replaces one number of a group, whose value is then in the envelope."""

_ALWAYS_STORED_KEYS = {"max_grad_norm", "skip_nonfinite", "l1", "l2", "max_weight_norm", "cautious"}
_ALWAYS_STORED_KEYS |= {"ema_decay", "state_dtype", "rounding"}
_KEYS_STORED_IF_SET = {"spike_clip", "adaptive_clip", "cautious_decay", "ema_warmup", "ema_every"}
"""The options of format 1. Release 2 added these five, and stored them only if set."""
_ADAMW_KEYS = {
    ALGORITHM_KEY,
    "betas",
    "amsgrad",
    "decoupled_weight_decay",
    "maximize",
    "capturable",
}
_ADAMW_KEYS |= {"foreach", "fused", "differentiable"}
"""In format 1, `adamw=True` implied these keys."""


def serialize_group(
    group: ParamGroup,
    state: dict[Any, ParameterState],
    optimizer_class: type[Algorithm],
    initial_defaults: Mapping[str, Any],
) -> ParamGroup:
    """Return the stored form of `group`, and replace its entries in `state` where needed.

    Args:
        group: A group of plain values, which lists its parameters by their keys in `state`.
        state: The state dict's entries.
        optimizer_class: The optimizer's class.
        initial_defaults: The optimizer's defaults at construction.
    """
    metadata = dict(group[METADATA])
    explicit_keys = set(metadata.pop(INITIAL_KEYS, group))
    optional_defaults = _get_optional_defaults(group, optimizer_class)
    explicit_keys |= {
        key for key, value in initial_defaults.items() if value is not optional_defaults.get(key)
    }
    is_adamw_group = group.get("adamw") is True and GROUP_ALGORITHM in metadata
    optional_keys = {
        *_KEYS_STORED_IF_SET,
        *optional_defaults,
        *(_ADAMW_KEYS if is_adamw_group else ()),
    }
    hidden_keys = (set(STORED_KEYS) - _ALWAYS_STORED_KEYS - _KEYS_STORED_IF_SET) | (
        optional_keys - explicit_keys
    )
    hidden_keys &= group.keys()

    visible_metadata_keys = [*create_metadata(""), *([] if is_adamw_group else [GROUP_ALGORITHM])]
    extras = {
        EVALUATION: metadata.pop(EVALUATION, None),
        EMA_STEPS: {}
        if _has_format_1_ema_count(group, explicit_keys)
        else _pop_ema_counts(group, state),
    }
    envelope: dict[str, Any] = {
        "values": {
            key: value for key, value in group.items() if key in hidden_keys | optional_keys
        },
        "record": {
            key: value for key, value in metadata.items() if key not in visible_metadata_keys
        },
        _EXTRAS: json.dumps(extras),
    }
    manifest = StateManifest.from_group(group, state)
    envelope |= {"held": manifest.saved_keys, "stamp": manifest.checksum}
    metadata = {key: metadata[key] for key in visible_metadata_keys if key in metadata}
    metadata |= {_ENVELOPE: (envelope,), _MANIFEST_CHECKSUM: {manifest.checksum: {}}}
    return group | {key: {} for key in hidden_keys} | {METADATA: metadata}


def block_torch_step(group: ParamGroup) -> ParamGroup:
    """Make `torch.optim` raise in `step()` if it loads this stored group.

    Its `load_state_dict` validates no value, and it would ignore keys such as `lr_mult`. A string
    in place of a number keeps the keys that a distributed checkpoint reads.
    """
    for key in ("weight_decay", "lr"):
        if isinstance(group.get(key), int | float):
            _put_extra(group, _BLOCKED, {key: group[key]})
            return group | {key: _TORCH_BLOCKER}
    return group


def _get_optional_defaults(group: ParamGroup, optimizer_class: type[Algorithm]) -> dict[str, Any]:
    """Return the hyperparameters that format 1 omitted at their default, with that default."""
    return {
        **optimizer_class.declaration.defaults,
        **get_algorithm_or_default(group, optimizer_class).declaration.defaults,
    }


def _has_format_1_ema_count(group: ParamGroup, explicit_keys: set[str]) -> bool:
    """Return whether format 1 stored `ema_steps` for this group, as it did for two options."""
    has_warmup = "ema_warmup" in explicit_keys and group["ema_warmup"]
    return bool(
        has_warmup or ("ema_every" in explicit_keys and group["ema_every"] not in (None, 1))
    )


def _pop_ema_counts(group: ParamGroup, state: dict[Any, ParameterState]) -> dict[int, float]:
    """Remove `ema_steps` from `state`, and return those that differ from `step`, by index."""
    counts = {}
    for index, key in enumerate(group["params"]):
        if isinstance(entry := state.get(key), dict) and _is_count(entry.get(EMA_STEPS)):
            state[key] = {name: value for name, value in entry.items() if name != EMA_STEPS}
            count = float(entry[EMA_STEPS])
            if not (_is_count(entry.get(STEP)) and count == float(entry[STEP])):
                counts[index] = count
    return counts


def _is_count(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta


def is_deserialized(group: Mapping[str, Any]) -> bool:
    """Return whether `group` is in the current live form.

    An old pickle's groups are not, nor are those that a wrapper copies from a checkpoint.
    """
    metadata = group.get(METADATA)
    return not metadata or (metadata["format"] >= FORMAT_VERSION and _ENVELOPE not in metadata)


def deserialize_group(
    group: Mapping[str, Any], state: dict[Any, Any], optimizer_class: type[Algorithm]
) -> ParamGroup:
    """Return the live form of a stored group, and replace its entries in `state` where needed.

    The result's metadata also lists the disabled options, under `DISABLED_OPTIONS`.
    """
    metadata = dict(group[METADATA])
    values = {key: value for key, value in group.items() if not _is_placeholder(value)}
    # A flattened checkpoint comes back with `{}` for each live key that it lacks.
    state_keys = {EMA_STEPS}.union(
        *map(get_storage_keys, get_algorithm_or_default(group, optimizer_class).declaration.states)
    )
    for key in group["params"] if state else ():
        if isinstance(entry := state.get(key), Mapping):
            state[key] = {
                name: value
                for name, value in entry.items()
                if not (name in state_keys and _is_placeholder(value))
            }
    envelope = metadata.pop(_ENVELOPE, "")
    metadata.pop(_MANIFEST_CHECKSUM, None)
    if metadata["format"] == 1:
        values = _upgrade_format_1(values, metadata, optimizer_class)
        metadata[DISABLED_OPTIONS] = str(envelope).split()
    elif is_deserialized(group) and len(values) == len(group):
        # ZeroRedundancyOptimizer saves the live groups.
        metadata[DISABLED_OPTIONS] = []
    else:
        try:
            (contents,) = envelope  # torch drops its empty dicts when it gathers a full state dict
            extras = json.loads(contents.get(_EXTRAS, "{}"))
            values = {**contents.get("values", {}), **extras.get(_BLOCKED, {}), **values}
            metadata |= contents.get("record", {})
            metadata[DISABLED_OPTIONS] = list(metadata.get(DISABLED_OPTIONS, ()))
            # In any other format, the evaluation entry may come from the template.
            if metadata["format"] == EVALUATION_FORMAT_VERSION:
                metadata[EVALUATION] = extras.get(EVALUATION)
            counts = extras.get(EMA_STEPS, {}) | contents.get(EMA_STEPS, {})  # The latter in 0.3.
            _restore_ema_counts(counts, group["params"], state)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise make_corruption_error(group[METADATA]) from None
    match metadata["format"] == EVALUATION_FORMAT_VERSION, metadata.get(EVALUATION):
        case (False, None):
            metadata["format"] = FORMAT_VERSION
        case (True, [str(), None | float()]):
            pass
        case (True, None):
            raise make_version_error(metadata["format"])
        case _:
            raise make_corruption_error(group[METADATA])
    default_values = dict.fromkeys(STORED_KEYS) | _get_optional_defaults(values, optimizer_class)
    return default_values | values | {METADATA: metadata}


def put_checksums(group: ParamGroup, checksums: list[int]) -> None:
    """Add the checksums for `PairCheck` to a stored group."""
    _put_extra(group, _CHECKSUMS, checksums)


def get_checksums(group: Mapping[str, Any]) -> list[int] | None:
    """Return the checksums that `put_checksums` added to a stored group, if any."""
    # `deserialize_group` reports a corrupt envelope.
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        match json.loads(group[METADATA][_ENVELOPE][0][_EXTRAS]).get(_CHECKSUMS):
            case [] | [int(), int()] as checksums:
                return list(checksums)
    return None


def _put_extra(group: ParamGroup, key: str, value: object) -> None:
    (envelope,) = group[METADATA][_ENVELOPE]
    envelope[_EXTRAS] = json.dumps(json.loads(envelope[_EXTRAS]) | {key: value})


def read_manifest(group: Mapping[str, Any]) -> StateManifest | None:
    """Return the state manifest of a stored group, if its format has one."""
    metadata = group.get(METADATA)
    match metadata.get(_ENVELOPE) if isinstance(metadata, Mapping) else None:
        case [{"held": [*saved_keys], "stamp": str(checksum)}]:
            template_checksums = group[METADATA].get(
                _MANIFEST_CHECKSUM
            )  # Absent from a full state dict.
            is_in_template = isinstance(
                template_checksums, Mapping
            ) and template_checksums.keys() - {checksum}
            return StateManifest([*map(str, saved_keys)], checksum, bool(is_in_template))
    return None


def complete_defaults(
    defaults: Mapping[str, Any], optimizer_class: type[Algorithm]
) -> dict[str, Any]:
    """Return an old pickle's `defaults`, with the keys that later releases added."""
    return {**dict.fromkeys(STORED_KEYS), **optimizer_class.declaration.defaults, **defaults}


def _is_placeholder(value: object) -> bool:
    return isinstance(value, dict | str) and value in ({}, _TORCH_BLOCKER)


def _restore_ema_counts(
    counts: Mapping[Any, float], keys: Collection[Any], state: dict[Any, Any]
) -> None:
    """Invert `_pop_ema_counts`. `keys` has the state key of each parameter in the group."""
    counts = {
        int(index): count for index, count in counts.items()
    }  # torch may turn the keys into strings.
    for index, key in enumerate(keys if counts else ()):
        if index in counts and state.get(key):
            state[key] = {**state[key], EMA_STEPS: torch.tensor(float(counts[index]), device="cpu")}


def _upgrade_format_1(
    group: ParamGroup, metadata: dict[str, Any], optimizer_class: type[Algorithm]
) -> ParamGroup:
    """Rewrite `group` and `metadata` in place to keep their format 1 meaning. Return `group`."""
    metadata[INITIAL_KEYS] = sorted(map(str, group))
    if group.get("ema_decay") is not None and group.get("ema_warmup") is None:
        group["ema_warmup"] = False

    # A name that selected no algorithm was a user's label, as every name was in release 1.
    name = group.get(ALGORITHM_KEY)
    selected_class = OPTIMIZERS_BY_NAME.get(str(name).lower())
    is_same_algorithm = (
        selected_class is not None and selected_class.algorithm == optimizer_class.algorithm
    )
    if not (
        name is None
        or is_same_algorithm
        or GROUP_ALGORITHM in metadata
        or group.get("adamw") is True
    ):
        group |= {"algorithm_label": name, ALGORITHM_KEY: None}

    if "adamw_lr" in group and metadata.get(GROUP_ALGORITHM) == "AdamW":
        # The group has its own betas and eps.
        group |= {"adamw": None, "adamw_lr": None, "adamw_betas": None, "adamw_eps": None}
    if "adamw_lr" in group and isinstance(group.get("adamw"), int) and group["adamw"]:
        group |= {"adamw_lr": None, ALGORITHM_KEY: "adamw"}  # lr_mult already holds the ratio.
        metadata[GROUP_ALGORITHM] = "AdamW"
    return group
