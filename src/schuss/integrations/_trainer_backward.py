"""Runs the optimizer's step during the last backward pass of each of Trainer's steps."""

from collections.abc import Callable
from math import inf
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainingArguments

from schuss.integrations import _framework_internals as internals
from schuss.torch_api.backward import (
    ALTERNATIVE,
    step_during_backward,
    validate_step_during_backward,
)

# These methods of Trainer run code between the last backward pass and the step.
_GRADIENT_METHODS = (
    "training_step",
    internals.TRAINER_GET_GRAD_NORM,
    internals.TRAINER_RUN_EPOCH,
    internals.TRAINER_TRAINING_LOOP,
)
# In these packages, those methods end with one backward pass and do not modify gradients.
_SUPPORTED_PACKAGES = ("transformers", "trl")


class BackwardHooks(TrainerCallback):
    """Steps in the `accelerator.backward` call that ends the last `training_step` of a step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._should_step = False
        internals.wrap_method(trainer, "training_step", self._run_training_step)
        internals.wrap_method(trainer, "compute_loss", self._compute_loss)
        internals.wrap_method(trainer.accelerator, "backward", self._run_backward)
        internals.wrap_method(trainer, internals.TRAINER_GET_GRAD_NORM, _skip_grad_norm)

    def on_train_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        """Raise if anything could access the gradients between backward and the step."""
        conflicts = _find_gradient_hooks(self._trainer)
        if 0 < args.max_grad_norm < inf:
            conflicts.append(f"max_grad_norm={args.max_grad_norm} (0 disables it)")
        if self._trainer.is_deepspeed_enabled:
            conflicts.append("DeepSpeed")
        if conflicts:
            raise ValueError(
                f"backward_and_step=True frees the gradients before {' and '.join(conflicts)} "
                f"could use them. {ALTERNATIVE}"
            )
        validate_step_during_backward(self._trainer.optimizer)

    def _run_training_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._should_step = self._trainer.accelerator.sync_gradients
        try:
            return step(*args, **kwargs)
        finally:
            self._should_step = False

    def _compute_loss(self, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Let backward passes within `compute_loss` only accumulate, since another one follows."""
        should_step = self._should_step
        self._should_step = False
        loss = compute(*args, **kwargs)
        self._should_step = should_step
        return loss

    def _run_backward(self, backward: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        if not self._should_step:
            return backward(loss, **kwargs)
        self._should_step = False
        with step_during_backward(self._trainer.optimizer, loss):
            return backward(loss, **kwargs)


def _skip_grad_norm(*_: Any, **kwargs: Any) -> None:
    """Make Trainer log no gradient norm, which would be 0 once the gradients are freed."""


def _find_gradient_hooks(trainer: Trainer) -> list[str]:
    """Return the names of the user's functions that run between backward and the step."""
    functions = []
    for name in _GRADIENT_METHODS:
        functions.append(internals.get_unwrapped_method(trainer, name))
        functions += [vars(base)[name] for base in type(trainer).__mro__ if name in vars(base)]
    names = {
        getattr(function, "__qualname__", repr(function))
        for function in functions
        if not _is_supported(function)
    }
    for callback in trainer.callback_handler.callbacks:
        hook = getattr(callback.on_pre_optimizer_step, "__func__", None)
        if hook is not TrainerCallback.on_pre_optimizer_step:
            names.add(f"{type(callback).__name__}.on_pre_optimizer_step")
    return sorted(names)


def _is_supported(function: Any) -> bool:
    # A wrapper that functools.wraps has made keeps its own globals, but not its own __module__.
    module_name: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module_name.partition(".")[0] in _SUPPORTED_PACKAGES
