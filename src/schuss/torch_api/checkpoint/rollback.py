"""Restores an optimizer when a load fails after it has begun to change it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def restore_optimizer_on_error(
    optimizer: torch.optim.Optimizer, after_restore: Callable[[], None]
) -> Iterator[None]:
    """If the block raises, restore the optimizer's attributes, defaults and groups in place.

    No tensor is copied: a load replaces `optimizer.state`, and leaves the old one unmodified.

    Args:
        optimizer: The optimizer that the block changes.
        after_restore: Called after a rollback, to discard what was derived from the loaded values.
    """
    groups = optimizer.param_groups
    original_groups = list(groups)
    mappings = (vars(optimizer), optimizer.defaults, *groups)
    snapshots = [(mapping, dict(mapping)) for mapping in mappings]
    try:
        yield
    except BaseException:
        groups[:] = original_groups
        for mapping, snapshot in snapshots:
            mapping.clear()
            mapping.update(snapshot)
        after_restore()
        raise
