"""Which weights the callbacks evaluate and save, on one weight that increases in every step."""

import shutil
import subprocess
import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from safetensors.torch import load_file
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import schuss
from schuss.integrations import lightning as lightning_integration
from schuss.integrations import transformers as transformers_integration

from support.frameworks import reset_accelerate

parametrize_averaging = pytest.mark.parametrize(
    ("name", "options"), [("sgd", dict(ema_decay=0.5)), ("schedulefreeadamw", {})]
)
LIGHTNING_OPTIONS = dict(
    logger=False, enable_progress_bar=False, num_sanity_val_steps=0, accelerator="cpu"
)
BATCHES = torch.utils.data.DataLoader(range(4))


class ScalarModule(lightning.LightningModule):
    def __init__(self, name, options):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))
        self.evaluated_weights = []
        self.configure_optimizers = lambda: schuss.create(name, [self.w], lr=1.0, **options)

    def training_step(self, batch):
        return -self.w

    def on_train_batch_end(self, *args):
        self.training_weight = self.w.item()

    def validation_step(self, batch):
        self.evaluated_weights.append(self.w.item())
        self.log("weight", self.w.item(), batch_size=1)

    test_step = validation_step


@parametrize_averaging
def test_lightning_saves_the_training_weights_even_during_validation(name, options, tmp_path):
    class Saver(lightning.Callback):
        def on_validation_batch_start(self, trainer, *args, **kwargs):
            trainer.save_checkpoint(tmp_path / "during")

    module = ScalarModule(name, options)
    callbacks = [Saver(), lightning_integration.Callback()]
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=callbacks, default_root_dir=tmp_path, **LIGHTNING_OPTIONS
    )
    trainer.fit(module, BATCHES, BATCHES)
    trainer.save_checkpoint(tmp_path / "after")
    during, after = (torch.load(tmp_path / file) for file in ("during", "after"))
    for saved in (during, after):
        assert saved["state_dict"]["w"] == module.evaluated_weights[0]
        assert "schuss_training" not in saved
        resumed = ScalarModule(name, options)
        resumed.load_state_dict(saved["state_dict"])
        optimizer = resumed.configure_optimizers()
        optimizer.load_state_dict(saved["optimizer_states"][0])
        optimizer.train()
        assert resumed.w == module.training_weight != module.evaluated_weights[0]
    assert module.evaluated_weights[0] == module.evaluated_weights[-1] == module.w
    assert during["optimizer_states"] == after["optimizer_states"]


@parametrize_averaging
@pytest.mark.parametrize("weights_only", [False, True], ids=["full", "weights only"])
def test_lightning_saves_and_tests_the_best_average(name, options, weights_only, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="weight", mode="min", save_weights_only=weights_only)
    trainer = lightning.Trainer(
        max_epochs=2, callbacks=[lightning_integration.Callback(), best], **LIGHTNING_OPTIONS
    )
    trainer.fit(module := ScalarModule(name, options), BATCHES, BATCHES)
    best_weight = module.evaluated_weights[0]
    assert module.evaluated_weights[-1] > best_weight
    loaded = ScalarModule.load_from_checkpoint(best.best_model_path, name=name, options={})
    assert loaded.w == best_weight
    new_trainer = lightning.Trainer(
        callbacks=[lightning_integration.Callback()], **LIGHTNING_OPTIONS
    )
    for tester, tested in ((trainer, module), (new_trainer, ScalarModule(name, options))):
        tester.test(tested, BATCHES, ckpt_path=best.best_model_path, verbose=False)
        assert tested.evaluated_weights[-1] == best_weight


@parametrize_averaging
@pytest.mark.parametrize("checkpoint", ["epoch=0.ckpt", "after"])
def test_lightning_resumes_from_the_training_weights(name, options, checkpoint, tmp_path):
    def run_fit(epochs, resume=None):
        callbacks = [
            lightning_integration.Callback(),
            ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
        ]
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, **LIGHTNING_OPTIONS)
        trainer.fit(module := ScalarModule(name, options), BATCHES, BATCHES, ckpt_path=resume)
        return trainer, (module.training_weight, module.w.item())

    run_fit(1)[0].save_checkpoint(tmp_path / "after")
    assert run_fit(2, tmp_path / checkpoint)[1] == run_fit(2)[1]


