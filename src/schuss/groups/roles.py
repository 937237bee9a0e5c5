"""Classify each parameter by its role in the network.

Roles select the update rule of a parameter, and therefore its optimizer state. Changing a role
changes the checkpoint format.
"""

from collections.abc import Iterator, Mapping
from typing import Literal, get_args

from torch import Tensor, nn

from schuss.groups import hints
from schuss.groups.layers import find_layers
from schuss.groups.names import clean_name, make_word_set, split_words
from schuss.groups.tree import (
    CONV_CLASSES,
    CONV_TRANSPOSE_CLASSES,
    EMBEDDING_CLASSES,
    LINEAR_CLASSES,
    is_matrix,
)

Role = Literal["embedding", "hidden", "head", "vector"]
ROLES: tuple[Role, ...] = get_args(Role)

ParameterKind = Literal["lookup", "positions", "linear", "matrix", "vector"]
"""A parameter's type, regardless of its depth. A "matrix" is not known to be a linear weight."""

_BIAS_AND_SCALE_WORDS = make_word_set("bias biases gamma beta scale")
_TOKEN_WORDS = make_word_set("token tokens cls register registers")
_POSITION_WORDS = make_word_set("pos position positions positional posemb pe ape wpe rel relative")
# A bare matrix is a linear weight only if its name says so: state-space models have others.
_LINEAR_WORDS = make_word_set("weight weights kernel proj w q k v o expert experts")


def infer_roles(model: nn.Module) -> dict[Tensor, Role]:
    """Map each parameter of `model` to its role.

    - "embedding": embeddings of any type, the stem, and weights that are tied to an embedding.
    - "hidden": the linear and convolution weights between the stem and the head.
    - "head": the matrices after the last block.
    - "vector": biases, norms, scales, single tokens, and tensors inside the blocks that do not mix
      channels, such as depthwise convolutions and a state-space model's decay coefficients.
    """
    uses = list(classify_parameters(model))
    lookup_weights = {param for param, _, kind in uses if kind == "lookup"}
    linear_names: dict[Tensor, str] = {}
    for param, name, kind in uses:
        if kind == "linear":
            linear_names.setdefault(param, name)
    stem, head = _find_stem_and_head(model, linear_names)
    depthwise_filters = find_depthwise_filters(model)

    def infer_role(param: Tensor, name: str, kind: ParameterKind) -> Role:
        if param in lookup_weights:
            return "embedding"
        if param in linear_names:
            if param in stem:
                return "embedding"
            if param in head:
                return "head"
            return "vector" if param in depthwise_filters else "hidden"
        if kind == "vector":
            return "vector"
        if kind == "matrix" and param in head:
            return "head"
        is_input = kind == "positions" or param in stem or hints.is_input(name.rpartition(".")[2])
        return "embedding" if is_input else "vector"

    return {param: infer_role(param, name, kind) for param, name, kind in uses}


def find_depthwise_filters(model: nn.Module) -> set[Tensor]:
    """Return the convolution weights that hold a separate filter for each input channel."""
    filters: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, CONV_CLASSES + CONV_TRANSPOSE_CLASSES):
            # One input channel and several outputs are a dense matrix.
            is_dense = module.groups == 1 and module.out_channels > 1
            if module.groups == module.in_channels and not is_dense:
                filters.update(param for param in module.parameters() if _has_ndim(param, 3))
        elif {"short", "convolution"} <= split_words(type(module).__name__):
            params = module.parameters(recurse=False)  # The filters are (kernel_size, channels).
            filters.update(param for param in params if _has_ndim(param, 2))
    return filters


def _has_ndim(param: nn.Parameter, min_ndim: int) -> bool:
    return not nn.parameter.is_lazy(param) and param.ndim >= min_ndim


def find_routers(model: nn.Module) -> set[Tensor]:
    """Return the matrices that compute the routing logits of a mixture of experts."""
    routers: set[Tensor] = set()
    for module in model.modules():
        children = dict(module.named_children())
        labels = (f"{name} {type(child).__name__}" for name, child in children.items())
        if any("experts" in split_words(label) for label in labels):
            for name in filter(hints.is_router, children):
                routers.update([*filter(is_matrix, children[name].parameters())][-1:])
    return routers


def classify_parameters(model: nn.Module) -> Iterator[tuple[nn.Parameter, str, ParameterKind]]:
    """Yield (parameter, name, kind) for each use of a parameter. Tied weights have several uses."""
    for path, module in model.named_modules():
        for attribute, param in module.named_parameters(recurse=False):
            name = clean_name(f"{path}.{attribute}".lstrip("."))
            kind = _classify_parameter(path, module, attribute, param)
            last_segments = name.split(".")[-2:]
            has_linear_name = any(split_words(segment) & _LINEAR_WORDS for segment in last_segments)
            yield param, name, "linear" if kind == "matrix" and has_linear_name else kind


def _classify_parameter(
    path: str, module: nn.Module, attribute: str, param: nn.Parameter
) -> ParameterKind:
    if attribute == "weight" and isinstance(module, LINEAR_CLASSES):
        return "linear"  # Regardless of shape: a head with one output is not a scale.
    module_name = clean_name(f"{path}.").rstrip(".").rpartition(".")[2]
    module_words = split_words(module_name)
    if attribute == "weight" and isinstance(module, EMBEDDING_CLASSES):
        return "positions" if module_words & (_POSITION_WORDS | {"cls", "register"}) else "lookup"
    attribute_words = split_words(attribute)
    is_norm = type(module).__name__.rstrip("123d").endswith("Norm")
    if is_norm or not is_matrix(param) or attribute_words & _BIAS_AND_SCALE_WORDS:
        return "vector"
    # A state-space layer's decay rates and skip connection are elementwise, whatever their shape.
    if "log" in attribute_words or (attribute == "D" and hasattr(module, "A_log")):
        return "vector"
    is_attention = bool(module_words & {"attn", "attention"})  # As in `rel_attn.q`.
    is_position_module = bool(module_words & _POSITION_WORDS) and not is_attention
    if attribute_words & (_TOKEN_WORDS | _POSITION_WORDS) or is_position_module:
        return "positions"
    return "lookup" if isinstance(module, EMBEDDING_CLASSES) else "matrix"


def _find_stem_and_head(
    model: nn.Module, linear_names: Mapping[Tensor, str]
) -> tuple[set[Tensor], set[Tensor]]:
    """Return the parameters of the stem and those of the head."""
    stem: set[Tensor]
    head: set[Tensor]
    if layers := find_layers(model):
        stem = {param for param, layer in layers.ids.items() if layer == 0}
        head = {param for param, layer in layers.ids.items() if layer == layers.top}
        return stem | layers.side_inputs, head

    # Without a layer structure, use the names and then the registration order.
    top_level_names = {param: name.partition(".")[0] for param, name in linear_names.items()}
    stem = {param for param, name in top_level_names.items() if hints.is_input(name)}
    head = {param for param, name in top_level_names.items() if hints.is_output(name)}
    linear_weights = list(linear_names)
    head = head or set(linear_weights[-1:])
    has_embeddings = any(isinstance(module, EMBEDDING_CLASSES) for module in model.modules())
    if not stem and not has_embeddings:
        stem = set(linear_weights[:1]) - head
    # A model without blocks uses its bare matrices for lookups, as in matrix factorization.
    return stem | (set(model.parameters()) - linear_names.keys()), head
