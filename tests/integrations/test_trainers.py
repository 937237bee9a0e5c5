"""The recipes of docs/trainers.md, and how each framework drives an optimizer."""

import copy
import csv
import functools
import math
import os

import pytest
import timm.scheduler
import torch
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import Trainer, TrainingArguments

import schuss
from schuss.integrations.transformers import Callback
from schuss.integrations.transformers import optimizer as select_optimizer

from support.frameworks import enable_fsdp_on_cpu, reset_accelerate
from support.pages import execute_sources, read_code_blocks
from support.shards import (
    OPTIMIZERS,
    assert_updates_close,
    build_model,
    build_optimizer,
    gather_weights,
    set_gradients,
)
from support.world import run_on_ranks

PAGE = "trainers.md"


@functools.cache
def load_recipes(*keywords):
    """Run the page's setup block and the blocks with any of `keywords`. Return their namespace."""
    setup, *blocks = read_code_blocks(PAGE)
    selected = [block for block in blocks if any(keyword in block for keyword in keywords)]
    return execute_sources([setup, *selected], PAGE)


def assert_resumes(recipe, directory, checkpoint, **arguments):
    """Run a recipe, and again from its checkpoint. Return the result of the second run."""
    namespace = {"train_with_scaler": train_with_scaler} | load_recipes(f"def {recipe}(")
    results = []
    step_counts = []

    def count_step(optimizer, *_):
        # Loading a distributed checkpoint takes a step with lr=0.
        step_counts[-1] += bool(optimizer.param_groups[0]["lr"])

    for run, resume in (
        ("uninterrupted", None),
        ("resumed", f"{directory}/uninterrupted/{checkpoint}"),
    ):
        os.makedirs(directory / run, exist_ok=True)
        step_counts.append(0)
        with register_optimizer_step_post_hook(count_step):
            results.append(namespace[recipe](str(directory / run), resume, **arguments))
    uninterrupted, resumed = (
        gather_unwrapped_weights(getattr(result, "model", result)) for result in results
    )
    assert_updates_close(
        resumed, uninterrupted, gather_unwrapped_weights(namespace["build_model"]()), 0
    )
    assert step_counts[0] == 2 * step_counts[1] > 0  # A restart would give the same weights too.
    return results[1]


def gather_unwrapped_weights(model):
    return gather_weights(getattr(model, "module", model))


@pytest.fixture(autouse=True)
def use_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield
    reset_accelerate()


def test_trainer_resumes_and_logs_the_effective_learning_rates(tmp_path):
    trainer = assert_resumes("train_with_trainer", tmp_path, "checkpoint-4")
    history = trainer.state.log_history
    learning_rates = [3e-3 * (8 - step) / 8 for step in range(8)]
    assert [row["learning_rate"] for row in history if "loss" in row] == pytest.approx(
        learning_rates
    )
    schuss_rows = [row for row in history if "schuss/grad_norm" in row]
    lowest = [min(v for k, v in row.items() if k.startswith("schuss/lr/")) for row in schuss_rows]
    assert lowest == pytest.approx([learning_rate * 0.8**3 for learning_rate in learning_rates])
    assert schuss_rows[-1]["schuss/grad_norm"] == trainer.optimizer.optimizer.grad_norm
    assert any("exp_avg_int8" in entry for entry in trainer.optimizer.state.values())


