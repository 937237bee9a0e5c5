"""Converters for optimi, which stores its moments with their bias already corrected."""

from typing import Any

from schuss.torch_api.checkpoint.converters.converter import (
    ADAM_VARIANTS,
    DECOUPLED,
    Converter,
    Entry,
    UnsupportedError,
    convert_kahan_sum,
    undo_bias_correction,
)

_BETAS = ("beta1", "beta2", "beta3")
_IGNORED = ("foreach", "triton", "gradient_release", "setup", "group", "torch_init")
_SCRATCH_STATE = ("eps_sq", "mean_square")
_MAX_RELATIVE_ERROR = 1e-3


def _convert_common(entry: Entry) -> None:
    group = entry.group
    if "beta1" in group:
        group["betas"] = tuple(group.pop(key) for key in _BETAS if key in group)
    if group.pop("decouple_lr", False):
        group["weight_decay"] = group["weight_decay"] / group["max_lr"]
        if DECOUPLED in group:
            group[DECOUPLED] = True
    if "min_lr" not in group:  # OneCycleLR has both keys, and needs them
        group.pop("max_lr", None)
    if "exp_avg_sq" in entry.state:
        # With gradient_release, either count may be the one that advances.
        entry.state["step"] = max(int(values.get("step", 0)) for values in (group, entry.state))
        undo_bias_correction(entry, entry.state["step"])
    convert_kahan_sum(entry)


def _convert_lion(entry: Entry) -> None:
    _convert_common(entry)
    entry.group[DECOUPLED] = False  # in schuss.Lion, this divides by the initial learning rate


def _convert_radam(entry: Entry) -> None:
    """optimi adds `eps` after the bias correction, and schuss before. Refuse where that shows."""
    _convert_common(entry)
    if not entry.state.get("step"):
        return
    eps = entry.group["eps"]
    correction = (1 - entry.group["betas"][1] ** entry.state["step"]) ** 0.5
    gradient_rms = float(entry.state["exp_avg_sq"].abs().mean().sqrt())
    if gradient_rms and eps * (1 - correction) > _MAX_RELATIVE_ERROR * (gradient_rms + eps):
        raise UnsupportedError(
            f"optimi.RAdam adds eps={eps} after the bias correction, which changes the update "
            f"at step {entry.state['step']}. Load from a later step"
        )


def _make_converter(*, copied: tuple[str, ...], **fields: Any) -> Converter:
    return Converter(
        module="optimi",
        markers=("decouple_lr",),
        copied=("decouple_lr", "max_lr", "kahan_sum", *copied),
        ignored=(*_IGNORED, *_SCRATCH_STATE),
        convert=fields.pop("convert", _convert_common),
        **fields,
    )


CONVERTERS = (
    _make_converter(
        classes=("Adam", "AdamW"),
        algorithms=ADAM_VARIANTS,
        copied=("beta1", "beta2", "eps"),
        renamed={"decouple_wd": DECOUPLED},
        implied={"amsgrad": False},
    ),
    _make_converter(
        classes=("RAdam",),
        algorithms=("RAdam",),
        copied=("beta1", "beta2", "eps"),
        renamed={"decouple_wd": DECOUPLED},
        convert=_convert_radam,
    ),
    _make_converter(
        classes=("StableAdamW",), algorithms=("StableAdamW",), copied=("beta1", "beta2", "eps")
    ),
    _make_converter(
        classes=("Lion",), algorithms=("Lion",), copied=("beta1", "beta2"), convert=_convert_lion
    ),
    _make_converter(
        classes=("Adan",),
        algorithms=("Adan",),
        copied=(*_BETAS, "eps"),
        renamed={"prev_grad": "neg_pre_grad"},
        unsupported_with_decay={"adam_wd": False},  # optimi 0.3.3 stores but ignores it
        implied={"no_prox": False},
    ),
    _make_converter(
        classes=("SGD",),
        algorithms=("SGD",),
        copied=("momentum",),
        renamed={"exp_avg": "momentum_buffer"},
        unsupported={"dampening": False},
        unsupported_with_decay={"decouple_wd": False, "decouple_lr": False},
        implied={"dampening": 0, "nesterov": False},
    ),
)
