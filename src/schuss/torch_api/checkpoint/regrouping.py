"""Gives each parameter its saved hyperparameters, and regroups parameters where necessary."""

__lazy_modules__ = ["schuss.torch_api.checkpoint"]  # Only a load needs `converters`.

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

from torch import Tensor

from schuss.options import ALGORITHM_KEYS, PROCESS_KEYS, STEP_KEYS, STORED_KEYS
from schuss.runtime.parameters import ParameterInfo, ParamGroup, collect_parameters
from schuss.state.keys import STEP
from schuss.torch_api.algorithm import Algorithm
from schuss.torch_api.checkpoint import converters
from schuss.torch_api.checkpoint.matching import CheckpointKeys, make_index_names
from schuss.torch_api.checkpoint.metadata import (
    DISABLED_OPTIONS,
    GROUP_ALGORITHM,
    INITIAL_KEYS,
    METADATA,
    derive_group_metadata,
)
from schuss.torch_api.param_groups.parser import ParamGroupParser
from schuss.torch_api.registry import ALGORITHM_KEY, resolve_algorithm

_MEMBER_KEYS = ("params", "param_names")
_UNLOADED_KEYS = {*_MEMBER_KEYS, "state_dtype", "backend", *PROCESS_KEYS}
_UNLOADED_KEYS |= {"foreach", "fused", "capturable", "differentiable"}


@dataclass(frozen=True)
class _Subgroup:
    """The parameters that share a live group and a saved group, with their values after a load."""

    members: Sequence[ParameterInfo]
    saved_group_index: int | None  # None for parameters that the checkpoint lacks.
    values: ParamGroup


def merge_groups(
    live_groups: Sequence[ParamGroup],
    checkpoint_keys: CheckpointKeys,
    saved_groups: Sequence[ParamGroup],
    group_parser: ParamGroupParser,
) -> tuple[list[ParamGroup], bool]:
    """Return the groups after a load, and whether they have the same members as `live_groups`.

    The live grouping is kept wherever possible. Otherwise the checkpoint's grouping and order are
    used, which the state of a scheduler that was saved with it expects.
    """
    subgroups_by_group = _split_into_subgroups(
        live_groups, checkpoint_keys, saved_groups, group_parser
    )
    merged_groups = [
        _try_merge_subgroups(group, subgroups, saved_groups)
        for group, subgroups in zip(live_groups, subgroups_by_group, strict=True)
    ]
    if all(merged_groups):
        return [group for group in merged_groups if group], True

    def get_saved_order(subgroup: _Subgroup) -> int:
        index = subgroup.saved_group_index
        return len(saved_groups) if index is None else index

    subgroups_by_key: dict[Hashable, list[_Subgroup]] = defaultdict(list)
    for subgroup in sorted(chain.from_iterable(subgroups_by_group), key=get_saved_order):
        if subgroup.members:
            key = (subgroup.saved_group_index, _make_group_key(subgroup.values))
            subgroups_by_key[key].append(subgroup)
    index_names = make_index_names(group_parser.get_initial_groups(live_groups))
    groups = []
    name_counts = Counter[str]()
    for subgroups in subgroups_by_key.values():
        members = [parameter for subgroup in subgroups for parameter in subgroup.members]
        values = subgroups[0].values
        if "name" in values:  # Lightning's logger requires unique names.
            name = str(values["name"])
            name_counts[name] += 1
            values["name"] = name if name_counts[name] == 1 else f"{name}_{name_counts[name]}"
        names = [parameter.name or index_names[parameter.tensor] for parameter in members]
        groups.append(
            values | {"params": [parameter.tensor for parameter in members], "param_names": names}
        )
    return groups, False


