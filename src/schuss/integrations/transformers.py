"""Integration with Hugging Face's `Trainer` and its subclasses, such as TRL's trainers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from schuss._torch_internals import find_calling_trainer
from schuss.integrations._framework_internals import wrap_method
from schuss.integrations._metrics import collect_metrics, get_learning_rates
from schuss.integrations._trainer_arguments import merge_options
from schuss.integrations._trainer_backward import BackwardHooks
from schuss.integrations._trainer_hooks import TrainerHooks, attach_hooks, get_optimizer
from schuss.language import Optimizer
from schuss.optimizers import OPTIMIZERS_BY_NAME
from schuss.torch_api.registry import get_optimizer_class

__all__ = ["Callback", "optimizer"]


def optimizer(name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Return a value for `optimizer_cls_and_kwargs`, as Trainer's argument or as its attribute.

    Trainer then builds `schuss.create(name, model, **options)`. The optimizer gets the whole model,
    so `layer_decay` and Muon work. It takes `learning_rate`, `weight_decay` and `adam_*` from
    `TrainingArguments`, unless `options` has them. With `ema_decay` or Schedule-Free, Trainer
    evaluates and saves the averaged weights, and the model holds them after `train()`. Under FSDP2,
    a quantized optimizer keeps bfloat16 weights in bfloat16.

    Args:
        name: The optimizer's name, as in `schuss.create`.
        **options: The arguments of the optimizer's constructor.
    """
    # Trainer calls a value that is not an optimizer class as `factory()(model, **options)`.
    return functools.partial(_get_builder, get_optimizer_class(name, OPTIMIZERS_BY_NAME)), options


def _get_builder(optimizer_class: Any) -> Callable[..., Optimizer]:
    """Return the function that Trainer calls with the model."""
    return functools.partial(_build_optimizer, optimizer_class)


def _build_optimizer(
    optimizer_class: Any, model: nn.Module, _: object = None, /, **options: Any
) -> Any:
    """Build the optimizer. axolotl's trainers pass their arguments after the model."""
    trainer = find_calling_trainer()  # Trainer passes neither itself nor its arguments.
    if trainer is not None:
        options = merge_options(trainer.args, optimizer_class, options)
        attach_hooks(trainer, TrainerHooks)
    return optimizer_class(model, **options)


class Callback(TrainerCallback):
    """Logs the optimizer's metrics. Add it with `trainer.add_callback(Callback(trainer))`.

    As with `optimizer`, Trainer then evaluates and saves the averaged weights, and clips once.

    Args:
        trainer: The trainer that the callback is added to.
        backward_and_step: Update the weights during the last backward pass of each step, as
            `schuss.backward_and_step` does. It requires `max_grad_norm=0`.
    """

    def __init__(self, trainer: Trainer, *, backward_and_step: bool = False) -> None:
        self.trainer = trainer
        self._learning_rates: list[Any] = []
        attach_hooks(trainer, TrainerHooks)
        wrap_method(trainer, "log", self._log_metrics)
        if backward_and_step:
            attach_hooks(trainer, BackwardHooks)

    def _log_metrics(
        self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        """Add the metrics to the loss's log entry. A separate entry would consume TRL's metrics."""
        if "loss" in logs and self._learning_rates:
            logs |= collect_metrics(get_optimizer(self.trainer), self._learning_rates)
        log(logs, *args, **kwargs)

    def on_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
        """Record the step's learning rates, before the scheduler changes them."""
        self._learning_rates = get_learning_rates(get_optimizer(self.trainer))
