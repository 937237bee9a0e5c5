"""Parses a parameter group into static arguments, which select a program, and runtime scalars."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count
from operator import is_not
from typing import Any

from torch import Tensor

from schuss.backends.transfer import is_accelerator
from schuss.options import KEYS, OPTIONS, STEP_KEYS
from schuss.options.base import Option
from schuss.options.formats import Formats
from schuss.options.global_norm import GlobalNorm
from schuss.options.placement import GradDevice, StateDevice
from schuss.rules.declaration import Rule, State
from schuss.rules.hyperparameters import OutOfRangeError, is_sequence_like
from schuss.rules.tensor_hyperparameters import TensorHyperparameterValidator, find_scalar_tensors

_IMMUTABLE = (float, int, bool, str, type(None))
_UNSET = object()
_PARSERS = {name: key.parse for name, key in KEYS.items()}
_STATIC_KEYS = {name for name, key in KEYS.items() if key.is_static}
_AVERAGING_KEY = "ema_decay"  # A change in it may disable the EMA's default warm-up.


@dataclass(frozen=True)
class StaticConfig:
    """The part of a group that is fixed at trace time.

    In `arguments`, the type `float` marks a number that kernels read at run time.
    """

    rule: Rule
    arguments: tuple[tuple[str, Any], ...]
    state_names: tuple[str, ...]
    needs_step_count: bool
    options: tuple[Option, ...]  # the enabled ones
    tensor_scalar_names: frozenset[str]  # the scalars that kernels read from tensors

    def get_option[T: Option](self, option_class: type[T]) -> T | None:
        """Return the enabled option of `option_class`, or None."""
        return next((option for option in self.options if isinstance(option, option_class)), None)

    @cached_property
    def formats(self) -> Formats:
        return next(option for option in self.options if isinstance(option, Formats))

    @cached_property
    def state_device(self) -> str | None:
        return "cpu" if self.get_option(StateDevice) else None

    @cached_property
    def grad_device(self) -> str | None:
        return "cpu" if self.get_option(GradDevice) else None

    @cached_property
    def skips_nonfinite(self) -> bool:
        return any(
            isinstance(option, GlobalNorm) and option.skips_nonfinite for option in self.options
        )

    @cached_property
    def idle_state_keys(self) -> frozenset[str]:
        """The state keys, such as the EMA's, that are updated even without a gradient."""
        return frozenset().union(*(option.idle_state_keys for option in self.options))

    @cached_property
    def state_declarations(self) -> Mapping[str, State]:
        """The declarations of the states that the rule and the enabled options need."""
        option_states = {
            key: state for option in self.options for key, state in option.required_states.items()
        }
        return {key: self.rule.states[key] for key in self.state_names} | option_states

    def get_state_dtype(self, name: str) -> str | None:
        """Return the name of the format that is requested for the state `name`, if any."""
        owner = next((option for option in self.options if name in option.required_states), None)
        return owner.get_state_dtype(name) if owner else self.formats.state_dtype


@dataclass(eq=False, slots=True)  # Not frozen, which would make construction five times as slow.
class GroupConfig:
    """A group's validated values for one step. A changed group gets a new config.

    `scalars` has an entry for each number, with keys such as "betas[0]" for the items of a tuple.
    """

    values: dict[str, Any]
    scalars: dict[str, float]
    tensor_scalars: Mapping[str, Tensor]  # the scalars that kernels read from tensors
    static: StaticConfig
    capturable: bool
    int8_head_names: Set[str]  # the parameters that get int8 state in place of int4


