"""Locks that `fork()` waits for, so that a child inherits no partial step and no held lock."""

from __future__ import annotations

import os
import threading
from weakref import WeakSet

_INITIAL_TIMEOUT_SECONDS = 0.05

_registered_locks: WeakSet[threading.RLock] = WeakSet()
_registry_lock = threading.RLock()
_fork_state = threading.local()


def create_lock() -> threading.RLock:
    """Create a reentrant lock that is acquired before every `fork()`."""
    lock = threading.RLock()
    with _registry_lock:
        _registered_locks.add(lock)
    return lock


def _acquire_all_locks() -> None:
    """Acquire every registered lock before `fork()`.

    Another thread may acquire them in a different order. To avoid a deadlock, a timeout releases
    all locks and retries, starting with the contended one.
    """
    contended_locks: list[threading.RLock] = []
    timeout = _INITIAL_TIMEOUT_SECONDS
    while True:
        with _registry_lock:
            locks = [*contended_locks, *_registered_locks, _registry_lock]
        _fork_state.held_locks = []
        for lock in locks:
            if not lock.acquire(timeout=timeout):
                contended_locks = [lock]
                break
            _fork_state.held_locks.append(lock)
        else:
            return
        _release_all_locks()
        timeout *= 2


def _release_all_locks() -> None:
    for lock in vars(_fork_state).pop("held_locks", ()):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all_locks,
        after_in_parent=_release_all_locks,
        after_in_child=_release_all_locks,
    )
