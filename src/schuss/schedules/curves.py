"""The built-in schedules. Each maps ``t``, the number of finished steps, to a factor.

Warm-up is ``(t + 1) / warmup_steps``, so that even the first step updates the weights.
With ``warmup_start``, it is a line from that factor at step 0 to 1 at ``warmup_steps``, as in timm.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from schuss.schedules.checks import (
    parse_float,
    parse_increasing_steps,
    parse_int,
    parse_positive_float,
)

Schedule = Callable[[int], float]
"""Any function from the number of finished steps to a factor."""


@dataclass(frozen=True, repr=False)
class Curve:
    """A linear warm-up, then ``formula(t, **settings)``."""

    # LambdaLR puts a schedule's `__dict__` in its checkpoints, which must hold no functions.
    __slots__ = ("__dict__", "formula", "settings")

    formula: Callable[..., float]
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, step: int) -> float:
        if step < 0:
            raise ValueError(f"a schedule starts at step 0, but was asked for step {step}")
        settings = dict(self.settings)
        warmup_steps = settings.get("warmup_steps", 0)
        warmup_start = settings.pop("warmup_start", None)
        if step >= warmup_steps:
            return float(self.formula(step, **settings))
        if warmup_start is None:
            return float((step + 1) / warmup_steps)
        return float(warmup_start + (1 - warmup_start) * step / warmup_steps)

    def __repr__(self) -> str:
        arguments = ", ".join(
            f"{name}={value!r}" for name, value in self.settings if value or name == "warmup_start"
        )
        return f"{self.formula.__name__.lstrip('_')}({arguments})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Curve, (self.formula, self.settings)

    @property
    def total_steps(self) -> int | None:
        """The step after which the factor is constant, or None if the curve has no such setting."""
        settings = dict(self.settings)
        if "schedules" not in settings:
            return settings.get("total_steps")
        last_length = getattr(settings["schedules"][-1], "total_steps", None)
        return None if last_length is None else int(settings["boundaries"][-1] + last_length)


def constant(warmup_steps: int = 0, *, warmup_start: float | None = None) -> Schedule:
    """Warm up, then stay at 1.

    Args:
        warmup_steps: The number of linear warm-up steps.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> [constant(warmup_steps=4)(t) for t in range(5)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    return _build_curve(
        _constant, warmup_start, warmup_steps=parse_int("warmup_steps", warmup_steps)
    )


def inverse_sqrt(warmup_steps: int, *, warmup_start: float | None = None) -> Schedule:
    """Warm up, then decay as ``√(max(warmup_steps, 1) / (t + 1))``.

    Args:
        warmup_steps: The number of linear warm-up steps.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> inverse_sqrt(100)(399)
    0.5
    """
    return _build_curve(
        _inverse_sqrt, warmup_start, warmup_steps=parse_int("warmup_steps", warmup_steps)
    )


def cosine(
    total_steps: int,
    *,
    warmup_steps: int = 0,
    min_factor: float = 0.0,
    warmup_start: float | None = None,
) -> Schedule:
    """Warm up, then follow half a cosine wave down to `min_factor` at `total_steps`.

    Args:
        total_steps: The step at which the decay ends, including the warm-up.
        warmup_steps: The number of linear warm-up steps.
        min_factor: The lowest factor that the decay reaches.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> schedule = cosine(110, warmup_steps=10)
    >>> [schedule(t) for t in (0, 10, 60, 110)]
    [0.1, 1.0, 0.5, 0.0]
    """
    return _build_curve(
        _cosine, warmup_start, **_parse_decay_settings(total_steps, warmup_steps, min_factor)
    )


def linear(
    total_steps: int,
    *,
    warmup_steps: int = 0,
    min_factor: float = 0.0,
    warmup_start: float | None = None,
) -> Schedule:
    """Warm up, then decay linearly to `min_factor` at `total_steps`.

    Args:
        total_steps: The step at which the decay ends, including the warm-up.
        warmup_steps: The number of linear warm-up steps.
        min_factor: The lowest factor that the decay reaches.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> linear(100)(25)
    0.75
    """
    return _build_curve(
        _linear, warmup_start, **_parse_decay_settings(total_steps, warmup_steps, min_factor)
    )


def polynomial(
    total_steps: int,
    *,
    warmup_steps: int = 0,
    min_factor: float = 0.0,
    power: float = 2.0,
    warmup_start: float | None = None,
) -> Schedule:
    """Warm up, then decay as ``(1 - x) ** power``, where ``x`` runs from 0 to 1.

    Args:
        total_steps: The step at which the decay ends, including the warm-up.
        warmup_steps: The number of linear warm-up steps.
        min_factor: The lowest factor that the decay reaches.
        power: The exponent of the decay.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> polynomial(100, power=3)(50)
    0.125
    """
    settings = _parse_decay_settings(total_steps, warmup_steps, min_factor)
    return _build_curve(
        _polynomial, warmup_start, **settings, power=parse_positive_float("power", power)
    )


def wsd(
    total_steps: int,
    *,
    decay_steps: int,
    warmup_steps: int = 0,
    min_factor: float = 0.0,
    warmup_start: float | None = None,
) -> Schedule:
    """Warm-up, stable, decay: stay at 1 until the last `decay_steps`, then decay linearly.

    Args:
        total_steps: The step at which the decay ends, including the warm-up.
        decay_steps: The length of the final linear decay.
        warmup_steps: The number of linear warm-up steps.
        min_factor: The lowest factor that the decay reaches.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> [wsd(100, decay_steps=20)(t) for t in (0, 80, 90, 100)]
    [1.0, 1.0, 0.5, 0.0]
    """
    settings = _parse_decay_settings(total_steps, warmup_steps, min_factor)
    decay_steps = parse_int("decay_steps", decay_steps)
    if warmup_steps + decay_steps > total_steps:
        raise ValueError(
            f"warmup_steps ({warmup_steps}) and decay_steps ({decay_steps}) "
            f"do not fit in total_steps ({total_steps})"
        )
    return _build_curve(_wsd, warmup_start, **settings, decay_steps=decay_steps)


def exponential(
    gamma: float,
    *,
    decay_steps: int = 1,
    warmup_steps: int = 0,
    min_factor: float = 0.0,
    warmup_start: float | None = None,
) -> Schedule:
    """Warm up, then decay continuously by `gamma` per `decay_steps`, down to `min_factor`.

    Args:
        gamma: The multiplier per `decay_steps`, in (0, 1].
        decay_steps: The number of steps over which the factor is multiplied by `gamma`.
        warmup_steps: The number of linear warm-up steps.
        min_factor: The lowest factor that the decay reaches.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> exponential(0.5, decay_steps=1000)(2000)
    0.25
    """
    return _build_curve(
        _exponential,
        warmup_start,
        gamma=parse_positive_float("gamma", gamma, high=1),
        decay_steps=parse_int("decay_steps", decay_steps, low=1),
        warmup_steps=parse_int("warmup_steps", warmup_steps),
        min_factor=parse_float("min_factor", min_factor, high=1),
    )


def multistep(
    milestones: Iterable[int],
    *,
    gamma: float = 0.1,
    warmup_steps: int = 0,
    warmup_start: float | None = None,
) -> Schedule:
    """Warm up, then multiply by `gamma` at each milestone. Milestones count from step 0.

    Args:
        milestones: The steps at which the factor changes, in increasing order.
        gamma: The multiplier at each milestone.
        warmup_steps: The number of linear warm-up steps.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> [multistep([30, 60], gamma=0.5)(t) for t in (29, 30, 60)]
    [1.0, 0.5, 0.25]
    """
    steps = parse_increasing_steps("milestones", milestones)
    warmup_steps = parse_int("warmup_steps", warmup_steps)
    if warmup_steps > steps[0]:
        raise ValueError(
            f"warmup_steps ({warmup_steps}) must not exceed the first milestone ({steps[0]})"
        )
    gamma = parse_positive_float("gamma", gamma)
    return _build_curve(
        _multistep, warmup_start, milestones=steps, gamma=gamma, warmup_steps=warmup_steps
    )


def cosine_restarts(
    cycle_steps: int,
    *,
    cycle_mult: int = 1,
    warmup_steps: int = 0,
    min_factor: float = 0.0,
    warmup_start: float | None = None,
) -> Schedule:
    """Warm up once, then repeat a cosine decay, with cycles that grow by a factor of `cycle_mult`.

    This is SGDR (Loshchilov and Hutter, arXiv 1608.03983).

    Args:
        cycle_steps: The length of the first cycle.
        cycle_mult: The ratio of each cycle's length to that of the previous cycle.
        warmup_steps: The number of linear warm-up steps.
        min_factor: The lowest factor that the decay reaches.
        warmup_start: The factor at step 0. By default it is ``1 / warmup_steps``.

    >>> [cosine_restarts(10, cycle_mult=2)(t) for t in (0, 5, 10, 20, 30)]
    [1.0, 0.5, 1.0, 0.5, 1.0]
    """
    return _build_curve(
        _cosine_restarts,
        warmup_start,
        cycle_steps=parse_int("cycle_steps", cycle_steps, low=1),
        cycle_mult=parse_int("cycle_mult", cycle_mult, low=1),
        warmup_steps=parse_int("warmup_steps", warmup_steps),
        min_factor=parse_float("min_factor", min_factor, high=1),
    )


def join(schedules: Iterable[Schedule], boundaries: Iterable[int]) -> Schedule:
    """Run schedules in sequence. At each boundary, the next one starts from its step 0.

    Args:
        schedules: The schedules, in order.
        boundaries: The step at which each schedule after the first starts.

    >>> [join([constant(), linear(10)], [100])(t) for t in (99, 100, 105)]
    [1.0, 1.0, 0.5]
    """
    if not isinstance(schedules, Iterable):
        raise TypeError(f"schedules must be a list of schedules, not {schedules!r}")
    schedules = tuple(schedules)
    for schedule in schedules:
        check_schedule(schedule)
    steps = parse_increasing_steps("boundaries", boundaries)
    if len(steps) != len(schedules) - 1:
        raise ValueError(
            f"join needs one boundary between each pair of schedules, "
            f"but got {len(schedules)} schedules and {len(steps)} boundaries"
        )
    return _build_curve(_join, None, schedules=schedules, boundaries=steps)


def check_schedule(schedule: object) -> None:
    """Raise TypeError for a non-schedule, such as ``cosine`` instead of ``cosine(1000)``."""
    if isinstance(schedule, FunctionType) and schedule.__module__ == __name__:
        name = schedule.__name__
        raise TypeError(f"{name} builds a schedule: pass {name}(...), not {name} itself")
    if not callable(schedule):
        raise TypeError(
            "schedule must be a function from step to factor, "
            f"such as schuss.schedules.cosine(1000), not {schedule!r}"
        )


def _build_curve(
    formula: Callable[..., float], warmup_start: float | None, **settings: Any
) -> Curve:
    if warmup_start is not None:
        settings["warmup_start"] = parse_float("warmup_start", warmup_start, high=1)
    return Curve(formula, tuple(settings.items()))


def _parse_decay_settings(
    total_steps: int, warmup_steps: int, min_factor: float
) -> dict[str, float]:
    """Validate the arguments that all finite decays share."""
    total_steps = parse_int("total_steps", total_steps, low=1)
    warmup_steps = parse_int("warmup_steps", warmup_steps)
    if warmup_steps > total_steps:
        raise ValueError(
            f"warmup_steps ({warmup_steps}) must not exceed total_steps ({total_steps})"
        )
    min_factor = parse_float("min_factor", min_factor, high=1)
    return {"total_steps": total_steps, "warmup_steps": warmup_steps, "min_factor": min_factor}


def _compute_progress(t: int, start: int, end: int) -> float:
    """Return the fraction of [`start`, `end`] that precedes `t`, clamped to [0, 1]."""
    if t >= end:
        return 1.0
    return 0.0 if t <= start else (t - start) / (end - start)


# The formulas after warm-up. Pickles refer to them by name, so they cannot be renamed.


def _constant(t: int, warmup_steps: int) -> float:
    return 1.0


def _inverse_sqrt(t: int, warmup_steps: int) -> float:
    return math.sqrt(max(warmup_steps, 1) / (t + 1))


def _cosine(t: int, total_steps: int, warmup_steps: int, min_factor: float) -> float:
    progress = _compute_progress(t, warmup_steps, total_steps)
    return min_factor + (1 - min_factor) * (1 + math.cos(math.pi * progress)) / 2


def _linear(t: int, total_steps: int, warmup_steps: int, min_factor: float) -> float:
    return _polynomial(t, total_steps, warmup_steps, min_factor, power=1)


def _polynomial(
    t: int, total_steps: int, warmup_steps: int, min_factor: float, power: float
) -> float:
    progress = _compute_progress(t, warmup_steps, total_steps)
    return min_factor + (1 - min_factor) * math.pow(1 - progress, power)


def _wsd(t: int, total_steps: int, warmup_steps: int, min_factor: float, decay_steps: int) -> float:
    return _linear(t, total_steps, total_steps - decay_steps, min_factor)


def _exponential(
    t: int, gamma: float, decay_steps: int, warmup_steps: int, min_factor: float
) -> float:
    return max(min_factor, math.pow(gamma, (t - warmup_steps) / decay_steps))


def _multistep(t: int, milestones: tuple[int, ...], gamma: float, warmup_steps: int) -> float:
    return gamma ** bisect_right(milestones, t)


def _cosine_restarts(
    t: int, cycle_steps: int, cycle_mult: int, warmup_steps: int, min_factor: float
) -> float:
    t -= warmup_steps
    while cycle_mult > 1 and t >= cycle_steps:
        t -= cycle_steps
        cycle_steps *= cycle_mult
    return _cosine(t % cycle_steps, cycle_steps, 0, min_factor)


def _join(t: int, schedules: tuple[Schedule, ...], boundaries: tuple[int, ...]) -> float:
    index = bisect_right(boundaries, t)
    return schedules[index](t - (0, *boundaries)[index])
