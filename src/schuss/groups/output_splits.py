"""Find the parts into which a module's ``forward`` divides the output of a fused projection.

A name such as ``qkv`` does not determine the layout: the parts may be contiguous, or interleaved by
head or by row. This module follows the projection's output through the source of ``forward`` to the
operations that divide it. It never runs that code, and any use that it does not recognize makes the
layout unknown.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from schuss.groups.forward_source import parse_forward_methods, parse_method
from schuss.groups.names import make_word_set, split_words

_FUSED = object()
"""The abstract value of the fused weight, and of its undivided output. None is an unknown value."""

_ORDER_PRESERVING_WORDS = make_word_set(
    "linear bmm matmul conv act activation silu gelu norm dropout mask clamp "
    "transpose permute contiguous squeeze unsqueeze clone to type float"
)
"""Words in the names of functions that keep the output features in one dimension, in order."""

_METADATA_WORDS = make_word_set("size dim numel new like isinstance hasattr len")
_HEAD_WORDS = make_word_set("h nh head heads group groups")
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}

type _Scope = dict[str, Any]


def find_output_split(
    module: nn.Module, name: str, out_features: int, in_features: int
) -> tuple[int, ...] | None:
    """Return the sizes of the contiguous parts of `module.<name>`'s output, or None if unknown."""
    tracer = _SplitTracer(module, name, out_features, in_features)
    for method in parse_forward_methods(module):
        tracer.trace_method(method, [], {})
    splits = tracer.splits
    if tracer.slice_bounds:
        bounds = sorted({0, *tracer.slice_bounds, out_features})
        splits.add(tuple(stop - start for start, stop in pairwise(bounds)))
    if len(splits) != 1:
        return None
    (sizes,) = splits
    is_partition = sizes and len(sizes) > 1 and min(sizes) > 0 and sum(sizes) == out_features
    return sizes if is_partition else None


