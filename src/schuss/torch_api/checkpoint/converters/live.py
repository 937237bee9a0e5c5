"""Reads what a live optimizer of another library reveals beyond its `state_dict()`."""

import sys

import torch

from schuss._signatures import get_signature
from schuss.torch_api.checkpoint.converters.converter import Converter
from schuss.torch_api.checkpoint.converters.translation import Source, Target


def inspect_optimizer(optimizer: torch.optim.Optimizer, target: Target) -> Source:
    """Describe `optimizer`, or raise `ValueError` if its class is not on the allow-list."""
    converter = _find_converter(type(optimizer), target)
    arguments = get_signature(type(optimizer)).parameters.keys() - {"params", "param_groups"}
    attribute_names = (arguments - optimizer.defaults.keys()) & vars(optimizer).keys()
    settings = {name: getattr(optimizer, name) for name in attribute_names}
    settings |= {key: optimizer.defaults[key] for key in converter.optimizer_wide}
    if converter.read_settings:
        settings |= converter.read_settings(optimizer)
    library_keys = arguments | optimizer.defaults.keys()
    return Source(converter=converter, settings=settings, library_keys=library_keys)


def _find_converter(optimizer_class: type, target: Target) -> Converter:
    """Match by identity: a subclass or a class with a similar name may follow another rule."""
    for converter in target.get_converters():
        module = sys.modules.get(converter.module)
        if any(getattr(module, name, None) is optimizer_class for name in converter.classes):
            return converter
    raise ValueError(
        f"{optimizer_class.__module__}.{optimizer_class.__name__} is not among the classes that "
        f"are known to follow the algorithm {target.algorithm}. If you know that its updates are "
        "the same, pass its state_dict() to load_state_dict"
    )
