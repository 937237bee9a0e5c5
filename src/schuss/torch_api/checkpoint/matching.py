"""Matches an optimizer's parameters with the keys of a checkpoint."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from schuss._warnings import emit_warning
from schuss.groups import clean_name
from schuss.runtime.parameters import ParameterInfo, ParamGroup, collect_parameters

TENSORS_KEY = "tensors"
"""Only in the checkpoint that `load_from` builds: the tensor for each key."""

CheckpointKeys = dict[ParameterInfo, Any]
"""Each parameter's key in the checkpoint. Parameters that it lacks are omitted."""


def match_by_tensor(
    live_groups: Sequence[ParamGroup], tensors: Mapping[Any, Tensor]
) -> CheckpointKeys:
    """Match parameters by identity, and warn about trainable ones that `tensors` lacks."""
    keys = {tensor: key for key, tensor in tensors.items()}
    parameters = collect_parameters(live_groups)
    matches = {
        parameter: keys[parameter.tensor] for parameter in parameters if parameter.tensor in keys
    }
    if not matches:
        raise ValueError(
            "the optimizers have no tensor in common. For a copy of the model, pass the other's "
            "state_dict() to load_state_dict"
        )
    unmatched = [
        parameter
        for parameter in parameters
        if parameter not in matches and parameter.tensor.requires_grad
    ]
    if unmatched:
        emit_warning(
            f"schuss: the other optimizer lacks {len(unmatched)} weights, such as {unmatched[0]}, "
            "so their state is reset"
        )
    return matches


def match_by_name_or_index(
    live_groups: Sequence[ParamGroup],
    initial_groups: Sequence[Sequence[Tensor]],
    groups: Sequence[ParamGroup],
) -> CheckpointKeys:
    """Match parameters by name if both sides have unique names, and otherwise by index.

    Args:
        live_groups: The optimizer's groups.
        initial_groups: Its parameters as the user grouped them, before any group was split.
        groups: The checkpoint's groups.
    """
    parameters = collect_parameters(live_groups)
    keys_by_name = _map_names_to_keys(groups)
    parameters_by_name = {
        clean_name(parameter.name): parameter for parameter in parameters if parameter.name
    }
    if keys_by_name and not parameters_by_name and all(map(str.isdigit, keys_by_name)):
        index_names = make_index_names(initial_groups)
        parameters_by_name = {index_names[parameter.tensor]: parameter for parameter in parameters}
    if keys_by_name is not None and len(parameters_by_name) == len(parameters):
        return _match_by_name(parameters_by_name, keys_by_name)

    sizes = [len(group["params"]) for group in groups]
    for param_lists in ([group["params"] for group in live_groups], initial_groups):
        if sizes == list(map(len, param_lists)):
            keys_by_tensor: dict[Tensor, Any] = {}
            for tensors, group in zip(param_lists, groups, strict=True):
                for tensor, key in zip(tensors, group["params"], strict=True):
                    keys_by_tensor.setdefault(tensor, key)
            return {parameter: keys_by_tensor[parameter.tensor] for parameter in parameters}
    raise ValueError(
        f"the checkpoint has groups of {sizes} parameters, and this optimizer of "
        f"{[len(group['params']) for group in live_groups]}. Build the same groups, or give both "
        "optimizers named parameters"
    )


def make_index_names(initial_groups: Sequence[Sequence[Tensor]]) -> dict[Tensor, str]:
    """Name each parameter by its index, so that unnamed ones still match after a regrouping."""
    return {tensor: str(index) for index, tensor in enumerate(chain.from_iterable(initial_groups))}


def _match_by_name(
    parameters_by_name: Mapping[str, ParameterInfo], keys_by_name: Mapping[str, Any]
) -> CheckpointKeys:
    missing = [
        name
        for name, parameter in parameters_by_name.items()
        if name not in keys_by_name and parameter.tensor.requires_grad
    ]
    unexpected = [name for name in keys_by_name if name not in parameters_by_name]
    if missing or unexpected:
        raise ValueError(
            f"the checkpoint is for other parameters: it lacks {missing[:5]} and has "
            f"{unexpected[:5]}"
        )
    return {
        parameter: keys_by_name[name]
        for name, parameter in parameters_by_name.items()
        if name in keys_by_name
    }


def get_param_names(group: ParamGroup) -> list[str] | None:
    """Return the group's `param_names` without wrapper prefixes, or None if it has none."""
    names = group.get("param_names")
    return [clean_name(str(name)) for name in names] if isinstance(names, list | tuple) else None


def is_distributed_checkpoint(groups: Sequence[ParamGroup]) -> bool:
    """Return whether the groups list parameters by name, as a distributed checkpoint's do."""
    return any(isinstance(key, str) for group in groups for key in group["params"])


def _map_names_to_keys(groups: Sequence[ParamGroup]) -> dict[str, Any] | None:
    """Return the key for each saved parameter name, or None if names are missing or repeated."""
    pairs = set()
    for group in groups:
        names = get_param_names(group) or []
        if len(names) != len(group["params"]) or is_distributed_checkpoint([group]):
            return None
        pairs |= set(zip(names, group["params"], strict=True))
    keys_by_name = dict(pairs)
    return keys_by_name if len(keys_by_name) == len(pairs) else None  # Two models may share names.


def restore_saved_members(
    groups: Sequence[ParamGroup], checkpoint_keys: CheckpointKeys
) -> Sequence[ParamGroup]:
    """Return the groups with the parameters that they had when they were saved.

    In a distributed checkpoint, "params" comes from the template, and only "param_names" is loaded.
    """
    if not is_distributed_checkpoint(groups):
        return groups
    # torch gives no values to an empty group, unless it is the last.
    groups = [group for group in groups if group["params"] or len(group) > 1]
    keys_by_name = {
        clean_name(parameter.name): key
        for parameter, key in checkpoint_keys.items()
        if parameter.name
    }
    member_lists = [
        [keys_by_name[name] for name in get_param_names(group) or () if name in keys_by_name]
        for group in groups
    ]
    if len(keys_by_name) == len(checkpoint_keys) and any(member_lists):
        if all(
            {*group["params"]} <= {*members}
            for group, members in zip(groups, member_lists, strict=True)
        ):
            return groups
        if sorted(key for members in member_lists for key in members) == sorted(
            keys_by_name.values()
        ):
            return [
                group | {"params": members}
                for group, members in zip(groups, member_lists, strict=True)
            ]
    elif all(group.keys() != {"params"} for group in groups):
        return groups  # Without names, nothing more can be checked.
    raise ValueError(
        "the distributed checkpoint has other groups than this optimizer, and torch has left out "
        "the hyperparameters of some. Build the same groups as when it was saved"
    )
