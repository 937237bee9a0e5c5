"""Represent a model as a tree of the modules that hold parameters, without wrapper modules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from schuss._torch_internals import WRAPPER_ATTRIBUTES, get_submodules
from schuss.groups import hints

EMBEDDING_CLASSES = (nn.Embedding, nn.EmbeddingBag)
CONV_CLASSES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
CONV_TRANSPOSE_CLASSES = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LINEAR_CLASSES = (nn.Linear, nn.Bilinear, *CONV_CLASSES, *CONV_TRANSPOSE_CLASSES)


def is_matrix(param: nn.Parameter) -> bool:
    """Return whether two or more dimensions are larger than 1, unlike in a (1, 1, 1, C) scale."""
    return not nn.parameter.is_lazy(param) and sum(size > 1 for size in param.shape) >= 2


@dataclass(frozen=True, eq=False)
class Node:
    """A module in the tree.

    Attributes:
        name: The attribute name of the module in its parent.
        module: The module, without wrappers.
        direct_params: The named parameters that the module itself holds.
        children: The submodules that hold parameters.
        matrix_count: The number of matrices in this subtree, excluding adapters.
        adapter_params: The parameters that a wrapper such as LoRA has added. They are separate so
            that adding adapters never changes the structure.
    """

    name: str
    module: nn.Module
    direct_params: tuple[tuple[str, nn.Parameter], ...]
    children: tuple[Node, ...]
    matrix_count: int
    adapter_params: tuple[nn.Parameter, ...] = ()

    @property
    def class_name(self) -> str:
        """The name of the module's class, before FSDP2 or a parametrization subclassed it."""
        return type(self.module).__name__.removeprefix("FSDP").removeprefix("Parametrized")

    @property
    def is_numbered(self) -> bool:
        return self.name[-1:].isdigit()

    @property
    def is_list(self) -> bool:
        if isinstance(self.module, nn.ModuleDict):
            return all(child.is_numbered for child in self.children)
        return isinstance(self.module, nn.ModuleList | nn.Sequential)

    @property
    def holds_only_embeddings(self) -> bool:
        """Whether every weight in this subtree is an embedding or a special token."""
        return all(
            isinstance(node.module, EMBEDDING_CLASSES) or hints.is_input(name)
            for node in self.walk()
            for name, _ in node.direct_params
        )

    @property
    def has_linear_module(self) -> bool:
        """Whether this subtree contains a linear layer or a convolution."""
        return any(isinstance(node.module, LINEAR_CLASSES) for node in self.walk())

    def walk(self) -> Iterator[Node]:
        """Yield this node and its descendants, in pre-order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def get_weights(self) -> list[nn.Parameter]:
        """Return the parameters of this subtree, excluding adapters."""
        return [param for node in self.walk() for _, param in node.direct_params]

    def get_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of this subtree, including adapters."""
        return self.get_weights() + [param for node in self.walk() for param in node.adapter_params]

    def get_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the shape of each of `get_weights()`, or () for a lazy parameter."""
        return tuple(
            () if nn.parameter.is_lazy(param) else tuple(param.shape)
            for param in self.get_weights()
        )


def build_tree(model: nn.Module) -> Node:
    """Build the tree of `model`, skipping outer modules that only contain one other module."""
    root = _build_node("", model)
    while len(root.children) == 1:
        if root.direct_params or root.adapter_params or root.is_list:
            break
        root = root.children[0]
    return root


def _build_node(name: str, module: nn.Module) -> Node:
    child_modules = {
        key: child for key, child in get_submodules(module).items() if child is not None
    }
    direct_params = list(module.named_parameters(recurse=False))

    wrapped_module = _get_wrapped_module(module, child_modules)
    if wrapped_module is not None:
        node = _build_node(name, wrapped_module)
        wrapped_params = set(wrapped_module.parameters())
        added_params = (param for param in module.parameters() if param not in wrapped_params)
        return replace(node, adapter_params=(*node.adapter_params, *added_params))

    if "parametrizations" in child_modules:
        direct_params += child_modules.pop("parametrizations").named_parameters()
    child_nodes = (_build_node(key, child) for key, child in child_modules.items())
    children = tuple(
        node for node in child_nodes if node.direct_params or node.children or node.adapter_params
    )
    if isinstance(module, LINEAR_CLASSES + EMBEDDING_CLASSES):
        matrix_count = 1  # Even with a single output, or when flattened by FSDP.
    else:
        matrix_count = sum(is_matrix(param) for _, param in direct_params)
    matrix_count += sum(child.matrix_count for child in children)
    return Node(
        name=name,
        module=module,
        direct_params=tuple(direct_params),
        children=children,
        matrix_count=matrix_count,
    )


def _get_wrapped_module(module: nn.Module, children: dict[str, nn.Module]) -> nn.Module | None:
    """Return the module that `module` wraps, or None if `module` is not a known wrapper."""
    if list(children) == ["module"] and not list(module.parameters(recurse=False)):
        return children["module"]
    attributes = list(WRAPPER_ATTRIBUTES)
    if hasattr(type(module), "enable_adapters"):  # PEFT. Elsewhere, `base_layer` may be a stem.
        attributes += ["base_layer", "original_module"]
    return next((children[key] for key in attributes if key in children), None)


def prune_frozen_copies(node: Node, copies: list[tuple[Node, Node]]) -> Node:
    """Remove frozen teachers and EMA copies, and append each (copy, original) to `copies`."""
    children = node.children
    # Frozen members of a list or of a numbered series count as depth, even if they are identical.
    frozen_children = [
        child
        for child in (() if node.is_list else children)
        if child.matrix_count >= 2 and not child.is_numbered and not _is_trainable(child)
    ]
    if frozen_children:
        originals = {_get_signature(child): child for child in children if _is_trainable(child)}
        # A model may also hold a copy of itself.
        other_children = tuple(child for child in children if child.class_name != node.class_name)
        node_without_copy = replace(node, children=other_children)
        if _is_trainable(node_without_copy):
            originals.setdefault(_get_signature(node_without_copy), node_without_copy)
        original_by_copy = {
            child: original
            for child in frozen_children
            if (original := originals.get(_get_signature(child)))
        }
        copies += original_by_copy.items()
        children = tuple(child for child in children if child not in original_by_copy)
    children = tuple(prune_frozen_copies(child, copies) for child in children)
    removed_count = sum(child.matrix_count for child in node.children)
    removed_count -= sum(child.matrix_count for child in children)
    return replace(node, children=children, matrix_count=node.matrix_count - removed_count)


def _is_trainable(node: Node) -> bool:
    return any(param.requires_grad for param in node.get_parameters())


def _get_signature(node: Node) -> tuple[str, tuple[tuple[int, ...], ...]]:
    """Return the class name and shapes, which a copy shares with its original."""
    return node.class_name, node.get_shapes()
