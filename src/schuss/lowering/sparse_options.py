"""Rejects the options that a lazy rule, such as SparseAdam, cannot apply to a sparse gradient."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor, nn

from schuss.groups.analysis_cache import cache_analysis
from schuss.lowering.config import GroupConfig
from schuss.lowering.layout import compute_example_layout
from schuss.options.base import Option


def check_sparse_options(config: GroupConfig) -> None:
    """Raise if an option in `config` accesses elements that a sparse gradient omits."""
    static = config.static

    def is_elementwise(*options: Option) -> bool:
        layout = compute_example_layout(replace(static, options=(*options, static.formats)))
        return layout.traced.is_elementwise

    settings = [
        f"{key}={config.values[key]!r}"
        for option in static.options
        if option.idle_state_keys or (is_elementwise() and not is_elementwise(option))
        for key in option.keys
        if config.values[key] is not None and config.values[key] is not False
    ]
    if settings:
        raise ValueError(
            f"{static.rule.name} updates only the elements that a sparse gradient lists, so it "
            f"cannot apply {', '.join(settings)}. Remove that from this parameter's group, or use "
            "dense gradients (sparse=False)"
        )


def check_sparse_embeddings(
    params: Iterable[Tensor], config: GroupConfig, module: nn.Module | None
) -> None:
    """Call `check_sparse_options` if `module` shows that one of `params` gets sparse gradients."""
    if module is None or not config.static.rule.lazy:
        return
    sparse_weights = _find_sparse_weights(module)
    if any(param.requires_grad and param in sparse_weights for param in params):
        check_sparse_options(config)


@cache_analysis
def _find_sparse_weights(module: nn.Module) -> set[Tensor]:
    """Return the weights that only sparse embeddings use."""
    # A weight that is tied to another kind of module gets a dense gradient.
    dense_use_counts: Counter[Tensor] = Counter()
    for submodule in module.modules():
        is_sparse = isinstance(submodule, nn.Embedding | nn.EmbeddingBag) and submodule.sparse
        for weight in submodule.parameters(recurse=False):
            dense_use_counts[weight] += not is_sparse
    return {weight for weight, count in dense_use_counts.items() if count == 0}
