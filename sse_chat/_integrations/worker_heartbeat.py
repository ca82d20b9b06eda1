"""Worker heartbeats, which prevent the server's worker timeout from aborting a request that is relaying a stream."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from .._concurrency.timers import timer_service
from .._concurrency.wsgi_server import wsgi_server
from .._types.exceptions import BusyError

_HEARTBEAT_INTERVAL = 0.5
"""Seconds between worker heartbeats. gunicorn's minimum timeout is 1 s."""


@contextmanager
def keep_worker_alive(is_relaying: Callable[[], bool]) -> Iterator[None]:
    """Send worker heartbeats during the `with` block, whenever `is_relaying()` returns True.

    The timer thread calls `is_relaying`, which must not block. While it returns False no heartbeat is sent, so the
    server still detects a worker that hangs in application code.

    Does nothing if the server adapter's `requires_heartbeat` is False.
    """
    if not wsgi_server.get().requires_heartbeat:
        yield
        return

    def send_heartbeat(now: float) -> float:
        if is_relaying():
            with suppress(OSError):
                wsgi_server.get().send_worker_heartbeat()
        return now + _HEARTBEAT_INTERVAL

    with ExitStack() as cleanup:
        with suppress(BusyError):
            timer = timer_service.get().call_at(time.monotonic() + _HEARTBEAT_INTERVAL, send_heartbeat)
            cleanup.callback(timer.cancel)
        yield
