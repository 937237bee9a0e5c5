"""Integration with PyTorch Lightning."""

import functools
from contextlib import ExitStack
from typing import Any

from lightning import pytorch as pl
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from schuss.integrations._framework_internals import is_lightning_accumulating
from schuss.integrations._metrics import collect_metrics, get_learning_rates
from schuss.language import Optimizer
from schuss.runtime.interrupts import UninterruptibleExitStack
from schuss.torch_api.backward import (
    ALTERNATIVE,
    step_during_backward,
    validate_step_during_backward,
)
from schuss.torch_api.ema.trainer_check import ModeSwitchingCallback

__all__ = ["Callback"]

# Hooks that run between the start of backward and the step, and so may access gradients.
_CALLBACK_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_MODULE_GRADIENT_HOOKS = (
    *_CALLBACK_GRADIENT_HOOKS,
    "backward",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",  # An override may keep gradients for the next step.
)


class Callback(pl.Callback, ModeSwitchingCallback):
    """Logs the optimizer's metrics, and switches its mode during `fit`.

    With `ema_decay` or Schedule-Free, the averaged weights are validated, saved as
    "state_dict", and left in the module after `fit`. Resuming is exact.

    Args:
        backward_and_step: Update the weights during the last backward pass of each step, as
            `schuss.backward_and_step` does.
    """

    def __init__(self, *, backward_and_step: bool = False) -> None:
        self._backward_and_step = backward_and_step
        self._backward_context = ExitStack()
        self._learning_rates: dict[Optimizer, list[Any]] = {}  # Of the steps in the current batch.

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Make `trainer.save_checkpoint` save in evaluation mode."""
        # No hook runs before the weights are read, and none at all with weights_only=True.
        vars(trainer)["save_checkpoint"] = functools.partial(_save_in_evaluation_mode, trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Raise if the strategy is incompatible with weight averaging."""
        strategy = trainer.strategy
        flattens_weights = strategy.restore_checkpoint_after_setup and not isinstance(
            strategy, ModelParallelStrategy
        )
        has_average = any(optimizer.has_average for optimizer in _get_optimizers(trainer))
        if flattens_weights and has_average:
            raise ValueError(
                f"{type(strategy).__name__} flattens the weights, so averaged weights cannot be "
                "evaluated or saved. Use ModelParallelStrategy (FSDP2), or remove ema_decay and "
                "Schedule-Free"
            )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Validate the run and any resumed weights, and switch to training mode."""
        if not (optimizers := _get_optimizers(trainer)):
            classes = [type(optimizer) for optimizer in trainer.optimizers]
            raise TypeError(
                "this callback requires a schuss optimizer, but configure_optimizers returned "
                f"{classes}. Return a schuss optimizer, or remove the callback"
            )
        if self._backward_and_step:
            _validate_backward_and_step(trainer, pl_module)
        for optimizer in optimizers:
            with optimizer._open_mode_switch() as modes:
                if trainer.ckpt_path and modes.find_overwritten():
                    raise _create_resume_error(trainer)
        _set_mode(trainer, training=True)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **kwargs: Any) -> None:
        _set_mode(trainer, training=True)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            _set_mode(trainer, training=True)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _set_mode(trainer, training=False)

    # When a finished run is resumed, Lightning calls on_fit_end but not on_train_end.
    on_train_end = on_fit_end = on_validation_start

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._backward_context.__exit__(type(exception), exception, exception.__traceback__)
        _set_mode(trainer, training=False)

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor
    ) -> None:
        if self._backward_and_step and not is_lightning_accumulating(trainer):
            self._backward_context.enter_context(step_during_backward(trainer.optimizers[0], loss))

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._backward_context.close()

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any
    ) -> None:
        if isinstance(optimizer, Optimizer):
            self._learning_rates[optimizer] = get_learning_rates(optimizer)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **kwargs: Any) -> None:
        """Every `log_every_n_steps` steps, log the metrics of the optimizers that have stepped."""
        learning_rates_by_optimizer = self._learning_rates
        self._learning_rates = {}
        if not learning_rates_by_optimizer:
            return
        step_count = trainer.global_step // len(learning_rates_by_optimizer)
        if not trainer.log_every_n_steps or step_count % trainer.log_every_n_steps:
            return
        for optimizer, learning_rates in learning_rates_by_optimizer.items():
            metrics = collect_metrics(optimizer, learning_rates)
            if len(trainer.optimizers) > 1:
                index = trainer.optimizers.index(optimizer)
                metrics = {f"{index}/{key}": value for key, value in metrics.items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step_count - 1)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Prevent a resume if `ckpt_path` was loaded without optimizers and training weights."""
        if trainer.ckpt_path and not trainer.optimizers:
            del checkpoint["optimizer_states"]

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Read the keys of releases 0.2 and 0.3. The optimizers' states are loaded afterwards."""
        is_resume = trainer.state.fn == "fit"
        if training_state := checkpoint.get("schuss_training"):  # 0.3: "state_dict" is averaged.
            if is_resume:
                strict = pl_module.strict_loading
                trainer.strategy.load_model_state_dict(training_state, strict=strict)
                _write_train_modes(checkpoint["optimizer_states"], training_state["modes"])
        elif averaged_weights := checkpoint.get("averaged_state_dict"):
            saved_weights = checkpoint["state_dict"]
            if not is_resume:  # 0.2: "state_dict" has the training weights.
                trainer.strategy.load_model_state_dict({"state_dict": averaged_weights})
            elif all(saved_weights[key] is weight for key, weight in averaged_weights.items()):
                raise _create_resume_error(trainer)  # 0.3, after validate(ckpt_path=...).


