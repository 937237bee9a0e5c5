"""`ema_decay` and the related options: an exponential moving average (EMA) of the weights.

The formulas accept both traced values and tensors, so they also average a module's buffers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from schuss.options.base import GroupValues, Option, OptionKeySpec, TraceContext
from schuss.options.formats import check_complex_format
from schuss.rules.declaration import Rule, State
from schuss.rules.hyperparameters import (
    make_choice_parser,
    make_number_parser,
    make_optional_parser,
    parse_bool,
)
from schuss.state.formats import FLOAT_FORMATS
from schuss.state.keys import EMA, EMA_STEPS, STEP, WEIGHT, get_storage_keys

ScalarGetter = Callable[[str], Any]
"""Returns the value of a hyperparameter, given its name."""
LARGEST_COUNT = 2**23  # float32 can still increment this count.
_COUNT_WRAP_DISTANCE = 2**21  # Exceeds the largest `ema_every`.


def _parse_period(key: str, value: Any) -> float:
    steps: float = make_number_parser("[1, 1e6]")(key, value)
    if steps % 1 > 0:
        raise ValueError(f"{key} must be a whole number of steps, but is {steps}")
    return steps


@dataclass(frozen=True)
class Averaging(Option):
    """Updates the EMA of each weight, also in steps in which the weight has no gradient."""

    has_warmup: bool
    is_periodic: bool  # Whether `ema_every` exceeds 1.
    dtype: str | None

    keys = {
        "ema_decay": OptionKeySpec(make_optional_parser(make_number_parser("[0, 1]"))),
        "ema_warmup": OptionKeySpec(make_optional_parser(parse_bool)),
        "ema_every": OptionKeySpec(make_optional_parser(_parse_period), is_static=True),
        "ema_buffers": OptionKeySpec(make_optional_parser(parse_bool), "process"),
        "ema_dtype": OptionKeySpec(
            make_optional_parser(make_choice_parser(*FLOAT_FORMATS, "int8")), "process"
        ),
    }
    states = {EMA: State(initial=WEIGHT), EMA_STEPS: State(initial=STEP, shape=())}
    idle_state_keys = get_storage_keys(EMA)

    @classmethod
    def from_values(cls, values: GroupValues, rule: Rule) -> Self | None:
        if values["ema_decay"] is None:
            return None
        is_periodic = values["ema_every"] not in (None, 1)
        return cls(values["ema_warmup"] is not False, is_periodic, values["ema_dtype"])

    @property
    def has_step_count(self) -> bool:
        """Whether `ema_steps` is kept: for the warm-up, the period, or to seed rounding noise."""
        return self.has_warmup or self.is_periodic or self.dtype not in (None, "float32")

    @property
    def required_states(self) -> Mapping[str, State]:
        average = {EMA: State(initial=WEIGHT, exact=self.dtype is None)}
        return {**self.states, **average} if self.has_step_count else average

    def get_state_dtype(self, name: str) -> str | None:
        return self.dtype

    def check_weight(self, dtype: torch.dtype) -> None:
        check_complex_format(dtype, "ema_dtype", self.dtype)

    def after_update(self, step: TraceContext) -> None:
        step.new_state |= self._compute_new_state(step, step.weight)

    def after_stores(self, step: TraceContext) -> None:
        if self.is_periodic:
            self._store_periodic_average(step, step.graph.predicate, step.step_count, idle=False)

    def when_idle(self, step: TraceContext) -> None:
        with step.graph.branch(step.global_predicate, idle=True):
            new_state = self._compute_new_state(step, step.inputs[WEIGHT])
            for name, value in new_state.items():
                step.store_tensor(
                    name,
                    value,
                    _compute_idle_noise_step(new_state.get(EMA_STEPS, step.step_count)),
                )
        if self.is_periodic:
            self._store_periodic_average(
                step,
                step.global_predicate,
                _compute_idle_noise_step(step.inputs[EMA_STEPS]),
                idle=True,
            )

    def _compute_new_state(self, step: TraceContext, weight: Any) -> dict[str, Any]:
        """Return the state that changes in every step: the count, and a non-periodic average."""
        new_state = {}
        if self.has_step_count:
            count = step.inputs[EMA_STEPS]
            new_state[EMA_STEPS] = self.increment_count(count, step.load_hyperparameter)
        if not self.is_periodic:
            new_state[EMA] = self.update_average(
                step.inputs[EMA], weight, new_state.get(EMA_STEPS), step.load_hyperparameter
            )
        return new_state

    def _store_periodic_average(
        self, step: TraceContext, predicate: int | None, noise_step: Any, *, idle: bool
    ) -> None:
        """Update the average in every `ema_every`-th step. The branch reads the stored values."""
        average, weight, count = (step.inputs[name] for name in (EMA, WEIGHT, EMA_STEPS))
        should_update = step.load_predicate(predicate) & self.is_update_step(
            count, step.load_hyperparameter
        )
        with step.graph.branch(should_update.index, idle=idle):
            step.store_tensor(
                EMA,
                self.update_average(average, weight, count, step.load_hyperparameter),
                noise_step,
            )

    def increment_count(self, steps: Any, get_scalar: ScalarGetter) -> Any:
        """Return `steps + 1`, wrapped by a multiple of the period once it reaches the limit."""
        wrap_distance = _COUNT_WRAP_DISTANCE - _COUNT_WRAP_DISTANCE % self._get_period(get_scalar)
        return torch.where(steps < LARGEST_COUNT, steps + 1, steps + 1 - wrap_distance)

    def is_update_step(self, count: Any, get_scalar: ScalarGetter) -> Any:
        """Return whether the average is updated in step number `count`."""
        return count % self._get_period(get_scalar) == 0

    def update_average(self, average: Any, value: Any, count: Any, get_scalar: ScalarGetter) -> Any:
        """Return the new average. A constant infinite value, as in a mask, does not become NaN."""
        return average.where(
            average == value, average.lerp(value, self._compute_lerp_weight(count, get_scalar))
        )

    def _compute_lerp_weight(self, count: Any, get_scalar: ScalarGetter) -> Any:
        """Return `1 - decay`, adjusted for the warm-up and the period."""
        decay = get_scalar("ema_decay")
        if self.has_warmup:
            decay = ((1 + count) / (10 + count)).clamp(max=decay)
        return 1 - (decay ** self._get_period(get_scalar) if self.is_periodic else decay)

    def _get_period(self, get_scalar: ScalarGetter) -> Any:
        return get_scalar("ema_every") if self.is_periodic else 1


def _compute_idle_noise_step(count: Any) -> Any:
    """Return a step number for rounding noise that no step with a gradient uses."""
    return 2 * LARGEST_COUNT - count
