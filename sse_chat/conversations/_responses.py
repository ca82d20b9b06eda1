"""Pure functions on a `Response`: its open tool calls, and the effects of a run's output and of its end."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from .._types.output import DENIED_RESULT_TEXT, NOT_RUN_RESULT_TEXT, Json, ToolCall
from .._workflows.approvals import find_unanswered_calls
from ..wsgi._events import Event, decode_event
from ..wsgi._start_event import encode_result_event
from ._messages import Response
from ._store import MessageStatus

# Never change this text: the library recognizes such a result in a stored history by its text.
UNKNOWN_OUTCOME_TEXT = (
    "The outcome of this call is unknown: the server was interrupted, and the tool may or may not have run. "
    "Do not call it again before you have checked, or have asked the user."
)
_TEXT_EVENT_NAMES = ("content", "thinking")
_UNSTORED_EVENT_NAMES = ("start", "metadata", "retry", "done", "error", "cancelled")


def has_visible_output(response: Response) -> bool:
    """Return whether `response` has text other than whitespace, a tool call or a file. Reasoning does not count."""
    return any(
        name in ("tool_call", "file") or (name == "content" and data["text"].strip()) for name, data in response.events
    )


def has_tool_results(response: Response) -> bool:
    """Return whether a tool of `response` has run, or may have run."""
    return any(
        message["role"] == "tool" and message["content"] not in (DENIED_RESULT_TEXT, NOT_RUN_RESULT_TEXT)
        for message in response.history
    )


def append_events(stored_events: list[Event], new_events: Iterable[Event]) -> list[Event]:
    """Return `stored_events` followed by `new_events`, with each sequence of deltas merged into one event."""
    events: list[Event] = []
    streamed_call_ids = set()
    for name, group in groupby([*stored_events, *new_events], lambda event: event[0]):
        if name in _TEXT_EVENT_NAMES:
            events.append((name, {"text": "".join([data["text"] for _, data in group])}))
        elif name == "tool_arguments":  # only the position of a call's first fragment affects the final message
            for _, data in group:
                if data["id"] not in streamed_call_ids:
                    streamed_call_ids.add(data["id"])
                    events.append((name, {**data, "text": ""}))
        elif name not in _UNSTORED_EVENT_NAMES:
            events += group
    return events


def append_history(history: list[Json], new_messages: list[Json]) -> list[Json]:
    """Return `history` followed by the `new_messages` of another run. Text that continues the last message joins it."""
    match history[-1:], new_messages[:1]:
        case [{"role": "assistant", "content": str(start)} as last], [{"role": "assistant"} as first]:
            if "tool_calls" not in last:
                return [*history[:-1], {**first, "content": start + (first["content"] or "")}, *new_messages[1:]]
    return [*history, *new_messages]


def list_pending_approvals(response: Response) -> list[ToolCall]:
    """Return the calls of `response` whose approval was requested, and that have no decision and no result."""
    undecided_ids = _collect_call_ids(response, "approval_request") - _collect_call_ids(response, "approval_response")
    return [call for call in find_unanswered_calls(response.history) if call.id in undecided_ids]


def list_pending_browser_calls(response: Response) -> list[ToolCall]:
    """Return the calls of `response` that the browser must execute, and that have no result."""
    browser_call_ids = {
        data["id"] for name, data in response.events if name == "tool_call" and not data.get("runs_on_server")
    }
    browser_call_ids -= _collect_call_ids(response, "approval_request")
    return [call for call in find_unanswered_calls(response.history) if call.id in browser_call_ids]


def finish_response(response: Response, status: MessageStatus, citations: Iterable[Json] = ()) -> Response:
    """Return `response` as it is after its run has ended with `status` and `citations`.

    A call that has no result and is not pending may have started. It gets a result, so that it can never run again.
    """
    pending_ids = {call.id for call in (*list_pending_approvals(response), *list_pending_browser_calls(response))}
    unknown_results = [
        {"role": "tool", "tool_call_id": call.id, "content": UNKNOWN_OUTCOME_TEXT, "is_error": True}
        for call in find_unanswered_calls(response.history)
        if call.id not in pending_ids
    ]
    events = [*response.events, *_iter_missing_result_events(response), ("end", {"citations": list(citations)})]
    return replace(response, status=status, events=events, history=[*response.history, *unknown_results])


def _iter_missing_result_events(response: Response) -> Iterator[Event]:
    """Yield an event for each tool that has a result in `response.history`, but whose run ended before the event."""
    reported_ids = _collect_call_ids(response, "tool_result") | _collect_call_ids(response, "browser_result")
    names_by_call_id = {data["id"]: data["name"] for name, data in response.events if name == "tool_call"}
    for message in response.history:
        call_id = message.get("tool_call_id", "")
        has_run = message["content"] not in (UNKNOWN_OUTCOME_TEXT, NOT_RUN_RESULT_TEXT)
        if call_id in names_by_call_id and call_id not in reported_ids and has_run:
            yield decode_event(encode_result_event(ToolCall(call_id, names_by_call_id[call_id]), message))


def _collect_call_ids(response: Response, event_name: str) -> set[str]:
    return {data["id"] for name, data in response.events if name == event_name}
