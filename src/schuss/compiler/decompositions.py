"""Decompositions of the fusible torch operations into the primitives that backends implement.

A decomposition takes torch's arguments, the first of them as a proxy. If it does not accept the
arguments, or returns None, the operation becomes an extern call.
"""

import math
from collections.abc import Callable, Sequence

import torch

from schuss.compiler.axis_mapping import ALL_DIMS
from schuss.compiler.node_proxy import NodeProxy
from schuss.compiler.program import Axes

type ProxyOrNumber = NodeProxy | float
type Decomposition = Callable[..., NodeProxy | None]
type _Dims = int | Sequence[int] | None


def _make_unary(op: str) -> Decomposition:
    return lambda x: x.apply(op, x)


def _make_binary(op: str, *, swapped: bool = False) -> Decomposition:
    return lambda x, other: x.apply(op, other, x) if swapped else x.apply(op, x, other)


def _make_logical(op: str) -> Decomposition:
    return lambda x, other: x.apply(op, _to_bool(x), _to_bool(x.lift(other)))


def _make_bitwise(op: str) -> Decomposition:
    """Fuse `op` on booleans and on the integers of storage formats. torch rejects floats."""

    def decompose(x: NodeProxy, other: ProxyOrNumber) -> NodeProxy | None:
        if _are_both_bool(x, other) or {torch.int32, torch.int16} & {x.dtype, x.lift(other).dtype}:
            return x.apply(op, x, other)
        return None

    return decompose


def _make_extremum(op: str, *, bool_op: str) -> Decomposition:
    return lambda x, other: x.apply(bool_op if _are_both_bool(x, other) else op, x, other)


def _are_both_bool(x: NodeProxy, other: ProxyOrNumber) -> bool:
    return {x.dtype, x.lift(other).dtype} == {torch.bool}


def _to_bool(x: NodeProxy) -> NodeProxy:
    return x if x.dtype == torch.bool else x != 0


def _to_float(x: NodeProxy) -> NodeProxy:
    return x.cast(x.graph.get_compute_dtype(x.axes))


def _promote_bool(x: NodeProxy) -> NodeProxy:
    return _to_float(x) if x.dtype == torch.bool else x


def _select(condition: NodeProxy, if_true: ProxyOrNumber, if_false: ProxyOrNumber) -> NodeProxy:
    return condition.apply("where", condition, if_true, if_false)


# The decompositions below have the names of their torch operations.


def _add(x: NodeProxy, other: ProxyOrNumber, *, alpha: ProxyOrNumber | None = None) -> NodeProxy:
    other = other if alpha is None else alpha * other
    return x.apply("or" if _are_both_bool(x, other) else "add", x, other)


def _sub(x: NodeProxy, other: ProxyOrNumber, *, alpha: ProxyOrNumber | None = None) -> NodeProxy:
    return x.apply("sub", x, other if alpha is None else alpha * other)


def _mul(x: NodeProxy, other: ProxyOrNumber) -> NodeProxy:
    return x.apply("and" if _are_both_bool(x, other) else "mul", x, other)


def _div(x: NodeProxy, other: ProxyOrNumber) -> NodeProxy:
    divisor = x.lift(other)
    # Multiplying by the reciprocal saves a division per element. It is not done for a reduction,
    # because x / x.max() must reach exactly 1, and the reciprocal of a tiny divisor overflows.
    if x.axes & ALL_DIMS and not x.graph.depends_on_elements(divisor.index):
        return x.apply("mul", x, x.apply("div", 1, divisor))
    return x.apply("div", x, divisor)


_CONSTANT_POWERS: dict[float, Callable[[NodeProxy], NodeProxy]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / x.apply("sqrt", x),
    0.5: lambda x: x.apply("sqrt", x),
    1: lambda x: x * 1.0,
    2: lambda x: _promote_bool(x) * x,
    3: lambda x: _promote_bool(x) * x * x,
}


def _pow(x: NodeProxy, exponent: ProxyOrNumber) -> NodeProxy:
    exponent_node = x.lift(exponent).node
    if exponent_node.op == "const" and exponent_node.constant in _CONSTANT_POWERS:
        return _CONSTANT_POWERS[exponent_node.constant](x)
    return x.apply("pow", x, exponent)


def _where(condition: NodeProxy, input: ProxyOrNumber, other: ProxyOrNumber) -> NodeProxy | None:
    return _select(condition, input, other) if condition.dtype == torch.bool else None


def _sign(x: NodeProxy) -> NodeProxy:
    # Unlike torch.sign, this propagates NaN, which would otherwise silently freeze a weight.
    return _select(x > 0, 1.0, _select(x < 0, -1.0, x))


