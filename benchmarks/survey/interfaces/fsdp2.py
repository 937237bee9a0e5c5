"""The plain loop on one rank of FSDP2, with distributed checkpoints."""

import functools
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from benchmarks.survey.interfaces import loop
from benchmarks.survey.recipe import Plan, Recipe
from benchmarks.survey.timed_model import TimedModel


@functools.cache
def get_mesh() -> DeviceMesh:
    """Return the mesh of all ranks."""
    return init_device_mesh("cpu", (dist.get_world_size(),))


def save_shards(model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    """Write a distributed checkpoint."""
    weights, state = get_state_dict(model, optimizer)
    writer = dcp.FileSystemWriter(path, sync_files=False)  # `torch.save` awaits no disk either.
    dcp.save({"model": weights, "optimizer": state}, storage_writer=writer)


def load_shards(model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    """Load the checkpoint of `save_shards`."""
    weights, state = get_state_dict(model, optimizer)
    checkpoint = {"model": weights, "optimizer": state}
    dcp.load(checkpoint, checkpoint_id=path)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=checkpoint["model"],
        optim_state_dict=checkpoint["optimizer"],
    )


def train(model: TimedModel, recipe: Recipe, plan: Plan) -> None:
    """Shard each block of the network and then the rest, and run `plan`."""
    block_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for module in (*(block for blocks in block_lists for block in blocks), model.network):
        fully_shard(module, mesh=get_mesh(), reshard_after_forward=True)
    dist.barrier()
    loop.train(model, recipe, plan, save_shards, load_shards)