def _write_train_modes(optimizer_states: list[dict[str, Any]], modes: list[bool | None]) -> None:
    """Set Schedule-Free's mode in the saved states, which release 0.3 stored separately."""
    for state, mode in zip(optimizer_states, modes, strict=True):
        for group in state["param_groups"]:
            if mode is not None and "train_mode" in group:
                group["train_mode"] = mode


def _get_optimizers(trainer: pl.Trainer) -> list[Optimizer]:
    """Return the trainer's schuss optimizers."""
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Optimizer)]


def _set_mode(trainer: pl.Trainer, *, training: bool) -> None:
    """Switch the optimizers' mode. Outside of `fit`, leave the weights as they are."""
    if trainer.state.fn == "fit":
        for optimizer in _get_optimizers(trainer):
            if training:
                optimizer.train()
            else:
                optimizer.eval()


def _save_in_evaluation_mode(trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
    """Save a checkpoint in evaluation mode, and then restore each optimizer's mode."""
    with UninterruptibleExitStack() as exit_stack:
        for optimizer in _get_optimizers(trainer):
            if optimizer.training:
                exit_stack.callback(optimizer.train)
                optimizer.eval()
        type(trainer).save_checkpoint(trainer, *args, **kwargs)


def _create_resume_error(trainer: pl.Trainer) -> ValueError:
    """Return the error for resuming from a checkpoint that lacks its training weights."""
    return ValueError(
        f"cannot resume from ckpt_path={trainer.ckpt_path}: other weights were loaded into the "
        "module before it was saved, so it has no training weights for them. Resume from a "
        "checkpoint that fit wrote, or start a new run with load_from_checkpoint"
    )


def _validate_backward_and_step(trainer: pl.Trainer, module: pl.LightningModule) -> None:
    """Raise if anything could access the gradients between backward and the step."""
    conflicts = _find_overridden_hooks(module, pl.LightningModule, _MODULE_GRADIENT_HOOKS)
    for callback in trainer.callbacks:
        base = Callback if isinstance(callback, Callback) else pl.Callback
        conflicts += _find_overridden_hooks(callback, base, _CALLBACK_GRADIENT_HOOKS)
    if not module.automatic_optimization:
        conflicts.append("a training_step with automatic_optimization=False")
    if trainer.gradient_clip_val:
        conflicts.append(f"gradient_clip_val={trainer.gradient_clip_val}")
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and scaler.is_enabled():
        conflicts.append(f"the GradScaler of precision={trainer.precision!r}")
    if conflicts:
        raise ValueError(
            f"backward_and_step=True frees the gradients before {' and '.join(conflicts)} could "
            f"use them. {ALTERNATIVE}"
        )
    validate_step_during_backward(trainer.optimizers[0])


def _find_overridden_hooks(instance: object, base: type, hooks: tuple[str, ...]) -> list[str]:
    """Return the qualified names of the `hooks` in which `instance` differs from `base`."""
    class_name = type(instance).__name__
    return [f"{class_name}.{hook}" for hook in hooks if is_overridden(hook, instance, base)]
