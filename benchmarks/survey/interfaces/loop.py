"""A plain training loop."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

import schuss
from benchmarks.survey.recipe import Plan, Recipe, set_mode
from benchmarks.survey.timed_model import TimedModel

CheckpointFunction = Callable[[nn.Module, Optimizer, Path], None]


def save_file(model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    """Write a checkpoint with `torch.save`."""
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def load_file(model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    """Load the checkpoint of `save_file`."""
    checkpoint = torch.load(path)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])


def run_iteration(model: TimedModel, optimizer: Optimizer, recipe: Recipe) -> None:
    """Run the passes of each micro-batch, and update the weights."""
    for _ in range(recipe.micro_batch_count - 1):
        model()["loss"].backward()
    if recipe.backward_and_step:
        schuss.backward_and_step(optimizer, model()["loss"])
        return
    model()["loss"].backward()
    if recipe.max_grad_norm is not None:
        nn.utils.clip_grad_norm_(model.network.parameters(), recipe.max_grad_norm, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def evaluate_model(model: TimedModel, optimizer: Optimizer) -> None:
    """Run one forward pass in evaluation mode."""
    model.eval()
    set_mode(optimizer, training=False)
    model()
    set_mode(optimizer, training=True)
    model.train()


def train(
    model: TimedModel,
    recipe: Recipe,
    plan: Plan,
    save_checkpoint: CheckpointFunction = save_file,
    load_checkpoint: CheckpointFunction = load_file,
) -> None:
    """Run `plan`."""
    model.start_timing()
    optimizer, scheduler = recipe.build(model)
    set_mode(optimizer, training=True)
    if plan.resume_step:
        load_checkpoint(model, optimizer, plan.get_checkpoint_path(plan.resume_step))
    for step in range(plan.resume_step + 1, plan.step_count + 1):
        run_iteration(model, optimizer, recipe)
        if scheduler is not None:
            scheduler.step()
        if plan.evaluation_interval and step % plan.evaluation_interval == 0:
            evaluate_model(model, optimizer)
        if step in plan.checkpoint_steps:
            save_checkpoint(model, optimizer, plan.get_checkpoint_path(step))
