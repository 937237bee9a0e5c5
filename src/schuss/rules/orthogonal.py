"""`orthogonalize`: views a tensor as matrices, and selects the coefficients of the iteration."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal, cast

import torch
from torch import Tensor

from schuss._linalg import check_newton_schulz_coefficients
from schuss.backends import newton_schulz
from schuss.backends.orthogonalization import MIN_EFFECTIVE_EPS, Orthogonalization
from schuss.compiler.axis_mapping import ALL_DIMS, FIRST_DIM, get_patch_shape
from schuss.compiler.program import Shape
from schuss.compiler.tracing import TensorProxy, add_batched_call
from schuss.rules.declaration import Rule, Update
from schuss.rules.functions import call
from schuss.rules.hyperparameters import parse_bool
from schuss.state.formats import FloatFormat

Number = Tensor | float
Triple = tuple[Number, Number, Number]

_SCALES: dict[str | None, Callable[[int, int], float]] = {
    None: lambda outputs, inputs: 1.0,
    "original": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
    "spectral_unclamped": lambda outputs, inputs: math.sqrt(outputs / inputs),
}
# Amsel et al., arXiv 2505.16932. Each polynomial divides its input by a safety margin of 1% for
# rounding errors, which the first applies twice.
_POLAR_EXPRESS = [
    (a / margin, b / margin**3, c / margin**5)
    for margin, a, b, c in [
        (1.01**2, 8.28721201814563, -23.595886519098837, 17.300387312530933),
        (1.01, 4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (1.01, 3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (1.01, 3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (1.01, 2.300652019954817, -1.6689039845747493, 0.4188073119525673),
        (1.0, 15 / 8, -10 / 8, 3 / 8),  # The classic quintic, which converges from here.
    ]
]

_LAYOUT_KEYS = ("flatten", "transposed")
_weight_layout: ContextVar[tuple[Tensor, dict[str, bool]] | None] = ContextVar(
    "weight_layout", default=None
)
"""While a matrix rule is traced: its weight, and the layout keys that the rule does not take."""


def add_layout_keys(rule: Rule) -> Rule:
    """Return `rule` with the group keys `flatten` and `transposed`, which `orthogonalize` reads."""
    keys = tuple(key for key in _LAYOUT_KEYS if key not in rule.parameter_names)
    if not keys:
        return rule

    def apply_rule(w: Tensor, g: Tensor, **arguments: Any) -> Update:
        token = _weight_layout.set((w, {key: arguments.pop(key) for key in keys}))
        try:
            return rule.function(w, g, **arguments)
        finally:
            _weight_layout.reset(token)

    return replace(
        rule,
        function=apply_rule,
        parameter_names=rule.parameter_names + keys,
        hyperparameter_names=rule.hyperparameter_names + keys,
        defaults={**rule.defaults, **dict.fromkeys(keys, False)},
        parsers={**dict.fromkeys(keys, parse_bool), **rule.parsers},
    )


def _resolve_layout_key(key: str, value: bool | None, x: Tensor) -> bool:
    """Return `value` if it is given, and otherwise the weight's `key` if `x` has its shape."""
    if value is not None or (context := _weight_layout.get()) is None:
        return bool(value)
    weight, layout = context
    return layout.get(key, False) and tuple(x.shape) == tuple(weight.shape)


def orthogonalize(
    x: Tensor,
    coefficients: Triple | Sequence[Triple] | Literal["polar_express"] = (3.4445, -4.775, 2.0315),
    steps: Number = 5,
    eps: Number = 1e-7,
    *,
    flatten: bool | None = None,
    transposed: bool | None = None,
    split: int | Sequence[int] | None = None,
    scale: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
) -> Tensor:
    """Move the singular values of `x` towards 1, by Muon's Newton-Schulz iteration.

    In a rule, weights of one shape are batched in chunks, and each is processed on a single rank.
    In a `MatrixOptimizer`'s rule, `flatten` and `transposed` default to the layout of the weight,
    if `x` has its shape. Elsewhere they default to False.

    Args:
        x: A matrix whose rows are the flattened `x[i]`. With three dimensions, a batch of matrices.
        coefficients: `(a, b, c)` of `X ← aX + b(XXᵀ)X + c(XXᵀ)²X`, or "polar_express", which
            converges faster, or a list with a triple for each iteration.
        steps: The number of iterations, unless `coefficients` is such a list.
        eps: If at least 1e-6, a lower bound on the norm by which each matrix is divided. With a
            smaller value, the result does not depend on the scale of `x`.
        flatten: Whether a tensor with three dimensions is also a single matrix.
        transposed: Whether the output features are the columns instead of the rows.
        split: The number of equal parts along the output features, or their sizes. Each part is
            orthogonalized separately.
        scale: A factor for a matrix of r outputs and c inputs. "original" is √max(1, r / c),
            "spectral_unclamped" √(r / c), and "match_rms_adamw" 0.2 · √max(r, c), which lets
            AdamW's `lr` and `weight_decay` carry over (arXiv 2502.16982).

    >>> values = torch.linalg.svdvals(schuss.orthogonalize(torch.randn(4, 32), "polar_express"))
    >>> bool((values - 1).abs().max() < 0.2)
    True
    """
    if scale not in _SCALES:
        raise ValueError(f"scale must be one of {list(_SCALES)}, not {scale!r}")
    flatten = _resolve_layout_key("flatten", flatten, x)
    transposed = _resolve_layout_key("transposed", transposed, x)
    function = _build_function(tuple(x.shape), flatten, transposed, split, scale)
    check_newton_schulz_coefficients("coefficients", coefficients)
    triples: Any = coefficients
    if isinstance(coefficients, str):
        triples = _POLAR_EXPRESS
    elif isinstance(coefficients[0], Sequence):
        steps = len(coefficients)
    else:
        triples = [coefficients]
    flat_coefficients = [number for a, b, c in triples for number in (a, b, c)]
    proxy: object = x
    if isinstance(proxy, TensorProxy) and proxy.axes == ALL_DIMS:
        return cast(Tensor, _trace_batched_call(proxy, function, steps, eps, flat_coefficients))
    arguments = (x, function, steps, eps, *flat_coefficients)
    return call(_orthogonalize, *arguments, like=x, may_raise=False)


