"""Every private name of Trainer, accelerate and Lightning that the integrations rely on."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

TRAINER_TRAINING_LOOP = "_inner_training_loop"
TRAINER_RUN_EPOCH = "_run_epoch"
TRAINER_LOAD_BEST_MODEL = "_load_best_model"
TRAINER_LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"  # It runs after the model is loaded.
TRAINER_CLIP_GRAD_NORM = "_clip_grad_norm"  # If it returns None, Trainer only measures the norm.
TRAINER_GET_GRAD_NORM = "_get_grad_norm"  # If it returns None, Trainer logs no norm.


class _WrappedMethod(functools.partial[Any]):
    """A method that `wrap_method` has replaced. `args[0]` is the original."""


def wrap_method(instance: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route one instance's method through `wrapper(method, ...)`, where no event is available."""
    method = getattr(instance, name)
    setattr(instance, name, functools.update_wrapper(_WrappedMethod(wrapper, method), method))


def get_unwrapped_method(instance: object, name: str) -> Any:
    """Return the instance's method without the wrappers that `wrap_method` has added."""
    method = getattr(instance, name)
    while isinstance(method, _WrappedMethod):
        method = method.args[0]
    return method


def get_run_metadata(trainer: Any) -> dict[str, bool]:
    """Return a dict that Trainer saves in trainer_state.json, and restores first on a resume."""
    metadata: dict[str, bool] = trainer.state.stateful_callbacks.setdefault("schuss", {})
    return metadata


def load_trainer_weights(trainer: Any, directory: str) -> None:
    """Load the output of `save_model`: a whole model, shards or a PEFT adapter."""
    trainer._load_from_checkpoint(directory)


@contextmanager
def disable_fsdp2_upcast(accelerator: Any) -> Iterator[None]:
    """Within the block, `accelerator.prepare` does not cast trainable weights to float32.

    FSDP2 still computes in mixed precision, since its plugin already holds that policy.
    """
    mixed_precision = accelerator.state._mixed_precision
    accelerator.state._mixed_precision = "no"
    try:
        yield
    finally:
        accelerator.state._mixed_precision = mixed_precision


def is_lightning_accumulating(trainer: Any) -> bool:
    """Return whether no optimizer step follows the current batch."""
    return bool(trainer.fit_loop._should_accumulate())
