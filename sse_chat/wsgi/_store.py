"""The interface between a hub and its store. docs/stores.md shows how to implement a store."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from .._types.exceptions import ChatError, ConfigError, UnknownStreamError
from ._event_log import EventLog, Watcher


@dataclass(frozen=True, slots=True, eq=False)
class LocalStream:
    """A stream that this process produces, as the hub passes it to `Store.add`.

    Attributes:
        log: The original event log, to which the hub appends.
        owner: An opaque hash of the stream's owner, or "" if it has none. Use it only for equality checks.
        retention: Seconds for which the stream must remain available after it ends.
        stop: A function that ends the stream and returns whether it was running. `stop(None)` cancels the stream with
            the reason "stop", and `stop(error)` ends it with `error`. Never blocks.
        key: An opaque hash of the `owner` and `key` arguments of `StreamHub.start`, or "" if there was no key.
        started: The start time, in microseconds since the Unix epoch.
    """

    log: EventLog
    owner: str
    retention: float
    stop: Callable[[ChatError | None], bool]
    key: str = ""
    started: int = field(default_factory=lambda: time.time_ns() // 1000)


class Store(ABC):
    """The base class of stores, through which one request finds a stream that another request started.

    A hub calls the methods from many threads at once. They may block briefly. All except `finish` raise NetworkError
    if the backend is unreachable.
    """

    @abstractmethod
    def add(self, stream: LocalStream) -> str:
        """Register `stream`, and return its id. Runs on the thread that calls `StreamHub.start`, before the model call.

        Args:
            stream: The stream, whose log is still empty.

        Returns:
            An unguessable stream id of up to 128 ASCII letters, digits, `-` and `_`.
        """

    @abstractmethod
    def finish(self, stream_id: str) -> None:
        """Record that the stream `stream_id` has finished, which starts its retention period. Must not raise.

        The log now has its terminal event, or is empty because the call never started.

        Args:
            stream_id: An id that `add` returned in this process.
        """

    @abstractmethod
    def watch(self, stream_id: str, owner: str) -> Watcher:
        """Subscribe to the events of the stream `stream_id`, if `owner` matches.

        Args:
            stream_id: An id that `add` returned, possibly in another process.
            owner: The hash of the requesting user, which must equal the stream's `owner`.

        Returns:
            A watcher of the original log, or of a replica that has all existing events and continues to be updated.

        Raises:
            UnknownStreamError: The id is unknown or has expired, or `owner` does not match.
        """

    @abstractmethod
    def cancel(self, stream_id: str, owner: str) -> bool:
        """Call `stop(None)` on the stream `stream_id` in the process that produces it, if `owner` matches.

        Args:
            stream_id: An id that `add` returned, possibly in another process.
            owner: The hash of the requesting user, which must equal the stream's `owner`.

        Returns:
            Whether the stream was still running.

        Raises:
            UnknownStreamError: The id is unknown or has expired, or `owner` does not match.
        """

    def newest_running(self, key: str) -> str | None:
        """Find the most recently started stream that has `key` and whose log has not ended.

        Override this method to support `StreamHub.find`.

        Args:
            key: The hash to compare with `LocalStream.key`.

        Returns:
            The stream id, or None if there is no such stream.

        Raises:
            ConfigError: The subclass does not override this method.
        """
        raise ConfigError(f"hub.find requires newest_running(key), which {type(self).__name__} does not implement")


def build_unknown_stream_error() -> UnknownStreamError:
    """Return the UnknownStreamError for an unknown stream id or a mismatched owner.

    Both cases have the same message, so that the error does not reveal which ids exist.
    """
    return UnknownStreamError("no such stream: stream_id is invalid, has expired, or belongs to another owner")
