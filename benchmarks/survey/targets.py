"""Times the work around the large kernels on a CPU, each row beside its baseline and its target.

    python -m benchmarks.survey.targets [--rows six six-clipped] [--clock cpu --threads 1]

The Llama has a width of 512 and 8 layers.
"""

import argparse
import functools
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import schuss
from benchmarks.comparisons import (
    BASELINES,
    FUSED_ADAMW,
    Implementation,
    StepFunction,
    make_implementation,
)
from benchmarks.measure import CLOCKS, CPU, TimedStep, Timings, measure_interleaved
from benchmarks.shapes import Shapes
from benchmarks.speed import build_workload
from benchmarks.survey.first_step import measure_first_steps
from benchmarks.survey.models import Task, build_llama_task, build_perceptron_task
from benchmarks.tables import describe_machine, format_duration, print_table

TimedSteps = Mapping[str, TimedStep]
"""The steps "schuss" and "baseline"."""
Measurement = Callable[[str, int], Timings]
"""Takes the name of a clock and a round count."""

SOAP_STEP_COUNT = 10  # One of them updates the eigenvectors.
MICRO_BATCH_COUNT = 4


@dataclass(frozen=True)
class Row:
    """A measurement, with an upper bound on schuss's time over the baseline's or in seconds."""

    description: str
    baseline: str
    measure: Measurement
    rounds: int
    max_ratio: float | None = None
    max_seconds: float | None = None

    def format_cells(self, timings: Timings) -> list[str]:
        """Return the description, the baseline's name, both times, their ratio and the verdict."""
        seconds = timings.get_median("schuss")
        ratio = timings.get_ratio("schuss", "baseline")
        cells = [self.description, self.baseline, format_duration(seconds)]
        cells += [format_duration(timings.get_median("baseline")), f"{ratio:.2f}"]
        if self.max_ratio is not None:
            return [*cells, f"{self.max_ratio:g}", "met" if ratio <= self.max_ratio else "MISSED"]
        if self.max_seconds is not None:
            verdict = "met" if seconds <= self.max_seconds else "MISSED"
            return [*cells, format_duration(self.max_seconds), verdict]
        return [*cells, "", ""]


def make_measurement(build_steps: Callable[[], TimedSteps], warmup_rounds: int = 2) -> Measurement:
    """Return a measurement that interleaves the steps that `build_steps` returns."""
    return lambda clock_name, rounds: measure_interleaved(
        build_steps(), CPU, rounds, warmup_rounds, CLOCKS[clock_name]
    )


def make_step_measurement(
    shapes: str | Shapes, implementation: Implementation, baseline: Implementation
) -> Measurement:
    """Return a measurement of two optimizers' steps on the same parameters of `shapes`."""

    def build_steps() -> TimedSteps:
        params, assign_gradients = build_workload(shapes, CPU, torch.float32)
        return {
            "schuss": TimedStep(implementation.build(params), assign_gradients),
            "baseline": TimedStep(baseline.build(params), assign_gradients),
        }

    return make_measurement(build_steps)


def build_torch_clipped_step(params: list[Tensor]) -> StepFunction:
    """Return `clip_grad_norm_` followed by torch's fused AdamW step."""
    optimizer = torch.optim.AdamW(params, fused=True)

    def step() -> None:
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return step


def build_llama_with_gradients() -> nn.Module:
    """Return the Llama after a backward pass."""
    task = build_llama_task()
    task.compute_loss().backward()
    return task.model


def build_adamw_pair() -> dict[str, torch.optim.Optimizer]:
    """Return schuss's AdamW and torch's fused one on the same Llama, each after a step."""
    params = list(build_llama_with_gradients().parameters())
    optimizers = {"schuss": schuss.AdamW(params), "baseline": torch.optim.AdamW(params, fused=True)}
    for optimizer in optimizers.values():
        optimizer.step()
    return optimizers


def build_state_dict_steps() -> TimedSteps:
    """Return `state_dict()`, with an untimed step before it."""
    return {
        label: TimedStep(optimizer.state_dict, optimizer.step)
        for label, optimizer in build_adamw_pair().items()
    }


def build_resume_steps() -> TimedSteps:
    """Return a save to memory, a load and a step."""

    def save_load_and_step(optimizer: torch.optim.Optimizer) -> None:
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        optimizer.load_state_dict(torch.load(file))
        optimizer.step()

    return {
        label: TimedStep(functools.partial(save_load_and_step, optimizer))
        for label, optimizer in build_adamw_pair().items()
    }


def build_accumulation_steps() -> TimedSteps:
    """Return whole iterations of `MICRO_BATCH_COUNT` micro-batches, with and without int8."""

    def run_iteration(task: Task, optimizer: torch.optim.Optimizer) -> None:
        for _ in range(MICRO_BATCH_COUNT):
            task.compute_loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    timed_steps = {}
    for label, grad_dtype in (("schuss", "int8"), ("baseline", None)):
        task = build_llama_task()
        optimizer = schuss.AdamW(task.model, lr=1e-6, grad_dtype=grad_dtype)
        timed_steps[label] = TimedStep(functools.partial(run_iteration, task, optimizer))
    return timed_steps


