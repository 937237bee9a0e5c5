"""Reorder a module's children where their names show that they run in a different order."""

from collections import defaultdict
from dataclasses import replace
from string import digits

from schuss.groups import hints
from schuss.groups.tree import Node


def sort_by_execution_order(node: Node) -> Node:
    """Return a copy of the tree in which each child precedes the siblings that run after it."""
    children = [sort_by_execution_order(child) for child in node.children]
    if node.is_list:
        children = _move_resampling_first(children)
    else:
        children = _move_middle_before_up_path(_interleave_numbered_series(children))
    return replace(node, children=tuple(children))


def _move_middle_before_up_path(children: list[Node]) -> list[Node]:
    """Reorder a U-Net that registers its down path, its up path and then its middle."""
    up_index = next((i for i, child in enumerate(children) if hints.is_up_path(child.name)), None)
    if up_index is None:
        return children
    tail = sorted(children[up_index:], key=lambda child: not hints.is_middle(child.name))
    return children[:up_index] + tail


def _interleave_numbered_series(children: list[Node]) -> list[Node]:
    """Turn ``embed1, embed2, blocks1, blocks2`` into ``embed1, blocks1, embed2, blocks2``."""
    series_by_prefix: defaultdict[str, dict[str, Node]] = defaultdict(dict)
    for child in children:
        if child.is_numbered:
            prefix = child.name.rstrip(digits)
            series_by_prefix[prefix][child.name.removeprefix(prefix)] = child
    for prefix, stages in series_by_prefix.items():
        if len(stages) < 2 or not hints.is_depth(prefix):
            continue
        if not all(stage.is_list for stage in stages.values()):
            continue
        first_stage = next(iter(stages.values()))
        predecessors = children[: children.index(first_stage)]
        for series in series_by_prefix.values():
            has_same_numbers = series.keys() == stages.keys()
            if has_same_numbers and all(node in predecessors for node in series.values()):
                for number, node in list(series.items())[1:]:
                    children.remove(node)
                    children.insert(children.index(stages[number]), node)
    return children


def _move_resampling_first(stages: list[Node]) -> list[Node]:
    """Start each stage with its downsampling, if the last stage has one and the first does not."""

    def has_resampling(stage: Node) -> bool:
        return any(hints.is_resampling(child.name) for child in stage.children)

    def reorder_stage(stage: Node) -> Node:
        children = sorted(stage.children, key=lambda child: not hints.is_resampling(child.name))
        return replace(stage, children=tuple(children))

    if not stages or has_resampling(stages[0]) or not has_resampling(stages[-1]):
        return stages
    return [reorder_stage(stage) for stage in stages]
