"""Validate a schedule's arguments, and convert them to built-in Python numbers."""

import math

from schuss._numbers import convert_to_float


def parse_float(name: str, value: object, *, low: float = 0.0, high: float = math.inf) -> float:
    """Return `value` as a finite float in [`low`, `high`]. `name` identifies it in errors."""
    number = convert_to_float(name, value)
    if not (math.isfinite(number) and low <= number <= high):
        if high != math.inf:
            requirement = f"from {low:g} to {high:g}"
        elif low != -math.inf:
            requirement = f"finite and at least {low:g}"
        else:
            requirement = "finite"
        raise ValueError(f"{name} must be {requirement}, not {value!r}")
    return number


def parse_positive_float(name: str, value: object, *, high: float = math.inf) -> float:
    """Return `value` as a finite float in (0, `high`]."""
    number = parse_float(name, value, high=high)
    if number == 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return number


def parse_int(name: str, value: object, *, low: float = 0) -> int:
    """Return `value` as an int. ``1e4`` is accepted, but a fraction such as ``0.1`` is not."""
    number = parse_float(name, value, low=low)
    if not number.is_integer():
        raise ValueError(f"{name} must be an integer, not {value!r}: round it with round()")
    return int(number)


def parse_increasing_steps(name: str, values: object) -> tuple[int, ...]:
    """Return `values` as a non-empty, strictly increasing tuple of positive steps."""
    if not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list of steps, not {values!r}")
    steps = tuple(parse_int(f"each of {name}", value, low=1) for value in values)
    if not steps or list(steps) != sorted(set(steps)):
        raise ValueError(f"{name} must be one or more steps in increasing order, not {list(steps)}")
    return steps
