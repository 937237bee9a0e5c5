"""Keeps Trainer and FSDP2 from using up the memory that a quantized optimizer saves.

Under mixed precision, accelerate casts the weights, and so their gradients, to float32. During
gradient accumulation, Trainer keeps an unsharded copy of the gradients on every rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from schuss._warnings import emit_warning
from schuss.distributed.sharding import is_dtensor
from schuss.integrations._framework_internals import disable_fsdp2_upcast, get_run_metadata
from schuss.language import Optimizer

_QUANTIZED_STATE_DTYPES = ("int8", "int4", torch.int8, vars(torch)["int4"])  # not in the stubs
_HAS_BFLOAT16_WEIGHTS = "has_bfloat16_weights"  # A key of the run's metadata.
_FLOAT32_REMEDY = "For float32 master weights, load the model with dtype=torch.float32"


def prepare_without_upcast(
    trainer: Trainer, prepare: Callable[..., Any], /, *objects: Any, **kwargs: Any
) -> Any:
    """Call accelerate's `prepare`, and keep the bfloat16 weights of a quantized optimizer."""
    optimizer = next((value for value in objects if isinstance(value, Optimizer)), None)
    if optimizer is None or not _should_prevent_upcast(trainer, optimizer):
        return prepare(*objects, **kwargs)
    with disable_fsdp2_upcast(trainer.accelerator):
        return prepare(*objects, **kwargs)


def configure_sharded_run(trainer: Trainer, optimizer: Optimizer) -> None:
    """Record the dtype of the weights, and keep a quantized optimizer's gradients sharded."""
    weights = _list_trainable_weights(optimizer)
    has_bfloat16_weights = all(weight.dtype == torch.bfloat16 for weight in weights)
    get_run_metadata(trainer)[_HAS_BFLOAT16_WEIGHTS] = has_bfloat16_weights
    if has_bfloat16_weights and _is_quantized(optimizer) and any(map(is_dtensor, weights)):
        accelerator_config: Any = trainer.args.accelerator_config
        user_options = accelerator_config.gradient_accumulation_kwargs or {}
        options = trainer.accelerator.gradient_state.plugin_kwargs
        options["sync_each_batch"] = user_options.get("sync_each_batch", True)


def _should_prevent_upcast(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Return whether to keep bfloat16 weights. Raise if 16-bit weights cannot be kept."""
    mixed_precision = trainer.accelerator.mixed_precision
    if not trainer.accelerator.is_fsdp2 or mixed_precision == "no" or not _is_quantized(optimizer):
        return False
    dtypes = {weight.dtype for weight in _list_trainable_weights(optimizer)}
    was_upcast = _was_upcast_by_evaluation(trainer.model, optimizer)
    if dtypes <= {torch.float32} and not was_upcast:
        return False
    if trainer.state.global_step and not get_run_metadata(trainer).get(_HAS_BFLOAT16_WEIGHTS):
        emit_warning(
            "schuss: the checkpoint has float32 master weights, so the resumed run keeps them. "
            "They take 4 more bytes per parameter than a new run's bfloat16 weights and gradients"
        )
        return False
    if was_upcast:
        raise ValueError(
            "accelerate cast the bfloat16 weights to float32 when it sharded them before train(), "
            "which adds 4 bytes per parameter. Pass eval_on_start=True instead of calling "
            f"evaluate() or predict() first. {_FLOAT32_REMEDY}"
        )
    if dtypes != {torch.bfloat16} or mixed_precision != "bf16":
        raise ValueError(
            f"with FSDP2 and mixed_precision={mixed_precision!r}, accelerate would cast the "
            f"trainable weights ({', '.join(sorted(map(str, dtypes)))}) to float32, which adds 4 "
            "bytes per parameter. To keep the memory that state_dtype and grad_dtype save, call "
            f"model.to(torch.bfloat16) and pass bf16=True. {_FLOAT32_REMEDY}"
        )
    return True


def _was_upcast_by_evaluation(model: nn.Module | None, optimizer: Optimizer) -> bool:
    """Return whether a model that was loaded in bfloat16 already has sharded float32 weights."""
    loaded_dtype = getattr(getattr(model, "config", None), "dtype", None)
    if loaded_dtype != torch.bfloat16 or hasattr(model, "peft_config"):  # Adapters are float32.
        return False
    weights = _list_trainable_weights(optimizer)
    return all(is_dtensor(weight) and weight.dtype == torch.float32 for weight in weights)


def _is_quantized(optimizer: Optimizer) -> bool:
    return any(
        group.get("state_dtype") in _QUANTIZED_STATE_DTYPES or group.get("grad_dtype")
        for group in optimizer.param_groups
    )


def _list_trainable_weights(optimizer: Optimizer) -> list[Tensor]:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if param.requires_grad]
