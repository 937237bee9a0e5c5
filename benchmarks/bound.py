"""Measures the CPU bottlenecks other than the memory traffic of a single pass.

python -m benchmarks.bound
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import schuss
from benchmarks.comparisons import COMPARISONS, FUSED_SGD
from benchmarks.measure import CPU, TimedStep, measure_interleaved
from benchmarks.speed import build_workload
from benchmarks.tables import describe_machine, print_table

FORMATS = {
    "float32": (torch.float32, None),
    "float32, int8": (torch.float32, "int8"),
    "bfloat16": (torch.bfloat16, None),
    "bfloat16, int8": (torch.bfloat16, "int8"),
    "bfloat16, int4": (torch.bfloat16, "int4"),
}
LARGE_ROW_COUNT = 2**15
CACHED_ROW_COUNT = 2**6


def build_kernel_launch(params: list[Tensor], **options: str | None) -> Callable[[], None]:
    """Return a function that launches AdamW's kernel without the step's guards."""
    optimizer = schuss.AdamW(params, backend="llvm", **options)
    optimizer.step()
    (bucket,) = optimizer._executor.plans[None].buckets.values()
    grads = [param.grad for param in params]
    bucket.launcher.bind_tensors("grad", grads, np.array([grad.data_ptr() for grad in grads]))
    return lambda: bucket.launcher.run_kernels(range(len(bucket.program.kernels)))


def measure_arithmetic_bound() -> None:
    """Print each format's time per element, from memory and from the cache.

    A format that is no faster from the cache is compute-bound.
    """

    def build_timed_step(row_count: int, dtype: torch.dtype, state_dtype: str | None) -> TimedStep:
        param = torch.randn(row_count, 1024, dtype=dtype, requires_grad=True)
        param.grad = torch.randn_like(param)
        launch = build_kernel_launch([param], state_dtype=state_dtype)
        return TimedStep(lambda: [launch() for _ in range(LARGE_ROW_COUNT // row_count)])

    timed_steps = {
        f"{name} {row_count}": build_timed_step(row_count, *format)
        for name, format in FORMATS.items()
        for row_count in (LARGE_ROW_COUNT, CACHED_ROW_COUNT)
    }
    timings = measure_interleaved(timed_steps, CPU, rounds=15)
    rows = [
        [
            name,
            *(
                f"{1e9 * timings.get_median(f'{name} {row_count}') / LARGE_ROW_COUNT / 1024:.2f}"
                for row_count in (LARGE_ROW_COUNT, CACHED_ROW_COUNT)
            ),
        ]
        for name in FORMATS
    ]
    print_table(["AdamW, ns an element on one thread", "from memory", "in cache"], rows)


def measure_second_pass() -> None:
    """Print LARS's time by tensor size. Its second read is fast only from the cache."""
    rows = []
    for size_log2 in (18, 20, 22, 24):
        params = [
            torch.randn(2**size_log2, requires_grad=True) for _ in range(2 ** (27 - size_log2))
        ]
        for param in params:
            param.grad = torch.randn_like(param)
        implementations = COMPARISONS["LARS"].implementations
        timed_steps = {
            name: TimedStep(implementations[name].build(params)) for name in ("schuss", FUSED_SGD)
        }
        ratio = measure_interleaved(timed_steps, CPU, rounds=15).get_ratio("schuss", FUSED_SGD)
        rows.append([f"{params[0].nbytes >> 20} MiB", f"{ratio:.2f}"])
    print_table(["LARS on 512 MiB, in tensors of", f"over {FUSED_SGD}"], rows)


def measure_denormals() -> None:
    """Print the slowdown from denormal state, which arises where gradients stay 0."""
    params, _ = build_workload("resnet50", CPU, torch.float32)
    for param in params:
        param.grad = torch.zeros_like(param)

    def build_timed_step(optimizer: torch.optim.Optimizer, value: float, flush: bool) -> TimedStep:
        def fill_state() -> None:
            for entry in optimizer.state.values():
                for key in entry.keys() - {"step"}:
                    entry[key].fill_(value)

        def run_step() -> None:
            torch.set_flush_denormal(flush)
            optimizer.step()
            torch.set_flush_denormal(False)

        return TimedStep(run_step, fill_state)

    cases = {"normal": (1e-3, False), "denormal": (3e-45, False), "flushed": (3e-45, True)}
    optimizers = {"schuss": schuss.AdamW(params), "torch": torch.optim.AdamW(params, fused=True)}
    rows = []
    for name, optimizer in optimizers.items():
        timings = measure_interleaved(
            {case: build_timed_step(optimizer, *arguments) for case, arguments in cases.items()},
            CPU,
            rounds=31,
        )
        rows.append(
            [name, *(f"{timings.get_ratio(case, 'normal'):.2f}" for case in list(cases)[1:])]
        )
    print_table(["AdamW, over its time on normal state", "denormal", "set_flush_denormal"], rows)


def main() -> None:
    torch.set_num_threads(2)
    print(describe_machine(CPU), end="\n\n")
    measure_second_pass()
    measure_denormals()
    torch.set_num_threads(1)
    measure_arithmetic_bound()


if __name__ == "__main__":
    main()
