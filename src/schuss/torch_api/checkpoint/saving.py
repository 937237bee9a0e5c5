"""Builds an optimizer's state dict, from types that `torch.load(weights_only=True)` accepts."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from schuss._values import convert_to_builtin
from schuss.backends import BackendSelector
from schuss.distributed import sharding
from schuss.distributed.work_group import has_owner_tag
from schuss.lowering.config import GroupConfig
from schuss.lowering.layout import Layout
from schuss.options import STORED_KEYS
from schuss.runtime.binding import legacy_state
from schuss.runtime.binding.bound_parameter import BoundParameter, create_binding, try_infer_layout
from schuss.runtime.binding.reuse import find_unchanged_bindings
from schuss.runtime.binding.state_converter import StateConverter
from schuss.runtime.binding.step_counter import has_placeholder_copies, move_counter_to_cpu
from schuss.runtime.parameters import (
    OptimizerState,
    ParameterInfo,
    ParameterState,
    ParamGroup,
    collect_parameters,
)
from schuss.runtime.plan import has_parameter_state
from schuss.runtime.step_executor import StepExecutor
from schuss.state.keys import RESIDUAL, STEP
from schuss.torch_api.checkpoint import exchange, migration, training_weights
from schuss.torch_api.checkpoint.manifest import holds_initial_values
from schuss.torch_api.checkpoint.metadata import (
    DISABLED_OPTIONS,
    METADATA,
    AverageSource,
    create_metadata,
    derive_group_metadata,
    get_evaluation,
)
from schuss.torch_api.ema.modes import get_average_key
from schuss.torch_api.offloading import mark_offloaded_entries
from schuss.torch_api.param_groups.parser import ParamGroupParser
from schuss.torch_api.registry import get_algorithm_or_default


def build_state_dict(
    groups: Sequence[ParamGroup],
    state: OptimizerState,
    group_parser: ParamGroupParser,
    executor: StepExecutor,
) -> dict[str, Any]:
    """Return the state dict in torch's layout, where a parameter's key is its first index."""
    indices: dict[Any, int] = {}
    for index, tensor in enumerate(tensor for group in groups for tensor in group["params"]):
        indices.setdefault(tensor, index)
    complete_state = _complete_state(groups, state, group_parser, executor)
    complete_state |= _pack_averages(groups, complete_state, group_parser)
    complete_state |= mark_offloaded_entries(groups, complete_state, group_parser)
    entries = {indices.get(key, key): entry for key, entry in complete_state.items()}
    indexed_groups = (
        group | {"params": [indices[param] for param in group["params"]]} for group in groups
    )
    return {
        "state": entries,
        "param_groups": [_prepare_group(group, entries, group_parser) for group in indexed_groups],
    }


def _complete_state(
    groups: Sequence[ParamGroup],
    state: OptimizerState,
    group_parser: ParamGroupParser,
    executor: StepExecutor,
) -> dict[Any, Any]:
    """Return the state, with initial values for all state that a later step could create.

    A distributed checkpoint is loaded into the state of every trainable parameter, and fails on
    any key that was not saved. An optimizer that has never stepped saves no state.
    """
    saved = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
    has_stepped = has_parameter_state(state)
    backend_selector = executor.backend_selector
    get_config = cache(lambda index: group_parser.parse_group(groups[index], strict=False))
    get_parameters = cache(lambda: {id(info.tensor): info for info in collect_parameters(groups)})
    reusable_bindings = _find_reusable_bindings(groups, state, executor, get_config)
    for group in groups:
        source = get_evaluation(group)
        for tensor in group["params"]:
            entry = state.get(tensor, {})
            if tensor in saved or not (entry or (tensor.requires_grad and has_stepped)):
                continue
            binding = reusable_bindings.get(id(tensor)) or _try_create_binding(
                get_parameters()[id(tensor)], entry, get_config, backend_selector
            )
            if binding:  # The entry is saved even if it is empty.
                saved[tensor] = _serialize_entry(binding, entry, source, backend_selector)
            elif entry:
                saved[tensor] = entry
    return saved


def _find_reusable_bindings(
    groups: Sequence[ParamGroup],
    state: OptimizerState,
    executor: StepExecutor,
    get_config: Callable[[int], GroupConfig],
) -> dict[int, BoundParameter]:
    """Return the last step's bindings whose tensors and options are unchanged, by `id(param)`."""
    unchanged_bindings = {
        id(binding.parameter.tensor): binding
        for plan in executor.plans.values()
        for binding in find_unchanged_bindings(plan.bindings, state)
    }

    @cache
    def matches_group(layout: Layout, group_index: int) -> bool:
        with suppress(TypeError, ValueError):
            return layout.static == get_config(group_index).static
        return False

    return {
        param_id: binding
        for group_index, group in enumerate(groups)
        for param_id in map(id, group["params"])
        if (binding := unchanged_bindings.get(param_id))
        and matches_group(binding.layout, group_index)
    }


