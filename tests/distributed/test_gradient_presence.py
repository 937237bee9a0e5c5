"""Ranks with different gradient presence, and ranks that are killed and restarted."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

import schuss
from schuss.backends import transfer
from schuss.distributed import gradient_presence

from support.cases import assert_identical, get_case
from support.pages import ROOT
from support.shards import (
    build_model,
    gather_full_tensor,
    gather_weights,
    get_mesh,
    run_on_layout_ranks,
    set_gradients,
    shard_model,
)
from support.world import ENVIRONMENT, record_collectives, run_on_ranks

MISMATCH_MESSAGE = "ranks differ in which parameters have"


def gather_weights_and_state(model, optimizer):
    saved = optimizer.state_dict()["state"]
    return gather_weights(model), {
        i: {k: gather_full_tensor(v) for k, v in param_state.items()}
        for i, param_state in saved.items()
    }


@pytest.mark.parametrize(
    ("layout", "name", "options"),
    [
        ("fsdp", "AdamW", dict(max_grad_norm=1.0)),
        ("fsdp", "LAMB", {}),
        *(
            pytest.param(*arguments, marks=pytest.mark.slow)
            for arguments in [
                ("fsdp", "AdamW", dict(track_stats=True)),
                ("fsdp", "Prodigy", {}),
                ("fsdp", "Muon", {}),
                ("fsdp", "SOAP", dict(max_grad_norm=1.0, max_precond_dim=33)),
                ("tp", "Adafactor", {}),
                ("fsdp+tp", "LAMB", dict(max_grad_norm=1.0)),
                ("fsdp+tp", "LAMB", {}),
            ]
        ),
    ],
)
@run_on_layout_ranks
def test_all_ranks_raise_without_side_effects_and_can_continue(layout, name, options):
    (model, optimizer), (reference_model, reference_optimizer) = (
        (run_model, get_case(name).build(run_model, **options))
        for run_model in (shard_model(build_model(2), layout) for _ in range(2))
    )
    # Rank 1 is missing one gradient, or all, in the first step and in a later one.
    for step, dropped in enumerate([["1.up.weight"], [*gather_weights(model)]] * 2):
        for missing_names in (dropped, ["0.down.weight"]):
            before = gather_weights_and_state(model, optimizer)
            set_gradients(model, step, without=missing_names if dist.get_rank() == 1 else ())
            with pytest.raises(RuntimeError, match=MISMATCH_MESSAGE):
                optimizer.step()
            assert_identical(gather_weights_and_state(model, optimizer), before)
        for run_model, run_optimizer in (
            ((model, optimizer), (reference_model, reference_optimizer)) if step else ()
        ):
            set_gradients(run_model, step, without=["1.up.weight"] * (step == 1))
            run_optimizer.step()
    assert_identical(
        gather_weights_and_state(model, optimizer),
        gather_weights_and_state(reference_model, reference_optimizer),
    )
    assert not torch.equal(
        gather_weights(model)["0.up.weight"], gather_weights(build_model(2))["0.up.weight"]
    )


@run_on_ranks(2)
def test_an_elementwise_step_does_not_communicate():
    model = shard_model(build_model(1), "fsdp")
    optimizer = schuss.AdamW(model, ema_decay=0.9, state_dtype="int8")
    set_gradients(model, 0)
    store = dist.distributed_c10d._get_default_store()
    key_count = store.num_keys()
    with record_collectives() as names:
        for _ in range(3 * dist.get_rank()):  # Rank 0 does not step.
            optimizer.step()
    dist.barrier()
    assert (names, store.num_keys()) == ([], key_count)
    assert bool(optimizer.state) == bool(dist.get_rank())


@run_on_ranks(2)
def test_partial_gradients_of_different_parameters_are_not_reduced_together():
    params = [
        nn.Parameter(distribute_tensor(torch.ones(3), get_mesh(2), [Replicate()])) for _ in "ab"
    ]
    params[dist.get_rank()].grad = DTensor.from_local(torch.ones(3), get_mesh(2), [Partial()])
    with pytest.raises(RuntimeError, match=MISMATCH_MESSAGE):
        schuss.SGD(params).step()
    assert all((param.to_local() == 1).all() for param in params)


@run_on_ranks(2)
def test_share_work_rejects_replicas_with_different_gradient_presence():
    model = build_model(3)
    optimizer = schuss.Muon(model, share_work=True)
    set_gradients(model, 0, without=["1.up.weight"] * dist.get_rank())
    with pytest.raises(RuntimeError, match=MISMATCH_MESSAGE):
        optimizer.step()


@run_on_ranks(2)
def test_only_the_rank_whose_gradient_presence_changed_synchronizes_with_the_device():
    host_copies = []

    def copy_to_host(tensor):
        host_copies.append(SimpleNamespace(is_ready=False, get_values=tensor.clone().tolist))
        return host_copies[-1]

    model = shard_model(build_model(1), "fsdp")
    optimizer = schuss.AdamW(model, max_grad_norm=1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "AsyncHostCopy", copy_to_host)
        patch.setattr(gradient_presence, "is_host_readable", lambda tensor: False)
        for step in range(3):
            set_gradients(model, step)
            optimizer.step()
        assert len(host_copies) == 2
        set_gradients(model, 3, without=["0.up.weight"] * dist.get_rank())
        if dist.get_rank() == 0:
            optimizer.step()
            for host_copy in host_copies:
                host_copy.is_ready = True
        with pytest.raises(RuntimeError, match=MISMATCH_MESSAGE):
            optimizer.step()


# The manual's example, in which rank 1 is killed once, between a backward and its step.
KILLED_ONCE = """
import os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook

def kill_rank(optimizer, args, kwargs):
    steps.append(None)
    if (len(steps), os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (8, "1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)

steps = []
if "--killed" in sys.argv:
    register_optimizer_step_pre_hook(kill_rank)
arguments = ["--steps", "10", "--save-every", "5", "--output-directory", sys.argv[2]]
runpy.run_path(sys.argv[1])["main"](arguments)
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_job_restarted_by_torchrun_matches_an_uninterrupted_job(tmp_path):
    def run_torchrun(*arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        command += ["--max-restarts", "1", "--rdzv-backend", "c10d", "--local-addr", "127.0.0.1"]
        command += ["--rdzv-endpoint", "127.0.0.1:0", "job.py", ROOT / "examples/fsdp_resume.py"]
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        environment = os.environ | ENVIRONMENT
        with subprocess.Popen(
            [*command, *arguments], cwd=tmp_path, env=environment, **pipes
        ) as job:
            try:
                output, errors = job.communicate(timeout=180)
            finally:
                job.terminate()  # torchrun forwards the signal to the ranks.
        assert job.returncode == 0, errors
        return [line for line in output.splitlines() if line.startswith(("step", "resumed"))]

    (tmp_path / "job.py").write_text(KILLED_ONCE)
    step_5_line, step_10_line = run_torchrun("uninterrupted")
    resumed = "resumed after step 5, with a world size of 2"
    assert run_torchrun("restarted", "--killed") == [step_5_line, resumed, step_10_line]
