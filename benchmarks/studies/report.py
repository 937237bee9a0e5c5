"""Prints and plots the results of the time-to-target study."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.studies.comparison import TimeToTargetResult
from benchmarks.studies.recipes import BASELINE
from benchmarks.tables import print_table


def describe_steps(result: TimeToTargetResult, name: str) -> str:
    """Format the mean steps to the target. If a seed missed it, omit the mean as biased."""
    step_counts = result.get_steps_to_target(name)
    if miss_count := step_counts.count(math.inf):
        return "not reached" + f" by {miss_count} of {len(step_counts)}" * (
            miss_count < len(step_counts)
        )
    bound = "≤ " * (result.lengths[0] in step_counts)
    spread = f" ({min(step_counts):.0f}–{max(step_counts):.0f})"
    return f"{bound}{statistics.mean(step_counts):.0f}{spread * (name != BASELINE)}"


def print_comparison(result: TimeToTargetResult, iteration_seconds: Mapping[str, float]) -> None:
    """Print each optimizer's steps and relative time to the target, and its setting."""
    seconds = {
        name: statistics.mean(result.get_steps_to_target(name)) * iteration_seconds[name]
        for name in iteration_seconds
    }
    print(f"Target: a test loss of {result.target:.4f}. Means, with the range of seeds.\n")
    rows = [
        [
            name,
            describe_steps(result, name),
            f"{1e3 * iteration_seconds[name]:.0f}",
            f"{seconds[name] / seconds[BASELINE]:.2f}" if seconds[name] < math.inf else "",
        ]
        for name in sorted(seconds, key=seconds.__getitem__)
    ]
    print_table(["optimizer", "steps to target", "ms an iteration", "time"], rows)
    keys = list(dict.fromkeys(key for setting in result.settings.values() for key in setting))
    rows = [
        [name, *(f"{setting[key]:g}" if key in setting else "" for key in keys)]
        for name, setting in result.settings.items()
    ]
    print_table(["optimizer", *keys], rows)


def plot_comparison(
    result: TimeToTargetResult, iteration_seconds: Mapping[str, float], path: Path
) -> None:
    """Plot each run's final loss against its duration, and save the figure to `path`."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for optimizer_index, (name, seed_results) in enumerate(result.results_by_optimizer.items()):
        style = dict(
            color=f"C{optimizer_index}", marker="s" if name == BASELINE else "o", alpha=0.7
        )
        for seed, seed_result in enumerate(seed_results):
            step_counts, losses = zip(*sorted(seed_result.scores.items()), strict=True)
            seconds = [step_count * iteration_seconds[name] for step_count in step_counts]
            axes.plot(seconds, losses, label=None if seed else name, **style)
    axes.axhline(result.target, color="0.3", linewidth=1, linestyle="--", label="AdamW's mean")
    axes.set(xlabel="seconds of a whole run", ylabel="its final test loss, for each seed")
    axes.set_xlim(left=0)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=90)