def test_lightning_rejects_an_average_if_the_strategy_flattens_weights(monkeypatch):
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=[lightning_integration.Callback()], **LIGHTNING_OPTIONS
    )
    monkeypatch.setattr(type(trainer.strategy), "restore_checkpoint_after_setup", True)
    with pytest.raises(ValueError, match="flattens the weights"):
        trainer.fit(ScalarModule("sgd", dict(ema_decay=0.5)), BATCHES)


def fit_module(module, directory, epoch_count, checkpoint=None, callbacks=None):
    if callbacks is None:
        callbacks = [lightning_integration.Callback()]
    callbacks = [*callbacks, ModelCheckpoint(directory, "{epoch}", save_top_k=-1)]
    trainer = lightning.Trainer(max_epochs=epoch_count, callbacks=callbacks, **LIGHTNING_OPTIONS)
    trainer.fit(module, BATCHES, BATCHES, ckpt_path=checkpoint)
    return trainer


@parametrize_averaging
def test_lightning_resume_of_a_finished_run_leaves_the_average(name, options, tmp_path):
    first = ScalarModule(name, options)
    fit_module(first, tmp_path, 1)
    resumed = ScalarModule(name, options)
    fit_module(resumed, tmp_path, 1, tmp_path / "epoch=0.ckpt")
    assert resumed.w == first.evaluated_weights[-1] != first.training_weight


@parametrize_averaging
def test_lightning_resume_without_the_callback_raises(name, options, tmp_path):
    fit_module(ScalarModule(name, options), tmp_path, 1)
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        fit_module(
            ScalarModule(name, options), tmp_path, 2, tmp_path / "epoch=0.ckpt", callbacks=[]
        )


@parametrize_averaging
def test_lightning_resume_after_validate_and_save_is_exact_or_raises(name, options, tmp_path):
    uninterrupted = ScalarModule(name, options)
    fit_module(uninterrupted, tmp_path / "uninterrupted", 3)
    module = ScalarModule(name, options)
    trainer = fit_module(module, tmp_path, 2)
    new_trainer = lightning.Trainer(
        callbacks=[lightning_integration.Callback()], **LIGHTNING_OPTIONS
    )
    for validator, epoch, file in (
        (trainer, 1, "last"),
        (trainer, 0, "old"),
        (new_trainer, 1, "new"),
    ):
        validator.validate(module, BATCHES, tmp_path / f"epoch={epoch}.ckpt", verbose=False)
        validator.save_checkpoint(tmp_path / file)

    resumed = ScalarModule(name, options)
    fit_module(resumed, tmp_path, 3, tmp_path / "last")
    assert (resumed.w, resumed.training_weight) == (uninterrupted.w, uninterrupted.training_weight)
    with pytest.raises(ValueError, match="no training weights"):
        fit_module(ScalarModule(name, options), tmp_path, 3, tmp_path / "old")
    with pytest.raises(KeyError, match="contains only the model"):
        fit_module(ScalarModule(name, options), tmp_path, 3, tmp_path / "new")


