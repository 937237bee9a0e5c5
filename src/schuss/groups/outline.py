"""Flatten a module tree into an outline: its blocks and the modules around them, in order.

A *stack* is a list of similar modules that each hold two or more matrices. Its members are
*blocks*, except those that are or contain a stack: these are *stages*, and are expanded
recursively. A *trunk* is the list of segments of the model itself, or of one tower.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

from torch import nn

from schuss._torch_internals import get_submodules
from schuss.groups import hints
from schuss.groups.tree import EMBEDDING_CLASSES, Node

_MAX_EMBEDDER_MATRICES = 32
"""With more matrices, a module such as ``image_embed`` may be a tower instead of a stem."""


@dataclass(frozen=True)
class Block:
    """Modules that share one layer id."""

    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Standalone:
    """A module outside every block, such as a stem, a downsampling, a norm or a head."""

    node: Node


@dataclass(frozen=True)
class BareParameter:
    """A direct parameter of a module that contains blocks, such as a class token."""

    name: str
    param: nn.Parameter


@dataclass(frozen=True)
class Tower:
    """A subnetwork whose blocks run in parallel with the rest of the model."""

    node: Node
    segments: list[Segment]


type Segment = Block | Standalone | BareParameter | Tower


def build_outline(root: Node) -> list[Segment]:
    """Return the segments of a model, in execution order."""
    is_top_level_list = isinstance(root.module, nn.ModuleList) and not root.name
    if is_top_level_list and all(map(_is_stage, root.children)):
        # Such a list has no forward pass: it only passes several models to one optimizer.
        return [Tower(child, build_outline(child)) for child in root.children]
    if not isinstance(root.module, nn.Sequential) or len(root.children) < 2:
        return _drop_modules_shared_with_blocks(_expand_node(root, in_stage=False))
    # The two ends of a Sequential model are its stem and head, however many matrices they hold.
    body = list(root.children)
    stem = [Standalone(body.pop(0))] if _is_stem_or_head(root.children[0], root) else []
    head = [Standalone(body.pop())] if _is_stem_or_head(root.children[-1], root) else []
    body_segments = _expand_node(replace(root, children=tuple(body)), in_stage=False)
    return [*stem, *body_segments, *head]


def get_bare_parameters(node: Node) -> list[BareParameter]:
    """Return the direct parameters of `node`, followed by its adapter parameters."""
    direct_params = [BareParameter(name, param) for name, param in node.direct_params]
    return direct_params + [BareParameter("", param) for param in node.adapter_params]


def iter_trunks(segments: list[Segment]) -> Iterator[list[Segment]]:
    """Yield `segments`, and then recursively the segments of each tower among them."""
    yield segments
    for segment in segments:
        if isinstance(segment, Tower):
            yield from iter_trunks(segment.segments)


def has_blocks(segments: list[Segment]) -> bool:
    return any(isinstance(segment, Block) for trunk in iter_trunks(segments) for segment in trunk)


def _drop_modules_shared_with_blocks(segments: list[Segment]) -> list[Segment]:
    """Drop standalone linear modules that the blocks also hold, since they run inside those."""
    blocks = (segment for segment in segments if isinstance(segment, Block))
    block_params = {
        param for block in blocks for node in block.nodes for param in node.get_weights()
    }

    def is_shared(segment: Segment) -> bool:
        return (
            isinstance(segment, Standalone)
            and segment.node.has_linear_module
            and block_params.issuperset(segment.node.get_parameters())
        )

    return [segment for segment in segments if not is_shared(segment)]


def _is_stem_or_head(node: Node, root: Node) -> bool:
    """Return whether an end of a Sequential has no blocks and resembles none of its siblings."""
    if has_blocks(_expand_node(node, in_stage=False)):
        return False
    same_class_siblings = [
        sibling
        for sibling in root.children
        if sibling is not node and sibling.class_name == node.class_name
    ]
    if node.class_name == "Sequential":  # The class is generic, so compare the shapes.
        shapes = node.get_shapes()
        return all(sibling.get_shapes() != shapes for sibling in same_class_siblings)
    return not same_class_siblings


def _is_stack(node: Node, *, in_stage: bool) -> bool:
    """Return whether `node` is a stack. `in_stage` is stricter, since blocks hold lists too."""
    if not node.is_list or hints.is_parallel(node.name) or hints.is_resampling(node.name):
        return False
    class_counts = Counter(child.class_name for child in node.children if child.matrix_count >= 2)
    if not class_counts:
        return False
    has_depth_name = hints.is_depth(node.name)
    is_sequential = isinstance(node.module, nn.Sequential)
    has_repeated_class = max(class_counts.values()) >= 2
    if not in_stage:
        return has_repeated_class or has_depth_name or not is_sequential
    if hints.is_self_attention(node.name):
        return False
    if has_repeated_class:
        return len(class_counts) == 1 or has_depth_name or is_sequential
    if is_sequential and any(_find_child_stacks(child, in_stage=True) for child in node.children):
        return True
    return has_depth_name and len(node.children) == 1


def _find_child_stacks(node: Node, *, in_stage: bool) -> list[Node]:
    # A list next to a router holds experts, unless its name implies depth.
    has_router = any(hints.is_router(child.name) for child in node.children)
    return [
        child
        for child in node.children
        if _is_stack(child, in_stage=in_stage) and (hints.is_depth(child.name) or not has_router)
    ]


def _is_stage(node: Node) -> bool:
    if _is_stack(node, in_stage=True) or _find_child_stacks(node, in_stage=True):
        return True
    return any(map(_contains_named_stack, node.children))


def _contains_named_stack(node: Node) -> bool:
    """Return whether `node` or a descendant is a stack whose name implies depth."""
    if hints.is_parallel(node.name):
        return False
    if hints.is_depth(node.name) and len(node.children) > 1 and _is_stack(node, in_stage=True):
        return True
    return any(map(_contains_named_stack, node.children))


def _expand_node(node: Node, *, in_stage: bool) -> list[Segment]:
    """Return the segments that `node` consists of."""
    segments: list[Segment] = [*get_bare_parameters(node)]
    if _is_stack(node, in_stage=in_stage):
        for member in node.children:
            segments += _expand_stack_member(member)
        return segments

    stacks = _find_child_stacks(node, in_stage=in_stage)
    main_stack = max(stacks, key=lambda stack: stack.matrix_count, default=None)
    sublayer_lists = [stack for stack in stacks if hints.is_sublayer_list(stack.name)]
    companions: list[Node] = []
    if len(sublayer_lists) > 1:
        main_stack, *companions = sublayer_lists
    # A stage or a numbered stack is one of several, so a list of its length is a coincidence.
    elif main_stack is not None and not in_stage and not main_stack.is_numbered:
        companions = _find_companion_lists(main_stack, node, set(stacks))

    companion_set = set(companions)
    segments_by_child: dict[Node, list[Segment]] = {}
    for child in node.children:
        if child is main_stack and len(sublayer_lists) > 1:
            rows = zip_longest(*(stack.children for stack in sublayer_lists))
            segments_by_child[child] = [Block(tuple(filter(None, row))) for row in rows]
        elif child is main_stack and companions:
            segments_by_child[child] = _interleave_companions(child, companions)
        elif child not in companion_set:
            segments_by_child[child] = _expand_child(child, node, in_stage=in_stage)

    runs_sequentially = in_stage or isinstance(node.module, nn.Sequential)
    towers = [] if runs_sequentially else _find_towers(segments_by_child)
    for child, child_segments in segments_by_child.items():
        segments += [Tower(child, child_segments)] if child in towers else child_segments
    return segments


def _find_towers(segments_by_child: dict[Node, list[Segment]]) -> list[Node]:
    """Return the children that have blocks and run in parallel with their siblings."""
    with_blocks = [node for node, segments in segments_by_child.items() if has_blocks(segments)]
    towers = [node for node in with_blocks if not _is_sequential_sibling(node)]
    if len(towers) < len(with_blocks):
        # A plain list of blocks has no separate input, so it continues the trunk.
        towers = [node for node in towers if not is_plain_stack(node, segments_by_child[node])]
    return towers if len(with_blocks) > 1 else []


def is_plain_stack(node: Node, segments: list[Segment]) -> bool:
    """Return whether `node` is only a list of blocks, with neither a stem nor a tower's name."""
    return node.is_list and isinstance(segments[0], Block) and not hints.is_tower(node.name)


