"""The functions that a rule may use besides torch's. On real tensors, they run eagerly."""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from schuss.compiler.axis_mapping import OPAQUE
from schuss.compiler.graph import TraceError
from schuss.compiler.program import ExternCall
from schuss.compiler.tracing import TensorProxy, add_extern_call


def total(x: Tensor) -> Tensor:
    """Sum `x` over all elements of all weights that this rule updates in this step, on all ranks.

    This takes an extra pass over the weights, before any of them changes. The n-th call in a rule
    is the same sum for every weight, so no call may depend on a weight's shape or group.

    Args:
        x: The current weight's terms of the sum.

    >>> def rule(w, g, *, lr):  # normalized gradient descent
    ...     return schuss.Update(lr * g / schuss.total(g * g).sqrt())
    """
    proxy: object = x
    if not isinstance(proxy, TensorProxy):
        return x.sum()
    graph = proxy.graph
    if proxy.axes == OPAQUE:  # Kernels cannot read this shape, so torch reduces it to a scalar.
        example = proxy.get_example().sum(dtype=graph.dtype)
        proxy = add_extern_call(
            graph, ExternCall(Tensor.sum, (proxy,), {"dtype": example.dtype}), example, 0
        )
    name = f"total.{graph.total_counts['sum']}"
    return cast(Tensor, TensorProxy(graph, graph.add_global_reduction("sum", proxy.index, name)))


def call[Like: Tensor | tuple[Tensor, ...]](
    function: Callable[..., Like],
    *args: Any,
    like: Like,
    when: Tensor | bool = True,
    may_raise: bool = True,
) -> Like:
    """Return `function(*args)` in the steps where `when` is true, and `like` in the others.

    Args:
        function: It is not traced, so it may branch and loop. It must not modify its arguments,
            and returns new tensors with the shapes and dtypes of `like`.
        *args: The arguments. `function` receives tensors unsharded, and scalars as Python numbers.
        like: A tensor or a tuple of tensors, computed from the rule's arguments.
        when: A boolean scalar, such as `step % 10 == 1`.
        may_raise: By default, `function` runs for all weights before any of them changes, so its
            results for all weights are in memory at once. Pass False if it accepts any values,
            NaN included. The step then updates a chunk of weights at a time, in bounded memory.

    >>> def rule(w, g, inverse, *, step, lr):
    ...     inverse = schuss.call(torch.linalg.pinv, g @ g.T, like=inverse, when=step % 10 == 1)
    ...     return schuss.Update(lr * inverse @ g, inverse=inverse)
    """
    fallbacks: Any = like if isinstance(like, tuple) else (like,)
    condition: object = when
    if not any(isinstance(argument, TensorProxy) for argument in (*fallbacks, *args, when)):
        return function(*args) if when else like
    if isinstance(when, Tensor):
        raise TraceError(
            "schuss.call: `when` is a tensor from outside the rule, whose value would be frozen. "
            "For a new sample in each step, write when=torch.rand_like(lr) < 0.5"
        )
    if not all(isinstance(fallback, TensorProxy) for fallback in fallbacks):
        raise TraceError("schuss.call: `like` must be computed from the rule's arguments")
    if isinstance(condition, TensorProxy) and condition.axes:
        raise TraceError("schuss.call: `when` must be a boolean scalar, such as step % 10 == 1")
    if not isinstance(condition, TensorProxy) and not condition:
        return like

    graph = fallbacks[0].graph
    examples = tuple(fallback.get_example() for fallback in fallbacks)

    @wraps(function)
    def call_if_enabled(is_enabled: bool, fallback_values: Any, *operands: Any) -> Any:
        result = function(*operands) if is_enabled else fallback_values
        outputs = result if isinstance(result, tuple) else (result,)
        # `function` receives scalars as Python numbers, and may return them as such.
        return tuple(
            output if example.ndim else torch.as_tensor(output, dtype=example.dtype)
            for output, example in zip(outputs, examples, strict=True)
        )

    condition_args = (when, fallbacks) if isinstance(condition, TensorProxy) else (True, None)
    packed_call = ExternCall(
        call_if_enabled, (*condition_args, *args), opaque=True, may_raise=may_raise
    )
    packed = add_extern_call(graph, packed_call, examples)
    results = []
    for index, fallback in enumerate(fallbacks):
        get_item = ExternCall(operator.getitem, (packed, index), opaque=True, may_raise=False)
        results.append(add_extern_call(graph, get_item, examples[index], fallback.axes))
    return cast(Like, tuple(results) if isinstance(like, tuple) else results[0])
