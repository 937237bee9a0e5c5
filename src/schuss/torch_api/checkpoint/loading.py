"""Validates a checkpoint and builds its groups and state, without modifying the optimizer."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from schuss._signatures import get_signature
from schuss._torch_internals import get_step_pre_hooks
from schuss._warnings import emit_warning
from schuss.backends import BackendSelector
from schuss.distributed import sharding
from schuss.lowering.config import GroupConfig, check_groups_consistent
from schuss.options import STORED_KEYS
from schuss.rules.declaration import Rule
from schuss.runtime.binding.bound_parameter import create_binding
from schuss.runtime.binding.output_head import check_codes_not_truncated
from schuss.runtime.binding.state_converter import StateConverter, has_relative_blocks
from schuss.runtime.parameters import ParameterInfo, ParameterState, ParamGroup, collect_parameters
from schuss.schedules.optimizer_hooks import SchedulerHook
from schuss.state.allocator import StateAllocator
from schuss.state.keys import (
    EMA,
    RESIDUAL,
    ROUNDING_ERROR,
    STEP,
    get_storage_keys,
    infer_stored_format,
)
from schuss.torch_api.checkpoint import (
    exchange,
    matching,
    migration,
    state_dtypes,
    training_weights,
)
from schuss.torch_api.checkpoint.manifest import check_state_complete
from schuss.torch_api.checkpoint.metadata import (
    GROUP_ALGORITHM,
    METADATA,
    TRAINING_BUFFERS,
    get_evaluation,
    validate_metadata,
)
from schuss.torch_api.checkpoint.regrouping import have_equal_values, merge_groups
from schuss.torch_api.ema.modes import get_average_key
from schuss.torch_api.param_groups.parser import ParamGroupParser

_TORCH_ALGORITHM_KEYS = {
    "amsgrad",
    "centered",
    "dampening",
    "foreach",
    "lr_decay",
    "momentum_decay",
}
"""Group keys that identify a specific `torch.optim` algorithm."""
_OPTIONAL_KEYS = {"decoupled_weight_decay", "lr_mult", "maximize", "flatten"}


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A validated checkpoint, converted for one optimizer and ready to be installed."""

    groups: list[ParamGroup]
    state: dict[Any, Any]
    keeps_groups: bool  # Whether each group has the parameters of the live group at its index.
    checksums: list[int] | None  # For `PairCheck`.


def load_checkpoint(
    saved: Any,
    live_groups: Sequence[ParamGroup],
    live_state: Mapping[Any, Any],
    group_parser: ParamGroupParser,
    backend_selector: BackendSelector,
) -> LoadedCheckpoint:
    """Convert the state dict `saved` for the live optimizer, or raise if it does not match."""
    groups, state = _parse_sections(saved)
    group_checksums = map(migration.get_checksums, groups)
    checksums = next((value for value in group_checksums if value is not None), None)
    if matching.TENSORS_KEY in saved:
        checkpoint_keys = matching.match_by_tensor(live_groups, saved[matching.TENSORS_KEY])
    else:
        checkpoint_keys = matching.match_by_name_or_index(
            live_groups, group_parser.get_initial_groups(live_groups), groups
        )
    groups = matching.restore_saved_members(groups, checkpoint_keys)
    is_schuss_checkpoint = any(METADATA in group for group in groups)
    manifests = [migration.read_manifest(group) for group in groups]
    stored_state = state
    if is_schuss_checkpoint:
        groups, state = _deserialize_groups(groups, state, group_parser)
    else:
        groups, state = exchange.convert_foreign_checkpoint(
            saved, groups, state, checkpoint_keys, live_groups, group_parser
        )
    groups = _convert_variant(groups, group_parser)
    for group in groups:
        _check_algorithm(group, group_parser)
    if is_schuss_checkpoint:
        check_state_complete(groups, manifests, stored_state, checkpoint_keys, live_state)
    keys_by_tensor = {parameter.tensor: key for parameter, key in checkpoint_keys.items()}
    with _annotate_errors(group_parser, is_schuss_checkpoint):
        merged, keeps_groups = merge_groups(live_groups, checkpoint_keys, groups, group_parser)
        entries = {param: state.get(key) for param, key in keys_by_tensor.items()}
        state_dtypes.select_state_dtypes(merged, entries, group_parser)
        # A value that is out of range is left to the step.
        configs = [group_parser.parse_group(group, strict=False) for group in merged]
        check_groups_consistent(configs)
    if keeps_groups and matching.TENSORS_KEY not in saved:
        _copy_param_names(merged, checkpoint_keys, groups)

    groups_by_key = {key: group for group in groups for key in group["params"]}
    unlisted_keys = [key for key in state if key not in groups_by_key and isinstance(key, int)]
    if unlisted_keys:
        raise ValueError(
            f"the checkpoint has state for parameters {unlisted_keys}, which no group lists"
        )
    new_state = {
        key: copy.deepcopy(value) for key, value in state.items() if key not in groups_by_key
    }
    for parameter in collect_parameters(merged):
        if parameter.tensor not in keys_by_tensor:
            continue
        key = keys_by_tensor[parameter.tensor]
        config = configs[parameter.group_index]
        group = merged[parameter.group_index]
        with parameter.annotate_errors():
            entry = _validate_entry(
                config.static.rule, state.get(key, {}), groups_by_key[key], is_schuss_checkpoint
            )
            if average_key := get_average_key(group, group_parser.optimizer_class):
                is_evaluating = get_evaluation(group) is not None
                entry = training_weights.unpack_entry(
                    entry, parameter.tensor, average_key, is_evaluating=is_evaluating
                )
        if TRAINING_BUFFERS in entry and not group_parser.process_options["ema_buffers"]:
            raise ValueError(
                "the checkpoint is in evaluation mode with averaged buffers: build the optimizer "
                "with ema_buffers=True, so that train() can restore them"
            )
        if entry:
            new_state[parameter.tensor] = _convert_entry(
                entry, parameter, group, config, backend_selector
            )
    return LoadedCheckpoint(merged, new_state, keeps_groups, checksums)


