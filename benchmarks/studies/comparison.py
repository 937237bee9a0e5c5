"""Tunes each optimizer on a proxy model, then counts its steps to the baseline's loss."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from benchmarks.studies.recipes import BASELINE, SEARCH_GRIDS
from benchmarks.studies.runner import CachedJobRunner
from benchmarks.studies.search import (
    TUNING_SEED,
    Setting,
    StepsToTarget,
    find_steps_to_target,
    get_test_seeds,
    run_coordinate_search,
)
from benchmarks.studies.tasks import PROXY_WIDTH, Text
from benchmarks.studies.training import Run

TRIALS = 24


@dataclass(frozen=True)
class TimeToTargetResult:
    task: Text
    lengths: Sequence[int]
    target: float
    settings: Mapping[str, Setting]
    results_by_optimizer: Mapping[str, Sequence[StepsToTarget]]  # One per test seed.

    def get_steps_to_target(self, name: str) -> list[float]:
        """Return the steps that the optimizer `name` needed, for each test seed."""
        return [seed_result.steps for seed_result in self.results_by_optimizer[name]]


def get_run_length(task: Text, scale_index: int) -> int:
    """Return `task.steps` scaled by `2 ** (scale_index / 3)`."""
    return round(task.steps * 2 ** (scale_index / 3))


def get_tuning_steps(task: Text, name: str) -> int:
    """Return the length of a tuning run: about the expected steps to the target."""
    return get_run_length(task, 0 if name == BASELINE else -2)


def tune_setting(runner: CachedJobRunner, task: Text, name: str, trials: int = TRIALS) -> Setting:
    """Return the best setting at the proxy width, with the `base_width` that transfers it."""
    proxy_task, steps = replace(task, width=PROXY_WIDTH), get_tuning_steps(task, name)
    setting = run_coordinate_search(
        lambda setting: runner.get_result(Run(proxy_task, name, setting, steps, TUNING_SEED)),
        SEARCH_GRIDS[name],
        trials,
    )
    return setting | {"base_width": PROXY_WIDTH}


def measure_time_to_target(
    runner: CachedJobRunner, task: Text, settings: Mapping[str, Setting], seeds: int
) -> TimeToTargetResult:
    """Find each optimizer's steps to the baseline's mean test loss, for each test seed."""
    lengths = sorted({get_run_length(task, scale_index) for scale_index in range(-9, 3)})
    test_seeds = get_test_seeds(seeds)

    def get_loss(name: str, steps: int, seed: int) -> float:
        return runner.get_result(Run(task, name, settings[name], steps, seed))

    def search_seed(name: str, seed: int) -> StepsToTarget:
        if name == BASELINE:
            return StepsToTarget(task.steps, {task.steps: baseline_losses[seed]})
        initial_steps = get_tuning_steps(task, name)
        return find_steps_to_target(
            lambda steps: get_loss(name, steps, seed), target, lengths, initial_steps
        )

    baseline_losses = runner.map(
        lambda seed: get_loss(BASELINE, task.steps, seed), test_seeds, "baseline"
    )
    target = statistics.mean(baseline_losses.values())
    results_by_optimizer = runner.map(
        lambda name: [search_seed(name, seed) for seed in test_seeds],
        [*settings],
        "steps to target",
    )
    return TimeToTargetResult(task, lengths, target, settings, results_by_optimizer)
