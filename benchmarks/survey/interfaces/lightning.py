"""PyTorch Lightning, with a CSV logger at its default logging interval."""

import logging
from typing import Any

import lightning
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.survey.recipe import Plan, Recipe, set_mode
from benchmarks.survey.timed_model import TimedModel
from schuss.integrations.lightning import Callback

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)  # Each Trainer logs a banner.


class RecipeModule(lightning.LightningModule):
    """Trains a model with a recipe, and saves the checkpoints of a plan."""

    def __init__(self, model: TimedModel, recipe: Recipe, plan: Plan) -> None:
        super().__init__()
        self.model = model
        self._recipe = recipe
        self._plan = plan

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model()["loss"]

    def validation_step(self, batch: Tensor) -> None:
        self.model()

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = self._recipe.build(self.model)
        set_mode(optimizer, training=True)
        schedulers = [] if scheduler is None else [{"scheduler": scheduler, "interval": "step"}]
        return [optimizer], schedulers

    def on_validation_start(self) -> None:
        self._set_mode(training=False)

    def on_validation_end(self) -> None:
        self._set_mode(training=True)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step in self._plan.checkpoint_steps:
            self.trainer.save_checkpoint(self._plan.get_checkpoint_path(self.global_step))

    def _set_mode(self, *, training: bool) -> None:
        if not self._recipe.uses_callback:
            set_mode(self.trainer.optimizers[0], training=training)


def train(model: TimedModel, recipe: Recipe, plan: Plan) -> None:
    """Run `plan`."""
    callback = Callback(backward_and_step=recipe.backward_and_step)
    model.start_timing()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=plan.step_count,
        accumulate_grad_batches=recipe.micro_batch_count,
        gradient_clip_val=recipe.max_grad_norm,
        val_check_interval=plan.evaluation_interval,
        limit_val_batches=1 if plan.evaluation_interval else 0,
        num_sanity_val_steps=0,
        callbacks=[callback] if recipe.uses_callback else [],
        logger=CSVLogger(plan.output_directory),
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    # The extra batch keeps the last step's checkpoint inside the epoch, as in a long run.
    loader = DataLoader(range(plan.step_count * recipe.micro_batch_count + 1))
    checkpoint_path = plan.get_checkpoint_path(plan.resume_step) if plan.resume_step else None
    trainer.fit(RecipeModule(model, recipe, plan), loader, loader, ckpt_path=checkpoint_path)
