"""Compute each weight's width multipliers for µP, relative to a base model or a base width."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.utils import parametrize

from schuss._torch_internals import has_forward_hooks
from schuss.groups import hints
from schuss.groups.forward_source import has_logit_scaling
from schuss.groups.fused import find_transposed_weights
from schuss.groups.roles import Role, classify_parameters, find_routers, infer_roles
from schuss.groups.tree import CONV_CLASSES, CONV_TRANSPOSE_CLASSES, build_tree


@dataclass(frozen=True)
class WidthMultipliers:
    """A weight's fan-out and fan-in, as multiples of the base model's. A vector has no fan-in."""

    fan_out: float = 1.0
    fan_in: float = 1.0

    def __str__(self) -> str:
        return f"{self.fan_out:.3g}x{self.fan_in:.3g}"


@dataclass(frozen=True)
class WidthAnalysis:
    """The result of comparing a model with its base.

    Attributes:
        base: The width of the base model.
        width: The width of the model.
        multipliers: The width multipliers of each parameter.
        ambiguities: Reasons why `base`, if given as a number, may be wrong.
        embeddings: The embeddings, by name.
        hidden: The hidden matrices, by name.
        heads: The untied output matrices, by name.
        tied_heads: The output matrices that are tied to an embedding, by name.
        unscaled_heads: The names of the `tied_heads` whose logits the model does not scale.
    """

    base: int
    width: int
    multipliers: Mapping[Tensor, WidthMultipliers]
    ambiguities: Sequence[str]
    embeddings: Mapping[str, Tensor]
    hidden: Mapping[str, Tensor]
    heads: Mapping[str, Tensor]
    tied_heads: Mapping[str, Tensor]
    unscaled_heads: Sequence[str]


@dataclass(frozen=True, eq=False)
class _Matrix:
    """A single use of a weight. The `fan_out` of an embedding is its embedding dimension."""

    weight: Tensor
    name: str
    role: Role
    is_lookup: bool
    fan_out: int
    fan_in: int

    @property
    def module_name(self) -> str:
        return self.name.rpartition(".")[0]

    def can_feed(self, consumer: "_Matrix") -> bool:
        return self.fan_out == consumer.fan_in and not (self.is_lookup or consumer.is_lookup)


class _MatrixIndex:
    """A model's matrices, grouped by their position in it."""

    def __init__(self, model: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError(
                "the model has uninitialized lazy parameters. Run a forward pass first"
            )
        if any(node.adapter_params for node in build_tree(model).walk()):
            raise ValueError(
                "the model has adapters, whose rank does not scale with width. Remove base_width"
            )
        self.uses = list(classify_parameters(model))
        self.routers = find_routers(model)
        self.matrices = _collect_matrices(model, infer_roles(model))
        input_side = [matrix for matrix in self.matrices if matrix.role == "embedding"]
        self.embeddings = [matrix for matrix in input_side if matrix.is_lookup]
        embedding_weights = {matrix.weight for matrix in self.embeddings}
        self.tied = [
            matrix
            for matrix in self.matrices
            if matrix.weight in embedding_weights and not matrix.is_lookup
        ]
        self.stem = [matrix for matrix in input_side if matrix not in self.tied]
        self.head = [
            matrix for matrix in self.matrices if matrix.role == "head" or matrix in self.tied
        ]
        # A depthwise convolution has a fixed fan-in per channel, so it scales like a vector.
        self.hidden = [
            matrix for matrix in self.matrices if matrix.role == "hidden" and matrix.fan_in > 1
        ]
        # A stem or a head may have several layers. Only the outermost has a fixed dimension.
        self.input_layers = [
            matrix
            for index, matrix in enumerate(self.stem)
            if not any(_feeds_sibling(earlier, matrix) for earlier in self.stem[:index])
        ]
        self.output_layers = [
            matrix
            for index, matrix in enumerate(self.head)
            if not any(map(matrix.can_feed, self.head[index + 1 :]))
        ]
        normalized_params = _find_normalized_params(model)
        for matrix in self.output_layers:
            if matrix.weight in normalized_params:
                raise ValueError(
                    f"the head {matrix.name} is reparametrized, as by weight_norm, so its update "
                    "does not shrink with the width. Use a plain head, or remove base_width"
                )
        scaled_weights = _find_scaled_heads(model, {matrix.weight for matrix in self.tied})
        self._unscaled_heads = [
            matrix.name for matrix in self.tied if matrix.weight not in scaled_weights
        ]

    def build_analysis(
        self,
        base: int,
        width: int,
        multipliers: Mapping[Tensor, WidthMultipliers],
        ambiguities: Sequence[str] = (),
    ) -> WidthAnalysis:
        """Return the arguments as a `WidthAnalysis`, with this model's weights by name."""

        def index_by_name(matrices: Iterable[_Matrix]) -> dict[str, Tensor]:
            return {matrix.name: matrix.weight for matrix in matrices}

        return WidthAnalysis(
            base=base,
            width=width,
            multipliers=multipliers,
            ambiguities=ambiguities,
            embeddings=index_by_name(self.embeddings),
            hidden=index_by_name(self.hidden),
            heads=index_by_name(head for head in self.output_layers if head not in self.tied),
            tied_heads=index_by_name(self.tied),
            unscaled_heads=self._unscaled_heads,
        )


def _find_normalized_params(model: nn.Module) -> set[Tensor]:
    """Return the parameters of layers with a parametrization, weight norm or spectral norm."""
    return {
        param
        for module in model.modules()
        if parametrize.is_parametrized(module, "weight") or hasattr(module, "weight_v")
        for param in module.parameters()
    }


def _find_scaled_heads(model: nn.Module, tied_weights: set[Tensor]) -> set[Tensor]:
    """Return the `tied_weights` whose logits a hook or the parent's ``forward`` may scale."""
    return {
        head.weight
        for parent in model.modules()
        for name, head in parent.named_children()
        if isinstance(head, nn.Linear) and head.weight in tied_weights
        if has_forward_hooks(head) or has_logit_scaling(parent, name)
    }


def infer_widths(model: nn.Module, base: int | nn.Module) -> WidthAnalysis:
    """Compare `model` with `base`, a base model or its width. Raise ValueError if impossible."""
    if isinstance(base, nn.Module):
        return _compare_with_base_model(_MatrixIndex(model), _MatrixIndex(base))
    return _infer_from_base_width(_MatrixIndex(model), base)


def _compare_with_base_model(model: _MatrixIndex, base: _MatrixIndex) -> WidthAnalysis:
    sizes = {name: param.numel() for param, name, _ in model.uses}
    base_sizes = {name: param.numel() for param, name, _ in base.uses}
    base_matrices = {matrix.name: matrix for matrix in base.matrices}
    matrix_names = {matrix.name for matrix in model.matrices}
    mismatches = sizes.keys() ^ base_sizes.keys() or base_matrices.keys() ^ matrix_names
    if mismatches:
        raise ValueError(
            f"the base model must differ only in its sizes, but {min(mismatches)} has no "
            "counterpart in one of the two. Build both from the same architecture"
        )
    if not model.matrices:
        raise ValueError("the model has no weight matrix. Remove base_width")
    growth: dict[Tensor, WidthMultipliers] = {
        param: WidthMultipliers(sizes[name] / (base_sizes[name] or 1))
        for param, name, _ in model.uses
    }
    for matrix in model.matrices:
        if matrix not in model.tied:
            base_matrix = base_matrices[matrix.name]
            # A lookup reads one row, however many there are.
            fan_in_ratio = 1.0 if matrix.is_lookup else matrix.fan_in / base_matrix.fan_in
            growth[matrix.weight] = WidthMultipliers(
                matrix.fan_out / base_matrix.fan_out, fan_in_ratio
            )
    last_matrix = (model.output_layers or model.matrices)[-1]
    base_width = base_matrices[last_matrix.name].fan_in
    return model.build_analysis(base_width, last_matrix.fan_in, growth)


def _infer_from_base_width(model: _MatrixIndex, base: int) -> WidthAnalysis:
    """Assume that every dimension scales with the width, except the input and output sizes."""
    candidate_widths = {matrix.fan_out for matrix in model.stem}
    candidate_widths |= {matrix.fan_in for matrix in model.output_layers}
    width = _infer_width(candidate_widths, model.hidden)
    ratio = width / base
    routers = [
        matrix
        for matrix in model.hidden
        if matrix.weight in model.routers or _is_router(matrix, width)
    ]
    fixed_fan_out = (*model.output_layers, *routers)

    growth: dict[Tensor, WidthMultipliers] = {
        param: WidthMultipliers(ratio if param.numel() >= width else 1)
        for param, _, _ in model.uses
    }
    for matrix in (*model.stem, *model.hidden, *model.head):
        growth[matrix.weight] = WidthMultipliers(ratio, ratio)
    growth |= {matrix.weight: WidthMultipliers(fan_in=ratio) for matrix in fixed_fan_out}
    growth |= {matrix.weight: WidthMultipliers(fan_out=ratio) for matrix in model.input_layers}
    fixed_fan_out_modules = {matrix.module_name for matrix in fixed_fan_out}
    for param, name, kind in model.uses:
        if kind == "vector" and name.rpartition(".")[0] in fixed_fan_out_modules:
            growth[param] = WidthMultipliers()

    for matrix in model.hidden if width != base else ():
        if matrix.fan_in < width and width % matrix.fan_in:
            raise ValueError(
                f"the {matrix.fan_in} inputs of {matrix.name} may or may not scale with "
                f"width={width}. Pass the base model as base_width"
            )
    ambiguities = []
    if width < base:
        ambiguities.append(f"the model's width is {width}, which is less than base_width={base}")
    return model.build_analysis(base, width, growth, ambiguities)


def _collect_matrices(model: nn.Module, roles: Mapping[Tensor, Role]) -> list[_Matrix]:
    transposed = find_transposed_weights(model) | _collect_params(model, CONV_TRANSPOSE_CLASSES)
    conv_params = _collect_params(model, CONV_CLASSES + CONV_TRANSPOSE_CLASSES)
    gate_counts = _count_recurrent_gates(model)
    matrices = []
    for weight, name, kind in classify_parameters(model):
        if roles[weight] == "vector" or weight.ndim < 2:
            continue
        is_lookup = kind in ("lookup", "positions")
        sizes = weight.shape[:2] if weight in conv_params else weight.shape[-2:]
        fan_out, fan_in = sizes[::-1] if is_lookup or weight in transposed else sizes
        fan_out //= gate_counts.get(weight, 1)
        matrices.append(_Matrix(weight, name, roles[weight], is_lookup, fan_out, fan_in))
    return matrices


def _count_recurrent_gates(model: nn.Module) -> dict[Tensor, int]:
    """Return how many gates, each `hidden_size` rows, a recurrent layer stacks in each weight."""
    return {
        weight: len(weight) // module.hidden_size
        for module in model.modules()
        if isinstance(module, nn.RNNBase | nn.RNNCellBase)
        for name, weight in module.named_parameters(recurse=False)
        if name.startswith(("weight_ih", "weight_hh"))
    }


def _collect_params(model: nn.Module, classes: tuple[type[nn.Module], ...]) -> set[Tensor]:
    """Return the parameters of all submodules that are instances of `classes`."""
    modules = (module for module in model.modules() if isinstance(module, classes))
    return {param for module in modules for param in module.parameters()}


def _feeds_sibling(producer: _Matrix, consumer: _Matrix) -> bool:
    """Also require a common parent, since separate inputs have their layers in separate modules."""
    parent_names = {matrix.module_name.rpartition(".")[0] for matrix in (producer, consumer)}
    return producer.can_feed(consumer) and len(parent_names) == 1


def _is_router(matrix: _Matrix, width: int) -> bool:
    """Tell a router from the gate of an MLP, which has the same name but a larger fan-out."""
    return hints.is_router(matrix.module_name.rpartition(".")[2]) and matrix.fan_out < width


def _infer_width(candidates: set[int], hidden: list[_Matrix]) -> int:
    """Return the largest candidate that divides the fan-in or fan-out of every hidden matrix."""
    if not candidates:
        raise ValueError(
            "the model has neither an embedding nor a head from which to infer the width. "
            "Pass the base model as base_width"
        )

    def find_mismatches(width: int) -> list[_Matrix]:
        return [matrix for matrix in hidden if matrix.fan_out % width and matrix.fan_in % width]

    valid_widths = [width for width in candidates if not find_mismatches(width)]
    if not hidden and len(valid_widths) > 1:
        raise ValueError(
            f"the input and output layers imply the widths {_join_sizes(candidates)}, and there "
            "is no hidden matrix to decide. Pass the base model as base_width"
        )
    if not valid_widths:
        best_width = min(sorted(candidates), key=lambda width: len(find_mismatches(width)))
        mismatch = find_mismatches(best_width)[0]
        raise ValueError(
            f"the input and output layers imply width={best_width}, but {mismatch.name} has "
            f"in_features={mismatch.fan_in} and out_features={mismatch.fan_out}. Pass the base "
            "model as base_width"
        )
    width = max(valid_widths)
    # A smaller candidate may be a head count, but not if the hidden layers begin or end with it.
    end_sizes = {hidden[0].fan_in, hidden[-1].fan_out} if hidden else set()
    if rival_widths := end_sizes.intersection(valid_widths) - {width}:
        raise ValueError(
            f"the input and output layers imply the widths {_join_sizes({width, *rival_widths})}, "
            "and the hidden matrices fit either. Pass the base model as base_width"
        )
    return width


def _join_sizes(sizes: Iterable[int]) -> str:
    return " and ".join(map(str, sorted(sizes)))
