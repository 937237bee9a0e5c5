"""Records distributed checkpoints, as two ranks of FSDP2 write them. `releases` calls it."""

import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

import schuss

from support import world
from support.offload import simulate_offload_device
from support.shards import distribute_like, gather_full_tensor, gather_weights, get_mesh

EMA_OPTIONS = dict(ema_decay=0.9, max_grad_norm=3.0)
RELEASE_2_OPTIONS = dict(
    spike_clip=1.1, adaptive_clip=0.5, cautious_decay=True, ema_warmup=True, ema_every=2
)
HYBRID_HYPERPARAMETERS = dict(lr=0.05, adamw_lr=0.02, adamw_betas=(0.6, 0.7), adamw_eps=0.01)
ADAMW_OVERRIDE = dict(algorithm="adamw", lr=0.01, betas=(0.5, 0.6))
SETUPS = {
    "AdamW": ("adamw", dict(lr=0.05, layer_decay=0.5)),
    "AdamW, averaged": ("adamw", dict(lr=0.05, rounding="compensated", **EMA_OPTIONS)),
    "AdamW, later options": ("adamw", dict(lr=0.05, ema_decay=0.9, **RELEASE_2_OPTIONS)),
    "AdamW, int8": ("adamw", dict(lr=0.05, state_dtype="int8")),
    "AdamW, int4": ("adamw", dict(lr=0.05, state_dtype="int4")),
    "AdamW, with Lion": ("adamw", dict(lr=0.05, overrides={"1.*": {"algorithm": "lion"}})),
    "Muon": ("muon", dict(lr=0.05)),
    "Muon, int8": (
        "muon",
        dict(**HYBRID_HYPERPARAMETERS, state_dtype="int8", split=2, **EMA_OPTIONS),
    ),
    "Muon, algorithm": ("muon", dict(lr=0.05, overrides={"2.*": ADAMW_OVERRIDE})),
    "NorMuon": ("normuon", {}),
    "NorMuon, int4": (
        "normuon",
        dict(**HYBRID_HYPERPARAMETERS, state_dtype="int4", layer_decay=0.5),
    ),
    "SOAP": ("soap", dict(precondition_frequency=2, eps=0.01)),
    "SOAP, averaged": (
        "soap",
        dict(**HYBRID_HYPERPARAMETERS, eps=0.01, merge_dims=True, **EMA_OPTIONS),
    ),
    "LARS": ("lars", dict(lr=0.5, eta=0.03)),
    "LARS, int8": (
        "lars",
        dict(lr=0.5, eta=0.03, nesterov=True, state_dtype="int8", **EMA_OPTIONS),
    ),
    "AdamW, int4, format 2": (
        "adamw",
        dict(lr=0.05, state_dtype="int4", spike_clip=1.1, **EMA_OPTIONS),
    ),
    "AdamW, int8, base_width": ("adamw", dict(lr=0.05, state_dtype="int8")),
    "Lion, int4, format 2": ("lion", dict(lr=0.05, state_dtype="int4", layer_decay=0.5)),
    "Muon, int8, format 2": ("muon", dict(lr=0.05, state_dtype="int8", split=2)),
    "AdamW, int4, head": ("adamw", dict(lr=0.05, state_dtype="int4")),
    "AdamW, offloaded": ("adamw", dict(lr=0.05, state_device="cpu", **EMA_OPTIONS)),
    "AdamW, evaluation": ("adamw", dict(lr=0.05, **EMA_OPTIONS)),
    "AdamW, int8 average, evaluation": ("adamw", dict(lr=0.5, ema_dtype="int8", **EMA_OPTIONS)),
    "Schedule-Free, training": ("schedulefreeadamw", dict(lr=0.05)),
    "Schedule-Free, evaluation": ("schedulefreeadamw", dict(lr=0.05)),
}
FLATTENED_SETUPS = ("AdamW, averaged", "AdamW, with Lion", "Muon, int8", "SOAP, averaged", "LARS")
FLATTENED_SETUPS += ("Muon, int8, format 2", "AdamW, evaluation", "Schedule-Free, evaluation")


def make_deterministic_tensor(shape, phase):
    """Return a tensor without low-rank structure that depends on no random generator."""
    indices = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return ((indices + phase) ** 2 * 0.7).sin().view(shape)


def build_model(setup):
    inner = nn.Linear(128, 32) if ", int" in setup else nn.Linear(6, 6)  # Quantizable.
    head = nn.Linear(128, 34) if "head" in setup else nn.Linear(3, 2)
    model = nn.Sequential(nn.Embedding(5, 3), inner, nn.Linear(4, 4), head)
    for index, param in enumerate(model.parameters()):
        param.detach().copy_(make_deterministic_tensor(param.shape, index))
    return model


def build_optimizer(setup, model, **changes):
    name, options = SETUPS[setup]
    base_width_options = {"base_width": build_model("narrow")} if "base_width" in setup else {}
    return schuss.create(name, model, **options | base_width_options | changes)


def run_training_steps(model, optimizer, steps):
    optimizer.train()
    for step in steps:
        for index, param in enumerate(model.parameters()):
            param.grad = distribute_like(
                make_deterministic_tensor(param.shape, 100 * step + index).float(), param
            )
        optimizer.step()
    optimizer.zero_grad()
    return gather_weights(model)


def get_full_state(model, optimizer):
    """Return each parameter's dequantized state as full tensors, keyed by parameter name."""
    return {
        name: {key: gather_full_tensor(value) for key, value in optimizer.get_state(param).items()}
        for name, param in model.named_parameters()
    }


def load_checkpoint(files, directory, model, optimizer, *, flat):
    """Write `files` to `directory`, and load them with the documented recipe."""
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    state_dicts = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.load(state_dicts, checkpoint_id=directory)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state_dicts["m"],
        optim_state_dict=state_dicts["o"],
        options=options,
    )


def _record_on_this_rank(directory, setup, flat):
    os.chdir(directory)  # A checkpoint stores its path, so use a relative one.
    with simulate_offload_device() if "offloaded" in setup else nullcontext():
        _record_checkpoint(setup, flat)


def _record_checkpoint(setup, flat):
    model = fully_shard(build_model(setup), mesh=get_mesh(2))
    optimizer = build_optimizer(setup, model)
    run_training_steps(model, optimizer, range(3))
    if "evaluation" in setup:
        optimizer.eval()
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    state_dicts = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.save(state_dicts, checkpoint_id="checkpoint")
    record = dict(weights=gather_weights(model), state=get_full_state(model, optimizer))
    record["next_weights"] = run_training_steps(model, optimizer, range(3, 5))
    record["next_state"] = get_full_state(model, optimizer)
    if dist.get_rank() == 0:
        files = {path.name: path.read_bytes() for path in Path("checkpoint").iterdir()}
        torch.save(record | {"files": files, "setup": setup, "flat": flat}, "record.pt")


def record_checkpoints(earlier_records):
    """Record a checkpoint for each setup that is not in `earlier_records`."""
    new_records = []
    recorded_setups = {record["setup"] for records in earlier_records for record in records}
    for setup, flat in [*((s, False) for s in SETUPS), *((s, True) for s in FLATTENED_SETUPS)]:
        if setup in recorded_setups:
            continue
        with tempfile.TemporaryDirectory() as directory:
            world.run_in_world(2, _record_on_this_rank, directory, setup, flat)
            new_records.append(torch.load(Path(directory, "record.pt")))
    return new_records
