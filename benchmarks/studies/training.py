"""The studies' training loop, and the jobs that measure its final loss and its speed."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import schuss
from benchmarks.measure import TimedStep, measure_interleaved
from benchmarks.studies.recipes import BASELINE, build_optimizer, build_schedule
from benchmarks.studies.search import TUNING_SEED, Setting
from benchmarks.studies.tasks import Split, Text
from benchmarks.tables import describe_machine
from schuss._torch_internals import has_cpu_bfloat16_matmul

STEPS_PER_TIMING = 5


class Training:
    """The model, optimizer, scheduler and batch iterator of one run."""

    def __init__(self, task: Text, name: str, setting: Setting, steps: int, seed: int) -> None:
        torch.manual_seed(seed)
        self.task = task
        self.model = task.build_model()
        self.batches = task.iter_batches(seed)
        self.optimizer = build_optimizer(name, self.model, setting)
        self.scheduler = schuss.Scheduler(self.optimizer, build_schedule(setting, steps))

    def compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=has_cpu_bfloat16_matmul()):
            logits = self.task.compute_logits(self.model, inputs)
        return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())

    def run_steps(self, steps: int) -> None:
        """Train for `steps` steps."""
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.compute_loss(*next(self.batches)).backward()
            self.optimizer.step()
            self.scheduler.step()

    @torch.no_grad()
    def evaluate(self, split: Split) -> float:
        """Return the mean loss on `split`."""
        self.model.eval()
        inputs, labels = self.task.load_split(split)
        pairs = zip(inputs.split(self.task.batch), labels.split(self.task.batch), strict=True)
        return sum(self.compute_loss(x, y).item() * len(y) for x, y in pairs) / len(labels)


@dataclass(frozen=True)
class Run:
    """A job that returns a run's final loss: on the tuning split for the tuning seed, else test."""

    task: Text
    name: str
    setting: Setting
    steps: int
    seed: int

    def __call__(self) -> float:
        training = Training(self.task, self.name, self.setting, self.steps, self.seed)
        training.run_steps(self.steps)
        return training.evaluate("tune" if self.seed == TUNING_SEED else "test")


@dataclass(frozen=True)
class Timing:
    """A job that times whole iterations, interleaved so that other load affects all equally."""

    task: Text
    settings: Mapping[str, Setting]
    rounds: int

    def __call__(self) -> tuple[str, dict[str, float]]:
        """Return the machine's description, and each optimizer's seconds per iteration."""
        cpu = torch.device("cpu")
        timed_steps = {}
        for name, setting in self.settings.items():
            # Long enough that the learning rate stays above 0 in all rounds.
            training = Training(
                self.task, name, setting, STEPS_PER_TIMING * (self.rounds + 2), seed=0
            )
            timed_steps[name] = TimedStep(functools.partial(training.run_steps, STEPS_PER_TIMING))
        timings = measure_interleaved(timed_steps, cpu, self.rounds, warmup_rounds=1)
        baseline_seconds = timings.get_median(BASELINE) / STEPS_PER_TIMING
        return describe_machine(cpu), {
            name: baseline_seconds * timings.get_ratio(name, BASELINE) for name in timed_steps
        }
