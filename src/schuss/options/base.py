"""The base class of options. An option has group keys, state, and operations around the rule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch

from schuss.compiler.axis_mapping import ALL_DIMS, FIRST_DIM
from schuss.compiler.graph import Graph
from schuss.compiler.program import Axes
from schuss.compiler.tracing import TensorProxy
from schuss.rules.declaration import Rule, State
from schuss.rules.hyperparameters import Parser
from schuss.state.formats import StorageFormat
from schuss.state.noise import generate_noise

GroupValues = Mapping[str, Any]
"""The validated values of a parameter group."""


@dataclass(frozen=True)
class OptionKeySpec:
    """The specification of one key of an option. A value of None means that it was not given.

    | Scope       | Where the value is stored                                                   |
    |-------------|-----------------------------------------------------------------------------|
    | "group"     | In `defaults` and in each group, and so in checkpoints                      |
    | "step"      | As for "group", and all groups must have the same value                     |
    | "process"   | In the optimizer only. It is not in `defaults`, and a load does not set it  |
    | "algorithm" | In the groups, if the algorithm's constructor or the user sets it           |
    """

    parse: Parser
    scope: Literal["group", "step", "process", "algorithm"] = "group"
    changes_rule: bool = False  # It changes the update rule, so another library must not ignore it.
    is_decay: bool = False  # It is 0 in a module's groups without weight decay.
    is_static: bool = False  # Its value may select a program, although it is a number.


@dataclass
class TraceContext:
    """The traced values of one tensor's step, which each option reads and modifies."""

    graph: Graph
    rule: Rule
    tensor_scalar_names: frozenset[str]  # The names of the tensor-valued hyperparameters.
    formats: Mapping[str, StorageFormat]
    custom_state_axes: Mapping[str, Axes]  # For each state whose shape differs from the weight's.
    inputs: Mapping[str, Any]  # The weight, the gradient and the state, as loaded.
    step_count: TensorProxy
    grad: Any
    weight: Any
    delta: Any = None
    decay: Any = None
    new_state: dict[str, Any] = field(default_factory=dict)  # The state to store.
    # The name of each value that must be finite, and of the option that a warning should mention.
    finite_checks: dict[str, str | None] = field(default_factory=dict)
    global_predicate: int | None = None  # The node of the predicate that is common to all tensors.

    def load_hyperparameter(self, name: str) -> Any:
        """Return the hyperparameter `name` as a traced scalar."""
        kind = "device_scalar" if name in self.tensor_scalar_names else "host_scalar"
        return TensorProxy.create_leaf(self.graph, kind, name)

    def load_predicate(self, predicate: int | None) -> Any:
        """Return the node `predicate` as a traced boolean. None means True."""
        if predicate is None:
            predicate = self.graph.add_constant(True, torch.bool)
        return TensorProxy(self.graph, predicate)

    def require_finite(self, norm: Any, key: str | None) -> None:
        """Skip all stores unless `norm` is finite. The warning of a skip names the option `key`."""
        graph = self.graph
        is_finite = norm < math.inf
        if graph.predicate is not None:
            is_finite = self.load_predicate(graph.predicate) & is_finite
        graph.predicate = is_finite.index
        self.finite_checks[graph.nodes[norm.index].name] = key

    def skip_unless_finite(self, number: Any) -> None:
        """Skip the step of every tensor unless `number`, which they all share, is finite."""
        self.require_finite(number, None)
        self.global_predicate = self.graph.predicate

    def store_tensor(self, name: str, value: TensorProxy, time: TensorProxy) -> None:
        """Store `value` in the format of `name`. `time` seeds the rounding noise of this step."""
        axes = self.custom_state_axes.get(name, ALL_DIMS)
        self.formats[name].store(self.graph, name, value, partial(generate_noise, time, name), axes)


@dataclass(frozen=True)
class Option:
    """An enabled option. The dataclass fields of a subclass select the compiled program.

    Numeric values are not fields, and are read with `TraceContext.load_hyperparameter`. The tracer
    calls each hook below on every enabled option, in the order of `OPTIONS`.
    """

    keys: ClassVar[Mapping[str, OptionKeySpec]]
    states: ClassVar[Mapping[str, State]] = {}
    reduces_slices: ClassVar[bool] = False  # Whether it reduces over each slice `w[i]`.
    needs_step_count: ClassVar[bool] = (
        False  # Whether it needs a step count, even if the rule has none.
    )
    idle_state_keys: ClassVar[frozenset[str]] = (
        frozenset()
    )  # The state keys that `when_idle` updates.

    @classmethod
    def from_values(cls, values: GroupValues, rule: Rule) -> Self | None:
        """Return the option, or None if it is disabled: by default, if its first key is falsy."""
        return cls() if values[next(iter(cls.keys))] else None

    @property
    def required_states(self) -> Mapping[str, State]:
        """The subset of `states` that this configuration needs."""
        return self.states

    def get_state_dtype(self, name: str) -> str | None:
        """Return the storage dtype of the weight-shaped state `name`, or None if it is exact."""
        return None

    def check_weight(self, dtype: torch.dtype) -> None:
        """Raise if the option does not support weights of this dtype."""

    def before_rule(self, step: TraceContext) -> None:
        """Change `step.grad`."""

    def after_rule(self, step: TraceContext) -> None:
        """Change `step.delta` or `step.decay`."""

    def after_update(self, step: TraceContext) -> None:
        """Change `step.weight`, or update state from it."""

    def after_stores(self, step: TraceContext) -> None:
        """Add measurements, or a branch of the graph."""

    def when_idle(self, step: TraceContext) -> None:
        """Add the branches for a weight that has no gradient."""


def compute_clip_coefficient(norm: Any, max_norm: Any) -> Any:
    """Return the coefficient that clips `norm` to `max_norm`. A `max_norm` of 0 disables it."""
    return torch.where((norm > max_norm) & (max_norm > 0), max_norm / norm, 1.0)


def compute_slice_norms(x: Any) -> Any:
    """Return the L2 norm of each slice `x[i]`. A vector is one slice."""
    reduced_axes = x.graph.axis_mapping.broadcast_axes(FIRST_DIM) if x.graph.ndim >= 2 else 0
    return x.reduce("norm", reduced_axes)
