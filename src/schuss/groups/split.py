"""Split a model into named parameter groups."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

from torch import Tensor, nn

from schuss._numbers import convert_to_float
from schuss._torch_internals import is_fsdp1_shard
from schuss._values import convert_to_builtin, format_suggestion
from schuss._warnings import emit_warning
from schuss.groups.decay import find_no_decay_params
from schuss.groups.layers import Layers, assign_layers_by_name, find_layers
from schuss.groups.names import get_parameter_names
from schuss.groups.patterns import ParameterSelector
from schuss.groups.scaled_group import ScaledGroup

LayerRule = Literal["auto"] | Callable[[str], int]
Overrides = Mapping[str, Mapping[str, Any]]


class GroupOptions(TypedDict, total=False):
    """The options that control how a module is split into groups. See `param_groups`."""

    layer_decay: float | None
    """Layer-wise learning rate decay: each layer gets this fraction of the next layer's `lr`."""
    layers: LayerRule | None
    """A function from a parameter's name to its layer id, or "auto" for an ambiguous order."""
    no_decay: str | Iterable[str] | None
    """Patterns of additional parameters without weight decay: globs, or roles as "role:head"."""
    overrides: Overrides | None
    """`{pattern: {key: value}}`: hyperparameters and options for the parameters that match."""
    min_lr_mult: float | None
    """A lower bound on the learning rate multiplier that `layer_decay` gives a layer."""


@dataclass(frozen=True)
class ModuleGroup:
    """Parameters that share a layer, a weight decay setting and their overrides.

    In `overrides`, ``weight_decay`` takes precedence over `has_weight_decay`, and ``lr_mult``
    multiplies `lr_mult`.
    """

    name: str
    named_params: tuple[tuple[str, nn.Parameter], ...]
    lr_mult: float
    has_weight_decay: bool
    overrides: Mapping[str, Any]


class _GroupKey(NamedTuple):
    """The properties that the parameters of a group share. Groups are sorted by them."""

    distance_from_top: int
    override_patterns: tuple[str, ...]
    is_decay_exempt: bool


def param_groups(
    model: nn.Module,
    lr: float | Tensor,
    weight_decay: float = 0.0,
    *,
    layer_decay: float | None = None,
    layers: LayerRule | None = None,
    no_decay: str | Iterable[str] | None = (),
    overrides: Overrides | None = None,
    min_lr_mult: float | None = None,
) -> list[dict[str, Any]]:
    """Build named parameter groups, head first, for any library's optimizer.

    schuss optimizers do this themselves when they are given a module.

    Args:
        model: The model, wrapped or not. Frozen parameters are included.
        lr: The learning rate of the top layer. Each group's ``lr`` includes its layer's factor.
        weight_decay: The weight decay of matrices. Biases, norms, scales, special tokens,
            position embeddings and the parameters that ``model.no_weight_decay()`` lists get 0.
        layer_decay: Layer ``i`` of ``0..top`` has the learning rate
            ``lr * layer_decay ** (top - i)``.
        layers: A function from a parameter's name to its layer id. By default the ids are inferred
            from the model's structure, and an ambiguous order is an error. With ``"auto"``, it is
            a warning.
        no_decay: Patterns of additional parameters that get no weight decay: globs, or roles such
            as ``"role:embedding"``.
        overrides: ``{pattern: {option: value}}``. Later entries take precedence.
        min_lr_mult: A lower bound on the factor that `layer_decay` gives a layer.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> groups = param_groups(model, lr=0.1, weight_decay=0.05, layer_decay=0.5)
    >>> for group in torch.optim.AdamW(groups).param_groups:
    ...     print(group["name"], group["lr"], group["weight_decay"])
    layer_1_decay 0.1 0.05
    layer_1_no_decay 0.1 0.0
    layer_0_decay 0.05 0.05
    layer_0_no_decay 0.05 0.0
    """
    _check_nonnegative("lr", lr)
    _check_nonnegative("weight_decay", weight_decay)
    module_groups = split_module(
        model,
        layer_decay=layer_decay,
        layers=layers,
        no_decay=no_decay,
        overrides=overrides,
        min_lr_mult=min_lr_mult,
    )
    groups: list[dict[str, Any]] = []
    for group in module_groups:
        options: dict[str, Any] = {
            "lr": lr,
            "lr_mult": 1.0,
            "weight_decay": weight_decay if group.has_weight_decay else 0.0,
        }
        for key, value in group.overrides.items():
            if key in options:
                _check_nonnegative(f"{key} in overrides", value)
            # The optimizer is unknown here, so only misspellings of these keys can be detected.
            elif hint := format_suggestion(key, options, min_similarity=0.85):
                raise ValueError(f"unknown option {key!r} in overrides{hint}")
        options |= group.overrides
        lr_mult = options.pop("lr_mult") * group.lr_mult
        params = [param for _, param in group.named_params]
        items = {"params": params, "name": group.name, **options}
        groups.append(ScaledGroup(items, base_lr=options["lr"], lr_mult=lr_mult))
    return groups


