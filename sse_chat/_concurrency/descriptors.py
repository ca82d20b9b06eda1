"""Admission control by free file descriptor count, which reserves descriptors for the server and the application."""

import errno
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .._types.exceptions import BusyError
from .cancellation import CancellationToken
from .log import log
from .per_process import MAX_DESCRIPTORS_PER_STREAM, PerProcess
from .wait_queue import wait_for_capacity

_HEADROOM_DIVISOR = 8
"""The headroom, the number of descriptors to keep free, is `ulimit -n` divided by this value."""
_MIN_HEADROOM = 16
_MAX_HEADROOM = 256
_RELAY_HEADROOM_FRACTION = 0.5
_HANDSHAKE_HEADROOM_FRACTION = 0.25
"""The fraction of the headroom that concurrent TLS handshakes may use without counting the free descriptors."""
_MEASUREMENT_REUSE_FACTOR = 20
"""The cache lifetime of a descriptor count under load, as a multiple of the time that counting took.

This limits counting to 5% of the elapsed time.
"""
_MIN_OPEN_COUNT_FOR_REUSE = 128
_MAX_MEASUREMENT_AGE_SECONDS = 0.5
_POLL_INTERVAL = 0.01
_LOG_INTERVAL = 10.0


class DescriptorBudget:
    """The budget of free file descriptors, minus one reservation for each admitted call that has not connected yet.

    No lock is needed: each caller adds its reservation before it checks, so concurrent callers count each other.

    Attributes:
        reservations: The admitted jobs that have no thread yet, and the ids of the threads that are about to connect.
        close_idle_connections: A function that frees descriptors before a request is rejected. Set by the HTTP layer.
    """

    def __init__(self) -> None:
        self.reservations: set[object] = set()
        self.close_idle_connections: Callable[[], object] = lambda: None
        self._handshakes: set[CancellationToken] = set()
        self._open_count = 0.0
        self._estimated_free_count = 0.0
        self._estimate_expires_at = -math.inf
        self._next_log_time = -math.inf

    def check_stream_capacity(self) -> None:
        """Raise BusyError if fewer descriptors are free than the headroom (`ulimit -n` / 8, clamped to 16-256)."""
        self._check_capacity("start a stream", _compute_headroom())

    def check_relay_capacity(self) -> None:
        """Raise BusyError if fewer descriptors are free than `_RELAY_HEADROOM_FRACTION` (0.5) of the headroom.

        The threshold is lower than for a stream, so that a stream that was just admitted can be relayed.
        """
        self._check_capacity("relay a stream", _compute_headroom() * _RELAY_HEADROOM_FRACTION)

    @contextmanager
    def reserve_for_handshake(self, cancellation: CancellationToken) -> Iterator[None]:
        """Reserve the duplicate descriptor of a TLS handshake for the duration of the `with` block.

        Blocks until a descriptor is free or `cancellation` is triggered.
        """

        def try_reserve() -> bool:
            self._handshakes.add(cancellation)
            handshake_count = len(self._handshakes)
            headroom = _compute_headroom()
            if handshake_count <= headroom * _HANDSHAKE_HEADROOM_FRACTION:
                return True
            if self._has_free_descriptors(headroom + handshake_count):
                return True
            self._handshakes.discard(cancellation)
            return False

        try:
            wait_for_capacity(try_reserve, cancellation, _POLL_INTERVAL)
            yield
        finally:
            self._handshakes.discard(cancellation)

    def log_shortage(self, consequence: str) -> None:
        """Log a warning about a file descriptor shortage, at most once per `_LOG_INTERVAL` (10 s).

        `consequence` is the text that describes the effect of the shortage in the warning.
        """
        now = time.monotonic()
        if now >= self._next_log_time:
            self._next_log_time = now + _LOG_INTERVAL
            log.warning("Too few free file descriptors (ulimit -n is %s): %s", _get_descriptor_limit(), consequence)

    def _check_capacity(self, action: str, required_count: float) -> None:
        if self._has_free_descriptors(required_count):
            return
        self.close_idle_connections()
        if self._measure_free_count() < required_count:
            self.log_shortage(f"raising BusyError for requests to {action}")
            raise BusyError(
                f"Too few file descriptors are free to {action} (ulimit -n is {_get_descriptor_limit()}); "
                "try again later, or raise the limit"
            )

    def _has_free_descriptors(self, required_count: float) -> bool:
        """Return whether at least `required_count` descriptors are free.

        Under load, an unexpired `_estimated_free_count` of at least `required_count` is used instead of a new count.
        """
        self._estimated_free_count -= MAX_DESCRIPTORS_PER_STREAM
        is_under_load = len(self.reservations) > 1 or self._open_count >= _MIN_OPEN_COUNT_FOR_REUSE
        is_estimate_valid = is_under_load and time.monotonic() < self._estimate_expires_at
        if is_estimate_valid and self._estimated_free_count >= required_count:
            return True
        return self._measure_free_count() >= required_count

    def _measure_free_count(self) -> float:
        started_at = time.monotonic()
        reserved_count = len(self.reservations)  # read first: a call that connects meanwhile must not be missed
        self._open_count = _count_open_descriptors()
        free_count = _get_descriptor_limit() - self._open_count - reserved_count
        now = time.monotonic()
        self._estimated_free_count = free_count
        reuse_seconds = min((now - started_at) * _MEASUREMENT_REUSE_FACTOR, _MAX_MEASUREMENT_AGE_SECONDS)
        self._estimate_expires_at = now + reuse_seconds
        return free_count


def is_descriptor_shortage(error: BaseException) -> bool:
    """Return whether `error` reports that the process (EMFILE) or the system (ENFILE) has no free descriptor."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


@contextmanager
def suppress_os_error(consequence: str) -> Iterator[None]:
    """Suppress `OSError` in the `with` block, and log a warning if the error is a file descriptor shortage.

    `consequence` is the text that describes the effect of the shortage in the warning.
    """
    try:
        yield
    except OSError as error:
        if is_descriptor_shortage(error):
            descriptor_budget.get().log_shortage(consequence)


def _compute_headroom() -> float:
    return max(_MIN_HEADROOM, min(_get_descriptor_limit() / _HEADROOM_DIVISOR, _MAX_HEADROOM))


def _get_descriptor_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    limit = os.sysconf("SC_OPEN_MAX")
    return math.inf if limit < 0 else limit


def _count_open_descriptors() -> float:
    """Return the number of open descriptors.

    Return infinity if a descriptor shortage prevents counting, and 0 if counting fails for another reason.
    """
    with suppress(OSError):
        if open_count := os.stat("/proc/self/fd").st_size:  # Linux 6.2 and later; 0 before
            return open_count
    try:
        return len(os.listdir("/dev/fd"))
    except OSError as error:
        return math.inf if is_descriptor_shortage(error) else 0


descriptor_budget = PerProcess(DescriptorBudget)
