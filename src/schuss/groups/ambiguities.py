"""Detect model structures that do not determine the order of their layers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import nn

from schuss.groups import hints
from schuss.groups.forward_source import list_attribute_accesses
from schuss.groups.names import clean_name
from schuss.groups.outline import Block, Segment, Standalone, Tower, is_plain_stack, iter_trunks
from schuss.groups.tree import Node

_MAX_STEM_MATRICES = 8
"""A stem or head with up to this many matrices is never reported, however small the model is."""


def find_ambiguities(
    model: nn.Module, root: Node, segments: list[Segment], ids: Mapping[nn.Parameter, int], top: int
) -> Iterator[str]:
    """Yield each reason why `ids` may be wrong, as a clause for an error or warning message."""
    paths = {module: repr(clean_name(path)) for path, module in model.named_modules()}
    standalone_by_layer: defaultdict[int, list[Node]] = defaultdict(list)
    for trunk in iter_trunks(segments):
        for segment in trunk:
            if isinstance(segment, Tower) and is_plain_stack(segment.node, segment.segments):
                path = paths[segment.node.module]
                yield f"{path} may run in parallel with the other blocks or in sequence"
            elif isinstance(segment, Standalone):
                layer = ids[segment.node.get_parameters()[0]]
                standalone_by_layer[layer].append(segment.node)

    embedding_params = {
        param
        for node in root.walk()
        if node.holds_only_embeddings
        for _, param in node.direct_params
    }
    input_nodes = standalone_by_layer[0]
    # Embeddings, and heads that are tied to them, are in layer 0 wherever they are registered.
    stem = {node for node in input_nodes if embedding_params.isdisjoint(node.get_weights())}
    for node in _find_late_stem_modules(root, segments, set(input_nodes)):
        # An embedding's `LayerNorm` is often registered late. Another type may be the final norm.
        if node in stem and not isinstance(node.module, nn.LayerNorm):
            yield f"{paths[node.module]} is in layer 0 but is registered after the blocks"
    head = set(standalone_by_layer[top])
    for node, side in _locate_modules_in_forward(root, segments):
        if node in (stem if side == "after" else head):
            layer = ids[node.get_parameters()[0]]
            yield f"{paths[node.module]} is in layer {layer} but forward uses it {side} the blocks"
    for node in input_nodes:
        if isinstance(node.module, nn.ModuleList) and hints.is_resampling(node.name):
            yield f"all of {paths[node.module]} is in layer 0 but may run between the blocks"
    for layer, nodes in standalone_by_layer.items():
        matrix_count = sum(node.matrix_count for node in nodes)
        if matrix_count > max(_MAX_STEM_MATRICES, root.matrix_count / 3):
            largest_node = max(nodes, key=lambda node: node.matrix_count)
            yield (
                f"{matrix_count} of its {root.matrix_count} matrices share layer {layer}, "
                f"as in {paths[largest_node.module]}"
            )


def _find_late_stem_modules(
    root: Node, segments: list[Segment], input_nodes: set[Node]
) -> Iterator[Node]:
    """Yield the `input_nodes` that are registered after the blocks, if a stem precedes those."""
    indices = {node.module: index for index, node in enumerate(root.walk())}
    for trunk in iter_trunks(segments):
        blocks = (segment for segment in trunk if isinstance(segment, Block))
        block_indices = (indices[block.nodes[0].module] for block in blocks)
        first_block_index = min(block_indices, default=len(indices))
        stem = [
            segment.node
            for segment in trunk
            if isinstance(segment, Standalone) and segment.node in input_nodes
        ]
        if any(node.matrix_count and indices[node.module] < first_block_index for node in stem):
            yield from (node for node in stem if indices[node.module] > first_block_index)


def _locate_modules_in_forward(root: Node, segments: list[Segment]) -> Iterator[tuple[Node, str]]:
    """Yield the modules that their parent's source uses only "before" or "after" its blocks."""
    all_segments = [segment for trunk in iter_trunks(segments) for segment in trunk]
    block_modules = {
        segment.nodes[0].module for segment in all_segments if isinstance(segment, Block)
    }
    standalone_nodes = {
        segment.node.module: segment.node
        for segment in all_segments
        if isinstance(segment, Standalone)
    }
    for parent in root.walk():
        standalone_children = [
            standalone_nodes[child.module]
            for child in parent.children
            if child.module in standalone_nodes
        ]
        # In a stage, a shortcut appears last in the source but runs in parallel.
        if not standalone_children or parent.is_numbered:
            continue
        body_names = {
            child.name
            for child in parent.children
            if any(node.module in block_modules for node in child.walk())
        }
        accesses = list_attribute_accesses(parent.module)
        body_indices = [index for index, name in enumerate(accesses) if name in body_names]
        if not body_indices:
            continue
        for node in standalone_children:
            if node.name in accesses and node.name not in accesses[body_indices[0] :]:
                yield node, "before"
            elif node.name in accesses and node.name not in accesses[: body_indices[-1]]:
                yield node, "after"
