"""Analyzes a module once for all groups that an optimizer's constructor adds.

A user may change the module afterwards, so no result outlives the constructor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

from torch import nn

# Maps (analysis, id(module)) to the module, which keeps its id reserved, and the result.
_active_cache = ContextVar[dict[tuple[object, int], tuple[nn.Module, Any]]]("analysis_cache")


@contextmanager
def enable_analysis_cache() -> Iterator[None]:
    """Cache the results of `cache_analysis` functions in a block that changes no module."""
    token = _active_cache.set({})
    try:
        yield
    finally:
        _active_cache.reset(token)


def cache_analysis[T](analyze: Callable[[nn.Module], T]) -> Callable[[nn.Module], T]:
    """Cache `analyze` inside `enable_analysis_cache`. Callers must not modify its result."""

    @wraps(analyze)
    def get_result(module: nn.Module) -> T:
        results = _active_cache.get({})
        key = analyze, id(module)
        if key not in results:
            results[key] = module, analyze(module)
        return cast(T, results[key][1])

    return get_result
