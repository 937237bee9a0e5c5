"""Strip wrapper prefixes from parameter names, and split names into words."""

import re
from functools import lru_cache

from torch import nn

from schuss._torch_internals import WRAPPER_ATTRIBUTES

_WRAPPERS = "|".join(WRAPPER_ATTRIBUTES)
# `module` (DDP) and `base_model.model` (PEFT) are common names, so only a prefix is stripped.
_PREFIX = re.compile(rf"^(?:(?:{_WRAPPERS}|module|base_model\.model)\.)+")
_INFIX = re.compile(rf"(?<=\.)(?:(?:{_WRAPPERS})\.|base_layer\.(?=\w+$))")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def clean_name(name: str) -> str:
    """Remove the segments that DDP, FSDP, ``torch.compile``, checkpointing and PEFT add to a name.

    >>> clean_name("module._orig_mod.blocks.0._checkpoint_wrapped_module.fc.weight")
    'blocks.0.fc.weight'
    """
    return _INFIX.sub("", _PREFIX.sub("", name))


def get_parameter_names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Map each parameter to its clean names, in registration order. Tied weights have several."""
    named_params = list(model.named_parameters(remove_duplicate=False))
    names = [clean_name(name) for name, _ in named_params]
    if len(set(names)) < len(named_params):
        # Two names collided, so an apparent wrapper is a real submodule.
        names = [name for name, _ in named_params]
    names_by_param: dict[nn.Parameter, list[str]] = {}
    for name, (_, param) in zip(names, named_params, strict=True):
        names_by_param.setdefault(param, []).append(name)
    return names_by_param


@lru_cache(maxsize=4096)
def split_words(name: str) -> frozenset[str]:
    """Return the lowercase words of a snake_case or CamelCase name, without digits."""
    return frozenset(word.lower() for word in _WORD.findall(name))


def make_word_set(text: str) -> frozenset[str]:
    """Return the space-separated words of `text`, to intersect with the result of `split_words`."""
    return frozenset(text.split())