class GroupConfigReader:
    """Parses one group into a `GroupConfig`, and on later calls only the values that changed.

    Args:
        rule: The group's rule.
        defaults: The values of keys that the group lacks.
        strict: If False, accept out-of-range values, which only a step must reject.
        synchronous: If True, validate a tensor on an accelerator at once, not some steps later.
        int8_head_names: The parameters that get int8 state in place of int4. The set is not
            copied, so the caller may update it.
    """

    def __init__(
        self,
        rule: Rule,
        defaults: Mapping[str, Any],
        *,
        strict: bool,
        synchronous: bool,
        int8_head_names: Set[str] = frozenset(),
    ) -> None:
        self.rule = rule
        self._strict = strict
        self._int8_head_names = int8_head_names
        self._parsers = {**_PARSERS, **rule.parsers}
        self._keys = list(self._parsers)
        self._defaults = [defaults.get(key, rule.defaults.get(key)) for key in self._parsers]
        self._last_raw_values: list[Any] = [_UNSET] * len(self._parsers)
        self._config: GroupConfig | None = None
        # All keys and values of the group in `_config`. The keys are None if a value is mutable.
        self._group_keys: list[str] | None = None
        self._group_values: list[Any] = []
        self._tensor_validator = TensorHyperparameterValidator(
            self._parse_value, synchronous=synchronous
        )
        initial_values = (state.initial for state in (*rule.states.values(), *rule.shared.values()))
        host_keys = {*rule.static_names, *rule.shared, *initial_values}  # read on the CPU
        self._dynamic_keys = self._parsers.keys() - rule.static_names - _STATIC_KEYS
        # The index in `_keys` of each key whose value is independent of other keys and groups.
        self._independent_indices = {
            key: self._keys.index(key)
            for key in self._dynamic_keys - {*STEP_KEYS, *rule.shared, _AVERAGING_KEY}
        }
        self._tensor_capable_keys = self._parsers.keys() - host_keys if strict else set()

    def set_default(self, key: str, value: Any) -> None:
        self._defaults[self._keys.index(key)] = value
        self._group_keys = None

    def try_update_floats(self, group: Mapping[str, Any]) -> GroupConfig | None:
        """Return the config of `group` if at most floats such as `lr` changed since the last read.

        Return None if `read` must handle the change, or raise the error. Only `read` handles a
        change from or to 0, which may switch an option.
        """
        previous = self._config
        if previous is None or list(group) != self._group_keys:
            return None
        group_values = list(group.values())
        changed_keys = list(compress(group, map(is_not, group_values, self._group_values)))
        if not changed_keys:
            return previous

        values = previous.values.copy()
        scalars = previous.scalars.copy()
        raw_values = self._last_raw_values
        try:
            for key in changed_keys:
                raw_value = group[key]
                if key not in self._independent_indices or type(raw_value) is not float:
                    return None
                raw_values[self._independent_indices[key]] = _UNSET  # `read` parses it again.
                old = values[key]
                values[key] = scalars[key] = new = self._parsers[key](key, raw_value)
                if not (type(old) is type(new) is float and old and new):
                    return None
            self.rule.check(values)
        except (TypeError, ValueError):
            return None
        self._config = GroupConfig(
            values, scalars, {}, previous.static, previous.capturable, self._int8_head_names
        )
        self._group_values = group_values
        return self._config

    def read(self, group: Mapping[str, Any]) -> GroupConfig:
        """Return the config of `group`, which is the previous object if no value has changed."""
        raw_values = list(map(group.get, self._keys, self._defaults))
        changed_indices = list(compress(count(), map(is_not, raw_values, self._last_raw_values)))
        config = self._config
        if config is None or changed_indices:
            config = self._config = self._parse_changes(raw_values, changed_indices)
        self._last_raw_values = raw_values
        has_mutable_value = any(raw_values[index] is _UNSET for index in changed_indices)
        self._group_keys = None if has_mutable_value else list(group)
        self._group_values = list(group.values())
        return config

    def _parse_changes(self, raw_values: list[Any], changed_indices: list[int]) -> GroupConfig:
        """Return a config with the changed `raw_values`. Mutable ones are set to `_UNSET`."""
        previous = self._config
        values = previous.values.copy() if previous else {}
        scalars = previous.scalars.copy() if previous else {}
        tensor_scalars: dict[str, Tensor] = {}
        may_change_program = False
        for index in changed_indices:
            key = self._keys[index]
            raw_value = raw_values[index]
            old = values.get(key)
            if _is_immutable(raw_value):
                new = self._parse_value(key, raw_value)
            else:
                raw_values[index] = _UNSET  # A mutable value is parsed again in every call.
                may_hold_tensors = key in self._tensor_capable_keys
                tensors = dict(find_scalar_tensors(key, raw_value)) if may_hold_tensors else {}
                new = self._tensor_validator.parse(key, raw_value, tensors)
                tensor_scalars |= tensors
            values[key] = new
            _flatten_scalars(key, new, scalars)
            may_change_program = may_change_program or self._may_change_program(key, old, new)
        if self._strict:
            self._check_rule_constraints(values)

        capturable = bool(values["capturable"])
        if tensor_scalars and not capturable:
            tensor_scalars = {
                name: tensor
                for name, tensor in tensor_scalars.items()
                if is_accelerator(tensor.device)
            }
        if (
            previous
            and not may_change_program
            and tensor_scalars.keys() == previous.tensor_scalars.keys()
        ):
            static = previous.static
        else:
            static = self._build_static_config(values, frozenset(tensor_scalars))
        return GroupConfig(
            values, scalars, tensor_scalars, static, capturable, self._int8_head_names
        )

    def _may_change_program(self, key: str, old: Any, new: Any) -> bool:
        """Return whether changing `key` from `old` to `new` can give another `StaticConfig`."""
        if bool(old) != bool(new):
            return True
        if key in self._dynamic_keys:
            return bool(_get_trace_signature(old) != _get_trace_signature(new))
        return bool(old != new)

    def _check_rule_constraints(self, values: Mapping[str, Any]) -> None:
        try:
            self.rule.check(values)
        except ValueError as error:
            raise OutOfRangeError(*error.args) from error

    def _parse_value(self, key: str, value: Any) -> Any:
        try:
            return self._parsers[key](key, value)
        except OutOfRangeError:
            if self._strict:
                raise
            return tuple(n and float(n) for n in value) if is_sequence_like(value) else float(value)

    def _build_static_config(
        self, values: Mapping[str, Any], tensor_scalar_names: frozenset[str]
    ) -> StaticConfig:
        rule = self.rule
        arguments = {
            key: None
            if key in rule.switches and not values[key]
            else _get_trace_signature(values[key])
            for key in rule.hyperparameter_names
        }
        arguments |= {
            key: _normalize_static_value(values[key]) for key in sorted(rule.static_names)
        }

        def is_enabled(state: State) -> bool:
            return all(values[key] for key in state.conditions)

        rule_counts_steps = rule.step_state is not None and is_enabled(rule.step_state)
        options = tuple(
            filter(None, (option_class.from_values(values, rule) for option_class in OPTIONS))
        )
        return StaticConfig(
            rule=rule,
            arguments=tuple(arguments.items()),
            state_names=tuple(key for key, state in rule.states.items() if is_enabled(state)),
            needs_step_count=rule_counts_steps
            or any(option.needs_step_count for option in options),
            options=options,
            tensor_scalar_names=tensor_scalar_names,
        )