def _clamp(
    x: NodeProxy, min: ProxyOrNumber | None = None, max: ProxyOrNumber | None = None
) -> NodeProxy:
    x = x if min is None else x.apply("maximum", x, min)
    return x if max is None else x.apply("minimum", x, max)


def _lerp(x: NodeProxy, end: ProxyOrNumber, weight: ProxyOrNumber) -> NodeProxy:
    # Like torch, start from the nearer endpoint, so that weights of 0 and 1 are exact.
    is_near_start = abs(x.lift(weight)) < 0.5
    endpoint = _select(is_near_start, x, end)
    return endpoint + _select(is_near_start, weight, weight - 1) * (end - x)


def _remainder(x: NodeProxy, other: ProxyOrNumber) -> NodeProxy:
    truncated = x.apply("fmod", x, other)
    has_wrong_sign = (truncated != 0) & ((truncated < 0) ^ (x.lift(other) < 0))
    return _select(has_wrong_sign, truncated + other, truncated)


# tanh and atan2 use only arithmetic, so they vectorize and give the same bits on every backend.


def _tanh(x: NodeProxy) -> NodeProxy:
    """Evaluate Lambert's continued fraction, as a ratio of polynomials that fit in float32."""
    x = _promote_bool(x)
    is_float32 = x.node.dtype == torch.float32
    saturation_point = 9.1 if is_float32 else 19.1  # Beyond it, tanh rounds to 1.
    term_count = 14 if is_float32 else 32
    x = _clamp(x, -saturation_point, saturation_point)
    square = x * x
    numerator: ProxyOrNumber = 1.0
    denominator: ProxyOrNumber = 1.0
    for n in range(2 * term_count - 1, 0, -2):
        next_denominator = denominator + square * (1 / (n * (n + 2))) * numerator
        numerator = denominator
        denominator = next_denominator
    return _clamp(x.apply("div", x * numerator, denominator), -1.0, 1.0)


def _atan2(y: NodeProxy, other: ProxyOrNumber) -> NodeProxy:
    """Reduce the angle to [-π/8, π/8] by symmetry, and evaluate the Taylor series there."""
    y = _promote_bool(y)
    x = _promote_bool(y.lift(other))
    smaller = y.apply("minimum", abs(y), abs(x))
    larger = y.apply("maximum", abs(y), abs(x))
    # Equal operands are a special case because 0 / 0 and inf / inf are NaN.
    ratio = _select(
        smaller == larger, _select(smaller == 0, 0.0, 1.0), y.apply("div", smaller, larger)
    )
    is_rotated = ratio > math.tan(math.pi / 8)
    tangent = _select(is_rotated, y.apply("div", ratio - 1, ratio + 1), ratio)
    series: ProxyOrNumber = 0.0
    for n in range(17 if tangent.node.dtype == torch.float32 else 41, 0, -2):
        series = 1 / n - tangent * tangent * series
    angle = _select(is_rotated, tangent * series + math.pi / 4, tangent * series)
    angle = _select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = _select(x + 1 / x < 0, math.pi - angle, angle)  # 1 / x has the sign of a signed zero.
    return _select(y + 1 / y < 0, -angle, angle)


def _resolve_kept_axes(x: NodeProxy, dim: _Dims, keepdim: bool) -> Axes | None:
    """Return the axes that remain after reducing `dim`, or None if kernels cannot reduce it."""
    if not keepdim:
        return 0 if dim is None else None
    ndim = x.ndim
    if dim is None:
        dim = range(ndim)
    dims = dim if isinstance(dim, Sequence) else [dim]
    if not all(type(index) is int and -ndim <= index < ndim for index in dims):
        return None
    reduced_dims = {index % ndim for index in dims}
    if not dims or len(reduced_dims) != len(dims):
        return None
    kept_dims = set(range(ndim)) - reduced_dims
    kept = x.graph.axis_mapping.get_axes(index for index in kept_dims if x.axes >> index & 1)
    return kept if x.graph.axis_mapping.try_register_axes(kept) else None


def _make_reduction(reduce: Callable[[NodeProxy, Axes], NodeProxy]) -> Decomposition:
    """Adapt `reduce(x, kept)` to torch's `dim` and `keepdim`."""

    def decompose(x: NodeProxy, dim: _Dims = None, keepdim: bool = False) -> NodeProxy | None:
        kept = _resolve_kept_axes(x, dim, keepdim)
        return None if kept is None else reduce(x, kept)

    return decompose


def _sum(x: NodeProxy, dim: _Dims = None, keepdim: bool = False) -> NodeProxy | None:
    if x.dtype == torch.bool and (dim is not None or keepdim):
        return None  # torch returns integers, which the rule may use as indices.
    kept = _resolve_kept_axes(x, dim, keepdim)
    return None if kept is None else x.reduce("sum", kept)


