"""What `optimizer(name)` takes from `TrainingArguments`."""

import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

import schuss
from schuss.integrations.transformers import Callback, optimizer
from schuss.optimizers import OPTIMIZERS_BY_NAME

from support.cases import assert_all_close
from support.frameworks import reset_accelerate

DATA = [{"labels": row} for row in torch.randn(8, 4, generator=torch.Generator().manual_seed(0))]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))

    def forward(self, labels):
        return {"loss": 100 * (self.layers(labels) - labels).square().mean()}


@pytest.fixture
def build_trainer(tmp_path):
    def create_trainer(factory, **arguments):
        args = TrainingArguments(tmp_path, use_cpu=True, **{"max_steps": 4} | arguments)
        return Trainer(Model(), args, train_dataset=DATA, optimizer_cls_and_kwargs=factory)

    yield create_trainer
    reset_accelerate()


def test_adamw_matches_the_default_optimizer_of_trainer(build_trainer):
    arguments = dict(learning_rate=0.02, weight_decay=0.5, adam_beta1=0.7, adam_beta2=0.8)
    trainers = [
        build_trainer(factory, adam_epsilon=0.01, **arguments)
        for factory in (optimizer("adamw"), None)
    ]
    for trainer in trainers:
        trainer.train()
    assert_all_close(*(trainer.model.parameters() for trainer in trainers))


def test_factory_accepts_the_training_arguments_that_axolotl_passes(tmp_path):
    class AxolotlStyleTrainer(Trainer):
        def create_optimizer(self, model=None):
            factory, options = self.optimizer_cls_and_kwargs
            return factory()(self.model, self.args, **options)

    args = TrainingArguments(tmp_path, use_cpu=True, weight_decay=0.07, adam_beta2=0.95)
    trainer = AxolotlStyleTrainer(Model(), args, optimizer_cls_and_kwargs=optimizer("adamw"))
    defaults = trainer.create_optimizer().defaults
    assert (defaults["weight_decay"], defaults["betas"]) == (0.07, (0.9, 0.95))
    args.loraplus_lr_ratio = 16
    with pytest.raises(ValueError, match="loraplus_lr_ratio=16 would have no effect"):
        trainer.create_optimizer()


def test_callback_logs_metrics_only_in_the_rows_of_the_loss(build_trainer):
    trainer = build_trainer(optimizer("adamw", max_grad_norm=1.0), logging_steps=2)
    trainer.add_callback(Callback(trainer))
    trainer.train()
    *rows, summary = trainer.state.log_history
    assert [row["step"] for row in rows] == [2, 4]
    assert all({"loss", "schuss/grad_norm"} <= row.keys() for row in rows)
    assert "schuss/grad_norm" not in summary


@pytest.mark.parametrize("name", OPTIMIZERS_BY_NAME)
def test_every_optimizer_gets_the_learning_rate_and_zero_weight_decay(name, build_trainer):
    defaults = build_trainer(optimizer(name), learning_rate=0.25).create_optimizer().defaults
    assert defaults["lr"] == 0.25
    assert not defaults.get("weight_decay")


@pytest.mark.parametrize(
    ("name", "options", "arguments", "expected"),
    [
        ("adamw", {}, dict(learning_rate=2e-5, weight_decay=0.1), dict(lr=2e-5, weight_decay=0.1)),
        ("adamw", dict(lr=0.1, eps=0.5), dict(learning_rate=2e-5, adam_epsilon=1e-6), {}),
        ("adamw", dict(weight_decay=0.3), dict(weight_decay=0.1), {}),
        ("adamw", {}, {}, {}),
        ("lion", {}, dict(adam_beta1=0.8), dict(betas=(0.8, 0.99))),
        ("lion", {}, dict(adam_beta2=0.999), dict(betas=(0.9, 0.99))),
        ("prodigy", {}, dict(learning_rate=1.0), dict(lr=1.0)),
        ("prodigy", dict(lr=1e-3), dict(learning_rate=2e-5), {}),
        ("normuon", {}, {}, {}),
        ("muon", {}, dict(adam_epsilon=1e-5), dict(adamw_eps=1e-5)),
        ("muon", {}, dict(adam_beta1=0.5, adam_beta2=0.6), dict(adamw_betas=(0.5, 0.6))),
        ("adan", dict(lr=0.1, betas=(0.5, 0.6, 0.7)), dict(adam_beta2=0.95), {}),
        ("sgd", {}, dict(adam_beta2=0.999, adam_epsilon=1e-8), {}),
    ],
)
@pytest.mark.parametrize("pickled", [False, True])
def test_arguments_apply_by_value_unless_options_override_them(
    name, options, arguments, expected, pickled, build_trainer
):
    trainer = build_trainer(optimizer(name, **options), **arguments)
    if pickled:
        trainer.args = pickle.loads(pickle.dumps(trainer.args))
    trainer_defaults = dict(lr=5e-5, weight_decay=0.0)
    reference = schuss.create(name, Model(), **trainer_defaults | options | expected)
    assert trainer.create_optimizer().state_dict() == reference.state_dict()


