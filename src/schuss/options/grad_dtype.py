"""`grad_dtype`: how `.grad` is stored. It selects a format, and adds no operations."""

from schuss.options.base import Option, OptionKeySpec
from schuss.rules.hyperparameters import make_choice_parser, make_optional_parser


class GradDtype(Option):
    keys = {
        "grad_dtype": OptionKeySpec(make_optional_parser(make_choice_parser("int8")), "process")
    }
    needs_step_count = True
