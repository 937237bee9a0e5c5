"""Measures the bytes per parameter of each format, and the savings of `backward_and_step`.

python -m benchmarks.memory
python -m benchmarks.memory --backward  # only the time and memory of whole iterations
"""

import argparse
import ctypes
import sys
import weakref

import torch
from torch import Tensor

import schuss
from benchmarks.measure import TimedStep, measure_interleaved, measure_peak_extra_bytes
from benchmarks.speed import build_workload
from benchmarks.tables import describe_machine, print_table
from benchmarks.text import ByteTransformer, Corpus

CPU = torch.device("cpu")
MIB = 2**20
FORMATS = {
    "torch AdamW": (torch.optim.AdamW, torch.float32, dict(fused=True)),
    "AdamW, int8 state": (schuss.AdamW, torch.float32, dict(state_dtype="int8")),
    "Lion, int8 state": (schuss.Lion, torch.float32, dict(state_dtype="int8")),
    "AdamW, bfloat16": (schuss.AdamW, torch.bfloat16, {}),
    "AdamW, bfloat16 compensated": (schuss.AdamW, torch.bfloat16, dict(rounding="compensated")),
    "AdamW, bfloat16, int8 state": (schuss.AdamW, torch.bfloat16, dict(state_dtype="int8")),
    "AdamW, bfloat16, int4 state": (schuss.AdamW, torch.bfloat16, dict(state_dtype="int4")),
}


def count_storage_bytes(tensors: list[Tensor]) -> int:
    """Return the total size of the storages of `tensors`."""
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def measure_formats(list_name: str) -> None:
    """Print the bytes per parameter of each format, for the shape list `list_name`."""
    rows = []
    for name, (optimizer_class, dtype, options) in FORMATS.items():
        params, assign_gradients = build_workload(list_name, CPU, dtype)
        assign_gradients()
        optimizer = optimizer_class(params, **options)
        optimizer.step()
        state_bytes = count_storage_bytes(
            [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        )
        total_bytes = (
            count_storage_bytes(params)
            + count_storage_bytes([param.grad for param in params])
            + state_bytes
        )
        sizes = [state_bytes, total_bytes]
        if optimizer_class is not torch.optim.AdamW:
            sizes.append(
                count_storage_bytes(params)
                + state_bytes
                + measure_peak_gradient_bytes(optimizer, params)
            )
        parameter_count = sum(param.numel() for param in params)
        rows.append(
            [name, *(f"{size / parameter_count:.3f}" for size in sizes), *[""] * (3 - len(sizes))]
        )
    print_table([f"bytes a parameter, {list_name}", "state", "total", "peak, in backward"], rows)


def measure_peak_gradient_bytes(optimizer: schuss.Optimizer, params: list[Tensor]) -> int:
    """Return the peak bytes of live gradients during `backward_and_step`."""
    optimizer.zero_grad()
    live_bytes = []
    gradient_refs = []

    def record_gradient(param: Tensor) -> None:
        gradient_refs.append(weakref.ref(param.grad))
        live_bytes.append(
            count_storage_bytes(
                [grad for reference in gradient_refs if (grad := reference()) is not None]
            )
        )

    for param in params:
        param.register_post_accumulate_grad_hook(record_gradient)
    schuss.backward_and_step(optimizer, sum(param.sum() for param in params))
    return max(live_bytes)


def measure_backward_and_step(rounds: int) -> None:
    """Print the time and peak memory of an iteration with and without `backward_and_step`."""
    batch = next(Corpus().iter_batches(seed=0, size=2))
    timed_steps = {}
    for name in ("ordinary loop", "backward_and_step"):
        model = ByteTransformer(width=768, depth=6)
        optimizer = schuss.AdamW(model)

        def run_iteration(name=name, model=model, optimizer=optimizer) -> None:
            if name == "backward_and_step":
                schuss.backward_and_step(optimizer, model.compute_loss(batch))
            else:
                model.compute_loss(batch).backward()
                optimizer.step()
                optimizer.zero_grad()

        timed_steps[name] = TimedStep(run_iteration)
    timings = measure_interleaved(timed_steps, CPU, rounds, warmup_rounds=3)
    if sys.platform == "linux":  # Unmap freed blocks immediately from here on.
        ctypes.CDLL("libc.so.6").mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD
    rows = [
        [
            name,
            f"{1e3 * timings.get_median(name):.0f}",
            f"{measure_peak_extra_bytes(timed_step, CPU) / MIB:.0f}",
        ]
        for name, timed_step in timed_steps.items()
    ]
    print_table(["whole iteration", "ms", "peak extra MiB"], rows)
    ratio = timings.get_ratio("backward_and_step", "ordinary loop")
    print(f"backward_and_step takes {ratio:.3f} times as long, in the median of {rounds} rounds.")
    sizes = [param.nbytes / MIB for param in model.parameters()]
    print(f"The gradients are {sum(sizes):.0f} MiB, and the largest is {max(sizes):.0f} MiB.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backward", action="store_true", help="skip the table of formats")
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    print(describe_machine(CPU), end="\n\n")
    measure_backward_and_step(args.rounds)
    for list_name in () if args.backward else ("resnet50", "gpt2"):
        measure_formats(list_name)


if __name__ == "__main__":
    main()
