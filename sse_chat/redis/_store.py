"""`RedisStore`, which shares the streams of a hub through Redis."""

import secrets
from typing import NamedTuple

from .._concurrency.per_process import PerProcess
from .._types.secrets import clear_traceback_locals
from .._types.validation import check_number
from ..wsgi import LocalStream, Store, Watcher
from ..wsgi._store import build_unknown_stream_error
from . import _scripts
from ._connection import Connection, UrlOrClient
from ._listener import StreamListener
from ._writer import StreamWriter

_KEY_FORMAT_VERSION = 3
"""The version in every key, so that workers of releases with incompatible formats never read the same keys."""
_NO_CHANNEL = ""
"""The `channel` argument for a script that does not use it."""


class _ProcessState(NamedTuple):
    writer: StreamWriter
    listener: StreamListener


class RedisStore(Store):
    """A store that lets any worker on any machine relay or cancel any stream.

    Requires Redis 6 or newer, not in cluster mode. If Redis is unreachable, the hub's methods raise NetworkError. A
    running stream then ends with NetworkError after `lease` seconds, unless its own process is relaying it.

    The methods implement `Store`, which documents their arguments and results. They block the calling thread for
    their requests to Redis. Background threads write and read the events.

    Args:
        url: A Redis URL, or a `redis.Redis` client such as Sentinel's `master_for(...)`, to which `timeout` does not
            apply.
        lease: Seconds without a write after which a producing process is considered dead (default 5). The watchers
            of its streams receive an `error` event one second later.
        timeout: The connect and read timeout for Redis, in seconds (default 1).
        prefix: The prefix of the Redis keys and channels (default "sse-chat").

    Raises:
        ConfigError: An argument is invalid.
    """

    @clear_traceback_locals
    def __init__(self, url: UrlOrClient, *, lease: float = 5, timeout: float = 1, prefix: str = "sse-chat") -> None:
        check_number("lease", lease, allow_zero=False)
        connection = Connection(url, timeout)
        key_prefix = f"{prefix}:{_KEY_FORMAT_VERSION}:"

        def create_process_state() -> _ProcessState:
            channel = f"{key_prefix}{secrets.token_hex(12)}"
            writer = StreamWriter(connection, key_prefix, channel, lease)
            return _ProcessState(writer, StreamListener(connection, key_prefix, channel, lease, writer))

        self._connection = connection
        self._key_prefix = key_prefix
        self._state = PerProcess(create_process_state)

    def add(self, stream: LocalStream) -> str:
        """Register `stream` in Redis, start uploading its events, and return its id. See `Store.add`."""
        writer, listener = self._state.get()
        stream_id = writer.add_stream(stream)
        try:
            listener.start_listening()
        except BaseException:
            writer.finish_stream(stream_id)
            raise
        return stream_id

    def finish(self, stream_id: str) -> None:
        """Block until the stream `stream_id` is fully uploaded, or its upload stalls for 0.5 s. See `Store.finish`."""
        self._state.get().writer.finish_stream(stream_id)

    def watch(self, stream_id: str, owner: str) -> Watcher:
        """Return a watcher of the log of `stream_id`, if `owner` matches. See `Store.watch`.

        Unless this process is uploading the stream, the watched log is a replica that is read from Redis.
        """
        if stream := self._find_local_stream(stream_id, owner):
            return stream.log.watch()
        return self._state.get().listener.watch_stream(stream_id, owner)

    def cancel(self, stream_id: str, owner: str) -> bool:
        """Cancel the stream `stream_id` if `owner` matches, and return whether it was running. See `Store.cancel`.

        Unless this process is uploading the stream, the cancellation is sent through Redis.
        """
        if stream := self._find_local_stream(stream_id, owner):
            return stream.stop(None)
        items = [(stream_id, owner)]
        (result,) = self._connection.run_batch(_scripts.CANCEL_SCRIPT, self._key_prefix, _NO_CHANNEL, items=items)
        if not result:
            raise build_unknown_stream_error()
        (was_running,) = result
        return bool(was_running)

    def newest_running(self, key: str) -> str | None:
        """Return the id of the newest running stream with `key`, or None. See `Store.newest_running`."""
        # Redis may still list streams that have just ended in this process.
        ended_ids = self._state.get().writer.get_ended_stream_ids()
        stream_ids = self._connection.run_batch(_scripts.FIND_SCRIPT, self._key_prefix, _NO_CHANNEL, items=[key])
        return next((stream_id for stream_id in stream_ids if stream_id not in ended_ids), None)

    def _find_local_stream(self, stream_id: str, owner: str) -> LocalStream | None:
        """Return the stream `stream_id` if this process is uploading it and `owner` matches, and otherwise None."""
        stream = self._state.get().writer.find_stream(stream_id)
        if stream and stream.owner == owner:
            return stream
        return None
