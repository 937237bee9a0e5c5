"""The description of one foreign optimizer, and the helpers that several converters share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from schuss.state.keys import ROUNDING_ERROR

DECOUPLED = "decoupled_weight_decay"
ADAM_VARIANTS = ("Adam", "AdamW")


class UnsupportedError(ValueError):
    """The updates after a load would differ from those of the source library."""


@dataclass
class Entry:
    """Shallow copies of one parameter's group and state, which a converter edits in place."""

    group: dict[str, Any]
    state: dict[str, Any]
    shape: tuple[int, ...] | None  # None for a lazy parameter, or one that the target lacks
    has_stepped: bool  # whether any parameter of the checkpoint has state

    def get_shape(self) -> tuple[int, ...]:
        """Return the parameter's shape, for a library that selects the update rule by it."""
        if (momentum := self.state.get("momentum_buffer")) is not None:
            return tuple(momentum.shape)
        if self.shape is None:
            raise UnsupportedError(
                "the update rule depends on each parameter's shape, which is unknown for a "
                "parameter without state. Call step() first, and leave out frozen parameters"
            )
        return self.shape


@dataclass(frozen=True, kw_only=True)
class Converter:
    """How the settings of a foreign optimizer map to those of a schuss algorithm.

    A setting is a group key, or a constructor argument that the optimizer keeps as an attribute.
    A setting that no field lists is refused. `lr`, `weight_decay` and `step` are always copied.

    Args:
        module: The public module that exports the classes.
        classes: The exact classes that `load_from` accepts.
        algorithms: The schuss algorithms that can continue from them.
        markers: Group or state keys that all occur in their checkpoints. With none, the converter
            applies only to a live optimizer.
        copied: Settings that are kept, or that `convert` consumes.
        renamed: Settings and state keys that have another name in schuss.
        ignored: Settings and state keys that do not affect the update. `convert` may read them.
        unsupported: Settings that schuss lacks, each with the only value that is accepted.
        unsupported_with_decay: The same, for settings that matter only if `weight_decay` is not 0.
        implied: Values of schuss's keys that the library hard-codes.
        optimizer_wide: Group keys that the library reads from `defaults` and not from the group.
        read_settings: Returns the settings that a live optimizer keeps under other names.
        convert: Makes the changes that the other fields cannot express.
    """

    module: str
    classes: Collection[str]
    algorithms: Collection[str]
    markers: Collection[str] = ()
    copied: Collection[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    ignored: Collection[str] = ()
    unsupported: Mapping[str, Any] = field(default_factory=dict)
    unsupported_with_decay: Mapping[str, Any] = field(default_factory=dict)
    implied: Mapping[str, Any] = field(default_factory=dict)
    optimizer_wide: Collection[str] = ()
    read_settings: Callable[[Any], Mapping[str, Any]] | None = None
    convert: Callable[[Entry], None] | None = None

    @property
    def known_keys(self) -> set[str]:
        return {"lr", "weight_decay", "step"}.union(
            self.copied, self.renamed, self.ignored, self.unsupported, self.unsupported_with_decay
        )

    def convert_entry(self, entry: Entry) -> None:
        """Convert `entry` in place, or raise `UnsupportedError`."""
        has_decay = bool(entry.group.get("weight_decay"))
        for key, supported_value in {**self.unsupported, **self.unsupported_with_decay}.items():
            value = entry.group.pop(key, supported_value)
            if value != supported_value and (has_decay or key in self.unsupported):
                raise UnsupportedError(
                    f"{key}={value!r} has no equivalent in schuss, which supports only "
                    f"{key}={supported_value!r}"
                )
        for values in (entry.group, entry.state):
            values |= {new: values.pop(old) for old, new in self.renamed.items() if old in values}
        entry.group |= self.implied
        if self.convert:
            self.convert(entry)
        for key in self.ignored:
            entry.group.pop(key, None)
            entry.state.pop(key, None)


def undo_bias_correction(entry: Entry, step: float) -> None:
    """Convert moments that are stored with their bias already corrected."""
    if "exp_avg_sq" not in entry.state:
        return
    keys = [key for key in ("exp_avg", "exp_avg_diff", "exp_avg_sq") if key in entry.state]
    for key, beta in zip(keys, entry.group["betas"], strict=True):
        moment = entry.state[key]
        moment = moment.to(torch.promote_types(moment.dtype, torch.float32))
        entry.state[key] = moment * (1 - beta**step)


def convert_kahan_sum(entry: Entry) -> None:
    """Convert Kahan summation to `rounding="compensated"`."""
    if entry.group.pop("kahan_sum", False):
        entry.group["rounding"] = "compensated"
    compensation = entry.state.pop("kahan_comp", None)
    # With Triton, optimi stores a one-element placeholder for parameters that have no sum.
    if compensation is not None and compensation.dtype in (torch.float16, torch.bfloat16):
        entry.state[ROUNDING_ERROR] = compensation
