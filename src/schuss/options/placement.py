"""`state_device` and `grad_device`: which memory holds a tensor. They add no operations."""

from typing import Any, Self

import torch

from schuss.options.base import GroupValues, Option, OptionKeySpec
from schuss.rules.declaration import Rule
from schuss.rules.hyperparameters import make_choice_parser, make_optional_parser

_parse_device_name = make_optional_parser(make_choice_parser("cpu"))


def _parse_device(key: str, value: Any) -> Any:
    return _parse_device_name(key, str(value) if isinstance(value, torch.device) else value)


class StateDevice(Option):
    keys = {"state_device": OptionKeySpec(_parse_device, "process")}


class GradDevice(Option):
    keys = {"grad_device": OptionKeySpec(_parse_device, "process")}

    @classmethod
    def from_values(cls, values: GroupValues, rule: Rule) -> Self | None:
        if values["grad_device"] and not values["grad_dtype"]:
            raise ValueError(
                "grad_device='cpu' needs grad_dtype='int8', but grad_dtype is None. Set "
                "grad_dtype, or set grad_device=None for this group"
            )
        return super().from_values(values, rule)
