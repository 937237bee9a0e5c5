"""`lr_mult`, and torch's group keys that have the same meaning for every rule."""

from typing import Any, Self

from schuss.options.base import GroupValues, Option, OptionKeySpec, TraceContext
from schuss.rules.declaration import Rule
from schuss.rules.hyperparameters import make_number_parser, make_optional_parser, parse_bool


def _reject_if_enabled(key: str, value: Any) -> None:
    if value:
        raise ValueError(f"{key}=True is not supported: use torch.optim for that")


class Basics(Option):
    """Negates the gradient for `maximize`, unless the rule takes that key itself.

    The other keys do not change the program.
    """

    keys = {
        "lr_mult": OptionKeySpec(make_number_parser("[0, inf)"), "algorithm"),
        "maximize": OptionKeySpec(make_optional_parser(parse_bool), "algorithm"),
        "capturable": OptionKeySpec(make_optional_parser(parse_bool), "algorithm"),
        "differentiable": OptionKeySpec(_reject_if_enabled, "algorithm"),
    }

    @classmethod
    def from_values(cls, values: GroupValues, rule: Rule) -> Self | None:
        return cls() if values["maximize"] and "maximize" not in rule.hyperparameter_names else None

    def before_rule(self, step: TraceContext) -> None:
        step.grad = -step.grad
