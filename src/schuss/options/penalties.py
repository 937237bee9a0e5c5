"""`l1` and `l2`, which are added to the gradient after it has been clipped."""

from dataclasses import dataclass
from typing import Self

from schuss.options.base import GroupValues, Option, OptionKeySpec, TraceContext
from schuss.rules.declaration import Rule
from schuss.rules.hyperparameters import make_number_parser, make_optional_parser

_PENALTY_KEY = OptionKeySpec(
    make_optional_parser(make_number_parser("[0, inf)")), changes_rule=True, is_decay=True
)


@dataclass(frozen=True)
class Penalties(Option):
    l1: bool
    l2: bool

    keys = {"l1": _PENALTY_KEY, "l2": _PENALTY_KEY}

    @classmethod
    def from_values(cls, values: GroupValues, rule: Rule) -> Self | None:
        l1 = bool(values["l1"])
        l2 = bool(values["l2"])
        return cls(l1, l2) if l1 or l2 else None

    def before_rule(self, step: TraceContext) -> None:
        if self.l1:
            step.grad = step.grad + step.load_hyperparameter("l1") * step.weight.sign()
        if self.l2:
            step.grad = step.grad + step.load_hyperparameter("l2") * step.weight
