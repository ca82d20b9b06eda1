"""The tool calls at the end of a history that have no result, and validation of the `approvals` option."""

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from itertools import pairwise

from .._types.exceptions import ConfigError
from .._types.output import Json, ToolCall
from .._types.request import ChatRequest

verified_approval_ids: ContextVar[frozenset[str]] = ContextVar("verified_approval_ids", default=frozenset())
"""The ids of the decided tool calls whose approval request `ConversationService` has stored. None of them has run."""


def find_unanswered_calls(messages: Sequence[Json]) -> tuple[ToolCall, ...]:
    """Return the calls that have no result in the last message of `messages` that has tool calls.

    If a user message follows them, their `is_resumed` is False. If the model has already responded to that user
    message, the conversation has moved past the calls, and none is returned.
    """
    index = next((index for index in reversed(range(len(messages))) if "tool_calls" in messages[index]), None)
    if index is None:
        return ()
    later_messages = messages[index + 1 :]
    later_roles = [message["role"] for message in later_messages if message["role"] in ("user", "assistant")]
    if ("user", "assistant") in pairwise(later_roles):
        return ()
    answered_ids = {message["tool_call_id"] for message in later_messages if message["role"] == "tool"}
    calls = []
    for call in messages[index]["tool_calls"]:
        if call["id"] not in answered_ids:
            answered_ids.add(call["id"])  # one decision must not apply to two calls
            function = call["function"]
            is_resumed = "user" not in later_roles
            calls.append(
                ToolCall(
                    call["id"], function["name"], function["arguments"], runs_on_server=True, is_resumed=is_resumed
                )
            )
    return tuple(calls)


def check_approvals(request: ChatRequest, answered_call_ids: Collection[str]) -> None:
    """Raise ConfigError unless each key of `request.approvals` is an unanswered call in `request.messages`.

    `answered_call_ids` are the calls that an enclosing workflow has answered since the request was created.
    """
    if not request.approvals:
        return
    unanswered_ids = {call.id for call in find_unanswered_calls(request.messages)}
    for call_id in request.approvals:
        if call_id in unanswered_ids and call_id not in answered_call_ids:
            continue
        if call_id in answered_call_ids or any(message.get("tool_call_id") == call_id for message in request.messages):
            raise ConfigError(f"approvals: the tool call {call_id!r:.100} already has a result, and cannot run again")
        raise ConfigError(
            f"approvals: the history does not end in a tool call {call_id!r:.100}; "
            "pass the stored history, including the `messages` of the result that requested the approval"
        )
