"""Selects the converter for a checkpoint, refuses unknown settings, and applies the converter."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from schuss._signatures import get_signature
from schuss.options import KEYS
from schuss.runtime.parameters import ParamGroup
from schuss.torch_api.checkpoint.converters.converter import (
    DECOUPLED,
    Converter,
    Entry,
    UnsupportedError,
)
from schuss.torch_api.checkpoint.converters.libraries import CONVERTERS
from schuss.torch_api.checkpoint.converters.libraries.bitsandbytes import PACKED_STATE_KEY
from schuss.torch_api.checkpoint.converters.libraries.others import dequantize_torchao

_MEMBER_KEYS = {"params", "param_names"}
_SCHEDULER_KEYS = {"max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "lr_scale"}
_TORCH_OPTIONS = {"maximize", "capturable", "differentiable"}
_ALGORITHM_SELECTORS = {"algorithm", "adamw"}
_EMPTY_GROUP_SHAPE = (8, 8)  # A group without parameters is converted as a group of matrices.
_CORRUPTION_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True, kw_only=True)
class Source:
    """A live optimizer's converter, and the settings that it keeps outside its groups."""

    converter: Converter
    settings: Mapping[str, Any]
    library_keys: Set[str]  # Any other key of a group was added by the user or by a scheduler.


@dataclass(frozen=True, kw_only=True)
class Target:
    """The schuss optimizer that loads a checkpoint."""

    algorithm: str
    variants: Collection[str]  # Other algorithms whose state it loads, as AdamW loads Adam's.
    hyperparameters: Set[str]  # The group keys of its rule and its constructor.
    group_keys: Set[str]  # All keys of its current groups, including the user's.

    def get_converters(self) -> list[Converter]:
        """Return the applicable converters. The last is for settings with schuss's own names."""
        identity_converter = Converter(
            module="torch.optim",
            classes=(self.algorithm, *self.variants),
            algorithms=(self.algorithm,),
            markers=("params",),
            copied=(self.hyperparameters - KEYS.keys()) | _TORCH_OPTIONS,
        )
        converters = (*CONVERTERS, identity_converter)
        return [converter for converter in converters if self.algorithm in converter.algorithms]


def convert_checkpoint(
    groups: Sequence[ParamGroup],
    state: Mapping[Any, Any],
    shapes: Mapping[Any, tuple[int, ...]],
    target: Target,
    source: Source | None,
) -> tuple[list[ParamGroup], dict[Any, Any]]:
    """Return `groups` and `state` in the keys of `target`, or raise `ValueError`.

    A group is split if the library treats some of its parameters differently from the others.

    Args:
        groups: The checkpoint's groups, which are not modified.
        state: The checkpoint's state, which is not modified.
        shapes: The shape of each parameter, by its key in the checkpoint.
        target: The optimizer that loads the checkpoint.
        source: The optimizer that wrote it. If None, that is inferred from the keys.
    """
    try:
        state = {key: _unpack_state(value) for key, value in state.items()}
        source = source or _infer_source(groups, state, target)
        has_stepped = any(state.values())
        converted_groups: list[ParamGroup] = []
        converted_state = dict(state)
        for group in groups:
            settings = _get_settings(group, source, target)
            entries = {
                key: Entry(dict(settings), {**state.get(key, {})}, shapes.get(key), has_stepped)
                for key in group["params"]
            }
            if not entries:
                source.converter.convert_entry(
                    Entry(settings, {}, _EMPTY_GROUP_SHAPE, has_stepped=False)
                )
                converted_groups.append(settings | {key: [] for key in group.keys() & _MEMBER_KEYS})
            for entry in entries.values():
                source.converter.convert_entry(entry)
            converted_state |= {key: entry.state for key, entry in entries.items()}
            converted_groups += _split_group(group, entries)
    except UnsupportedError as error:
        raise ValueError(
            f"the algorithm {target.algorithm} cannot continue from this checkpoint: {error}"
        ) from None
    except _CORRUPTION_ERRORS as error:
        raise ValueError(
            f"the checkpoint is damaged, or of another algorithm than {target.algorithm}: {error!r}"
        ) from error
    return converted_groups, converted_state


