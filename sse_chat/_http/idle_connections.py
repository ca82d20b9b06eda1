"""Idle keep-alive connections, with a process-wide limit on their number and a timeout for each.

This module takes no lock, because the finalizer of a urllib3 pool can call it at any time. Instead, the thread that
pops a connection from `_IdleConnectionRegistry.expiry_by_connection` owns that connection.
"""

import queue
import time
from collections import deque
from contextlib import suppress

from urllib3.connection import HTTPConnection

from .._concurrency.descriptors import descriptor_budget
from .._concurrency.per_process import PerProcess, compute_descriptor_limit
from .._concurrency.timers import Timer, timer_service
from .._types.exceptions import BusyError

IDLE_TIMEOUT_SECONDS = 60.0
"""Seconds until an idle connection is closed.

A NAT gateway silently drops an idle connection, and a request on that connection would hang until its deadline.
"""
_CHECK_INTERVAL_SECONDS = 0.5

# The limit on idle connections is an eighth of the file descriptor limit, clamped to this range.
_DESCRIPTOR_LIMIT_DIVISOR = 8
_MIN_IDLE_CONNECTION_LIMIT = 16
_MAX_IDLE_CONNECTION_LIMIT = 512


class _IdleConnectionRegistry:
    """The idle connections of all pools in one process."""

    def __init__(self) -> None:
        self.expiry_by_connection: dict[HTTPConnection, float] = {}
        """The `time.monotonic()` value at which each connection expires, oldest first."""
        self._timer: Timer | None = None

    def add_connection(self, connection: HTTPConnection) -> None:
        self.expiry_by_connection[connection] = time.monotonic() + IDLE_TIMEOUT_SECONDS
        if len(self.expiry_by_connection) > _MIN_IDLE_CONNECTION_LIMIT:
            self._close_excess_connections()
        if self._timer is None:
            descriptor_budget.get().close_idle_connections = self._close_all_connections
            with suppress(BusyError):
                self._timer = timer_service.get().call_at(
                    time.monotonic() + _CHECK_INTERVAL_SECONDS, self._close_expired_connections, fires_before_fork=True
                )
        else:
            self._timer.advance_deadline(time.monotonic() + _CHECK_INTERVAL_SECONDS)

    def _close_expired_connections(self, now: float) -> float | None:
        """Close the connections that have expired by `now`, and return the time of the next check if any remain."""
        for connection, expires_at in self.expiry_by_connection.copy().items():
            if expires_at <= now:
                self._close_connection(connection)
        return time.monotonic() + _CHECK_INTERVAL_SECONDS if self.expiry_by_connection else None

    def _close_excess_connections(self) -> None:
        """Close the oldest idle connections that exceed the limit (`ulimit -n` / 8, clamped to 16-512)."""
        excess_count = len(self.expiry_by_connection) - compute_descriptor_limit(
            _DESCRIPTOR_LIMIT_DIVISOR, minimum=_MIN_IDLE_CONNECTION_LIMIT, maximum=_MAX_IDLE_CONNECTION_LIMIT
        )
        if excess_count > 0:
            for connection in list(self.expiry_by_connection)[:excess_count]:
                self._close_connection(connection)

    def _close_all_connections(self) -> None:
        for connection in self.expiry_by_connection.copy():
            self._close_connection(connection)

    def _close_connection(self, connection: HTTPConnection) -> None:
        """Close `connection`, unless another thread has already removed it from `expiry_by_connection`."""
        if self.expiry_by_connection.pop(connection, None):
            connection.close()


_idle_connection_registry = PerProcess(_IdleConnectionRegistry)


class IdleConnectionQueue:
    """The idle connections of one pool, in LIFO order. Replaces the queue class of urllib3's pool, and never blocks."""

    def __init__(self, maxsize: int) -> None:
        self._connections: deque[HTTPConnection] = deque()
        self._registry = _idle_connection_registry.get()

    def put(self, connection: HTTPConnection | None, block: bool = False) -> None:
        """Add `connection` to the queue if it is open. `block` is ignored."""
        if connection is not None and connection.sock is not None:
            self._registry.add_connection(connection)
            self._connections.append(connection)

    def get(self, block: bool = False, timeout: float | None = None) -> HTTPConnection:
        """Remove and return the most recently used open connection, or raise `queue.Empty` if there is none.

        `block` and `timeout` are ignored.
        """
        with suppress(IndexError):
            while True:
                connection = self._connections.pop()
                if self._registry.expiry_by_connection.pop(connection, None):
                    return connection
        raise queue.Empty
