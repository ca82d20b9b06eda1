"""In-process storage of streams: `MemoryStore`, and the `StreamRegistry` that `MachineStore` also uses.

A stream id has the form `<process tag>-<token>`. The process tag identifies the process that started the stream.
"""

import math
import secrets
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._concurrency.locks import create_lock
from .._concurrency.per_process import PerProcess
from .._concurrency.timers import Timer, timer_service
from .._types.exceptions import BusyError, UnknownStreamError
from .._types.size_limits import MIB
from .._types.validation import check_count
from ._event_log import EventLog, Watcher
from ._store import LocalStream, Store, build_unknown_stream_error

PROCESS_TAG_LENGTH = 12  # hexadecimal digits
_TOKEN_LENGTH = 32  # hexadecimal digits
_EVENT_OVERHEAD_BYTES = 41  # the header of a bytes object, and the list's pointer to it
_STREAM_OVERHEAD_BYTES = 2048


class FinishedStream(NamedTuple):
    """The data of a finished stream that another process needs in order to relay it."""

    stream_id: str
    owner: str
    expires_at: float
    """The end of the retention period, on the monotonic clock of this process."""
    events: list[bytes]


class RunningStream(NamedTuple):
    """A result of `find_newest_running_stream`. Instances are ordered by `started_at_microseconds`."""

    started_at_microseconds: int
    stream_id: str


class _EvictionEntry(NamedTuple):
    stream_id: str
    size_bytes: int


class StreamRegistry:
    """The streams of one process, by id. When finished streams exceed `max_bytes`, the oldest are evicted early."""

    def __init__(self, max_bytes: int) -> None:
        self.streams: dict[str, LocalStream] = {}
        self._running_streams: dict[str, LocalStream] = {}
        self._lock = create_lock()  # guards the attributes below
        self._expiry_times: dict[str, float] = {}
        self._eviction_queue: deque[_EvictionEntry] = deque()
        self._free_bytes = max_bytes
        self._eviction_timer: Timer | None = None

    def add_stream(self, stream: LocalStream, process_tag: str) -> str:
        """Register `stream` as running, and return its new id, which starts with `process_tag`."""
        stream_id = f"{process_tag}-{secrets.token_hex(_TOKEN_LENGTH // 2)}"
        self.streams[stream_id] = stream
        self._running_streams[stream_id] = stream
        return stream_id

    def finish_stream(self, stream_id: str) -> None:
        """Start the retention period of the stream `stream_id`, or delete the stream if it has no events."""
        stream = self._running_streams.pop(stream_id)
        now = time.monotonic()
        if not stream.log.events:
            del self.streams[stream_id]
            return
        with self._lock:
            self._schedule_eviction(stream_id, now + stream.retention)
            self._evict_expired_streams(now)

    def export_finished_streams(self) -> list[FinishedStream]:
        """Return the finished streams that have not expired."""
        now = time.monotonic()
        with self._lock:
            return [
                FinishedStream(stream_id, self.streams[stream_id].owner, expires_at, self.streams[stream_id].log.events)
                for stream_id, expires_at in self._expiry_times.items()
                if expires_at > now
            ]

    def import_finished_streams(self, streams: Iterable[FinishedStream]) -> None:
        """Add the finished `streams` of another process, each with its `expires_at`. They count toward `max_bytes`."""
        with self._lock:
            for stream_id, owner, expires_at, events in streams:
                if stream_id not in self.streams:
                    log = EventLog(is_original=True)
                    log.extend(events)
                    self.streams[stream_id] = LocalStream(log, owner, retention=0, stop=lambda error: False)
                    self._schedule_eviction(stream_id, expires_at)
            sorted_entries = sorted(self._eviction_queue, key=lambda entry: self._expiry_times[entry.stream_id])
            self._eviction_queue.clear()
            self._eviction_queue.extend(sorted_entries)
            self._evict_expired_streams(time.monotonic())

    def get_stream(self, stream_id: str, owner: str) -> LocalStream:
        """Return the stream `stream_id`.

        Raises UnknownStreamError if the stream is missing or expired, or `owner` does not match.
        """
        stream = self.streams.get(stream_id)
        if stream and stream.owner == owner and self._expiry_times.get(stream_id, math.inf) > time.monotonic():
            return stream
        raise build_unknown_stream_error()

    def find_newest_running_stream(self, key: str) -> RunningStream | None:
        matches = (
            RunningStream(stream.started, stream_id)
            for stream_id, stream in self._running_streams.copy().items()
            if stream.key == key and not stream.log.ended
        )
        return max(matches, default=None)

    def _evict_expired_streams(self, now: float) -> None:
        """Evict the streams that have expired at the time `now`, and schedule the next eviction.

        While the finished streams exceed `max_bytes`, the oldest are evicted too.
        """
        with self._lock:
            while self._should_evict_oldest(now):
                stream_id, size_bytes = self._eviction_queue.popleft()
                del self.streams[stream_id]
                del self._expiry_times[stream_id]
                self._free_bytes += size_bytes
            if self._eviction_timer:
                self._eviction_timer.cancel()
            if self._eviction_queue:
                next_expiry_time = self._expiry_times[self._eviction_queue[0].stream_id]
                with suppress(BusyError):  # without a timer thread, eviction still runs when the next stream finishes
                    self._eviction_timer = timer_service.get().call_at(
                        next_expiry_time, self._evict_expired_streams, fires_before_fork=True
                    )

    def _should_evict_oldest(self, now: float) -> bool:
        if not self._eviction_queue:
            return False
        if self._expiry_times[self._eviction_queue[0].stream_id] <= now:
            return True
        # The newest stream is retained even if it alone exceeds `max_bytes`.
        return self._free_bytes < 0 and len(self._eviction_queue) > 1

    def _schedule_eviction(self, stream_id: str, expires_at: float) -> None:
        events = self.streams[stream_id].log.events
        size_bytes = sum(map(len, events)) + _EVENT_OVERHEAD_BYTES * len(events) + _STREAM_OVERHEAD_BYTES
        self._expiry_times[stream_id] = expires_at
        self._eviction_queue.append(_EvictionEntry(stream_id, size_bytes))
        self._free_bytes -= size_bytes


