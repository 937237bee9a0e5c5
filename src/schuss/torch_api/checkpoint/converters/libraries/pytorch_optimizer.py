"""Converters for pytorch_optimizer. Its Muon is in `muon.py`."""

from typing import Any

from schuss._signatures import get_signature
from schuss.torch_api.checkpoint.converters.converter import (
    DECOUPLED,
    Converter,
    Entry,
    UnsupportedError,
    convert_kahan_sum,
    undo_bias_correction,
)
from schuss.torch_api.checkpoint.converters.libraries.others import convert_schedule_free

_VARIANT_FLAGS = ("ams_bound", "adanorm", "adam_debias", "use_gc", "cautious", "stable_adamw")
_RADAM_THRESHOLD = 5


def make_converter(name: str, algorithm: str, **fields: Any) -> Converter:
    """Build a converter with the settings that all optimizers of the library share."""
    return Converter(
        module="pytorch_optimizer",
        classes=(name,),
        algorithms=(algorithm,),
        markers=fields.pop("markers", ("weight_decouple",)),
        copied=("maximize", *fields.pop("copied")),
        ignored=("foreach", "adanorm_r", *fields.pop("ignored", ())),
        unsupported=dict.fromkeys(_VARIANT_FLAGS, False) | fields.pop("unsupported", {}),
        unsupported_with_decay={"fixed_decay": False} | fields.pop("unsupported_with_decay", {}),
        **fields,
    )


def _convert_lars(entry: Entry) -> None:
    """Vectors get neither the trust ratio nor weight decay."""
    entry.group["trust_ratio"] = len(entry.get_shape()) > 1
    if not entry.group["trust_ratio"]:
        entry.group["weight_decay"] = 0.0


def _convert_ademamix(entry: Entry) -> None:
    warmup_steps = entry.group.pop("t_alpha_beta3")
    entry.group |= {"t_alpha": warmup_steps, "t_beta3": warmup_steps}


def _read_adopt_settings(optimizer: Any) -> dict[str, Any]:
    if optimizer.clip_lambda is None:
        return {"clip_exp": None}
    if optimizer.clip_lambda is get_signature(type(optimizer)).parameters["clip_lambda"].default:
        return {"clip_exp": 0.25}
    raise UnsupportedError("schuss supports only the default clip_lambda of ADOPT, or None")


def _convert_adopt(entry: Entry) -> None:
    """The library clips at step^¼, and schuss at (step − 1)^¼. Nothing else reads the count."""
    if not entry.group.get("step"):
        raise UnsupportedError("the first step of ADOPT differs: call step() before the load")
    if entry.state:
        entry.state["step"] = entry.group["step"] + 1


def _convert_came(entry: Entry) -> None:
    entry.group["eps"] = (entry.group.pop("eps1"), entry.group.pop("eps2"))
    for key, value in entry.state.items():
        if key.endswith(("row", "col")):
            entry.state[key] = value.unsqueeze(-1 if key.endswith("row") else -2)


def _convert_stable_adamw(entry: Entry) -> None:
    undo_bias_correction(entry, entry.group.get("step", 0))
    convert_kahan_sum(entry)


def _check_radam(entry: Entry) -> None:
    """While the variance is not rectified the library skips the update, and schuss applies SGD."""
    beta2 = entry.group["betas"][1]
    step = entry.group.get("step", 0) + 1
    rho = 2 / (1 - beta2) - 1 - 2 * step * beta2**step / (1 - beta2**step)
    if rho <= _RADAM_THRESHOLD and not entry.group.get("degenerated_to_sgd"):
        raise UnsupportedError(
            f"with degenerated_to_sgd=False, RAdam skips step {step}, where the variance is "
            "not yet rectified. Load from a later step"
        )


def _convert_schedule_free(entry: Entry) -> None:
    entry.group["k"] = entry.group.get("step", 0)
    convert_schedule_free(entry)


CONVERTERS = (
    make_converter(
        "Lion",
        "Lion",
        copied=("betas",),
        unsupported_with_decay={"weight_decouple": True},
        implied={DECOUPLED: False},
    ),
    make_converter(
        "LARS",
        "LARS",
        markers=("trust_coefficient",),
        copied=("momentum", "nesterov"),
        renamed={"trust_coefficient": "eta", "mu": "momentum_buffer"},
        unsupported={"dampening": 0},
        implied={"eps": None, "trust_clip": False, "lr_in_momentum": False},
        convert=_convert_lars,
    ),
    make_converter(
        "AdEMAMix",
        "AdEMAMix",
        copied=("betas", "eps", "alpha", "t_alpha_beta3"),
        unsupported_with_decay={"weight_decouple": True},
        convert=_convert_ademamix,
    ),
    make_converter(
        "Adan",
        "Adan",
        copied=("betas", "eps", "max_grad_norm"),
        renamed={"weight_decouple": "no_prox", "previous_grad": "neg_pre_grad"},
        optimizer_wide=("max_grad_norm",),
    ),
    make_converter(
        "ADOPT",
        "ADOPT",
        copied=("betas", "eps", "clip_exp"),
        renamed={"weight_decouple": DECOUPLED},
        ignored=("clip_lambda",),
        read_settings=_read_adopt_settings,
        convert=_convert_adopt,
    ),
    make_converter(
        "CAME",
        "CAME",
        copied=("betas", "eps1", "eps2", "clip_threshold"),
        ignored=("RMS",),
        unsupported_with_decay={"weight_decouple": True},
        optimizer_wide=("eps1", "eps2"),
        convert=_convert_came,
    ),
    make_converter(
        "StableAdamW",
        "StableAdamW",
        markers=("weight_decouple", "kahan_sum"),
        copied=("betas", "eps", "kahan_sum"),
        unsupported_with_decay={"weight_decouple": True},
        convert=_convert_stable_adamw,
    ),
    make_converter(
        "RAdam",
        "RAdam",
        copied=("betas", "eps"),
        ignored=("degenerated_to_sgd",),
        unsupported={"n_sma_threshold": _RADAM_THRESHOLD},
        unsupported_with_decay={"weight_decouple": True},
        implied={DECOUPLED: True},
        convert=_check_radam,
    ),
    make_converter(
        "AdaMax",
        "Adamax",
        copied=("betas", "eps"),
        unsupported_with_decay={"weight_decouple": False},
    ),
    make_converter(
        "AdaDelta",
        "Adadelta",
        copied=("rho", "eps"),
        unsupported_with_decay={"weight_decouple": False},
    ),
    make_converter(
        "ScheduleFreeAdamW",
        "ScheduleFreeAdamW",
        markers=("weight_sum", "ams_bound"),
        copied=(
            *("betas", "eps", "r", "weight_lr_power", "warmup_steps"),
            *("train_mode", "weight_sum", "lr_max"),
        ),
        unsupported={"decoupling_c": 0, "use_palm": False},
        convert=_convert_schedule_free,
    ),
)