@parametrize_averaging
def test_lightning_keeps_weights_that_are_loaded_after_an_interrupt(name, options, tmp_path):
    class Interrupter(lightning.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 3:
                raise InterruptedError

    module = ScalarModule(name, options)
    with pytest.raises(InterruptedError):
        fit_module(module, tmp_path, 1, callbacks=[lightning_integration.Callback(), Interrupter()])
    module.load_state_dict({"w": torch.tensor(-7.0)})
    module.trainer.save_checkpoint(tmp_path / "loaded")
    module.trainer.validate(module, BATCHES, verbose=False)
    assert module.evaluated_weights[-1] == torch.load(tmp_path / "loaded")["state_dict"]["w"] == -7


@parametrize_averaging
def test_lightning_rejects_an_average_without_the_callback(name, options, tmp_path):
    module = ScalarModule(name, options)
    optimizer = module.configure_optimizers()
    optimizer.train()
    module.configure_optimizers = lambda: optimizer
    with pytest.raises(ValueError, match=r"callbacks=\[schuss.integrations.lightning.Callback"):
        fit_module(module, tmp_path, 1, callbacks=[])
    assert module.w == 0
    assert not optimizer.state


@pytest.mark.parametrize("options", [{}, dict(ema_decay=0.5)])
def test_lightning_tuner_does_not_change_the_run(options, tmp_path):
    results = []
    for tunes in (False, True):
        module = ScalarModule("sgd", options)
        module.lr = 1.0
        trainer = lightning.Trainer(
            max_epochs=2,
            callbacks=[lightning_integration.Callback()],
            default_root_dir=tmp_path,
            **LIGHTNING_OPTIONS,
        )
        if tunes:
            Tuner(trainer).lr_find(module, BATCHES, num_training=3, update_attr=False)
        trainer.fit(module, BATCHES, BATCHES)
        results.append((module.w.item(), module.training_weight))
    assert results[0] == results[1]


class ScalarModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": -self.w.sum() if self.training else self.w.sum()}


@pytest.fixture
def arguments(tmp_path):
    schedule = dict(eval_strategy="steps", eval_steps=4, save_steps=4, max_steps=8)
    yield TrainingArguments(tmp_path, use_cpu=True, load_best_model_at_end=True, **schedule)
    reset_accelerate()


DATA = [{"labels": torch.zeros(1)}] * 8


def build_trainer(model, arguments, data, name, options):
    factory = transformers_integration.optimizer(name, lr=1.0, **options)
    return Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, optimizer_cls_and_kwargs=factory
    )


def load_weight(directory):
    return load_file(f"{directory}/model.safetensors")["w"].item()


def get_eval_losses(trainer):
    return [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]


@pytest.mark.slow
@parametrize_averaging
@pytest.mark.parametrize("end", ["best", "best, of models only", "last"])
@pytest.mark.parametrize(
    "adds_callback", [False, True], ids=["without the callback", "with the callback"]
)
def test_trainer_saves_the_weights_that_it_evaluated(
    name, options, end, adds_callback, arguments, tmp_path
):
    arguments.load_best_model_at_end = end != "last"
    arguments.save_only_model = "only" in end
    trainer = build_trainer(ScalarModel(), arguments, DATA, name, options)
    if adds_callback:
        trainer.add_callback(transformers_integration.Callback(trainer))
    trainer.train()
    eval_losses = get_eval_losses(trainer)
    for part in ("", "averaged/model"):
        saved_weights = [load_weight(tmp_path / f"checkpoint-{step}" / part) for step in (4, 8)]
        assert saved_weights == eval_losses
    trainer.save_model()
    expected = eval_losses[end == "last"]
    assert load_weight(tmp_path) == trainer.model.w == trainer.evaluate()["eval_loss"] == expected
    assert not (tmp_path / "checkpoint-4/training").exists()
    assert not list(tmp_path.glob("checkpoint-*/averaged/model/optimizer*"))