def _expand_stack_member(member: Node) -> list[Segment]:
    if member.matrix_count < 2:
        return [Standalone(member)]
    return _expand_node(member, in_stage=True) if _is_stage(member) else [Block((member,))]


def _expand_child(child: Node, parent: Node, *, in_stage: bool) -> list[Segment]:
    """Return the segments of `child` if it has blocks, and otherwise `child` as one segment."""
    if in_stage:
        should_expand = _is_stack(child, in_stage=True) or _contains_named_stack(child)
    else:
        # A stem or head is not expanded, unless it is too large for its name to be accurate.
        is_stem_or_head = hints.is_input(child.name) or hints.is_output(child.name)
        should_expand = not is_stem_or_head or 2 * child.matrix_count > parent.matrix_count
        is_large_input = hints.is_input(child.name) and child.matrix_count > _MAX_EMBEDDER_MATRICES
        should_expand |= is_large_input and _contains_named_stack(child)
    segments = _expand_node(child, in_stage=in_stage) if should_expand else []
    return segments if has_blocks(segments) else [Standalone(child)]


def _is_sequential_sibling(node: Node) -> bool:
    """Match ``layer1`` and ``layer2``, but not ``text_model`` and ``vision_model``."""
    return (hints.is_depth(node.name) or node.is_numbered) and not hints.is_tower(node.name)


