"""With backward_and_step, a framework produces the weights of torch's optimizer, or raises."""

import functools

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import schuss
from schuss.integrations import lightning as lightning_integration
from schuss.integrations import transformers as transformers_integration

ROWS = torch.linspace(-1, 2, 28).reshape(7, 4).sin()  # The last step has fewer batches.
REMEDY = 'grad_dtype="int8"'


class Model(lightning.LightningModule):
    """Records whether the last layer's gradient was freed before the first layer's arrived."""

    def __init__(self, uses_schuss=True):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        self.uses_schuss = uses_schuss
        self.freed = []
        last = self.layers[2].weight
        self.layers[0].weight.register_hook(lambda _: self.freed.append(last.grad is None))

    def forward(self, labels):
        return {"loss": (self.layers(labels) - 1).square().mean()}

    def training_step(self, batch):
        return self(batch)["loss"]

    def build_optimizer(self):
        library = schuss if self.uses_schuss else torch.optim
        return library.SGD(self.parameters(), lr=0.1, momentum=0.5)

    def configure_optimizers(self):
        optimizer = self.build_optimizer()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def assert_matches_torch(train_model, step_count):
    actual = Model()
    expected = Model(uses_schuss=False)
    for model in (actual, expected):
        train_model(model)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    assert (sum(actual.freed), sum(expected.freed)) == (step_count, 0)


def assert_raises_before_backward(train_model, cause, model_class=Model):
    model = model_class()
    with pytest.raises(ValueError, match=f"{cause}.*{REMEDY}"):
        train_model(model)
    assert not model.freed


def build_trainer(model, output_directory, trainer_class=Trainer, **arguments):
    args = TrainingArguments(
        output_directory,
        per_device_train_batch_size=1,
        num_train_epochs=2,
        logging_steps=1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        **{"max_grad_norm": 0} | arguments,
    )
    data = [{"labels": row} for row in ROWS]
    optimizers = (model.build_optimizer(), None)
    trainer = trainer_class(model, args, train_dataset=data, optimizers=optimizers)
    if model.uses_schuss:
        trainer.add_callback(transformers_integration.Callback(trainer, backward_and_step=True))
    return trainer


def fit_with_lightning(model, callbacks=(), **arguments):
    if model.uses_schuss:
        callbacks = [*callbacks, lightning_integration.Callback(backward_and_step=True)]
    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        **arguments,
    )
    trainer.fit(model, torch.utils.data.DataLoader(ROWS))


@pytest.mark.parametrize(("batch_count", "step_count"), [(1, 14), (3, 6)])
def test_trainer_and_lightning_match_torch(batch_count, step_count, tmp_path):
    def train_model(model):
        build_trainer(model, tmp_path, gradient_accumulation_steps=batch_count).train()

    assert_matches_torch(train_model, step_count)
    assert_matches_torch(
        lambda model: fit_with_lightning(model, accumulate_grad_batches=batch_count), step_count
    )


@pytest.mark.parametrize(("batch_count", "step_count"), [(1, 7), (3, 3)])
def test_prepared_optimizer_matches_torch(batch_count, step_count):
    def train_model(model):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=batch_count)
        loader = torch.utils.data.DataLoader(ROWS)
        optimizer, loader = accelerator.prepare(model.build_optimizer(), loader)
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(batch)["loss"]
                if model.uses_schuss:
                    schuss.backward_and_step(optimizer, loss / batch_count)
                else:
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()

    assert_matches_torch(train_model, step_count)


def test_trainer_logs_no_zero_grad_norm_and_a_later_backward_does_not_step(tmp_path):
    model = Model()
    trainer = build_trainer(model, tmp_path)
    trainer.train()
    assert not any("grad_norm" in row for row in trainer.state.log_history)
    trained = nn.utils.parameters_to_vector(model.parameters())
    trainer.accelerator.backward(model(ROWS)["loss"])
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), trained)
    assert all(param.grad is not None for param in model.parameters())


def test_lightning_removes_the_hooks_when_backward_raises():
    def raise_memory_error(_):
        raise MemoryError

    model = Model()
    handle = model.layers[0].weight.register_hook(raise_memory_error)
    with pytest.raises(MemoryError), pytest.warns(UserWarning, match="keep that update"):
        fit_with_lightning(model)
    handle.remove()
    model(ROWS)["loss"].backward()
    assert all(param.grad is not None for param in model.parameters())


