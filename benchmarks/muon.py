"""Counts Muon's memory, FLOPs and memory traffic for a GPU, and times its step on any device.

    python -m benchmarks.muon count
    python -m benchmarks.muon time [--device cuda] [--widths 256 2048] [--peers dion]

Counts come from the meta device, so they need no GPU. Peers other than torch must be installed.
"""

import argparse
import importlib
import math
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import schuss
from benchmarks.measure import TimedStep, measure_interleaved
from benchmarks.shapes import (
    Shapes,
    get_llama_1b_shapes,
    get_llama_8b_shapes,
    get_qwen3_expert_shapes,
    select_hidden_matrices,
)
from benchmarks.tables import describe_machine, print_table
from schuss.backends import orthogonalization, symmetric_matmul
from schuss.backends.eager.launcher import TorchLauncher
from schuss.backends.triton.symmetric_matmul import TILE_SIZE, count_tiles
from schuss.compiler.program import ELEMENT

MODELS: dict[str, Shapes] = {
    "Llama 1B": select_hidden_matrices(get_llama_1b_shapes()),
    "Llama 8B": select_hidden_matrices(get_llama_8b_shapes()),
    "Qwen3 30B's experts": get_qwen3_expert_shapes(),
}


def create_parameters(shapes: Shapes, device: torch.device) -> list[Tensor]:
    params = [torch.randn(shape, device=device).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def count_step(shapes: Shapes) -> list[str]:
    """Return the workspace GiB, TFLOP and kernel bytes per element of a step on a CUDA device."""
    triangle_flops = []

    def count_triangle(left: Tensor, *_: object, **__: object) -> None:
        batch_size, size, depth = left.shape
        triangle_flops.append(2 * batch_size * count_tiles(size) * TILE_SIZE**2 * depth)

    def select_for_cuda(*args: object) -> object:
        return symmetric_matmul.select_symmetric_matmul(*args[:-1], torch.device("cuda"))

    optimizer = schuss.Muon(create_parameters(shapes, torch.device("meta")))
    with (
        mock.patch.object(symmetric_matmul, "_load_kernel", return_value=count_triangle),
        mock.patch.object(
            orthogonalization.Orthogonalization,
            "_select_matmul",
            lambda self, count, shape, device, _: select_for_cuda(
                count, *shape, self.matmul_dtype, device
            ),
        ),
        mock.patch.object(TorchLauncher, "run_kernels"),  # Elementwise work is counted below.
        FlopCounterMode(display=False) as flop_counter,
    ):
        optimizer.step()

    (plan,) = optimizer._executor.plans.values()
    workspace_bytes = plan.execution_list.workspace.count_bytes().total()
    program = plan.active_buckets[0].program
    accessed_names = (
        name for kernel in program.kernels for name in (*kernel.loads, *kernel.stores)
    )
    buffers = (program.buffers[name] for name in accessed_names if name in program.buffers)
    kernel_bytes = sum(buffer.dtype.itemsize for buffer in buffers if buffer.axes == ELEMENT)
    flops = flop_counter.get_total_flops() + sum(triangle_flops)
    return [f"{workspace_bytes / 2**30:.2f}", f"{flops / 1e12:.1f}", str(kernel_bytes)]


def get_peer_builder(name: str, device: torch.device) -> Callable[..., torch.optim.Optimizer]:
    """Return a peer's Muon in its fastest mode for `device`."""
    muon = importlib.import_module(name).Muon
    uses_kernels = device.type == "cuda"
    if name == "dion":
        return partial(muon, nesterov=True, use_triton=uses_kernels)
    return partial(muon, ns_use_kernels=uses_kernels)


def time_steps(shapes: Shapes, device: torch.device, peers: list[str], rounds: int) -> list[str]:
    """Return schuss's milliseconds, and its time over that of torch and of each of `peers`."""
    builders = {"schuss": schuss.Muon, "torch": torch.optim.Muon}
    builders |= {name: get_peer_builder(name, device) for name in peers}
    steps = {
        name: TimedStep(build(create_parameters(shapes, device)).step)
        for name, build in builders.items()
    }
    timings = measure_interleaved(steps, device, rounds)
    ratios = [f"{timings.get_ratio('schuss', name):.2f}" for name in ("torch", *peers)]
    return [f"{1e3 * timings.get_median('schuss'):.1f}", *ratios]


def get_transformer_shapes(width: int) -> Shapes:
    """Return the hidden matrices of 1 to 8 blocks, with fewer blocks for a larger width."""
    block_count = min(8, math.ceil((768 / width) ** 3))
    return ([(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]) * block_count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=["count", "time"])
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--widths", type=int, nargs="*", default=[256, 512, 1024, 2048])
    parser.add_argument("--peers", nargs="*", choices=["dion", "gram_newton_schulz"], default=[])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    if args.mode == "count":
        rows = [[name, *count_step(shapes)] for name, shapes in MODELS.items()]
        print_table(["model", "workspace GiB", "TFLOP", "kernel bytes per element"], rows)
        return
    models = {f"width {width}": get_transformer_shapes(width) for width in args.widths}
    if args.device.type == "cuda":
        models["Llama 1B"] = MODELS["Llama 1B"]
    rows = [
        [name, *time_steps(shapes, args.device, args.peers, args.rounds)]
        for name, shapes in models.items()
    ]
    print(describe_machine(args.device))
    print_table(["model", "ms", *(f"over {name}" for name in ("torch", *args.peers))], rows)


if __name__ == "__main__":
    main()
