"""Import from other libraries' optimizers, and export to `torch.optim`."""

__lazy_modules__ = ["schuss.torch_api.checkpoint"]  # Only a load needs `converters`.

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from schuss._optimizer_wrappers import unwrap_optimizer
from schuss._signatures import get_signature
from schuss._values import convert_to_builtin
from schuss._warnings import emit_warning
from schuss.distributed import sharding
from schuss.options import KEYS, STORED_KEYS
from schuss.runtime.binding.step_counter import move_counter_to_cpu
from schuss.runtime.parameters import ParamGroup, collect_parameters
from schuss.state.allocator import StateAllocator
from schuss.state.keys import STEP
from schuss.torch_api.algorithm import Algorithm
from schuss.torch_api.checkpoint import converters
from schuss.torch_api.checkpoint.matching import TENSORS_KEY, CheckpointKeys
from schuss.torch_api.checkpoint.metadata import METADATA
from schuss.torch_api.param_groups.parser import ParamGroupParser
from schuss.torch_api.registry import ALGORITHM_KEY, get_algorithm_or_default

_LR_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")
_SOURCE = "schuss_source"
"""Only in the checkpoint that `build_checkpoint_from_optimizer` builds: the `converters.Source`."""


def build_checkpoint_from_optimizer(
    other: Any, live_groups: Sequence[ParamGroup], group_parser: ParamGroupParser
) -> dict[str, Any]:
    """Build the checkpoint that `load_from` loads: that of `other`, matched by tensor."""
    other = unwrap_optimizer(other)
    if not isinstance(other, torch.optim.Optimizer):
        raise TypeError(
            f"load_from takes an optimizer, not {type(other).__name__}. Pass a checkpoint to "
            "load_state_dict"
        )
    source = None
    if not any(METADATA in group for group in other.param_groups):
        source = converters.inspect_optimizer(other, _describe_target(live_groups, group_parser))
    checkpoint = other.state_dict()
    names = {parameter.tensor: parameter.name for parameter in collect_parameters(live_groups)}
    has_names = any(names.values())
    groups = [dict(group) for group in checkpoint["param_groups"]]
    tensors: dict[Any, Tensor] = {}
    for group, other_group in zip(groups, other.param_groups, strict=True):
        tensors.update(zip(group["params"], other_group["params"], strict=True))
        if has_names:
            group["param_names"] = [names.get(param) or "" for param in other_group["params"]]
    return {
        "state": checkpoint["state"],
        "param_groups": groups,
        TENSORS_KEY: tensors,
        _SOURCE: source,
    }


def _describe_target(
    live_groups: Sequence[ParamGroup], group_parser: ParamGroupParser
) -> converters.Target:
    optimizer_class = group_parser.optimizer_class
    return converters.Target(
        algorithm=optimizer_class.algorithm,
        variants=optimizer_class.variants,
        hyperparameters={*group_parser.defaults, *optimizer_class.declaration.parsers},
        group_keys=set().union(*live_groups),
    )


def convert_foreign_checkpoint(
    checkpoint: Mapping[str, Any],
    groups: Sequence[ParamGroup],
    state: Mapping[Any, Any],
    checkpoint_keys: CheckpointKeys,
    live_groups: Sequence[ParamGroup],
    group_parser: ParamGroupParser,
) -> tuple[Sequence[ParamGroup], Mapping[Any, Any]]:
    """Convert the `groups` and `state` of a `checkpoint` that another library wrote."""
    shapes = {
        key: tuple(parameter.tensor.shape)
        for parameter, key in checkpoint_keys.items()
        if not is_lazy(parameter.tensor)
    }
    target = _describe_target(live_groups, group_parser)
    return converters.convert_checkpoint(groups, state, shapes, target, checkpoint.get(_SOURCE))


