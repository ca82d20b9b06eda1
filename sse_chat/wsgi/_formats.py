"""Selection of the output format and of the event types that are sent to a browser."""

from collections.abc import Iterable
from functools import partial
from typing import Literal, get_args

from .._types.exceptions import ConfigError
from .._types.validation import check_type, describe_unknown_name
from . import _ai_sdk
from ._events import AI_SDK_EVENT_NAMES, SYNTHETIC_EVENT_ID, SYNTHETIC_EVENT_NUMBER, EventRenderer

type FormatName = Literal["sse", "ai-sdk"]
type OptionalEventName = Literal["thinking", "tool_call", "tool_result"]
type VisibleEvents = OptionalEventName | Iterable[OptionalEventName]

DEFAULT_VISIBLE_EVENTS: VisibleEvents = ("thinking", "tool_call")
_OPTIONAL_EVENTS: tuple[str, ...] = get_args(OptionalEventName.__value__)


def create_renderer(
    format_name: str, show: VisibleEvents, message_id: str | None = None, *, replay: bool = False
) -> tuple[EventRenderer, dict[str, str]]:
    """Return a renderer for one response in the format `format_name`, and the HTTP headers that the format requires.

    `show` names the optional events to render. Pass `message_id` only for a resumable stream. For `replay`, see
    `AiSdkRenderer`. Raises ConfigError if `format_name` is not a `FormatName`, or `show` is not an iterable of names
    from `_OPTIONAL_EVENTS`.
    """
    format_names = get_args(FormatName.__value__)
    if format_name not in format_names:
        raise ConfigError(describe_unknown_name("format", format_name, format_names))
    visible_events = parse_visible_events(show)
    if format_name == "ai-sdk":
        return _ai_sdk.AiSdkRenderer(visible_events, message_id, replay=replay), _ai_sdk.RESPONSE_HEADERS
    hidden_events = [name for name in (*_OPTIONAL_EVENTS, *AI_SDK_EVENT_NAMES) if name not in visible_events]
    hidden_prefixes = tuple(f"{name} ".encode() for name in hidden_events)
    render_events = _render_resumable_sse if message_id else _render_sse
    return partial(render_events, hidden_prefixes), {}


def parse_visible_events(show: VisibleEvents) -> list[OptionalEventName]:
    """Validate `show` and return its event names. A string is treated as a single name.

    Raises ConfigError if `show` is not iterable, or contains a name that is not in `_OPTIONAL_EVENTS`.
    """
    check_type("show", show, Iterable, f"a list of any of: {', '.join(_OPTIONAL_EVENTS)}")
    event_names = [show] if isinstance(show, str) else list(show)
    for event_name in event_names:
        if event_name not in _OPTIONAL_EVENTS:
            raise ConfigError(f"show: {describe_unknown_name('event', event_name, _OPTIONAL_EVENTS)}")
    return event_names


def _render_sse(hidden_prefixes: tuple[bytes, ...], events: list[bytes], first_event_number: int) -> bytes:
    """Render `events` as SSE without ids, omitting those that start with one of `hidden_prefixes`.

    `first_event_number` is unused. The `EventRenderer` signature requires it.
    """
    return b"".join(
        [
            b"event: %b\n\n" % event.replace(b" ", b"\ndata: ", 1)
            for event in events
            if not event.startswith(hidden_prefixes)
        ]
    )


def _render_resumable_sse(hidden_prefixes: tuple[bytes, ...], events: list[bytes], first_event_number: int) -> bytes:
    """Render `events` as SSE with ids, omitting those that start with one of `hidden_prefixes`.

    The ids are consecutive numbers that start at `first_event_number`. If `first_event_number` is
    `SYNTHETIC_EVENT_NUMBER`, the id is `SYNTHETIC_EVENT_ID`.
    """
    if first_event_number == SYNTHETIC_EVENT_NUMBER:
        return b"id: %b\n%b" % (SYNTHETIC_EVENT_ID.encode(), _render_sse(hidden_prefixes, events, first_event_number))
    return b"".join(
        [
            b"id: %d\nevent: %b\n\n" % (event_number, event.replace(b" ", b"\ndata: ", 1))
            for event_number, event in enumerate(events, first_event_number)
            if not event.startswith(hidden_prefixes)
        ]
    )
