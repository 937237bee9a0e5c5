"""Finds the optimizer inside wrappers, such as those of accelerate and Lightning."""

from collections.abc import Callable
from typing import Any

import torch


def _has_optimizer_attribute(optimizer: Any) -> bool:
    return hasattr(optimizer, "optimizer")


def unwrap_optimizer(
    optimizer: Any, should_unwrap: Callable[[Any], bool] = _has_optimizer_attribute
) -> Any:
    """Remove wrappers from the outside in, and return the first object that is not removed.

    Args:
        optimizer: An optimizer, or a wrapper of one.
        should_unwrap: Returns whether to remove a wrapper. By default, those are removed that have
            the attribute `optimizer`, as the wrappers of frameworks do.
    """
    while should_unwrap(optimizer) and (wrapped := _get_wrapped_optimizer(optimizer)) is not None:
        optimizer = wrapped
    return optimizer


def _get_wrapped_optimizer(wrapper: Any) -> Any:
    """Return `wrapper.optimizer`, or else the first attribute that is an optimizer, or None."""
    if hasattr(getattr(wrapper, "optimizer", None), "param_groups"):
        return wrapper.optimizer
    attributes = vars(wrapper).values()
    return next((value for value in attributes if isinstance(value, torch.optim.Optimizer)), None)
