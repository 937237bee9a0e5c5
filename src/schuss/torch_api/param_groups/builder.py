"""Builds an optimizer's defaults and complete parameter groups from the user's arguments."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from torch import Tensor, nn

from schuss._numbers import convert_to_float
from schuss._values import format_suggestion
from schuss.groups import (
    GroupOptions,
    ModuleGroupIndex,
    ScaledGroup,
    materialize_group_params,
    normalize_param_groups,
    resolve_model,
    split_module,
)
from schuss.groups import ModuleGroup as Part
from schuss.lowering.config import GroupConfig, GroupConfigReader, check_groups_consistent
from schuss.lowering.layout import compute_example_layout, compute_state_shapes
from schuss.options import ALGORITHM_KEYS, KEYS, PROCESS_KEYS, STEP_KEYS, STORED_KEYS
from schuss.rules.declaration import Rule
from schuss.rules.hyperparameters import is_within_one_edit
from schuss.rules.options import Options
from schuss.runtime.parameters import ParamGroup, collect_parameters
from schuss.torch_api.algorithm import Algorithm
from schuss.torch_api.checkpoint.metadata import (
    INITIAL_KEYS,
    METADATA,
    derive_group_metadata,
    get_metadata,
)
from schuss.torch_api.param_groups.base_width import WidthScaler, get_width_scaling, unscale_group
from schuss.torch_api.param_groups.coverage import ModuleCoverage
from schuss.torch_api.param_groups.parser import ParamGroupParser
from schuss.torch_api.registry import ALGORITHM_KEY, compute_defaults, resolve_algorithm

_NO_DECAY_VALUES = {"weight_decay": 0.0} | {name: 0.0 for name, key in KEYS.items() if key.is_decay}
_CONVENTIONAL_KEYS = {"params", "param_names", "name", "lr_scale", "initial_lr", "max_lr", "min_lr"}
_MEMBERSHIP_KEYS = ("params", "param_names", "name")
_EXAMPLE_SHAPE = (256, 256)


def build_defaults(
    name: str, rule: Rule, hyperparameters: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `defaults`: the hyperparameters, the options and the initial shared state."""
    hyperparameters = {
        key: value for key, value in hyperparameters.items() if not _is_constructor_local(key)
    }
    # Any group key is a valid argument, so that `**defaults` builds an equal optimizer.
    group_keys = {*hyperparameters, *rule.shared, *rule.defaults, *ALGORITHM_KEYS}
    for key in options.keys() - Options.__annotations__.keys() - group_keys:
        known_keys = [*hyperparameters, *Options.__annotations__]
        raise TypeError(f"{name} has no option {key!r}{format_suggestion(key, known_keys)}")
    for key in hyperparameters.keys() & {*STORED_KEYS, *PROCESS_KEYS}:
        raise TypeError(f"{name} cannot name a hyperparameter {key!r}, which is a shared option")
    defaults = {"lr_mult": 1.0, **rule.defaults, **hyperparameters}
    defaults |= {key: options.get(key) for key in STORED_KEYS}
    defaults |= {key: value for key, value in options.items() if key in group_keys}
    for key, state in rule.shared.items():
        initial = state.initial  # A value, or the name of the hyperparameter that holds it.
        defaults.setdefault(
            key, hyperparameters.get(initial) if isinstance(initial, str) else initial
        )
    for key in rule.parsers.keys() - defaults.keys():
        raise TypeError(f"{name} uses {key!r}, which is neither in its defaults nor its states")
    if "weight_decay" in defaults and "weight_decay" not in rule.hyperparameter_names:
        raise TypeError(f"{name} has a weight_decay that its rule does not take, and so ignores")
    return defaults


def _is_constructor_local(key: object) -> bool:
    """Return whether `key`, from a constructor's `locals()`, is not a hyperparameter."""
    return key in ("self", "params", "options") or str(key).startswith("__")


