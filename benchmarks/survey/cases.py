"""Measures one feature through one interface on one model, in the current process."""

import atexit
import functools
import gc
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.measure import Timings
from benchmarks.survey.features import RUN_STEP_COUNT, Feature, Work, get_feature
from benchmarks.survey.first_step import measure_first_steps
from benchmarks.survey.interfaces import INTERFACES
from benchmarks.survey.models import TASK_BUILDERS, Task
from benchmarks.survey.recipe import Plan, Recipe
from benchmarks.survey.timed_model import TimedModel

TIME_READERS = {"wall": time.perf_counter, "cpu": time.process_time}


@dataclass(frozen=True)
class Effort:
    """The number of rounds, each with one run of either side, and of timed steps in a run.

    A run that times evaluations or checkpoints has `event_count` of them instead.
    """

    round_count: int
    step_count: int
    event_count: int


EFFORTS = {
    "perceptron": Effort(round_count=5, step_count=20, event_count=2),
    "vit": Effort(round_count=2, step_count=5, event_count=2),
    "qwen": Effort(round_count=1, step_count=3, event_count=1),
}
LARGE_MODEL = "qwen"


@dataclass(frozen=True)
class Case:
    """The names of a feature, an interface and a model."""

    feature: str
    interface: str
    model: str

    def get_feature(self) -> Feature:
        """Return the feature, with the baseline that it has under this interface."""
        return get_feature(self.feature, self.interface)

    def compute_priority(self) -> int:
        """Return 0 for the most informative cases for their cost, and more for the others."""
        feature = self.get_feature()
        is_large = self.model == LARGE_MODEL
        uses_framework = self.interface != "loop"
        is_long = uses_framework and feature.period > 1
        penalties = [not feature.is_common, uses_framework, is_large, is_long]
        if is_large and feature.multiplies_matrices:
            return len(penalties) + sum(penalties)
        return sum(penalties)


@dataclass(frozen=True)
class Result:
    """The timings of "schuss" and "baseline", and the duration of an iteration of the baseline."""

    timings: Timings
    iteration_seconds: float

    def compute_excess_seconds(self, work: Work) -> float:
        """Return the seconds that schuss adds to a run of `RUN_STEP_COUNT` steps."""
        ratio = self.timings.get_ratio("schuss", "baseline")
        return (ratio - 1) * self.timings.get_median("baseline") * work.count_occurrences()

    def compute_run_share(self, work: Work) -> float:
        """Return the excess seconds as a share of the baseline's `RUN_STEP_COUNT` iterations."""
        return self.compute_excess_seconds(work) / (RUN_STEP_COUNT * self.iteration_seconds)


@dataclass(frozen=True)
class RunTimes:
    """The duration of each timed piece of work in a run, and of each ordinary iteration."""

    work_seconds: Sequence[float]
    iteration_seconds: Sequence[float] = ()


@functools.cache
def get_task(model_name: str) -> Task:
    """Return the task whose model each run copies. It is the same in every process."""
    torch.manual_seed(0)
    return TASK_BUILDERS[model_name]()


def run_plan(case: Case, recipe: Recipe, plan: Plan, clock_name: str) -> TimedModel:
    """Run `plan` on a new copy of the case's model, and return that copy."""
    train = resolve_name(INTERFACES[case.interface].train_path)
    plan.output_directory.mkdir(exist_ok=True)
    gc.collect()  # The frameworks keep the last run's tensors in reference cycles.
    model = TimedModel(get_task(case.model), recipe.dtype, TIME_READERS[clock_name])
    train(model, recipe, plan)
    if not model.last_loss.isfinite():
        raise RuntimeError(f"the loss is {model.last_loss.item()}, so the timings are invalid")
    return model


def measure_run(case: Case, recipe: Recipe, directory: Path, clock_name: str) -> RunTimes:
    """Return the durations in one run of `recipe` that has the work of the case's feature."""
    feature = case.get_feature()
    effort = EFFORTS[case.model]
    event_steps = range(2, 2 * effort.event_count + 1, 2)

    def run(**events: Any) -> TimedModel:
        return run_plan(case, recipe, Plan(output_directory=directory, **events), clock_name)

    match feature.work:
        case Work.STARTUP:
            return RunTimes([run(step_count=2).get_startup_seconds()])
        case Work.RESUME:
            run(step_count=1, checkpoint_steps=range(1, 2))
            return RunTimes([run(step_count=3, resume_step=1).get_startup_seconds()])
        case Work.EVALUATION:
            model = run(step_count=event_steps.stop, evaluation_interval=event_steps.step)
            return RunTimes(model.get_update_seconds(1)[1::2])
        case Work.CHECKPOINT:
            model = run(step_count=event_steps.stop, checkpoint_steps=event_steps)
            return RunTimes(model.get_update_seconds(1)[1::2])
    timed_step_count = feature.period * math.ceil(effort.step_count / feature.period)
    warmup_count = 1 if feature.period == 1 else 2  # SOAP's first step only initializes.
    model = run(step_count=warmup_count + timed_step_count + 1)
    iterations = model.get_iteration_seconds(recipe.micro_batch_count)[warmup_count:]
    updates = model.get_update_seconds(recipe.micro_batch_count)[warmup_count:]
    durations = updates if feature.work is Work.STEP else iterations
    return RunTimes(
        list(map(statistics.fmean, batched(durations, feature.period))),
        list(map(statistics.fmean, batched(iterations, feature.period))),
    )


@functools.cache
def measure_reference_iteration(interface_name: str, model_name: str, clock_name: str) -> float:
    """Return the seconds of an iteration with torch's fused AdamW. This also starts a framework."""
    case = Case("AdamW", interface_name, model_name)
    with TemporaryDirectory() as directory:
        times = measure_run(case, case.get_feature().baseline, Path(directory), clock_name)
    gc.collect()
    gc.freeze()  # Later collections skip the objects of the imported libraries.
    atexit.register(gc.unfreeze)  # Otherwise Triton reports them as leaks.
    return statistics.median(times.iteration_seconds)


def measure_case(case: Case, directory: Path, clock_name: str) -> Result:
    """Alternate runs of the feature and of its baseline, which write under `directory`."""
    feature = case.get_feature()
    reference_seconds = measure_reference_iteration(case.interface, case.model, clock_name)
    if feature.work is Work.NEW_PROCESS:
        return Result(measure_first_steps(case.model, clock_name, rounds=1), reference_seconds)
    recipes = {"schuss": feature.recipe, "baseline": feature.baseline}
    seconds: dict[str, dict[int, float]] = {label: {} for label in recipes}
    iteration_seconds = []
    for round_index in range(EFFORTS[case.model].round_count):
        for label in sorted(recipes, reverse=round_index % 2 == 1):
            run_directory = directory / f"{label}-{round_index}"
            times = measure_run(case, recipes[label], run_directory, clock_name)
            seconds[label][round_index] = statistics.median(times.work_seconds)
            if label == "baseline":
                iteration_seconds += times.iteration_seconds
    return Result(Timings(seconds), statistics.median(iteration_seconds or [reference_seconds]))
