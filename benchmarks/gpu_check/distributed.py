"""Runs one rank: trains under FSDP2 and DDP, and compares with single-process training."""

import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import schuss
from benchmarks.gpu_check.failures import FailureCollector
from benchmarks.gpu_check.report import format_header, format_row

# The ranks sum gradients in another order. A large eps keeps Adam from magnifying that.
ADAM = dict(lr=0.02, eps=1e-4, weight_decay=0.1, max_grad_norm=0.1, backend="triton")
OPTIMIZERS = {
    "LAMB, clipped": (partial(schuss.LAMB, **ADAM), 1e-3),
    "AdamW, clipped": (partial(schuss.AdamW, **ADAM), 1e-3),
    "AdamW, clipped, int8 state": (partial(schuss.AdamW, **ADAM, state_dtype="int8"), 1e-2),
    "Adafactor": (partial(schuss.Adafactor, lr=0.02, backend="triton"), 1e-3),
}


def build_model(device: torch.device) -> nn.Sequential:
    """Return a model with uneven shards. Its last weight has empty shards on all ranks but one."""
    torch.manual_seed(0)
    layers = nn.Linear(64, 67, bias=False), nn.Tanh(), nn.Linear(67, 1, bias=False)
    return nn.Sequential(*layers).to(device)


def gather_flat_weights(model: nn.Module) -> Tensor:
    """Return all unsharded weights as one float64 vector."""
    full_tensors = (
        param.full_tensor() if isinstance(param, DTensor) else param for param in model.parameters()
    )
    return torch.cat([tensor.detach().flatten() for tensor in full_tensors]).double()


def train(model: nn.Module, build: Callable[..., schuss.Optimizer], batches: Tensor) -> Tensor:
    """Take one step per batch, and return the flattened weights."""
    optimizer = build(model.parameters())
    for batch in batches:
        (model(batch) - batch[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return gather_flat_weights(model)


def main(device_type: str, store_path: str, world_size: int, rank: int) -> None:
    on_gpu = device_type == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device(device_type)
    backend = "nccl" if on_gpu else "gloo"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend, f"file://{store_path}", timedelta(seconds=120), world_size, rank
    )
    wrappers = {
        "FSDP2": partial(fully_shard, mesh=init_device_mesh(device_type, (world_size,))),
        "DDP": nn.parallel.DistributedDataParallel,
    }
    initial_weights = gather_flat_weights(build_model(device))
    failures = FailureCollector()
    batches = torch.randn(4 if on_gpu else 1, 8 * world_size, 64).to(device)
    version = f" {torch.cuda.nccl.version()}" if on_gpu else ""
    print(f"Ranks: {world_size}, over {backend}{version}. Errors are relative to the update.")
    print("With one rank, no data is exchanged.\n" if world_size == 1 else "")
    print(format_header("run", "error", "at most"))
    for name, (build, tolerance) in list(OPTIMIZERS.items())[: None if on_gpu else 1]:
        for label, wrap in wrappers.items():
            with failures.capture_failure(run_name := f"{label}, {name}"):
                expected = train(build_model(device), build, batches)
                actual = train(wrap(build_model(device)), build, batches.chunk(world_size, 1)[rank])
                error = ((actual - expected).norm() / (expected - initial_weights).norm()).item()
                print(
                    format_row(
                        run_name, f"{error:.1e}", failures.check_limit(run_name, error, tolerance)
                    )
                )
    dist.barrier()  # Otherwise gloo may free a tensor during interpreter shutdown, and abort.
    dist.destroy_process_group()
    failures.exit()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