def build_torch_state_dict(
    groups: Sequence[ParamGroup],
    group_parser: ParamGroupParser,
    read_state: Callable[[Tensor], dict[str, Tensor]],
) -> dict[str, Any]:
    """Build a state dict for `torch.optim`. `read_state` returns a parameter's float state."""
    optimizer_class = group_parser.optimizer_class
    if not hasattr(torch.optim, optimizer_class.algorithm):
        raise ValueError(f"torch.optim has no {optimizer_class.algorithm} to export to")
    state_keys = {STEP, *optimizer_class.declaration.states}
    param_indices: dict[Tensor, int] = {}
    state: dict[int, dict[str, Tensor]] = {}
    exported_groups = []
    dropped_options: list[str] = []
    for group_index, live_group in enumerate(groups):
        group = dict(group_parser.refresh_group(live_group))
        _check_exportable(group, group_index, optimizer_class)
        for param in group["params"]:
            param_index = param_indices.setdefault(param, len(param_indices))
            entry = {key: value for key, value in read_state(param).items() if key in state_keys}
            if STEP in entry:
                entry[STEP] = move_counter_to_cpu(entry[STEP])
            if entry and entry.get(STEP, 1) != 0:
                state[param_index] = entry
            elif initial_state := _create_initial_state(param, group, group_parser):
                state[param_index] = initial_state
            if param.dtype == torch.bfloat16:
                dropped_options.append("rounding")
        lr_mult = group.pop("lr_mult", 1.0)
        group |= {key: group[key] * lr_mult for key in _LR_KEYS if key in group}
        dropped_options += [key for key in STORED_KEYS if group.pop(key, None)]
        group.pop(METADATA, None)
        group["params"] = [param_indices[param] for param in group["params"]]
        exported_groups.append(convert_to_builtin(group))
    if dropped_options:
        names = ", ".join(dict.fromkeys(dropped_options))
        emit_warning(f"schuss: torch.optim will continue without {names}")
    return {"state": state, "param_groups": exported_groups}


def _create_initial_state(
    param: Tensor, group: ParamGroup, group_parser: ParamGroupParser
) -> dict[str, Tensor]:
    """Return the state before the first step, or {} if torch would create the same itself.

    torch takes an initial value from its own constructor, and not from the loaded group.
    """
    values = {
        name: group[declaration.initial] * (1 + 1j if param.is_complex() else 1)
        for name, declaration in group_parser.optimizer_class.declaration.states.items()
        if isinstance(declaration.initial, str) and declaration.initial in group
    }
    if not values or is_lazy(param):
        return {}
    device = sharding.get_local_tensor(param).device
    allocator = StateAllocator(device, group_parser.get_state_device(group))
    return {STEP: torch.zeros((), dtype=torch.float32, device="cpu")} | {
        name: allocator.offload_tensor(torch.full_like(param, value))
        for name, value in values.items()
    }


def _check_exportable(
    group: ParamGroup, group_index: int, optimizer_class: type[Algorithm]
) -> None:
    keys = find_keys_ignored_by_torch(group, optimizer_class)
    # Unless the rule reads it, lr_mult is a plain factor, which is folded into lr.
    if "lr_mult" not in optimizer_class.declaration.hyperparameter_names:
        keys = [key for key in keys if key != "lr_mult"]
    if keys:
        settings = " and ".join(f"{key}={group[key]!r}" for key in keys)
        raise ValueError(
            f"group {group_index} has {settings}, which "
            f"torch.optim.{optimizer_class.algorithm} would ignore, so its updates would differ"
        )
    if any(param.dtype == torch.float16 for param in group["params"]):
        raise ValueError(
            f"group {group_index} has float16 parameters. torch.optim keeps their state in "
            "float16, where eps and small moments underflow to 0. Call model.float() before "
            "export()"
        )


def find_keys_ignored_by_torch(group: ParamGroup, optimizer_class: type[Algorithm]) -> list[str]:
    """Return the keys of `group` that change the update, and that `torch.optim` does not read.

    The values may be invalid, because `state_dict()` validates nothing.
    """
    if not hasattr(torch.optim, optimizer_class.algorithm):
        return []
    if get_algorithm_or_default(group, optimizer_class).algorithm != optimizer_class.algorithm:
        return [ALGORITHM_KEY]
    rule_options = [name for name, option in KEYS.items() if option.changes_rule]
    neutral_values: dict[str, Any] = dict.fromkeys([*rule_options, "maximize"], False)
    neutral_values |= {"lr_mult": 1, **optimizer_class.declaration.defaults}
    torch_keys = _get_argument_names(getattr(torch.optim, optimizer_class.algorithm))
    return [
        key
        for key, neutral_value in neutral_values.items()
        if key not in torch_keys and not _is_neutral(group.get(key), neutral_value)
    ]


@cache
def _get_argument_names(torch_class: type) -> frozenset[str]:
    return frozenset(get_signature(torch_class).parameters)


def _is_neutral(value: Any, neutral_value: Any) -> bool:
    return value is None or (isinstance(value, int | float) and value == neutral_value)
