"""`cautious` and `cautious_decay`, which mask elements of the update or the decay by sign."""

from dataclasses import dataclass
from typing import Self

from schuss.compiler.tracing import TraceError
from schuss.options.base import GroupValues, Option, OptionKeySpec, TraceContext
from schuss.rules.declaration import Rule
from schuss.rules.hyperparameters import make_optional_parser, parse_bool

_FLAG_KEY = OptionKeySpec(make_optional_parser(parse_bool), changes_rule=True)
_MIN_MASK_MEAN = 1e-3  # The masked update is divided by the mean of the mask, or at least this.


@dataclass(frozen=True)
class Cautious(Option):
    """Masks the update where it opposes the gradient, and the decay where it opposes the update."""

    masks_update: bool
    masks_decay: bool

    keys = {"cautious": _FLAG_KEY, "cautious_decay": _FLAG_KEY}

    @classmethod
    def from_values(cls, values: GroupValues, rule: Rule) -> Self | None:
        masks_update = bool(values["cautious"])
        masks_decay = bool(values["cautious_decay"] and values.get("weight_decay", True))
        return cls(masks_update, masks_decay) if masks_update or masks_decay else None

    def after_rule(self, step: TraceContext) -> None:
        if self.masks_decay:
            if step.decay is None:
                raise TraceError(
                    f"cautious_decay needs decoupled weight decay, which {step.rule.name} does not "
                    "apply in this group. Omit cautious_decay"
                )
            step.decay = step.decay * (step.delta.sign() * step.weight >= 0)
        if self.masks_update:
            mask = step.delta.sign() * step.grad > 0
            step.delta = step.delta * mask / mask.float().mean().clamp(min=_MIN_MASK_MEAN)
