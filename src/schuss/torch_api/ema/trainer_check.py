"""Rejects a Hugging Face or Lightning `Trainer` that would save the training weights.

Hugging Face's calls `optimizer.eval()` before an evaluation, but not before a save, and Lightning's
never calls it. Neither passes itself to an optimizer, so they are found on the call stack.
"""

import torch

from schuss._torch_internals import find_calling_lightning_trainer, find_calling_trainer


class ModeSwitchingCallback:
    """Marks a Trainer callback that switches the optimizer to evaluation mode before each save."""


def check_trainer_callback(optimizer: torch.optim.Optimizer) -> None:
    """Raise if the caller is a Trainer that uses `optimizer` without a `ModeSwitchingCallback`."""
    trainer = find_calling_trainer()
    if trainer is None or getattr(trainer.optimizer, "state", None) is not optimizer.state:
        return  # accelerate's wrapper shares the state of the optimizer that it wraps.
    callbacks = trainer.callback_handler.callbacks
    if not any(isinstance(callback, ModeSwitchingCallback) for callback in callbacks):
        raise ValueError(
            f"{type(trainer).__name__} would evaluate the average that {type(optimizer).__name__} "
            "keeps, but save the training weights. Before train(), call "
            "trainer.add_callback(schuss.integrations.transformers.Callback(trainer))"
        )


def check_lightning_callback(optimizer: torch.optim.Optimizer) -> None:
    """Raise if Lightning is stepping `optimizer` without a `ModeSwitchingCallback`."""
    trainer = find_calling_lightning_trainer()
    if trainer is None or optimizer not in trainer.optimizers:
        return
    if not any(isinstance(callback, ModeSwitchingCallback) for callback in trainer.callbacks):
        raise ValueError(
            f"Lightning would validate and save the training weights, and not the average that "
            f"{type(optimizer).__name__} keeps. Pass "
            "callbacks=[schuss.integrations.lightning.Callback()] to the Trainer"
        )
