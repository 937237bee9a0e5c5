"""`base_width` (µP): transfers hyperparameters from a small proxy model to a wider one.

For a weight with `i` times the inputs and `o` times the outputs, the update must be 1 / i as large
to change the layer's output equally, and the gradient is 1 / o as large (Yang et al., arXiv
2203.03466). Each rule's `width_factors` derives the factors on its hyperparameters from that.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from schuss.distributed import sharding
from schuss.groups import (
    WidthAnalysis,
    WidthMultipliers,
    infer_widths,
    materialize_group_params,
    split_group_by_options,
)
from schuss.runtime.parameters import ParamGroup
from schuss.torch_api.checkpoint.metadata import METADATA, WIDTH

_GROWTH_KEY = "grows"  # A group has this key only while it is being added.


class WidthScaler:
    """Scales the hyperparameters of new groups from the base width to the module's width.

    Args:
        base: The width of the proxy model, or that model itself.
        module: The model to train.
    """

    def __init__(self, base: Any, module: nn.Module | None) -> None:
        if not isinstance(base, Integral | nn.Module) or isinstance(base, bool):
            raise TypeError(f"base_width must be an integer or the proxy model, not {base!r}")
        self._base = base if isinstance(base, nn.Module) else int(base)
        if isinstance(self._base, int) and self._base < 1:
            raise ValueError(f"base_width must be at least 1, not {base}")
        if module is None:
            raise ValueError("base_width needs the model's structure: pass the module, or model=")
        self._widths = self._infer_widths(module)

    def _infer_widths(self, module: nn.Module) -> WidthAnalysis:
        try:
            return infer_widths(module, self._base)
        except ValueError as error:
            name = type(module).__name__
            raise ValueError(f"base_width cannot find the width of {name}: {error}") from None

    def split_group(self, group: ParamGroup, module: nn.Module | None) -> list[ParamGroup]:
        """Split a new group into groups whose weights scale equally with the width."""
        params = [param for param in materialize_group_params(group) if isinstance(param, Tensor)]
        if module is not None and any(param not in self._widths.multipliers for param in params):
            self._widths = self._infer_widths(module)  # The module may have new layers.
        growth = self._widths.multipliers
        if unknown_count := sum(param not in growth for param in params):
            raise ValueError(
                f"{unknown_count} of the parameters do not belong to the module, so base_width "
                "cannot infer how they scale with its width. Register them in the module"
            )
        return split_group_by_options(
            group, {param: {_GROWTH_KEY: growth[param]} for param in params}
        )

    def scale_group(
        self, group: ParamGroup, algorithm_class: Any, *, is_decay_decoupled: bool
    ) -> ParamGroup:
        """Return a complete group from `split_group`, with its hyperparameters scaled."""
        group = dict(group)
        outputs, inputs = astuple(group.pop(_GROWTH_KEY, WidthMultipliers()))
        rule_factors = algorithm_class.width_factors(group, outputs, inputs)
        if rule_factors is None:
            raise ValueError(
                f"base_width has no rule for {algorithm_class.algorithm}: it is not known how its "
                "optimal lr scales with the width. Omit base_width, and tune at the full width"
            )
        # A penalty scales with the gradient. Decoupled decay keeps lr * weight_decay constant.
        penalty_factor = inputs / outputs
        lr_factor = rule_factors.get("lr", 1.0)
        all_factors = {
            "lr": lr_factor,
            "weight_decay": 1 / lr_factor if is_decay_decoupled else penalty_factor,
            "l1": 1 / outputs,
            "l2": penalty_factor,
            **rule_factors,
        }
        factors = {key: factor for key, factor in all_factors.items() if _is_scalable(group, key)}
        for key, factor in _replace_lr_key(factors).items():
            group[key] = group[key] * factor
        scaling = {"base": self._widths.base, "width": self._widths.width, "factors": factors}
        return group | {METADATA: group[METADATA] | {WIDTH: scaling}}

    def get_warnings(self) -> list[str]:
        """Return warnings about the model's initialization, and about an uncertain width."""
        widths = self._widths
        problems = _find_initialization_problems(widths) if widths.width != widths.base else ()
        messages = [f"for base_width to transfer the lr, {problem}" for problem in problems]
        if widths.ambiguities:
            messages.append(
                f"{widths.ambiguities[0]}. If that is wrong, pass the proxy model itself as "
                "base_width"
            )
        return messages


def unscale_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `group` without the factors that `base_width` applied to it."""
    factors = _replace_lr_key(get_width_scaling(group).get("factors", {}))
    return {**group, **{key: group[key] / factor for key, factor in factors.items()}}


def get_width_scaling(group: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the widths and factors that `WidthScaler.scale_group` recorded in `group`, or {}."""
    scaling: Mapping[str, Any] = (group.get(METADATA) or {}).get(WIDTH, {})
    return scaling


def _replace_lr_key(factors: Mapping[str, float]) -> dict[str, float]:
    """Move the factor on `lr` to `lr_mult`, which no scheduler overwrites."""
    return {"lr_mult" if key == "lr" else key: factor for key, factor in factors.items()}


def _find_initialization_problems(widths: WidthAnalysis) -> Iterator[str]:
    """Yield a message for each requirement of µP that the weights appear to violate."""
    ratio = widths.width / widths.base
    for name, embedding in widths.tied_heads.items():
        if _compute_rms(embedding) == 0:
            yield f"{name} must not start at zero, since it is tied to an embedding"
        if name in widths.unscaled_heads:
            yield (
                f"the model must divide its logits by {ratio:g}, its width over base_width, since "
                f"{name} is tied to an embedding. Do that in a forward hook on the head"
            )
    # The first hidden matrix represents all. transformers uses one std for every weight.
    hidden_name = next(iter(widths.hidden), "")
    hidden_rms = _compute_rms(widths.hidden[hidden_name]) if hidden_name else None
    for name, head in widths.heads.items() if ratio > 1 else ():
        max_rms = min(1 / (math.sqrt(widths.base) * ratio), 0.9 * (hidden_rms or math.inf))
        if (head_rms := _compute_rms(head) or 0) > max_rms:
            yield (
                f"{name} should start at zero, in the proxy model too, but its RMS is "
                f"{head_rms:.2g}: call torch.nn.init.zeros_ on it"
            )
    for name, embedding in list(widths.embeddings.items())[:1]:
        if hidden_rms and math.isclose(hidden_rms, _compute_rms(embedding) or 0, rel_tol=0.01):
            yield (
                f"hidden matrices must start at {ratio**-0.5:.3g} times the proxy model's "
                f"standard deviation, while embeddings keep theirs, but {hidden_name} and {name} "
                f"both have {hidden_rms:.2g}"
            )


def _is_scalable(group: Mapping[str, Any], key: str) -> bool:
    """Return whether `key` is `lr`, or has a tensor or a nonzero value in `group`."""
    value = group.get(key)
    return isinstance(value, Tensor) or key == "lr" or bool(value)


def _compute_rms(weight: Tensor) -> float | None:
    """Return the RMS of the local shard, or None if it has no data."""
    shard = sharding.get_local_tensor(weight).detach()
    if shard.is_meta or not shard.numel():
        return None
    return float(shard.float().square().mean().sqrt())
