"""Trainer, accelerate and Lightning leave the state of `state_device="cpu"` in host memory."""

import pickle

import lightning.pytorch as pl
import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import move_to_device
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import schuss
import schuss.integrations.lightning
import schuss.integrations.transformers
from schuss.backends.host_memory import is_host_tensor

from support.cases import assert_identical, run_steps
from support.offload import DeviceMeter, simulate_offload_device

pytestmark = pytest.mark.slow

OPTIONS = dict(lr=0.01, state_dtype="int8", ema_decay=0.8)
SAMPLES = [{"x": x} for x in torch.randn(16, 64, generator=torch.Generator().manual_seed(0))]
DEVICE = torch.device("cpu", 0)  # `to` copies a CPU tensor for an indexed device, as for a GPU.
WEIGHT_BYTES = 64 * 64 * 4  # of one of the 16 weights


@pytest.fixture(autouse=True)
def use_cpu_in_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture
def device():
    with simulate_offload_device() as simulated:
        yield simulated


@pytest.fixture
def load_as_under_ddp(monkeypatch):
    """Read optimizer files with a `map_location` that is an error if `torch.load` follows it."""
    load = torch.load

    def load_onto_missing_device(path, **kwargs):
        if str(path).endswith(("optimizer.pt", "optimizer.bin")):
            kwargs["map_location"] = torch.device("cuda", 99)
        return load(path, **kwargs)

    monkeypatch.setattr(torch, "load", load_onto_missing_device)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))

    def forward(self, x):
        return {"loss": (self.layers(x) - 1).square().mean()}


def is_state_on_host(optimizer):
    tensors = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    return bool(tensors) and all(is_host_tensor(tensor) for tensor in tensors if tensor.ndim)


def test_accelerate_prepares_an_optimizer_that_has_state(device):
    optimizer = schuss.AdamW(Model(), state_device="cpu", **OPTIONS)
    run_steps(optimizer, steps=1)
    with DeviceMeter() as meter:
        prepared = Accelerator(cpu=True).prepare(optimizer)
    assert is_state_on_host(prepared)
    assert meter.peak_bytes < 4 * WEIGHT_BYTES


def build_optimizer_on_cpu(origin):
    """Return a model, and its offloaded optimizer with state in ordinary CPU memory."""
    model = Model()
    optimizer = schuss.AdamW(model, state_device="cpu", rounding="compensated", **OPTIONS)
    run_steps(optimizer, steps=2)
    optimizer.zero_grad()
    if origin == "pickle":
        return pickle.loads(pickle.dumps((model, optimizer)))
    if origin.startswith("eval"):
        optimizer.eval()
    if origin.endswith("load"):
        optimizer.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    return model, optimizer


parametrize_origins = pytest.mark.parametrize(
    "origin", ["step", "load", "pickle", "eval", "eval and load"]
)


@parametrize_origins
def test_accelerate_moves_cpu_state_to_host_memory(origin):
    _, optimizer = build_optimizer_on_cpu(origin)
    state_dict = optimizer.state_dict()
    with simulate_offload_device(), DeviceMeter() as meter:
        moved = move_to_device(state_dict, DEVICE)  # `prepare` calls this, and loads the result.
    assert meter.peak_bytes < 3 * WEIGHT_BYTES  # One complex tensor is as large as two weights.
    assert_identical(moved, state_dict)


@pytest.mark.usefixtures("device", "load_as_under_ddp")
def test_accelerate_loads_only_offloaded_state_onto_the_cpu(tmp_path):
    def prepare_optimizer(state_device):
        accelerator = Accelerator(cpu=True)
        model = Model()
        optimizer = schuss.AdamW(model, state_device=state_device, **OPTIONS)
        return accelerator, accelerator.prepare(model, optimizer)[1]

    accelerator, expected = prepare_optimizer(None)
    run_steps(expected, steps=1)
    accelerator.save_state(tmp_path)
    with pytest.raises(RuntimeError, match="Attempting to deserialize"):
        accelerator.load_state(tmp_path)
    accelerator, actual = prepare_optimizer("cpu")
    accelerator.load_state(tmp_path)
    assert is_state_on_host(actual)
    assert_identical(actual.state_dict()["state"], expected.state_dict()["state"])
    with pytest.raises(RuntimeError, match="Attempting to deserialize"):
        torch.load(tmp_path / "optimizer.bin")  # The user's own call is unchanged.


@pytest.mark.usefixtures("device", "load_as_under_ddp")
@pytest.mark.parametrize("uses_integration", [True, False])
def test_trainer_resumes_without_reading_the_state_onto_the_device(uses_integration, tmp_path):
    def train_model(state_device, checkpoint=None):
        arguments = TrainingArguments(
            str(tmp_path / str(state_device)),
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=4,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        options = OPTIONS | {"state_device": state_device}
        optimizer_spec = schuss.AdamW, options | {"ema_decay": None}
        if uses_integration:
            optimizer_spec = schuss.integrations.transformers.optimizer("AdamW", **options)
        trainer = Trainer(
            Model(), arguments, train_dataset=SAMPLES, optimizer_cls_and_kwargs=optimizer_spec
        )
        trainer.train(checkpoint)
        return trainer

    expected = train_model(None)
    resumed = train_model("cpu", str(tmp_path / "None" / "checkpoint-2"))
    assert is_state_on_host(resumed.optimizer)
    assert_identical(resumed.model.state_dict(), expected.model.state_dict())


class LightningModel(pl.LightningModule):
    def __init__(self, state_device):
        super().__init__()
        self.model = Model()
        self.state_device = state_device
        self.placements = []

    def training_step(self, batch):
        self.placements.append(is_state_on_host(self.optimizers()))
        return self.model(**batch)

    def configure_optimizers(self):
        return schuss.AdamW(self, state_device=self.state_device, **OPTIONS)


def build_lightning_trainer(epoch_count, **options):
    return pl.Trainer(
        accelerator="cpu",
        max_epochs=epoch_count,
        callbacks=[schuss.integrations.lightning.Callback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


@parametrize_origins
def test_lightning_moves_cpu_state_to_host_memory(origin):
    module = LightningModel("cpu")
    module.model, optimizer = build_optimizer_on_cpu(origin)
    module.configure_optimizers = lambda: optimizer
    placements = []
    module.on_fit_start = lambda: placements.append(is_state_on_host(optimizer))
    trainer = build_lightning_trainer(1, strategy=SingleDeviceStrategy(DEVICE))
    with simulate_offload_device():
        trainer.fit(module, DataLoader(SAMPLES, batch_size=8))
    assert placements + module.placements == [True] * 3


def test_lightning_resumes_into_host_memory(device, tmp_path):
    def fit_model(state_device, epoch_count, checkpoint=None):
        trainer = build_lightning_trainer(epoch_count)
        module = LightningModel(state_device)
        trainer.fit(module, DataLoader(SAMPLES, batch_size=8), ckpt_path=checkpoint)
        return trainer, module

    fit_model("cpu", 1)[0].save_checkpoint(tmp_path / "last.ckpt")
    _, resumed = fit_model("cpu", 2, tmp_path / "last.ckpt")
    assert resumed.placements == [True, True]
    assert_identical(resumed.state_dict(), fit_model(None, 2)[1].state_dict())
