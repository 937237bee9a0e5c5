"""Muon."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from torch import Tensor, nn

from schuss._linalg import check_newton_schulz_coefficients
from schuss._warnings import emit_warning
from schuss.groups import find_fused_projections
from schuss.language import Options, Params, State, Update, orthogonalize, register
from schuss.optimizers.matrix import MatrixOptimizer

Triple = tuple[float, float, float]
Coefficients = Triple | Sequence[Triple] | Literal["polar_express"]
Scale = Literal["original", "match_rms_adamw", "spectral_unclamped"]
Split = int | Sequence[int] | None
_DEFAULT_NS_STEPS = 5


def get_output_dim(ndim: int, flatten: bool | None, transposed: bool) -> int:
    """Return the dimension that indexes the outputs. A stack of matrices is indexed by 0."""
    return (ndim == 3 and not flatten) + transposed


def _validate_matrix_shape(
    shape: tuple[int, ...], flatten: bool | None, transposed: bool, split: Any
) -> tuple[int, ...]:
    """Return `shape` if Muon can treat it as matrices with these settings, or raise."""
    if len(shape) < 2:
        raise ValueError(
            f"Muon is for matrices, but the shape is {shape}. Put the parameter in a group with "
            "adamw=True"
        )
    if flatten is None and len(shape) == 3 and (shape[2] < shape[0] or 1 in shape[:2]):
        raise ValueError(
            f"a weight of shape {shape} may be a Conv1d's weight or a stack of matrices. Add "
            "model=, or give its group flatten=True for a Conv1d and flatten=False for a stack"
        )
    if split == "auto":
        raise ValueError("split='auto' needs the module: add model=, or pass a count or sizes")
    dim = get_output_dim(len(shape), flatten, transposed)
    output_count = math.prod(shape[dim:]) if transposed else shape[dim]
    remainder = (
        output_count - sum(split) if isinstance(split, tuple) else output_count % (split or 1)
    )
    if remainder:
        raise ValueError(
            f"the weight has {output_count} outputs, which split={split} does not divide"
        )
    return shape


@register
class Muon(MatrixOptimizer):
    """Momentum, orthogonalized by Newton-Schulz iteration, as `torch.optim.Muon`.

        m ← momentum · m + (1 − momentum) · g
        O ≈ the orthogonal matrix nearest to m, or with nesterov to lerp(g, m, momentum)
        w ← w · (1 − lr · weight_decay) − lr · scale · O

    From Jordan et al., kellerjordan.github.io/posts/muon. `schuss.orthogonalize` computes O.

    A convolution's weight is flattened to one row for each output channel. A 3-D tensor is a batch
    of matrices, such as the experts of an MoE layer, unless its group has `flatten=True`, as a
    Conv1d needs. The group key `transposed=True` marks weights of shape (in, out). If `params` is
    a module, Muon sets both keys, and updates the embeddings, the output head and all vectors with
    AdamW. See `schuss.MatrixOptimizer`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        lr: The learning rate.
        weight_decay: The coefficient of decoupled weight decay.
        momentum: The momentum factor: the decay rate of the gradient's EMA.
        nesterov: Use Nesterov momentum.
        ns_coefficients: The coefficients (a, b, c) of the Newton-Schulz iteration, a list with one
            triple for each iteration, or "polar_express", which converges faster.
        eps: The lower bound of the norm by which the momentum is divided before the iteration.
            Values below 1e-6 have no effect.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: Selects `scale`, the factor on the learning rate of a matrix with r output and
            c input features: √max(1, r / c) for None or "original", √(r / c) for
            "spectral_unclamped", and 0.2 · √max(r, c) for "match_rms_adamw", with which AdamW's
            learning rate and weight decay carry over.
        split: Orthogonalize the parts of a fused weight, such as a QKV projection, separately. Pass
            the number of equal parts along the output features, a list of their sizes, or "auto",
            which finds the fused projections of a module.
        adamw_lr: The initial learning rate of the parameters that use AdamW. A scheduler scales it
            in proportion to `lr`. None means `lr / 8`, or `lr` with "match_rms_adamw".
        adamw_betas: The `betas` of the parameters that use AdamW.
        adamw_eps: The `eps` of the parameters that use AdamW.
        **options: The options that all optimizers share. See `schuss.Options`.

    >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    >>> optimizer = schuss.Muon(model, lr=0.02)
    """

    states = {"momentum_buffer": State(shape=_validate_matrix_shape, min_bits=16, former_bits=4)}
    limits = {
        "ns_steps": "[0, 100)",
        "eps": "(0, inf)",
        "adjust_lr_fn": {"original", "match_rms_adamw", "spectral_unclamped", None},
    }

    @staticmethod
    def rule(
        w: Tensor,
        g: Tensor,
        momentum_buffer: Tensor,
        *,
        lr: Tensor,
        weight_decay: Tensor,
        momentum: Tensor,
        nesterov: bool,
        ns_coefficients: Any,
        eps: Tensor,
        ns_steps: Tensor,
        adjust_lr_fn: Scale | None,
        flatten: bool | None,
        transposed: bool = False,
        split: Split = None,
    ) -> Update:
        m = momentum_buffer.lerp(g, 1 - momentum)
        direction = orthogonalize(
            g.lerp(m, momentum) if nesterov else m,
            ns_coefficients,
            ns_steps,
            eps,
            flatten=bool(flatten),
            transposed=transposed,
            split=split,
            scale=adjust_lr_fn or "original",
        )
        return Update(lr * direction, decay=lr * weight_decay, momentum_buffer=m)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = _DEFAULT_NS_STEPS,
        adjust_lr_fn: Scale | None = None,
        *,
        split: Split | Literal["auto"] = None,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, dict(locals(), flatten=None), **options)

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        check_newton_schulz_coefficients("ns_coefficients", group["ns_coefficients"])
        _check_iteration_count(group["ns_coefficients"], group["ns_steps"])
        if group["flatten"] not in (None, False, True):
            raise ValueError(f"flatten must be True or False, but is {group['flatten']!r}")
        split = group["split"]
        sizes = split if isinstance(split, tuple) else (split,)
        are_valid_sizes = sizes and all(
            type(size) is float and size >= 1 and size.is_integer() for size in sizes
        )
        if not (are_valid_sizes or split in (None, "auto")):
            raise ValueError(f"split must be a count, a list of sizes or 'auto', not {split!r}")

    @staticmethod
    def keys_for(
        model: nn.Module, group: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> dict[Tensor, dict[str, Any]]:
        """Return the `flatten`, `transposed` and `split` that each weight's module implies."""
        keys_by_param = MatrixOptimizer.keys_for(model, group, defaults)
        if {**defaults, **group}.get("split") == "auto":
            split_sizes = find_fused_projections(model)
            if not split_sizes:
                emit_warning(
                    "schuss: split='auto' finds no fused projection with a known layout, so "
                    "nothing is split. To split a weight, pass overrides={name: {'split': sizes}}"
                )
            for param, keys in keys_by_param.items():
                keys["split"] = split_sizes.get(param)
        return keys_by_param

    @staticmethod
    def adamw_ratio(group: Mapping[str, Any]) -> float:
        return 1.0 if group["adjust_lr_fn"] == "match_rms_adamw" else 1 / 8

    @staticmethod
    def width_factors(group: Mapping[str, Any], outputs: float, inputs: float) -> dict[str, float]:
        """Return the factor on `lr` that scales the spectral norm by √(outputs / inputs)."""
        scale_growth = {
            "spectral_unclamped": math.sqrt(outputs / inputs),
            "match_rms_adamw": math.sqrt(max(outputs, inputs)),
        }.get(group["adjust_lr_fn"], math.sqrt(max(1, outputs / inputs)))
        return {"lr": math.sqrt(outputs / inputs) / scale_growth}

    def export(self) -> dict[str, Any]:
        if self.algorithm == "Muon":
            for index, group in enumerate(self.param_groups):
                if group.get("algorithm") is None and (feature := _find_unsupported_feature(group)):
                    raise ValueError(f"group {index} has {feature}, which torch.optim.Muon lacks")
        return super().export()


def _find_unsupported_feature(group: Mapping[str, Any]) -> str:
    """Describe what `torch.optim.Muon` cannot do for `group`, or return ""."""
    if any(param.ndim != 2 for param in group["params"]):
        return "a weight of more than two dimensions"
    is_one_triple = not isinstance(group["ns_coefficients"][0], Sequence)
    return "" if is_one_triple else "ns_coefficients for each iteration"


def _check_iteration_count(coefficients: Any, ns_steps: float) -> None:
    """Raise if `ns_steps` is fractional, or contradicts a list of valid `coefficients`."""
    if ns_steps % 1 > 0:
        raise ValueError(f"ns_steps must be a whole number, but is {ns_steps}")
    is_list = isinstance(coefficients[0], tuple)
    if is_list and ns_steps not in (_DEFAULT_NS_STEPS, len(coefficients)):
        raise ValueError(
            f"ns_coefficients has {len(coefficients)} iterations, but ns_steps is {ns_steps:g}"
        )