def _deserialize_groups(
    groups: Sequence[ParamGroup], state: Mapping[Any, Any], group_parser: ParamGroupParser
) -> tuple[Sequence[ParamGroup], Mapping[Any, Any]]:
    """Return the groups and the state of a schuss checkpoint in their live form."""
    deserialized_groups = []
    entries = dict(state)
    for group in groups:
        validate_metadata(group.get(METADATA))
        deserialized_groups.append(
            migration.deserialize_group(group, entries, group_parser.optimizer_class)
        )
    return deserialized_groups, entries


def install_groups(optimizer: torch.optim.Optimizer, loaded: LoadedCheckpoint) -> None:
    """Write the loaded groups into `optimizer.param_groups`, reusing its dicts where possible."""
    groups = optimizer.param_groups
    if len(loaded.groups) != len(groups):
        _check_no_positional_scheduler(optimizer, len(loaded.groups))
    optimizer.defaults.update(_compute_new_defaults(groups, loaded.groups))
    if not loaded.keeps_groups:
        groups[:] = loaded.groups
        return
    for live_group, group in zip(groups, loaded.groups, strict=True):
        values = dict(group)
        live_group.clear()
        live_group.update(values)


def _check_no_positional_scheduler(optimizer: torch.optim.Optimizer, group_count: int) -> None:
    """Raise if a scheduler of torch or timm is attached, since it indexes a list by group."""
    groups = optimizer.param_groups
    has_schuss_scheduler = any(
        isinstance(hook, SchedulerHook) for hook in get_step_pre_hooks(optimizer)
    )
    if any("initial_lr" in group for group in groups) and not has_schuss_scheduler:
        raise ValueError(
            f"the checkpoint's hyperparameters need {group_count} groups, and a scheduler has been "
            f"built for the {len(groups)} of this optimizer. Build the same groups as when it "
            "was saved, or build the scheduler after loading"
        )


def _compute_new_defaults(
    old_groups: Sequence[ParamGroup], new_groups: Sequence[ParamGroup]
) -> dict[str, Any]:
    """Return the options that a load changes to one value in all groups, for later groups."""
    return {
        key: new_groups[0][key]
        for key in STORED_KEYS
        if new_groups[0].get(key) is not None
        and have_equal_values(new_groups, key)
        and not have_equal_values([*old_groups, *new_groups], key)
    }


