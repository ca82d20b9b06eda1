"""The in-memory event log of one stream, and the watchers that read it."""

import time
from collections.abc import Callable, Iterable

from .._concurrency.locks import create_lock
from .._types.exceptions import ChatError
from ._events import TERMINAL_EVENT_PREFIXES


class EventLog:
    """An append-only list of the events of one stream, for one writer thread and any number of reader threads.

    The process that produces the stream has the original log. A store may maintain replicas in other processes.
    No method blocks. Change callbacks run on the thread that changes the log.

    Args:
        is_original: Whether this process produces the events. The default, False, creates a replica.
        on_unwatched: Called once, when the last watcher closes, so that a store can stop updating a replica.

    Attributes:
        events: The appended events. Each is `bytes` with no line break. A complete log ends with a terminal event
            (`done`, `error` or `cancelled`).
        is_original: Whether this process produces the events.
        failure: The error that was passed to `fail`, or None.
        was_read_to_end: Whether a relay has read the terminal event.
    """

    def __init__(self, *, is_original: bool = False, on_unwatched: Callable[[], object] | None = None) -> None:
        self.is_original = is_original
        self.events: list[bytes] = []
        self.failure: ChatError | None = None
        self.was_read_to_end = False
        self._on_unwatched = on_unwatched
        self._lock = create_lock()  # guards changes to the attributes below
        self._watchers: tuple[Watcher, ...] = ()
        self._change_callbacks: tuple[Callable[[], object], ...] = ()
        self._last_watched_at = time.monotonic()

    @property
    def ended(self) -> bool:
        """Whether the log has a terminal event or has failed."""
        return self.failure is not None or (bool(self.events) and self.events[-1].startswith(TERMINAL_EVENT_PREFIXES))

    def extend(self, events: Iterable[bytes]) -> None:
        """Append `events` and notify the subscribers. Do nothing if the log has ended.

        Args:
            events: The next events of the stream, in order.
        """
        if not self.ended:
            self.events += events
            self.notify_subscribers()

    def fail(self, error: ChatError) -> None:
        """Set `failure` to `error`, and notify the subscribers. Do nothing if the log has ended.

        A store calls this method on a replica whose remaining events are unavailable.

        Args:
            error: The cause. Watchers receive an `error` event with its class name, after the stored events.
        """
        if not self.ended:
            self.failure = error
            self.notify_subscribers()

    def notify_subscribers(self) -> None:
        """Call the `on_change` of each watcher, and each callback that was registered with `follow`."""
        for watcher in self._watchers:
            watcher.on_change()
        for on_change in self._change_callbacks:
            on_change()

    def follow(self, on_change: Callable[[], object]) -> None:
        """Register the callback `on_change`. Unlike a watcher, it does not prevent cancellation after `grace` seconds.

        Args:
            on_change: Called without arguments after events are appended or the log fails. Must not block.
        """
        with self._lock:
            self._change_callbacks += (on_change,)

    def watch(self) -> Watcher:
        """Create and register a `Watcher` of this log.

        Returns:
            The new watcher. The log counts as watched until all of its watchers are closed.
        """
        with self._lock:
            watcher = Watcher(self)
            self._watchers += (watcher,)
            return watcher

    def try_watch(self) -> Watcher | None:
        """Add a watcher to a replica, if the store is still updating that replica.

        Returns:
            The new watcher, or None if the log has failed or has no other watcher.
        """
        with self._lock:
            if self._watchers and not self.failure:
                return self.watch()
            return None

    def remove_watcher(self, watcher: Watcher) -> None:
        """Remove `watcher`, and call `on_unwatched` if it was the last one. `Watcher.close` calls this method.

        Args:
            watcher: The watcher to remove. One that was already removed is ignored.
        """
        with self._lock:
            if watcher not in self._watchers:
                return
            self._watchers = tuple(other for other in self._watchers if other is not watcher)
            self.note_watched()
            if self._watchers:
                return
            on_unwatched = self._on_unwatched
            self._on_unwatched = None  # breaks a reference cycle, so that the replica is freed immediately
        if on_unwatched:
            on_unwatched()

    def note_watched(self) -> None:
        """Record that the stream has a watcher now, which restarts the hub's `grace` period.

        While a replica in another process is watched, a store must call this method on the original `EventLog` at
        least twice a second.
        """
        self._last_watched_at = time.monotonic()

    def get_unwatched_seconds(self) -> float:
        """Return the number of seconds for which the log has had no watcher.

        Returns:
            0 if the log has a watcher. Otherwise, the seconds since the most recent of: the log's creation, the
            removal of a watcher, and a call to `note_watched`.
        """
        if self._watchers:
            return 0
        return time.monotonic() - self._last_watched_at


class Watcher:
    """The subscription of one reader to an `EventLog`. Create it with `EventLog.watch()`.

    Attributes:
        log: The watched log.
        on_change: Called without arguments when `log` changes, on the thread that changed it. Must not block.
            The default does nothing.
    """

    __slots__ = ("log", "on_change")

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self.on_change: Callable[[], object] = _ignore_change

    def close(self) -> None:
        """Unsubscribe from `log`. Idempotent and thread-safe."""
        self.on_change = _ignore_change
        self.log.remove_watcher(self)


def _ignore_change() -> None:
    pass
