"""The declaration of an update rule: its function, its state and its return value."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal, Self

from torch import Tensor

from schuss._signatures import get_signature
from schuss.compiler.program import Shape
from schuss.rules.hyperparameters import (
    Limit,
    Parser,
    make_integer_parser,
    make_limit_parser,
    make_number_parser,
    parse_bool,
    parse_unconstrained,
)
from schuss.state.keys import STEP, WEIGHT, get_reserved_names

_DEFAULT_LIMITS = dict.fromkeys(("lr", "weight_decay", "momentum"), "[0, inf)")
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True, kw_only=True)
class State:
    """Declares state that persists between steps: by default, a tensor of the weight's shape.

    A function in any field takes a shape, and then any hyperparameters by name.

    Args:
        initial: The initial value, the name of the hyperparameter that holds it, or a function
            from the state's shape to a tensor. With "weight", the state starts as a copy of the
            weight, and is stored at the weight's precision regardless of `state_dtype`.
        nonnegative: Whether the state is never below zero, which lets quantized formats use the
            sign bit for more range.
        when: The name of a hyperparameter, or several names. While any of them is 0, False or
            None, the state is not allocated and the rule receives None for it.
        shape: A function from the weight's shape to the state's, or to None for no state. With
            `()`, the state is one real scalar per weight tensor.
        exact: Whether the state is stored in the compute dtype regardless of `state_dtype`, or a
            function of the weight's shape that decides this. State with a `shape` always is.
        min_bits: With 8, the state uses int8 under `state_dtype="int4"`. That suits state that
            changes by less than 1% per step, or whose small values matter. With 16, it uses
            bfloat16 under "int8" and "int4".
        former_bits: The value of `min_bits` before you raised it or set `exact`, so that the
            distributed checkpoints from that time still load.
        relative_to: The name of a non-negative state, such as the second moment for a first
            moment. In 4 bits, this state is stored divided by the square root of that one, so that
            an element with small gradients keeps its momentum in a block with large ones.
        shared: With True, the state is one scalar for the whole optimizer, and with "group" one
            per parameter group. It appears in `param_groups` under its name.

    >>> rows = schuss.State(shape=lambda shape: (*shape[:-1], 1), nonnegative=True)
    """

    initial: float | str | Callable[..., Tensor] = 0.0
    nonnegative: bool = False
    when: str | tuple[str, ...] | None = None
    shape: Callable[..., Iterable[int] | None] | tuple[()] | None = None
    exact: bool | Callable[..., bool] = False
    min_bits: Literal[4, 8, 16] = 4
    former_bits: Literal[4, 8] | None = None
    relative_to: str | None = None
    shared: bool | Literal["group"] = False

    @property
    def conditions(self) -> tuple[str, ...]:
        """The names in `when`."""
        return (self.when,) if isinstance(self.when, str) else self.when or ()

    @property
    def functions(self) -> list[Callable[..., Any]]:
        """The values of the fields that are functions."""
        return [field for field in (self.initial, self.shape, self.exact) if callable(field)]


def _get_required_hyperparameters(function: Callable[..., object]) -> list[str]:
    """Return the names of the parameters without defaults that a state's function takes."""
    parameters = list(get_signature(function).parameters.values())[1:]  # The first is the shape.
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind not in _VARIADIC_KINDS and parameter.default is Parameter.empty
    ]


def evaluate_state_field(field: Any, shape: Shape, hyperparameters: Mapping[str, Any]) -> Any:
    """Return the value of a field of `State`, calling it if it is a function."""
    if not callable(field):
        return field
    keys = _get_required_hyperparameters(field)
    return field(shape, **{key: hyperparameters[key] for key in keys})