def build_soap_steps() -> TimedSteps:
    """Return `SOAP_STEP_COUNT` steps on the matrices of two of the Llama's identical blocks."""
    import pytorch_optimizer

    block_shapes = [(512, 512)] * 4 + [(1376, 512), (1376, 512), (512, 1376)]
    params, assign_gradients = build_workload(2 * block_shapes, CPU, torch.float32)

    def run_steps(optimizer: torch.optim.Optimizer) -> None:
        for _ in range(SOAP_STEP_COUNT):
            assign_gradients()
            optimizer.step()

    optimizers = {"schuss": schuss.SOAP(params), "baseline": pytorch_optimizer.SOAP(params)}
    for optimizer in optimizers.values():
        for _ in range(2):  # The first step only initializes, and the second may compile.
            assign_gradients()
            optimizer.step()
    return {
        label: TimedStep(functools.partial(run_steps, optimizer))
        for label, optimizer in optimizers.items()
    }


def build_scheduler_steps() -> TimedSteps:
    """Return the steps of two cosine schedulers, with an untimed optimizer step before each."""
    params, assign_gradients = build_workload(PERCEPTRON_SHAPES, CPU, torch.float32)
    assign_gradients()
    optimizer = schuss.AdamW(params)
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.cosine(10_000))
    torch_optimizer = torch.optim.AdamW(params, fused=True)
    torch_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(torch_optimizer, 10_000)
    return {
        "schuss": TimedStep(scheduler.step, optimizer.step),
        "baseline": TimedStep(torch_scheduler.step, torch_optimizer.step),
    }


def build_mode_switch_steps() -> TimedSteps:
    """Return `eval()` and `train()` with an EMA, and one step of torch's fused AdamW."""
    params = list(build_llama_with_gradients().parameters())
    optimizer = schuss.AdamW(params, ema_decay=0.999)

    def switch_modes() -> None:
        optimizer.eval()
        optimizer.train()

    return {
        "schuss": TimedStep(switch_modes, optimizer.step),
        "baseline": TimedStep(torch.optim.AdamW(params, fused=True).step),
    }


PERCEPTRON_SHAPES = [tuple(param.shape) for param in build_perceptron_task().model.parameters()]
_ADAMW = make_implementation("schuss.AdamW")
_TORCH_ADAMW = BASELINES[FUSED_ADAMW]
ROWS = {
    "six": Row(
        "AdamW on six small tensors",
        FUSED_ADAMW,
        make_step_measurement(PERCEPTRON_SHAPES, _ADAMW, _TORCH_ADAMW),
        rounds=2000,
        max_ratio=0.4,
    ),
    "six-clipped": Row(
        "The same with clipping",
        f"clip_grad_norm_, {FUSED_ADAMW}",
        make_step_measurement(
            PERCEPTRON_SHAPES,
            make_implementation("schuss.AdamW", max_grad_norm=1.0),
            Implementation(build_torch_clipped_step),
        ),
        rounds=2000,
        max_ratio=0.4,
    ),
    "small": Row(
        "AdamW on 500 small tensors",
        FUSED_ADAMW,
        make_step_measurement("small", _ADAMW, _TORCH_ADAMW),
        rounds=300,
        max_ratio=0.2,
    ),
    "schedule-free": Row(
        "Schedule-Free AdamW on 500 small tensors",
        FUSED_ADAMW,
        make_step_measurement(
            "small", make_implementation("schuss.ScheduleFreeAdamW"), _TORCH_ADAMW
        ),
        rounds=300,
    ),
    "scheduler": Row(
        "Scheduler.step()",
        "CosineAnnealingLR",
        make_measurement(build_scheduler_steps),
        rounds=2000,
    ),
    "first-step": Row(
        "Import, construction and first step of a new process, Llama",
        FUSED_ADAMW,
        functools.partial(measure_first_steps, "llama"),
        rounds=3,
        max_seconds=0.5,
    ),
    "state-dict": Row(
        "state_dict(), Llama",
        FUSED_ADAMW,
        make_measurement(build_state_dict_steps),
        rounds=21,
        max_seconds=1e-3,
    ),
    "resume": Row(
        "Save, load and a step, Llama",
        FUSED_ADAMW,
        make_measurement(build_resume_steps, warmup_rounds=1),
        rounds=7,
        max_ratio=1.1,
    ),
    "eval-train": Row(
        "eval() and train() with an EMA, Llama",
        f"a step of {FUSED_ADAMW}",
        make_measurement(build_mode_switch_steps),
        rounds=15,
    ),
    "int8-gradients": Row(
        "An iteration of four micro-batches of 16 tokens with int8 gradients, Llama",
        "unquantized gradients",
        make_measurement(build_accumulation_steps),
        rounds=15,
        max_ratio=1.05,
    ),
    "soap": Row(
        "Ten steps of SOAP on two blocks of the Llama",
        "pytorch_optimizer",
        make_measurement(build_soap_steps, warmup_rounds=0),
        rounds=3,
        max_ratio=0.5,
    ),
    "adafactor": Row(
        "Adafactor on ResNet-50",
        FUSED_ADAMW,
        make_step_measurement("resnet50", make_implementation("schuss.Adafactor"), _TORCH_ADAMW),
        rounds=31,
        max_ratio=1.0,
    ),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="instead of each row's own round count")
    args = parser.parse_args(arguments)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(f"{describe_machine(CPU)}, {args.clock} time", end="\n\n", flush=True)
    table = []
    for name in args.rows:
        row = ROWS[name]
        cells = row.format_cells(row.measure(args.clock, args.rounds or row.rounds))
        print(f"{name}:", *cells[2:], sep="  ", flush=True)
        table.append(cells)
    print()
    print_table(["work", "baseline", "schuss", "baseline", "ratio", "at most", ""], table)


if __name__ == "__main__":
    main()