def test_adam_arguments_override_the_defaults_of_an_adamw_subclass(build_trainer):
    @schuss.register
    class TunedAdamW(schuss.AdamW):
        def __init__(self, params, lr=1e-3, betas=(0.8, 0.95), **options):
            super().__init__(params, lr, betas, **options)

    defaults = build_trainer(optimizer("tunedadamw")).create_optimizer().defaults
    assert defaults["betas"] == (0.9, 0.999)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("prodigy", dict(learning_rate=2e-5), "near 1"),
        ("lars", dict(learning_rate=2e-5), "near 1"),
        ("prodigy", {}, "learning_rate=5e-05 is too small"),
        ("sgd", dict(adam_beta2=0.95), "adam_beta2=0.95, which SGD does not use"),
        ("adan", dict(adam_beta2=0.95), "pass betas"),
        ("rprop", dict(weight_decay=0.1), "weight_decay"),
    ],
)
def test_arguments_that_cannot_be_applied_are_rejected(name, arguments, message, build_trainer):
    with pytest.raises(ValueError, match=message):
        build_trainer(optimizer(name), **arguments).train()


@pytest.mark.parametrize(
    ("optimizer_max_norm", "trainer_max_norm", "expected"),
    [
        (None, None, 1),
        (5.0, None, 5),
        (5.0, 1.0, 5),
        (0.5, 2.0, 0.5),
        (2.0, 0.5, 0.5),
        (None, 3, 3),
    ],
)
def test_gradients_are_clipped_to_the_configured_max_grad_norm(
    optimizer_max_norm, trainer_max_norm, expected, build_trainer
):
    arguments = {} if trainer_max_norm is None else {"max_grad_norm": trainer_max_norm}
    trainer = build_trainer(
        optimizer("sgd", lr=1.0, max_grad_norm=optimizer_max_norm), max_steps=1, **arguments
    )
    trainer.train()
    trained = nn.utils.parameters_to_vector(trainer.model.parameters())
    initial = nn.utils.parameters_to_vector(Model().parameters())
    assert (trained - initial).norm().item() == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("trainer_max_norm", [0.0, 1.0])
def test_trainer_logs_the_optimizers_norm_without_a_pass_of_its_own(
    trainer_max_norm, build_trainer
):
    def train(factory, max_grad_norm):
        trainer = build_trainer(factory, logging_steps=1, max_grad_norm=max_grad_norm)
        accelerator = trainer.accelerator
        with mock.patch.object(
            accelerator, "clip_grad_norm_", wraps=accelerator.clip_grad_norm_
        ) as clip:
            trainer.train()
        return [row["grad_norm"] for row in trainer.state.log_history[:-1]], clip.call_count

    norms, pass_count = train(optimizer("sgd", lr=0.1, max_grad_norm=0.5), trainer_max_norm)
    expected_norms, step_count = train(optimizer("sgd", lr=0.1), 0.5)
    assert (pass_count, step_count) == (0, 4)
    assert norms == pytest.approx(expected_norms, rel=1e-5)


def test_trainer_still_unscales_the_gradients_under_a_grad_scaler(build_trainer):
    trainer = build_trainer(optimizer("sgd", lr=0.1, max_grad_norm=0.5))
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", enabled=False)
    with mock.patch.object(trainer.accelerator, "unscale_gradients") as unscale:
        trainer.train()
    assert unscale.call_count == 4


def test_resumed_run_clips_once(build_trainer, tmp_path):
    results = []
    for resume in (None, str(tmp_path / "checkpoint-2")):
        trainer = build_trainer(optimizer("sgd", lr=0.01, max_grad_norm=5.0), save_steps=2)
        trainer.train(resume)
        results.append(nn.utils.parameters_to_vector(trainer.model.parameters()))
    assert torch.equal(*results)
