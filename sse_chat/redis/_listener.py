"""The thread that updates a process's replicas of remote streams, and receives cancellations of its own streams."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._concurrency.background_loop import BackgroundLoop
from .._concurrency.event_dispatcher import ReadyEventDispatcher
from .._concurrency.locks import create_lock
from .._types.exceptions import NetworkError
from ..wsgi import EventLog, Watcher
from ..wsgi._events import EventSplitter
from ..wsgi._store import build_unknown_stream_error
from . import _scripts
from ._connection import REDIS_ERRORS, Connection
from ._writer import StreamWriter

_FULL_POLL_INTERVAL = 0.4
"""Seconds between reads of all replicas, regardless of notifications. A read also marks the stream as watched."""
_MAX_NOTIFICATION_WAIT = _FULL_POLL_INTERVAL / 4
_UNSUBSCRIBED_POLL_INTERVAL = 0.05
"""Seconds between reads of all replicas while there is no pub/sub subscription."""
_RESUBSCRIBE_INTERVAL = 1.0
"""The minimum number of seconds between attempts to subscribe."""
_SUBSCRIPTION_IDLE_TIMEOUT = 5.0
"""Seconds without a message before resubscribing. After a failover, the connected server may be unresponsive."""
_LEASE_GRACE_PERIOD = 1.0
"""Seconds for which an expired lease is tolerated.

