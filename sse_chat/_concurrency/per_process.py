"""Per-process resources: state and sockets that a forked child must not share, and limits derived from `ulimit -n`."""

import os
import sys
import weakref
from collections.abc import Callable
from functools import cache
lazy import socket

MAX_DESCRIPTORS_PER_STREAM = 4
"""The maximum file descriptors per relayed stream: two normally, or four if it runs in another worker process."""
_MIN_DEFAULT_STREAM_LIMIT = 256
_MAX_DEFAULT_STREAM_LIMIT = 4096


class PerProcess[T]:
    """A value that is created on first use in each process, such as a lock or a connection pool.

    A forked child gets a new value instead of its parent's. In a server's worker, the first use also comes after
    gevent's monkey-patching. Any thread may use this object. It takes no lock, because a fork can leave a lock held.

    Args:
        factory: A function that creates the value, on the thread that calls `get`. Concurrent first calls may each run
            it, and all but one result is then discarded, so it must not start a thread or open a connection.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values_by_pid: dict[int, T] = {}

    def get(self) -> T:
        """Return the current process's value, and create it if necessary. Blocks only if `factory` does.

        Returns:
            The same object for every call in one process.

        Raises:
            Exception: `factory` raised this exception. The next call then runs `factory` again.
        """
        try:
            return self._values_by_pid[os.getpid()]
        except KeyError:
            return self._values_by_pid.setdefault(os.getpid(), self._factory())

    def get_if_created(self) -> T | None:
        """Return the current process's value without creating it. Never blocks.

        Returns:
            The value, or None if `get` has not created one in this process.
        """
        return self._values_by_pid.get(os.getpid())


_parent_only_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_child_processes(sock: socket.socket) -> None:
    """Register `sock`, so that every child process that is forked later closes its copy of `sock`.

    An open copy would keep the peer, such as a browser or a watcher in another worker, waiting after this process has
    closed `sock` or exited.
    """
    _install_fork_hook()
    _parent_only_sockets.add(sock)


@cache
def _install_fork_hook() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_close_inherited_sockets)


def _close_inherited_sockets() -> None:
    for sock in _parent_only_sockets:
        sock.close()


def compute_descriptor_limit(divisor: int, *, minimum: int, maximum: int) -> int:
    """Return `ulimit -n` divided by `divisor`, clamped to the range from `minimum` to `maximum`.

    A limit that is a fraction of `ulimit -n` leaves most file descriptors to the application.
    """
    if sys.platform == "win32":
        return minimum
    max_open_files = os.sysconf("SC_OPEN_MAX")
    if max_open_files < 0:  # unlimited
        return maximum
    return max(minimum, min(max_open_files // divisor, maximum))


def get_default_max_streams() -> int:
    """Return `ulimit -n` divided by `MAX_DESCRIPTORS_PER_STREAM` (4), clamped to the range from 256 to 4096.

    This is the default `max_workers` of the default executor, and the default `max_relays` of a hub.
    """
    return compute_descriptor_limit(
        MAX_DESCRIPTORS_PER_STREAM, minimum=_MIN_DEFAULT_STREAM_LIMIT, maximum=_MAX_DEFAULT_STREAM_LIMIT
    )