def _copy_param_names(
    merged: Sequence[ParamGroup],
    checkpoint_keys: matching.CheckpointKeys,
    saved_groups: Sequence[ParamGroup],
) -> None:
    """Copy the saved `param_names` into `merged` if it has none, as torch does."""
    names_by_key = {
        key: str(name)
        for group in saved_groups
        if isinstance(group.get("param_names"), list)
        and len(group["param_names"]) == len(group["params"])
        for key, name in zip(group["params"], group["param_names"], strict=True)
    }
    names_by_tensor = {
        parameter.tensor: names_by_key[key]
        for parameter, key in checkpoint_keys.items()
        if key in names_by_key
    }
    has_names = any("param_names" in group for group in merged)
    if not has_names and len(names_by_tensor) == len(collect_parameters(merged)):
        for group in merged:
            group["param_names"] = [names_by_tensor[param] for param in group["params"]]


def _convert_entry(
    entry: ParameterState,
    parameter: ParameterInfo,
    group: ParamGroup,
    config: GroupConfig,
    backend_selector: BackendSelector,
) -> ParameterState:
    """Return a copy of a parameter's saved state, in the configured formats and on its device."""
    with parameter.annotate_errors():
        check_codes_not_truncated(entry, parameter.tensor, config.static.state_declarations)
    binding = create_binding(parameter, config, entry, backend_selector)
    converted = binding.entry
    if source := get_evaluation(group):
        converter = StateConverter(parameter.tensor, binding.weight, backend_selector)
        converted = training_weights.keep_average_exact(converted, entry, source.key, converter)
    # A new average must start from the weights of the first step, which may load later.
    deferred_keys = set() if infer_stored_format(entry, EMA) else get_storage_keys(EMA)
    converted = {key: value for key, value in converted.items() if key not in deferred_keys}
    return _clone_shared_tensors(binding.offload_copies(converted), entry, binding.allocator)


def _parse_sections(saved: Any) -> tuple[Sequence[ParamGroup], Mapping[Any, Any]]:
    """Return shallow copies of `param_groups` and `state`, or raise if they are malformed."""
    sections = saved if isinstance(saved, Mapping) else {}
    groups = sections.get("param_groups")
    state = sections.get("state")
    if not isinstance(state, Mapping) or not isinstance(groups, list | tuple) or not groups:
        raise ValueError(
            "state_dict is not an optimizer checkpoint: it needs 'state' and 'param_groups'"
        )
    for group in groups:
        keys = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(keys, list | tuple) or not all(
            isinstance(key, int | str) for key in keys
        ):
            raise ValueError(
                "a group of the checkpoint does not list its parameters under 'params'"
            )
    # `dcp_to_torch_save` turns the keys of the state into strings, but not those in the groups.
    keys_by_string = {
        str(key): key for group in groups for key in group["params"] if key not in state
    }
    return [dict(group) for group in groups], {
        keys_by_string.get(key, key): value for key, value in state.items()
    }


def _convert_variant(
    groups: Sequence[ParamGroup], group_parser: ParamGroupParser
) -> list[ParamGroup]:
    """Relabel groups that were saved by one of the optimizer's `variants`, such as Adam for AdamW.

    As in torch, the values that distinguish variants are loaded unless the class fixes them.
    """
    optimizer_class = group_parser.optimizer_class
    converted_groups = []
    changes_decay = False
    constructor_arguments = get_signature(optimizer_class).parameters
    fixed_values = {
        key: value
        for key, value in optimizer_class.variants.get(optimizer_class.algorithm, {}).items()
        if key not in constructor_arguments
    }
    for group in groups:
        metadata = group.get(METADATA, {})
        if not metadata or metadata["algorithm"] in optimizer_class.variants:
            changes = {} if GROUP_ALGORITHM in metadata else fixed_values
            differs = not all(
                have_equal_values([group, changes], key) for key in changes.keys() & group.keys()
            )
            has_decay = not have_equal_values([group, {"weight_decay": 0}], "weight_decay")
            changes_decay |= differs and has_decay
            group = group | changes
            group |= (
                {METADATA: metadata | {"algorithm": optimizer_class.algorithm}} if metadata else {}
            )
        converted_groups.append(group)
    if changes_decay:
        emit_warning(
            f"schuss: the checkpoint applied weight_decay in another way than "
            f"{optimizer_class.algorithm} will. Its state and its values are loaded"
        )
    return converted_groups