After a failover, the new primary may have a stale lease until the producer writes again.
"""
_CANCEL_PREFIX = "!"


class _LogReplica:
    """A local replica of the event log of a stream in Redis."""

    def __init__(self, stream_id: str, owner: str, on_unwatched: Callable[[_LogReplica], object]) -> None:
        self.stream_id = stream_id
        self.owner = owner
        self.log = EventLog(on_unwatched=lambda: on_unwatched(self))
        self.byte_offset = 0
        self.last_read_time = time.monotonic()
        """The time of the last read that found the stream in Redis."""
        self.has_more = False
        """Whether the last read was truncated at its size limit, so that Redis has unread text."""
        self._lease_expired_since = math.inf
        self._splitter = EventSplitter()

    def apply_read_result(self, text: str, has_ended: bool, is_lease_expired: bool, has_more: bool) -> None:
        """Append the events in `text` to `log`. The arguments are the fields of one `READ_SCRIPT` result.

        If `has_more` is true, Redis has unread text, and nothing else is done. Otherwise, if `log` still has no
        terminal event, it is marked as failed with a NetworkError in two cases: `has_ended` is true, or
        `is_lease_expired` has been true for more than `_LEASE_GRACE_PERIOD` (1 s).
        """
        now = time.monotonic()
        self.last_read_time = now
        self._lease_expired_since = min(self._lease_expired_since, now) if is_lease_expired else math.inf
        self.has_more = has_more
        if data := text.encode():
            self.byte_offset += len(data)
            self.log.extend(self._splitter.split_events(data))
        if has_more:
            return
        if has_ended or now - self._lease_expired_since > _LEASE_GRACE_PERIOD:
            # This has no effect if the log has its terminal event.
            self.log.fail(NetworkError("The producer's lease has expired, or Redis has lost the terminal event"))


class StreamListener:
    """The subscriber to this process's `channel`. Its thread runs while there are replicas or `writer` has streams."""

    def __init__(
        self, connection: Connection, key_prefix: str, channel: str, lease_seconds: float, writer: StreamWriter
    ) -> None:
        self._connection = connection
        self._key_prefix = key_prefix
        self._channel = channel
        self._lease_seconds = lease_seconds
        self._writer = writer
        self._replicas: dict[str, _LogReplica] = {}
        self._lock = create_lock()  # guards changes to _replicas
        self._pending_read_ids: set[str] = set()
        """The stream ids to read without waiting for a notification: new replicas, and those with `has_more`."""
        self._pubsub: Any = None
        self._next_full_poll_time = 0.0
        self._next_subscribe_time = 0.0
        self._last_message_time = 0.0
        self._dispatcher = ReadyEventDispatcher("sse-chat-redis-listener")
        self._loop = BackgroundLoop("redis-listener", self._process_notifications)

    def start_listening(self) -> None:
        """Start the listener thread unless it is running. Raises BusyError if the thread cannot be started."""
        self._loop.ensure_running()

    def watch_stream(self, stream_id: str, owner: str) -> Watcher:
        """Return a watcher of the replica of `stream_id`. If there is no replica, block to load one from Redis.

        Raises UnknownStreamError if `stream_id` is unknown or `owner` does not match, NetworkError if the request to
        Redis fails, and BusyError if the listener thread cannot be started.
        """
        if watcher := self._watch_existing_replica(stream_id, owner):
            return watcher
        replica = self._load_replica(stream_id, owner)
        with self._lock:
            if watcher := self._watch_existing_replica(stream_id, owner):  # another thread has loaded one meanwhile
                return watcher
            if not replica.log.ended:
                self._replicas[stream_id] = replica
                self._pending_read_ids.add(stream_id)
                self.start_listening()
            return replica.log.watch()

    def _watch_existing_replica(self, stream_id: str, owner: str) -> Watcher | None:
        replica = self._replicas.get(stream_id)
        if replica and replica.owner == owner:
            return replica.log.try_watch()
        return None

    def _load_replica(self, stream_id: str, owner: str) -> _LogReplica:
        """Return a new replica of `stream_id` with all events that are stored in Redis.

        Raises UnknownStreamError if `stream_id` is unknown or `owner` does not match, and NetworkError if a request to
        Redis fails.
        """
        replica = _LogReplica(stream_id, owner, self._remove_replica)
        while True:
            (result,) = self._read_streams([replica])
            if not result:
                raise build_unknown_stream_error()
            replica.apply_read_result(*result)
            if not replica.has_more:
                return replica

    def _remove_replica(self, replica: _LogReplica) -> None:
        with self._lock:
            if self._replicas.get(replica.stream_id) is replica:  # a later watcher may have replaced it
                del self._replicas[replica.stream_id]

    def _process_notifications(self) -> bool:
        """Wait for notifications, apply the cancellations, and update the changed replicas.

        Return False, which stops the thread, if `_replicas` is empty and `_writer` has no streams.
        """
        notifications = self._receive_notifications()
        self._apply_cancellations(notifications)
        changed_ids = set(notifications)
        while self._pending_read_ids:
            changed_ids.add(self._pending_read_ids.pop())
        now = time.monotonic()
        replicas = self._replicas.copy()
        if now >= self._next_full_poll_time or self._pubsub is None:
            self._next_full_poll_time = now + _FULL_POLL_INTERVAL
            changed_ids = set(replicas)
        self._update_replicas([replicas[stream_id] for stream_id in changed_ids & replicas.keys()])
        if self._replicas or self._writer.has_streams():
            return True
        self._unsubscribe_channel()
        self._dispatcher.close()
        self._next_subscribe_time = 0
        return False

    def _receive_notifications(self) -> list[str]:
        """Wait for pub/sub messages on `_channel`, and return the notifications that they contain.

        A notification is "<stream id>" if that stream has new events, or "!<stream id>" to request its cancellation.
        """
        now = time.monotonic()
        notifications: list[str] = []
        try:
            if self._pubsub is None and now >= self._next_subscribe_time:
                self._subscribe_channel(now)
            if self._pubsub is None:
                time.sleep(_UNSUBSCRIBED_POLL_INTERVAL)
                return []
            timeout = max(0, min(self._next_full_poll_time - now, _MAX_NOTIFICATION_WAIT))
            if self._pending_read_ids:
                timeout = 0
            while message := self._pubsub.get_message(timeout=timeout):
                timeout = 0
                self._last_message_time = now
                if message["type"] == "message":
                    payload = message["data"]
                    text = payload.decode() if isinstance(payload, bytes) else payload
                    notifications += text.split()
                else:  # the confirmation of a subscription, before which notifications may have been missed
                    self._next_full_poll_time = 0
            if now - self._last_message_time > _SUBSCRIPTION_IDLE_TIMEOUT:
                self._unsubscribe_channel()
        except REDIS_ERRORS:
            self._unsubscribe_channel()
        return notifications

    def _apply_cancellations(self, notifications: list[str]) -> None:
        for notification in notifications:
            if notification.startswith(_CANCEL_PREFIX):
                stream = self._writer.find_stream(notification.removeprefix(_CANCEL_PREFIX))
                if stream:
                    stream.stop(None)

    def _subscribe_channel(self, now: float) -> None:
        self._pubsub = self._connection.create_pubsub()
        self._last_message_time = now
        self._next_subscribe_time = now + _RESUBSCRIBE_INTERVAL
        self._pubsub.subscribe(self._channel)

    def _unsubscribe_channel(self) -> None:
        pubsub = self._pubsub
        self._pubsub = None
        if pubsub is not None:
            with suppress(*REDIS_ERRORS):
                pubsub.close()

    def _update_replicas(self, replicas: list[_LogReplica]) -> None:
        """Read the new events of `replicas` in one request, and remove the replicas that have ended."""
        read_error = NetworkError("The stream no longer exists in Redis")
        try:
            results = self._read_streams(replicas) if replicas else []
        except NetworkError as error:
            results = [False] * len(replicas)
            read_error = error

        def update_replica(replica_and_result: tuple[_LogReplica, Any]) -> None:
            replica, result = replica_and_result
            if result:
                replica.apply_read_result(*result)
                if replica.has_more:
                    self._pending_read_ids.add(replica.stream_id)
            elif time.monotonic() - replica.last_read_time > self._lease_seconds:
                # Until the lease has passed, Redis may recover or the producer may rewrite the stream.
                replica.log.fail(read_error)
            if replica.log.ended:
                self._remove_replica(replica)

        self._dispatcher.dispatch_events(update_replica, zip(replicas, results, strict=True))

    def _read_streams(self, replicas: list[_LogReplica]) -> list[Any]:
        """Return the result of `READ_SCRIPT` for each of `replicas`. Raises NetworkError if the request fails."""
        items = [(replica.stream_id, replica.owner, replica.byte_offset) for replica in replicas]
        arguments = (self._key_prefix, self._channel, _scripts.SHARED_BATCH_BYTES, _scripts.PER_STREAM_BYTES)
        return self._connection.run_batch(_scripts.READ_SCRIPT, *arguments, items=items)
