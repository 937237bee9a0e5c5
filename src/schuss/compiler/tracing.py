"""Tensor proxies that record the operations of a rule in a graph.

A proxy supports torch's operators, functions and methods. An operation that has a decomposition in
`operations` becomes primitive nodes. Any other becomes an extern call, which runs between kernels.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from schuss._signatures import get_signature
from schuss.compiler.axis_mapping import ALL_DIMS, KEEPDIM_SCALAR, OPAQUE
from schuss.compiler.decompositions import (
    FUNCTION_DECOMPOSITIONS,
    METHOD_DECOMPOSITIONS,
    Decomposition,
)
from schuss.compiler.graph import Graph
from schuss.compiler.graph import TraceError as TraceError
from schuss.compiler.node_proxy import NodeProxy
from schuss.compiler.program import Axes, BatchedFunction, ExternCall, Node
from schuss.compiler.random import RANDOM_DECOMPOSITIONS, SeededRandomMode, add_seed_argument

_TRACED_INDEX_MESSAGE = (
    "a rule cannot use a traced scalar as a count or an index, because its value may change "
    "between steps. List the hyperparameter in the class's `integers`, or use a constant or a shape"
)
_DYNAMIC_SHAPE_MESSAGE = (
    "a rule cannot select elements by their values, as g[g > 0] does, because the result has no "
    "fixed shape. Write torch.where(mask, g, 0), and for a mean (g * mask).sum() / mask.sum()"
)
_DYNAMIC_SHAPE_OPERATIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}

_INFALLIBLE_OPERATIONS = {
    *("matmul", "mm", "bmm", "einsum"),
    *("reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "t", "transpose", "permute"),
}
"""Like elementwise operations and reductions, these accept any values once their shapes fit."""

_get_cached_signature = cache(get_signature)


def _make_operator(
    function: Callable[..., Any],
    decomposition: Decomposition | None = None,
    *,
    reflected: bool = False,
) -> Any:
    """Return a special method that traces `function`, such as `__add__` for `operator.add`."""

    def trace_operator(self: TensorProxy, *others: object) -> Any:
        args = (*others, self) if reflected else (self, *others)
        return _dispatch_operation(self.graph, decomposition, function, args, {})

    return trace_operator


class TensorProxy(NodeProxy):
    """A proxy for a tensor or scalar whose contents are unknown until the step runs."""

    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected operators.

    def get_example(self) -> Any:
        """Return a tensor with this value's shape and dtype, for torch's shape inference."""
        if self.index in self.graph.examples:
            return self.graph.examples[self.index]
        if not self.axes:
            return torch.ones((), dtype=self.dtype, device="cpu")
        shape = [size if self.axes >> dim & 1 else 1 for dim, size in enumerate(self.graph.shape)]
        return torch.empty(shape, dtype=self.dtype, device="meta")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the rule sees."""
        # A scalar with dimensions is float64 in kernels, but must not promote an extern call.
        is_float = self.node.dtype.is_floating_point
        return self.graph.dtype if self.axes == KEEPDIM_SCALAR and is_float else self.node.dtype

    @property
    def shape(self) -> torch.Size:
        return self.graph.shape if self.axes == ALL_DIMS else self.get_example().shape

    @property
    def ndim(self) -> int:
        return len(self.shape) if self.axes in (0, OPAQUE) else self.graph.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    nelement = numel

    def __pos__(self) -> TensorProxy:
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[TensorProxy]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"tensors have no attribute {name!r}")
        if name in ("item", "tolist", "numpy"):
            self.__float__()
        if name in ("T", "mT"):
            return _trace_extern_call(self.graph, getattr, (self, name), {}, may_raise=False)
        method = getattr(Tensor, name)
        if not callable(method):
            raise TraceError(f"a rule cannot read .{name}; it may read .shape, .ndim and .dtype")
        return lambda *args, **kwargs: _dispatch_operation(
            self.graph, METHOD_DECOMPOSITIONS.get(name), method, (self, *args), kwargs
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.numel:
            return args[0].numel()
        graph = _find_proxies((args, kwargs))[0].graph
        decomposition = FUNCTION_DECOMPOSITIONS.get(function) or RANDOM_DECOMPOSITIONS.get(function)
        return _dispatch_operation(graph, decomposition, function, args, kwargs or {})

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a rule cannot branch on a traced value, which may change between steps. Write "
            "torch.where(condition, a, b), torch.maximum(a, b) or x.clamp(min=a), or pass a bool"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a rule cannot convert a traced value to a Python number. Instead of "
            "math.sqrt(x) or x.item(), write x ** 0.5, torch.exp(x) and so on"
        )

    def __index__(self) -> NoReturn:
        raise TraceError(_TRACED_INDEX_MESSAGE)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise TraceError("a rule must not assign to a tensor: write torch.where(mask, new, old)")

    __add__ = _make_operator(operator.add, METHOD_DECOMPOSITIONS["add"])
    __radd__ = _make_operator(operator.add, METHOD_DECOMPOSITIONS["add"], reflected=True)
    __sub__ = _make_operator(operator.sub, METHOD_DECOMPOSITIONS["sub"])
    __rsub__ = _make_operator(operator.sub, METHOD_DECOMPOSITIONS["sub"], reflected=True)
    __mul__ = _make_operator(operator.mul, METHOD_DECOMPOSITIONS["mul"])
    __rmul__ = _make_operator(operator.mul, METHOD_DECOMPOSITIONS["mul"], reflected=True)
    __truediv__ = _make_operator(operator.truediv, METHOD_DECOMPOSITIONS["div"])
    __rtruediv__ = _make_operator(operator.truediv, METHOD_DECOMPOSITIONS["div"], reflected=True)
    __pow__ = _make_operator(operator.pow, METHOD_DECOMPOSITIONS["pow"])
    __rpow__ = _make_operator(operator.pow, METHOD_DECOMPOSITIONS["pow"], reflected=True)
    __mod__ = _make_operator(operator.mod, METHOD_DECOMPOSITIONS["remainder"])
    __rmod__ = _make_operator(operator.mod, METHOD_DECOMPOSITIONS["remainder"], reflected=True)
    __floordiv__ = _make_operator(operator.floordiv)
    __rfloordiv__ = _make_operator(operator.floordiv, reflected=True)
    __and__ = _make_operator(operator.and_, METHOD_DECOMPOSITIONS["bitwise_and"])
    __rand__ = _make_operator(operator.and_, METHOD_DECOMPOSITIONS["bitwise_and"], reflected=True)
    __or__ = _make_operator(operator.or_, METHOD_DECOMPOSITIONS["bitwise_or"])
    __ror__ = _make_operator(operator.or_, METHOD_DECOMPOSITIONS["bitwise_or"], reflected=True)
    __xor__ = _make_operator(operator.xor, METHOD_DECOMPOSITIONS["bitwise_xor"])
    __rxor__ = _make_operator(operator.xor, METHOD_DECOMPOSITIONS["bitwise_xor"], reflected=True)
    __lt__ = _make_operator(operator.lt, METHOD_DECOMPOSITIONS["lt"])
    __le__ = _make_operator(operator.le, METHOD_DECOMPOSITIONS["le"])
    __gt__ = _make_operator(operator.gt, METHOD_DECOMPOSITIONS["gt"])
    __ge__ = _make_operator(operator.ge, METHOD_DECOMPOSITIONS["ge"])
    __eq__ = _make_operator(operator.eq, METHOD_DECOMPOSITIONS["eq"])
    __ne__ = _make_operator(operator.ne, METHOD_DECOMPOSITIONS["ne"])
    __neg__ = _make_operator(operator.neg, METHOD_DECOMPOSITIONS["neg"])
    __abs__ = _make_operator(operator.abs, METHOD_DECOMPOSITIONS["abs"])
    __invert__ = _make_operator(operator.invert, METHOD_DECOMPOSITIONS["bitwise_not"])
    __matmul__ = _make_operator(operator.matmul)
    __getitem__ = _make_operator(operator.getitem)

    def __lshift__(self, bits: int) -> Self:
        return self.apply("shl", self, bits)

    def __rshift__(self, bits: int) -> Self:
        return self.apply("shr", self, bits)


