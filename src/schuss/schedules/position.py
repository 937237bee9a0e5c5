"""Advance, save and load a scheduler's position, which is its number of finished steps."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from schuss.schedules.checks import parse_int

_POSITION_KEYS = ("last_epoch", "num_updates")


def resolve_next_position(position: int, name: str, step: object, epoch: object) -> int:
    """Return the position after ``step()``: `step` or `epoch` if given, and otherwise the next.

    `name` is the caller's name for `step`, and `epoch` is torch's.
    """
    if epoch is not None:
        if step is not None:
            raise TypeError(f"{name} and epoch are aliases: pass only one")
        return parse_int("epoch", epoch)
    return max(int(position) + 1, 0) if step is None else parse_int(name, step)


def convert_to_builtin(value: Any) -> Any:
    """Convert a number that other code may have assigned to a built-in type, without validation."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Real):
        number = float(value)
        return int(number) if number.is_integer() else number
    return value


def read_saved_position(state_dict: object, *, low: float = -math.inf) -> int:
    """Return the position saved by a `Scheduler`, a classic schedule or a torch scheduler."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, not a {type(state_dict).__name__}")
    for key in _POSITION_KEYS:
        if key in state_dict:
            return parse_int(key, state_dict[key], low=low)
    raise ValueError(
        f"state_dict is not a scheduler's state: it needs 'last_epoch' or 'num_updates', but has "
        f"the keys {list(state_dict)}"
    )
