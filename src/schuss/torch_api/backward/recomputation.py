"""Keeps backward from computing a gradient with a weight that is already updated.

A weight's gradient is complete only after every node that depends on it has run. So a value that
is recomputed from an updated weight is harmless for as long as autograd tracks it. Once it is
detached, autograd no longer orders its uses, and it must not be combined with a tensor that
requires a gradient. Nor does autograd order the reads of a hook or a custom `backward` method.

Updated weights, and the values that are recomputed from them, are called stale. Until the end of
the backward pass, each is an instance of a subclass that checks the operations on it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from schuss._torch_internals import (
    NO_TORCH_FUNCTION,
    disable_torch_function,
    get_graph_task_id,
    get_local_tensors,
    is_recomputing,
)

_METADATA_FUNCTIONS = frozenset(
    {"dtype", "device", "layout", "shape", "size", "ndim", "dim", "numel", "__len__", "stride"}
    | {"requires_grad", "grad_fn", "is_contiguous", "is_floating_point", "is_cuda", "is_nested"}
    | {"grad"}
)

_allows_stale_reads = ContextVar("allows_stale_reads", default=False)


class _Stale:
    """A mixin for the class of a stale tensor."""

    __slots__ = ()
    original_class: ClassVar[type[Tensor]]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with disable_torch_function():
            if get_graph_task_id() < 0:  # A recomputed value has outlived the backward pass.
                unmark_stale(args)
            elif not (_allows_stale_reads.get() or _reads_metadata(function)):
                # Backward disables grad mode, so code that enables it is recomputing too.
                if torch.is_grad_enabled() or is_recomputing():
                    return _call_in_recomputation(function, args, kwargs)
                return _call_in_backward(function, args, kwargs)
            return function(*args, **kwargs)


@cache
def _create_stale_class(original_class: type[Tensor]) -> type[Tensor]:
    namespace = {"original_class": original_class}
    return type(f"Stale{original_class.__name__}", (_Stale, original_class), namespace)


def mark_stale(tensors: Iterable[Tensor]) -> None:
    """Check later operations on `tensors`, unless their class defines `__torch_function__`."""
    for tensor in _include_shards(tensors):
        tensor_class: Any = type(tensor)
        if tensor_class is Tensor or tensor_class.__torch_function__ is NO_TORCH_FUNCTION:
            tensor.__class__ = _create_stale_class(tensor_class)


def unmark_stale(values: Iterable[Any]) -> None:
    """Restore the class of each stale tensor among `values`."""
    for value in _include_shards(values):
        if isinstance(value, _Stale):
            value.__class__ = value.original_class  # type: ignore[assignment]


@contextmanager
def allow_stale_reads() -> Iterator[None]:
    """Suspend the checks in this thread, for the optimizer's own operations."""
    token = _allows_stale_reads.set(True)
    try:
        yield
    finally:
        _allows_stale_reads.reset(token)


def _include_shards(values: Iterable[Any]) -> list[Any]:
    """Add each DTensor's local shard, which `to_local()` reads without `__torch_function__`."""
    items = list(values)
    return items + get_local_tensors(items)


def _reads_metadata(function: Any) -> bool:
    descriptor = getattr(function, "__self__", None)  # if `function` is an attribute's getter
    names = {getattr(function, "__name__", ""), getattr(descriptor, "__name__", "")}
    return not names.isdisjoint(_METADATA_FUNCTIONS)


def _call_in_recomputation(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` and mark its outputs stale, or raise if a gradient could depend on them."""
    inputs = list(_iterate_tensors([*args, *kwargs.values()]))
    is_detached = any(isinstance(tensor, _Stale) and not tensor.requires_grad for tensor in inputs)
    if is_detached and any(tensor.requires_grad for tensor in inputs):
        _raise_stale_use()  # Before the call, since the recomputation may stop within it.
    result = function(*args, **kwargs)
    outputs = list(_iterate_tensors([result]))
    if not outputs:  # The result is a number, or was written into another tensor.
        _raise_stale_use()
    for output in outputs:
        if is_detached and output.requires_grad:
            _raise_stale_use()
        if isinstance(output, _Stale):
            continue
        is_written_buffer = not output.requires_grad and any(output is tensor for tensor in inputs)
        if type(output) is not Tensor or is_written_buffer:
            _raise_stale_use()  # Its later uses cannot be tracked.
        mark_stale([output])
    return result


def _call_in_backward(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` and mark its outputs stale, or raise if an input could be a gradient."""
    inputs = _iterate_tensors([*args, *kwargs.values()])
    if not all(isinstance(tensor, _Stale) for tensor in inputs):
        raise RuntimeError(
            "a hook or a custom backward method computes with a weight that backward_and_step has "
            "already updated. Give it a clone of the weight from before backward, or call "
            "backward() and step() separately"
        )
    result = function(*args, **kwargs)
    mark_stale(_iterate_tensors([result]))
    return result


def _iterate_tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _iterate_tensors(value)


def _raise_stale_use() -> NoReturn:
    raise RuntimeError(
        "activation checkpointing is recomputing with a weight that backward_and_step has "
        "already updated, because that use of it was detached. Pass it to the checkpointed "
        "function as a clone, or call backward() and step() separately"
    )