@parametrize_averaging
def test_trainer_saves_the_averaged_weights_after_an_interrupt(name, options, arguments, tmp_path):
    class Failure(TrainerCallback):
        def on_save(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer = build_trainer(ScalarModel(), arguments, DATA, name, options)
    trainer.add_callback(Failure())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    assert [load_weight(tmp_path)] == get_eval_losses(trainer) == [trainer.model.w]


@parametrize_averaging
def test_trainer_resumes_from_the_training_weights(name, options, arguments, tmp_path):
    arguments.load_best_model_at_end = False
    results = []
    for resume in (None, str(tmp_path / "checkpoint-4")):
        trainer = build_trainer(ScalarModel(), arguments, DATA, name, options)
        trainer.train(resume)
        trainer.optimizer.train()
        results.append((get_eval_losses(trainer), trainer.model.w.item()))
    assert results[0] == results[1]
    assert trainer.model.w > get_eval_losses(trainer)[-1]


def test_trainer_callback_saves_the_averaged_weights_of_an_optimizer_instance(arguments, tmp_path):
    optimizer = schuss.ScheduleFreeAdamW(model := ScalarModel(), lr=1.0)
    data = dict(train_dataset=DATA, eval_dataset=DATA)
    trainer = Trainer(model, arguments, optimizers=(optimizer, None), **data)
    trainer.add_callback(transformers_integration.Callback(trainer))
    trainer.train()
    assert load_weight(tmp_path / "checkpoint-4") == model.w == get_eval_losses(trainer)[0]


@parametrize_averaging
@pytest.mark.parametrize("route", ["optimizers", "optimizer_cls_and_kwargs"])
def test_trainer_requires_the_callback_for_an_average(name, options, route, arguments, tmp_path):
    def build_trainer_without_callback():
        model = ScalarModel()
        optimizer = schuss.create(name, model, lr=1.0, **options)
        values = dict(
            optimizers=(optimizer, None),
            optimizer_cls_and_kwargs=(type(optimizer), dict(lr=1.0, **options)),
        )
        return Trainer(
            model, arguments, train_dataset=DATA, eval_dataset=DATA, **{route: values[route]}
        )

    arguments.eval_steps = 8  # No evaluation precedes the first save.
    arguments.load_best_model_at_end = False
    trainer = build_trainer_without_callback()
    with pytest.raises(ValueError, match="add_callback"):
        trainer.train()
    assert trainer.model.w == 0
    trainer.add_callback(transformers_integration.Callback(trainer))
    trainer.train()
    assert [load_weight(tmp_path / "checkpoint-8")] == get_eval_losses(trainer)
    with pytest.raises(ValueError, match="add_callback"):
        build_trainer_without_callback().train(str(tmp_path / "checkpoint-4"))


@parametrize_averaging
def test_trainer_callbacks_see_training_weights_after_an_evaluation(name, options, arguments):
    class Recorder(TrainerCallback):
        def on_step_end(self, *_, model, **kwargs):
            self.training_weight = model.w.item()

        def on_step_begin(self, *_, model, **kwargs):
            differences.append(model.w.item() - getattr(self, "training_weight", 0))

        on_epoch_begin = on_epoch_end = on_step_begin

    differences = []
    trainer = build_trainer(ScalarModel(), arguments, DATA * 2, name, options)
    trainer.add_callback(Recorder())
    trainer.train()
    assert differences == [0] * 16


@parametrize_averaging
@pytest.mark.parametrize("event", ["on_step_end", "on_epoch_begin"])
def test_trainer_keeps_weights_that_are_loaded_after_an_interrupt(name, options, event, arguments):
    def raise_interrupt(args, state, *_, **kwargs):
        if state.global_step == 6:
            raise KeyboardInterrupt

    interrupter = TrainerCallback()
    setattr(interrupter, event, raise_interrupt)
    trainer = build_trainer(ScalarModel(), arguments, DATA, name, options)
    trainer.add_callback(interrupter)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.model.load_state_dict({"w": torch.tensor([-7.0])})
    trainer.save_model()
    assert load_weight(arguments.output_dir) == trainer.evaluate()["eval_loss"] == -7


@parametrize_averaging
def test_trainer_rejects_a_resume_from_the_average_alone(name, options, arguments, tmp_path):
    arguments.save_only_model = True
    build_trainer(ScalarModel(), arguments, DATA, name, options).train()
    shutil.rmtree(tmp_path / "checkpoint-4/averaged")  # A sharded checkpoint has no files there.
    resumed = build_trainer(ScalarModel(), arguments, DATA, name, options)
    with pytest.raises(ValueError, match="its model is the average"):
        resumed.train(str(tmp_path / "checkpoint-4"))


@parametrize_averaging
def test_trainer_resumes_from_each_stage_of_an_overwrite(name, options, arguments, tmp_path):
    """Copy the checkpoint around each write, which is what SIGKILL would leave there."""
    arguments.load_best_model_at_end = False
    checkpoint = tmp_path / "checkpoint-4"
    snapshots = []

    def take_snapshot():
        if trainer.state.global_step == 4:
            snapshots.append(shutil.copytree(checkpoint, tmp_path / f"snapshot-{len(snapshots)}"))

    def add_snapshots(write):
        def write_with_snapshots(*args, **kwargs):
            take_snapshot()
            write(*args, **kwargs)
            take_snapshot()

        return write_with_snapshots

    build_trainer(ScalarModel(), arguments, DATA, name, options).train()
    trainer = build_trainer(ScalarModel(), arguments, DATA, name, options)
    trainer._save = add_snapshots(trainer._save)
    trainer._save_optimizer_and_scheduler = add_snapshots(trainer._save_optimizer_and_scheduler)
    trainer.train()
    assert len(snapshots) == 4
    for snapshot in snapshots:
        resumed = build_trainer(ScalarModel(), arguments, DATA, name, options)
        resumed.train(str(snapshot))
        assert resumed.model.w == trainer.model.w


def test_trainer_that_omits_the_train_call_requires_the_callback_to_evaluate(arguments):
    class CustomTrainer(Trainer):
        def training_step(self, model, inputs, _):
            loss = model.train()(**inputs)["loss"]
            loss.backward()
            return loss.detach()

    model = ScalarModel()
    optimizers = (schuss.SGD(model, lr=1.0, ema_decay=0.5), None)
    trainer = CustomTrainer(
        model, arguments, train_dataset=DATA, eval_dataset=DATA, optimizers=optimizers
    )
    with pytest.raises(ValueError, match="add_callback"):
        trainer.train()
    trainer.add_callback(transformers_integration.Callback(trainer))
    trainer.train()
    assert model.w == get_eval_losses(trainer)[0]


def test_trainer_rejects_an_average_under_deepspeed(arguments):
    trainer = build_trainer(ScalarModel(), arguments, DATA, "sgd", dict(ema_decay=0.5))
    trainer.create_optimizer()
    trainer.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="DeepSpeed"):
        trainer.callback_handler.on_train_begin(arguments, trainer.state, trainer.control)


