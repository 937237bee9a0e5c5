"""`share_work`: under DDP, one rank runs each weight's torch calls. It adds no operations."""

from schuss.options.base import Option, OptionKeySpec
from schuss.rules.hyperparameters import make_optional_parser, parse_bool


class ShareWork(Option):
    keys = {"share_work": OptionKeySpec(make_optional_parser(parse_bool), "process")}
