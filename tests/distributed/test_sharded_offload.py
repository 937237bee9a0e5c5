"""`state_device="cpu"` under FSDP2, on a simulated device in each rank."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import schuss
from schuss.backends.host_memory import is_host_tensor
from schuss.distributed.sharding import get_local_tensor

from support.cases import assert_identical
from support.offload import simulate_offload_device
from support.shards import build_model, gather_weights, shard_model, take_steps
from support.world import run_on_ranks

pytestmark = pytest.mark.slow

CONFIGS = {
    "AdamW": dict(state_dtype="int4", ema_decay=0.8, max_grad_norm=1.0),
    "Muon": dict(state_dtype="int8"),
    "SOAP": {},
}


def build_pair(name, state_device):
    model = shard_model(build_model(2, torch.bfloat16), "fsdp")
    return model, schuss.create(name, model, lr=0.01, state_device=state_device, **CONFIGS[name])


def assert_matrices_on_host(state):
    tensors = [get_local_tensor(tensor) for entry in state.values() for tensor in entry.values()]
    matrices = [tensor for tensor in tensors if tensor.ndim >= 2]
    assert matrices
    assert all(map(is_host_tensor, matrices))


def get_pair_state(pair, options=None):
    return dict(zip(("model", "optimizer"), get_state_dict(*pair, options=options), strict=True))


@pytest.mark.parametrize("name", CONFIGS)
@run_on_ranks(2)
def test_sharded_run_gives_the_same_bits_and_resumes_in_either_placement(name, tmp_path):
    with simulate_offload_device() as device:
        expected = build_pair(name, None)
        take_steps(*expected, range(4))
        for saved_device, loaded_device in (("cpu", None), (None, "cpu")):
            saver = build_pair(name, saved_device)
            take_steps(*saver, range(2))
            saver[1].eval()
            directory = tmp_path / str(saved_device)
            dcp.save(saved := get_pair_state(saver), checkpoint_id=directory)

            loader = build_pair(name, loaded_device)
            dcp.load(loaded := get_pair_state(loader), checkpoint_id=directory)
            set_state_dict(
                *loader, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
            )
            assert_matrices_on_host((saver if saved_device else loader)[1].state)
            assert_matrices_on_host((saved if saved_device else loaded)["optimizer"]["state"])
            loader[1].train()
            take_steps(*loader, range(2, 4))
            device.synchronize()
            assert_identical(gather_weights(loader[0]), gather_weights(expected[0]))


@run_on_ranks(2)
def test_full_checkpoint_loads_into_host_memory():
    options = StateDictOptions(full_state_dict=True)
    with simulate_offload_device():
        saver = build_pair("AdamW", "cpu")
        take_steps(*saver, range(2))
        state = get_pair_state(saver, options)
        loader = build_pair("AdamW", "cpu")
        set_state_dict(
            *loader,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=options,
        )
        assert_matrices_on_host(loader[1].state)
        for pair in (saver, loader):
            take_steps(*pair, range(2, 4))
        assert_identical(gather_weights(loader[0]), gather_weights(saver[0]))
