"""Makes Hugging Face's `Trainer` save the model that it evaluates, and clip gradients once.

Trainer calls `optimizer.train()` before each batch and `optimizer.eval()` before an evaluation.
These hooks add evaluation mode for each save, and for the time after the run.
"""

import filecmp
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from schuss._optimizer_wrappers import unwrap_optimizer
from schuss.integrations import _framework_internals as internals
from schuss.integrations._trainer_arguments import differs_from_default
from schuss.integrations._trainer_fsdp import configure_sharded_run, prepare_without_upcast
from schuss.language import Optimizer
from schuss.torch_api.ema.trainer_check import ModeSwitchingCallback

_AVERAGED_MODEL = "averaged/model"  # Trainer would load a direct subdirectory as a PEFT adapter.
_TRAINING_MODEL = "training/model"  # Only release 0.3 wrote it.
# A checkpoint without this file is from a run in which Trainer clipped too, and resumes that way.
_CLIPPING_MARKER = "clipped_by_optimizer"
_MODEL_IS_AVERAGED = "model_is_averaged"  # A key of the run's metadata.
_RESUME_FILES = ("optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", "trainer_state.json")
_NON_MODEL_FILES = (*_RESUME_FILES, "pytorch_model_fsdp*", "averaged", "training", _CLIPPING_MARKER)


def attach_hooks(trainer: Trainer, hooks_class: Any) -> None:
    """Add `hooks_class(trainer)` ahead of the user's callbacks, unless `trainer` has one."""
    callbacks = trainer.callback_handler.callbacks
    if not any(isinstance(callback, hooks_class) for callback in callbacks):
        callbacks.insert(0, hooks_class(trainer))


def get_optimizer(trainer: Trainer) -> Optimizer:
    """Return the trainer's schuss optimizer, from inside any wrappers."""
    optimizer = unwrap_optimizer(trainer.optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"this callback requires a schuss optimizer, but trainer.optimizer is a "
            f"{type(optimizer)}. Set trainer.optimizer_cls_and_kwargs = optimizer(name)"
        )
    return optimizer