def _check_algorithm(group: ParamGroup, group_parser: ParamGroupParser) -> None:
    """Raise if the metadata or the keys of a saved group show a different algorithm."""
    name = group_parser.optimizer_class.algorithm
    rule = group_parser.optimizer_class.declaration
    if METADATA in group:
        if (saved_algorithm := group[METADATA]["algorithm"]) != name:
            raise ValueError(f"the checkpoint is of the algorithm {saved_algorithm}, not {name}")
        return
    # torch.optim writes every key. Keys that other libraries omit come from the constructor.
    required_keys = {
        *rule.shared,
        *(rule.hyperparameter_names if "differentiable" in group else ()),
    }
    missing_keys = sorted(required_keys - group.keys() - _OPTIONAL_KEYS - rule.defaults.keys())
    unexpected_keys = sorted((group.keys() & _TORCH_ALGORITHM_KEYS) - group_parser.defaults.keys())
    if missing_keys or unexpected_keys:
        detail = f"lack {missing_keys}" if missing_keys else f"have {unexpected_keys}"
        raise ValueError(f"the checkpoint is of another algorithm than {name}: its groups {detail}")


@contextmanager
def _annotate_errors(group_parser: ParamGroupParser, is_schuss_checkpoint: bool) -> Iterator[None]:
    """Prefix errors in the block, to say that the invalid value came from the checkpoint."""
    try:
        yield
    except (TypeError, ValueError) as error:
        hint = (
            ""
            if is_schuss_checkpoint
            else f". Is it of another algorithm than {group_parser.optimizer_class.algorithm}?"
        )
        error.args = (f"in the checkpoint, {error}{hint}",)
        raise


def _validate_entry(
    rule: Rule, entry: Any, group: ParamGroup, is_schuss_checkpoint: bool
) -> dict[str, Any]:
    """Return a parameter's saved state without None values, or raise if `rule` cannot use it."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"the saved state is a {type(entry).__name__}, not a dict")
    values = {key: value for key, value in entry.items() if value is not None}
    # Some libraries store one step count for the whole group.
    if values and not is_schuss_checkpoint and STEP in group:
        values.setdefault(STEP, group[STEP])
    known_keys = {STEP, RESIDUAL, ROUNDING_ERROR}.union(*map(get_storage_keys, [EMA, *rule.states]))
    unconditional_names = [
        name for name, state in rule.states.items() if not (state.when or state.shape)
    ]
    unexpected_keys = sorted(map(str, values.keys() - known_keys))
    missing_names = [name for name in unconditional_names if name not in values]
    if values and not is_schuss_checkpoint and (unexpected_keys or missing_names):
        detail = f"has {unexpected_keys}" if unexpected_keys else f"lacks {missing_names}"
        raise ValueError(
            f"the saved state {detail}, so the checkpoint is not of the algorithm {rule.name}"
        )
    for name in (name for name, state in rule.states.items() if not state.relative_to):
        if has_relative_blocks(values, name):
            raise ValueError(
                f"the saved state {name!r} is relative to another: declare its relative_to"
            )
    required_names = [
        name
        for name, state in rule.states.items()
        if state.when and not state.shape and all(map(group.get, state.conditions))
    ]
    if is_schuss_checkpoint and group.get("ema_decay") is not None:
        required_names.append(EMA)
    for name in required_names:
        if values and infer_stored_format(values, name) is None:
            raise ValueError(f"the saved state has no {name!r}")
    return values


def _clone_shared_tensors(
    entry: dict[str, Any], saved: Mapping[str, Any], allocator: StateAllocator
) -> dict[str, Any]:
    """Return `entry` without memory shared with `saved`, which may be a live optimizer's state."""

    def get_address(value: Any) -> int | None:
        strided = isinstance(value, Tensor) and value.layout == torch.strided
        return sharding.get_local_tensor(value).untyped_storage().data_ptr() if strided else None

    def copy_if_shared(key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        is_shared = get_address(value) == get_address(saved.get(key))
        return allocator.clone_tensor(value) if is_shared else value

    return {key: copy_if_shared(key, value) for key, value in entry.items()}