class _SplitTracer:
    """An abstract interpreter whose values are `_FUSED`, integers, tuples and None.

    Attributes:
        splits: The sizes at each operation that divides the output, or None for an unknown use.
        slice_bounds: The bounds of all slices of the form ``output[..., start:stop]``.
    """

    def __init__(self, module: nn.Module, name: str, out_features: int, in_features: int) -> None:
        self.splits: set[tuple[int, ...] | None] = set()
        self.slice_bounds: set[int] = set()
        self._module = module
        self._name = name
        self._out_features = out_features
        self._in_features = in_features
        self._active_methods: set[ast.FunctionDef] = set()

    def trace_method(self, method: ast.FunctionDef, args: Sequence[Any], kwargs: _Scope) -> Any:
        """Interpret `method`, and return `_FUSED` if it may return the undivided output."""
        if method in self._active_methods:
            return None
        names = [argument.arg for argument in method.args.args if argument.arg != "self"]
        scope = dict(zip(names, args, strict=False)) | kwargs
        self._active_methods.add(method)
        self._trace_block(method.body, scope)
        self._active_methods.remove(method)
        return scope.get("return")

    def _trace_block(self, statements: Sequence[ast.stmt], scope: _Scope) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=value):
                    result = self._evaluate_node(value, scope)
                    for target in targets:
                        self._assign_target(target, result, scope)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign_target(target, self._evaluate_node(value, scope), scope)
                case ast.AugAssign(target=target, op=op, value=value):
                    self._assign_target(
                        target, self._evaluate_node(ast.BinOp(target, op, value), scope), scope
                    )
                case ast.Return(value=ast.expr() as value):
                    if _contains_fused(self._evaluate_node(value, scope)):
                        scope["return"] = _FUSED
                case ast.Expr(value=value):
                    self._evaluate_node(value, scope)
                case ast.If(body=body, orelse=orelse):
                    else_scope = dict(scope)
                    self._trace_block(body, scope)
                    self._trace_block(orelse, else_scope)
                    for name in scope.keys() & else_scope.keys():
                        scope[name] = _merge_values(scope[name], else_scope[name])
                    scope |= {name: else_scope[name] for name in else_scope.keys() - scope.keys()}
                case _:
                    self._trace_block(getattr(statement, "body", ()), scope)

    def _assign_target(self, target: ast.expr, value: Any, scope: _Scope) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif isinstance(target, ast.Tuple):
            is_aligned = isinstance(value, tuple) and len(value) == len(target.elts)
            for index, element in enumerate(target.elts):
                self._assign_target(element, value[index] if is_aligned else None, scope)

    def _evaluate_node(self, node: ast.expr, scope: _Scope) -> Any:
        match node:
            case ast.Constant(value=int() as value):
                return value
            case ast.Name(id=name):
                return scope.get(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name == self._name:
                return _FUSED
            case ast.Attribute(value=owner, attr=name):
                if self._evaluate_node(owner, scope) is _FUSED:
                    return _FUSED if name in ("weight", "T", "mT") else None
                return self._read_size_attribute(node)
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                return tuple(self._evaluate_node(element, scope) for element in elements)
            case ast.BinOp(left=left, op=op, right=right):
                return _apply_operator(
                    op, self._evaluate_node(left, scope), self._evaluate_node(right, scope)
                )
            case ast.IfExp(body=body, orelse=orelse):
                return _merge_values(
                    self._evaluate_node(body, scope), self._evaluate_node(orelse, scope)
                )
            case ast.Subscript(value=value, slice=index):
                is_fused = self._evaluate_node(value, scope) is _FUSED
                return self._trace_subscript(index, scope) if is_fused else None
            case ast.Call():
                return self._trace_call(node, scope)
        return None

    def _read_size_attribute(self, node: ast.Attribute) -> Any:
        """Return the value of ``self.a.b`` if it is an integer or a list of integers."""
        root, *path = ast.unparse(node).split(".")
        value: Any = self._module if root == "self" else None
        for name in path:
            value = getattr(value, name, None)
        if isinstance(value, list | tuple) and all(isinstance(size, int) for size in value):
            return tuple(value)
        return value if isinstance(value, int) else None

    def _trace_subscript(self, index: ast.expr, scope: _Scope) -> Any:
        indices = index.elts if isinstance(index, ast.Tuple) else [index]
        if any(isinstance(item, ast.Slice) and item.step for item in indices):
            self.splits.add(None)
            return None
        match indices:
            case [ast.Constant(value=first), ast.Slice(lower=start, upper=stop)] if first is ...:
                for bound in (self._evaluate_node(node, scope) for node in (start, stop) if node):
                    if isinstance(bound, int):
                        self.slice_bounds.add(bound)
                    else:
                        self.splits.add(None)
                return None
        return _FUSED  # The index selects an expert or a range of tokens.

    def _trace_call(self, call: ast.Call, scope: _Scope) -> Any:
        args = [self._evaluate_node(argument, scope) for argument in call.args]
        kwargs = {item.arg or "": self._evaluate_node(item.value, scope) for item in call.keywords}
        name = ""
        receiver = None
        match call.func:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                if name == self._name:
                    return _FUSED
                if method := parse_method(inspect.getattr_static(type(self._module), name, None)):
                    return self.trace_method(method, args, kwargs)
            case ast.Attribute(value=owner, attr=name):
                receiver = self._evaluate_node(owner, scope)
            case ast.Name(id=name):
                pass
        words = split_words(name)
        if not _contains_fused((receiver, *args, *kwargs.values())) or words & _METADATA_WORDS:
            return None
        if words & _ORDER_PRESERVING_WORDS and not words & _HEAD_WORDS:
            return _FUSED

        first_index = 0 if receiver is _FUSED else 1  # `torch.chunk(x, 2)` is `x.chunk(2)`.
        sizes = None
        if name == "chunk":
            sizes = self._divide_equally(kwargs.get("chunks", [*args, None, None][first_index]))
        elif name == "split":
            sizes = self._resolve_split([*args, None, None][first_index])
        elif name in ("view", "reshape", "unflatten"):
            shape = call.args[first_index + (name == "unflatten") :]
            sizes = self._divide_equally(_find_part_count(shape))
        self.splits.add(sizes)
        return None

    def _divide_equally(self, part_count: Any) -> tuple[int, ...] | None:
        if not isinstance(part_count, int) or part_count < 1:
            return None
        return (self._out_features // part_count,) * part_count

    def _resolve_split(self, sizes: Any) -> tuple[int, ...] | None:
        """Return the sizes of ``output.split(sizes)``."""
        if isinstance(sizes, tuple):
            return sizes if all(isinstance(size, int) for size in sizes) else None
        # An unknown scalar comes from the input's shape, as in `self.qkv(x).split(x.size(-1), 2)`.
        size = sizes or self._in_features
        return (size,) * (self._out_features // size)


def _find_part_count(shape: Sequence[ast.expr]) -> int | None:
    """Return the 3 of ``(batch, tokens, 3, heads, head_dim)``, or None if heads come before it."""
    if len(shape) == 1 and isinstance(shape[0], ast.Tuple | ast.List):
        shape = shape[0].elts
    sizes = [ast.unparse(size) for size in shape]
    for index, size in enumerate(sizes):
        if split_words(size) & _HEAD_WORDS - {"h"}:  # A leading `H` is an image's height.
            return None
        if size in ("2", "3"):
            trailing_count = len(sizes) - index - 1
            # In `(batch, tokens, n, 3, head_dim)`, the heads precede it under any name.
            has_only_batch_sizes = index <= 1 or (
                index == 2 and sizes[1] != "-1" and not isinstance(shape[0], ast.Starred)
            )
            is_outermost = trailing_count >= 2 or (trailing_count == 1 and has_only_batch_sizes)
            return int(size) if is_outermost else None
    return None


def _apply_operator(op: ast.operator, left: Any, right: Any) -> Any:
    if left is _FUSED or right is _FUSED:
        return _FUSED
    try:
        return _OPERATORS[type(op)](left, right)
    except (KeyError, TypeError, ZeroDivisionError):
        return None


def _merge_values(first: Any, second: Any) -> Any:
    """Return the value of a variable after two branches."""
    if first is _FUSED or second is _FUSED:
        return _FUSED
    return first if first == second else None


def _contains_fused(value: Any) -> bool:
    return value is _FUSED or (isinstance(value, tuple) and any(map(_contains_fused, value)))