def _unpack_state(param_state: Any) -> Any:
    """Flatten the nested state of bitsandbytes, and dequantize the tensors of torchao."""
    if not isinstance(param_state, Mapping):
        return param_state
    unpacked = {key: dequantize_torchao(value) for key, value in param_state.items()}
    unpacked |= unpacked.pop(PACKED_STATE_KEY, {})
    return unpacked


def _infer_source(groups: Sequence[ParamGroup], state: Mapping[Any, Any], target: Target) -> Source:
    """Among the converters whose markers are present, select the one that knows the most keys."""
    group_keys = set().union(*groups)
    all_keys = group_keys.union(*(value for value in state.values() if isinstance(value, Mapping)))
    candidates = [c for c in target.get_converters() if c.markers and all_keys >= {*c.markers}]
    converter = max(candidates, key=lambda candidate: len(group_keys & candidate.known_keys))
    return Source(
        converter=converter, settings={}, library_keys=_infer_library_keys(groups, target)
    )


def _infer_library_keys(groups: Sequence[ParamGroup], target: Target) -> set[str]:
    """Return the keys that may be settings of the optimizer that wrote `groups`.

    A constructor writes each setting to every group. The complete list is known only for
    `torch.optim`. Otherwise a key is the user's if it is a name, or if `target` has it too.
    """
    common_keys = set(groups[0]).intersection(*groups)
    if torch_class := getattr(torch.optim, target.algorithm, None):
        torch_keys = set(get_signature(torch_class).parameters)
        if common_keys >= torch_keys - {DECOUPLED}:  # which older releases lack
            return torch_keys
    return {key for key in common_keys - target.group_keys if not key.endswith(("name", "names"))}


def _get_settings(group: ParamGroup, source: Source, target: Target) -> dict[str, Any]:
    """Return the values of `group` and `source`. Raise for a key that the converter lacks."""
    values = {**group, **source.settings}
    settings = {key: value for key, value in values.items() if key not in _MEMBER_KEYS}
    reserved_keys = {*target.hyperparameters, *KEYS, *_ALGORITHM_SELECTORS}
    for key in sorted(settings.keys() - source.converter.known_keys, key=str):
        value = as_number(settings[key])
        if key in _SCHEDULER_KEYS or (str(key).startswith("initial_") and key not in reserved_keys):
            continue
        if key in KEYS and (value == 1 if key == "lr_mult" else not value):
            del settings[key]  # an option of schuss that is switched off
        elif key in reserved_keys:
            raise UnsupportedError(
                f"schuss would apply the group key {key}={value!r}, whose meaning in the source "
                "optimizer is unknown. If that optimizer ignores the key, delete it from the groups"
            )
        elif key in source.library_keys:
            raise UnsupportedError(
                f"{key}={value!r} is not a known setting of this algorithm. If you added that key "
                "to the checkpoint's groups yourself, add it to this optimizer's groups too"
            )
    return settings


def _split_group(group: ParamGroup, entries: Mapping[Any, Entry]) -> list[ParamGroup]:
    """Return one group for each distinct set of converted settings among the members of `group`."""
    subgroups: dict[str, ParamGroup] = {}
    names = group.get("param_names")
    for index, key in enumerate(group["params"]):
        settings = entries[key].group
        subgroup = subgroups.setdefault(repr(settings), settings | {"params": []})
        subgroup["params"].append(key)
        if isinstance(names, list | tuple):
            subgroup.setdefault("param_names", []).extend(names[index : index + 1])
    # A matrix optimizer of schuss also lists its AdamW groups last.
    return sorted(subgroups.values(), key=lambda subgroup: subgroup.get("adamw") is True)


def as_number(value: Any) -> Any:
    """Return a one-element tensor as a Python number, and any other value unchanged."""
    is_scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta
    return value.item() if is_scalar else value
