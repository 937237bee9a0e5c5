"""The descriptions of a training run, which every interface can execute."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.survey.timed_model import TimedModel

OptimizerBuilder = Callable[[nn.Module], Optimizer]


@dataclass(frozen=True)
class Recipe:
    """One side of a comparison.

    Attributes:
        build_optimizer: Takes the model.
        build_scheduler: Takes the optimizer. Without it, Trainer builds its default scheduler.
        max_grad_norm: The limit of the interface's own clipping, which calls `clip_grad_norm_`.
        averaged_model_decay: The decay of an `AveragedModel`, which is saved with the model.
        dtype: The dtype of the weights.
        micro_batch_count: The number of backward passes in an iteration.
        uses_callback: Add schuss's callback under Trainer and Lightning.
        backward_and_step: Step during the last backward pass.
    """

    build_optimizer: OptimizerBuilder
    build_scheduler: Callable[[Optimizer], LRScheduler] | None = None
    max_grad_norm: float | None = None
    averaged_model_decay: float | None = None
    dtype: torch.dtype = torch.float32
    micro_batch_count: int = 1
    uses_callback: bool = False
    backward_and_step: bool = False

    def build(self, model: TimedModel) -> tuple[Optimizer, LRScheduler | None]:
        """Return the optimizer and the scheduler of `model`, and attach any `AveragedModel`."""
        optimizer = self.build_optimizer(model.network)
        if self.averaged_model_decay is not None:
            params = nn.ParameterList(model.network.parameters())  # FSDP2 refuses a deep copy.
            update = get_ema_multi_avg_fn(self.averaged_model_decay)
            model.average = AveragedModel(params, multi_avg_fn=update).requires_grad_(False)
            optimizer.register_step_post_hook(lambda *_: model.average.update_parameters(params))
        return optimizer, self.build_scheduler(optimizer) if self.build_scheduler else None


@dataclass(frozen=True)
class Plan:
    """The length of a run, and its events.

    Attributes:
        step_count: The run ends after this step. Steps count from 1.
        output_directory: Where checkpoints are written and read.
        evaluation_interval: Evaluate one batch after each multiple of this step.
        checkpoint_steps: Save a checkpoint after each of these steps.
        resume_step: Start from the checkpoint of this step, unless it is 0.
    """

    step_count: int
    output_directory: Path
    evaluation_interval: int | None = None
    checkpoint_steps: range = range(0)
    resume_step: int = 0

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the path of the checkpoint of `step`, as Trainer names it."""
        return self.output_directory / f"checkpoint-{step}"


def set_mode(optimizer: Optimizer, *, training: bool) -> None:
    """Call the optimizer's `train()` or `eval()`, if it has them."""
    if hasattr(optimizer, "train"):
        (optimizer.train if training else optimizer.eval)()
