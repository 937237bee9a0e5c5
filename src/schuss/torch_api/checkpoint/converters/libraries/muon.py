"""Converters for the implementations of Muon. Most also apply AdamW to some parameters."""

import math
from typing import Any

from schuss.torch_api.checkpoint.converters.converter import Converter, Entry, UnsupportedError
from schuss.torch_api.checkpoint.converters.libraries import pytorch_optimizer

_ORIGINAL_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_TIMM_COEFFICIENTS = {
    "original": _ORIGINAL_COEFFICIENTS,
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
_EPS = 1e-7
_STORED_LAYOUT = {"transposed": False, "split": None}
"""Other libraries orthogonalize each matrix as it is stored. schuss infers these from a module."""


def _select_muon(group: dict[str, Any], **settings: Any) -> None:
    group |= {"adamw": False, "lr_mult": 1.0, **_STORED_LAYOUT, **settings}
    group.pop("betas", None)


def _select_adamw(group: dict[str, Any], lr_mult: float = 1.0) -> None:
    group["adamw_betas"] = group.pop("betas")
    group["adamw_eps"] = group.pop("eps")
    group |= {"adamw": True, "lr_mult": lr_mult}


def _expand_coefficients(coefficients: Any, step_count: int) -> Any:
    """Truncate a list of triples to `step_count`, or pad it with the last triple."""
    if not isinstance(coefficients[0], list | tuple):
        return coefficients
    return (*coefficients, *coefficients[-1:] * step_count)[:step_count]


def _convert_original(entry: Entry) -> None:
    if not entry.group.pop("use_muon", True):
        _select_adamw(entry.group)
        return
    _select_muon(
        entry.group,
        nesterov=True,
        ns_coefficients=_ORIGINAL_COEFFICIENTS,
        ns_steps=5,
        eps=_EPS,
        adjust_lr_fn=None,
        flatten=False,
    )
    if entry.has_stepped and "momentum_buffer" not in entry.state:
        raise UnsupportedError("some matrices have no momentum_buffer, as on one rank of several")
    shape = entry.get_shape()
    if len(shape) > 4:
        raise UnsupportedError(
            f"Muon treats a weight of shape {shape} as a stack of small matrices"
        )
    # Some versions compute the scale from the kernel's height and width, others from the matrix.
    if len(shape) == 4 and (shape[0] > math.prod(shape[1:]) or shape[2] > shape[3]):
        raise UnsupportedError(
            f"versions of Muon differ in the update scale for shape {shape}, and "
            "the state does not identify the version"
        )


def _convert_pytorch_optimizer(entry: Entry) -> None:
    group = entry.group
    if not group.pop("use_muon"):
        _select_adamw(group)
        return
    _select_muon(
        group,
        ns_coefficients=_expand_coefficients(group.pop("ns_coeffs"), group["ns_steps"]),
        eps=_EPS,
        adjust_lr_fn="match_rms_adamw" if group.pop("use_adjusted_lr") else None,
        flatten=True,
    )


def _convert_timm(entry: Entry) -> None:
    group = entry.group
    fallback_lr_scale = group.pop("fallback_lr_scale", 1.0)
    coefficients = group.pop("ns_coefficients")
    adjust_lr_fn = group.pop("adjust_lr_fn")
    if not _timm_selects_muon(entry):
        if group["nesterov"]:
            raise UnsupportedError("nesterov=True selects NAdamW for vectors, which schuss lacks")
        _select_adamw(group, fallback_lr_scale)
        return
    if isinstance(coefficients, str):
        if coefficients not in _TIMM_COEFFICIENTS:
            raise UnsupportedError(f"ns_coefficients={coefficients!r} has other values in schuss")
        coefficients = _TIMM_COEFFICIENTS[coefficients]
    if not adjust_lr_fn:
        raise UnsupportedError("adjust_lr_fn=None means a scale of 1, which schuss lacks")
    _select_muon(
        group,
        ns_coefficients=_expand_coefficients(coefficients, group["ns_steps"]),
        adjust_lr_fn="spectral_unclamped" if adjust_lr_fn == "rms_to_rms" else adjust_lr_fn,
        flatten=True,
    )


def _timm_selects_muon(entry: Entry) -> bool:
    """timm decides in a parameter's first step, from the group or else from the shape."""
    if "use_muon" in entry.state:
        return bool(entry.state["use_muon"])
    if entry.group.get("use_fallback"):
        return False
    if "use_muon" in entry.group:
        return bool(entry.group["use_muon"])
    shape = entry.get_shape()
    if len(shape) < 2 or shape[1] == 1:
        return False
    short_side, long_side = sorted((shape[0], math.prod(shape[1:])))
    return short_side >= 4 and long_side <= 128 * short_side


CONVERTERS = (
    Converter(
        module="torch.optim",
        classes=("Muon",),
        algorithms=("Muon",),
        markers=("ns_coefficients",),
        copied=("momentum", "nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn"),
        implied=_STORED_LAYOUT,
    ),
    Converter(
        module="muon",
        classes=("SingleDeviceMuon", "SingleDeviceMuonWithAuxAdam"),
        algorithms=("Muon",),
        markers=("weight_decay",),
        copied=("momentum", "use_muon", "betas", "eps"),
        convert=_convert_original,
    ),
    Converter(
        module="timm.optim",
        classes=("Muon",),
        algorithms=("Muon",),
        markers=("conv_mode",),
        copied=(
            *("momentum", "nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn"),
            *("betas", "fallback_lr_scale"),
        ),
        ignored=("use_muon", "use_fallback", "normalize_spatial", "capturable", "verbose"),
        unsupported={
            "algo": "muon",
            "conv_mode": "flatten",
            "safety_factor": 1,
            "scale_eps": False,
        },
        convert=_convert_timm,
    ),
    pytorch_optimizer.make_converter(
        "Muon",
        "Muon",
        copied=(
            *("use_muon", "momentum", "nesterov", "ns_coeffs", "ns_steps", "use_adjusted_lr"),
            *("betas", "eps"),
        ),
        ignored=("ns_method", "ns_reset_steps"),  # other evaluations of the same polynomials
        unsupported_with_decay={"weight_decouple": True},
        convert=_convert_pytorch_optimizer,
    ),
)