@pytest.mark.parametrize(
    ("name", "options"), [("muon", dict(ema_decay=0.8)), ("schedulefreeadamw", {})]
)
def test_trainer_evaluates_and_saves_the_average_without_changing_the_training(
    tmp_path, name, options
):
    namespace = load_recipes("def train_with_trainer(")
    trainers = []
    for evaluates in (False, True):
        schedule = (
            dict(eval_strategy="steps", eval_steps=2) if evaluates else dict(save_strategy="no")
        )
        args = TrainingArguments(tmp_path, max_steps=4, logging_steps=4, **schedule)
        trainer = Trainer(
            namespace["build_model"](),
            args,
            train_dataset=namespace["data"],
            eval_dataset={"a": namespace["data"][:4], "b": namespace["data"][:8]},
            optimizer_cls_and_kwargs=select_optimizer(name, lr=0.02, track_stats=True, **options),
        )
        if evaluates:
            trainer.add_callback(Callback(trainer))
        trainer.train()
        trainers.append(trainer)
    assert_updates_close(
        *(gather_weights(trainer.model) for trainer in trainers),
        gather_weights(namespace["build_model"]()),
        0,
    )
    logged = {key: value for row in trainer.state.log_history for key, value in row.items()}
    optimizer = trainer.optimizer.optimizer
    assert (
        logged["schuss/ratio/transformer.wpe.weight"]
        == optimizer.stats()["transformer.wpe.weight"].ratio
    )
    optimizer.train()
    averaged_loss, training_loss = (
        Trainer(model, args, eval_dataset=namespace["data"][:8]).evaluate()["eval_loss"]
        for model in (type(trainer.model).from_pretrained(tmp_path / "checkpoint-4"), trainer.model)
    )
    assert (
        logged["eval_b_loss"]
        == pytest.approx(averaged_loss, 1e-5)
        != pytest.approx(training_loss, 1e-4)
    )


def test_trainer_accepts_an_instance_with_a_schuss_scheduler(tmp_path):
    namespace = load_recipes("def train_with_trainer(")
    optimizer = namespace["build_optimizer"](model := namespace["build_model"]())
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.cosine(8, warmup_steps=2))
    args = TrainingArguments(tmp_path, max_steps=8, logging_steps=1, save_strategy="no")
    trainer = Trainer(
        model, args, train_dataset=namespace["data"], optimizers=(optimizer, scheduler)
    )
    trainer.train()
    logged = [row["learning_rate"] for row in trainer.state.log_history if "loss" in row]
    schedule = schuss.schedules.cosine(8, warmup_steps=2)
    assert logged == pytest.approx([3e-3 * schedule(step) for step in range(8)])
    assert any("exp_avg_int8" in entry for entry in trainer.optimizer.state.values())


def test_trainer_with_its_own_groups_clip_and_scheduler_equals_torch(tmp_path):
    namespace = load_recipes("def train_with_trainer(")
    results = []
    args = TrainingArguments(tmp_path, max_steps=4, weight_decay=0.5, save_strategy="no")
    for optimizer_class in (schuss.AdamW, torch.optim.AdamW):
        model = namespace["build_model"]()
        factory = (optimizer_class, {"lr": 1e-2, "eps": 1e-4})
        Trainer(
            model, args, train_dataset=namespace["data"], optimizer_cls_and_kwargs=factory
        ).train()
        results.append(gather_weights(model))
    assert_updates_close(*results, gather_weights(namespace["build_model"]()), 1e-3)


def test_accelerate_resumes(tmp_path):
    assert_resumes("train_with_accelerate", tmp_path, "epoch-0")


def test_accelerate_accumulates_under_a_prepared_scheduler():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2)
    runs = []
    for model in (build_model(), build_model()):
        optimizer = build_optimizer("lamb", model, eps=1e-4, max_grad_norm=0.1)
        runs.append((model, optimizer, schuss.Scheduler(optimizer, schuss.schedules.linear(4))))
    batches = torch.randn(3, 8, 33)
    model, optimizer, scheduler = accelerator.prepare(*runs[0])
    for half in batches.view(6, 4, 33):
        with accelerator.accumulate(model):
            accelerator.backward(model(half).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    reference_model, optimizer, scheduler = runs[1]
    for batch in batches:
        reference_model(batch).square().mean().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_updates_close(
        gather_weights(model), gather_weights(reference_model), gather_weights(build_model()), 1e-3
    )


@pytest.mark.slow
@run_on_ranks(2)
def test_accelerate_and_trainer_resume_under_ddp(tmp_path):
    from accelerate import Accelerator

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        reset_accelerate()
        optimizer = build_optimizer("lion", build_model())
        scheduler = schuss.Scheduler(optimizer, schuss.schedules.linear(8))
        optimizer, prepared = Accelerator().prepare(optimizer, scheduler)
        optimizer.step()
        prepared.step()
        assert prepared.get_last_lr()[0] == pytest.approx(0.02 * (1 - 2 / 8))

        model = assert_resumes("train_with_accelerate", tmp_path / "accelerate", "epoch-0")
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
        trainer = assert_resumes("train_with_trainer", tmp_path / "trainer", "checkpoint-4")
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)


