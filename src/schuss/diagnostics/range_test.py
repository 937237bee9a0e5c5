"""The learning rate range test (Smith, arXiv 1506.01186)."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from schuss._warnings import emit_warning
from schuss.diagnostics.rollback import preserve_training_state
from schuss.schedules.checks import parse_int, parse_positive_float
from schuss.schedules.setting import LR, ParamGroup, get_param_groups, get_relative_lrs

_WINDOW_SIZE = 5  # Batches per moving average, so that one outlier does not decide the result.


@dataclass(frozen=True)
class RangeTest:
    """The result of `find_lr`, which `schuss.plot` can draw.

    Attributes:
        suggestion: A tenth of the learning rate with the lowest smoothed loss, or None if the
            loss never decreased.
        diverged: Whether the test stopped early because the loss diverged.
        lrs: The learning rate of each step.
        losses: The loss of each step's batch, before its update.
        smoothed: The centered moving average of `losses`.
    """

    suggestion: float | None
    diverged: bool
    lrs: tuple[float, ...] = field(repr=False)
    losses: tuple[float, ...] = field(repr=False)
    smoothed: tuple[float, ...] = field(repr=False)


def find_lr[Batch](
    model: nn.Module,
    optimizer: Optimizer,
    batches: Iterable[Batch],
    loss_fn: Callable[[Batch], Tensor],
    *,
    min_lr: float = 1e-7,
    max_lr: float = 10.0,
    steps: int = 100,
    progress: bool = True,
) -> RangeTest:
    """Train with a geometrically increasing learning rate until the loss diverges, then roll back.

    Weights, gradients, buffers, the optimizer and the random number generators are restored, also
    after an error or Ctrl-C. That needs memory for one copy of each.

    Args:
        model: The model. It runs in its current mode, normally ``train()``.
        optimizer: Any optimizer of `model`. The test varies the largest ``lr`` among the groups,
            and the others keep their ratio to it. ``lr_mult`` is applied in addition.
        batches: A data loader, or any iterable. It is repeated if it is shorter than `steps`.
        loss_fn: Runs the model on one batch and returns the loss.
        min_lr: The first learning rate.
        max_lr: The last learning rate.
        steps: The number of learning rates to test.
        progress: Whether to show a progress bar.

    >>> import torch
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters())
    >>> batches = torch.randn(8, 64, 4)
    >>> loss_fn = lambda x: model(x).square().mean()
    >>> test = find_lr(model, optimizer, batches, loss_fn, progress=False)
    >>> 0.01 < test.suggestion < 0.2
    True
    """
    from tqdm.auto import tqdm

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if type(loss_fn).__module__ == nn.MSELoss.__module__ or not callable(loss_fn):
        raise TypeError(
            "loss_fn takes one batch and runs the model itself, as in "
            f"lambda batch: criterion(model(batch[0]), batch[1]), but it is {loss_fn!r}"
        )
    min_lr = parse_positive_float("min_lr", min_lr)
    max_lr = parse_positive_float("max_lr", max_lr)
    if min_lr >= max_lr:
        raise ValueError(f"min_lr ({min_lr:g}) must be below max_lr ({max_lr:g})")
    steps = parse_int("steps", steps, low=2)
    lrs = [min_lr * (max_lr / min_lr) ** (step / (steps - 1)) for step in range(steps)]
    lr_ratios = _compute_lr_ratios(get_param_groups(optimizer))
    process_groups = _find_process_groups(model)

    losses: list[float] = []
    diverged = False
    with (
        preserve_training_state(model, optimizer, batches),
        torch.enable_grad(),
        tqdm(total=steps, desc="range test", disable=not progress) as progress_bar,
    ):
        if callable(train := getattr(optimizer, "train", None)):
            train()  # An optimizer in evaluation mode cannot step.
        for lr, batch in zip(lrs, _cycle_batches(batches), strict=False):
            LR.write_values(optimizer.param_groups, [lr * ratio for ratio in lr_ratios])
            optimizer.zero_grad()
            loss = loss_fn(batch)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                actual = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
                raise TypeError(f"loss_fn must return a tensor with one element, not {actual}")
            losses.append(_average_across_ranks(process_groups, loss))
            progress_bar.set_postfix(lr=f"{lr:.1e}", loss=f"{losses[-1]:.4g}", refresh=False)
            progress_bar.update()
            diverged = _has_diverged(losses)
            if diverged:
                break
            loss.backward()
            optimizer.step()

    if not math.isfinite(losses[0]):
        raise ValueError(f"the loss is {losses[0]} before any update: check the model and the data")
    tested_lrs = lrs[: len(losses)]
    smoothed = _smooth_losses(losses)
    return RangeTest(
        suggestion=_suggest_lr(tested_lrs, smoothed),
        diverged=diverged,
        lrs=tuple(tested_lrs),
        losses=tuple(losses),
        smoothed=tuple(smoothed),
    )


def _compute_lr_ratios(groups: list[ParamGroup]) -> list[float]:
    """Return each group's learning rate relative to the largest, times its ``lr_scale``."""
    lrs = get_relative_lrs(groups)
    max_lr = max(lrs)
    return [lr / max_lr * LR.get_lr_scale(group) for lr, group in zip(lrs, groups, strict=True)]


