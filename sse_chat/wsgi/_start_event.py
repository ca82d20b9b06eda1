"""The `start` event, which tells the "ai-sdk" format which UI message a hub stream creates or continues.

After an approval or a browser tool, `useChat` extends its last message. The response to its POST must contain only the
new chunks, but a resume clears the message, and must replay all of it. The event therefore contains the earlier events.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from orjson import dumps, loads

from .._protocols.message_helpers import text_of
from .._types.output import (
    DENIED_RESULT_TEXT,
    ApprovalRequestEvent,
    Json,
    ToolCall,
    ToolCallEvent,
    ToolOutput,
    ToolResultEvent,
)
from .._types.request import ChatOptions, ChatRequest, Prompt, build_request
from ._events import Event, encode_event, encode_output_event


def encode_start_event(message_id: str | None, earlier_events: Iterable[bytes], metadata: Json | None = None) -> bytes:
    """Encode a `start` event for the UI message `message_id`, which already consists of `earlier_events`.

    `metadata`, and later `metadata` events, replace the message metadata that the renderer would derive itself.
    """
    events = [event.decode() for event in earlier_events]
    return b"start " + dumps({"message_id": message_id, "events": events, "metadata": metadata})


def encode_result_event(call: ToolCall, message: Json) -> bytes:
    """Encode the `tool_result` event for `call` from its history message `message`."""
    text = text_of(message)
    is_error = bool(message.get("is_error"))
    output = ToolOutput(text, _parse_output(text), is_error=is_error, is_denied=text == DENIED_RESULT_TEXT)
    return encode_output_event(ToolResultEvent(call, output))


def build_decision_event(call_id: str, is_approved: bool, reason: str | None = None) -> Event:
    """Return the decision for the call `call_id`, with the user's `reason`. It occurs only among the earlier events."""
    reason_field = {} if reason is None else {"reason": reason}
    return "approval_response", {"id": call_id, "approved": is_approved, **reason_field}


def build_start_event(prompt: Prompt, options: ChatOptions, message_id: str | None) -> bytes | None:
    """Return the `start` event for a call with `prompt`, `options` and `message_id`, or None if it needs none."""
    messages = prompt.messages if isinstance(prompt, ChatRequest) else prompt
    match messages:
        case [*_, {"role": "assistant" | "tool"}]:
            request = build_request(prompt, options)
            return encode_start_event(message_id, _iter_earlier_events(request.messages, request.approvals or {}))
    return None if message_id is None else encode_start_event(message_id, ())


def _iter_earlier_events(history: Sequence[Json], approvals: Mapping[str, bool]) -> Iterator[bytes]:
    """Yield events for the assistant and tool messages that end `history`, and for the decisions in `approvals`."""
    messages = list(takewhile(lambda message: message["role"] in ("assistant", "tool"), reversed(history)))
    calls: dict[str, ToolCall] = {}
    for message in reversed(messages):
        text = text_of(message)
        if message["role"] == "assistant":
            if text:
                yield encode_output_event(text)
            for fields in message.get("tool_calls", ()):
                function = fields["function"]
                # `runs_on_server` also prevents the browser from running one of its own tools again.
                calls[fields["id"]] = ToolCall(
                    fields["id"], function["name"], function["arguments"], runs_on_server=True
                )
                yield encode_output_event(ToolCallEvent(calls[fields["id"]]))
        elif call := calls.pop(message["tool_call_id"], None):
            if text == DENIED_RESULT_TEXT:
                yield from _iter_decision_events(call, is_approved=False)
            yield encode_result_event(call, message)
    for call in calls.values():
        if call.id in approvals:
            yield from _iter_decision_events(call, is_approved=approvals[call.id])


def _iter_decision_events(call: ToolCall, *, is_approved: bool) -> Iterator[bytes]:
    yield encode_output_event(ApprovalRequestEvent(call))
    yield encode_event(build_decision_event(call.id, is_approved))


def _parse_output(text: str) -> object:
    """Return the object or array that the tool result `text` encodes, and otherwise `text`."""
    with suppress(ValueError):
        if isinstance(value := loads(text), dict | list):
            return value
    return text
