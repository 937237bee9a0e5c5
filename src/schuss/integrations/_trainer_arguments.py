"""Translates the values in `TrainingArguments` into an optimizer's constructor arguments."""

from collections.abc import Mapping
from typing import Any

from transformers import TrainingArguments

from schuss._signatures import get_signature
from schuss.language import Optimizer

_ADAM_ALGORITHMS = ("Adam", "AdamW")
_ADAM_ARGUMENTS = {"betas": ("adam_beta1", "adam_beta2"), "eps": ("adam_epsilon",)}
# In these algorithms, lr multiplies a step size that the update rule estimates.
_RELATIVE_LR_ALGORITHMS = ("Adadelta", "LARS", "Prodigy")
_MIN_RELATIVE_LR = 0.01
_AXOLOTL_GROUP_ARGUMENTS = ("lr_groups", "embedding_lr", "embedding_lr_scale", "loraplus_lr_ratio")


def differs_from_default(args: TrainingArguments, name: str) -> bool:
    """Return whether `name` differs from Trainer's default. A subclass's default is ignored."""
    return bool(getattr(args, name) != getattr(TrainingArguments, name))


def merge_options(
    args: TrainingArguments, optimizer_class: type[Optimizer], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Complete `options` from `args`. Raise if a value in `args` cannot be applied."""
    for name in _AXOLOTL_GROUP_ARGUMENTS:
        if (value := getattr(args, name, None)) is not None:
            raise ValueError(
                f"{name}={value} would have no effect, because optimizer() builds the parameter "
                'groups. Remove it, and pass overrides={"*lora_B*": {"lr_mult": 16}} or similar '
                "to optimizer()"
            )
    defaults = _get_constructor_defaults(optimizer_class)
    merged = dict(options)
    if "lr" not in options:
        _check_learning_rate(args.learning_rate, optimizer_class)
        merged["lr"] = args.learning_rate
    if "weight_decay" in defaults:
        merged.setdefault("weight_decay", args.weight_decay)
    else:
        _reject_unused_arguments(args, ("weight_decay",), optimizer_class)

    # Muon's `eps` is not Adam's, so `eps` counts only beside `betas`. SOAP has both prefixes.
    prefixes = [prefix for prefix in ("", "adamw_") if f"{prefix}betas" in defaults]
    for suffix, names in _ADAM_ARGUMENTS.items():
        keys = [prefix + suffix for prefix in prefixes if prefix + suffix in defaults]
        if not keys:
            _reject_unused_arguments(args, names, optimizer_class)
        for key in keys:
            if key not in options:
                merged[key] = _merge_adam_values(args, names, optimizer_class, key, defaults[key])
    return merged


def _get_constructor_defaults(optimizer_class: type[Optimizer]) -> dict[str, Any]:
    """Return the defaults of the first constructor in the MRO that names `lr`."""
    for base in optimizer_class.__mro__[:-1]:
        parameters = get_signature(base).parameters
        if "lr" in parameters:
            return {name: parameter.default for name, parameter in parameters.items()}
    return {}


def _check_learning_rate(learning_rate: float, optimizer_class: type[Optimizer]) -> None:
    """Raise if `learning_rate` suits Adam, but the algorithm expects a multiplier near 1."""
    if optimizer_class.algorithm in _RELATIVE_LR_ALGORITHMS and learning_rate < _MIN_RELATIVE_LR:
        raise ValueError(
            f"learning_rate={learning_rate:g} is too small for {optimizer_class.__name__}, whose "
            "learning rate is near 1. Increase learning_rate, or pass lr to optimizer(), which "
            "accepts any value"
        )


def _merge_adam_values(
    args: TrainingArguments,
    names: tuple[str, ...],
    optimizer_class: type[Optimizer],
    key: str,
    default: Any,
) -> Any:
    """Return the `default` of `key`, with each component replaced if its argument applies."""
    components = default if isinstance(default, tuple) else (default,)
    if len(components) != len(names):  # Three betas, for example, have other meanings.
        _reject_unused_arguments(args, names, optimizer_class, f", and pass {key} to optimizer()")
        return default
    is_adam = optimizer_class.algorithm in _ADAM_ALGORITHMS
    values = tuple(
        getattr(args, name) if is_adam or differs_from_default(args, name) else component
        for name, component in zip(names, components, strict=True)
    )
    return values if isinstance(default, tuple) else values[0]


def _reject_unused_arguments(
    args: TrainingArguments,
    names: tuple[str, ...],
    optimizer_class: type[Optimizer],
    remedy: str = "",
) -> None:
    """Raise if an argument in `names`, which the optimizer cannot apply, is not at its default."""
    for name in names:
        if differs_from_default(args, name):
            raise ValueError(
                f"TrainingArguments has {name}={getattr(args, name):g}, which "
                f"{optimizer_class.__name__} does not use. Remove it{remedy}"
            )
