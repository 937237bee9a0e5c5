"""Reads an optimizer's parameter groups into configs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from schuss.groups import find_layer_ids
from schuss.lowering.config import GroupConfig, GroupConfigReader, check_groups_consistent
from schuss.options import ALGORITHM_KEYS, KEYS, PROCESS_KEYS, STORED_KEYS
from schuss.runtime.parameters import ParamGroup
from schuss.torch_api.algorithm import Algorithm
from schuss.torch_api.checkpoint import migration
from schuss.torch_api.checkpoint.metadata import (
    DISABLED_OPTIONS,
    FIRST_EMA_DECAY,
    METADATA,
    get_group_algorithm,
)
from schuss.torch_api.registry import ALGORITHM_KEY, compute_defaults, resolve_algorithm

_INHERITED_KEYS = ("lr", "weight_decay", *STORED_KEYS, *ALGORITHM_KEYS)
_try_update_floats = GroupConfigReader.try_update_floats


class ParamGroupParser:
    """Validates an optimizer's parameter groups, and converts them to configs.

    Args:
        optimizer_class: The optimizer's class.
        defaults: The optimizer's `defaults`.
        options: The constructor's options, of which those with the scope "process" are kept.
    """

    def __init__(
        self,
        optimizer_class: type[Algorithm],
        defaults: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        self.optimizer_class = optimizer_class
        self.defaults = defaults
        self.initial_defaults = dict(defaults)  # A snapshot, since a load may change the defaults.
        self.process_options = {key: KEYS[key].parse(key, options.get(key)) for key in PROCESS_KEYS}
        # The parameter ids of each group, before it was split.
        self.initial_param_ids: list[list[int]] = []
        self._readers: dict[int, GroupConfigReader] = {}
        # The readers and the result of the last `parse_groups`, while those are consistent.
        self._consistent_readers: list[GroupConfigReader] = []
        self._configs: list[GroupConfig] = []
        self.module_ref: Callable[[], nn.Module | None] = lambda: None
        self.layer_rule: Any = None
        self.int8_head_names: set[str] = set()  # Shared with all configs: update it in place.

    def set_process_option(self, key: str, value: Any) -> None:
        """Set an option whose scope is "process"."""
        self.process_options = self.process_options | {key: KEYS[key].parse(key, value)}
        for reader in self._readers.values():
            reader.set_default(key, self.process_options[key])

    def get_state_device(self, group: Mapping[str, Any]) -> str | None:
        """Return the `state_device` of `group`, even if its other values are invalid."""
        value = group.get("state_device", self.process_options["state_device"])
        state_device: str | None = KEYS["state_device"].parse("state_device", value)
        return state_device

    def get_layer_indices(self) -> Mapping[Tensor, int]:
        """Return each parameter's layer index in module order, or {} if that is unknown."""
        module = self.module_ref()
        return {} if module is None else find_layer_ids(module, self.layer_rule)

    def get_initial_groups(self, groups: Sequence[ParamGroup]) -> list[list[Tensor]]:
        """Return the parameters as the user grouped them, or as in `groups` if they changed."""
        params_by_id = {id(param): param for group in groups for param in group["params"]}
        if params_by_id.keys() != set().union(*self.initial_param_ids):
            return [group["params"] for group in groups]
        return [
            [params_by_id[param_id] for param_id in group_ids]
            for group_ids in self.initial_param_ids
        ]

    def get_group_defaults(self, group: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the defaults of the algorithm that `group` selects."""
        algorithm_class = resolve_algorithm(group, self.optimizer_class)
        if algorithm_class is self.optimizer_class:
            return self.defaults
        inherited = {key: self.defaults[key] for key in _INHERITED_KEYS if key in self.defaults}
        return compute_defaults(algorithm_class, {**inherited, **group}) | inherited

    def translate_keys(self, group: ParamGroup) -> ParamGroup:
        """Return a new or loaded group with the keys that a step reads. `group` is not modified."""
        if not migration.is_deserialized(group):
            group = migration.deserialize_group(group, {}, self.optimizer_class)
            del group[METADATA][DISABLED_OPTIONS]
        translated = self.optimizer_class.translate_group(group)
        algorithm_class = resolve_algorithm(translated, self.optimizer_class)
        if algorithm_class is not self.optimizer_class:
            translated = algorithm_class.translate_group(translated)
        return _resolve_ema_warmup(dict(translated))

    def refresh_group(self, group: ParamGroup) -> ParamGroup:
        """Return a live group as a step reads it, as a copy if a value had to change."""
        if migration.is_deserialized(group):
            return _resolve_ema_warmup(group)
        return self.translate_keys(group)  # A wrapper loaded it without `load_state_dict`.

    def parse_new_group(self, group: ParamGroup) -> GroupConfig:
        """Translate the keys of `group` in place, validate it, and return its config."""
        group.update(self.translate_keys(group))
        return self.parse_group(group)

    def parse_group(
        self, group: ParamGroup, group_index: int | None = None, *, strict: bool = True
    ) -> GroupConfig:
        """Validate `group` and return its config. `group_index` enables a cache of valid values."""
        refreshed = self.refresh_group(group)
        algorithm_class = resolve_algorithm(refreshed, self.optimizer_class)
        reader = None
        if group_index is not None:
            reader = self._readers.get(group_index)
            self._consistent_readers = []
        if reader is None or reader.rule is not algorithm_class.declaration:
            if strict:
                self._check_algorithm_unchanged(refreshed, algorithm_class.algorithm)
            defaults = {
                **self.get_group_defaults({ALGORITHM_KEY: refreshed.get(ALGORITHM_KEY)}),
                **self.process_options,
            }
            reader = GroupConfigReader(
                algorithm_class.declaration,
                defaults,
                strict=strict,
                synchronous=group_index is None,
                int8_head_names=self.int8_head_names,
            )
            if group_index is not None:
                self._readers[group_index] = reader
        config = reader.read(refreshed)
        if refreshed is not group:
            group.update(refreshed)
        return config

    def _check_algorithm_unchanged(self, group: Mapping[str, Any], algorithm: str) -> None:
        """Raise if the group's algorithm changed, since its state would be misinterpreted."""
        initial_algorithm = get_group_algorithm(group, self.optimizer_class.algorithm)
        if METADATA in group and algorithm != initial_algorithm:
            raise ValueError(
                f"the group was added with the algorithm {initial_algorithm}, but its keys now "
                f"select {algorithm}. To change the algorithm, build a new optimizer"
            )

    def parse_groups(self, groups: Sequence[ParamGroup]) -> list[GroupConfig]:
        """Return the config of each group, and check that the groups are consistent.

        If no value has changed, the result is the same list as in the previous call.
        """
        configs: list[Any] = list(map(_try_update_floats, self._consistent_readers, groups))
        if len(configs) != len(groups) or not all(configs):
            configs = self._parse_and_compare_groups(groups)
        if configs != self._configs:
            self._configs = configs
        return self._configs

    def _parse_and_compare_groups(self, groups: Sequence[ParamGroup]) -> list[GroupConfig]:
        configs = []
        for index, group in enumerate(groups):
            try:
                configs.append(self.parse_group(group, index))
            except (TypeError, ValueError) as error:
                error.args = (f"group {index}: {error}",)
                raise
        check_groups_consistent(configs)
        self._consistent_readers = [self._readers[index] for index in range(len(groups))]
        return configs


def _resolve_ema_warmup(group: ParamGroup) -> ParamGroup:
    """Disable the default EMA warm-up if a scheduler or the user changes `ema_decay`."""
    uses_default = group.get("ema_decay") is not None and group.get("ema_warmup") is None
    if not uses_default or METADATA not in group:
        return group
    decay = group["ema_decay"]
    metadata = group[METADATA]
    is_scheduled = "initial_ema_decay" in group or isinstance(decay, Tensor)
    if is_scheduled or metadata.get(FIRST_EMA_DECAY, decay) != decay:
        return {**group, "ema_warmup": False}
    if FIRST_EMA_DECAY not in metadata:
        return {**group, METADATA: metadata | {FIRST_EMA_DECAY: decay}}
    return group