def _build_function(
    shape: Shape,
    flatten: bool,
    transposed: bool,
    split: int | Sequence[int] | None,
    scale: str | None,
) -> Orthogonalization:
    """Validate the arguments of `orthogonalize` for a tensor of `shape`."""
    if len(shape) < 2:
        raise ValueError(f"orthogonalize needs a matrix, but x has the shape {shape}")
    is_stack = len(shape) == 3 and not flatten
    matrix_shape = (shape[1], shape[2]) if is_stack else (shape[0], math.prod(shape[1:]))
    output_count, input_count = matrix_shape[::-1] if transposed else matrix_shape
    if isinstance(split, Sequence):
        split_sizes = tuple(split)
    else:
        part_count = 1 if split is None else split
        split_sizes = (output_count // max(part_count, 1),) * part_count
    if sum(split_sizes) != output_count or (output_count and min(split_sizes) < 1):
        raise ValueError(f"split={split} does not divide {output_count} output features")
    return Orthogonalization(
        matrix_shape=matrix_shape,
        matrices_per_tensor=shape[0] if is_stack else 1,
        is_stack=is_stack,
        split_dim=int(transposed),
        split_sizes=split_sizes,
        scales=tuple(_SCALES[scale](size, max(input_count, 1)) for size in split_sizes),
        matmul_dtype=torch.float32,
        dtype=torch.float32,
    )


def _orthogonalize(x: Tensor, function: Orthogonalization, *scalars: float) -> Tensor:
    """Apply `function` to a copy of `x`, outside the step's workspace."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    matmul_dtype = newton_schulz.select_matmul_dtype(x.device, dtype)
    function = replace(function, dtype=dtype, matmul_dtype=matmul_dtype)
    result = x.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
    scratch_bytes = function.prepare(x.numel(), x.device, use_kernels=True)
    function(result, x.new_empty(scratch_bytes, dtype=torch.uint8), *scalars)
    return result.to(x.dtype)


def _trace_batched_call(
    x: TensorProxy,
    function: Orthogonalization,
    steps: Any,
    eps: Any,
    flat_coefficients: Sequence[Any],
) -> Any:
    """Trace the call so that kernels normalize and cast its operand, where they can."""
    graph = x.graph
    x = x.cast(graph.dtype)
    function = replace(function, dtype=graph.dtype, matmul_dtype=graph.matmul_dtype)
    can_normalize_in_kernels = graph.dtype == torch.float32 and len(function.split_sizes) == 1
    is_stack = function.matrices_per_tensor > 1
    if can_normalize_in_kernels and is_stack:
        is_large = math.prod(function.matrix_shape) > 1 and not get_patch_shape(graph.shape)
        can_normalize_in_kernels = is_large and graph.axis_mapping.try_register_axes(FIRST_DIM)
    if not can_normalize_in_kernels:
        # The product makes the result a kernel's value, which is all that other calls can read.
        return add_batched_call(function, x, steps, eps, *flat_coefficients) * 1.0

    function = replace(function, dtype=graph.matmul_dtype, is_normalized=True)
    operand_format = FloatFormat(graph.matmul_dtype)
    operand = operand_format.round_to_nearest(_normalize_in_kernels(x, eps, is_stack))
    result = add_batched_call(function, operand, steps, 0.0, *flat_coefficients)
    return operand_format.decode(result) * function.scales[0]


def _normalize_in_kernels(x: Any, eps: Any, is_stack: bool) -> Any:
    """Divide each matrix by its norm, as `Orthogonalization` does for other operands.

    The reciprocal of a norm can leave float32's range, so x is multiplied by its root twice.
    """
    kept_axes = FIRST_DIM if is_stack else 0
    root_of_norm = x.reduce("norm", kept_axes).sqrt()
    if is_stack:  # These norms are float32, and not float64.
        root_of_large_norm = (x * 2.0**-32).reduce("norm", kept_axes).sqrt() * 2.0**16
        root_of_norm = torch.where(root_of_norm < math.inf, root_of_norm, root_of_large_norm)
    eps = x.lift(eps)
    root_of_norm = root_of_norm.maximum(torch.where(eps < MIN_EFFECTIVE_EPS, 0.0, eps).sqrt())
    is_zero = x.abs().reduce("max", kept_axes) < torch.finfo(torch.float32).tiny
    factor = torch.where(is_zero, 0.0, 1 / root_of_norm)
    return x * factor * factor