def _flatten_arguments(nested: Any) -> list[Any]:
    """Return the leaves of nested tuples, lists, dicts and slices."""
    leaves: list[Any] = []
    map_aggregate(nested, leaves.append)
    return leaves


def _find_proxies(nested: object) -> list[TensorProxy]:
    return [leaf for leaf in _flatten_arguments(nested) if isinstance(leaf, TensorProxy)]


def _replace_with_examples(nested: Any) -> Any:
    return map_aggregate(
        nested, lambda leaf: leaf.get_example() if isinstance(leaf, TensorProxy) else leaf
    )


def _dispatch_operation(
    graph: Graph,
    decomposition: Decomposition | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Trace `function` through `decomposition` if that applies, or else as an extern call."""
    name = function.__name__
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    if is_in_place or kwargs.get("out") is not None or kwargs.get("inplace"):
        raise TraceError(
            f"a rule must not change a tensor in place, as {name} does here. Compute a new "
            "tensor, and return new state in the Update"
        )
    leaves = _flatten_arguments((args, kwargs))
    if any(isinstance(leaf, Tensor) for leaf in leaves):
        raise TraceError(
            "a rule used a tensor that is not among its arguments, whose values would be frozen. "
            "Declare it as state, or create it from an argument, as torch.randn_like(g) does"
        )
    proxies = [leaf for leaf in leaves if isinstance(leaf, TensorProxy)]
    is_fusible = all(proxy.axes != OPAQUE for proxy in proxies)
    if decomposition and is_fusible and _accepts_arguments(decomposition, args, kwargs):
        result = decomposition(proxies[0].lift(args[0]), *args[1:], **kwargs)
        if result is not None:
            return result
    may_raise = decomposition is None and name not in _INFALLIBLE_OPERATIONS
    return _trace_extern_call(graph, function, args, kwargs, may_raise=may_raise)


def _accepts_arguments(
    decomposition: Decomposition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Return whether the arguments match the signature, and have types that kernels support."""
    signature = _get_cached_signature(decomposition)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    supported_types = (TensorProxy, numbers.Real, torch.dtype, type(None))
    arguments = [*args, *kwargs.values()]
    if "dim" in signature.parameters:  # It may be a sequence.
        arguments = arguments[:1] + _flatten_arguments(arguments[1:])
    return bool(args) and all(isinstance(argument, supported_types) for argument in arguments)


def _trace_extern_call(
    graph: Graph,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    may_raise: bool,
) -> Any:
    """Infer the result of `function` on meta tensors, and add it to `graph` as an extern call."""
    try:
        with SeededRandomMode(0) as random_mode:
            example = function(*_replace_with_examples(args), **_replace_with_examples(kwargs))
    except (TypeError, IndexError, RuntimeError) as error:
        if message := _explain_error(function, args, kwargs, error):
            raise TraceError(message) from error
        raise
    if not isinstance(example, Tensor | tuple):
        raise TraceError(
            f"a rule cannot use {function.__name__}, because it returns "
            f"{type(example).__name__} instead of a tensor. Move it into schuss.call"
        )
    if random_mode.has_sampled:
        unsigned_bits = graph.generate_random_bits(0)[0].cast(torch.float64) + 2**31
        seed = add_extern_call(graph, ExternCall(int, (unsigned_bits,), opaque=True), 0)
        call = ExternCall(add_seed_argument(function), (seed, *args), kwargs)
    else:
        call = ExternCall(function, args, kwargs, may_raise=may_raise)
    result = add_extern_call(graph, call, example)
    if isinstance(example, Tensor):
        return result
    items = [
        _trace_extern_call(graph, operator.getitem, (result, index), {}, may_raise=False)
        for index in range(len(example))
    ]
    return type(example)(items)


def _explain_error(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
) -> str | None:
    """Return a message with a remedy, if torch's `error` has a known cause in the rule."""
    operands = _find_proxies((args[1:], kwargs))
    is_indexing = function is operator.getitem
    is_mask_indexing = is_indexing and any(operand.dtype == torch.bool for operand in operands)
    is_unary_where = function is torch.where and not operands
    if is_mask_indexing or is_unary_where or function.__name__ in _DYNAMIC_SHAPE_OPERATIONS:
        return _DYNAMIC_SHAPE_MESSAGE
    has_scalar_operand = any(not operand.axes for operand in operands)
    if has_scalar_operand and (is_indexing or isinstance(error, TypeError)):
        return _TRACED_INDEX_MESSAGE
    return None


def add_extern_call(
    graph: Graph, call: ExternCall, example: object, axes: Axes | None = None
) -> TensorProxy:
    """Add an extern call to `graph`, and return a proxy for its result.

    Args:
        graph: The graph that is being traced.
        call: The function and its arguments, which may include proxies.
        example: An object like the result, such as a meta tensor.
        axes: The axes of the result. By default, kernels can read it only if it has the weight's
            shape and dtype.
    """
    dtype = example.dtype if isinstance(example, Tensor) else graph.dtype
    shape = example.shape if isinstance(example, Tensor) else None
    if axes is None:
        axes = ALL_DIMS if (shape, dtype) == (graph.shape, graph.dtype) else OPAQUE
    proxies = _find_proxies((call.args, dict(call.kwargs)))
    operands = tuple(_materialize_value(proxy) for proxy in proxies)
    name = f"call.{len(graph.calls)}"  # Unique, so that two random calls are never deduplicated.
    index = graph.add_node(Node("call", operands, dtype, axes, name))
    graph.calls[index] = call
    graph.examples[index] = example
    return TensorProxy(graph, index)


def add_batched_call(
    function: BatchedFunction, operand: TensorProxy, *scalars: TensorProxy | float
) -> TensorProxy:
    """Add a call that overwrites a private copy of `operand`, and return a proxy for the result."""
    graph = operand.graph
    call_name = f"call.{len(graph.calls)}"
    dtype = operand.node.dtype
    copy_index = graph.add_node(
        Node("spill", (operand.index,), dtype, ALL_DIMS, f"batch.{call_name}")
    )
    scalar_indices = (_materialize_value(proxy) for proxy in _find_proxies(scalars))
    index = graph.add_node(Node("call", (copy_index, *scalar_indices), dtype, ALL_DIMS, call_name))
    graph.calls[index] = ExternCall(
        function, (operand, *scalars), opaque=True, stacked=True, may_raise=False
    )
    return TensorProxy(graph, index)


def _materialize_value(value: TensorProxy) -> int:
    """Return the index of a node that holds `value` in memory, where an extern call can read it."""
    if value.node.op in ("const", "host_scalar", "load", "side", "call"):
        return value.index
    converted = value.cast(value.graph.get_compute_dtype(value.axes))
    return value.graph.add_node(Node("spill", (converted.index,), converted.node.dtype, value.axes))