def _serialize_entry(
    binding: BoundParameter,
    entry: ParameterState,
    source: AverageSource | None,
    backend_selector: BackendSelector,
) -> ParameterState:
    """Return the stored form of the state of `binding`. `source` is set in evaluation mode."""
    tensor = binding.parameter.tensor
    converter = StateConverter(tensor, binding.weight, backend_selector)
    packed = legacy_state.pack_legacy_state(converter, binding.gather_state(), binding.layout)
    if source:
        packed = training_weights.keep_average_exact(packed, entry, source.key, converter)
    return _make_portable(binding.offload_copies(packed), tensor)


def _pack_averages(
    groups: Sequence[ParamGroup], state: OptimizerState, group_parser: ParamGroupParser
) -> OptimizerState:
    """Return the packed entries, in evaluation mode and in a distributed checkpoint's template."""
    average_keys = [get_average_key(group, group_parser.optimizer_class) for group in groups]
    if not any(average_keys):
        return {}
    is_template = False
    with suppress(ValueError):  # An invalid count is saved as it is.
        is_template = all(
            has_placeholder_copies(state[param].get(STEP, 1))
            for group in groups
            for param in group["params"]
            if param in state
        )
    return {
        param: training_weights.pack_entry(
            state[param],
            param,
            key,
            is_template=is_template,
            state_device=group_parser.get_state_device(group),
        )
        for group, key in zip(groups, average_keys, strict=True)
        if key and (is_template or get_evaluation(group))
        for param in group["params"]
        if param in state
    }


def _try_create_binding(
    parameter: ParameterInfo,
    entry: ParameterState,
    get_config: Callable[[int], GroupConfig],
    backend_selector: BackendSelector,
) -> BoundParameter | None:
    """Return None if a step would reject the parameter. Its state is then saved unconverted."""
    with suppress(TypeError, ValueError):
        config = get_config(parameter.group_index)
        if try_infer_layout(parameter.tensor, config.static):
            return create_binding(parameter, config, entry, backend_selector)
    if any(map(has_owner_tag, entry.values())):
        raise ValueError(
            f"the state of {parameter} lies on one rank, and cannot be gathered while the weight "
            "or its group is invalid. Call optimizer.step() to see the error"
        )
    return None


def _make_portable(entry: ParameterState, param: Tensor) -> ParameterState:
    """Move the step count to the CPU, and view the residual as uint8, which collectives support."""
    if STEP in entry:
        entry = entry | {STEP: move_counter_to_cpu(entry[STEP])}
    if RESIDUAL in entry:
        pairs = sharding.get_local_tensor(entry[RESIDUAL]).unsqueeze(-1).view(torch.uint8)
        entry = entry | {RESIDUAL: sharding.wrap_shard_like(pairs, param, (*param.shape, 2))}
    return entry


def _prepare_group(
    group: ParamGroup, entries: dict[Any, Any], group_parser: ParamGroupParser
) -> ParamGroup:
    """Return the stored form of `group`, which distinguishes disabled options from unset ones."""
    optimizer_class = group_parser.optimizer_class
    with suppress(TypeError, ValueError):  # An invalid value is saved unchanged.
        group = group_parser.refresh_group(group)
    algorithm = get_algorithm_or_default(group, optimizer_class).algorithm
    metadata = group.get(METADATA) or derive_group_metadata(
        create_metadata(optimizer_class.algorithm), algorithm
    )
    default_options = (key for key in STORED_KEYS if group_parser.defaults.get(key) is not None)
    metadata = metadata | {
        DISABLED_OPTIONS: [key for key in default_options if group.get(key) is None]
    }
    group = convert_to_builtin(group | {METADATA: metadata})
    stored_group = migration.serialize_group(
        group, entries, optimizer_class, group_parser.initial_defaults
    )
    if exchange.find_keys_ignored_by_torch(group, optimizer_class) or _needs_export(group, entries):
        return migration.block_torch_step(stored_group)
    return stored_group


def _needs_export(group: ParamGroup, entries: dict[Any, Any]) -> bool:
    """Return whether torch would train from the average, or dampen a parameter's first step."""
    if get_evaluation(group):
        return True
    is_dampened = isinstance(dampening := group.get("dampening"), int | float) and dampening != 0
    return is_dampened and any(holds_initial_values(entries.get(key)) for key in group["params"])