def _mean(x: NodeProxy, kept: Axes) -> NodeProxy:
    total = x.reduce("sum", kept)
    if x.axes & ALL_DIMS == kept & ALL_DIMS:  # Each result has a single input.
        return total
    return _div(total, x.count_reduced_elements(kept))


def _amax(x: NodeProxy, kept: Axes) -> NodeProxy:
    maximum = x.reduce("max", kept)
    return _to_bool(maximum) if x.dtype == torch.bool else maximum


def _amin(x: NodeProxy, kept: Axes) -> NodeProxy:
    return ~_amax(~x, kept) if x.dtype == torch.bool else -_amax(-x, kept)


_REDUCTION_BY_NORM_ORDER = {1: "sum", 2: "norm", math.inf: "max"}


def _vector_norm(
    x: NodeProxy, ord: ProxyOrNumber | None = 2, dim: _Dims = None, keepdim: bool = False
) -> NodeProxy | None:
    order_node = x.lift(2 if ord is None else ord).node
    if order_node.op != "const" or order_node.constant not in _REDUCTION_BY_NORM_ORDER:
        return None
    kind = _REDUCTION_BY_NORM_ORDER[order_node.constant]
    operand = x if kind == "norm" else abs(x)
    kept = _resolve_kept_axes(operand, dim, keepdim)
    return None if kept is None else operand.reduce(kind, kept)


def _to(x: NodeProxy, dtype: torch.dtype) -> NodeProxy | None:
    return _to_float(x) if dtype == x.graph.dtype else None


def _full_like(x: NodeProxy, fill_value: ProxyOrNumber) -> NodeProxy | None:
    if not x.dtype.is_floating_point:
        return None
    value = x.lift(fill_value) * 1.0
    axes = x.graph.axis_mapping.broadcast_axes(x.axes, value.axes)
    return value.cast(x.graph.get_compute_dtype(axes)).broadcast(axes)


def _masked_fill(x: NodeProxy, mask: NodeProxy, value: ProxyOrNumber) -> NodeProxy | None:
    return None if x.dtype == torch.bool else _where(mask, value, x)


METHOD_DECOMPOSITIONS: dict[str, Decomposition] = {
    **{op: _make_unary(op) for op in ("neg", "abs", "sqrt", "exp", "log")},
    **{op: _make_binary(op) for op in ("lt", "le", "eq", "ne")},
    **{f"bitwise_{op}": _make_bitwise(op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": _make_logical(op) for op in ("and", "or", "xor")},
    "logical_not": lambda x: x.apply("xor", _to_bool(x), True),
    "bitwise_not": lambda x: x.apply("xor", x, True) if x.dtype == torch.bool else None,
    "minimum": _make_extremum("minimum", bool_op="and"),
    "maximum": _make_extremum("maximum", bool_op="or"),
    "gt": _make_binary("lt", swapped=True),
    "ge": _make_binary("le", swapped=True),
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "pow": _pow,
    "remainder": _remainder,
    "tanh": _tanh,
    "atan2": _atan2,
    "square": _CONSTANT_POWERS[2],
    "rsqrt": _CONSTANT_POWERS[-0.5],
    "reciprocal": _CONSTANT_POWERS[-1],
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 / tensor2,
    "lerp": _lerp,
    "sign": _sign,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "where": lambda x, condition, other: _where(condition, x, other),
    "masked_fill": _masked_fill,
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < math.inf,
    "clone": lambda x: x,
    "detach": lambda x: x,
    "float": _to_float,
    "to": _to,
    "full_like": _full_like,
    "zeros_like": lambda x: _full_like(x, 0),
    "ones_like": lambda x: _full_like(x, 1),
    "sum": _sum,
    "mean": _make_reduction(_mean),
    "amax": _make_reduction(_amax),
    "amin": _make_reduction(_amin),
    "max": lambda x: _amax(x, 0),
    "min": lambda x: _amin(x, 0),
    "norm": lambda x, p=2, dim=None, keepdim=False: _vector_norm(x, p, dim, keepdim),
}
"""The decompositions, by the name of the tensor method."""

FUNCTION_DECOMPOSITIONS: dict[Callable[..., object], Decomposition] = {
    **{
        getattr(torch, name): METHOD_DECOMPOSITIONS[name]
        for name in METHOD_DECOMPOSITIONS
        if callable(getattr(torch, name, None))
    },
    torch.where: _where,
    torch.linalg.vector_norm: _vector_norm,
}
"""The decompositions, by the function in `torch`."""