def test_clipping_is_rejected(tmp_path):
    assert_raises_before_backward(
        lambda model: build_trainer(model, tmp_path, max_grad_norm=1.0).train(), "max_grad_norm=1.0"
    )
    assert_raises_before_backward(
        lambda model: fit_with_lightning(model, gradient_clip_val=0.5), "gradient_clip_val=0.5"
    )


def test_grad_scaler_is_rejected(tmp_path):
    def train_model(model):
        trainer = build_trainer(model, tmp_path)
        trainer.accelerator.scaler = scaler
        trainer.train()

    scaler = torch.amp.GradScaler("cpu")
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    assert_raises_before_backward(train_model, "GradScaler")
    assert_raises_before_backward(
        lambda model: fit_with_lightning(model, plugins=precision), "GradScaler"
    )


def test_callbacks_that_may_access_gradients_are_rejected(tmp_path):
    class Clipper(TrainerCallback, lightning.Callback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            nn.utils.clip_grad_value_(model.parameters(), 0.1)

        def on_before_optimizer_step(self, trainer, model, optimizer):
            nn.utils.clip_grad_value_(model.parameters(), 0.1)

    def train_model(model):
        trainer = build_trainer(model, tmp_path)
        trainer.add_callback(Clipper())
        trainer.train()

    assert_raises_before_backward(train_model, "Clipper.on_pre_optimizer_step")
    assert_raises_before_backward(
        lambda model: fit_with_lightning(model, [Clipper()]), "Clipper.on_before_optimizer_step"
    )


@pytest.mark.parametrize(
    "hook", ["on_after_backward", "configure_gradient_clipping", "optimizer_zero_grad"]
)
def test_module_hooks_that_may_access_gradients_are_rejected(hook):
    def clip_gradients(self, *args, **kwargs):
        nn.utils.clip_grad_value_(self.parameters(), 0.1)

    model_class = type("Clipping", (Model,), {hook: clip_gradients})
    assert_raises_before_backward(fit_with_lightning, f"Clipping.{hook}", model_class)


def test_manual_optimization_is_rejected():
    model_class = type("Manual", (Model,), {"automatic_optimization": False})
    model_class.configure_optimizers = Model.build_optimizer
    assert_raises_before_backward(fit_with_lightning, "automatic_optimization=False", model_class)


class ClippingTrainer(Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        return loss


class TwoPassTrainer(Trainer):
    def training_step(self, *args):
        return super().training_step(*args) + super().training_step(*args)


class NormalizingTrainer(Trainer):
    def _get_grad_norm(self, model, grad_norm=None):
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@pytest.mark.parametrize(
    ("trainer_class", "method"),
    [
        (ClippingTrainer, "training_step"),
        (TwoPassTrainer, "training_step"),
        (NormalizingTrainer, "_get_grad_norm"),
    ],
)
def test_trainer_subclasses_that_may_access_gradients_are_rejected(trainer_class, method, tmp_path):
    subclass = type("Subclass", (trainer_class,), {})
    assert_raises_before_backward(
        lambda model: build_trainer(model, tmp_path, subclass).train(),
        f"{trainer_class.__name__}.{method}",
    )


def test_hooks_that_are_assigned_to_instances_are_rejected(tmp_path):
    def train_with_wrapped_step(model):
        trainer = build_trainer(model, tmp_path)
        training_step = trainer.training_step
        trainer.training_step = functools.wraps(training_step)(lambda *args: training_step(*args))
        trainer.train()

    def train_with_assigned_hook(model):
        trainer = build_trainer(model, tmp_path)
        callback = TrainerCallback()
        callback.on_pre_optimizer_step = lambda *args, **kwargs: model.zero_grad()
        trainer.add_callback(callback)
        trainer.train()

    assert_raises_before_backward(train_with_wrapped_step, "training_step")
    assert_raises_before_backward(train_with_assigned_hook, "on_pre_optimizer_step")


def test_subclass_of_the_lightning_callback_that_may_access_gradients_is_rejected():
    class ClippingCallback(lightning_integration.Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            nn.utils.clip_grad_value_(model.parameters(), 0.1)

    assert_raises_before_backward(
        lambda model: fit_with_lightning(model, [ClippingCallback()]),
        "ClippingCallback.on_before_optimizer_step",
    )


def test_backward_passes_in_compute_loss_accumulate_into_the_step(tmp_path):
    class AdversarialTrainer(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            self.accelerator.backward(model(inputs["labels"] + 0.5)["loss"])
            return super().compute_loss(model, inputs, **kwargs)

    assert_matches_torch(
        lambda model: build_trainer(model, tmp_path, AdversarialTrainer).train(), step_count=14
    )
