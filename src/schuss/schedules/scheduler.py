"""Apply a schedule to any optimizer.

A group's *base* is its ``initial_<key>``, and its *target* is the base times the schedule's factor.
Its actual value differs from the target if other code, such as ``ReduceLROnPlateau``, changed it.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from schuss._numbers import convert_to_float
from schuss._torch_internals import SCHEDULER_STEP_COUNT, SchedulerBase
from schuss._values import format_suggestion
from schuss.schedules.checks import parse_float, parse_int
from schuss.schedules.curves import Schedule, check_schedule
from schuss.schedules.optimizer_hooks import get_saved_groups, has_torch_scheduler, register_hooks
from schuss.schedules.position import convert_to_builtin, read_saved_position, resolve_next_position
from schuss.schedules.setting import (
    ParamGroup,
    Setting,
    get_param_groups,
    is_number,
    is_sequence,
    list_numeric_keys,
)

type GroupValues = list[float | None]
"""One number per scheduled group, or None for a group that has none."""


class Scheduler(SchedulerBase):
    """Applies a schedule to the learning rate, or to another hyperparameter, of every group.

    After ``t`` steps, ``group[key]`` is ``group["initial_<key>"] * schedule(t)``.
    ``initial_<key>`` is the value that a group has when a scheduler first sees it. A group is
    written only when the product changes, so a reduction by ``ReduceLROnPlateau`` persists while
    the schedule is constant. The optimizer and the scheduler may be built and loaded in any order.

    Args:
        optimizer: Any torch optimizer.
        schedule: A curve from `schuss.schedules`, or any function from step to factor.
        key: A numeric group key, such as ``"lr"``, ``"weight_decay"`` or ``"momentum"``, or an
            element of one, such as ``"betas[0]"``. Groups without the key are not changed.

    >>> import torch
    >>> from schuss.schedules import linear
    >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    >>> scheduler = Scheduler(optimizer, linear(4))
    >>> optimizer.step()
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.375]
    """

    _trusts_optimizer = False
    """Whether the state just loaded had no group values, so that the optimizer's must be used."""
    _loaded_values: GroupValues | None = None
    """The values from the optimizer's checkpoint, from its load until the position next changes."""

    # LRScheduler.__init__ is not called: it would fix the list of groups, and assume key="lr".
    def __init__(self, optimizer: Optimizer, schedule: Schedule, key: str = "lr") -> None:
        check_schedule(schedule)
        if type(self).get_lr is not Scheduler.get_lr:
            raise TypeError(
                f"{type(self).__name__} overrides get_lr(), which a schuss.Scheduler never calls. "
                "Pass the formula as schedule, a function from step to factor"
            )
        self.optimizer = optimizer
        self.schedule = schedule
        self._setting = Setting.parse(key)
        self._targets: GroupValues = []
        self._set_position(0)
        self._call_count = 1
        self._register_hooks()

    @property
    def key(self) -> str:
        """The group key that is scheduled."""
        return str(self._setting)

    def step(self, step: int | None = None, *, epoch: int | None = None) -> None:  # type: ignore[override]
        """Advance by one step, or jump to a given position.

        Args:
            step: The number of finished steps to jump to.
            epoch: torch's name for `step`.
        """
        position = resolve_next_position(self.last_epoch, "step", step, epoch)
        self._set_position(position, overwrite=self.last_epoch < 0)
        self._call_count += 1

    def values_at(self, step: int) -> list[float]:
        """Return the value of each scheduled group at a position, without changing anything.

        Args:
            step: The number of finished steps.
        """
        groups = self._get_scheduled_groups()
        return self._compute_values(groups, self._read_bases(groups), parse_int("step", step))

    def get_last_lr(self) -> list[float | Tensor]:
        """Return the current ``lr`` of each group, whichever key is scheduled."""
        return [_copy_number(group["lr"]) for group in self.optimizer.param_groups]

    def get_lr(self) -> list[float | Tensor]:
        """Return the same as `get_last_lr`."""
        return self.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and the groups' values if other code may have changed them.

        All entries have built-in types. The schedule itself is not saved.
        """
        # The values share an entry with the key, since a distributed checkpoint only loads into a
        # state dict that has the same entries as the saved one.
        is_only_writer = self._groups_match_targets() and not has_torch_scheduler(self.optimizer)
        entry = self.key if is_only_writer else (self.key, self._read_values(), list(self._targets))
        return {
            "key": entry,
            "last_epoch": convert_to_builtin(self.last_epoch),
            SCHEDULER_STEP_COUNT: convert_to_builtin(self._call_count),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a saved position, and set the groups' values for it.

        Args:
            state_dict: The state of a `Scheduler`, a classic schedule or a torch scheduler.
        """
        position = read_saved_position(state_dict)
        call_count = parse_int(
            SCHEDULER_STEP_COUNT, state_dict.get(SCHEDULER_STEP_COUNT, max(position + 1, 0))
        )
        key, values, targets = _parse_key_entry(state_dict.get("key", "lr"))
        if key != self.key:
            raise ValueError(f"state_dict was saved with key={key!r}, but key={self.key!r} here")
        groups = self._get_scheduled_groups()
        # Release 1 saved no values, even where a torch scheduler had set them.
        trusts_optimizer = not values and has_torch_scheduler(self.optimizer)
        if trusts_optimizer and self._loaded_values and len(self._loaded_values) == len(groups):
            self._setting.write_values(groups, self._loaded_values)
            self._targets = self._loaded_values
        elif values == targets and position >= 0:
            self._set_position(position, overwrite=True)
        elif len(values) == len(groups):
            self._setting.write_values(groups, values)
            self._targets = targets
        elif values:
            factor = _infer_external_factor(key, values, targets, len(groups))
            self._apply_external_factor(factor, max(position, 0))
        self.last_epoch = position
        self._call_count = call_count
        self._trusts_optimizer = trusts_optimizer

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_targets" not in state:  # Pickles of release 1 have none.
            groups = getattr(self.optimizer, "param_groups", [])
            self._targets = [None] * len(self._setting.read_floats(groups))
        self._register_hooks()  # Optimizers are pickled without their hooks.

    @property
    def base_lrs(self) -> list[float | Tensor]:
        """Each group's ``initial_lr``. Assign the list, or an element of it, to change them."""
        return _BaseLRs(self)

    @base_lrs.setter
    def base_lrs(self, lrs: Iterable[float | Tensor]) -> None:
        groups = self.optimizer.param_groups
        bases = [parse_float("each of base_lrs", lr) for lr in lrs]
        if len(bases) != len(groups):
            raise ValueError(f"base_lrs must have {len(groups)} values, not {len(bases)}")
        for group, base in zip(groups, bases, strict=True):
            group["initial_lr"] = base

    def _advance_to_step(self, step: int | None) -> None:
        position = resolve_next_position(self.last_epoch, "step", step, None)
        self._set_position(position, overwrite=True)

    def _set_position(self, step: int, *, overwrite: bool = False) -> None:
        """Move to `step`, and write the groups whose target changed, or with `overwrite` all."""
        if overwrite or not self._try_write_floats(step):
            self._write_targets(step, overwrite=overwrite)
        self.last_epoch = step
        self._trusts_optimizer = False
        self._loaded_values = None

    def _try_write_floats(self, step: int) -> bool:
        """Do the work of `_write_targets` if each group has a float, a float base and no scale."""
        groups = get_param_groups(self.optimizer)
        key = self._setting.key
        base_key = self._setting.base_key
        if self._setting.index is not None or not 0 < len(self._targets) == len(groups):
            return False
        for group in groups:
            has_floats = type(group.get(key)) is type(group.get(base_key)) is float
            if not has_floats or "lr_scale" in group:
                return False
        factor = self._compute_factor(step)
        targets: GroupValues = []
        for index, group in enumerate(groups):
            target = group[base_key] * factor
            targets.append(target)
            if target != self._targets[index]:
                group[key] = target
        self._targets = targets
        return True

    def _write_targets(self, step: int, *, overwrite: bool) -> None:
        groups = self._get_scheduled_groups()
        bases = self._read_bases(groups)
        targets = self._compute_targets(groups, bases, step)
        old_targets = chain([] if overwrite else self._targets, repeat(None))
        changed_targets = [
            None if target == old_target else target
            for target, old_target in zip(targets, old_targets, strict=False)
        ]
        for group, base in zip(groups, bases, strict=True):
            group[self._setting.base_key] = base
        self._setting.write_values(groups, changed_targets)
        self._targets = targets

    def _apply_external_factor(self, factor: float, step: int) -> None:
        """Move to `step`, and set each group to its target times `factor`."""
        self._set_position(step, overwrite=True)
        values = [target and target * factor for target in self._targets]
        self._setting.write_values(self._get_scheduled_groups(), values)

    def _compute_targets(
        self, groups: list[ParamGroup], bases: list[float | Tensor], step: int
    ) -> GroupValues:
        """Return the scheduled values, rounded as the groups would store them."""
        values = self._compute_values(groups, bases, step)
        return list(map(self._setting.round_to_dtype, groups, values))

    def _read_values(self) -> GroupValues:
        return self._setting.read_floats(self.optimizer.param_groups)

    def _groups_match_targets(self) -> bool:
        """Return whether the schedule has started, and no other code has changed a value since."""
        return self._read_values() == self._targets and self.last_epoch >= 0

    def _compute_values(
        self, groups: list[ParamGroup], bases: list[float | Tensor], step: int
    ) -> list[float]:
        factor = self._compute_factor(step)
        scales = map(self._setting.get_lr_scale, groups)
        return [float(base) * factor * scale for base, scale in zip(bases, scales, strict=True)]

    def _compute_factor(self, step: int) -> float:
        factor = self.schedule(step)
        if type(factor) is float and 0 <= factor < math.inf:
            return factor
        return parse_float(f"the schedule's factor at step {step}", factor)

    def _read_bases(self, groups: list[ParamGroup]) -> list[float | Tensor]:
        """Return each group's base, which for a group that has none yet is its current value."""
        bases = []
        # A group added later gets the constructor's tensor, which by then holds a scheduled value.
        base_by_tensor: dict[Tensor, float | Tensor] = {}
        for group in groups:
            value = self._setting.read_value(group)
            base = group.get(self._setting.base_key)
            if isinstance(value, Tensor):
                if base is None:
                    base = _copy_number(base_by_tensor.get(value, value))
                base_by_tensor.setdefault(value, base)
            base = value if base is None else base
            # Bases are kept on the CPU, so that a step does not synchronize with a device.
            bases.append(base.cpu() if isinstance(base, Tensor) else float(base))
        return bases

    def _get_scheduled_groups(self) -> list[ParamGroup]:
        """Return the groups that have the key. Raise if none does, or a value is not a number."""
        all_groups = get_param_groups(self.optimizer)
        groups = [group for group in all_groups if self._setting.key in group]
        for group in groups or all_groups[:1]:
            if not is_number(self._setting.read_value(group)):
                raise ValueError(self._format_key_error(group))
        return groups

    def _format_key_error(self, group: ParamGroup) -> str:
        key = self._setting.key
        choices = list_numeric_keys(group)
        if key not in group:
            problem = f"{type(self.optimizer).__name__} has no group key {key!r}"
        else:
            problem = f"{key} is {group[key]!r}, and only a float or a float tensor can be scaled"
        means_beta1 = key in ("momentum", "betas") and key not in choices
        hint = format_suggestion("betas[0]" if means_beta1 else self.key, choices) or "."
        return f"cannot schedule {self.key!r}: {problem}{hint} The choices are {choices}."

    def _schedule_new_groups(self) -> None:
        """Set the scheduled value in a group that was added mid-run, before its first step."""
        key = self._setting.key
        base_key = self._setting.base_key
        has_bases = [base_key in group for group in self.optimizer.param_groups if key in group]
        has_new_groups = len(has_bases) > len(self._targets) or not all(has_bases)
        if has_new_groups and self.last_epoch >= 0:
            self._set_position(self.last_epoch)

    def _snapshot_groups(self) -> list[tuple[list[int], object]]:
        """Return each group's parameter ids and base, on which `_targets` depends."""
        return [
            (list(map(id, group["params"])), convert_to_builtin(group.get(self._setting.base_key)))
            for group in self.optimizer.param_groups
        ]

    def _prepare_optimizer_load(self, checkpoint: object) -> None:
        """Validate the optimizer's `checkpoint`, and record what the post-hook needs."""
        saved_groups = get_saved_groups(checkpoint)
        self._setting.check_saved_groups(saved_groups)
        has_saved_bases = any(self._setting.base_key in group for group in saved_groups)
        self._before_load = self._groups_match_targets(), has_saved_bases, self._snapshot_groups()

    def _finish_optimizer_load(self) -> None:
        """Reach the state that loading the optimizer first would give. It may have new groups."""
        matched_targets, has_saved_bases, old_snapshot = vars(self).pop("_before_load")
        if self.last_epoch < 0:
            return
        loaded_values = self._read_values()
        if matched_targets and self._trusts_optimizer:
            self._targets = loaded_values
        elif matched_targets:
            if not has_saved_bases:
                self._drop_stale_bases()
            self._set_position(self.last_epoch, overwrite=True)
        elif old_snapshot != self._snapshot_groups():
            # Update only the targets, so that an external change persists in the new groups.
            groups = self._get_scheduled_groups()
            self._targets = self._compute_targets(groups, self._read_bases(groups), self.last_epoch)
        self._loaded_values = loaded_values if has_saved_bases else None

    def _drop_stale_bases(self) -> None:
        """Let a value that was loaded from a run without a scheduler become its group's base."""
        groups = self._get_scheduled_groups()
        targets = self._compute_targets(groups, self._read_bases(groups), self.last_epoch)
        for group, value, target in zip(groups, self._read_values(), targets, strict=True):
            if value != target:
                group.pop(self._setting.base_key, None)

    def _register_hooks(self) -> None:
        register_hooks(
            self.optimizer,
            before_load=self._prepare_optimizer_load,
            after_load=self._finish_optimizer_load,
            before_step=self._schedule_new_groups,
        )