@pytest.mark.parametrize(
    ("name", "options", "state_dict_type"),
    [("adamw", dict(ema_decay=0.8), "SHARDED"), ("schedulefreeadamw", {}, "FULL")],
)
@pytest.mark.slow
@run_on_ranks(2)
def test_trainer_under_fsdp_ends_with_the_best_average(name, options, state_dict_type, tmp_path):
    namespace = load_recipes("def train_with_trainer(")
    with enable_fsdp_on_cpu():
        args = TrainingArguments(
            tmp_path,
            max_steps=4,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            load_best_model_at_end=True,
            greater_is_better=True,  # So that the best checkpoint is not the last.
            fsdp=True,
            fsdp_config={"version": 2, "state_dict_type": f"{state_dict_type}_STATE_DICT"},
        )
        trainer = Trainer(
            namespace["build_model"](),
            args,
            train_dataset=namespace["data"],
            eval_dataset=namespace["data"],
            optimizer_cls_and_kwargs=select_optimizer(name, lr=3e-3, **options),
        )
        trainer.train()
        assert trainer.state.best_global_step == 2
        assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


@pytest.mark.slow
@run_on_ranks(2)
def test_trainer_under_fsdp_resumes(tmp_path):
    with enable_fsdp_on_cpu():
        config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
        trainer = assert_resumes(
            "train_with_trainer", tmp_path, "checkpoint-4", fsdp=True, fsdp_config=config
        )
    quantized_moments = [entry.get("exp_avg_int8") for entry in trainer.optimizer.state.values()]
    assert any(isinstance(moment, DTensor) for moment in quantized_moments)
    assert len({group["lr_mult"] for group in trainer.optimizer.param_groups}) == 4


@pytest.mark.slow
@run_on_ranks(2)
def test_trainer_under_fsdp_steps_in_backward(tmp_path):
    namespace = load_recipes("def train_with_trainer(")
    results = []
    for backward_and_step in (False, True):
        with enable_fsdp_on_cpu():
            args = TrainingArguments(
                tmp_path,
                max_steps=2,
                per_device_train_batch_size=4,
                gradient_accumulation_steps=2,
                max_grad_norm=0,
                save_strategy="no",
                fsdp=True,
                fsdp_config={"version": 2},
            )
            trainer = Trainer(namespace["build_model"](), args, train_dataset=namespace["data"])
            trainer.optimizer_cls_and_kwargs = select_optimizer("sgd", lr=0.1, ema_decay=0.5)
            trainer.add_callback(Callback(trainer, backward_and_step=backward_and_step))
            trainer.train()
            results.append(gather_weights(trainer.model))
    assert_updates_close(*results, gather_weights(namespace["build_model"]()), 0)


@pytest.mark.parametrize(
    ("name", "options", "is_distributed"),
    [("adamw", dict(ema_decay=0.8), True), ("schedulefreeadamw", {}, False)],
)
@pytest.mark.slow
@run_on_ranks(2)
def test_lightning_under_fsdp2_resumes_an_average(name, options, is_distributed, tmp_path):
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    namespace = load_recipes("def train_with_lightning(")
    pl = namespace["lightning"].pytorch

    class ShardedModule(namespace["Module"]):
        def configure_model(self):
            for module in (*self.model.transformer.h, self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return schuss.create(name, self.model, lr=3e-3, **options)

        def on_train_batch_end(self, *args):
            self.training_weights = gather_weights(self.model)

    modules = []
    for checkpoint in (None, tmp_path / "epoch=0.ckpt"):
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=ModelParallelStrategy(2, 1, save_distributed_checkpoint=is_distributed),
            plugins=[TorchElasticEnvironment()],
            max_epochs=2,
            logger=False,
            callbacks=[
                pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
                schuss.integrations.lightning.Callback(backward_and_step=is_distributed),
            ],
        )
        modules.append(ShardedModule())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MASTER_PORT", "0")  # The process group exists already.
            trainer.fit(modules[-1], namespace["loader"], ckpt_path=checkpoint)
    initial = gather_weights(namespace["build_model"]())
    assert_updates_close(*(module.training_weights for module in modules), initial, 0)
    averages = [gather_weights(module.model) for module in modules]
    assert_updates_close(*averages, initial, 0)
    key = "transformer.wpe.weight"
    assert not torch.equal(averages[1][key], modules[1].training_weights[key])


