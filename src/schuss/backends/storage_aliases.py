"""Tells whether a tensor shares its storage with any tensor other than those that schuss caches."""

import weakref
from functools import partial

from torch import Tensor

from schuss._torch_internals import count_storage_tensors

_cached_aliases: dict[int, dict[int, weakref.ref[Tensor]]] = {}
"""By the id of a storage, and then by the id of each live alias of it that schuss caches."""


def register_cached_alias(view: Tensor) -> Tensor:
    """Return an equivalent of `view` that `has_external_alias` ignores."""
    alias = view.data  # Unlike the view, it keeps no base tensor alive.
    storage_id = id(alias.untyped_storage())  # torch keeps that object as long as the storage.
    reference = weakref.ref(alias, partial(_unregister_alias, storage_id, id(alias)))
    _cached_aliases.setdefault(storage_id, {})[id(alias)] = reference
    return alias


def _unregister_alias(storage_id: int, alias_id: int, _: object) -> None:
    aliases = _cached_aliases.get(storage_id, {})
    aliases.pop(alias_id, None)
    if not aliases:
        _cached_aliases.pop(storage_id, None)


def has_external_alias(tensor: Tensor) -> bool:
    """Return whether another live tensor, such as `tensor.detach()`, uses the same storage."""
    storage = tensor.untyped_storage()
    return count_storage_tensors(storage) > 1 + len(_cached_aliases.get(id(storage), ()))
