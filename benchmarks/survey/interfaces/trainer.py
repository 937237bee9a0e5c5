"""Hugging Face's Trainer, with its default logging interval."""

from typing import Any

from transformers import (
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from benchmarks.survey.recipe import Plan, Recipe
from benchmarks.survey.timed_model import TimedModel
from schuss.integrations.transformers import Callback

_SAMPLE = {"labels": 0}


class PlanCallback(TrainerCallback):
    """Requests the evaluations and the checkpoints of a plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        interval = self._plan.evaluation_interval
        control.should_evaluate = interval is not None and state.global_step % interval == 0
        control.should_save = state.global_step in self._plan.checkpoint_steps


def train(model: TimedModel, recipe: Recipe, plan: Plan) -> None:
    """Run `plan`."""
    args = TrainingArguments(
        str(plan.output_directory),
        max_steps=plan.step_count,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=recipe.micro_batch_count,
        max_grad_norm=recipe.max_grad_norm or 0,
        save_strategy="no",
        prediction_loss_only=True,
        disable_tqdm=True,
        use_cpu=True,
    )
    model.start_timing()
    trainer = Trainer(
        model,
        args,
        train_dataset=[_SAMPLE] * (plan.step_count * recipe.micro_batch_count),
        eval_dataset=[_SAMPLE],
        optimizers=recipe.build(model),
        callbacks=[PlanCallback(plan)],
    )
    trainer.remove_callback(PrinterCallback)
    if recipe.uses_callback:
        trainer.add_callback(Callback(trainer, backward_and_step=recipe.backward_and_step))
    trainer.train(str(plan.get_checkpoint_path(plan.resume_step)) if plan.resume_step else None)