def test_accelerate_recipe_steps_in_backward_and_reads_the_inner_optimizer():
    namespace = load_recipes("def train_with_accelerate(", "def train_with_backward_and_step(")
    model, optimizer = namespace["train_with_backward_and_step"]()
    assert optimizer.state[model.transformer.wpe.weight]["step"] == 2


def test_lightning_resumes(tmp_path):
    assert_resumes("train_with_lightning", tmp_path, "epoch=0.ckpt")


@pytest.mark.parametrize(
    ("name", "options"), [("adamw", dict(ema_decay=0.8)), ("schedulefreeadamw", {})]
)
def test_lightning_validates_saves_and_logs_through_the_callback(tmp_path, name, options):
    namespace = load_recipes("def train_with_lightning(")
    losses = []
    pl = namespace["lightning"].pytorch
    module = namespace["Module"]()
    batch = next(iter(namespace["loader"]))
    optimizer = schuss.create(name, module.model, lr=0.02, max_grad_norm=1.0, **options)
    module.configure_optimizers = lambda: optimizer
    type(module).validation_step = lambda self, _: losses.append(self.model(**batch).loss.item())
    logger = pl.loggers.CSVLogger(tmp_path)
    callback = schuss.integrations.lightning.Callback()
    try:
        trainer = pl.Trainer(max_epochs=2, callbacks=[callback], logger=logger, log_every_n_steps=2)
        trainer.fit(module, namespace["loader"], namespace["loader"])
    finally:
        del type(module).validation_step
    saved = torch.load(trainer.checkpoint_callback.best_model_path)
    reference_model = namespace["Module"]()
    assert_updates_close(saved["state_dict"], module.state_dict(), reference_model.state_dict(), 0)
    averaged_loss = module.model(**batch).loss.item()
    optimizer.train()
    training_loss = module.model(**batch).loss.item()
    assert losses[-1] == pytest.approx(averaged_loss, 1e-5) != pytest.approx(training_loss, 1e-4)
    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["1", "3", "5", "7"]
    assert float(rows[-1]["schuss/grad_norm"]) == optimizer.grad_norm


def test_lightning_clips_scaled_gradients_as_it_does_for_torch(tmp_path):
    namespace = load_recipes("def train_with_lightning(")
    results = []
    lightning = namespace["lightning"]
    for optimizer_class in (schuss.SGD, torch.optim.SGD):
        module = namespace["Module"]()
        module.configure_optimizers = lambda optimizer_class=optimizer_class, module=module: (
            optimizer_class(module.parameters(), 1)
        )
        precision = lightning.pytorch.plugins.MixedPrecision(
            "16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0)
        )
        options = dict(max_steps=1, accelerator="cpu", gradient_clip_val=0.1, barebones=True)
        lightning.Trainer(plugins=[precision], **options).fit(module, namespace["loader"])
        results.append(gather_weights(module.model))
    start = gather_weights(namespace["build_model"]())
    assert_updates_close(*results, start, 1e-3)
    assert math.hypot(*((results[0][k] - start[k]).norm() for k in start)) == pytest.approx(
        0.1, 1e-3
    )


def train_with_scaler(directory, resume=None):
    namespace = load_recipes()
    model = namespace["build_model"]()
    components = dict(
        model=model,
        optimizer=namespace["build_optimizer"](model),
        scaler=torch.amp.GradScaler("cpu"),
    )
    _, optimizer, scaler = components.values()
    for name, saved in torch.load(resume).items() if resume else ():
        components[name].load_state_dict(saved)
    for epoch in range(1 if resume else 0, 2):
        for batch in namespace["loader"]:
            with torch.autocast("cpu", torch.float16):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        torch.save(
            {k: component.state_dict() for k, component in components.items()},
            f"{directory}/{epoch}.pt",
        )
    return model


