"""Detect the storage layout of linear weights: transposed weights and fused projections."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from schuss.groups.analysis_cache import cache_analysis
from schuss.groups.names import make_word_set, split_words
from schuss.groups.output_splits import find_output_split

_FUSED_WORDS = make_word_set("qkv wqkv qkvz kv wkv")
_GATE_UP_NAMES = {"gate_up_proj", "gate_and_up_proj", "w12", "w13"}
_FUSED_NAMES = {*_GATE_UP_NAMES, "c_attn", "in_proj_weight", "query_key_value"}
_GENERIC_NAMES = {"Wi", "input_linear"}  # Gate and up projections, but only in some models.


class _Projection(NamedTuple):
    weight: Tensor
    out_features: int
    in_features: int


@cache_analysis
def find_transposed_weights(model: nn.Module) -> set[Tensor]:
    """Return the weights that are stored as (in, out), where `nn.Linear` stores (out, in).

    Examples are transformers' Conv1D, and the stacked experts of gpt_oss and Llama 4.
    """
    return {weight for module in model.modules() for weight in _find_direct_transposed(module)}


@cache_analysis
def find_conv1d_params(model: nn.Module) -> set[Tensor]:
    """Return the parameters of torch's 1-D convolutions, which are not stacks of matrices."""
    return {
        param
        for module in model.modules()
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d)
        for param in module.parameters()
    }


@cache_analysis
def find_fused_projections(model: nn.Module) -> dict[Tensor, tuple[int, ...]]:
    """Map each fused weight to its split sizes: (query, key, value), (key, value) or (gate, up).

    A weight is included only if its module's ``forward`` divides its output into contiguous parts.
    """
    return {weight: sizes for weight, sizes in _iter_fused_weights(model) if sizes}


def find_unsplittable_projections(model: nn.Module) -> set[Tensor]:
    """Return the fused weights whose parts are interleaved, or whose layout is unknown."""
    return {weight for weight, sizes in _iter_fused_weights(model) if not sizes}


def _iter_fused_weights(model: nn.Module) -> Iterator[tuple[Tensor, tuple[int, ...] | None]]:
    """Yield each fused weight with its split sizes, or with None if those are unknown."""
    for module in model.modules():
        for name, (weight, out_features, in_features) in _collect_projections(module).items():
            if isinstance(module, nn.MultiheadAttention) and name == "in_proj_weight":
                yield weight, (in_features,) * 3
            elif _has_fused_name(name) or name in _GENERIC_NAMES:
                sizes = find_output_split(module, name, out_features, in_features)
                if sizes or name not in _GENERIC_NAMES:
                    yield weight, sizes


def _has_fused_name(name: str) -> bool:
    """Match fused projections, but not the low-rank factors `kv_a_proj` and `kv_b_proj`."""
    words = split_words(name)
    return name in _FUSED_NAMES or bool(words & _FUSED_WORDS and not words & {"a", "b", "bias"})


def _collect_projections(module: nn.Module) -> dict[str, _Projection]:
    """Return the projections that `module` or one of its direct children holds, by name."""
    weights = {name: param for name, param in _get_direct_params(module).items() if param.ndim == 2}
    weights |= _get_expert_stacks(module)
    projections = {name: _describe_projection(module, weight) for name, weight in weights.items()}
    for name, child in module.named_children():
        weight = _get_direct_params(child).get("weight")
        if weight is not None and weight.ndim >= 2:
            sizes = weight.shape[1::-1] if _is_conv1d(child) else weight.shape[:2]
            projections[name] = _Projection(weight, *sizes)
    return projections


def _describe_projection(module: nn.Module, weight: Tensor) -> _Projection:
    rows, columns = weight.shape[-2:]
    if weight in _find_direct_transposed(module):
        return _Projection(weight, out_features=columns, in_features=rows)
    return _Projection(weight, out_features=rows, in_features=columns)


def _find_direct_transposed(module: nn.Module) -> set[Tensor]:
    """Return the transposed weights among the direct parameters of `module`."""
    if _is_conv1d(module):
        return {param for param in _get_direct_params(module).values() if param.ndim == 2}
    stacks = _get_expert_stacks(module)
    if not stacks:
        return set()
    # Most expert modules in transformers declare their layout. For the others, use the fact that
    # the fused gate and up projection has twice as many outputs as `down_proj` has inputs.
    is_transposed = getattr(module, "is_transposed", None)
    if is_transposed is None:
        _, rows, columns = stacks["down_proj"].shape
        gate_up_stacks = (stack for name, stack in stacks.items() if name in _GATE_UP_NAMES)
        is_transposed = any(stack.shape[1:] == (columns, 2 * rows) for stack in gate_up_stacks)
    return set(stacks.values()) if is_transposed else set()


def _get_expert_stacks(module: nn.Module) -> dict[str, Tensor]:
    """Return the 3-D weights of a mixture-of-experts module, which hold one matrix per expert."""
    stacks = {name: param for name, param in _get_direct_params(module).items() if param.ndim == 3}
    return stacks if "down_proj" in stacks else {}


def _get_direct_params(module: nn.Module) -> dict[str, Tensor]:
    named_params = module.named_parameters(recurse=False)
    return {name: param for name, param in named_params if not nn.parameter.is_lazy(param)}


def _is_conv1d(module: nn.Module) -> bool:
    """Return whether `module` is transformers' Conv1D, which stores its weight as (in, out)."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__)
