"""Conversion of stored messages to UI messages.

A response is rendered by the same `AiSdkRenderer` as the live stream, and its chunks are then applied as `useChat`
applies them. A reload therefore shows exactly what the stream showed, and hides what it hid.
"""

from collections.abc import Collection
from functools import cache

import orjson

from .._types.output import Json
from ..wsgi._ai_sdk import AiSdkRenderer
from ..wsgi._events import encode_event, serialize_usage
from ..wsgi._start_event import encode_start_event
from ._messages import Message, Question, Response, has_assistant_message
from ._responses import has_tool_results

_DATA_PREFIX_LENGTH = len("data: ")
_TOOL_STATES_BY_CHUNK_TYPE = {
    "tool-input-start": "input-streaming",
    "tool-input-available": "input-available",
    "tool-approval-request": "approval-requested",
    "tool-approval-response": "approval-responded",
    "tool-output-available": "output-available",
    "tool-output-error": "output-error",
    "tool-output-denied": "output-denied",
}
_TOOL_PART_FIELDS = ("input", "output", "errorText", "providerExecuted")


def build_ui_message(message: Message, visible_events: Collection[str]) -> Json:
    """Return `message` as a UI message, with only the optional events in `visible_events`."""
    if isinstance(message, Question):
        return {"id": message.ui_id, "role": "user", "parts": message.parts}
    events = [encode_start_event(message.id, ()), *map(encode_event, message.events)]
    lines = AiSdkRenderer(visible_events, replay=True)(events, 1).split(b"\n\n")
    parts = _build_parts([orjson.loads(line[_DATA_PREFIX_LENGTH:]) for line in lines if line])
    return {"id": message.id, "role": "assistant", "parts": parts, "metadata": build_metadata(message)}


def build_metadata(response: Response) -> Json:
    usage = {name: value for name, value in serialize_usage(response.usage).items() if value is not None}
    metadata: Json = {
        "status": response.status,
        "usage": usage,
        "droppedMessageCount": response.dropped_message_count,
        "hasToolResults": has_tool_results(response),
    }
    if response.last_run:
        last_run = {_convert_to_camel_case(name): value for name, value in response.last_run.items()}
        is_question_omitted = response.rejection_cause == "content" and not has_assistant_message(response.history)
        metadata |= {"models": response.models, "lastRun": {**last_run, "isQuestionOmitted": is_question_omitted}}
    return metadata


@cache
def _convert_to_camel_case(name: str) -> str:
    first_word, *other_words = name.split("_")
    return first_word + "".join(map(str.capitalize, other_words))


def _build_parts(chunks: list[Json]) -> list[Json]:
    parts: list[Json] = []
    tool_parts: dict[str, Json] = {}
    for chunk in chunks:
        chunk_type = chunk["type"]
        match chunk_type.split("-", 1):
            case ["start", "step"]:
                parts.append({"type": "step-start"})
            case ["text", "start"]:
                parts.append({"type": "text", "text": "", "state": "streaming"})
            case ["reasoning", "start"]:
                parts.append({"type": "reasoning", "id": chunk["id"], "text": "", "state": "streaming"})
            case ["text" | "reasoning", "delta"]:
                parts[-1]["text"] += chunk["delta"]
            case ["text" | "reasoning", "end"]:
                parts[-1]["state"] = "done"
            case ["data" | "source", _] | ["file"]:
                parts.append(chunk)
            case ["tool", _] if chunk_type in _TOOL_STATES_BY_CHUNK_TYPE:
                call_id = chunk.get("toolCallId") or chunk["approvalId"]
                if call_id not in tool_parts:
                    tool_parts[call_id] = {"type": f"tool-{chunk['toolName']}", "toolCallId": call_id}
                    parts.append(tool_parts[call_id])
                _update_tool_part(tool_parts[call_id], chunk)
    return parts


def _update_tool_part(part: Json, chunk: Json) -> None:
    part["state"] = _TOOL_STATES_BY_CHUNK_TYPE[chunk["type"]]
    part |= {name: chunk[name] for name in _TOOL_PART_FIELDS if name in chunk}
    if "approvalId" in chunk:
        decision = {name: chunk[name] for name in ("approved", "reason") if name in chunk}
        part["approval"] = {"id": chunk["approvalId"], **decision}
