"""Register schuss's optimizers with timm's `create_optimizer_v2`, and so with its `--opt`."""

import inspect
from functools import partial
from typing import Any

from timm.optim._optim_factory import OptimInfo, default_registry

from schuss._signatures import get_signature
from schuss.groups import (
    materialize_group_params,
    normalize_param_groups,
    resolve_model,
    split_group_by_options,
)
from schuss.optimizers import OPTIMIZERS_BY_NAME
from schuss.optimizers.matrix import ADAMW_BY_SHAPE, MatrixOptimizer

__all__ = ["register"]

_RULE_KEYS = {"adamw", "algorithm", "use_muon"}


def register() -> None:
    """Make every registered optimizer known to timm, as "schuss.adamw", "schuss.lion" and so on.

    timm always passes `weight_decay`, so optimizers without that argument are omitted.
    """
    for name, optimizer_class in OPTIMIZERS_BY_NAME.items():
        arguments = get_signature(optimizer_class).parameters
        if "weight_decay" not in arguments:
            continue
        factory: Any = optimizer_class
        if issubclass(optimizer_class, MatrixOptimizer):
            factory = partial(_create_matrix_optimizer, optimizer_class)
        info = OptimInfo(
            f"schuss.{name}".replace("_", ""),  # timm reads the prefix before a _ as a wrapper.
            factory,
            description=(inspect.getdoc(optimizer_class) or "").partition("\n")[0],
            has_eps="eps" in arguments,
            has_momentum="momentum" in arguments,
            has_betas="betas" in arguments,
            num_betas=len(arguments["betas"].default) if "betas" in arguments else 2,
        )
        default_registry.register(info)


def _create_matrix_optimizer(optimizer_class: Any, params: Any, **options: Any) -> Any:
    """Build the optimizer from timm's groups. Without `model=`, select the rules by shape."""
    if resolve_model(params, options) is not None:
        return optimizer_class(params, **options)
    groups = []
    for group in normalize_param_groups(params):
        if group.get("use_fallback") or _RULE_KEYS & group.keys() or options.get("precondition_1d"):
            groups.append(group)
            continue
        # Checkpoints without names match by group sizes, and 0.3 separated only the vectors.
        vectors = (param for param in materialize_group_params(group) if param.ndim < 2)
        vector_keys = {param: {"adamw": True} for param in vectors}
        parts = split_group_by_options(group, vector_keys)
        groups += [part | {"adamw": ADAMW_BY_SHAPE} for part in parts]
    return optimizer_class(groups, **options)
