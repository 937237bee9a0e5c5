"""Support for ZeroRedundancyOptimizer, DeepSpeed and FSDP2, and checks for what they break."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from schuss._torch_internals import get_fsdp2_modules, trainer_saves_on_one_rank
from schuss.distributed.sharding import get_local_tensor, get_world_size, is_dtensor
from schuss.lowering.config import StaticConfig
from schuss.lowering.layout import compute_example_layout
from schuss.options.global_norm import GlobalNorm
from schuss.options.share_work import ShareWork
from schuss.runtime.binding.bound_parameter import try_infer_layout
from schuss.runtime.parameters import ParamGroup, collect_parameters


def check_zero_redundancy_support(static: StaticConfig) -> None:
    """Raise if the config needs more than the parameters that one rank owns."""
    if static.get_option(GlobalNorm):
        raise ValueError(
            "max_grad_norm and skip_nonfinite need all gradients, and ZeroRedundancyOptimizer "
            "shows each rank a part. Call torch.nn.utils.clip_grad_norm_ before the step"
        )
    if static.get_option(ShareWork):
        raise ValueError("omit share_work: ZeroRedundancyOptimizer already divides the work")
    if compute_example_layout(static).traced.program.totals:
        raise ValueError(
            f"{static.rule.name} must see all weights, but ZeroRedundancyOptimizer gives each rank "
            "only some. Use fully_shard (FSDP2)"
        )


def are_flat_shards(
    groups: Sequence[ParamGroup], initial_param_ids: Sequence[Sequence[int]]
) -> bool:
    """Return whether one vector has replaced the weights of each group, as under DeepSpeed.

    `initial_param_ids` has the parameter ids of each group when it was added.
    """
    if not all(is_single_vector(group["params"]) for group in groups):
        return False
    param_ids = {id(param) for group in groups for param in group["params"]}
    return bool(param_ids) and param_ids.isdisjoint(chain.from_iterable(initial_param_ids))


def is_single_vector(params: Sequence[Tensor]) -> bool:
    """Return whether `params` is empty, or is one tensor with one dimension."""
    return len(params) < 2 and all(not is_lazy(param) and param.ndim == 1 for param in params)


def check_flat_shard_support(static: StaticConfig) -> None:
    """Raise unless the update is elementwise, and has no shared state.

    DeepSpeed calls `step()` once for each group, so shared state would advance too often.
    """
    rule = static.rule
    if rule.shared or not compute_example_layout(static).supports_flat_shards:
        raise ValueError(
            f"each group's weights have been replaced by one flat vector, as DeepSpeed does, so "
            f"{rule.name} with these options would compute something else. Use fully_shard "
            "(FSDP2), or an elementwise rule without clipping, skip_nonfinite, cautious, "
            "max_weight_norm or track_stats"
        )


def wait_for_offload(params: Iterable[Tensor]) -> None:
    """Wait until FSDP2 has copied the gradients of CPU-offloaded `params` to the host.

    In torch 2.11, it runs a weight's hooks while that copy is still in progress.
    """
    offloaded: Iterable[Any] = (
        param for param in params if is_dtensor(param) and get_local_tensor(param).is_cpu
    )
    if any(param.device_mesh.device_type != "cpu" for param in offloaded):
        torch.accelerator.synchronize()


def check_share_work_support(groups: Sequence[ParamGroup], statics: Sequence[StaticConfig]) -> None:
    """Raise if `share_work` keeps state on one rank, and a Trainer saves only that of rank 0."""
    if not any(static.get_option(ShareWork) for static in statics):
        return
    if get_world_size() == 1 or not trainer_saves_on_one_rank():
        return
    for parameter in collect_parameters(groups):
        static = statics[parameter.group_index]
        if is_dtensor(parameter.tensor) or not static.get_option(ShareWork):
            continue
        layout = try_infer_layout(parameter.tensor, static)
        traced = layout.traced if layout else None
        if traced and traced.program.calls and None in traced.custom_state_axes.values():
            raise ValueError(
                f"share_work would leave {static.rule.name}'s state for {parameter} on one "
                "rank, and Trainer saves only rank 0's. "
                "Omit share_work, or train with FSDP2"
            )


def drop_gathered_copies(params: Iterable[Tensor]) -> None:
    """Reshard every FSDP2 module in the process, if any of `params` is a DTensor.

    These modules keep gathered weights after a forward pass without a backward pass.
    """
    if any(map(is_dtensor, params)):
        for module in get_fsdp2_modules():
            module.reshard()