class Update:
    """The return value of a rule. The weight becomes `w * (1 - decay) - delta`.

    Args:
        delta: The step, including the learning rate.
        decay: The fraction of the weight that decoupled weight decay removes, usually
            `lr * weight_decay`. It is separate so that `cautious` does not mask it.
        **state: The new value of each state, by name.
    """

    def __init__(
        self, delta: Tensor, *, decay: Tensor | float | None = None, **state: Tensor | None
    ) -> None:
        self.delta = delta
        self.decay = decay
        self.state = state


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """The validated declaration of an optimizer class's algorithm.

    Attributes:
        name: The name of the algorithm.
        function: The class's `rule`.
        parameter_names: The parameters of `function` after the weight and the gradient.
        states: The per-weight states, without `step`.
        shared: The states that all weights of the optimizer or of a group share.
        step_state: The declaration of `step`, if the rule has one.
        hyperparameter_names: The hyperparameters that `function` takes.
        defaults: The defaults in the signature of `function`. Groups may omit these keys.
        static_names: The hyperparameters that the functions of the states take.
        parsers: A parser for every group key that the declaration mentions.
        switches: The hyperparameters that `function` receives as None when they are zero.
        lazy: Whether a sparse gradient updates only the entries that it contains.
        check: Validates the combination of values in a group.
    """

    name: str
    function: Callable[..., Update]
    parameter_names: tuple[str, ...]
    states: Mapping[str, State]
    shared: Mapping[str, State]
    step_state: State | None
    hyperparameter_names: tuple[str, ...]
    defaults: Mapping[str, Any]
    static_names: frozenset[str]
    parsers: Mapping[str, Parser]
    switches: frozenset[str]
    lazy: bool
    check: Callable[[Mapping[str, Any]], None]

    @classmethod
    def from_declaration(
        cls,
        *,
        name: str,
        function: Callable[..., Update],
        states: Mapping[str, State],
        limits: Mapping[str, Limit],
        switches: Iterable[str],
        integers: Iterable[str],
        lazy: bool,
        check: Callable[[Mapping[str, Any]], None],
        reserved: Collection[str],
    ) -> Self:
        """Validate an optimizer class's attributes. No state may have a name in `reserved`."""
        parameters = list(get_signature(function).parameters.values())
        parameter_names = tuple(parameter.name for parameter in parameters[2:])
        is_variadic = any(parameter.kind in _VARIADIC_KINDS for parameter in parameters)
        if is_variadic or "lr" not in parameter_names or parameters[0].name == "self":
            raise TypeError(
                f"{name}.rule must be a static method that takes the weight, the gradient, and "
                f"then its state and hyperparameters by name, including lr, but it takes "
                f"({', '.join(parameter.name for parameter in parameters)})"
            )
        reserved_names = get_reserved_names(states, reserved)
        for key, state in states.items():
            _validate_state(name, key, state, reserved_names, is_parameter=key in parameter_names)
        for key, state in states.items():
            if state.relative_to is not None:
                _validate_relative_to(name, key, states)

        hyperparameter_names = tuple(
            key for key in parameter_names if key not in states and key != STEP
        )
        defaults = {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.name in hyperparameter_names and parameter.default is not Parameter.empty
        }
        static_names = frozenset(
            key
            for state in states.values()
            for state_function in state.functions
            for key in _get_required_hyperparameters(state_function)
        )
        parsers = _infer_parsers(parameters, states, hyperparameter_names, static_names)
        parsers |= {key: make_limit_parser(limit) for key, limit in limits.items()}
        parsers |= {
            key: make_integer_parser(parsers.get(key, parse_unconstrained)) for key in integers
        }
        return cls(
            name=name,
            function=function,
            parameter_names=parameter_names,
            states={
                key: state for key, state in states.items() if not state.shared and key != STEP
            },
            shared={key: state for key, state in states.items() if state.shared},
            step_state=states.get(STEP, State() if STEP in parameter_names else None),
            hyperparameter_names=hyperparameter_names,
            defaults=defaults,
            static_names=static_names,
            parsers=parsers,
            switches=frozenset(switches),
            lazy=lazy,
            check=check,
        )


