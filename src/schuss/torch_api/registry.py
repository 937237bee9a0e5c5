"""The registry of optimizer classes by name, and the lookup of a group's algorithm."""

import sys
from collections.abc import Mapping
from typing import Any, cast

from schuss._signatures import get_signature
from schuss._values import format_suggestion
from schuss.rules.declaration import Rule
from schuss.torch_api.algorithm import Algorithm

ALGORITHM_KEY = "algorithm"
"""The group key that selects a different algorithm from the optimizer's."""

OPTIMIZERS_BY_NAME: dict[str, Any] = {}


def register[OptimizerClass: type[Algorithm]](cls: OptimizerClass) -> OptimizerClass:
    """Register an optimizer by its class name, for `create` and the group key `algorithm`.

    Args:
        cls: A subclass of `schuss.Optimizer` that has a rule. It is returned unchanged.

    >>> @schuss.register
    ... class GentleLion(schuss.Lion):
    ...     pass
    >>> type(schuss.create("gentlelion", torch.nn.Linear(4, 2))).__name__
    'GentleLion'
    """
    if not isinstance(cls, type) or not isinstance(getattr(cls, "declaration", None), Rule):
        raise TypeError(
            f"register takes a subclass of schuss.Optimizer that has a rule, not {cls!r}"
        )
    existing = OPTIMIZERS_BY_NAME.get(cls.__name__.lower(), cls)
    # A notebook may execute the same class definition again.
    if (existing.__module__, existing.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"the name {cls.__name__!r} is taken by {existing}: rename the class")
    OPTIMIZERS_BY_NAME[cls.__name__.lower()] = cls
    return cls


def prefix_qualified_names(prefix: str, *classes: type) -> None:
    """Add `prefix` to the `__qualname__` of classes that have the same name as one of torch's.

    LightningCLI matches `--optimizer=AdamW` against that name, among all imported optimizers.
    Pickles store it too, so it also becomes an attribute of the class's module.
    """
    for cls in classes:
        cls.__qualname__ = prefix + cls.__name__
        setattr(sys.modules[cls.__module__], cls.__qualname__, cls)


def get_optimizer_class(name: str, registry: Mapping[str, Any] = OPTIMIZERS_BY_NAME) -> Any:
    """Return the optimizer class `name`, ignoring case, or raise an error with a suggestion."""
    if not isinstance(name, str):
        raise TypeError(
            f"the first argument must be the name of an optimizer, not {type(name).__name__}"
        )
    if name.lower() not in registry:
        raise ValueError(
            f"no optimizer among {', '.join(registry)} is called {name!r}"
            f"{format_suggestion(name, registry)}"
        )
    return registry[name.lower()]


def resolve_algorithm(group: Mapping[str, Any], default: type[Algorithm]) -> type[Algorithm]:
    """Return the class that `group` selects, or `default` if none. An unknown name raises."""
    if (name := group.get(ALGORITHM_KEY)) is None:
        return default
    if (cls := OPTIMIZERS_BY_NAME.get(str(name).lower())) is None:
        raise ValueError(
            f"no algorithm is called {name!r}{format_suggestion(str(name), OPTIMIZERS_BY_NAME)}. "
            "Register a custom optimizer with schuss.register. For a label, use a key other than "
            "'algorithm'"
        )
    return cast(type[Algorithm], cls)


def get_algorithm_or_default(group: Mapping[str, Any], default: type[Algorithm]) -> type[Algorithm]:
    """Return the class that `group` selects, or `default` if its name is missing or unknown."""
    return cast(
        type[Algorithm], OPTIMIZERS_BY_NAME.get(str(group.get(ALGORITHM_KEY)).lower(), default)
    )


def compute_defaults(cls: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `defaults` of `cls`, built with those of `arguments` that it accepts."""
    accepted_keys = arguments.keys() & get_signature(cls).parameters.keys() - {"params"}
    return dict(cls([{"params": []}], **{key: arguments[key] for key in accepted_keys}).defaults)