def test_grad_scaler_resumes(tmp_path):
    assert_resumes("train_with_scaler", tmp_path, "0.pt")


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_grad_scaler_unscales_once_and_skips_overflows(name, unscale):
    model = build_model(1)
    reference_model = build_model(1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer, reference_optimizer = (
        build_optimizer(name, module, max_grad_norm=0.1) for module in (model, reference_model)
    )
    for batch, factor in zip(torch.randn(3, 8, 33), (1.0, math.inf, 1.0), strict=True):
        scaler.scale(model(batch).square().mean() * factor).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if factor == 1:
            reference_model(batch).square().mean().backward()
            reference_optimizer.step()
            reference_optimizer.zero_grad()
    assert_updates_close(
        gather_weights(model), gather_weights(reference_model), gather_weights(build_model(1)), 0
    )
    assert optimizer.grad_norm == reference_optimizer.grad_norm > 0.1
    assert (scaler.get_scale(), optimizer.skipped_steps) == (512, 0)


SCHEDULERS = {
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=7),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.05, step_size_up=2),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=1),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.ExponentialLR(o, 0.7)], [2]
    ),
    "timm cosine": lambda o: timm.scheduler.CosineLRScheduler(o, 6, warmup_t=2),
    "timm step": lambda o: timm.scheduler.StepLRScheduler(o, 2, 0.5),
}


@pytest.mark.parametrize("class_name", ["SGD", "AdamW"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_foreign_schedulers_resume_and_match_torch(name, class_name):
    options = dict(lr=0.03, weight_decay=0.1) | ({"momentum": 0.9} if class_name == "SGD" else {})

    def build_run(library):
        model = build_model(1)
        groups = [{"params": list(model.parameters())}]
        groups[0] |= {"lr_mult": 0.5} if library is schuss else {}
        optimizer = getattr(library, class_name)(groups, **options)
        return model, optimizer, SCHEDULERS[name](optimizer)

    def run_steps(model, optimizer, scheduler, steps):
        group = optimizer.param_groups[0]
        for step in steps:
            set_gradients(model, step)
            learning_rate = group["lr"]
            group["lr"] = learning_rate if "lr_mult" in group else learning_rate * 0.5
            optimizer.step()
            group["lr"] = learning_rate
            # timm's take the epoch, and ReduceLROnPlateau a loss, which here only rises.
            scheduler.step(step + 1) if "timm" in name or "Plateau" in name else scheduler.step()
        return gather_weights(model)

    first = build_run(schuss)
    resumed = build_run(schuss)
    run_steps(*first, range(3))
    for source, target in zip(first, resumed, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    start = gather_weights(build_model(1))
    uninterrupted = run_steps(*first, range(3, 6))
    assert_updates_close(run_steps(*resumed, range(3, 6)), uninterrupted, start, 0)
    assert_updates_close(uninterrupted, run_steps(*build_run(torch.optim), range(6)), start, 1e-4)


def test_timm_scheduler_sets_the_learning_rate_of_every_group():
    from timm.scheduler import CosineLRScheduler

    namespace = load_recipes()
    optimizer = namespace["build_optimizer"](model := namespace["build_model"]())
    scheduler = CosineLRScheduler(optimizer, t_initial=4, warmup_t=1, t_in_epochs=False)
    for step, batch in enumerate(namespace["loader"], 1):
        model(**batch).loss.backward()
        optimizer.step()
        scheduler.step_update(step)
        optimizer.zero_grad()
    assert {group["lr"] for group in optimizer.param_groups} == {0}
    start = gather_weights(namespace["build_model"]())
    assert not any(torch.equal(start[k], v) for k, v in gather_weights(model).items())


def test_every_code_block_of_the_page_is_tested():
    # The setup, four recipes, and two that test_configs.py runs.
    assert len(read_code_blocks(PAGE)) == 7