def _split_into_subgroups(
    live_groups: Sequence[ParamGroup],
    checkpoint_keys: CheckpointKeys,
    saved_groups: Sequence[ParamGroup],
    group_parser: ParamGroupParser,
) -> list[list[_Subgroup]]:
    """Split each live group by the saved group of its parameters."""
    group_indices_by_key = {
        key: index for index, group in enumerate(saved_groups) for key in group["params"]
    }
    saved_indices = {
        parameter.tensor: group_indices_by_key[key] for parameter, key in checkpoint_keys.items()
    }
    members: list[dict[int | None, list[ParameterInfo]]] = [defaultdict(list) for _ in live_groups]
    for parameter in collect_parameters(live_groups):
        members[parameter.group_index][saved_indices.get(parameter.tensor)].append(parameter)
    for index, parameters_by_saved_index in enumerate(members):
        if not parameters_by_saved_index:
            has_counterpart = len(saved_groups) == len(live_groups)
            is_empty_in_checkpoint = has_counterpart and not saved_groups[index]["params"]
            parameters_by_saved_index[index if is_empty_in_checkpoint else None] = []
    get_common_values: Callable[..., ParamGroup] = cache(
        lambda algorithm_class: _get_common_values(
            algorithm_class, live_groups, saved_groups, group_parser
        )
    )

    def load_values(group: ParamGroup, saved_index: int | None) -> ParamGroup:
        if saved_index is None:
            values = group | get_common_values(
                resolve_algorithm(group, group_parser.optimizer_class)
            )
        else:
            values = _merge_group_values(group, saved_groups[saved_index], group_parser)
        initial_keys = group.get(METADATA, {}).get(INITIAL_KEYS, [])
        return values | {METADATA: values[METADATA] | {INITIAL_KEYS: initial_keys}}

    return [
        [
            _Subgroup(parameters, saved_index, load_values(group, saved_index))
            for saved_index, parameters in parameters_by_saved_index.items()
        ]
        for group, parameters_by_saved_index in zip(live_groups, members, strict=True)
    ]


def _try_merge_subgroups(
    live_group: ParamGroup, subgroups: Sequence[_Subgroup], saved_groups: Sequence[ParamGroup]
) -> ParamGroup | None:
    """Return the live group with its loaded values, or None if its subgroups' values differ."""
    first, *others = [
        subgroup
        for subgroup in subgroups
        if subgroup.saved_group_index is not None
        or any(parameter.tensor.requires_grad for parameter in subgroup.members)
    ] or subgroups  # Frozen parameters that the checkpoint lacks take the others' values.
    if any(
        _make_group_key(subgroup.values) != _make_group_key(first.values) for subgroup in others
    ):
        return None
    saved_group = (
        {} if others or first.saved_group_index is None else saved_groups[first.saved_group_index]
    )
    if len(saved_group.get("params", ())) == len(first.members) or "name" not in live_group:
        return first.values
    return first.values | {"name": live_group["name"]}


def _merge_group_values(
    live_group: ParamGroup, saved_group: ParamGroup, group_parser: ParamGroupParser
) -> ParamGroup:
    """Return the live group with the saved values. An option that was never saved is kept."""
    metadata = dict(saved_group.get(METADATA, ()))
    disabled_options = metadata.pop(DISABLED_OPTIONS, ())
    kept_keys = _UNLOADED_KEYS | {
        key for key in STORED_KEYS if saved_group.get(key) is None and key not in disabled_options
    }
    if not metadata:
        kept_keys.add(STEP)  # A group-wide count, which is moved into the state.
    if live_group.get("rounding"):
        kept_keys.add("rounding")
    loaded_values = {
        key: copy.deepcopy(value) for key, value in saved_group.items() if key not in kept_keys
    }

    algorithm_class = resolve_algorithm(
        group_parser.translate_keys({**group_parser.defaults, **loaded_values}),
        group_parser.optimizer_class,
    )
    group = (
        _switch_algorithm(algorithm_class, live_group, group_parser)
        | {"lr_mult": 1.0}
        | _get_scheduler_initial_values(live_group, saved_group)
        | loaded_values
    )
    if live_group.get("capturable"):
        group |= {
            key: _preserve_tensor_type(live_group[key], group[key])
            for key in live_group.keys() & loaded_values.keys()
        }
    if metadata:
        saved_algorithm = metadata.get(GROUP_ALGORITHM, group_parser.optimizer_class.algorithm)
        if saved_algorithm != algorithm_class.algorithm:
            raise ValueError(
                f"a group was saved with the algorithm {saved_algorithm}, but its keys select "
                f"{algorithm_class.algorithm}"
            )
        group[METADATA] = metadata
    else:
        group[METADATA] = derive_group_metadata(live_group[METADATA], algorithm_class.algorithm)
    return group_parser.translate_keys(group)


