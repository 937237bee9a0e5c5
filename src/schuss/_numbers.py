"""Conversion of user-supplied numbers, shared by optimizers, schedules and groups."""

import numbers
import re
from typing import Any

import numpy as np
import torch

_NUMERIC_STRING_PATTERN = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def convert_to_float(key: str, value: Any) -> float:
    """Convert a real number, or a one-element tensor or array, to a float. Errors name `key`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        if np.prod(value.shape) != 1:
            raise ValueError(f"{key} must be one number, but has the shape {tuple(value.shape)}")
        value = value if getattr(value, "is_meta", False) else value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{key} must be a number within the range of a float") from None
    reject_numeric_string(key, value)
    raise TypeError(f"{key} must be a number, but is {value!r}")


def reject_numeric_string(key: str, value: object) -> None:
    """Raise if `value` is a string that spells a number, which usually comes from a YAML file."""
    if isinstance(value, str) and _NUMERIC_STRING_PATTERN.fullmatch(value):
        raise TypeError(
            f"{key} is the string {value!r}, but must be a number: pass float({value!r}). YAML "
            "reads 1e-3 as a string, and 1.0e-3 as a number"
        )