class TrainerHooks(TrainerCallback, ModeSwitchingCallback):
    """Switches the optimizer's mode, and adapts one Trainer's saving, loading and clipping."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._optimizer_clips = False
        self._resumed_from: Path | None = None
        self._pending_grad_norm: torch.Tensor | None = None
        internals.wrap_method(trainer, "save_model", self._save_model)
        internals.wrap_method(trainer, internals.TRAINER_RUN_EPOCH, self._run_interruptible)
        internals.wrap_method(trainer.callback_handler, "on_epoch_begin", self._run_interruptible)
        internals.wrap_method(trainer, internals.TRAINER_LOAD_BEST_MODEL, self._load_best_weights)
        internals.wrap_method(trainer, internals.TRAINER_LOAD_OPTIMIZER, self._load_optimizer)
        internals.wrap_method(trainer, internals.TRAINER_CLIP_GRAD_NORM, self._clip_gradients)
        internals.wrap_method(trainer, internals.TRAINER_GET_GRAD_NORM, self._get_grad_norm)
        prepare = functools.partial(prepare_without_upcast, trainer)
        internals.wrap_method(trainer.accelerator, "prepare", prepare)

    @property
    def _optimizer(self) -> Optimizer:
        return get_optimizer(self._trainer)

    def on_train_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        """Validate and configure the run, and switch to training mode."""
        optimizer = self._optimizer  # Raises if DeepSpeed's offload has replaced the optimizer.
        if self._trainer.is_deepspeed_enabled and optimizer.has_average:
            raise ValueError(
                "DeepSpeed passes flat copies of the weights to the optimizer, so averaged weights "
                "cannot be evaluated or saved. Use FSDP2, or remove ema_decay and Schedule-Free"
            )
        checkpoint = self._resumed_from
        trainer_clipped = checkpoint is not None and not (checkpoint / _CLIPPING_MARKER).exists()
        self._optimizer_clips = _replaces_trainer_clipping(optimizer, args) and not trainer_clipped
        self._resumed_from = None
        internals.get_run_metadata(self._trainer)[_MODEL_IS_AVERAGED] = optimizer.has_average
        configure_sharded_run(self._trainer, optimizer)
        optimizer.train()

    def on_step_begin(self, *_: Any, **kwargs: Any) -> None:
        """End the evaluation mode of an evaluation or a save, before other callbacks run."""
        self._optimizer.train()

    on_epoch_begin = on_epoch_end = on_step_begin

    def on_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
        """Write the optimizer's gradient norm into the tensor that Trainer is going to log."""
        if self._pending_grad_norm is not None and self._optimizer.grad_norm is not None:
            self._pending_grad_norm.copy_(self._optimizer.grad_norm)
        self._pending_grad_norm = None

    def on_train_end(self, *_: Any, **kwargs: Any) -> None:
        self._optimizer.eval()

    def _run_interruptible(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Switch to evaluation mode on an exception, so that weights loaded later are kept."""
        try:
            return run(*args, **kwargs)
        except BaseException:
            self._optimizer.eval()
            raise

    def _load_best_weights(self, load: Callable[[], None]) -> None:
        """Load the best model, and with weight averaging also its optimizer state."""
        self._optimizer.eval()
        load()
        checkpoint = self._trainer.state.best_model_checkpoint
        if checkpoint and self._optimizer.has_average and _has_optimizer_state(Path(checkpoint)):
            getattr(self._trainer, internals.TRAINER_LOAD_OPTIMIZER)(checkpoint)
            self._resumed_from = None

    def _clip_gradients(self, clip: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run Trainer's gradient clipping, unless the optimizer's replaces it."""
        return None if self._optimizer_clips else clip(*args, **kwargs)

    def _get_grad_norm(
        self, get_norm: Callable[..., Any], model: Any, grad_norm: Any = None
    ) -> Any:
        """Keep Trainer from reading and rewriting all gradients for a norm that the step computes.

        Under a `GradScaler`, Trainer's pass also unscales the gradients for the callbacks. Under
        DeepSpeed, Trainer reads the norm before the step.
        """
        trainer = self._trainer
        needs_own_pass = trainer.is_deepspeed_enabled or trainer.accelerator.scaler is not None
        step_computes_norm = self._optimizer.param_groups[0].get("max_grad_norm")
        if grad_norm is None and step_computes_norm and not needs_own_pass:
            grad_norm = torch.zeros((), device=trainer.args.device)
            self._pending_grad_norm = grad_norm
        return get_norm(model, grad_norm=grad_norm)

    def _save_model(
        self,
        save: Callable[..., None],
        output_dir: str | None = None,
        _internal_call: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the model in evaluation mode. In a checkpoint, also write schuss's own files."""
        trainer = self._trainer
        if trainer.is_in_train and trainer.optimizer is not None:
            self._optimizer.eval()  # The checkpoint's optimizer is then saved in this mode too.
        save(output_dir, _internal_call=_internal_call, **kwargs)
        directory = Path(output_dir or ".")
        is_checkpoint = directory.name == f"checkpoint-{trainer.state.global_step}"
        if _internal_call and is_checkpoint and trainer.args.should_save:
            self._write_checkpoint_files(directory)

    def _write_checkpoint_files(self, directory: Path) -> None:
        """Write the clipping marker, and link the model's files into `_AVERAGED_MODEL`."""
        directory.mkdir(parents=True, exist_ok=True)
        if self._optimizer_clips:
            (directory / _CLIPPING_MARKER).touch()
        else:
            (directory / _CLIPPING_MARKER).unlink(missing_ok=True)
        shutil.rmtree(directory / _AVERAGED_MODEL, ignore_errors=True)  # No resume reads it.
        if self._optimizer.has_average:
            ignore = shutil.ignore_patterns(*_NON_MODEL_FILES)
            target = directory / _AVERAGED_MODEL
            shutil.copytree(directory, target, ignore=ignore, copy_function=_link_or_copy)

    def _load_optimizer(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        """Load the optimizer's state, and make the model's weights consistent with it."""
        load(checkpoint)
        if checkpoint is None:
            return
        optimizer = self._optimizer
        directory = self._resumed_from = Path(checkpoint)
        if not optimizer.has_average:
            return
        if not _has_optimizer_state(directory):
            metadata = internals.get_run_metadata(self._trainer)
            if metadata.get(_MODEL_IS_AVERAGED) or _model_equals_average(directory):
                raise _create_resume_error(directory, "the optimizer's state")
        elif not optimizer.training:
            with optimizer._open_mode_switch() as modes:
                modes.write_averages()  # Trainer skips weights that it saved under legacy names.
        elif (directory / _TRAINING_MODEL).is_dir():
            internals.load_trainer_weights(self._trainer, str(directory / _TRAINING_MODEL))
        elif not self._trainer.is_fsdp_enabled and _model_equals_average(directory):
            raise _create_resume_error(directory, _TRAINING_MODEL)  # FSDP loads other files.


def _replaces_trainer_clipping(optimizer: Optimizer, args: TrainingArguments) -> bool:
    """Return whether the optimizer clips, and Trainer's limit is the default or no lower."""
    max_norm = optimizer.param_groups[0].get("max_grad_norm")
    is_default = not differs_from_default(args, "max_grad_norm")
    return bool(max_norm and (is_default or args.max_grad_norm >= max_norm))


def _has_optimizer_state(directory: Path) -> bool:
    """Return whether Trainer would load optimizer state, which requires the scheduler's too."""
    return any(directory.glob("optimizer*")) and (directory / "scheduler.pt").exists()


def _model_equals_average(directory: Path) -> bool:
    """Return whether the checkpoint's model is the averaged one. In release 0.2 it is not."""
    files = list((directory / _AVERAGED_MODEL).glob("*.safetensors"))
    return bool(files) and all(
        filecmp.cmp(file, directory / file.name, shallow=False) for file in files
    )


def _create_resume_error(directory: Path, missing: str) -> ValueError:
    return ValueError(
        f"cannot resume from {directory}: its model is the average, and {missing}, which holds "
        "the training weights, is missing. To start a new run from the averaged weights, load the "
        "model and omit resume_from_checkpoint"
    )


def _link_or_copy(source: str, target: str) -> None:
    """Create `target` as a hard link to `source`, or else as a copy."""
    try:
        os.link(source, target)
    except OSError:  # The file system has no hard links.
        shutil.copy2(source, target)
