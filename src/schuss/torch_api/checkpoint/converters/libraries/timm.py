"""Converters for timm. Its Muon is in `muon.py`."""

from functools import partial

import torch

from schuss.torch_api.checkpoint.converters.converter import (
    ADAM_VARIANTS,
    DECOUPLED,
    Converter,
    Entry,
)

_IGNORED = ("foreach", "capturable", "differentiable", "max_lr_snapshot")
_UNCORRECTED_DECAY = {"corrected_weight_decay": False}


def _convert_always_adapt(entry: Entry) -> None:
    """timm applies the trust ratio only in groups with weight decay, unless `always_adapt`."""
    always_adapt = entry.group.pop("always_adapt", False)
    entry.group["trust_ratio"] = bool(always_adapt or entry.group["weight_decay"])


def _convert_nadam(entry: Entry) -> None:
    if "m_schedule" in entry.state:
        entry.state["mu_product"] = torch.tensor(entry.state.pop("m_schedule"))


_make_converter = partial(Converter, module="timm.optim", markers=("caution",), ignored=_IGNORED)

CONVERTERS = (
    _make_converter(
        classes=("AdamWLegacy",),
        algorithms=ADAM_VARIANTS,
        markers=("caution", "amsgrad"),  # NAdamW has the same keys, except amsgrad
        copied=("betas", "eps", "amsgrad", "maximize"),
        renamed={"caution": "cautious"},
        unsupported={"clipping_threshold": None},
        unsupported_with_decay=_UNCORRECTED_DECAY,
        implied={DECOUPLED: True},
    ),
    _make_converter(
        classes=("Lion",),
        algorithms=("Lion",),
        copied=("betas", "maximize"),
        renamed={"caution": "cautious"},
        unsupported_with_decay=_UNCORRECTED_DECAY,
        implied={DECOUPLED: False},
    ),
    _make_converter(
        classes=("SGDW",),
        algorithms=("SGD",),
        copied=("momentum", "dampening", "nesterov", "maximize"),
        unsupported={"weight_decay": 0, "caution": False},  # schuss.SGD has no decoupled decay
        unsupported_with_decay=_UNCORRECTED_DECAY,
        implied={"weight_decay": 0},
    ),
    _make_converter(
        classes=("NAdamLegacy",),
        algorithms=("NAdam",),
        markers=("schedule_decay",),
        copied=("betas", "eps"),
        renamed={"schedule_decay": "momentum_decay"},
        implied={DECOUPLED: False},
        convert=_convert_nadam,
    ),
    _make_converter(
        classes=("Adan",),
        algorithms=("Adan",),
        copied=("betas", "eps", "no_prox"),
        unsupported={"caution": False},
    ),
    _make_converter(
        classes=("Adopt",),
        algorithms=("ADOPT",),
        markers=("clip_exp", "decoupled"),
        copied=("betas", "eps", "clip_exp", "maximize"),
        renamed={"decoupled": DECOUPLED},
        unsupported={"caution": False},
        unsupported_with_decay=_UNCORRECTED_DECAY,
    ),
    _make_converter(
        classes=("Lamb",),
        algorithms=("LAMB",),
        markers=("always_adapt", "bias_correction"),
        copied=("betas", "eps", "max_grad_norm", "trust_clip", "always_adapt"),
        ignored=(*_IGNORED, "corrected_weight_decay"),  # read only with decoupled_decay
        unsupported={"bias_correction": True, "grad_averaging": True, "caution": False},
        unsupported_with_decay={"decoupled_decay": False},
        optimizer_wide=("max_grad_norm",),
        convert=_convert_always_adapt,
    ),
    _make_converter(
        classes=("Lars",),
        algorithms=("LARS",),
        markers=("trust_coeff",),
        copied=("momentum", "nesterov", "eps", "trust_clip", "always_adapt"),
        renamed={"trust_coeff": "eta"},
        unsupported={"dampening": 0},
        implied={"lr_in_momentum": False},
        convert=_convert_always_adapt,
    ),
)
