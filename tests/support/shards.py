"""Models in each kind of sharding, and their comparison with the same model in one process."""

import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.cases import CLASSES_BY_ALGORITHM, SPECIAL_HYPERPARAMETERS, assume_dense_gradients
from support.world import run_on_ranks

# test_whole_tensors.py covers the other optimizers.
OPTIMIZERS = {
    name.lower(): cls
    for name, cls in CLASSES_BY_ALGORITHM.items()
    if name not in SPECIAL_HYPERPARAMETERS
}
NORM_BASED_OPTIMIZERS = ("lars", "lamb")
WORLD_SIZES = {"fsdp": 2, "columns": 2, "tp": 2, "hybrid": 4, "fsdp+tp": 4}
run_on_layout_ranks = run_on_ranks(lambda arguments: WORLD_SIZES[arguments["layout"]])

_ARGUMENTS = {
    "sgd": dict(lr=0.05, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "rmsprop": dict(lr=0.01, momentum=0.5, centered=True),
    "adagrad": dict(lr=0.05, initial_accumulator_value=0.1, lr_decay=0.1),
    "adadelta": dict(lr=10.0),
    "adam": dict(lr=0.02, amsgrad=True),
    "lars": dict(lr=1.0, eta=0.05),
    "classic.sgd": dict(lr=0.05, momentum=0.9, decay=0.005),
    "classic.adadelta": dict(lr=10.0),
}


def build_optimizer(name, params, **options):
    """Build an optimizer with all optional state, and an lr that exposes every term."""
    with assume_dense_gradients():
        return OPTIMIZERS[name](params, **_ARGUMENTS.get(name, dict(lr=0.02)) | options)


@functools.cache
def get_mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


class Block(nn.Module):
    """A residual block. Under row sharding, `down` is uneven and `gate` has an empty shard."""

    def __init__(self, width=33, hidden=256):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)
        self.gate = nn.Linear(width, 1)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) * self.gate(x).sigmoid()


def build_model(blocks=2, dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(**sizes) for _ in range(blocks))).to(dtype)


def shard_model(model, layout):
    """Shard a sequence of blocks in `layout`, or leave it unsharded if `layout` is None."""
    if layout in ("tp", "fsdp+tp"):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        for block in model:
            parallelize_module(block, get_mesh(2) if layout == "tp" else get_mesh(2, 2)["tp"], plan)
    if layout not in (None, "tp"):
        mesh = get_mesh(2) if WORLD_SIZES[layout] == 2 else get_mesh(2, 2)

        def select_placement(param):
            by_columns = layout == "columns" and param.ndim == 2 and param.shape[1] % 2 == 0
            return Shard(1 if by_columns else 0)

        for module in (*model, model):
            fully_shard(
                module,
                mesh=mesh["dp"] if layout == "fsdp+tp" else mesh,
                shard_placement_fn=select_placement,
            )
    return model


def gather_full_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gather_weights(model):
    return {name: gather_full_tensor(param) for name, param in model.named_parameters()}


def distribute_like(tensor, param):
    if not isinstance(param, DTensor):
        return tensor
    mesh = param.device_mesh
    replicated = distribute_tensor(tensor, mesh, [Replicate()] * mesh.ndim, src_data_rank=None)
    return replicated.redistribute(mesh, param.placements)


def set_gradients(model, seed, without=()):
    """Assign gradients that do not depend on the sharding, with rows of varied magnitude."""
    generator = torch.Generator().manual_seed(seed)
    for name, param in model.named_parameters():
        grad = torch.randn(param.shape, generator=generator)
        grad = grad * torch.linspace(0.2, 2, grad.numel()).view(param.shape)
        has_no_gradient = name in without or not param.requires_grad
        param.grad = None if has_no_gradient else distribute_like(grad.to(param.dtype), param)


def take_steps(model, optimizer, seeds, without=()):
    for seed in seeds:
        set_gradients(model, seed, without)
        optimizer.step()
        optimizer.zero_grad()


def assert_updates_close(actual, expected, start, tolerance):
    """Assert that each weight's error is at most `tolerance` times the norm of its update."""
    assert actual.keys() == expected.keys()
    for name, target in expected.items():
        error = (actual[name].double() - target.double()).norm()
        update_norm = (target.double() - start[name].double()).norm()
        assert error <= tolerance * update_norm, f"{name} has {error=:.3g}, {update_norm=:.3g}"
    assert any(not torch.equal(target, start[name]) for name, target in expected.items())