def _switch_algorithm(
    algorithm_class: type[Algorithm], live_group: ParamGroup, group_parser: ParamGroupParser
) -> ParamGroup:
    """Return the live group with the defaults of `algorithm_class`, if it used another one."""
    if algorithm_class is resolve_algorithm(live_group, group_parser.optimizer_class):
        return live_group
    old_keys = group_parser.get_group_defaults(live_group).keys() - {*STORED_KEYS, *ALGORITHM_KEYS}
    selector = (
        {}
        if algorithm_class is group_parser.optimizer_class
        else {ALGORITHM_KEY: algorithm_class.__name__}
    )
    new_defaults = {**group_parser.defaults, **group_parser.get_group_defaults(selector)}
    custom_keys = live_group.keys() - old_keys - group_parser.defaults.keys() - {ALGORITHM_KEY}
    shared_keys = live_group.keys() & {*STORED_KEYS, *ALGORITHM_KEYS}
    return new_defaults | {
        key: live_group[key] for key in live_group if key in custom_keys | shared_keys
    }


def _get_scheduler_initial_values(live_group: ParamGroup, saved_group: ParamGroup) -> ParamGroup:
    """Return the saved values as the `initial_*` keys that a live scheduler has set."""
    if "max_lr" in live_group:  # OneCycleLR sets its own learning rates.
        return {}
    return {
        f"initial_{key}": copy.deepcopy(value)
        for key, value in saved_group.items()
        if f"initial_{key}" in live_group
    }


def _get_common_values(
    algorithm_class: type[Algorithm],
    live_groups: Sequence[ParamGroup],
    saved_groups: Sequence[ParamGroup],
    group_parser: ParamGroupParser,
) -> ParamGroup:
    """Return the values for parameters that the checkpoint lacks.

    These are the values on which all saved groups of `algorithm_class` agree.
    """
    loaded = [_merge_group_values(live_groups[0], group, group_parser) for group in saved_groups]
    common_values = {key: loaded[0][key] for key in STEP_KEYS if key in loaded[0]}
    common_values[METADATA] = derive_group_metadata(loaded[0][METADATA], algorithm_class.algorithm)
    live_peers, loaded_peers = (
        [
            group
            for group in groups
            if resolve_algorithm(group, group_parser.optimizer_class) is algorithm_class
        ]
        for groups in (live_groups, loaded)
    )
    shared_keys = {
        key for key, state in algorithm_class.declaration.shared.items() if state.shared is True
    }
    for key in (
        loaded_peers[0].keys() - {*_MEMBER_KEYS, "name", "lr_mult", METADATA}
        if loaded_peers
        else ()
    ):
        if key in shared_keys or (
            have_equal_values(loaded_peers, key) and have_equal_values(live_peers, key)
        ):
            common_values[key] = loaded_peers[0][key]
    return common_values


def _preserve_tensor_type(old: Any, new: Any) -> Any:
    """Return `new` as a tensor on the device of `old` if that is one, for CUDA graphs to read."""
    if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
        return type(new)(map(_preserve_tensor_type, old, new))
    if isinstance(old, Tensor) and isinstance(new, Tensor | float):
        return new.to(old.device) if isinstance(new, Tensor) else old.new_full(old.shape, new)
    return new


def have_equal_values(groups: Sequence[ParamGroup], key: str) -> bool:
    """Return whether all `groups` have the same value for `key`."""
    return len({_make_hashable(group.get(key)) for group in groups}) == 1


def _make_group_key(group: Mapping[str, Any]) -> Hashable:
    """Return a hashable key that is equal for groups with equal hyperparameters."""
    ignored_keys = (*_MEMBER_KEYS, "name", INITIAL_KEYS)
    return frozenset(
        (key, _make_hashable(value)) for key, value in group.items() if key not in ignored_keys
    )


def _make_hashable(value: Any) -> Hashable:
    """Return a hashable form of `value`. A scalar tensor becomes a number, since `repr` rounds."""
    if isinstance(value, tuple | list):
        return tuple(map(_make_hashable, value))
    if isinstance(value, Mapping):
        return _make_group_key(value)
    value = converters.as_number(value)
    return value if isinstance(value, int | float) and value == value else repr(value)
