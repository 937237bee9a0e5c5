"""`GradScaler` support: unscaling and skipping on the device, and a limit on overflows."""

import inspect
import math
import weakref
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from schuss._torch_internals import AMP_SCALING_ATTRIBUTE, is_fsdp1_shard, unscale_gradients
from schuss.backends.transfer import HostCopyQueue
from schuss.distributed import sharding
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.options.overflow import FOUND_INF, Overflow
from schuss.runtime.parameters import ParameterInfo, collect_parameters
from schuss.runtime.step_result import MAX_CONSECUTIVE_SKIPS, NON_FINITE_REMEDY
from schuss.torch_api.warnings import format_parameters

_GRAD_SCALE = "grad_scale"


def enable_amp_scaling(optimizer: torch.optim.Optimizer) -> None:
    """Ask a `GradScaler` to leave unscaling and skipping to `step()`, if that is safe.

    It requires `capturable=True`, because Lightning then refuses to clip the gradients.
    FSDP1 is excluded, because its scaler would not share an overflow with the other ranks.
    """
    groups = optimizer.param_groups
    if not all(group.get("capturable") for group in groups):
        return
    if not any(is_fsdp1_shard(param) for group in groups for param in group["params"]):
        setattr(optimizer, AMP_SCALING_ATTRIBUTE, True)


class LossScaleContext:
    """A context for one step, in which a `GradScaler` has set `found_inf` and `grad_scale`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._attributes = vars(optimizer)

    def __enter__(self) -> "LossScaleContext":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Remove the attributes after an error, or the scaler would reuse the stale scale."""
        if error_type:
            self._attributes.pop(FOUND_INF, None)
            self._attributes.pop(_GRAD_SCALE, None)

    def add_overflow_check(self, configs: list[GroupConfig]) -> list[GroupConfig]:
        """Return `configs` with the option that skips the step after an overflow."""
        found_inf = torch.as_tensor(self._attributes[FOUND_INF])  # An int 0 without gradients.
        tensor_scalars = {FOUND_INF: torch.where(found_inf == 0, 0.0, math.inf)}
        return [
            replace(
                config,
                tensor_scalars={**config.tensor_scalars, **tensor_scalars},
                static=_add_overflow_option(config.static),
            )
            for config in configs
        ]

    def unscale_gradients(self) -> None:
        """Unscale the gradients, unless the user has called `scaler.unscale_()`."""
        if (scale := self._attributes.get(_GRAD_SCALE)) is not None:
            unscale_gradients(self._optimizer, scale)


class OverflowMonitor:
    """Raises when a `GradScaler` has skipped `MAX_CONSECUTIVE_SKIPS` consecutive steps.

    With `capturable=True` the scaler calls `step()` after an overflow too, which then calls
    `record_step`. Otherwise it skips the call, and all that the optimizer sees of the step is a
    truth test of its attribute `AMP_SCALING_ATTRIBUTE`. So the monitor is that attribute's value.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self.overflow_count = 0  # A step that the scaler did not skip sets it to 0.
        self._pending_flags = HostCopyQueue[None]()
        setattr(optimizer, AMP_SCALING_ATTRIBUTE, self)

    def __bool__(self) -> bool:
        """Return False, and count a call of `GradScaler.step` as an overflow."""
        frame = inspect.currentframe()
        # Lightning tests the attribute too, several times in a step.
        if frame and frame.f_back and frame.f_back.f_code is torch.amp.GradScaler.step.__code__:
            self.overflow_count += 1
            # The scaler has not decided on this step yet, so the gradients are read here.
            if self.overflow_count >= MAX_CONSECUTIVE_SKIPS and self._find_non_finite():
                raise self._make_error()
        return False

    def record_step(self) -> None:
        """Count the scaler's `found_inf` flag once it reaches the host, without synchronizing."""
        found_inf = torch.as_tensor(getattr(self._optimizer, FOUND_INF))
        self._pending_flags.start_copy(found_inf.sum(), None)
        for has_overflow, _ in self._pending_flags.pop_completed():
            self.overflow_count = self.overflow_count + 1 if has_overflow else 0
        if self.overflow_count >= MAX_CONSECUTIVE_SKIPS:
            raise self._make_error()

    def _find_non_finite(self) -> list[ParameterInfo]:
        """Return the parameters whose gradients are not finite on this rank. This synchronizes."""
        parameters = collect_parameters(self._optimizer.param_groups)
        return [parameter for parameter in parameters if not _is_finite(parameter.tensor.grad)]

    def _make_error(self) -> RuntimeError:
        return RuntimeError(
            f"the gradients were not finite in {self.overflow_count} steps in a row"
            f"{format_parameters(self._find_non_finite())}, and the GradScaler skipped all of "
            f"them. {NON_FINITE_REMEDY}"
        )


def _is_finite(grad: Tensor | None) -> bool:
    if grad is None:
        return True
    values = grad.coalesce().values() if grad.is_sparse else sharding.get_local_tensor(grad)
    return bool(values.isfinite().all())


@lru_cache(maxsize=256)
def _add_overflow_option(static: StaticConfig) -> StaticConfig:
    return replace(
        static,
        options=(Overflow(), *static.options),
        tensor_scalar_names=static.tensor_scalar_names | {FOUND_INF},
    )
