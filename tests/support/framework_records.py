"""Runs under Trainer and Lightning whose checkpoints a release has written. `releases` calls it."""

import json
import os
import tarfile
import tempfile
from pathlib import Path

import lightning
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

import schuss
from schuss.integrations import lightning as for_lightning
from schuss.integrations import transformers as for_transformers

OPTIONS = {  # Trainer's default max_grad_norm is below the one for SGD here.
    "sgd": dict(lr=0.25, momentum=0.5, ema_decay=0.5, max_grad_norm=2.0),
    "schedulefreeadamw": dict(lr=0.25),
}


class Model(lightning.LightningModule):
    """Records its weight in `path` when training, and in `seen` when evaluating.

    Training increases the weight, and the evaluation loss equals the weight.
    """

    def __init__(self, name):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))
        self.name = name
        self.path = []
        self.seen = []

    def forward(self, labels):
        (self.path if self.training else self.seen).append(self.w.item())
        return {"loss": (self.w - 9).square().sum() if self.training else self.w.sum()}

    def training_step(self, batch):
        return self(batch)["loss"]

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return schuss.create(self.name, [self.w], **OPTIONS[self.name])


def train_with_trainer(name, directory, resume=None):
    intervals = dict(eval_strategy="steps", eval_steps=4, save_steps=4, max_steps=8)
    args = TrainingArguments(directory, use_cpu=True, load_best_model_at_end=True, **intervals)
    data = [{"labels": torch.zeros(1)}] * 8
    optimizer_spec = for_transformers.optimizer(name, **OPTIONS[name])
    trainer = Trainer(
        Model(name),
        args,
        train_dataset=data,
        eval_dataset=data,
        optimizer_cls_and_kwargs=optimizer_spec,
    )
    trainer.add_callback(for_transformers.Callback(trainer))
    trainer.train(resume)
    return trainer.model


def train_with_lightning(name, directory, resume=None):
    checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
        directory, "{epoch}", save_top_k=-1
    )
    trainer_options = dict(
        logger=False, enable_progress_bar=False, num_sanity_val_steps=0, accelerator="cpu"
    )
    trainer = lightning.Trainer(
        max_epochs=2, callbacks=[checkpoint_callback, for_lightning.Callback()], **trainer_options
    )
    loaders = (torch.utils.data.DataLoader(range(n)) for n in (4, 1))
    model = Model(name)
    trainer.fit(model, *loaders, ckpt_path=resume)
    return model


TRAIN_FUNCTIONS = {"checkpoint-4": train_with_trainer, "epoch=0.ckpt": train_with_lightning}


def record_runs(archive):
    with tempfile.TemporaryDirectory() as working_directory, tarfile.open(archive, "w:xz") as tar:
        os.chdir(working_directory)  # the checkpoints then hold relative paths
        for name in OPTIONS:
            for checkpoint, train_model in TRAIN_FUNCTIONS.items():
                model = train_model(name, name)
                result = Path(name, f"{checkpoint}.json")
                result.write_text(json.dumps({"path": model.path, "seen": model.seen}))
                for path in (Path(name, checkpoint), result):
                    tar.add(
                        path, filter=lambda member: None if member.name.endswith(".bin") else member
                    )
