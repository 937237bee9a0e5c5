"""`max_weight_norm`: clips the norm of each slice, in tensors of two or more dimensions."""

from schuss.options.base import (
    Option,
    OptionKeySpec,
    TraceContext,
    compute_clip_coefficient,
    compute_slice_norms,
)
from schuss.rules.hyperparameters import make_number_parser, make_zero_as_none_parser


class MaxWeightNorm(Option):
    keys = {
        "max_weight_norm": OptionKeySpec(
            make_zero_as_none_parser(make_number_parser("(0, inf]")), changes_rule=True
        )
    }
    reduces_slices = True

    def after_update(self, step: TraceContext) -> None:
        if step.graph.ndim >= 2:
            clip_coefficient = compute_clip_coefficient(
                compute_slice_norms(step.weight), step.load_hyperparameter("max_weight_norm")
            )
            step.weight = step.weight * clip_coefficient
