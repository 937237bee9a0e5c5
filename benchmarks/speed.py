"""Measures step time and peak extra memory against the memory floor and other libraries.

python -m benchmarks.speed [--lists gpt2] [--only Lion AdamW] [--slow] [--device cuda]
"""

import argparse
import functools
import itertools
import os
from collections.abc import Callable

import torch

from benchmarks.comparisons import COMPARISONS, LARGE_LISTS, Comparison
from benchmarks.measure import TimedStep, Timings, measure_interleaved, measure_peak_extra_bytes
from benchmarks.shapes import SHAPE_LISTS, Shapes
from benchmarks.tables import describe_machine, print_table

Workload = tuple[list[torch.Tensor], Callable[[], None]]


def build_workload(shape_list: str | Shapes, device: torch.device, dtype: torch.dtype) -> Workload:
    """Return parameters, and a function that assigns them one of two gradient sets in turn."""
    shapes = SHAPE_LISTS[shape_list]() if isinstance(shape_list, str) else shape_list
    params, *grads = (
        [(0.02 * torch.randn(shape, device=device)).to(dtype) for shape in shapes] for _ in range(3)
    )
    gradient_sets = itertools.cycle(grads)

    def assign_gradients() -> None:
        for param, grad in zip(params, next(gradient_sets), strict=True):
            param.grad = grad

    trainable_params = [param.requires_grad_() for param in params]
    if shape_list == "lora":  # Each adapter pair follows a frozen weight.
        pairs = zip(trainable_params[::2], trainable_params[1::2], strict=True)
        return [p for pair in pairs for p in (pair[0].new_zeros(8, 8), *pair)], assign_gradients
    return trainable_params, assign_gradients


def compare_with_peers(
    name: str, comparison: Comparison, list_name: str, timings: Timings
) -> list[list[str]]:
    """Return a row for each schuss step: its speedup over the fastest peer of its dtype."""
    measured = {label: comparison.implementations[label] for label in timings.rounds}
    rows = []
    for label, implementation in measured.items():
        peers = [
            peer_name
            for peer_name, candidate in measured.items()
            if (candidate.role, candidate.dtype) == ("peer", implementation.dtype)
        ]
        if implementation.role == "schuss" and peers:
            speedup, peer = min((timings.get_ratio(peer, label), peer) for peer in peers)
            rows.append([f"{name}: {label}", list_name, f"{speedup:.2f}", peer])
    return rows


def run_comparison(
    name: str,
    comparison: Comparison,
    list_name: str,
    get_workload: Callable[..., Workload],
    args: argparse.Namespace,
) -> tuple[list[list[str]], list[list[str]]]:
    """Print the timings of one comparison. Return its peer rows and its target rows."""
    targets = [target for target in comparison.targets if list_name in target.shape_lists]
    required_labels = {label for target in targets for label in (target.name, target.baseline)}
    torch.compiler.reset()  # Earlier comparisons would exhaust the recompile limit.
    first_label = next(iter(comparison.implementations))
    timed_steps = {}
    for label, implementation in comparison.implementations.items():
        if (implementation.slow_to_compile and not args.slow) or (
            args.quick and label not in {first_label, *required_labels}
        ):
            continue
        params, assign_gradients = get_workload(implementation.dtype)
        assign_gradients()
        try:
            timed_step = TimedStep(implementation.build(params), assign_gradients)
            timed_step.step()
        except Exception as error:
            if label == first_label or label in required_labels:
                raise
            print(f"{label} did not run: {type(error).__name__}: {str(error)[:200]}")
        else:
            timed_steps[label] = timed_step
    timings = measure_interleaved(
        timed_steps, args.device, args.rounds * (1 if list_name in LARGE_LISTS else 10)
    )
    rows = [
        [
            label,
            f"{1e3 * timings.get_median(label):.2f}",
            f"{timings.get_ratio(label, first_label):.2f}",
            f"{measure_peak_extra_bytes(timed_step, args.device) / 2**20:.1f}",
        ]
        for label, timed_step in timed_steps.items()
    ]
    print_table([f"{name} on {list_name}", "ms", f"over {first_label}", "extra MiB"], rows)
    ratios = [timings.get_ratio(target.name, target.baseline) for target in targets]
    return compare_with_peers(name, comparison, list_name, timings), [
        [
            f"{name}: {target.name} / {target.baseline}",
            list_name,
            f"{ratio:.2f}",
            f"{target.max_ratio:.2f}",
            "met" if ratio <= target.max_ratio else "MISSED",
        ]
        for target, ratio in zip(targets, ratios, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--lists", nargs="+", choices=SHAPE_LISTS, default=list(SHAPE_LISTS))
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--slow", action="store_true", help="add peers that compile C++ first")
    parser.add_argument("--quick", action="store_true", help="only what the targets need")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # Keeps bitsandbytes from downloading kernels.
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(describe_machine(args.device), end="\n\n")
    peer_rows = []
    target_rows = []
    for list_name in args.lists:
        for name in args.only:
            # New tensors for each comparison, since some peers overwrite the gradients.
            get_workload = functools.cache(
                functools.partial(build_workload, list_name, args.device)
            )
            new_peer_rows, new_target_rows = run_comparison(
                name, COMPARISONS[name], list_name, get_workload, args
            )
            peer_rows += new_peer_rows
            target_rows += new_target_rows
    if peer_rows and not args.quick:
        print_table(["step", "list", "speed-up", "over the fastest peer"], peer_rows)
    if args.device.type == "cpu":
        print_table(["target", "list", "ratio", "at most", ""], target_rows)


if __name__ == "__main__":
    main()
