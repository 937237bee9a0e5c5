"""Decides whether an optimizer can update its weights before all gradients exist."""

import inspect
from typing import Any

import torch

from schuss import _optimizer_wrappers
from schuss._torch_internals import get_step_hooks, is_fsdp1_shard
from schuss.distributed.sharding import get_world_size, is_dtensor
from schuss.lowering.config import GroupConfig
from schuss.lowering.layout import compute_example_layout
from schuss.options.global_norm import GlobalNorm
from schuss.runtime.parameters import collect_parameters
from schuss.schedules.optimizer_hooks import SchedulerHook
from schuss.torch_api.optimizer import Optimizer

ALTERNATIVE = (
    'Call backward() and step() separately, and pass grad_dtype="int8" to the optimizer, which '
    "stores each gradient element in one byte"
)

# The optimizer wrappers of these packages forward step() without reading gradients or weights.
_FRAMEWORKS = frozenset({"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"})


def _is_framework_wrapper(optimizer: Any) -> bool:
    modules = (base.__module__ for base in type(optimizer).__mro__)
    return any(module.partition(".")[0] in _FRAMEWORKS for module in modules)


def _unwrap_optimizer(optimizer: Any) -> Optimizer:
    """Return the schuss optimizer inside the wrappers of accelerate, Lightning and Fabric."""
    optimizer = _optimizer_wrappers.unwrap_optimizer(optimizer, _is_framework_wrapper)
    if not isinstance(optimizer, Optimizer):
        optimizer_class = type(optimizer)
        raise TypeError(
            "backward_and_step requires a schuss optimizer, but optimizer is a "
            f"{optimizer_class.__module__}.{optimizer_class.__qualname__}"
        )
    return optimizer


def validate_step_during_backward(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Return the unwrapped `optimizer`, or raise if it needs all gradients before an update."""
    unwrapped = _unwrap_optimizer(optimizer)
    scaler = getattr(optimizer, "scaler", None)  # accelerate's, with float16 mixed precision
    if scaler is not None and scaler.is_enabled():
        raise ValueError(
            f"backward_and_step does not support a {type(scaler).__name__}, which checks all "
            f"gradients before the first update. {ALTERNATIVE}. Or train in bfloat16"
        )
    groups = unwrapped.param_groups
    for group, config in zip(groups, unwrapped._group_parser.parse_groups(groups), strict=True):
        _check_needs_no_global_reduction(group, config)
    _check_gradients_are_reduced(groups)
    return unwrapped


def _check_needs_no_global_reduction(group: dict[str, Any], config: GroupConfig) -> None:
    static = config.static
    if static.get_option(GlobalNorm):
        raise ValueError(
            "backward_and_step does not support max_grad_norm or skip_nonfinite, which need all "
            f"gradients before the first update. {ALTERNATIVE}"
        )
    params = (param for param in group["params"] if not torch.nn.parameter.is_lazy(param))
    param = next(params, None)
    if (
        param is not None
        and compute_example_layout(static, tuple(param.shape)).traced.program.totals
    ):
        raise ValueError(
            f"backward_and_step does not support {static.rule.name}, which needs all gradients "
            f"before the first update. {ALTERNATIVE}"
        )


def _check_gradients_are_reduced(groups: list[dict[str, Any]]) -> None:
    """Reject weights whose gradients may be averaged across ranks after their hooks have run."""
    rank_count = get_world_size()
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    for group in groups:
        for param in group["params"]:
            is_replicated = rank_count > 1 and not is_dtensor(param)
            if param.requires_grad and (is_replicated or is_fsdp1_shard(param)):
                parameter = next(p for p in collect_parameters(groups) if p.tensor is param)
                raise ValueError(
                    f"backward_and_step requires DTensor weights in a process group, but "
                    f"{parameter} is a plain tensor (world_size={rank_count}). Under "
                    "DistributedDataParallel or FullyShardedDataParallel, each rank would apply "
                    "its own gradient before the reduction. Use fully_shard (FSDP2), or call "
                    "backward() and step() separately"
                )


def find_step_extension(optimizer: Optimizer) -> str | None:
    """Describe the user code that runs as part of `step()`, and so may access any gradient."""
    if inspect.unwrap(optimizer.step) is not inspect.unwrap(Optimizer.step):
        return f"the overridden {type(optimizer).__name__}.step"
    for hook in get_step_hooks(optimizer):
        if not isinstance(hook, SchedulerHook):
            return f"the step hook {getattr(hook, '__qualname__', type(hook).__qualname__)}"
    return None
