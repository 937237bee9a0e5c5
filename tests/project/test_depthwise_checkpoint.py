"""Release 0.3 gave depthwise filters to Muon. Its checkpoints must resume with that rule.

The record was written by running this file with the source of commit 0312895 on the path.
"""

import copy
import io
import lzma
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import schuss

RECORD_PATH = Path(__file__).parents[1] / "data" / "release_3.depthwise.xz"


def build_model():
    torch.manual_seed(0)
    depthwise = nn.Conv1d(6, 6, 3, groups=6)
    return nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 6), depthwise, nn.Linear(6, 2)).double()


def train_steps(model, optimizer, steps):
    for step in steps:
        for param in model.parameters():
            indices = torch.arange(param.numel(), dtype=param.dtype)
            param.grad = ((indices + step) ** 2).sin().view_as(param)
        optimizer.step()
    optimizer.zero_grad()
    return copy.deepcopy(model.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_distributed", [False, True])
def test_depthwise_filters_resume_under_muon(is_distributed, tmp_path):
    record = torch.load(io.BytesIO(lzma.decompress(RECORD_PATH.read_bytes())))
    model = build_model()
    if is_distributed:
        for name, content in record["files"].items():
            (tmp_path / name).write_bytes(content)
        upgrade_step = {"2.weight": {"adamw": False}}
        optimizer = schuss.Muon(model, lr=0.7, overrides=upgrade_step)
        states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(states, checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=states["model"], optim_state_dict=states["optimizer"]
        )
    else:
        optimizer = schuss.Muon(model, lr=0.7)
        model.load_state_dict(record["model"])
        optimizer.load_state_dict(record["optimizer"])

    actual = train_steps(model, optimizer, range(2, 4))

    torch.testing.assert_close(actual, record["next_model"], rtol=1e-9, atol=1e-9)


def write_record():
    model = build_model()
    optimizer = schuss.Muon(model, lr=0.05)
    record = {"model": train_steps(model, optimizer, range(2))}
    record["optimizer"] = copy.deepcopy(optimizer.state_dict())
    states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    with tempfile.TemporaryDirectory() as directory:
        dcp.save(states, checkpoint_id=directory)
        record["files"] = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
    record["next_model"] = train_steps(model, optimizer, range(2, 4))
    torch.save(record, buffer := io.BytesIO())
    RECORD_PATH.write_bytes(lzma.compress(buffer.getvalue()))


if __name__ == "__main__":
    write_record()