def _infer_parsers(
    parameters: Iterable[Parameter],
    states: Mapping[str, State],
    hyperparameter_names: Collection[str],
    static_names: Collection[str],
) -> dict[str, Parser]:
    """Return a parser for each group key that a rule mentions, for use where it has no limit."""
    references = [key for state in states.values() for key in (*state.conditions, state.initial)]
    keys = [
        key
        for key in (*hyperparameter_names, *references)
        if isinstance(key, str) and key != WEIGHT
    ]
    parsers: dict[str, Parser] = dict.fromkeys([*keys, *sorted(static_names)], parse_unconstrained)
    for key, state in states.items():
        if state.shared:
            parsers[key] = parse_bool if type(state.initial) is bool else make_number_parser()
    for key, interval in _DEFAULT_LIMITS.items():
        if key in hyperparameter_names:
            parsers[key] = make_number_parser(interval)
    for parameter in parameters:
        if parameter.annotation in (bool, "bool"):
            parsers[parameter.name] = parse_bool
    return parsers


def _validate_relative_to(rule_name: str, key: str, states: Mapping[str, State]) -> None:
    """Raise unless the state `key` can be stored relative to the state that it names."""
    state = states[key]
    label = f"{rule_name}.states[{key!r}]"
    if state.nonnegative or state.shared or state.shape is not None or state.initial == WEIGHT:
        raise TypeError(
            f"{label} has relative_to, so it must be signed and have the weight's shape: remove "
            "`nonnegative`, `shape`, `shared` and initial='weight', or remove relative_to"
        )
    reference = states.get(state.relative_to) if isinstance(state.relative_to, str) else None
    if (
        not reference
        or not reference.nonnegative
        or reference.shared
        or reference.when
        or reference.shape is not None
    ):
        raise TypeError(
            f"{label}: relative_to must name a non-negative state without `shape`, "
            f"`when` or `shared`, but is {state.relative_to!r}"
        )


def _validate_state(
    rule_name: str, key: str, state: object, reserved_names: set[str], *, is_parameter: bool
) -> None:
    """Raise if the declaration of the state `key` is invalid, or the rule does not take it."""
    label = f"{rule_name}.states[{key!r}]"
    if not isinstance(state, State):
        raise TypeError(f"{label} must be a schuss.State, not {state!r}")
    if key in reserved_names or (key == STEP and state != State(when=state.when)):
        raise TypeError(f"{rule_name} cannot name a state tensor {key!r}: the name is reserved")
    if state.min_bits not in (4, 8, 16):
        raise TypeError(f"{label}: min_bits must be 4, 8 or 16, not {state.min_bits!r}")
    valid_former_bits = [8] if state.exact else [bits for bits in (4, 8) if bits < state.min_bits]
    if state.former_bits not in (None, *valid_former_bits):
        raise TypeError(
            f"{label}: former_bits must be 8 with `exact`, or else 4 or 8 and below "
            f"min_bits={state.min_bits}, but is {state.former_bits!r}"
        )
    if state.shared not in (False, True, "group"):
        raise TypeError(f"{label}: shared must be True, False or 'group', not {state.shared!r}")
    is_per_weight = state.functions or state.shape == () or state.when or state.initial == WEIGHT
    if state.shared and is_per_weight:
        raise TypeError(
            f"{label} is shared, so it is a scalar that always exists: it cannot "
            "have `shape` or `when`, and `initial` must be a number or a hyperparameter's name"
        )
    if state.shape not in (None, ()) and not callable(state.shape):
        raise TypeError(
            f"{label}: shape must be () or a function of the weight's shape, not {state.shape!r}"
        )
    if not (is_parameter or state.shared or key == STEP):
        raise TypeError(
            f"{rule_name}.states has {key!r}, but its rule does not take it. Add a parameter "
            f"{key} to the rule, or remove the state"
        )
