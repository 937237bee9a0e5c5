"""Normalization of user-supplied values, and suggestions for unknown names."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from numbers import Integral, Real
from typing import Any

import numpy as np

_BUILTIN_TYPES: dict[type, type] = {bool: bool, Integral: int, Real: float, str: str, bytes: bytes}
_SCALAR_TYPES = {*_BUILTIN_TYPES.values(), type(None)}
# The affixes with which bitsandbytes and transformers name the implementations of an optimizer.
_VARIANT_PATTERN = re.compile(r"paged|bnb|torch|fused|\d+bit|[_-]")
_BIT_WIDTH_PATTERN = re.compile(r"(?<!\d)([48])_?bit")
# For an argument of another library: a schuss argument that must be known, and the remedy.
_REMEDIES = {
    "relative_step": (
        "beta2_decay",
        "remove it: the learning rate is always min(lr, 1 / √step), and lr=0.01 gives "
        "relative_step=True",
    ),
    "scale_parameter": (
        "beta2_decay",
        "remove it: the learning rate is always multiplied by max(eps[1], rms(w)). Instead of "
        "scale_parameter=False, pass eps=(None, 1.0), which scales no weight with an rms below 1",
    ),
    "warmup_init": ("beta2_decay", "warm up with a schuss.Scheduler"),
    "clip_threshold": ("beta2_decay", "it is called d here"),
    "decay_rate": ("beta2_decay", "it is called beta2_decay here"),
    "optim_bits": ("state_dtype", "for 8 bits, pass state_dtype='int8'"),
}


def convert_to_builtin(value: Any) -> Any:
    """Copy `value` into built-in types, as `torch.load(weights_only=True)` requires."""
    if type(value) in _SCALAR_TYPES:  # The checks against abstract classes below are slow.
        return value
    if isinstance(value, Enum):
        return convert_to_builtin(value.value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):  # Always copied: a distributed checkpoint loads in place.
        return {convert_to_builtin(key): convert_to_builtin(item) for key, item in value.items()}
    for base_type, builtin_type in _BUILTIN_TYPES.items():
        if isinstance(value, base_type):
            return builtin_type(value)
    if isinstance(value, Sequence):
        items = [convert_to_builtin(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def format_suggestion(name: str, known_names: Iterable[str], *, min_similarity: float = 0.7) -> str:
    """Return a suffix for an error message about the unknown `name`, or "" if nothing is similar.

    Args:
        name: The name that the user gave. Case is ignored.
        known_names: The valid names.
        min_similarity: The lowest `difflib` score, from 0 to 1, of a suggested name.
    """
    name = name.lower()
    known_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    if name in _REMEDIES:
        required_name, remedy = _REMEDIES[name]
        if required_name in known_by_lowercase:
            return f"; {remedy}"
    base_name = known_by_lowercase.get(_VARIANT_PATTERN.sub("", name))
    if base_name is None:
        matches = difflib.get_close_matches(name, known_by_lowercase, n=1, cutoff=min_similarity)
        return f"; did you mean {known_by_lowercase[matches[0]]!r}?" if matches else ""
    if bit_width := _BIT_WIDTH_PATTERN.search(name):
        paging_note = ". State is never paged" if "paged" in name else ""
        return f"; use {base_name!r} with state_dtype='int{bit_width[1]}'{paging_note}"
    return f"; did you mean {base_name!r}?"
