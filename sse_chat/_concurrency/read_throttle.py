"""A throttle that pauses the workers that read their own sockets under load, so that each read returns several tokens.

Each new connection and each read by a worker advances a virtual clock by its estimated cost. Reads pause while that
clock is ahead of the monotonic clock. A stream's first token is never delayed.
"""

import time
from collections import deque
from contextlib import suppress

from .._types.exceptions import BusyError
from .auto_reset_event import AutoResetEvent
from .background_loop import BackgroundLoop
from .cancellation import CancellationToken
from .per_process import PerProcess

_CONNECTION_COST_SECONDS = 0.002
"""The estimated cost in seconds of one new connection without TLS.

Above 500 such connections per second, first tokens take priority over the later tokens of other streams.
"""
_TLS_CONNECTION_COST_SECONDS = 0.006
_READ_COST_SECONDS = 0.0001
"""The estimated cost in seconds of one read by a worker, which allows 10,000 reads per second.

The thread wakeup costs far more than the parsing.
"""
_MAX_UNTHROTTLED_STREAMS = 64
"""The maximum stream count at which workers' reads are not throttled, because throttling would only add latency."""
_BURST_ALLOWANCE_SECONDS = 0.03
"""Seconds by which the virtual clock may be ahead of the monotonic clock before reads pause."""
_MAX_PAUSE_SECONDS_PER_STREAM = 0.0004
_RESUME_BATCH_SIZE = 30
_MIN_RESUME_INTERVAL = _RESUME_BATCH_SIZE * _READ_COST_SECONDS
_MAX_RESUME_INTERVAL = _RESUME_BATCH_SIZE * _MAX_PAUSE_SECONDS_PER_STREAM


class ReadThrottle:
    """The read budget that all streams of one process share.

    Attributes:
        active_streams: One entry per stream that is reading its response. Each stream adds and removes its own entry.
    """

    def __init__(self) -> None:
        self.active_streams: set[object] = set()
        self._virtual_time = 0.0  # needs no lock: a lost update only shortens one pause
        self._paused_worker_events: deque[AutoResetEvent] = deque()
        self._resume_loop = BackgroundLoop("read-throttle", self._resume_worker_batch)

    def record_connection_cost(self, *, uses_tls: bool) -> None:
        self._record_cost(_TLS_CONNECTION_COST_SECONDS if uses_tls else _CONNECTION_COST_SECONDS)

    def _get_pause_seconds(self) -> float:
        """Return the seconds until reads are within the budget again. Zero or a negative value means no pause."""
        return self._virtual_time - time.monotonic() - _BURST_ALLOWANCE_SECONDS

    def pause_worker(self, cancellation: CancellationToken) -> bool:
        """Record one read by the calling worker, and block if the read budget is exceeded. Return whether it blocked.

        The worker waits on `cancellation.wakeup`. If `active_streams` has at most `_MAX_UNTHROTTLED_STREAMS` (64)
        entries, return False without recording the read.
        """
        if len(self.active_streams) <= _MAX_UNTHROTTLED_STREAMS:
            return False
        self._record_cost(_READ_COST_SECONDS)
        if self._get_pause_seconds() <= 0 and not self._paused_worker_events:
            return False
        self._paused_worker_events.append(cancellation.wakeup)
        try:
            self._resume_loop.ensure_running()
        except BusyError:
            with suppress(ValueError):  # another worker has since started the thread, which has removed the event
                self._paused_worker_events.remove(cancellation.wakeup)
            return False
        cancellation.wakeup.wait()
        return True

    def _resume_worker_batch(self) -> bool:
        """Sleep, and then resume up to `_RESUME_BATCH_SIZE` (30) paused workers.

        Returns True while a worker is still paused or `_virtual_time` is ahead of the monotonic clock.

        If each worker slept for a fixed time instead, any stall of the process would wake them all at once. A thousand
        threads that contend for the GIL saturate the CPU with that contention, and do not recover. This thread needs
        the GIL too, so it slows down before that happens.
        """
        time.sleep(min(max(self._get_pause_seconds(), _MIN_RESUME_INTERVAL), _MAX_RESUME_INTERVAL))
        for _ in range(min(_RESUME_BATCH_SIZE, len(self._paused_worker_events))):
            self._paused_worker_events.popleft().set()
        return bool(self._paused_worker_events) or self._get_pause_seconds() > -_BURST_ALLOWANCE_SECONDS

    def _record_cost(self, cost_seconds: float) -> None:
        now = time.monotonic()
        max_virtual_time = now + len(self.active_streams) * _MAX_PAUSE_SECONDS_PER_STREAM
        self._virtual_time = min(max(self._virtual_time, now) + cost_seconds, max_virtual_time)


read_throttle = PerProcess(ReadThrottle)
