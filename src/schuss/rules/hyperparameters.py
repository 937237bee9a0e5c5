"""Parsers that validate and normalize the values of a parameter group."""

import numbers
import re
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import numpy as np

from schuss._numbers import convert_to_float, reject_numeric_string
from schuss._values import format_suggestion
from schuss.rules.tensor_hyperparameters import DEVICE_PLACEHOLDER

Limit = str | tuple[str, ...] | Set[str | None]
"""An interval such as "[0, 1)" or "[0, 1) or None", a tuple of intervals, or a set of choices."""
Parser = Callable[[str, Any], Any]
"""Converts a key's value to a built-in float, bool, str, None or a tuple of them, or raises."""

_INTERVAL_PATTERN = re.compile(r"([\[(])([^,]+),([^,]+)([\])])")


class OutOfRangeError(ValueError):
    """A value, or a combination of values, that a checkpoint may contain but no step may use."""


def make_number_parser(interval: str = "(-inf, inf)") -> Parser:
    """Return a parser for a float, int, NumPy scalar or tensor in an interval such as "[0, 1)"."""
    match = _INTERVAL_PATTERN.fullmatch(interval)
    if match is None:
        raise ValueError(f"a limit must be an interval such as '[0, 1)', but is {interval!r}")
    lower_bound = float(match[2])
    upper_bound = float(match[3])
    inclusive_bounds = set()
    if match[1] == "[":
        inclusive_bounds.add(lower_bound)
    if match[4] == "]":
        inclusive_bounds.add(upper_bound)

    def parse_number(key: str, value: object) -> float:
        if value is DEVICE_PLACEHOLDER:
            return DEVICE_PLACEHOLDER
        result = value if type(value) is float else convert_to_float(key, value)
        if key == "lr" and -1e-12 < result < 0:
            return 0.0  # torch's LinearLR ends a rounding error below zero.
        if not (lower_bound < result < upper_bound or result in inclusive_bounds):
            raise OutOfRangeError(f"{key} must be in {interval}, but is {result}")
        return result

    return parse_number


def _make_tuple_parser(*parsers: Parser) -> Parser:
    """Return a parser for an iterable that has one item for each of `parsers`."""

    def parse_tuple(key: str, value: object) -> tuple[Any, ...]:
        is_scalar = isinstance(value, str) or getattr(value, "ndim", 1) == 0
        if is_scalar or not isinstance(value, Iterable):
            raise TypeError(f"{key} must be {len(parsers)} numbers, but is {value!r}")
        items = tuple(value)
        if len(items) != len(parsers):
            raise ValueError(f"{key} must be {len(parsers)} numbers, but is {value!r}")
        return tuple(parser(f"{key}[{i}]", items[i]) for i, parser in enumerate(parsers))

    return parse_tuple


def parse_bool(key: str, value: object) -> bool:
    """Parse a bool, or the integer 0 or 1."""
    if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{key} must be True or False, but is {value!r}")


def make_integer_parser(parser: Parser) -> Parser:
    """Restrict `parser` to integers, which are constants of the trace: a new value retraces."""

    def parse_integer(key: str, value: object) -> int | None:
        result = parser(key, value)
        if result is None:
            return None
        if not (isinstance(result, float) and result.is_integer()):
            raise TypeError(f"{key} must be a whole number, but is {value!r}")
        return int(result)

    return parse_integer


def make_optional_parser(parser: Parser) -> Parser:
    """Extend `parser` to accept None."""
    return lambda key, value: None if value is None else parser(key, value)


def make_zero_as_none_parser(parser: Parser) -> Parser:
    """Extend `parser` to map None and 0 to None, since configuration files disable with 0."""
    return lambda key, value: None if value is None or _is_zero(key, value) else parser(key, value)


def _is_zero(key: str, value: object) -> bool:
    return value is not DEVICE_PLACEHOLDER and convert_to_float(key, value) == 0


def make_choice_parser(*names: str) -> Parser:
    """Return a parser for one of `names`. A `torch.dtype` is converted to its name."""

    def parse_choice(key: str, value: object) -> str:
        name = str(value).removeprefix("torch.")
        if name not in names:
            choices = ", ".join(map(repr, names))
            raise ValueError(
                f"{key} must be one of {choices}, not {value!r}{format_suggestion(name, names)}"
            )
        return name

    return parse_choice


def is_sequence_like(value: Any) -> bool:
    """Return whether `value` is a sequence, or an array or tensor with more than one item."""
    return isinstance(value, Sequence) or (getattr(value, "ndim", 0) > 0 and len(value) > 1)


_parse_unbounded_number = make_number_parser("[-inf, inf]")


def parse_unconstrained(key: str, value: Any) -> Any:
    """Parse a hyperparameter that has no declared limit, according to the type of `value`."""
    reject_numeric_string(key, value)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if is_sequence_like(value):
        return tuple(parse_unconstrained(f"{key}[{i}]", item) for i, item in enumerate(value))
    return _parse_unbounded_number(key, value)


def make_limit_parser(limit: Limit) -> Parser:
    """Return the parser for an entry of an optimizer's `limits`."""
    if isinstance(limit, str):
        parser = make_number_parser(limit.removesuffix(" or None"))
        return make_optional_parser(parser) if limit.endswith(" or None") else parser
    if isinstance(limit, Set):
        parser = make_choice_parser(*sorted(name for name in limit if name is not None))
        return make_optional_parser(parser) if None in limit else parser
    return _make_tuple_parser(*map(make_limit_parser, limit))


def is_within_one_edit(actual: str, expected: str) -> bool:
    """Return whether at most one insertion, deletion, substitution or adjacent swap differs."""
    actual = actual.lower()
    while actual and actual[0] == expected[:1]:  # Remove the common prefix.
        actual = actual[1:]
        expected = expected[1:]
    is_insertion = actual[1:] == expected
    is_deletion = actual == expected[1:]
    is_substitution = actual[1:] == expected[1:]
    is_swap = actual[:2] == expected[1::-1] and actual[2:] == expected[2:]
    return is_insertion or is_deletion or is_substitution or is_swap