class ParamGroupBuilder:
    """Builds the parameter groups of one optimizer.

    A new group passes through `prepare_group`, `Optimizer.parts_of`, `split_by_width` and
    `finalize_group`.
    """

    def __init__(self, parser: ParamGroupParser) -> None:
        self._parser = parser
        self._optimizer_class = parser.optimizer_class
        self._defaults = parser.defaults
        self.base_width: WidthScaler | None = None
        self.coverage = ModuleCoverage()

    def build_initial_groups(self, params: Any, options: Mapping[str, Any]) -> list[ParamGroup]:
        """Return the constructor's groups, split by layer, decay and overrides given a module."""
        group_options: Any = {
            key: value for key, value in options.items() if key in GroupOptions.__annotations__
        }
        module = resolve_model(params, options)
        if options.get("base_width") is not None:
            self.base_width = WidthScaler(options["base_width"], module)
        if module is None:
            for key, value in group_options.items():
                if value not in (None, "auto", (), [], {}):
                    raise ValueError(
                        f"{key} needs the model's structure: pass the module, or add model="
                    )
            return self._normalize_lr_factors(normalize_param_groups(params))
        self._parser.module_ref = weakref.ref(module)
        self._parser.layer_rule = group_options.get("layers")
        self.coverage = ModuleCoverage(module, covers_module=module is params)
        parts = split_module(module, **group_options)
        if module is params:
            return [self._build_module_group(part, {}) for part in parts]
        groups = self._normalize_lr_factors(normalize_param_groups(params))
        part_index = ModuleGroupIndex(parts)
        split_groups = []
        for index, group in enumerate(groups):
            values = self._extract_lr_mult(group)
            group_values = {
                key: value for key, value in values.items() if key not in _MEMBERSHIP_KEYS
            }
            label = group.get("name", f"group_{index}") if len(groups) > 1 else group.get("name")
            # An explicit weight_decay applies to the whole group, unless no_decay is given.
            exempts_from_decay = (
                bool(group_options.get("no_decay")) or "weight_decay" not in group_values
            )
            group_parts = part_index.restrict_groups(
                materialize_group_params(group),
                label,
                apply_decay_exemptions=exempts_from_decay,
            )
            split_groups += [self._build_module_group(part, group_values) for part in group_parts]
        return split_groups

    def _normalize_lr_factors(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        """Rewrite the groups whose `lr` already includes their factor, so that it applies once."""
        # mmengine makes a group for each tensor, and leaves the lr_mult that it applied in it.
        is_per_tensor = len(groups) > 1 and all(len(group["params"]) == 1 for group in groups)
        if is_per_tensor and self._find_prescaled_group(groups, "lr_mult"):
            groups = [_drop_lr_mult(group) for group in groups]
        base_lr = _infer_base_lr(groups)
        if base_lr is not None:
            return [group | {"lr": base_lr} for group in groups]
        self.check_lr_factors(groups)
        return groups

    def check_lr_factors(self, groups: Sequence[ParamGroup]) -> None:
        """Raise if it is ambiguous whether `lr` already includes `lr_mult` or `lr_scale`."""
        for key in ("lr_mult", "lr_scale"):
            if group := self._find_prescaled_group(groups, key):
                raise ValueError(
                    f"a group has {key}={group[key]} and lr={group['lr']}, which is the "
                    f"optimizer's lr={self._defaults['lr']} times {key}, so the factor would be "
                    f"applied twice. Remove {key}, and give the group's effective rate as lr"
                )

    def _find_prescaled_group(self, groups: Sequence[ParamGroup], key: str) -> ParamGroup | None:
        """Return the first group with `lr` and the factor `key`, if `lr` always includes it."""
        scaled_groups = [group for group in groups if _has_lr_and_factor(group, key)]
        if not scaled_groups or self._defaults["lr"] is None:
            return None
        default_lr = convert_to_float("lr", self._defaults["lr"])
        for group in scaled_groups:
            scaled_lr = default_lr * convert_to_float(key, group[key])
            if not scaled_lr or not math.isclose(convert_to_float("lr", group["lr"]), scaled_lr):
                return None
        return scaled_groups[0]

    def _extract_lr_mult(self, group: ParamGroup) -> ParamGroup:
        """Move the multiplier that `param_groups` put in `lr` to `lr_mult`, at most once."""
        if isinstance(group, ScaledGroup) and METADATA not in group:
            return group.extract_lr_mult(self._defaults["lr_mult"])
        return group

    def _build_module_group(self, part: Part, group_values: Mapping[str, Any]) -> ParamGroup:
        """Return the group for one part of the module, with the user's `group_values`."""
        explicit_values = {**group_values, **part.overrides}
        defaults = {**self._defaults, **self._parser.get_group_defaults(explicit_values)}
        known_keys = {*defaults, *PROCESS_KEYS, *_CONVENTIONAL_KEYS, ALGORITHM_KEY}
        for key in part.overrides.keys() - known_keys:
            raise ValueError(
                f"overrides has the unknown option {key!r}{format_suggestion(key, defaults)}"
            )
        group = {"params": list(part.named_params), "name": part.name, **group_values}
        algorithm_class = resolve_algorithm(explicit_values, self._optimizer_class)
        if not part.has_weight_decay:
            values = {**defaults, **group_values}
            group |= {key: zero for key, zero in _NO_DECAY_VALUES.items() if values.get(key)}
            group |= algorithm_class.no_decay_keys
        lr_mult = _scale_value(explicit_values.get("lr_mult", defaults["lr_mult"]), part.lr_mult)
        return {**group, **part.overrides, "lr_mult": lr_mult}

    def check_width_available(self, existing_groups: Sequence[ParamGroup]) -> None:
        """Raise if `existing_groups` are scaled by a `base_width` that this optimizer lacks."""
        if not self.base_width and any(map(get_width_scaling, existing_groups)):
            raise ValueError(
                "cannot scale a new group: base_width is not restored by a copy or a checkpoint. "
                "Build the optimizer with base_width, and load the state into it"
            )

    def prepare_group(self, param_group: ParamGroup, backend: str) -> ParamGroup:
        """Validate a new group, and return a copy without another optimizer's additions."""
        optimizer_options = {
            "backend": backend,
            "ema_buffers": self._parser.process_options["ema_buffers"],
        }
        for key, value in optimizer_options.items():
            if param_group.get(key) and param_group[key] != value:
                raise ValueError(f"{key} concerns the whole optimizer: pass it to the constructor")
        param_group = self._extract_lr_mult(param_group)
        group = unscale_group(param_group) if self.base_width else dict(param_group)
        if group.pop(METADATA, None):
            return {
                key: value
                for key, value in group.items()
                if not (key in STORED_KEYS and value is None)
            }
        return group

    def finalize_group(
        self,
        param_group: ParamGroup,
        explicit_keys: Set[str],
        existing_groups: Sequence[ParamGroup],
    ) -> tuple[ParamGroup, GroupConfig]:
        """Complete and validate a group from `split_by_width`. Return it with its config."""
        group = self._fill_defaults(param_group, existing_groups)
        algorithm_class = resolve_algorithm(group, self._optimizer_class)
        initial_keys = explicit_keys | (param_group.keys() & algorithm_class.declaration.defaults)
        first_metadata = get_metadata(existing_groups, self._optimizer_class.algorithm)
        metadata = derive_group_metadata(first_metadata, algorithm_class.algorithm)
        metadata |= {INITIAL_KEYS: sorted(map(str, initial_keys))}
        group = self._apply_width_factors(group | {METADATA: metadata})
        config = self._parser.parse_new_group(group)
        check_groups_consistent([*map(self._parser.parse_group, existing_groups[:1]), config])
        known_keys = {*self._defaults, *self._parser.get_group_defaults(param_group)}
        _reject_misspelled_keys(param_group, known_keys)
        return group, config

    def _fill_defaults(
        self, param_group: ParamGroup, existing_groups: Sequence[ParamGroup]
    ) -> ParamGroup:
        """Return a copy of `param_group` with a value for every key."""
        algorithm_class = resolve_algorithm(param_group, self._optimizer_class)
        group = {**self._defaults, **self._parser.get_group_defaults(param_group)}
        if existing_groups:
            group |= {key: existing_groups[0][key] for key in STEP_KEYS}
        group |= param_group
        if group["lr"] is None:
            raise ValueError(
                f"{algorithm_class.algorithm} needs lr, as an argument or in every group"
            )
        if algorithm_class is not self._optimizer_class and group.get("weight_decay"):
            group["weight_decay"] = self._resolve_weight_decay(
                algorithm_class, group, "weight_decay" in param_group
            )
        if algorithm_class.implicit_average and not self._optimizer_class.implicit_average:
            raise ValueError(
                f"{algorithm_class.algorithm} needs its eval(), so it must be the optimizer itself"
            )
        # Only some schedulers apply timm's lr_scale. Resetting it keeps those from doing so twice.
        if "lr_scale" in group:
            scale = convert_to_float("lr_scale", group["lr_scale"])
            group |= {"lr_mult": _scale_value(group["lr_mult"], scale), "lr_scale": 1.0}
        if existing_groups and "param_names" in existing_groups[0]:
            group["params"] = self._add_param_names(group["params"], len(existing_groups))
        self._init_shared_state(group, param_group.keys(), existing_groups)
        return group

    def _init_shared_state(
        self, group: ParamGroup, explicit_keys: Set[str], existing_groups: Sequence[ParamGroup]
    ) -> None:
        """Set the rule's shared state in `group`, from an existing group of that rule if any."""
        algorithm_class = resolve_algorithm(group, self._optimizer_class)
        peers = (
            other
            for other in existing_groups
            if resolve_algorithm(other, self._optimizer_class) is algorithm_class
        )
        peer = next(peers, None)
        for key, state in algorithm_class.declaration.shared.items():
            initial_key = state.initial if isinstance(state.initial, str) else key
            if state.shared is True and peer:
                group |= {name: peer[name] for name in (key, initial_key) if name in peer}
            elif key not in explicit_keys:
                group[key] = group[initial_key]

    def split_by_width(self, group: ParamGroup) -> list[ParamGroup]:
        """Split `group` by the factors of `base_width`, if that option is set."""
        return (
            self.base_width.split_group(group, self._parser.module_ref())
            if self.base_width
            else [group]
        )

    def _apply_width_factors(self, group: ParamGroup) -> ParamGroup:
        """Return a complete group from `split_by_width`, scaled by the factors of `base_width`."""
        if not self.base_width:
            return group
        # Validate first, so that an error shows the unscaled value.
        self._parser.parse_new_group(group)
        algorithm_class = resolve_algorithm(group, self._optimizer_class)
        has_weight_decay = "weight_decay" in algorithm_class.declaration.hyperparameter_names
        is_decoupled = has_weight_decay and self._has_decoupled_decay(algorithm_class, group)
        return self.base_width.scale_group(group, algorithm_class, is_decay_decoupled=is_decoupled)

    def _resolve_weight_decay(
        self, algorithm_class: type[Algorithm], group: ParamGroup, is_explicit: bool
    ) -> Any:
        """Return `weight_decay` for a group whose algorithm differs from the optimizer's.

        The default is inherited only if both algorithms decouple the decay, or neither does.
        """
        if "weight_decay" not in algorithm_class.declaration.hyperparameter_names:
            if is_explicit:
                raise ValueError(f"{algorithm_class.algorithm} would ignore weight_decay: omit it")
            return 0.0
        if is_explicit:
            return group["weight_decay"]
        is_default_decoupled = self._has_decoupled_decay(self._optimizer_class, self._defaults)
        if is_default_decoupled == self._has_decoupled_decay(algorithm_class, group):
            return group["weight_decay"]
        return compute_defaults(algorithm_class, {"lr": group["lr"]})["weight_decay"]

    def _has_decoupled_decay(
        self, algorithm_class: type[Algorithm], values: Mapping[str, Any]
    ) -> bool:
        """Trace the rule with `values`, and return whether its weight decay is decoupled."""
        rule = algorithm_class.declaration
        rule_values = {key: values[key] for key in rule.parsers} | {"lr": 1.0, "lr_mult": 1.0}
        reader = GroupConfigReader(
            rule, rule_values | dict(rule.defaults), strict=False, synchronous=True
        )
        return compute_example_layout(
            reader.read({}).static, _EXAMPLE_SHAPE
        ).traced.has_decoupled_decay

    def _add_param_names(self, params: Any, group_index: int) -> list[Any]:
        """Name bare tensors from the module or by index, since torch needs all names or none."""
        module = self._parser.module_ref()
        param_list = list(params)
        if not all(isinstance(param, Tensor) for param in param_list):
            return param_list
        names = {id(param): name for name, param in module.named_parameters()} if module else {}
        return [
            (names.get(id(param), f"group_{group_index}.{index}"), param)
            for index, param in enumerate(param_list)
        ]


def _has_lr_and_factor(group: ParamGroup, key: str) -> bool:
    """Return whether a group that no schuss optimizer has used sets `lr` and a factor on it."""
    return METADATA not in group and group.get("lr") is not None and group.get(key) not in (None, 1)


def _drop_lr_mult(group: ParamGroup) -> ParamGroup:
    """Return `group` without an `lr_mult` that accompanies an explicit `lr`."""
    if not _has_lr_and_factor(group, "lr_mult"):
        return group
    return {key: value for key, value in group.items() if key != "lr_mult"}


def _infer_base_lr(groups: Sequence[ParamGroup]) -> float | None:
    """Return the common `lr / lr_scale`, if every group's `lr` already includes its `lr_scale`."""
    if not all("lr" in group and group.get("lr_scale") for group in groups):
        return None
    scales = [convert_to_float("lr_scale", group["lr_scale"]) for group in groups]
    base_lrs = [
        convert_to_float("lr", group["lr"]) / scale
        for group, scale in zip(groups, scales, strict=True)
    ]
    if len(set(scales)) > 1 and all(math.isclose(base_lr, base_lrs[0]) for base_lr in base_lrs):
        return base_lrs[0]
    return None


def check_shapes(group: ParamGroup, group_index: int, config: GroupConfig) -> None:
    """Raise if the rule rejects the shape of a parameter, so that the first step need not."""
    if not any(state.shape for state in config.static.rule.states.values()):
        return
    # The padding makes errors name the right group index.
    empty_groups: list[ParamGroup] = [{"params": []}] * group_index
    for parameter in collect_parameters([*empty_groups, group]):
        if not nn.parameter.is_lazy(parameter.tensor):
            with parameter.annotate_errors():
                compute_state_shapes(config.static, tuple(parameter.tensor.shape))


def _scale_value(value: Any, factor: float) -> Any:
    """Return `value * factor`. A string or None is kept, for validation to report."""
    return value if isinstance(value, str | None) else value * factor


def _reject_misspelled_keys(group: Mapping[Any, Any], known_keys: Iterable[str]) -> None:
    """Raise if an unknown key is within one edit of a known key. Other keys are the user's."""
    known_keys = {*known_keys, *STORED_KEYS, "params", ALGORITHM_KEY}
    for key in group.keys() - known_keys - _CONVENTIONAL_KEYS:
        similar_keys = [
            name for name in known_keys if len(name) > 1 and is_within_one_edit(str(key), name)
        ]
        if similar_keys:
            intended_key = "lr" if "lr" in similar_keys else min(similar_keys)
            raise ValueError(
                f"a group has the unknown key {key!r}; did you mean {intended_key!r}? If it is a "
                "custom key, rename it"
            )
