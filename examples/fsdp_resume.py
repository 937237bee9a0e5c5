"""Train a small transformer under FSDP2 with LAMB, clipping and int8 state, and resume it.

torchrun --nproc-per-node 2 examples/fsdp_resume.py    # can be killed at any time
python examples/fsdp_resume.py                         # resumes in one process
"""

import argparse
import inspect
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import schuss

BATCH_SIZE = 16
CONTEXT_LENGTH = 32
WIDTH = 64
TEXT = torch.tensor(list(inspect.getsource(argparse).encode()))  # Python source code


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT_LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT_LENGTH, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


class TrainingState:
    """The contents of a checkpoint, in a form that is independent of the world size."""

    def __init__(self, model, optimizer, scheduler):
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler

    def state_dict(self):
        weights, state = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": state, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state_dict):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state_dict["model"],
            optim_state_dict=state_dict["optimizer"],
        )
        self.scheduler.load_state_dict(state_dict["scheduler"])


def sample_batch(step):
    """Return the batch for `step`. It depends only on `step`, so that a resume is exact."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - CONTEXT_LENGTH, (BATCH_SIZE, 1), generator=generator)
    return TEXT[starts + torch.arange(CONTEXT_LENGTH + 1)]


def find_last_checkpoint(directory):
    """Return the latest complete checkpoint in `directory`, or None."""
    # The metadata is written last, so an interrupted checkpoint has none.
    return max((path.parent for path in directory.glob("step-*/.metadata")), default=None)


def init_distributed(device):
    """Initialize the process group with a store prefix that is unique to this restart.

    torchrun's store outlives a restart, and still holds the addresses of the previous workers.
    """
    store, rank, world_size = next(dist.rendezvous("env://"))
    attempt_store = dist.PrefixStore(
        f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store
    )
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=attempt_store, rank=rank, world_size=world_size)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help="the total number of steps")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument(
        "--output-directory", type=Path, default="runs/fsdp", help="for the checkpoints"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where to train")
    args = parser.parse_args(argv)
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if BATCH_SIZE % world_size:
        parser.error(f"the number of processes must divide the batch size, which is {BATCH_SIZE}")

    def log_message(message):
        if rank == 0:
            print(message, flush=True)

    torch.manual_seed(0)
    model = Transformer()
    if world_size > 1:
        init_distributed(args.device)
        mesh = init_device_mesh(args.device, (world_size,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model.to(args.device)
    optimizer = schuss.LAMB(model, lr=2e-2, max_grad_norm=1.0, state_dtype="int8")
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.inverse_sqrt(warmup_steps=20))
    checkpoint_state = {"run": TrainingState(model, optimizer, scheduler)}
    if checkpoint := find_last_checkpoint(args.output_directory):
        dcp.load(checkpoint_state, checkpoint_id=checkpoint, no_dist=world_size == 1)
        log_message(f"resumed after step {scheduler.last_epoch}, with a world size of {world_size}")

    for step in range(scheduler.last_epoch + 1, args.steps + 1):
        tokens = sample_batch(step).chunk(world_size)[rank].to(args.device)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % args.save_every == 0 or step == args.steps:
            dcp.save(
                checkpoint_state,
                checkpoint_id=args.output_directory / f"step-{step:09}",
                no_dist=world_size == 1,
            )
            loss = loss.detach() / world_size
            if world_size > 1:
                dist.all_reduce(loss)
            log_message(
                f"step {step}: loss {loss:.4f}, gradient norm {optimizer.grad_norm:.4f}, saved"
            )
    if world_size > 1:
        dist.barrier()  # Otherwise gloo may free the loss during interpreter shutdown, and abort.
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
