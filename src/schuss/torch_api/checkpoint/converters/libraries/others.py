"""Converters for the libraries that have a single algorithm in common with schuss."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from schuss.distributed import sharding
from schuss.torch_api.checkpoint.converters.converter import (
    ADAM_VARIANTS,
    DECOUPLED,
    Converter,
    Entry,
)


def dequantize_torchao(value: Any) -> Any:
    """Return a quantized torchao tensor as a plain one, and any other value unchanged."""
    if isinstance(value, Tensor):
        local_value: Any = sharding.get_local_tensor(value)
        if type(local_value).__module__.startswith("torchao."):
            return sharding.wrap_shard_like(local_value.dequantize(), value, tuple(value.shape))
    return value


def _read_lion_settings(optimizer: Any) -> dict[str, Any]:
    if not optimizer.decoupled_wd:
        return {DECOUPLED: False}
    return {DECOUPLED: True, "decay_reference_lr": optimizer.defaults["lr"]}


def convert_schedule_free(entry: Entry) -> None:
    """Copy the step count `k` to the state, and replace the initial `lr_max` of -1."""
    entry.group["lr_max"] = max(entry.group["lr_max"], 0.0)
    if entry.state:
        entry.state["step"] = entry.group["k"]


def _convert_prodigy(entry: Entry) -> None:
    state = entry.state
    if not state:
        return
    second_moment = state["exp_avg_sq"]
    if "exp_avg" not in state:  # with a beta1 of 0
        state["exp_avg"] = torch.zeros_like(second_moment)
    for key in ("s", "p0"):  # both are flat, and p0 is a scalar if the parameter started at 0
        state[key] = state[key].expand(second_moment.numel()).reshape(second_moment.shape)


_make_fused_adam_converter = partial(
    Converter,
    algorithms=ADAM_VARIANTS,
    markers=("bias_correction",),
    copied=("betas", "eps", DECOUPLED),
    ignored=("adam_w_mode", "set_grad_none", "capturable", "fp32_optimizer_states"),
    unsupported={"bias_correction": True, "amsgrad": False, "master_weights": False},
    implied={"amsgrad": False},
    read_settings=lambda optimizer: {DECOUPLED: bool(optimizer.adam_w_mode)},
)

CONVERTERS = (
    Converter(
        module="torchao.optim",
        classes=("Adam8bit", "Adam4bit", "AdamFp8", "AdamW8bit", "AdamW4bit", "AdamWFp8"),
        algorithms=ADAM_VARIANTS,
        copied=("betas", "eps", "amsgrad", DECOUPLED),
        ignored=("block_size", "bf16_stochastic_round"),
        read_settings=lambda optimizer: {DECOUPLED: optimizer.is_adamw},
    ),
    Converter(
        module="lion_pytorch",
        classes=("Lion",),
        algorithms=("Lion",),
        copied=("betas", DECOUPLED, "decay_reference_lr"),
        read_settings=_read_lion_settings,
    ),
    Converter(
        module="schedulefree",
        classes=("AdamWScheduleFree",),
        algorithms=("ScheduleFreeAdamW",),
        markers=("weight_sum", "k"),
        copied=(
            *("betas", "eps", "r", "weight_lr_power", "warmup_steps"),
            *("k", "train_mode", "weight_sum", "lr_max"),
        ),
        ignored=("foreach", "scheduled_lr"),
        unsupported={"inner_momentum": 0},
        convert=convert_schedule_free,
    ),
    Converter(
        module="prodigyopt",
        classes=("Prodigy",),
        algorithms=("Prodigy",),
        markers=("d_coef",),
        copied=(
            *("betas", "beta3", "eps", "decouple", "use_bias_correction", "safeguard_warmup"),
            *("d0", "d_coef", "growth_rate", "d", "d_max", "d_numerator", "k"),
        ),
        ignored=("d_denom", "d_hat"),
        unsupported={"slice_p": 1, "fsdp_in_use": False},
        convert=_convert_prodigy,
    ),
    _make_fused_adam_converter(module="apex.optimizers", classes=("FusedAdam",)),
    _make_fused_adam_converter(
        module="deepspeed.ops.adam", classes=("FusedAdam", "DeepSpeedCPUAdam")
    ),
)
