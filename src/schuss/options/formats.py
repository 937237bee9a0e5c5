"""`state_dtype` and `rounding`, which select the formats of the rule's state and of the weight."""

from dataclasses import dataclass
from typing import Self

import torch

from schuss.options.base import GroupValues, Option, OptionKeySpec
from schuss.rules.declaration import Rule
from schuss.rules.hyperparameters import make_choice_parser, make_optional_parser
from schuss.state.formats import (
    FLOAT_FORMATS,
    CompensatedFormat,
    FloatFormat,
    StochasticFormat,
    StorageFormat,
)
from schuss.state.quantization import QUANTIZED_FORMATS

_FORMATS_BY_ROUNDING = {
    "stochastic": StochasticFormat,
    "compensated": CompensatedFormat,
    "nearest": FloatFormat,
}


@dataclass(frozen=True)
class Formats(Option):
    """The storage formats of a group. This option is always enabled."""

    state_dtype: str | None
    rounding: str

    keys = {
        "state_dtype": OptionKeySpec(
            make_optional_parser(make_choice_parser(*FLOAT_FORMATS, *QUANTIZED_FORMATS))
        ),
        "rounding": OptionKeySpec(make_optional_parser(make_choice_parser(*_FORMATS_BY_ROUNDING))),
    }

    @classmethod
    def from_values(cls, values: GroupValues, rule: Rule) -> Self:
        return cls(values["state_dtype"], values["rounding"] or "stochastic")

    def check_weight(self, dtype: torch.dtype) -> None:
        check_complex_format(dtype, "state_dtype", self.state_dtype)

    def get_weight_format(self, dtype: torch.dtype) -> StorageFormat:
        """Return the storage format of a weight of this dtype."""
        return (
            _FORMATS_BY_ROUNDING[self.rounding](dtype)
            if dtype.itemsize == 2
            else FloatFormat(dtype)
        )


def check_complex_format(dtype: torch.dtype, key: str, name: str | None) -> None:
    """Raise if `dtype` is complex and the option `key` selects the low-precision format `name`."""
    if dtype.is_complex and name in ("bfloat16", *QUANTIZED_FORMATS):
        raise ValueError(
            f"{key}={name!r} does not support complex weights. Put the parameter in a group with "
            f"{key}=None"
        )
