"""Parsing and serialization of server-sent events, as specified in section 9.2 of the WHATWG HTML standard."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from .._types.exceptions import ConfigError
from .._types.size_limits import MAX_EVENT_BYTES
from .._types.validation import check_count
from .lines import LineSplitter, build_size_error

_LINE_TERMINATOR = re.compile("\r\n|\r|\n")
_MAX_RETRY_DIGITS = 99  # `int` raises ValueError for a very long string of digits


@dataclass(frozen=True, slots=True)
class ServerSentEvent:
    """One event of an event stream.

    Attributes:
        data: The payload. Multiple `data` lines are joined with a line feed.
        event: The event type. Defaults to `message`.
        id: The last event ID that the stream has set, in this event or an earlier one. Empty if there is none.
        retry: The last reconnection time that the stream has set, in milliseconds, or None.
    """

    data: str = ""
    event: str = "message"
    id: str = ""
    retry: int | None = None


def decode(chunks: Iterable[bytes]) -> Iterator[ServerSentEvent]:
    """Parse the byte chunks `chunks` incrementally as a stream of server-sent events.

    Args:
        chunks: The bytes of the stream, split at arbitrary positions. Consumed lazily by the returned iterator.

    Returns:
        An iterator over the events that a browser would dispatch. A final event with no terminating blank line is
        discarded.

    Raises:
        ProtocolError: An event exceeds 16 MiB. Raised during iteration.
    """
    line_batches = map(LineSplitter().feed_bytes, map(bytes, chunks))
    return EventAssembler().iter_events(chain.from_iterable(line_batches))


def split_field(line: bytes) -> tuple[bytes, bytes]:
    """Return the field name and the value of `line`. The name is empty for a comment."""
    name, _, value = line.partition(b":")
    return name, value.removeprefix(b" ")


class EventAssembler:
    """An incremental parser that combines lines into events."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._event_type = ""
        self._last_event_id = ""
        self._retry_milliseconds: int | None = None

    @property
    def has_pending_data(self) -> bool:
        """Whether the current event has `data` lines, but no terminating blank line yet."""
        return bool(self._data)

    def iter_events(self, lines: Iterable[bytes]) -> Iterator[ServerSentEvent]:
        """Pass each of `lines` to `feed_line` lazily, and return an iterator over the completed events."""
        return filter(None, map(self.feed_line, lines))

    def feed_line(self, line: bytes) -> ServerSentEvent | None:
        """Parse `line`. Return the pending event if `line` is blank and the event has data, and otherwise None."""
        if not line:
            data = self._data
            event_type = self._event_type or "message"
            self._data = bytearray()
            self._event_type = ""
            if not data:
                return None
            text = data[:-1].decode(errors="replace")  # without the final line feed
            return ServerSentEvent(text, event_type, self._last_event_id, self._retry_milliseconds)
        name, value = split_field(line)
        if name == b"data":
            self._data += value + b"\n"
            if len(self._data) > MAX_EVENT_BYTES:
                raise build_size_error("an event", MAX_EVENT_BYTES)
        elif name == b"event":
            self._event_type = value.decode(errors="replace")
        elif name == b"id" and b"\0" not in value:
            self._last_event_id = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit() and len(value) <= _MAX_RETRY_DIGITS:
            self._retry_milliseconds = int(value)
        return None


def encode(event: ServerSentEvent) -> bytes:
    """Serialize `event` in the `text/event-stream` format.

    Each line of `event.data` becomes a separate `data` field, so the data cannot inject another field or event.

    Args:
        event: The event to serialize.

    Returns:
        The event in UTF-8, including the terminating blank line.

    Raises:
        ConfigError: `event.event` or `event.id` contains a line break, `event.id` contains NUL, or `event.retry` is
            not a non-negative integer. The format cannot represent these values.
    """
    if _LINE_TERMINATOR.search(event.event + event.id) or "\0" in event.id:
        raise ConfigError("the event and id fields must not contain a line break, and id must not contain NUL")
    lines = [f"event: {event.event}"] if event.event not in ("", "message") else []
    if event.id:
        lines.append(f"id: {event.id}")
    if event.retry is not None:
        check_count("retry", event.retry, minimum=0)
        lines.append(f"retry: {event.retry}")
    lines += [f"data: {line}" for line in _LINE_TERMINATOR.split(event.data)]
    return ("\n".join(lines) + "\n\n").encode(errors="replace")
