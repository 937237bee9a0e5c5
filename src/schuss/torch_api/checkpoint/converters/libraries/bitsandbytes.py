"""Converters for bitsandbytes. All its optimizers have the same group and state keys."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from schuss.torch_api.checkpoint.converters.converter import (
    ADAM_VARIANTS,
    DECOUPLED,
    Converter,
    Entry,
    UnsupportedError,
)

PACKED_STATE_KEY = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)  # 2048 before bitsandbytes 0.44
_STORAGE_SETTINGS = ("optim_bits", "min_8bit_size", "block_wise", "is_paged", "args")
_UNSUPPORTED = {"max_unorm": 0.0, "skip_zeros": False, "percentile_clipping": 100}
_STATE_NAMES = {
    "Adam": ("exp_avg", "exp_avg_sq"),
    "AdEMAMix": ("exp_avg", "exp_avg_sq"),
    "Lion": ("exp_avg",),
    "SGD": ("momentum_buffer",),
    "RMSprop": ("square_avg",),
    "Adagrad": ("sum",),
}


def _read_settings(optimizer: Any) -> dict[str, Any]:
    _check_overrides(optimizer)
    return {key: getattr(optimizer.args, key, value) for key, value in _UNSUPPORTED.items()}


def _check_overrides(optimizer: Any) -> None:
    """Refuse per-parameter overrides, except those that only select the storage format."""
    manager = optimizer.mng
    module_overrides = {
        id(getattr(module, name)): config
        for module, name, config in manager.module_weight_config_triple
    }
    for group_index, group in enumerate(optimizer.param_groups):
        for param_index, param in enumerate(group["params"]):
            overrides = {
                **manager.index2config.get((group_index, param_index), {}),
                **manager.pid2config.get(id(param), {}),
                **module_overrides.get(id(param), {}),
            }
            if keys := sorted(overrides.keys() - _STORAGE_SETTINGS):
                raise UnsupportedError(
                    f"bitsandbytes' GlobalOptimManager overrides {keys} for parameter "
                    f"{param_index} of group {group_index}, and schuss has no per-parameter "
                    "overrides. Move that parameter to a group with those values"
                )


def _infer_algorithm(entry: Entry) -> str:
    """Infer the algorithm from `betas` and `eps`, which hold 0 where it does not use them."""
    beta1, beta2, *beta3 = entry.group["betas"]
    if "alpha" in entry.group or "state2" in entry.state:
        return "AdEMAMix" if beta3 else "Adam"
    if not entry.group["eps"]:
        return "Lion" if beta2 else "SGD"
    if beta2:
        return "Adam"
    return "RMSprop" if beta1 else "Adagrad"


def _convert_state(algorithm: str, entry: Entry) -> None:
    if (source_algorithm := _infer_algorithm(entry)) != algorithm:
        raise UnsupportedError(f"betas and eps are those of the algorithm {source_algorithm}")
    if algorithm in ("SGD", "RMSprop"):
        key = "momentum" if algorithm == "SGD" else "alpha"
        entry.group[key] = entry.group["betas"][0]
    state = entry.state
    if "state1" not in state:
        return
    for suffix, name in enumerate(_STATE_NAMES[algorithm], 1):
        state[name] = _pop_dequantized(state, suffix)
    if algorithm == "AdEMAMix":
        state["exp_avg"], state["exp_avg_slow"] = state["exp_avg"].unbind()


def _pop_dequantized(state: dict[str, Any], suffix: int) -> Tensor:
    """Remove `state1` or `state2` and its quantization constants, and return its values."""
    codes: Tensor = state.pop(f"state{suffix}")
    if codes.dtype != torch.uint8:
        return codes
    values: Tensor = state.pop(f"qmap{suffix}")[codes.int()]
    if f"max{suffix}" in state:  # block_wise=False
        state.pop(f"new_max{suffix}", None)
        return values.mul_(state.pop(f"max{suffix}"))
    scales = state.pop(f"absmax{suffix}")
    rows = values.reshape(*scales.shape[:-1], -1)
    code_count = rows.shape[-1]
    for block_size in _BLOCK_SIZES:
        if math.ceil(code_count / block_size) == scales.shape[-1]:
            expanded_scales = scales.repeat_interleave(block_size, -1)[..., :code_count]
            return rows.mul_(expanded_scales).view_as(values)
    raise UnsupportedError(f"no block size gives {scales.shape[-1]} scales for {code_count} codes")


def _make_converter(
    algorithm: str, names: tuple[str, ...], ignored: tuple[str, ...] = (), **fields: Any
) -> Converter:
    return Converter(
        module="bitsandbytes.optim",
        classes=[name + suffix for name in names for suffix in ("", "8bit", "32bit")],
        algorithms=ADAM_VARIANTS if algorithm == "Adam" else (algorithm,),
        markers=("state1",),
        ignored=(*_STORAGE_SETTINGS, *ignored),
        unsupported=_UNSUPPORTED,
        read_settings=_read_settings,
        convert=partial(_convert_state, algorithm),
        **fields,
    )


CONVERTERS = (
    _make_converter(
        "Adam",
        names=("Adam", "AdamW", "PagedAdam", "PagedAdamW"),
        copied=("betas", "eps"),
        ignored=("alpha", "t_alpha", "t_beta3"),
        implied={DECOUPLED: True, "amsgrad": False},
    ),
    _make_converter(
        "AdEMAMix",
        names=("AdEMAMix", "PagedAdEMAMix"),
        copied=("betas", "eps", "alpha", "t_alpha", "t_beta3"),
    ),
    _make_converter(
        "Lion",
        names=("Lion", "PagedLion"),
        copied=("betas",),
        ignored=("eps",),
        implied={DECOUPLED: False},
    ),
    _make_converter(
        "SGD", names=("SGD",), ignored=("betas", "eps"), implied={"dampening": 0, "nesterov": False}
    ),
    _make_converter(
        "RMSprop",
        names=("RMSprop",),
        copied=("eps",),
        ignored=("betas",),
        implied={"momentum": 0, "centered": False},
    ),
    _make_converter(
        "Adagrad",
        names=("Adagrad",),
        copied=("eps",),
        ignored=("betas",),
        implied={"lr_decay": 0, "initial_accumulator_value": 0},
    ),
)