def _find_process_groups(model: nn.Module) -> list[Any]:
    """Return the process groups over which DDP or FSDP trains `model`."""
    process_groups = [vars(module).get("process_group") for module in model.modules()]
    meshes = dict.fromkeys(getattr(param, "device_mesh", None) for param in model.parameters())
    for mesh in meshes:
        if mesh is not None:
            process_groups += mesh.get_all_groups()
    return [group for group in dict.fromkeys(process_groups) if group is not None]


def _average_across_ranks(process_groups: Sequence[Any], loss: Tensor) -> float:
    """Return the mean loss, so that all ranks stop at the same step and get the same result."""
    mean = loss.detach()
    for group in process_groups:
        mean = mean.float() / dist.get_world_size(group)
        dist.all_reduce(mean, group=group)
    return mean.item()


def _cycle_batches[Batch](batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield `batches` repeatedly. Raise if a pass over them yields nothing."""
    batch_count = 0
    while True:
        previous_count = batch_count
        for batch in batches:
            batch_count += 1
            yield batch
        if batch_count == previous_count:
            raise ValueError(
                f"batches ran out after {batch_count} steps: pass a list or a DataLoader, "
                "which can be repeated, or reduce steps"
            )


def _smooth_losses(losses: Sequence[float]) -> list[float]:
    """Return a centered moving average. A trailing one would shift the minimum to a higher lr."""
    radius = _WINDOW_SIZE // 2
    windows = (losses[max(0, i - radius) : i + radius + 1] for i in range(len(losses)))
    return [sum(window) / len(window) for window in windows]


def _has_diverged(losses: Sequence[float]) -> bool:
    """Return whether the loss is non-finite, or its recent mean is about twice the initial one."""
    if not math.isfinite(losses[-1]):
        return True
    if len(losses) <= _WINDOW_SIZE:
        return False
    initial_loss = sum(losses[:_WINDOW_SIZE]) / _WINDOW_SIZE
    recent_loss = sum(losses[-_WINDOW_SIZE:]) / _WINDOW_SIZE
    # A loss that starts near 0 may be signed, so its spread also bounds the tolerance.
    spread = max(losses[:_WINDOW_SIZE]) - min(losses[:_WINDOW_SIZE])
    tolerance = max(abs(initial_loss), 3 * spread, initial_loss - min(losses))
    return recent_loss > initial_loss + tolerance


def _suggest_lr(lrs: Sequence[float], smoothed: Sequence[float]) -> float | None:
    """Return a tenth of the learning rate with the lowest loss. Warn if it is at either end."""
    finite_indices = [index for index, loss in enumerate(smoothed) if math.isfinite(loss)]
    best_index = min(finite_indices, key=smoothed.__getitem__, default=0)
    if best_index < min(_WINDOW_SIZE, len(lrs) - 1) or not smoothed[best_index] < smoothed[0]:
        emit_warning(
            f"the loss did not fall at any lr from {lrs[0]:.1e} to {lrs[-1]:.1e}, so there is no "
            "suggestion. Lower min_lr or raise max_lr, and check that the optimizer holds the "
            "model's parameters."
        )
        return None
    if best_index == len(lrs) - 1:
        emit_warning(
            f"the loss was still falling at max_lr={lrs[-1]:g}, so the suggestion may be too low. "
            "Raise max_lr."
        )
    return lrs[best_index] / 10
