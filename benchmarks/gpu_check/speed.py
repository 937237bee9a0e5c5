"""Times schuss's steps against torch's, and against a copy with the same memory traffic."""

import gc
import sys
from collections.abc import Callable

import torch

import schuss
from benchmarks.gpu_check.cases import (
    BASELINE_BUILDERS,
    COPY,
    SpeedCase,
    SpeedTable,
    capture_step,
    list_tables,
)
from benchmarks.gpu_check.failures import FailureCollector
from benchmarks.gpu_check.report import format_header, format_row
from benchmarks.measure import TimedStep, Timings, measure_interleaved
from benchmarks.shapes import Shapes
from benchmarks.speed import build_workload

SCHUSS = "schuss"
BASELINE = "baseline"
CLOCKS = dict(
    device=TimedStep.measure_device_time,
    wall=TimedStep.measure_wall_time,
    host=TimedStep.measure_host_time,
)
LEGEND = """Median microseconds. *Device* is between CUDA events, with the step queued ahead as in \
training. *Wall* is from an idle device until it is idle again, and *host* until `step()` returns. \
The copy moves as many bytes as one pass that reads the gradients, and reads and writes the \
weights and the state; clipping adds a read of the gradients. Baselines have the same weight \
dtype. Targets are for the device time on GPT-2."""
_INT8_GRADIENT_BYTES = 1 + 4 / 128  # for each element, with a float32 scale for each block
_RECOMPILE_LIMIT = 256  # Some peers compile for each shape.


def count_bytes_moved(optimizer: schuss.Optimizer, is_quantized: bool = False) -> int:
    """Return the least memory traffic of one step. `is_quantized` describes the gradients."""
    (group,) = optimizer.param_groups
    weight_bytes = sum(param.nbytes for param in group["params"])
    gradient_bytes = weight_bytes
    if is_quantized:
        gradient_bytes = int(_INT8_GRADIENT_BYTES * sum(map(torch.numel, group["params"])))
    gradient_read_count = 2 if group.get("max_grad_norm") else 1
    state_bytes = sum(report_row.state_bytes for report_row in optimizer.report().rows)
    return gradient_read_count * gradient_bytes + 2 * (weight_bytes + state_bytes)


def build_copy(byte_count: int, device: torch.device) -> TimedStep:
    """Return a copy that reads and writes `byte_count` bytes in all."""
    element_count = byte_count // 8 // 64 * 64  # keeps both rows aligned
    source, destination = torch.randn(2, element_count, device=device)
    return TimedStep(lambda: destination.copy_(source))


def build_optimizer(
    case: SpeedCase, shapes: Shapes, device: torch.device
) -> tuple[schuss.Optimizer, Callable[[], None]]:
    """Return an optimizer after its first step, and a function that replaces its gradients."""
    params, replace_gradients = build_workload(shapes, device, case.dtype)
    replace_gradients()
    optimizer = schuss.create(case.algorithm, params, backend="triton", **case.options)
    getattr(optimizer, "train", list)()
    if "grad_dtype" in case.options:  # Only a backward pass quantizes gradients.
        dense_grads = [param.grad for param in params]
        optimizer.zero_grad()
        torch.autograd.backward(params, dense_grads)
        replace_gradients = list
    optimizer.step()
    return optimizer, replace_gradients


def build_baseline(
    name: str, shapes: Shapes, dtype: torch.dtype, device: torch.device
) -> TimedStep:
    """Return the step of the baseline `name`, on its own weights."""
    params, replace_gradients = build_workload(shapes, device, dtype)
    replace_gradients()
    torch.compiler.config.recompile_limit = _RECOMPILE_LIMIT
    return TimedStep(BASELINE_BUILDERS[name](params), replace_gradients)


def measure_case(
    name: str,
    case: SpeedCase,
    shapes: Shapes,
    device: torch.device,
    failures: FailureCollector,
    has_targets: bool,
) -> None:
    """Print a row for each baseline. An exception in one does not stop the others."""
    optimizer, replace_gradients = build_optimizer(case, shapes, device)
    byte_count = count_bytes_moved(optimizer, "grad_dtype" in case.options)
    if case.options.get("capturable"):
        subject = TimedStep(capture_step(optimizer.step, device))
    else:
        subject = TimedStep(optimizer.step, replace_gradients)

    for baseline_name, max_ratio in case.max_ratios.items():
        with failures.capture_failure(f"{name} / {baseline_name}"):
            if baseline_name == COPY:
                baseline = build_copy(byte_count, device)
            else:
                baseline = build_baseline(baseline_name, shapes, case.dtype, device)
            timings = measure_pair(subject, baseline, device)
            del baseline
            label = baseline_name
            if baseline_name == COPY:
                bandwidth = byte_count / 1e9 / timings[0].get_median(BASELINE)
                label += f" of {byte_count / 1e6:.0f} MB, {bandwidth:.0f} GB/s"
            ratios = [timing.get_ratio(SCHUSS, BASELINE) for timing in timings[:2]]
            verdict = ""
            if has_targets and max_ratio:
                verdict = failures.check_limit(f"{name} / {baseline_name}", ratios[0], max_ratio)
            schuss_cells, baseline_cells = (
                [f"{1e6 * timing.get_median(key):.0f}" for timing in timings]
                for key in (SCHUSS, BASELINE)
            )
            ratio_cells = [f"{ratio:.3f}" for ratio in ratios]
            print(format_row(name, *schuss_cells, label, *baseline_cells, *ratio_cells, verdict))


def measure_pair(subject: TimedStep, baseline: TimedStep, device: torch.device) -> list[Timings]:
    """Return the interleaved timings of both steps on each of the CLOCKS."""
    round_count, warmup_count = (11, 2) if device.type == "cuda" else (1, 0)
    pair = {SCHUSS: subject, BASELINE: baseline}
    return [
        measure_interleaved(pair, device, round_count, warmup_count, clock)
        for clock in CLOCKS.values()
    ]


def print_tables(
    tables: list[SpeedTable], device: torch.device, failures: FailureCollector
) -> None:
    """Measure every case of `tables`, and print each row as soon as it is known."""
    columns = ("step", *CLOCKS, "against", *CLOCKS, "device ratio", "wall ratio", "at most")
    for table in tables:
        print(f"\n### {table.title}\n\n{format_header(*columns)}")
        for name, case in table.cases.items():
            gc.collect()  # frees the previous case's tensors
            with failures.capture_failure(f"{name} on {table.title}"):
                measure_case(name, case, table.shapes, device, failures, table.has_targets)


def main(device: torch.device) -> None:
    failures = FailureCollector()
    print(LEGEND)
    print_tables(list_tables(device), device, failures)
    failures.exit()


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
