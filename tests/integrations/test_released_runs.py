"""A run that an earlier release's callbacks saved continues as it would have in that release."""

import json
import shutil
import tarfile

import lightning
import pytest
import torch

from schuss.integrations.lightning import Callback

from support.framework_records import OPTIONS, TRAIN_FUNCTIONS, Model
from support.pages import ROOT

only_release_3 = pytest.mark.parametrize("archive", [3], indirect=True)
pytestmark = [pytest.mark.usefixtures("archive"), pytest.mark.parametrize("name", OPTIONS)]


@pytest.fixture(params=[2, 3, 4])
def archive(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ROOT / "tests" / "data" / f"release_{request.param}.hosts.tar.xz") as tar:
        tar.extractall(filter="data")


@pytest.mark.parametrize("checkpoint", TRAIN_FUNCTIONS)
def test_resume_is_exact(name, checkpoint, tmp_path):
    expected = json.loads((tmp_path / name / f"{checkpoint}.json").read_text())
    model = TRAIN_FUNCTIONS[checkpoint](name, name, f"{name}/{checkpoint}")
    assert (model.path, model.seen) == (expected["path"][4:], expected["seen"][1:])
    # Trainer ends with the best model, which is the old checkpoint's, and Lightning with the last.
    assert model.w == expected["seen"][checkpoint.endswith(".ckpt")]


def test_lightning_tests_the_average(name, tmp_path):
    expected = json.loads((tmp_path / name / "epoch=0.ckpt.json").read_text())
    tester = lightning.Trainer(callbacks=[Callback()], logger=False, accelerator="cpu")
    batches = torch.utils.data.DataLoader(range(1))
    tester.test(model := Model(name), batches, ckpt_path=f"{name}/epoch=0.ckpt")
    assert model.seen == expected["seen"][:1]


def test_lightning_resume_of_a_finished_run_leaves_the_average(name, tmp_path):
    expected = json.loads((tmp_path / name / "epoch=0.ckpt.json").read_text())
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=[Callback()], logger=False, accelerator="cpu"
    )
    batches = torch.utils.data.DataLoader(range(4))
    trainer.fit(model := Model(name), batches, ckpt_path=f"{name}/epoch=0.ckpt")
    assert (model.path, model.w) == ([], expected["seen"][0])


@only_release_3
def test_trainer_resume_without_the_training_weights_raises(name):
    shutil.rmtree(f"{name}/checkpoint-4/training")
    with pytest.raises(ValueError, match=r"training/model.* is missing"):
        TRAIN_FUNCTIONS["checkpoint-4"](name, name, f"{name}/checkpoint-4")


@only_release_3
def test_lightning_resume_without_the_training_weights_raises(name):
    checkpoint = torch.load(f"{name}/epoch=0.ckpt")
    del checkpoint["schuss_training"]  # As after validate(ckpt_path=...) and save_checkpoint.
    torch.save(checkpoint, "validated.ckpt")
    with pytest.raises(ValueError, match="no training weights"):
        TRAIN_FUNCTIONS["epoch=0.ckpt"](name, name, "validated.ckpt")


@only_release_3
def test_lightning_resume_without_the_callback_raises(name):
    trainer = lightning.Trainer(max_epochs=2, logger=False, accelerator="cpu")
    batches = torch.utils.data.DataLoader(range(4))
    with pytest.raises(RuntimeError, match=r"average|training mode"):
        trainer.fit(Model(name), batches, ckpt_path=f"{name}/epoch=0.ckpt")
