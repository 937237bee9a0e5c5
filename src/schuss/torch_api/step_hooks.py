"""Runs torch's wrapper of `step` only while a profiler or a user's hook observes the step.

The wrapper's profiler annotation costs as much as the rest of a small network's step.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from schuss._torch_internals import get_step_hooks, is_profiling
from schuss.schedules.optimizer_hooks import SchedulerHook


def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Return the method `step` with the behaviour that `profile_hook_step` gives it in torch."""
    observed_step = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def run_step(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_profiling():
            return observed_step(optimizer, *args, **kwargs)
        hooks = get_step_hooks(optimizer)
        for hook in hooks:
            if type(hook) is not SchedulerHook:
                return observed_step(optimizer, *args, **kwargs)
        for hook in hooks:  # A scheduler has only a pre-hook, which returns nothing.
            hook(optimizer)
        return step(optimizer, *args, **kwargs)

    return run_step
