"""Register the hooks through which a scheduler observes its optimizer's steps and loads."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from schuss._optimizer_wrappers import unwrap_optimizer
from schuss._torch_internals import has_step_hooks


def register_hooks(
    optimizer: Optimizer,
    *,
    before_load: Callable[[Any], None],
    after_load: Callable[[], None],
    before_step: Callable[[], None] | None = None,
) -> None:
    """Register bound methods of one scheduler as hooks, until it is garbage-collected.

    `before_load` receives the checkpoint.
    """
    # A wrapper such as accelerate's accepts no hooks.
    unwrapped = unwrap_optimizer(optimizer, lambda wrapper: not has_step_hooks(wrapper))
    if not has_step_hooks(unwrapped):
        return
    handles = [
        unwrapped.register_load_state_dict_pre_hook(SchedulerHook(before_load, argument_count=1)),
        unwrapped.register_load_state_dict_post_hook(SchedulerHook(after_load)),
    ]
    if before_step:
        handles.append(unwrapped.register_step_pre_hook(SchedulerHook(before_step)))
    method: Any = after_load
    for handle in handles:
        weakref.finalize(method.__self__, handle.remove)


def has_torch_scheduler(optimizer: Optimizer) -> bool:
    """Return whether a torch scheduler was built on `optimizer`. Each wraps its `step`."""
    return "step" in vars(optimizer)


def get_saved_groups(checkpoint: object) -> list[dict[str, Any]]:
    """Return the groups of an optimizer's checkpoint. The optimizer reports a malformed one."""
    groups = checkpoint.get("param_groups") if isinstance(checkpoint, Mapping) else None
    if not isinstance(groups, list | tuple):
        return []
    return [dict(group) for group in groups if isinstance(group, Mapping)]


@contextmanager
def restore_schedulers_on_error(hooks: Iterable[object]) -> Iterator[None]:
    """If the block raises, restore the attributes of each scheduler that owns one of `hooks`.

    An optimizer that rolls back a failed load needs this, since some hooks may have completed.
    """
    owners = (hook.scheduler for hook in hooks if isinstance(hook, SchedulerHook))
    snapshots = [(owner, dict(vars(owner))) for owner in owners if owner is not None]
    try:
        yield
    except BaseException:
        for scheduler, attributes in snapshots:
            vars(scheduler).clear()
            vars(scheduler).update(attributes)
        raise


class SchedulerHook:
    """A hook that calls a weakly referenced method with its first `argument_count` arguments."""

    def __init__(self, method: Callable[..., None], argument_count: int = 0) -> None:
        self._method = weakref.WeakMethod(method)
        self._argument_count = argument_count

    @property
    def scheduler(self) -> object | None:
        """The object whose method is called, or None once it has been garbage-collected."""
        return getattr(self._method(), "__self__", None)

    def __call__(self, optimizer: Optimizer, *arguments: Any) -> None:
        if (method := self._method()) is not None:
            method(*arguments[: self._argument_count])