def check_groups_consistent(configs: Sequence[GroupConfig]) -> None:
    """Raise if `configs` differ in a key that applies to the whole step, or in shared state."""
    if len(configs) < 2:
        return
    first_by_rule: dict[Rule, GroupConfig] = {}
    for config in configs:
        rule = config.static.rule
        for key in STEP_KEYS:
            if config.values[key] != configs[0].values[key]:
                values = {config.values[key], configs[0].values[key]}
                raise ValueError(
                    f"{key} concerns the whole step, so groups cannot differ in it: {values}"
                )
        for key, state in rule.shared.items():
            if state.shared is not True:
                continue
            if config.values[key] != first_by_rule.setdefault(rule, config).values[key]:
                raise ValueError(f"all groups share one {key}, so it cannot differ among them")


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))


def _get_trace_signature(value: Any) -> Any:
    """Return `value` with each float replaced by the type `float`, since traces ignore it."""
    if isinstance(value, tuple):
        return tuple(map(_get_trace_signature, value))
    return float if isinstance(value, float) else value


def _normalize_static_value(value: Any) -> Any:
    """Return `value` with integer-valued floats as ints, since a rule may use them as sizes."""
    if isinstance(value, tuple):
        return tuple(map(_normalize_static_value, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _flatten_scalars(key: str, value: Any, scalars: dict[str, float]) -> None:
    """Add each float in `value` to `scalars`, under a key such as "lr" or "betas[0]"."""
    if isinstance(value, float):
        scalars[key] = value
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            _flatten_scalars(f"{key}[{index}]", item, scalars)
