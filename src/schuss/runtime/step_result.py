"""The results of a step: its global reductions, and a few scalars for each parameter.

They stay on the device. Stats and warnings are derived from them, and only those synchronize.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from schuss._warnings import emit_warning
from schuss.backends.launcher import get_widest_float
from schuss.backends.transfer import HostCopyQueue, is_host_readable
from schuss.distributed.gradient_presence import GradientPresenceCheck
from schuss.lowering.config import GroupConfig, StaticConfig
from schuss.options.global_norm import GRAD_NORM
from schuss.options.overflow import FOUND_INF
from schuss.runtime.parameters import ParameterInfo

GlobalValues = dict[Hashable, Tensor]

MAX_CONSECUTIVE_SKIPS = 100
"""This many consecutive steps with a non-finite gradient are an error, whatever skipped them."""
NON_FINITE_REMEDY = "Look for a NaN in the weights or the data, or lower the learning rate"


@dataclass(frozen=True)
class BucketMetrics:
    """The device scalars of one bucket's parameters. It holds no reference to their state."""

    parameters: Sequence[ParameterInfo]
    present: NDArray[np.bool_]
    names: Sequence[str]
    scalars: Tensor  # A row for each parameter, and a column for each name.
    # The scalars that skip a parameter's update unless finite, and the option that requires each.
    finite_checks: Mapping[str, str | None]

    @cached_property
    def gradient_count(self) -> int:
        return int(np.count_nonzero(self.present))

    def copy(self) -> "BucketMetrics":
        """Return a copy that a later run of the bucket does not overwrite."""
        return replace(self, scalars=self.scalars.clone())