def _find_companion_lists(stack: Node, parent: Node, stacks: set[Node]) -> list[Node]:
    """Return the sibling lists that are indexed along with `stack`, like ``downsample_layers``."""

    def is_companion(node: Node) -> bool:
        if not isinstance(node.module, nn.ModuleList) or hints.is_output(node.name):
            return False
        if node in stacks and not hints.is_input(node.name):
            return False
        if any(isinstance(member.module, EMBEDDING_CLASSES) for member in node.children):
            return False
        if len({member.matrix_count > 0 for member in node.children}) > 1:
            return False  # A norm and a convolution form one layer, not one member per block.
        missing_count = len(get_submodules(stack.module)) - len(node.module)
        return missing_count == 0 or (missing_count == 1 and hints.is_resampling(node.name))

    return [node for node in parent.children if node is not stack and is_companion(node)]


def _interleave_companions(stack: Node, companions: list[Node]) -> list[Segment]:
    """Expand `stack`, with member ``i`` of each companion list next to its member ``i``."""
    index_by_name = {name: index for index, name in enumerate(get_submodules(stack.module))}
    companions_by_index: list[list[Node]] = [[] for _ in index_by_name]
    for companion in companions:
        # A list that is one shorter runs between the stages, so it has no member before the first.
        offset = len(index_by_name) - len(get_submodules(companion.module))
        for member in companion.children:
            companions_by_index[int(member.name) + offset].append(member)

    segments_by_index = {
        index_by_name[member.name]: _expand_stack_member(member) for member in stack.children
    }
    has_stage_inputs = any(
        hints.is_resampling(companion.name) or hints.is_input(companion.name)
        for companion in companions
    )
    has_stages = has_stage_inputs or any(map(_is_stage, stack.children))
    segments: list[Segment] = []
    for node in (stack, *companions):
        segments += get_bare_parameters(node)
    for index, nodes in enumerate(companions_by_index):
        member_segments = segments_by_index.get(index, [])
        if not has_stages and member_segments and isinstance(member_segments[0], Block):
            segments.append(Block((*member_segments[0].nodes, *nodes)))
        else:
            segments += [Standalone(node) for node in nodes if node.matrix_count]
            segments += member_segments
            # A companion without a matrix is the final norm of its stage.
            segments += [Standalone(node) for node in nodes if not node.matrix_count]
    return segments
