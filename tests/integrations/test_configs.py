"""The recipes for configuration files in docs/trainers.md."""

import copy
import pickle
import re
import subprocess
import sys

import pytest
import timm.optim
import torch
from torch import nn

import schuss
from schuss.optimizers import OPTIMIZERS_BY_NAME

from support.cases import assert_identical, run_steps, take_snapshot
from support.pages import ROOT, execute_sources, read_code_blocks
from support.resuming import save_and_load

PAGE = "trainers.md"
HYDRA_CONFIG, CLI_CONFIG = re.findall(
    r"```yaml\n(.*?)```", (ROOT / "docs" / PAGE).read_text(), re.DOTALL
)


def run_recipe(keyword):
    """Run the page's setup block and the blocks that contain `keyword`."""
    setup, *blocks = read_code_blocks(PAGE)
    return execute_sources([setup, *(block for block in blocks if keyword in block)], PAGE)


def build_model():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))


def assert_resumes(build):
    run_steps(first := build(model := build_model()))
    resumed = build(copy.deepcopy(model))
    resumed.load_state_dict(save_and_load(first.state_dict()))
    run_steps(first, resumed)
    assert_identical(*(take_snapshot(optimizer)["weights"] for optimizer in (first, resumed)))
    return resumed


def test_hydra_builds_an_optimizer_with_layer_decay_that_resumes():
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    optimizer = assert_resumes(instantiate(OmegaConf.create(HYDRA_CONFIG)))
    assert {group["lr_mult"] for group in optimizer.param_groups} == {0.8**n for n in range(4)}


def test_timm_finds_every_optimizer_with_a_weight_decay():
    assert type(run_recipe("timm")["optimizer"]) is schuss.LAMB
    for name in OPTIMIZERS_BY_NAME.keys() - {"rprop", "sparseadam"}:
        optimizer = timm.optim.create_optimizer_v2(
            build_model(), f"schuss.{name}", lr=0.01, weight_decay=0.1
        )
        assert type(optimizer) is OPTIMIZERS_BY_NAME[name]
    options = dict(opt="schuss.sgd", lr=0.1, momentum=0.7, weight_decay=0.1, max_grad_norm=1.0)
    optimizer = assert_resumes(lambda model: timm.optim.create_optimizer_v2(model, **options))
    assert {(g["momentum"], g["weight_decay"]) for g in optimizer.param_groups} == {
        (0.7, 0),
        (0.7, 0.1),
    }


def test_stable_baselines3_saves_and_resumes_the_optimizer(tmp_path):
    namespace = run_recipe("PPO")
    agent = namespace["agent"].learn(64)
    agent.save(tmp_path / "agent")
    resumed = namespace["PPO"].load(tmp_path / "agent", env=agent.get_env())
    optimizer = resumed.policy.optimizer
    assert type(optimizer) is schuss.Adam
    assert_identical(
        take_snapshot(optimizer)["state"], take_snapshot(agent.policy.optimizer)["state"]
    )
    resumed.learn(32, reset_num_timesteps=False)
    assert {entry["step"].item() for entry in optimizer.state.values()} == {60}


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train"])
    return lambda *args: LightningCLI(BoringModel, args=["fit", "--seed_everything=0", *args])


def test_lightning_cli_resumes_and_saves_the_ema(run_cli, tmp_path):
    (tmp_path / "run.yaml").write_text(CLI_CONFIG)
    flags = "--config=run.yaml", "--trainer.limit_train_batches=3", "--trainer.accelerator=cpu"
    first = run_cli(*flags, "--trainer.max_epochs=1").trainer
    saved = first.checkpoint_callback.best_model_path
    (optimizer,) = run_cli(
        *flags, "--trainer.max_epochs=2", f"--ckpt_path={saved}"
    ).trainer.optimizers
    assert type(optimizer) is schuss.AdamW
    assert {(entry["step"].item(), "ema" in entry) for entry in optimizer.state.values()} == {
        (6, True)
    }
    checkpoint = torch.load(saved)
    average = checkpoint["optimizer_states"][0]["state"][0]["ema"].real
    assert torch.equal(checkpoint["state_dict"]["layer.weight"], average)


SHORT_NAMES = """
import torch, schuss
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

classes = {"AdamW": torch.optim.AdamW, "SGD": torch.optim.SGD, "schuss.Lion": schuss.Lion}
for name, optimizer_class in classes.items():
    args = ["fit", f"--optimizer={name}", "--trainer.fast_dev_run=1", "--trainer.accelerator=cpu"]
    assert type(LightningCLI(BoringModel, args=args).trainer.optimizers[0]) is optimizer_class
"""


@pytest.mark.slow
def test_short_names_on_the_command_line_are_not_ambiguous(tmp_path):
    # In a process of its own, since other tests import peers that also have an AdamW.
    subprocess.run([sys.executable, "-c", SHORT_NAMES], cwd=tmp_path, check=True)


def test_optimizer_classes_pickle_and_have_other_qualnames_than_torch():
    for optimizer_class in (*OPTIMIZERS_BY_NAME.values(), *schuss.classic.keras.BY_NAME.values()):
        assert not hasattr(torch.optim, optimizer_class.__qualname__)
        assert pickle.loads(pickle.dumps(optimizer_class)) is optimizer_class