def parse_process_tag(stream_id: str) -> str | None:
    """Return the process tag of `stream_id`, or None if `stream_id` does not have the form `<process tag>-<token>`."""
    process_tag, _, token = stream_id.partition("-")
    if len(process_tag) == PROCESS_TAG_LENGTH and len(token) == _TOKEN_LENGTH:
        return process_tag
    return None


def generate_process_tag() -> str:
    return secrets.token_hex(PROCESS_TAG_LENGTH // 2)


class MemoryStore(Store):
    """A store whose streams are available only in the process that started them.

    The methods implement `Store`, which documents their arguments and results. They do no I/O.

    Args:
        max_bytes: The memory limit for finished streams (default 64 MiB). Above it, the oldest expire early.

    Raises:
        ConfigError: `max_bytes` is not a positive integer.
    """

    def __init__(self, max_bytes: int = 64 * MIB) -> None:
        check_count("max_bytes", max_bytes)
        self._registry = PerProcess(partial(StreamRegistry, max_bytes))
        self._process_tag = PerProcess(generate_process_tag)

    def add(self, stream: LocalStream) -> str:
        """Register `stream` in this process, and return its id. See `Store.add`."""
        return self._registry.get().add_stream(stream, self._process_tag.get())

    def finish(self, stream_id: str) -> None:
        """Start the retention period of the stream `stream_id`. See `Store.finish`."""
        self._registry.get().finish_stream(stream_id)

    def watch(self, stream_id: str, owner: str) -> Watcher:
        """Return a watcher of the original log of `stream_id`, if `owner` matches. See `Store.watch`."""
        return self._get_stream(stream_id, owner).log.watch()

    def cancel(self, stream_id: str, owner: str) -> bool:
        """Cancel the stream `stream_id` if `owner` matches, and return whether it was running. See `Store.cancel`."""
        return self._get_stream(stream_id, owner).stop(None)

    def newest_running(self, key: str) -> str | None:
        """Return the id of the newest running stream with `key`, or None. See `Store.newest_running`."""
        newest = self._registry.get().find_newest_running_stream(key)
        return newest.stream_id if newest else None

    def _get_stream(self, stream_id: str, owner: str) -> LocalStream:
        if parse_process_tag(stream_id) not in (None, self._process_tag.get()):
            raise UnknownStreamError(
                "The stream was started by another process, or before a restart, and a MemoryStore is in-process; "
                "use StreamHub() for the workers of one machine, or a RedisStore for several machines"
            )
        return self._registry.get().get_stream(stream_id, owner)
