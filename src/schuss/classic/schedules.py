"""Step-indexed schedules that set an absolute learning rate: ``step(num_updates)``."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from schuss.schedules import cosine
from schuss.schedules.checks import parse_float, parse_int
from schuss.schedules.optimizer_hooks import get_saved_groups, has_torch_scheduler, register_hooks
from schuss.schedules.position import convert_to_builtin, read_saved_position, resolve_next_position
from schuss.schedules.setting import (
    LR,
    LR_RATIO_KEY,
    get_param_groups,
    get_relative_lrs,
    is_same_lr,
    share_base_lr,
)


class _StepSchedule(ABC):
    """Sets every group's ``lr``, preserving their initial ratios and applying any ``lr_scale``."""

    _has_loaded_lrs = False
    """Whether the groups still hold the learning rates from the optimizer's checkpoint."""

    def __init__(self, optimizer: Optimizer, lr: float) -> None:
        self.optimizer = optimizer
        self._base_lr = parse_float("lr", lr)
        self.lr = self._base_lr
        self.num_updates = 0
        self._record_lr_ratios()
        self._known_groups = len(optimizer.param_groups)
        self.step(0)
        self._register_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        groups = getattr(state["optimizer"], "param_groups", [])
        self._known_groups = len(groups)  # Pickles of releases 1 and 2 lack this count.
        vars(self).update(state)
        self._register_hooks()  # Optimizers are pickled without their hooks.

    @abstractmethod
    def _compute_lr(self, step: int) -> float:
        """Return the learning rate after `step` finished updates."""

    @property
    def last_epoch(self) -> int:
        """torch's name for `num_updates`."""
        return self.num_updates

    @last_epoch.setter
    def last_epoch(self, position: int) -> None:
        if position < 0:  # SequentialLR's constructor assigns this. Fail now, and not mid-run.
            raise ValueError(
                f"{type(self).__name__} does not support last_epoch={position}, which "
                "SequentialLR sets: use schuss.Scheduler there"
            )
        self.num_updates = parse_int("last_epoch", position)

    def step(self, num_updates: int | None = None, *, epoch: int | None = None) -> float:
        """Set and return the learning rate for a position, by default the next.

        Args:
            num_updates: The number of finished updates to jump to.
            epoch: torch's name for `num_updates`.
        """
        position = resolve_next_position(self.num_updates, "num_updates", num_updates, epoch)
        lr = self._compute_lr(position)
        self._record_new_group_ratios()
        self._apply_lr(lr)
        self.num_updates = position
        self._has_loaded_lrs = False
        return lr

    def get_lr(self) -> float:
        """Return the first group's learning rate."""
        return float(self.optimizer.param_groups[0]["lr"])

    def get_last_lr(self) -> float:
        """Return the first group's learning rate, as a float and not as torch's list."""
        return self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        """Return the number of finished updates."""
        return {"num_updates": convert_to_builtin(self.num_updates)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a saved position, and set the learning rate for it.

        Args:
            state_dict: The state of a classic schedule, a `Scheduler` or a torch scheduler.
        """
        groups = self.optimizer.param_groups
        # A chained torch scheduler may have scaled the saved learning rates after this one.
        keeps_lrs = self._has_loaded_lrs and has_torch_scheduler(self.optimizer)
        loaded_lrs = LR.read_floats(groups)
        self.step(read_saved_position(state_dict, low=0))
        if keeps_lrs:
            LR.write_values(groups, loaded_lrs)

    def _apply_lr(self, lr: float) -> None:
        _assign_lr(self.optimizer, lr)
        self.lr = lr

    def _get_peak_lr(self) -> float:
        return self._base_lr

    def _record_lr_ratios(self) -> None:
        """Store the ratios in the groups, where they are checkpointed and survive ``lr=0``."""
        groups = get_param_groups(self.optimizer)
        current_lrs = [float(group.get("lr") or 0) for group in groups]
        if any(LR_RATIO_KEY in group for group in groups):
            return
        # Equal nonzero learning rates imply a run without ratios, whatever `initial_lr` holds.
        if any(current_lrs) and share_base_lr(current_lrs, groups):
            return
        lrs = get_relative_lrs(groups)
        reference_lr = next((lr for lr in lrs if lr and is_same_lr(lr, self._base_lr)), max(lrs))
        if len(set(lrs)) > 1:
            for group, lr in zip(groups, lrs, strict=True):
                group[LR_RATIO_KEY] = lr / reference_lr

    def _record_new_group_ratios(self) -> None:
        """Give a group that was added with an explicit ``lr`` that value at the schedule's peak."""
        groups = self.optimizer.param_groups
        new_groups = groups[self._known_groups :]
        peak_lr = self._get_peak_lr()
        if new_groups and peak_lr:
            default_lr = getattr(self.optimizer, "defaults", {}).get("lr") or peak_lr
            inherited_lrs = [float(group["lr"]) for group in groups[: self._known_groups]]
            inherited_lrs.append(float(default_lr))
            for group in new_groups:
                group_lr = float(group["lr"])
                if not any(is_same_lr(group_lr, lr) for lr in inherited_lrs):
                    group.setdefault(LR_RATIO_KEY, group_lr / peak_lr)
        self._known_groups = len(groups)

    def _prepare_optimizer_load(self, checkpoint: object) -> None:
        saved_groups = get_saved_groups(checkpoint)
        LR.check_saved_groups(saved_groups)
        self._has_saved_ratios = any(LR_RATIO_KEY in group for group in saved_groups)

    def _finish_optimizer_load(self) -> None:
        """Reach the state that loading the optimizer first would give. It may have new groups."""
        groups = self.optimizer.param_groups
        if not vars(self).pop("_has_saved_ratios"):
            for group in groups:
                group.pop(LR_RATIO_KEY, None)
            self._record_lr_ratios()
        self._known_groups = len(groups)
        self._has_loaded_lrs = True
        # Keep the loaded learning rates if the recipe passes the position only to its next `step`,
        # or if a torch scheduler may have written them last.
        if self.num_updates and not has_torch_scheduler(self.optimizer):
            self.step(self.num_updates)

    def _register_hooks(self) -> None:
        register_hooks(
            self.optimizer,
            before_load=self._prepare_optimizer_load,
            after_load=self._finish_optimizer_load,
        )


class NoneSchedule(_StepSchedule):
    """A constant learning rate.

    Args:
        optimizer: Any torch optimizer.
        lr: The learning rate.
    """

    def _compute_lr(self, step: int) -> float:
        return self._base_lr


class WarmupSchedule(_StepSchedule):
    """``lr * min(t / warmup_updates, 1)``, and at least 1e-7.

    Args:
        optimizer: Any torch optimizer.
        lr: The peak learning rate.
        warmup_updates: The number of linear warm-up steps.

    >>> optimizer = torch.optim.SGD([torch.zeros(1)])
    >>> WarmupSchedule(optimizer, lr=0.5, warmup_updates=100).step(50)
    0.25
    """

    def __init__(self, optimizer: Optimizer, lr: float, warmup_updates: int) -> None:
        self.warmup_updates = parse_int("warmup_updates", warmup_updates)
        super().__init__(optimizer, lr)

    def _compute_lr(self, step: int) -> float:
        return max(self._base_lr * _compute_warmup_factor(step, self.warmup_updates), 1e-7)


class RSQRTSchedule(_StepSchedule):
    """The Transformer's schedule, with ``W = warmup_updates``.

    The learning rate is ``lr * min(t / W, 1) / √(max(W, t, 1) * hidden_size)``, and at least 1e-6
    (Vaswani et al., arXiv 1706.03762).

    Args:
        optimizer: Any torch optimizer.
        lr: A multiplier on the formula, usually 1 or 2.
        warmup_updates: The number of linear warm-up steps.
        hidden_size: The width of the model.

    >>> optimizer = torch.optim.SGD([torch.zeros(1)])
    >>> RSQRTSchedule(optimizer, lr=2.0, warmup_updates=100, hidden_size=256).step(400)
    0.00625
    """

    _MIN_LR = 1e-6

    def __init__(
        self, optimizer: Optimizer, lr: float, warmup_updates: int, hidden_size: int
    ) -> None:
        self.warmup_updates = parse_int("warmup_updates", warmup_updates)
        self.hidden_size = parse_int("hidden_size", hidden_size, low=1)
        self._base_lr = parse_float("lr", lr)
        if self._get_peak_lr() < self._MIN_LR:
            raise ValueError(
                f"RSQRTSchedule peaks at {self._get_peak_lr():.2g}, below its minimum of "
                f"{self._MIN_LR:g}, so the learning rate would never change. lr is a multiplier, "
                f"usually 1 or 2, not {lr}"
            )
        super().__init__(optimizer, lr)

    def _get_peak_lr(self) -> float:
        return self._base_lr / math.sqrt(max(self.warmup_updates, 1) * self.hidden_size)

    def _compute_lr(self, step: int) -> float:
        divisor = math.sqrt(max(self.warmup_updates, step, 1) * self.hidden_size)
        return max(
            self._base_lr * _compute_warmup_factor(step, self.warmup_updates) / divisor,
            self._MIN_LR,
        )


class CosineSchedule(_StepSchedule):
    """``lr`` times `schuss.schedules.cosine`. The attribute ``lr`` stays the peak learning rate.

    Args:
        optimizer: Any torch optimizer.
        lr: The peak learning rate.
        warmup_updates: The number of linear warm-up steps.
        total_updates: The step at which the learning rate reaches 0, including the warm-up.

    >>> optimizer = torch.optim.SGD([torch.zeros(1)])
    >>> CosineSchedule(optimizer, lr=0.5, warmup_updates=10, total_updates=110).step(60)
    0.25
    """

    def __init__(
        self, optimizer: Optimizer, lr: float, warmup_updates: int, total_updates: int
    ) -> None:
        self.warmup_updates = parse_int("warmup_updates", warmup_updates)
        self.total_updates = parse_int("total_updates", total_updates, low=1)
        if self.warmup_updates > self.total_updates:
            raise ValueError(
                f"warmup_updates ({warmup_updates}) must not exceed total_updates ({total_updates})"
            )
        super().__init__(optimizer, lr)

    def assign_learning_rate(self, optimizer: Optimizer, new_lr: float) -> None:
        """Set every group's ``lr`` to `new_lr` times its ``lr_ratio`` and ``lr_scale``.

        Args:
            optimizer: The optimizer whose groups are written.
            new_lr: The learning rate of a group whose factors are 1.
        """
        _assign_lr(optimizer, parse_float("new_lr", new_lr))

    def _compute_lr(self, step: int) -> float:
        return self.lr * cosine(self.total_updates, warmup_steps=self.warmup_updates)(step)

    def _apply_lr(self, lr: float) -> None:
        self.assign_learning_rate(self.optimizer, lr)


def _compute_warmup_factor(step: int, warmup_updates: int) -> float:
    return step / warmup_updates if step < warmup_updates else 1.0


def _assign_lr(optimizer: Optimizer, lr: float) -> None:
    groups = get_param_groups(optimizer)
    lrs = [lr * group.get(LR_RATIO_KEY, 1.0) * LR.get_lr_scale(group) for group in groups]
    LR.write_values(groups, lrs)
