"""Reentrant locks, for code that a signal handler or a finalizer may call on the thread that already holds the lock."""

import threading
import weakref

_lock_references: set[weakref.ref[threading.RLock]] = set()
_discard_reference = _lock_references.discard


def create_lock() -> threading.RLock:
    """Return a new reentrant lock, and register it for `is_lock_held`."""
    lock = threading.RLock()
    _lock_references.add(weakref.ref(lock, _discard_reference))
    return lock


def is_lock_held() -> bool:
    """Return whether the current thread holds any lock from `create_lock`.

    If it does, it must not wait for another thread, because that thread may need the lock.
    """
    for reference in _lock_references.copy():
        lock = reference()
        if lock is not None and _is_held_by_current_thread(lock):
            return True
    return False


def _is_held_by_current_thread(lock: threading.RLock) -> bool:
    # RLock has no public test for its owner, but `notify` raises unless the current thread holds the lock.
    try:
        threading.Condition(lock).notify(0)
    except RuntimeError:
        return False
    return True
