"""The internal encoding of a stream's events, which is the input of every output format.

An event is one line of UTF-8: the event name, a space, and the data as JSON. JSON escapes line breaks, so no text can
terminate an event or inject another, and a store can treat events as opaque bytes.
"""

from collections.abc import Callable
from typing import Any

from orjson import Fragment, dumps, loads

from .._concurrency.log import log
from .._executor.stream import StreamItem
from .._framing.lenient_json import serialize_json
from .._types.exceptions import CallbackError, ChatError, StreamCancelled
from .._types.output import (
    ApprovalRequestEvent,
    DataEvent,
    FileEvent,
    Json,
    ThinkingEvent,
    ToolArgumentsDelta,
    ToolCallEvent,
    ToolResultEvent,
)
from .._types.results import ChatResult
from .._types.usage import Usage

TERMINAL_EVENT_PREFIXES = (b"done ", b"error ", b"cancelled ")
AI_SDK_EVENT_NAMES = ("start", "tool_arguments", "metadata", "retry")
"""The events that only the "ai-sdk" format renders."""

SYNTHETIC_EVENT_NUMBER = 0
"""The number of a terminal event that has no position in the log, such as the error after a worker was killed."""
SYNTHETIC_EVENT_ID = "end"
"""The SSE `id` of an event whose number is `SYNTHETIC_EVENT_NUMBER`."""

_CLIENT_USAGE_FIELDS = ("prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens", "reasoning_tokens")
"""The fields of `Usage` that are sent to the browser. The cost is deliberately excluded."""

type EventRenderer = Callable[[list[bytes], int], bytes]
"""A function of `(events, first_event_number)` that returns the bytes to send. Events are numbered from 1."""

type Event = tuple[str, Any]
"""The name and the JSON data of an event."""


def encode_event(event: Event) -> bytes:
    name, data = event
    return b"%b %b" % (name.encode(), dumps(data))


def decode_event(event: bytes) -> Event:
    name, _, data = event.partition(b" ")
    return name.decode(), loads(data)


def encode_output_event(item: StreamItem) -> bytes:
    """Encode `item` as a non-terminal event. If `item` is a `str`, the result is a `content` event."""
    if isinstance(item, str):
        return b'content {"text":%b}' % dumps(item)
    if isinstance(item, ThinkingEvent):
        return b'thinking {"text":%b}' % dumps(item.text)
    if isinstance(item, DataEvent):
        return b"data " + dumps({"name": item.name, "data": _encode_payload(item.data)})
    if isinstance(item, ToolArgumentsDelta):
        return b"tool_arguments " + dumps({"id": item.call_id, "name": item.name, "text": item.text})
    if isinstance(item, FileEvent):
        return b"file " + dumps({"media_type": item.media_type, "url": item.url})
    return b"%b %b" % (item.type.encode(), dumps(_build_tool_fields(item)))


def _build_tool_fields(event: ToolCallEvent | ToolResultEvent | ApprovalRequestEvent) -> Json:
    """Return the JSON fields of `event`. The flags other than `is_error` are omitted if they are false."""
    call = event.call
    fields: Json = {"id": call.id, "name": call.name}
    flags = {"is_resumed": call.is_resumed}
    if isinstance(event, ToolResultEvent):
        fields |= {"output": _encode_payload(event.output.value), "is_error": event.output.is_error}
        flags["is_denied"] = event.output.is_denied
    else:
        fields["arguments"] = call.arguments
        flags["runs_on_server"] = call.runs_on_server and isinstance(event, ToolCallEvent)
    return fields | {name: True for name, is_set in flags.items() if is_set}


def _encode_payload(value: object) -> Fragment:
    """Serialize `value` separately, so that the enclosing event does not count toward orjson's depth limit."""
    return Fragment(serialize_json(value) or "null")


def encode_terminal_event(result: ChatResult, error: ChatError | None) -> bytes:
    """Encode `result` and `error` as a terminal event.

    The event is `done` if `error` is None, `cancelled` if `error` is a StreamCancelled, and `error` otherwise.

    An `error` event contains the class name of `error` but not its message, because a message from the vendor or the
    application may contain data that must not reach a browser.
    """
    if isinstance(error, CallbackError) and not error.is_from_callback:
        log.error("A workflow raised an exception; the browser receives only CallbackError", exc_info=error.__cause__)
    optional_fields: Json = {}
    if result.total_usage.total_tokens:
        optional_fields["usage"] = serialize_usage(result.total_usage)
    if result.citations:
        optional_fields["citations"] = result.citations
    if isinstance(error, StreamCancelled):
        return b"cancelled " + dumps({"reason": error.reason, "stats": result.stats.figures(), **optional_fields})
    if error:
        return b"error " + dumps({"kind": type(error).__name__, **optional_fields})
    status_fields = {"finish_reason": _get_finish_reason(result), "is_whole": result.is_whole}
    return b"done " + dumps({**status_fields, "usage": None, "stats": result.stats.figures(), **optional_fields})


def _get_finish_reason(result: ChatResult) -> str | None:
    """Return `result.finish_reason`, or "incomplete" if that reason implies success but `result.is_whole` is False."""
    if not result.is_whole and (result.finish_reason or "stop") in ("stop", "tool_calls"):
        return "incomplete"
    return result.finish_reason


def serialize_usage(usage: Usage) -> Json:
    fields = {name: getattr(usage, name) for name in _CLIENT_USAGE_FIELDS}
    if usage.estimated:
        fields["estimated"] = True
    return fields


def encode_lines(events: list[bytes], first_event_number: int = 1) -> bytes:
    """Return `events` with a line break after each, which is the format used between processes.

    `first_event_number` is unused. The parameter makes this function an `EventRenderer`.
    """
    return b"\n".join([*events, b""])


class EventSplitter:
    """An incremental decoder for the output of `encode_lines`, which may arrive in arbitrary chunks."""

    def __init__(self) -> None:
        self._incomplete_event = bytearray()

    def split_events(self, data: bytes) -> list[bytes]:
        """Append `data` to the buffered input, and return the complete events. An incomplete event stays buffered."""
        *events, remainder = data.split(b"\n")
        if events and self._incomplete_event:
            events[0] = bytes(self._incomplete_event) + events[0]
            self._incomplete_event.clear()
        self._incomplete_event += remainder
        return events
