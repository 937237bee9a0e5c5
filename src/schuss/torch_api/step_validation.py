"""The checks that reject a step before it changes any weight or state."""

from collections.abc import Callable, Sequence

import torch

from schuss.lowering.config import GroupConfig
from schuss.runtime.parameters import ParamGroup
from schuss.runtime.state_initialization import is_state_initializing_step
from schuss.torch_api import wrappers


def check_evaluation_step(optimizer: torch.optim.Optimizer, is_in_averaged_block: bool) -> None:
    """Raise for a step while the model holds the average, unless it only creates state."""
    if is_in_averaged_block:
        raise RuntimeError("a step inside `with optimizer.averaged()` would be lost at its end")
    if not _is_initializing_step(optimizer):
        raise RuntimeError(
            f"{type(optimizer).__name__} is not in training mode: call optimizer.train() first, "
            "and optimizer.eval() before you evaluate or save the weights. Under "
            "Lightning, schuss.integrations.lightning.Callback does both"
        )


def _is_initializing_step(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    learning_rates = (group["lr"] for group in groups)
    grads = (param.grad for group in groups for param in group["params"])
    return is_state_initializing_step(optimizer.state, learning_rates, grads)


def check_groups(
    groups: Sequence[ParamGroup],
    configs: Sequence[GroupConfig],
    check_group: Callable[[ParamGroup], None],
    *,
    has_flat_shards: bool,
    is_under_zero_redundancy: bool,
) -> None:
    """Raise if a group is valid by itself, but this step would update it incorrectly.

    Args:
        groups: The optimizer's parameter groups.
        configs: The parsed config of each group.
        check_group: The optimizer's `check_step` method.
        has_flat_shards: Whether a wrapper has replaced each group's weights with one flat vector.
        is_under_zero_redundancy: Whether `ZeroRedundancyOptimizer` built the optimizer. It loads
            checkpoints by writing into the groups, so they are checked again in each step.
    """
    for group in groups:
        check_group(group)
    if has_flat_shards:
        for config in configs:
            wrappers.check_flat_shard_support(config.static)
    if is_under_zero_redundancy:
        for config in configs:
            wrappers.check_zero_redundancy_support(config.static)
    if len(groups) > 1:
        _check_lr_scale_applied(groups, configs)


def _check_lr_scale_applied(groups: Sequence[ParamGroup], configs: Sequence[GroupConfig]) -> None:
    """Raise if the groups differ in an `lr_scale` that nothing applies.

    `add_param_group` moves it into `lr_mult`, but a checkpoint or a later edit can set it again.
    """
    scales = {float(group.get("lr_scale", 1)) for group in groups}
    if len(scales) < 2:
        return
    learning_rates = {config.scalars["lr"] * config.scalars["lr_mult"] for config in configs}
    if len(learning_rates) == 1 and learning_rates != {0}:
        raise ValueError(
            "the groups differ in lr_scale but not in lr, so nothing applies the scale. Move it "
            "into lr_mult, or use schuss.Scheduler or a scheduler of timm"
        )