class StepResult:
    """The result of an optimizer's last step."""

    def __init__(self) -> None:
        self.global_values: GlobalValues = {}
        self.presence_check = GradientPresenceCheck()
        self.static_configs: Sequence[StaticConfig] = ()  # One for each group.
        # Each gradient's norm in the last skipped step.
        self.skipped_step_norms: Tensor | None = None
        self._parameters: Sequence[ParameterInfo] = ()
        # The keys in `global_values` that skip the step unless finite, until they are known to be.
        self._required_finite: list[str] = []
        self._bucket_metrics: Sequence[BucketMetrics] = ()
        self._pending_norms = HostCopyQueue[tuple[BucketMetrics, str]]()
        self._consecutive_skips: dict[int, int] = {}  # By the id of each skipped weight.
        self.gradient_count = 0

    def begin_step(
        self, parameters: Sequence[ParameterInfo], device: torch.device, config: GroupConfig
    ) -> None:
        """Reset for a new step. `config` may be any group's, since they agree on skipping."""
        self.global_values = {}
        self._required_finite = []
        if FOUND_INF in config.tensor_scalars:
            self.global_values[FOUND_INF] = config.tensor_scalars[FOUND_INF]
            self._required_finite.append(FOUND_INF)
        if not config.static.skips_nonfinite:
            return
        self._required_finite.append(GRAD_NORM)
        if (
            self.skipped_step_norms is None
            or self.skipped_step_norms.device != device
            or parameters is not self._parameters
        ):
            with torch.inference_mode(False):
                self.skipped_step_norms = torch.zeros(
                    len(parameters), dtype=get_widest_float(device), device=device
                )
            self._parameters = parameters

    def record_gradient_norms(self, norms: Tensor) -> None:
        """Keep each parameter's gradient norm if the step is skipped, without synchronizing."""
        if not self.may_skip_for_norm or self.skipped_step_norms is None:
            return
        norm = self.global_values[GRAD_NORM]
        if is_host_readable(norm) and math.isfinite(norm):
            self._required_finite.remove(GRAD_NORM)
        else:
            kept_norms = self.skipped_step_norms
            torch.where(norm < math.inf, kept_norms, norms, out=kept_norms)

    @property
    def may_skip_for_norm(self) -> bool:
        """Whether the step requires a finite gradient norm, which is not known to be finite."""
        return GRAD_NORM in self._required_finite

    def end_step(
        self, statics: Sequence[StaticConfig], bucket_metrics: Sequence[BucketMetrics]
    ) -> None:
        """Record the buckets' scalars, and start copying those that skip single weights."""
        self.static_configs = statics
        self._bucket_metrics = bucket_metrics
        self.gradient_count = 0
        for metrics in bucket_metrics:
            self.gradient_count += metrics.gradient_count
            for name, option_name in metrics.finite_checks.items():
                if option_name:
                    norms = metrics.scalars[:, metrics.names.index(name)]
                    # A skipped step has its own warning.
                    norms = self.select_unless_skipped(norms, 0.0)
                    self._pending_norms.start_copy(norms, (metrics, option_name))

    def _mask_on_overflow(self, norms: Tensor) -> Tensor:
        """Return `norms`, or zeros after an overflow, which `skipped_steps` does not count."""
        overflow = self.global_values.get(FOUND_INF)
        return norms if overflow is None else norms.where(overflow.to(norms.device) == 0, 0.0)

    def get_shared_state_inputs(self) -> GlobalValues:
        """Return the global reductions from which the shared state is updated."""
        if not self.may_skip_for_norm:
            return self.global_values
        return self.global_values | {
            GRAD_NORM: self._mask_on_overflow(self.global_values[GRAD_NORM])
        }

    def is_skipped(self, *, wait: bool = False) -> bool:
        """Return whether the step is skipped. Without `wait`, values on a device are ignored."""
        for name in self._required_finite:
            value = self.global_values[name]
            if (wait or is_host_readable(value)) and not math.isfinite(value):
                return True
        return False

    def select_unless_skipped(self, new: Tensor, if_skipped: Tensor | float) -> Tensor:
        """Return `new`, or `if_skipped` in a skipped step, without synchronizing."""
        for name in self._required_finite:
            new = new.where(self.global_values[name].to(new.device) < math.inf, if_skipped)
        return new

    def get_nonfinite_parameters(self) -> list[ParameterInfo]:
        """Return the parameters that caused the last skipped step. This synchronizes."""
        norms = [] if self.skipped_step_norms is None else self.skipped_step_norms.tolist()
        return list(compress(self._parameters, (not math.isfinite(norm) for norm in norms)))

    def iter_parameter_metrics(self) -> Iterator[tuple[ParameterInfo, dict[str, float], bool]]:
        """Yield each parameter, its scalars, and whether it was updated. This synchronizes."""
        for metrics in self._bucket_metrics:
            rows = zip(metrics.parameters, metrics.scalars.tolist(), strict=True)
            for parameter, values in compress(rows, metrics.present):
                scalars = dict(zip(metrics.names, values, strict=True))
                is_updated = _are_finite(scalars[name] for name in metrics.finite_checks)
                yield parameter, scalars, is_updated

    def warn_about_nonfinite(self) -> None:
        """Report the weights that were skipped, in the steps whose norms have arrived."""
        if not self._pending_norms:
            return
        for norms, (metrics, option_name) in self._pending_norms.pop_completed():
            if _are_finite(norms) and not self._consecutive_skips:
                continue
            for parameter, norm in compress(
                zip(metrics.parameters, norms, strict=True), metrics.present
            ):
                if math.isfinite(norm):
                    self._consecutive_skips.pop(id(parameter.tensor), None)
                else:
                    self._report_skipped_weight(parameter, option_name)

    def _report_skipped_weight(self, parameter: ParameterInfo, option_name: str) -> None:
        """Count a skipped update, and warn of it or raise at the limit."""
        skip_count = self._consecutive_skips.get(id(parameter.tensor), 0) + 1
        self._consecutive_skips[id(parameter.tensor)] = skip_count
        if skip_count >= MAX_CONSECUTIVE_SKIPS:
            raise RuntimeError(
                f"the gradient of {parameter} was not finite in {skip_count} steps in a row, and "
                f"{option_name} skipped its update in all of them. {NON_FINITE_REMEDY}"
            )
        emit_warning(
            f"schuss: the gradient of {parameter} was not finite, so {option_name} skipped its "
            "update in one step"
        )


def _are_finite(values: Iterable[float]) -> bool:
    return all(map(math.isfinite, values))
