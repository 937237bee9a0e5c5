"""Plot schedules, a scheduler's groups, range tests and optimizer statistics."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler

from schuss.diagnostics import stats_plots
from schuss.diagnostics.range_test import RangeTest
from schuss.schedules import Schedule, Scheduler
from schuss.schedules.checks import parse_int
from schuss.torch_api.stats import Stats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

Schedules = Schedule | Sequence[Schedule] | Mapping[str, Schedule]
_MAX_POINTS = 2000  # Per line. This exceeds a figure's width in pixels.
_MAX_LEGEND_ROWS = 16
_VERBATIM_LINES: weakref.WeakSet[Line2D] = weakref.WeakSet()
"""The lines whose labels are user text. Several calls may draw on the same axes."""


def plot(
    subject: Schedules | Scheduler | RangeTest | Stats | Sequence[Stats] | Mapping[int, Stats],
    steps: int | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Draw `subject` with matplotlib, and return the figure. Nothing is stepped or changed.

    Args:
        subject: A schedule, a list of schedules, or a dict of them by label. A `Scheduler`, for
            the effective value of each group over time. The result of `find_lr`. The result of
            `optimizer.stats()`, or, for a heat map, a list of those or a dict of them by step.
        steps: The number of steps to show. By default the schedule's ``total_steps``.
        ax: The axes to draw on. By default a new figure is created.

    >>> from schuss.schedules import cosine, wsd
    >>> figure = plot([cosine(1000, warmup_steps=100), wsd(1000, decay_steps=200)])
    >>> figure.savefig("schedules.png")
    """
    # Validate before creating the figure, which pyplot would keep alive after an error.
    history = stats_plots.parse_history(subject)
    if steps is not None and (history or isinstance(subject, RangeTest | Stats)):
        raise ValueError("steps applies to schedules, not to a range test or to stats")
    if isinstance(subject, Stats) or history:
        if not any(history.values() if history else [subject]):
            raise ValueError("these stats are empty, since no weight had a gradient")
        ax = ax or _create_axes()
        if isinstance(subject, Stats):
            stats_plots.draw_parameter_ratios(ax, subject)
        elif history:
            stats_plots.draw_history(ax, history)
        return ax.figure.figure
    if isinstance(subject, RangeTest):
        ax = ax or _create_axes()
        _draw_range_test(ax, subject)
    elif isinstance(subject, Scheduler):
        x_steps = _sample_steps([subject.schedule], steps)
        lines = _compute_group_lines(subject, x_steps)
        ax = ax or _create_axes()
        _draw_groups(ax, x_steps, lines, subject.key)
    else:
        schedules = _label_schedules(subject)
        x_steps = _sample_steps([schedule for _, schedule in schedules], steps)
        curves = [(label, list(map(schedule, x_steps))) for label, schedule in schedules]
        ax = ax or _create_axes()
        for label, factors in curves:
            _VERBATIM_LINES.update(ax.plot(x_steps, factors, label=label))
        ax.set(xlabel="step", ylabel="factor")
        _draw_legend(ax, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    ax.grid(alpha=0.3)
    return ax.figure.figure  # The axes may be in a subfigure.


def _create_axes() -> Axes:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("schuss.plot needs matplotlib: pip install matplotlib") from error
    return pyplot.figure(figsize=(8, 4.5), layout="constrained").add_subplot()


def _draw_legend(ax: Axes, **style: Any) -> None:
    """Draw a legend that shows user text verbatim.

    By default, matplotlib omits a label that starts with "_" and parses "$...$" as mathtext.
    """
    other_handles = [
        handle for handle in ax.get_legend_handles_labels()[0] if handle not in _VERBATIM_LINES
    ]
    handles = [*other_handles, *(line for line in ax.lines if line in _VERBATIM_LINES)]
    legend = ax.legend(handles, [""] * len(handles), fontsize="small", **style)
    for handle, text in zip(handles, legend.get_texts(), strict=True):
        text.set_text(handle.get_label())
        if handle in _VERBATIM_LINES:
            text.set(parse_math=False, usetex=False)


def _label_schedules(subject: object) -> list[tuple[str, Schedule]]:
    if isinstance(subject, Mapping):
        labeled = [(str(label), schedule) for label, schedule in subject.items()]
    else:
        schedules = subject if isinstance(subject, list | tuple) else [subject]
        labeled = [(getattr(item, "__name__", None) or repr(item), item) for item in schedules]
    if not labeled or not all(callable(schedule) for _, schedule in labeled):
        hint = ""
        if isinstance(subject, LRScheduler):
            hint = " torch's schedulers cannot compute future values without being stepped."
        raise TypeError(
            "plot draws a schedule, a list or dict of schedules, a schuss.Scheduler, or the result "
            f"of find_lr or of stats(), not {subject!r}.{hint}"
        )
    return labeled


def _sample_steps(schedules: Sequence[Schedule], steps: int | None) -> list[int]:
    """Return evenly spaced steps from 0 to `steps`, which defaults to the longest schedule's."""
    if steps is None:
        steps = max(getattr(schedule, "total_steps", None) or 0 for schedule in schedules)
        if not steps:
            raise ValueError("this schedule has no total_steps: pass steps=, the number to draw")
    steps = parse_int("steps", steps, low=1)
    return [*range(0, steps, math.ceil(steps / _MAX_POINTS)), steps]


def _compute_group_lines(
    scheduler: Scheduler, x_steps: list[int]
) -> list[tuple[str, tuple[float, ...]]]:
    """Return (label, values) for each distinct line, highest first. Equal groups share one."""
    key = scheduler.key.partition("[")[0]
    groups = [
        (index, group)
        for index, group in enumerate(scheduler.optimizer.param_groups)
        if key in group
    ]
    values_by_group = zip(*map(scheduler.values_at, x_steps), strict=True)
    names_by_line: dict[tuple[float, ...], list[str]] = {}
    for (index, group), values in zip(groups, values_by_group, strict=True):
        lr_mult = float(group.get("lr_mult", 1)) if key == "lr" else 1
        line = tuple(value * lr_mult for value in values)
        names_by_line.setdefault(line, []).append(str(group.get("name", f"group {index}")))
    if len(names_by_line) == 1 and len(groups) > 1:
        return [("all groups", line) for line in names_by_line]
    lines = sorted(names_by_line, key=max, reverse=True)
    return [(_merge_group_names(names_by_line[line]), line) for line in lines]


def _merge_group_names(names: list[str]) -> str:
    """Return one label, such as ``layer_3`` for ``layer_3_decay`` and ``layer_3_no_decay``."""
    if len(names) == 1:
        return names[0]
    layers = {re.sub(r"_(no_)?decay", "", name) for name in names}
    if len(layers) == 1:
        return layers.pop()
    return ", ".join(names) if len(names) == 2 else f"{names[0]} and {len(names) - 1} more"


def _draw_groups(
    ax: Axes, x_steps: list[int], lines: list[tuple[str, tuple[float, ...]]], key: str
) -> None:
    from matplotlib import colormaps

    last_index = len(lines) - 1
    # The colors are ordered, so the legend needs only a sample of the lines.
    legend_indices = {
        round(row * last_index / (_MAX_LEGEND_ROWS - 1)) for row in range(_MAX_LEGEND_ROWS)
    }
    for index, (label, values) in enumerate(lines):
        color = colormaps["viridis"](0.9 * index / max(last_index, 1))
        (line,) = ax.plot(x_steps, values, color=color, label=f"_{label}")
        if index in legend_indices:
            line.set_label(label)
            _VERBATIM_LINES.add(line)
    peaks = [peak for _, values in lines if (peak := max(values)) > 0]
    if peaks and peaks[0] > 30 * peaks[-1]:  # A linear axis would hide the lowest lines.
        ax.set_yscale("log", nonpositive="mask")
        ax.set_ylim(peaks[-1] / 30, peaks[0] * 2)
    ax.set_xlabel("step")
    y_label = "learning rate" if key == "lr" else key.replace("_", " ")
    ax.set_ylabel(y_label, parse_math=False, usetex=False)
    _draw_legend(ax, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_range_test(ax: Axes, test: RangeTest) -> None:
    ax.plot(test.lrs, test.losses, color="C0", alpha=0.3, label="loss of each batch")
    ax.plot(test.lrs, test.smoothed, color="C0", label="smoothed")
    if test.suggestion is not None:
        label = f"suggestion: {test.suggestion:.1e}"
        ax.axvline(test.suggestion, color="C1", linestyle="--", label=label)
    min_loss = min(filter(math.isfinite, test.losses))
    initial_loss = max(test.losses[:5])
    # The diverged losses would compress the rest of the curve.
    if test.diverged and min_loss < initial_loss < math.inf:
        loss_range = initial_loss - min_loss
        ax.set_ylim(min_loss - 0.05 * loss_range, initial_loss + 0.5 * loss_range)
    ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
    _draw_legend(ax, loc="lower left")
