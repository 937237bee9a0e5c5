"""Assign a layer id to every parameter, from the model's structure or a function of its name."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from schuss.groups import hints
from schuss.groups.ambiguities import find_ambiguities
from schuss.groups.names import split_words
from schuss.groups.order import sort_by_execution_order
from schuss.groups.outline import (
    BareParameter,
    Block,
    Segment,
    Standalone,
    Tower,
    build_outline,
    get_bare_parameters,
    has_blocks,
    iter_trunks,
)
from schuss.groups.tree import (
    EMBEDDING_CLASSES,
    LINEAR_CLASSES,
    Node,
    build_tree,
    prune_frozen_copies,
)

type _Assignment = tuple[nn.Parameter, int]  # One use of a parameter, and the layer id of that use.


@dataclass(frozen=True)
class Layers:
    """The layer ids of a model's parameters.

    Attributes:
        ids: The layer id of each parameter. The embeddings or the stem have id 0.
        top: The highest id, which the final norm and the head have.
        ambiguities: Reasons why `ids` may not follow the model's execution order.
        side_inputs: Parameters outside the blocks that compute an extra input for all of them.
            They have the first block's id.
    """

    ids: Mapping[nn.Parameter, int]
    top: int
    ambiguities: tuple[str, ...] = ()
    side_inputs: frozenset[nn.Parameter] = frozenset()


def assign_layers_by_name(
    names: Mapping[nn.Parameter, list[str]], get_layer_id: Callable[[str], int]
) -> Layers:
    """Call the user's `get_layer_id` on each parameter's first name, and validate the ids."""
    ids = {}
    for param, (name, *_) in names.items():
        layer = get_layer_id(name)
        if isinstance(layer, bool) or not hasattr(layer, "__index__") or layer < 0:
            raise ValueError(
                f"layers({name!r}) returned {layer!r}, but must return a non-negative integer"
            )
        ids[param] = operator.index(layer)
    top = max(ids.values())
    if min(ids.values()) == top:
        example_name = next(iter(names.values()))[0]
        raise ValueError(
            f"layers put every parameter in layer {top}, so layer_decay would have no effect. "
            f"The function is called with names such as {example_name!r}."
        )
    return Layers(ids, top)


def find_layers(model: nn.Module) -> Layers | None:
    """Infer the layers from the structure of `model`. Return None if that implies no order."""
    frozen_copies: list[tuple[Node, Node]] = []
    root = prune_frozen_copies(build_tree(model), frozen_copies)
    segments = build_outline(sort_by_execution_order(root))
    if has_blocks(segments):
        top = _count_blocks(segments) + 1
        assignments = list(_assign_segments(segments, top))
    elif _has_layer_sequence(root):
        assignments, top = _assign_chain(sort_by_execution_order(root))
        segments = []
    else:
        return None

    ids = _resolve_shared_params(root, assignments)
    for copy, original in reversed(frozen_copies):
        for param, original_param in zip(copy.get_weights(), original.get_weights(), strict=True):
            ids.setdefault(param, ids.get(original_param, top))
        for param in copy.get_parameters():
            ids.setdefault(param, top)
    if not top:
        return None
    side_inputs = frozenset(
        param
        for trunk in iter_trunks(segments)
        for node in _find_side_inputs(trunk)
        for param in node.get_parameters()
    )
    ambiguities = tuple(find_ambiguities(model, root, segments, ids, top))
    return Layers(ids=ids, top=top, ambiguities=ambiguities, side_inputs=side_inputs)


def _resolve_shared_params(root: Node, assignments: list[_Assignment]) -> dict[nn.Parameter, int]:
    """Give each parameter the lowest id among its uses, so a tied head counts as the embedding."""
    layers_by_param: defaultdict[nn.Parameter, set[int]] = defaultdict(set)
    for param, layer in assignments:
        layers_by_param[param].add(layer)
    ids = {param: min(layers) for param, layers in layers_by_param.items()}
    # A block that runs at several depths may hold one adapter per depth.
    for node in root.walk():
        if isinstance(node.module, nn.ModuleList) and hints.is_adapter_list(node.name):
            for index, adapter in enumerate(node.children):
                for param in adapter.get_parameters():
                    if len(layers_by_param[param]) == len(node.children):
                        ids[param] = sorted(layers_by_param[param])[index]
    return ids


def _count_blocks(segments: list[Segment]) -> int:
    """Return the number of blocks in the deepest trunk."""
    trunks = iter_trunks(segments)
    return max(sum(isinstance(segment, Block) for segment in trunk) for trunk in trunks)


def _assign_segments(segments: list[Segment], top: int) -> Iterator[_Assignment]:
    """Yield a layer id for each use of a parameter in `segments`, including those in towers."""
    block_indices = [i for i, segment in enumerate(segments) if isinstance(segment, Block)]
    tower_indices = [i for i, segment in enumerate(segments) if isinstance(segment, Tower)]
    body_indices = block_indices or tower_indices or [len(segments)]
    has_stem = any(
        segment.node.matrix_count and not hints.is_output(segment.node.name)
        for segment in segments[: body_indices[0]]
        if isinstance(segment, Standalone)
    )
    side_inputs = _find_side_inputs(segments)
    # Counting back from `top` gives a shallow tower the learning rates that it would have alone.
    first_block_id = top - len(block_indices)
    next_block_id = first_block_id
    for index, segment in enumerate(segments):
        is_before_body = index < body_indices[0]
        is_between_blocks = bool(block_indices) and body_indices[0] <= index < body_indices[-1]
        if isinstance(segment, Tower):
            yield from _assign_segments(segment.segments, top)
        elif isinstance(segment, Block):
            for node in segment.nodes:
                yield from _assign_node(node, next_block_id)
            next_block_id += 1
        elif isinstance(segment, BareParameter):
            outer_id = 0 if _is_input_parameter(segment) else top
            yield segment.param, next_block_id if is_between_blocks else outer_id
        elif is_between_blocks:
            yield from _assign_node(segment.node, next_block_id)
        elif block_indices and segment.node in side_inputs:
            yield from _assign_node(segment.node, first_block_id)
        elif _is_input_module(segment.node, is_before_body=is_before_body, has_stem=has_stem):
            yield from _assign_node(segment.node, 0)
        else:
            yield from _assign_node(segment.node, top)


def _assign_node(node: Node, layer: int) -> list[_Assignment]:
    """Pair each parameter under `node` with the layer id `layer`."""
    return [(param, layer) for param in node.get_parameters()]


def _is_input_parameter(bare: BareParameter) -> bool:
    """Decide by name, since torch keeps no order between a module's parameters and children."""
    if hints.is_input(bare.name):
        return True
    if hints.is_output(bare.name) or split_words(bare.name) & {"proj", "projection"}:
        return False
    return bare.param.ndim >= 2


