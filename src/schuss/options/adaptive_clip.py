"""`adaptive_clip`: AGC (Brock et al., arXiv 2102.06171)."""

from schuss.options.base import (
    Option,
    OptionKeySpec,
    TraceContext,
    compute_clip_coefficient,
    compute_slice_norms,
)
from schuss.rules.hyperparameters import make_number_parser, make_zero_as_none_parser

_MIN_WEIGHT_NORM = 1e-3
_MIN_GRAD_NORM = 1e-6


class AdaptiveClip(Option):
    """Clips each slice of the gradient to a multiple of the norm of the weight's slice."""

    keys = {
        "adaptive_clip": OptionKeySpec(make_zero_as_none_parser(make_number_parser("(0, inf]")))
    }
    reduces_slices = True

    def before_rule(self, step: TraceContext) -> None:
        max_ratio = step.load_hyperparameter("adaptive_clip")
        max_norms = max_ratio * compute_slice_norms(step.weight).clamp(min=_MIN_WEIGHT_NORM)
        grad_norms = compute_slice_norms(step.grad).clamp(min=_MIN_GRAD_NORM)
        step.grad = step.grad * compute_clip_coefficient(grad_norms, max_norms)
