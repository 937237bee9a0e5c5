"""Plot the update-to-weight ratio, across a network's depth and over time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.torch_api.stats import Stats, TensorStats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_RATIO_LABEL = "update / weight"
_MAX_TICK_LABELS = 32


def parse_history(subject: object) -> Mapping[int, Stats] | None:
    """Return `subject` as a dict by step if it is a non-empty list or dict of `Stats`, or None."""
    history = dict(enumerate(subject)) if isinstance(subject, list | tuple) else subject
    if not isinstance(history, dict) or not history:
        return None
    return history if all(isinstance(stats, Stats) for stats in history.values()) else None


def _is_matrix(row: TensorStats) -> bool:
    return len(row.shape) >= 2


def _is_nonfinite(row: TensorStats) -> bool:
    return not math.isfinite(row.grad_norm + row.update_norm + row.weight_norm)


def _set_name_ticks(axis: Axis, names: list[str], **style: Any) -> None:
    """Label `axis` with an evenly spaced sample of `names`, rendered verbatim."""
    indices = range(0, len(names), math.ceil(len(names) / _MAX_TICK_LABELS))
    labels = [names[index] for index in indices]
    axis.set_ticks(indices, labels, fontsize="x-small", parse_math=False, usetex=False, **style)


def draw_parameter_ratios(ax: Axes, stats: Stats) -> None:
    """Draw each parameter's update-to-weight norm ratio in one step, in the order of `stats`."""
    rows = list(stats.values())
    series = (("matrices", True, "o-", 0.9), ("biases and scales", False, ".", 0.5))
    for label, is_matrix, line_format, alpha in series:
        points = [
            (index, row.ratio)
            for index, row in enumerate(rows)
            if _is_matrix(row) == is_matrix and 0 < row.ratio < math.inf
        ]
        if points:
            ax.plot(*zip(*points, strict=True), line_format, label=label, alpha=alpha)
    nonfinite_indices = [index for index, row in enumerate(rows) if _is_nonfinite(row)]
    for index in nonfinite_indices:
        is_first = index == nonfinite_indices[0]
        ax.axvline(index, color="C3", alpha=0.5, label="not finite" if is_first else None)
    ax.axhspan(1e-4, 1e-2, color="0.5", alpha=0.1, label="usual for matrices")
    ax.set(yscale="log", ylabel=_RATIO_LABEL)
    _set_name_ticks(ax.xaxis, list(stats), rotation=90)
    ax.grid(alpha=0.3)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, fontsize="small", frameon=False)


def _compute_ratios(stats: Stats, *, by_layer: bool) -> dict[str, float]:
    """Return the ratio of each matrix or layer. Vectors are omitted, since many start at zero."""
    matrices = {name: row for name, row in stats.items() if _is_matrix(row)} or stats
    rows_by_label = defaultdict(list)
    for name, row in matrices.items():
        label = f"layer {row.layer}" if by_layer and row.layer is not None else name
        rows_by_label[label].append(row)
    ratios = {}
    for label, rows in rows_by_label.items():
        update_norm = math.hypot(*(row.update_norm for row in rows))
        weight_norm = math.hypot(*(row.weight_norm for row in rows))
        is_nonfinite = any(map(_is_nonfinite, rows))
        ratios[label] = math.nan if is_nonfinite else update_norm / (weight_norm or 1)
    return ratios


def draw_history(ax: Axes, history: Mapping[int, Stats]) -> None:
    """Draw a heat map of the ratios, with a column per step and a row per matrix or layer."""
    from matplotlib import colormaps, colors

    largest_stats = max(history.values(), key=len)
    by_layer = sum(map(_is_matrix, largest_stats.values())) > _MAX_TICK_LABELS
    steps = sorted(history)
    columns = [_compute_ratios(history[step], by_layer=by_layer) for step in steps]
    largest_column = _compute_ratios(largest_stats, by_layer=by_layer)
    names = list(dict.fromkeys(name for column in (largest_column, *columns) for name in column))
    ratios = np.array([[column.get(name, 0) for column in columns] for name in names], dtype=float)

    positive_ratios = ratios[ratios > 0] if (ratios > 0).any() else np.array([1e-3])
    max_ratio = positive_ratios.max()
    min_ratio = min(np.quantile(positive_ratios, 0.02), max_ratio / 10)
    mesh = ax.pcolormesh(
        steps,
        range(len(names)),
        ratios.clip(min=np.finfo(np.float32).tiny),  # On a log scale, 0 gets the color of NaN.
        cmap=colormaps["viridis"].with_extremes(bad="C3"),
        norm=colors.LogNorm(min_ratio, max_ratio),
    )
    label_suffix = " (red: not finite)" if np.isnan(ratios).any() else ""
    ax.figure.colorbar(mesh, ax=ax, label=_RATIO_LABEL + label_suffix)
    ax.set(xlabel="step")
    ax.invert_yaxis()
    _set_name_ticks(ax.yaxis, names)