def _is_input_module(node: Node, *, is_before_body: bool, has_stem: bool) -> bool:
    """Return whether a module outside the blocks runs before them, wherever it is registered."""
    if hints.is_output(node.name) or node.name == "norm":
        return False
    if is_before_body or node.holds_only_embeddings:
        return True
    # After the blocks of a model that has a stem, a linear `embed` computes the output embedding,
    # and `in_conv` is the first layer of the head.
    is_projection = all(
        isinstance(descendant.module, nn.Linear)
        for descendant in node.walk()
        if descendant.direct_params
    )
    belongs_to_head = has_stem and (is_projection or "in" in split_words(node.name))
    return hints.is_input(node.name) and not belongs_to_head


def _find_side_inputs(segments: list[Segment]) -> set[Node]:
    """Return the modules that compute an extra input for all blocks, first used in the first."""
    return {
        segment.node
        for previous, segment in pairwise([None, *segments])
        if isinstance(segment, Standalone) and _is_side_input(segment.node, previous)
    }


def _is_side_input(node: Node, previous: Segment | None) -> bool:
    if hints.is_per_layer(node.name):
        return not node.holds_only_embeddings
    if hints.is_relative_position(node.name) and hints.is_input(node.name):
        return node.has_linear_module
    # The norm of a relative position embedding may have a generic name, as in DeBERTa.
    return (
        isinstance(previous, Standalone)
        and isinstance(previous.node.module, nn.Embedding)
        and hints.is_relative_position(previous.node.name)
        and isinstance(node.module, nn.LayerNorm)
        and node.get_shapes()[0] == previous.node.get_shapes()[0][1:]
    )


def _has_layer_sequence(node: Node) -> bool:
    """Return whether `node` contains a list of layers, or a series like ``block1``, ``block2``."""
    if hints.is_parallel(node.name):
        return False
    if node.is_list:
        series = [child for child in node.children if child.matrix_count]
    else:
        series = [
            child
            for child in node.children
            if child.matrix_count >= 2 and any(map(str.isdigit, child.name))
        ]
    return len(series) >= 2 or any(map(_has_layer_sequence, node.children))


def _flatten_chain(node: Node) -> Iterator[Node | BareParameter]:
    """Yield the leaves of nested layer sequences, in order."""
    if not (node.is_list or _has_layer_sequence(node)):
        yield node
        return
    yield from get_bare_parameters(node)
    for child in node.children:
        yield from _flatten_chain(child)


def _assign_chain(root: Node) -> tuple[list[_Assignment], int]:
    """Return the assignments and top id of a model without blocks: one layer per matrix."""
    leaves = list(_flatten_chain(root))
    nodes = [leaf for leaf in leaves if isinstance(leaf, Node)]
    embeddings = {node for node in nodes if isinstance(node.module, EMBEDDING_CLASSES)}
    # In any cell but the last, `final_norm` ends that cell and not the model.
    inner_cells = [child for child in root.children if child.is_numbered][:-1]
    cell_nodes = {node for cell in inner_cells for child in cell.children for node in child.walk()}
    heads = {node for node in nodes if hints.is_output(node.name) and node not in cell_nodes}
    outer_nodes = embeddings | heads
    body = [node for node in nodes if node.matrix_count and node not in outer_nodes]
    layer_by_node = {node: index + bool(embeddings) for index, node in enumerate(body)}
    top = max(layer_by_node.values(), default=0) + any(head.matrix_count for head in heads)
    layer_by_node |= dict.fromkeys(embeddings, 0) | dict.fromkeys(heads, top)

    # A norm joins the layer that it directly feeds, and otherwise the preceding layer.
    modules_before_linear = {
        module
        for node in root.walk()
        if isinstance(node.module, nn.Sequential)
        for module, successor in pairwise(node.module)
        if isinstance(module, nn.Module)
        and any(isinstance(submodule, LINEAR_CLASSES) for submodule in successor.modules())
    }
    assignments = [
        (leaf.param, 0 if _is_input_parameter(leaf) else top)
        for leaf in leaves
        if isinstance(leaf, BareParameter)
    ]
    layer = 0
    for node, next_node in zip(nodes, [*nodes[1:], None], strict=True):
        if node in layer_by_node:
            layer = layer_by_node[node]
        elif node.module in modules_before_linear and next_node in layer_by_node:
            layer = layer_by_node[next_node]
        assignments += _assign_node(node, layer)
    return assignments, top
