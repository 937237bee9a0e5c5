"""Normalize the groups that users pass, and split them by a module's structure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from schuss.groups.split import ModuleGroup


def resolve_model(params: Any, options: Mapping[str, Any]) -> nn.Module | None:
    """Return the module that supplies names and roles: the option ``model``, or else `params`."""
    model = options.get("model")
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    return params if model is None and _is_model(params) else model


class ModuleGroupIndex:
    """The result of `split_module`, indexed by parameter."""

    def __init__(self, groups: Sequence[ModuleGroup]) -> None:
        self._groups = groups
        self._positions = {
            id(param): (group_index, param_index)
            for group_index, group in enumerate(groups)
            for param_index, (_, param) in enumerate(group.named_params)
        }

    def restrict_groups(
        self, members: Iterable[Tensor], label: str | None, *, apply_decay_exemptions: bool
    ) -> list[ModuleGroup]:
        """Restrict the groups to `members`, and drop those that become empty.

        Args:
            members: The parameters of one group of the user's.
            label: The name of the user's group, which replaces or prefixes the resulting names.
            apply_decay_exemptions: Whether weight decay exemptions apply. If not, groups that
                differ only in those are merged.
        """
        member_ids = set(map(id, members))
        if unknown_count := sum(param_id not in self._positions for param_id in member_ids):
            raise ValueError(
                f"{unknown_count} of the parameters do not belong to model=. Pass a module that "
                "holds them all, or add the others later with add_param_group"
            )
        positions = sorted(self._positions[param_id] for param_id in member_ids)
        groups_by_name: dict[str, ModuleGroup] = {}
        for group_index, group_positions in groupby(positions, key=itemgetter(0)):
            group = self._groups[group_index]
            name = group.name
            if not apply_decay_exemptions:
                name = name.replace("no_decay", "decay", 1)
            named_params = groups_by_name[name].named_params if name in groups_by_name else ()
            named_params += tuple(group.named_params[index] for _, index in group_positions)
            decays = group.has_weight_decay or not apply_decay_exemptions
            groups_by_name[name] = replace(
                group, named_params=named_params, has_weight_decay=decays
            )
        if label is not None and len(groups_by_name) == 1:
            return [replace(group, name=label) for group in groups_by_name.values()]
        prefix = "" if label is None else f"{label}_"
        return [replace(group, name=prefix + name) for name, group in groups_by_name.items()]


def normalize_param_groups(params: Any) -> list[dict[str, Any]]:
    """Convert an optimizer's `params` to a list of groups. As in torch, dicts are not copied."""
    if isinstance(params, Tensor):
        raise TypeError("params must be an iterable of tensors or of groups, not one tensor")
    if isinstance(params, set | frozenset):
        raise TypeError(
            "params is a set, whose order changes between runs, so a checkpoint could load one "
            "parameter's state into another: pass a list"
        )
    items = list(params.parameters() if _is_model(params) else params)
    if not items:
        raise ValueError("the optimizer got an empty parameter list")
    groups = items if isinstance(items[0], Mapping) else [{"params": items}]
    for group in groups:
        materialize_group_params(group)
    return groups


def materialize_group_params(group: Any) -> list[Any]:
    """Convert ``group["params"]`` to a list in place, and return its tensors without names."""
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError("a parameter group must be a dict with the key 'params'")
    params = group["params"]
    if isinstance(params, Set):
        raise TypeError("a group's 'params' is a set, which has no stable order: pass a list")
    group["params"] = [params] if isinstance(params, Tensor) else list(params)
    return [item[1] if isinstance(item, tuple) else item for item in group["params"]]


def split_group_by_options(
    group: dict[str, Any], options_by_param: Mapping[Tensor, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Split a new group into subgroups, so that each parameter gets its options from
    `options_by_param`.
    """
    indices_by_options = defaultdict(list)
    for index, param in enumerate(materialize_group_params(group)):
        options = tuple(options_by_param.get(param, {}).items()) if options_by_param else ()
        indices_by_options[options].append(index)
    subgroups = []
    for options in sorted(indices_by_options, key=_format_name_suffixes) or [()]:
        subgroup = group | dict(options)
        for key in group.keys() & {"params", "param_names"}:
            subgroup[key] = [group[key][index] for index in indices_by_options[options]]
        suffixes = _format_name_suffixes(options)
        if "name" in group and suffixes:
            subgroup["name"] = "_".join([str(group["name"]), *suffixes])
        subgroups.append(subgroup)
    return subgroups


def _format_name_suffixes(options: Iterable[tuple[str, Any]]) -> list[str]:
    """Return a group name suffix for each enabled option, such as "flatten" or "split_64_16_16"."""
    suffixes = []
    for key, value in options:
        if value is True:
            suffixes.append(key)
        elif value:
            elements = value if isinstance(value, tuple) else (value,)
            suffixes.append("_".join([key, *map(str, elements)]))
    return suffixes


def _is_model(params: object) -> bool:
    return isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList)