def split_module(
    model: nn.Module,
    *,
    layer_decay: float | None = None,
    layers: LayerRule | None = None,
    no_decay: str | Iterable[str] | None = (),
    overrides: Overrides | None = None,
    min_lr_mult: float | None = None,
) -> list[ModuleGroup]:
    """Put each parameter of `model` in exactly one group, head first. See `param_groups`."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, not a {type(model).__name__}: "
            "pass the model itself, not model.parameters()"
        )
    names = get_parameter_names(model)
    if not names:
        raise ValueError(f"{type(model).__name__} has no parameters")
    if any(map(is_fsdp1_shard, names)):
        raise ValueError(
            "FullyShardedDataParallel has flattened this model's weights, so all would be "
            "classified as biases and get no weight decay. Use fully_shard (FSDP2), or pass "
            "explicit parameter groups"
        )

    model_layers = _resolve_layers(model, names, layer_decay, layers)
    if min_lr_mult is not None and not 0 <= convert_to_float("min_lr_mult", min_lr_mult) <= 1:
        raise ValueError(f"min_lr_mult must be from 0 to 1, not {min_lr_mult!r}")

    select_params = ParameterSelector(model)
    no_decay_params = find_no_decay_params(model)
    no_decay = () if no_decay is None else no_decay
    is_single_pattern = isinstance(no_decay, str) or not isinstance(no_decay, Iterable)
    for pattern in [no_decay] if is_single_pattern else no_decay:
        no_decay_params.update(select_params(pattern, "no_decay"))

    overrides = {} if overrides is None else overrides
    _check_overrides(overrides)
    patterns_by_param: dict[nn.Parameter, tuple[str, ...]] = dict.fromkeys(names, ())
    for pattern in overrides:
        for param in select_params(pattern, "overrides"):
            patterns_by_param[param] += (pattern,)

    named_params_by_key: dict[_GroupKey, list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for param, (name, *_) in names.items():
        key = _GroupKey(
            distance_from_top=model_layers.top - model_layers.ids[param] if model_layers else 0,
            override_patterns=patterns_by_param[param],
            is_decay_exempt=param in no_decay_params,
        )
        named_params_by_key[key].append((name, param))

    groups = []
    for key, named_params in sorted(named_params_by_key.items()):
        name = "no_decay" if key.is_decay_exempt else "decay"
        if model_layers:
            name = f"layer_{model_layers.top - key.distance_from_top}_{name}"
        if key.override_patterns:
            name = f"{name}[{', '.join(key.override_patterns)}]"
        options = {
            option: convert_to_builtin(value)
            for pattern in key.override_patterns
            for option, value in overrides[pattern].items()
        }
        layer_factor = float(layer_decay or 1) ** key.distance_from_top
        group = ModuleGroup(
            name=name,
            named_params=tuple(named_params),
            lr_mult=max(layer_factor, float(min_lr_mult or 0)),
            has_weight_decay=not key.is_decay_exempt,
            overrides=options,
        )
        groups.append(group)
    return groups


def find_layer_ids(model: nn.Module, layers: LayerRule | None) -> dict[Tensor, int]:
    """Return each parameter's layer id in registration order, or {} if no layers are found."""
    names = get_parameter_names(model)
    model_layers = assign_layers_by_name(names, layers) if callable(layers) else find_layers(model)
    return {param: model_layers.ids[param] for param in names} if model_layers else {}


def _resolve_layers(
    model: nn.Module,
    names: Mapping[nn.Parameter, list[str]],
    layer_decay: float | None,
    layers: LayerRule | None,
) -> Layers | None:
    """Validate `layer_decay` and `layers`, and return the layers if `layer_decay` is set."""
    if not callable(layers) and layers not in (None, "auto"):
        raise ValueError(
            f"layers must be 'auto' or a function from parameter name to layer id, not {layers!r}"
        )
    if layer_decay is None:
        if callable(layers):
            raise ValueError("layers has no effect without layer_decay: pass both or neither")
        return None
    _check_nonnegative("layer_decay", layer_decay)
    if not 0 < layer_decay <= 1:
        raise ValueError(f"layer_decay must be above 0 and at most 1, not {layer_decay!r}")
    if callable(layers):
        return assign_layers_by_name(names, layers)
    model_layers = find_layers(model)
    if model_layers is None:
        raise ValueError(
            f"layer_decay found no layers in {type(model).__name__}: it has no ModuleList or "
            "Sequential of blocks. Pass layers=, a function from parameter name to layer id."
        )
    if model_layers.ambiguities:
        message = (
            f"layer_decay is unsure of the layers of {type(model).__name__}: "
            f"{'; '.join(model_layers.ambiguities[:3])}. Check the groups, and if they are wrong "
            "pass layers=, a function from parameter name to layer id"
        )
        if layers is None:
            raise ValueError(f"{message}. To accept the inferred layers, pass layers='auto'")
        emit_warning(message)
    return model_layers


def _check_overrides(overrides: Overrides) -> None:
    expected_form = "overrides has the form {pattern: {option: value}}"
    if not isinstance(overrides, Mapping):
        raise TypeError(f"{expected_form}, not {overrides!r}")
    for pattern, options in overrides.items():
        if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
            raise TypeError(f"{expected_form}, but {pattern!r} is given {options!r}")
        if reserved := options.keys() & {"params", "param_names"}:
            raise ValueError(f"overrides cannot set {min(reserved)!r}: patterns select parameters")


def _check_nonnegative(option: str, value: object) -> None:
    if not 0 <= convert_to_float(option, value) < math.inf:
        raise ValueError(f"{option} must be finite and not negative, not {value!r}")
