"""Explain, for `report()`, how a matrix optimizer treats weights that are not plain matrices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from schuss.groups.fused import find_unsplittable_projections
from schuss.groups.names import get_parameter_names
from schuss.groups.roles import find_depthwise_filters, find_routers

_ROUTER_NOTE = (
    "Routers ({names}) use {rule}. A router is a linear map inside a block, so its role is hidden."
)
_FILTER_NOTE = (
    "Depthwise filters ({names}) use {rule}. They do not mix channels, so their role is vector."
)
_UNSPLIT_NOTE = (
    "Fused projections ({names}) are not split by {rule}. Their parts are interleaved, or their "
    "layout is unknown."
)


def list_matrix_notes(
    model: nn.Module, groups: Sequence[Mapping[str, Any]], rule_names: Sequence[str]
) -> list[str]:
    """Return a sentence for each rule that updates routers, filters or unsplit projections.

    Args:
        model: The optimizer's module.
        groups: The optimizer's groups. Without a matrix rule's key `adamw`, there are no notes.
        rule_names: The name of each group's rule.
    """
    if not any("adamw" in group for group in groups):
        return []
    rule_by_param: dict[Tensor, str] = {}
    unsplit_params: set[Tensor] = set()
    for group, rule_name in zip(groups, rule_names, strict=True):
        rule_by_param |= dict.fromkeys(group["params"], rule_name)
        if not group.get("adamw") and group.get("split", False) is None:
            unsplit_params.update(group["params"])
    params_by_note = {
        _ROUTER_NOTE: find_routers(model),
        _FILTER_NOTE: find_depthwise_filters(model),
        _UNSPLIT_NOTE: find_unsplittable_projections(model) & unsplit_params,
    }
    names_by_subject: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for param, (name, *_) in get_parameter_names(model).items():
        for note, params in params_by_note.items():
            if param in params and param in rule_by_param:
                names_by_subject[note, rule_by_param[param]].append(name)
    return [
        note.format(names=_summarize_names(names), rule=rule_name)
        for (note, rule_name), names in names_by_subject.items()
    ]


def _summarize_names(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