@pytest.mark.slow
@parametrize_averaging
def test_trainer_resumes_weights_that_are_saved_under_legacy_names(name, options, arguments):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    eval_losses = []
    arguments.greater_is_better = True
    for resume in (None, f"{arguments.output_dir}/checkpoint-4"):
        model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=4, **sizes))
        trainer = build_trainer(model, arguments, data, name, options)
        trainer.train(resume)
        assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
        eval_losses.append(get_eval_losses(trainer))
    assert eval_losses[0] == eval_losses[1]


@parametrize_averaging
def test_trainer_resumes_lora_and_copies_no_frozen_weight(name, options, arguments):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = torch.arange(4)
    eval_losses = []
    for resume in (None, f"{arguments.output_dir}/checkpoint-4"):
        torch.manual_seed(0)
        base = GPT2LMHeadModel(GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1))
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
        data = [{"input_ids": tokens, "labels": tokens}] * 8
        trainer = build_trainer(model, arguments, data, name, options)
        frozen = [param for param in model.parameters() if not param.requires_grad]
        versions = [param._version for param in frozen]
        trainer.train(resume)
        assert [param._version for param in frozen] == versions  # A restored copy would count.
        assert not any(trainer.optimizer.state.get(param) for param in frozen)
        assert list(model.peft_config) == ["default"]
        assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, 1e-6)
        eval_losses.append(get_eval_losses(trainer))
    assert eval_losses[0] == eval_losses[1]


@pytest.mark.slow
def test_optimizer_name_resolves_in_a_new_process():
    code = "from schuss.integrations.transformers import optimizer; optimizer('sgd')"
    subprocess.run([sys.executable, "-c", code], check=True)
