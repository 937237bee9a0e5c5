"""Reports skipped steps, and steps that are valid but almost certainly unintended."""

from collections.abc import Callable, Mapping, Sequence

from schuss._warnings import emit_warning
from schuss.lowering.config import GroupConfig
from schuss.options.averaging import Averaging
from schuss.options.global_norm import CONSECUTIVE_SKIPS, SKIPPED_STEPS
from schuss.runtime.parameters import ParameterInfo, ParamGroup
from schuss.runtime.step_result import MAX_CONSECUTIVE_SKIPS, NON_FINITE_REMEDY
from schuss.torch_api.checkpoint.metadata import METADATA, get_metadata

_IDLE_STEP_THRESHOLD = 20
_MAX_LISTED_NAMES = 8


class StepMonitor:
    """Checks the first step of an optimizer, and its steps without gradients.

    Args:
        expects_ema: Whether `ema_*` options without `ema_decay` are an error.
    """

    def __init__(self, *, expects_ema: bool) -> None:
        self.has_stepped = False
        # Emitted at the first step. A load clears them.
        self.initialization_warnings: list[str] = []
        self._expects_ema = expects_ema
        self._idle_step_count = 0  # The steps without any gradient before the first real step.
        self._has_warned_idle = False

    def record_idle_step(self, groups: Sequence[ParamGroup]) -> None:
        """Warn once if all parameters are frozen, or if the first steps all lack gradients."""
        is_frozen = not any(param.requires_grad for group in groups for param in group["params"])
        self._idle_step_count += not self.has_stepped
        if not self._has_warned_idle and (
            is_frozen or self._idle_step_count == _IDLE_STEP_THRESHOLD
        ):
            self._has_warned_idle = True
            cause = (
                "all its parameters are frozen"
                if is_frozen
                else f"there was none in {_IDLE_STEP_THRESHOLD} steps"
            )
            emit_warning(
                f"schuss: the optimizer finds no gradient, so nothing trains: {cause}. Build it "
                "after anything that replaces or adds weights, such as PEFT or fully_shard"
            )

    def check_first_step(self, configs: Sequence[GroupConfig]) -> None:
        """Validate the EMA options, and emit the warnings about the initial weights."""
        if self._expects_ema:
            _check_ema_options(configs)
        while self.initialization_warnings:
            emit_warning(f"schuss: {self.initialization_warnings.pop(0)}")
        self.has_stepped = True


def _check_ema_options(configs: Sequence[GroupConfig]) -> None:
    """Raise if EMA options lack a decay. A checkpoint may set it until the first step."""
    set_keys = [key for key in Averaging.keys if any(config.values[key] for config in configs)]
    if set_keys and not any(config.static.get_option(Averaging) for config in configs):
        raise ValueError(
            f"no average is kept, in spite of {' and '.join(set_keys)}. Pass ema_decay too, or "
            "ema_decay=None if that is meant"
        )


def record_skipped_steps(
    groups: Sequence[ParamGroup],
    algorithm: str,
    skip_counts: Mapping[str, int],
    get_nonfinite_parameters: Callable[[], Sequence[ParameterInfo]],
    *,
    suppress_error: bool = False,
) -> None:
    """Write the skip counts to each group's metadata, and report them.

    The first skip emits a warning. Too many consecutive ones raise, unless `suppress_error` is set.
    """
    metadata = get_metadata(groups, algorithm)
    if skip_counts.items() <= metadata.items():
        return
    for group in groups:  # A new dict, because shallow copies of a group share the old one.
        group[METADATA] = {**group.get(METADATA, metadata), **skip_counts}
    if skip_counts[CONSECUTIVE_SKIPS] >= MAX_CONSECUTIVE_SKIPS and not suppress_error:
        raise RuntimeError(
            f"the gradients were not finite in {skip_counts[CONSECUTIVE_SKIPS]} steps in a row, "
            f"so no weight was updated{format_parameters(get_nonfinite_parameters())}. "
            f"{NON_FINITE_REMEDY}"
        )
    if not metadata[SKIPPED_STEPS]:
        emit_warning(
            f"schuss: skipped a step, because a gradient is not finite"
            f"{format_parameters(get_nonfinite_parameters())}. Later skips are only counted, in "
            "optimizer.skipped_steps"
        )


def format_parameters(parameters: Sequence[ParameterInfo]) -> str:
    """Return " (name, name, ...)", or "" if there are no parameters."""
    return f" ({format_names(parameters)})" if parameters else ""


def format_names(names: Sequence[object]) -> str:
    """Join the first `_MAX_LISTED_NAMES` names with commas, and count the rest."""
    listed_names = [str(name) for name in names[:_MAX_LISTED_NAMES]]
    if len(names) > _MAX_LISTED_NAMES:
        listed_names.append(f"and {len(names) - _MAX_LISTED_NAMES} more")
    return ", ".join(listed_names)
