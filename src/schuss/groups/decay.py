"""Find the parameters that get no weight decay by default."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from schuss._torch_internals import has_no_weight_decay_flag
from schuss.groups.names import get_parameter_names
from schuss.groups.patterns import compile_pattern
from schuss.groups.roles import classify_parameters

_GLOB_CHARACTERS = frozenset("*?[")


def find_no_decay_params(model: nn.Module) -> set[nn.Parameter]:
    """Return vectors, special tokens, position embeddings and the exemptions `model` declares."""
    no_decay_params = {
        param for param, _, kind in classify_parameters(model) if kind in ("vector", "positions")
    }
    no_decay_params.update(filter(has_no_weight_decay_flag, model.parameters()))
    for module in model.modules():
        no_decay_params.update(_iter_declared_exemptions(module))
    return no_decay_params


def _iter_declared_exemptions(module: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the parameters that `module.no_weight_decay()` lists by name, submodule or pattern."""
    # Wrappers forward unknown attributes, but their parameters have different names.
    if not hasattr(type(module), "no_weight_decay") and "no_weight_decay" not in vars(module):
        return
    attribute: Any = module.no_weight_decay
    declared = attribute() if callable(attribute) else attribute
    entries = {declared} if isinstance(declared, str) else set(declared or ())
    patterns = [
        compile_pattern(entry, "no_weight_decay()")
        for entry in entries
        if _GLOB_CHARACTERS.intersection(entry)
    ]
    for param, names in get_parameter_names(module).items():
        for name in names:
            segments = name.split(".")
            prefixes = (".".join(segments[: end + 1]) for end in range(len(segments)))
            if entries.intersection(prefixes) or any(pattern.match(name) for pattern in patterns):
                yield param