class _BaseLRs(list[float | Tensor]):
    """The value of `Scheduler.base_lrs`, which writes an assigned element through to its group."""

    def __init__(self, scheduler: Scheduler) -> None:
        groups = scheduler.optimizer.param_groups
        super().__init__(_copy_number(group.get("initial_lr", group["lr"])) for group in groups)
        self._scheduler = scheduler

    def __setitem__(self, index: Any, value: Any) -> None:
        base_lrs = list(self._scheduler.base_lrs)
        base_lrs[index] = value
        self._scheduler.base_lrs = base_lrs
        super().__setitem__(index, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _infer_external_factor(
    key: str, values: GroupValues, targets: GroupValues, group_count: int
) -> float:
    """Return the factor by which other code had scaled all groups. Raise if the factors differ."""
    factors = [
        value / target if target else math.nan
        for value, target in zip(values, targets, strict=False)
        if value is not None and (value or target)
    ]
    if not all(math.isclose(factor, factors[0], rel_tol=1e-5) for factor in factors):
        raise ValueError(
            f"state_dict holds an externally modified {key} for each of {len(values)} groups, but "
            f"the optimizer has {group_count}. Load the optimizer first, and add new groups "
            "afterwards. Or call step(n) instead of loading, which discards those values"
        )
    return factors[0] if factors else 1.0


def _parse_key_entry(entry: object) -> tuple[str, GroupValues, GroupValues]:
    """Return the key, the groups' values and their targets from ``state_dict["key"]``."""
    if isinstance(entry, str):
        return entry, [], []
    if is_sequence(entry) and len(entry) == 3:
        key, values, targets = entry
        if isinstance(key, str) and is_sequence(values) and is_sequence(targets):
            return key, _parse_group_values(values), _parse_group_values(targets)
    raise ValueError(f"state_dict is not a scheduler's state: its entry 'key' is {entry!r}")


def _parse_group_values(values: Iterable[object]) -> GroupValues:
    name = "each value in a scheduler's state"
    return [None if value is None else convert_to_float(name, value) for value in values]


def _copy_number(value: float | Tensor) -> float | Tensor:
    if isinstance(value, Tensor):
        return value.detach().clone()
    # SequentialLR and ChainedScheduler save the result of `get_last_lr`, so avoid NumPy scalars.
    return float(value) if is_number(value) else value
