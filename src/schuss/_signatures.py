"""Signature inspection that tolerates annotations which cannot be evaluated."""

import inspect
import sys
from collections.abc import Callable

if sys.version_info >= (3, 14):
    from annotationlib import Format


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of a function or class, with undefined names as forward references.

    Use this in place of `inspect.signature`, which evaluates deferred annotations and so raises
    `NameError` for a name that is imported only under `TYPE_CHECKING`.
    """
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
