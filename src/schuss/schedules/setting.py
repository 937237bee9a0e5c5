"""Read and write one numeric hyperparameter in each of an optimizer's groups."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from schuss._numbers import convert_to_float
from schuss.schedules.checks import parse_float

type ParamGroup = dict[str, Any]

LR_RATIO_KEY = "lr_ratio"
"""The group key in which a classic schedule stores a group's ``lr`` relative to the schedule's."""


def get_param_groups(optimizer: Optimizer) -> list[ParamGroup]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}"
        )
    return optimizer.param_groups


@dataclass(frozen=True)
class Setting:
    """A group key such as ``lr``, or one element of a key, such as ``betas[0]``."""

    key: str
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Setting":
        if not isinstance(text, str):
            raise TypeError(f"key must be a string such as 'lr', not {text!r}")
        text = "".join(text)  # A str subclass in a checkpoint fails under weights_only=True.
        match = re.fullmatch(r"(.+)\[(\d+)\]", text)
        return cls(match[1], int(match[2])) if match else cls(text)

    def __str__(self) -> str:
        return self.key if self.index is None else f"{self.key}[{self.index}]"

    @cached_property
    def base_key(self) -> str:
        """The group key that holds the unscheduled value, such as ``initial_lr``."""
        return f"initial_{self}"

    def read_value(self, group: ParamGroup) -> Any:
        """Return the value as it is stored, or None if `group` has no such entry."""
        value = group.get(self.key)
        if self.index is None:
            return value
        return value[self.index] if is_sequence(value) and self.index < len(value) else None

    def read_floats(self, groups: Sequence[ParamGroup]) -> list[float | None]:
        """Return the value of each group that has the key as a float, or None for a non-number."""
        values = (self.read_value(group) for group in groups if self.key in group)
        return [convert_to_float(self.key, value) if is_number(value) else None for value in values]

    def round_to_dtype(self, group: ParamGroup, value: float) -> float:
        """Round `value` to the dtype of the tensor, if any, in which `group` would store it."""
        stored_value = self.read_value(group)
        if isinstance(stored_value, Tensor):
            return float(torch.tensor(value, dtype=stored_value.dtype, device="cpu"))
        return value

    def get_lr_scale(self, group: ParamGroup) -> float:
        """Return timm's and ConvNeXt's layer factor, which a scheduler must apply to ``lr``."""
        return float(group.get("lr_scale", 1.0)) if self.key == "lr" else 1.0

    def write_values(self, groups: Sequence[ParamGroup], values: Sequence[float | None]) -> None:
        """Write each value that is not None. Tensors are filled in place, as CUDA graphs require.

        torch shares the constructor's tensor among all groups. A group whose values can diverge
        gets a copy immediately, even while they are equal, as at the start of a warm-up.
        """
        trajectory_by_tensor: dict[Tensor, object] = {}
        value_by_tensor: dict[Tensor, float] = {}
        for group, value in zip(groups, values, strict=True):
            stored_value = self.read_value(group)
            if isinstance(stored_value, Tensor):
                trajectory = value, self.get_lr_scale(group), float(group.get(self.base_key, 0))
                if trajectory_by_tensor.setdefault(stored_value, trajectory) != trajectory:
                    stored_value = stored_value.detach().clone()
                    self._replace_value(group, stored_value)
                if value is not None:
                    value_by_tensor[stored_value] = value
            elif value is not None:
                self._replace_value(group, value)
        with torch.no_grad():
            for tensor, value in value_by_tensor.items():
                tensor.fill_(value)

    def check_saved_groups(self, groups: Sequence[ParamGroup]) -> None:
        """Raise if a checkpoint's group holds a non-number where a scheduler will read a number.

        This runs before the load, because torch's optimizers do not roll back a failed hook.
        """
        factor_keys = ("lr_scale", LR_RATIO_KEY) if self.key == "lr" else ()
        for index, group in enumerate(groups):
            values = {key: group[key] for key in factor_keys if key in group}
            has_base = group.get(self.base_key) is not None
            if has_base:
                values[self.base_key] = group[self.base_key]
            # Without a base, None may be another library's placeholder, which a load converts.
            if self.key in group and (has_base or self.read_value(group) is not None):
                values[str(self)] = self.read_value(group)
            for key, value in values.items():
                name = f"{key} in group {index} of the checkpoint"
                if math.isnan(convert_to_float(name, value)):
                    raise ValueError(f"{name} must be a number, but is {value!r}")

    def _replace_value(self, group: ParamGroup, value: float | Tensor) -> None:
        if self.index is None:
            group[self.key] = value
            return
        # Copy the sequence, since groups share the one in the optimizer's defaults.
        sequence = group[self.key]
        elements = [item.item() if isinstance(item, np.generic) else item for item in sequence]
        elements[self.index] = value
        group[self.key] = elements if isinstance(sequence, list) else tuple(elements)


LR = Setting("lr")


def get_relative_lrs(groups: Sequence[ParamGroup]) -> list[float]:
    """Return numbers proportional to the groups' learning rates, before any schedule or scale."""
    if any(LR_RATIO_KEY in group for group in groups):
        return [float(group.get(LR_RATIO_KEY, 1.0)) for group in groups]
    # Under a scheduler, `lr` is the current scheduled value, which may be 0.
    lrs = [
        parse_float("a group's lr", group.get("initial_lr", group.get("lr"))) for group in groups
    ]
    return [1.0] * len(groups) if share_base_lr(lrs, groups) else lrs


def share_base_lr(lrs: Sequence[float], groups: Sequence[ParamGroup]) -> bool:
    """Return whether `lrs` are all equal, or are one value times each group's ``lr_scale``."""
    scales = [LR.get_lr_scale(group) for group in groups]
    max_scale, reference_lr = max(zip(scales, lrs, strict=True))
    if all(is_same_lr(lr, reference_lr) for lr in lrs):
        return True
    return all(
        is_same_lr(lr * max_scale, reference_lr * scale)
        for lr, scale in zip(lrs, scales, strict=True)
    )


def is_same_lr(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)  # Either may come from a float32 tensor.


def is_number(value: object) -> bool:
    """Return whether `value` is a real scalar, or a floating-point tensor with one element."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    return isinstance(value, Real) and not isinstance(value, bool)


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    """Return whether `value` is a NumPy array or a sequence other than a string."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def list_numeric_keys(group: ParamGroup) -> list[str]:
    """Return every key, or element of a key, that could be scheduled in `group`."""
    keys = []
    for key, value in group.items():
        if key == "params" or key.startswith("initial_"):
            continue
        if is_sequence(value):
            keys += [f"{key}[{index}]" for index, item in enumerate(value) if is_number(item)]
        elif is_number(value):
            keys.append(key)
    return keys
