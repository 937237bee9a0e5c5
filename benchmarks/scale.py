"""Checks and times sizes that are too large for the tests. Needs about 14 GiB of memory.

python -m benchmarks.scale
"""

import argparse
import gc
import re
from pathlib import Path

import torch

import schuss
from benchmarks.measure import CPU, TimedStep, measure_interleaved
from benchmarks.tables import describe_machine, print_table


def make_parameters(
    shapes: list[tuple[int, ...]], dtype: torch.dtype = torch.float32
) -> list[torch.Tensor]:
    """Return parameters of `shapes` whose values and gradients are all 1."""
    params = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def read_resident_mib() -> float:
    """Return this process's resident memory in MiB, after a garbage collection."""
    gc.collect()
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def check_large_tensor() -> None:
    """Check that each of over 2³¹ elements moves by exactly the learning rate."""
    (param,) = make_parameters([(2**15 + 1, 2**16 + 3)], torch.bfloat16)
    expected = 1.0
    for options in ({}, {"momentum": 0.5, "state_dtype": "int8"}):
        optimizer = schuss.SGD([param], lr=0.25, max_grad_norm=1e9, **options)
        optimizer.step()
        expected -= 0.25
        norm_error = abs(optimizer.grad_norm.item() ** 2 / param.numel() - 1)
        extrema = {extremum.item() for extremum in param.detach().aminmax()}
        if extrema != {expected} or norm_error > 1e-6:
            raise SystemExit(
                f"SGD with {options} gave a wrong update for {param.numel():,} elements"
            )
    print(f"All {param.numel():,} elements of one tensor were updated once.\n")


def measure_scaling() -> None:
    """Print AdamW's time and memory for a tensor count and for ten times that count."""
    rows = []
    for label, shape, base_count, dtype, options in (
        ("tensors of 512 elements", (512,), 10_000, torch.float32, {}),
        (
            "tensors of 2²⁰ elements, bfloat16, int8",
            (1024, 1024),
            115,
            torch.bfloat16,
            {"state_dtype": "int8"},
        ),
    ):
        timed_steps = {}
        sizes = {}
        for tensor_count in (base_count, 10 * base_count):
            name = f"{tensor_count:,} {label}"
            initial_mib = read_resident_mib()
            timed_steps[name] = TimedStep(
                schuss.AdamW(make_parameters([shape] * tensor_count, dtype), **options).step
            )
            timed_steps[name].step()
            sizes[name] = read_resident_mib() - initial_mib
        timings = measure_interleaved(timed_steps, CPU, rounds=11)
        rows += [
            [name, f"{1e3 * timings.get_median(name):.1f}", f"{sizes[name]:.0f}"] for name in sizes
        ]
        timed_steps.clear()
    print_table(["AdamW", "ms a step", "MiB in all"], rows)


def measure_sparse_adam() -> None:
    """Print SparseAdam's time when 4,096 of a million rows have a gradient."""
    timed_steps = {}
    for name, optimizer_class in (("schuss", schuss.SparseAdam), ("torch", torch.optim.SparseAdam)):
        embedding = torch.nn.Embedding(10**6, 64, sparse=True)

        def run_backward(embedding: torch.nn.Module = embedding) -> None:
            embedding.zero_grad()
            embedding(torch.randint(10**6, (4096,))).square().sum().backward()

        timed_steps[name] = TimedStep(
            optimizer_class(list(embedding.parameters())).step, run_backward
        )
    timings = measure_interleaved(timed_steps, CPU, rounds=41)
    rows = [
        [name, f"{1e3 * timings.get_median(name):.1f}", f"{timings.get_ratio(name, 'torch'):.2f}"]
        for name in timed_steps
    ]
    print_table(["SparseAdam", "ms a step", "over torch"], rows)


def measure_many_shapes() -> None:
    """Print the time of Muon's first step on 300 distinct shapes."""
    params = make_parameters([(16 + n % 20, 16 + n // 20) for n in range(300)])
    seconds = TimedStep(schuss.Muon(params).step).measure_wall_time(CPU)
    print(f"Muon's first step on 300 different shapes takes {seconds:.1f} s.\n")


def main() -> None:
    benchmarks = (
        measure_many_shapes,
        measure_sparse_adam,
        measure_scaling,
        check_large_tensor,
    )
    names = [benchmark.__name__ for benchmark in benchmarks]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    selected_names = parser.parse_args().only
    print(describe_machine(CPU), end="\n\n")
    for benchmark in benchmarks:
        if benchmark.__name__ in selected_names:
            benchmark()


if __name__ == "__main__":
    main()
