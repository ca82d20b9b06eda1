"""The request body builder for the OpenAI Responses protocol.

Requests are stateless: each one contains the complete history, and the server stores nothing.
"""

import re

from ..._framing.lenient_json import coerce_dict, coerce_list, coerce_str, parse_lenient_json
from ..._types.attachments import Attachment, attachment_in
from ..._types.exceptions import ConfigError
from ..._types.output import Json
from ..._types.request import ChatRequest
from ..message_helpers import (
    acceptable_id,
    build_sampling_fields,
    is_unedited,
    mentions_json,
    own_state,
    parts_of,
    text_of,
    without_unset,
)
from ..schemas import JSON_INSTRUCTION, build_strict_schema
from .client_tools import drop_calls_without_output, restore_custom_calls

_TOOL_CALL_ID_PATTERN = re.compile(r".{1,64}")


def build_responses_body(request: ChatRequest, state_owner: str) -> Json:
    """Return the Responses request body for `request`, without `model` and `stream`.

    Only state stored by `state_owner` is replayed. Raises ConfigError if `request.stop` is not empty.
    """
    if request.stop:
        raise ConfigError("the Responses API does not support stop sequences; omit stop, or use the OpenAI provider")
    instructions, input_items = _convert_messages(request, state_owner)
    return build_sampling_fields(request) | without_unset(
        instructions=instructions,
        input=input_items,
        store=False,
        max_output_tokens=request.max_tokens,
        reasoning=_convert_thinking(request.thinking),
        tools=[_convert_tool(tool) for tool in request.tools] if request.tools else None,
        tool_choice=_convert_tool_choice(request.tool_choice),
        text=_convert_response_format(request.response_format),
    )


def _convert_messages(request: ChatRequest, state_owner: str) -> tuple[str | None, list[Json]]:
    """Convert `request.messages` to (`instructions`, `input` items). Only state stored by `state_owner` is replayed.

    `instructions` is the text of a leading system message, or None.
    """
    messages = list(request.messages)
    instructions = None
    if len(messages) > 1 and messages[0]["role"] == "system" and _is_text_only(messages[0]):
        instructions = text_of(messages.pop(0))
    # JSON mode requires the word "JSON" in `input`. The API does not search `instructions` for it.
    if request.response_format == {"type": "json_object"} and not mentions_json(messages):
        messages.insert(0, {"role": "developer", "content": JSON_INSTRUCTION})
    input_items: list[Json] = []
    for message in messages:
        role = message["role"]
        if role == "assistant":
            input_items += _convert_assistant_message(message, state_owner)
        elif role == "tool":
            input_items.append(_convert_tool_result(message))
        else:
            input_items.append({"role": role, "content": _convert_content(message)})
    return instructions, restore_custom_calls(input_items, request.tools)


def _is_text_only(message: Json) -> bool:
    return all(part["type"] == "text" for part in parts_of(message))


def _convert_content(message: Json) -> str | list[Json]:
    content = message["content"]
    if isinstance(content, str):
        return content
    return [_convert_part(part) for part in content]


def _convert_part(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    attachment = attachment_in(part)
    if attachment is None:
        return part
    return _convert_attachment(attachment, declared_fields=part[part["type"]])


def _convert_attachment(attachment: Attachment, declared_fields: Json) -> Json:
    if attachment.is_image:
        source = {"image_url": attachment.source_url} if attachment.source_url else {"file_id": attachment.file_id}
        return {"type": "input_image", **source, "detail": declared_fields.get("detail", "auto")}
    if attachment.data:
        return {"type": "input_file", "filename": attachment.name, "file_data": attachment.source_url}
    if attachment.url:
        return {"type": "input_file", "file_url": attachment.url}
    return {"type": "input_file", "file_id": attachment.file_id}


def _convert_assistant_message(message: Json, state_owner: str) -> list[Json]:
    """Convert the assistant `message` to `input` items.

    If `message` is unedited and has provider state from `state_owner`, the stored items are used. Otherwise, the items
    are built from its text and tool calls.
    """
    stored_items = drop_calls_without_output(own_state(message, state_owner, items=list).get("items", []))
    # With a JSON `response_format`, commentary was delivered as thinking, so the content of `message` excludes it.
    items_without_commentary = [item for item in stored_items if item.get("phase") != "commentary"]
    if stored_items and (
        _matches_stored_state(message, stored_items) or _matches_stored_state(message, items_without_commentary)
    ):
        return [_sanitize_tool_call_id(item) for item in stored_items]
    items: list[Json] = []
    text = text_of(message)
    if text.strip():
        items.append({"type": "message", "role": "assistant", "content": text})
    items += [_convert_tool_call(tool_call) for tool_call in message.get("tool_calls") or ()]
    return items


def _matches_stored_state(message: Json, stored_items: list[Json]) -> bool:
    """Return whether `message` has the same text and tool calls as `stored_items`."""
    message_items = [item for item in stored_items if item.get("type") == "message"]
    parts = [coerce_dict(part) for item in message_items for part in coerce_list(item.get("content"))]
    stored_text = "".join(coerce_str(part.get("text") or part.get("refusal")) for part in parts)
    call_items = [item for item in stored_items if item.get("type") == "function_call"]
    stored_ids = [item.get("call_id") for item in call_items]
    stored_calls = [(item.get("name"), parse_lenient_json(coerce_str(item.get("arguments")))) for item in call_items]
    return is_unedited(message, stored_text, stored_ids, stored_calls)


def _sanitize_tool_call_id(item: Json) -> Json:
    """Return a copy of `item` whose `call_id` is replaced if it does not match `_TOOL_CALL_ID_PATTERN`.

    An item whose type is not `function_call` is returned unchanged.
    """
    if item.get("type") != "function_call":
        return item
    return item | {"call_id": acceptable_id(item["call_id"], _TOOL_CALL_ID_PATTERN)}


def _convert_tool_call(tool_call: Json) -> Json:
    return {
        "type": "function_call",
        "call_id": acceptable_id(tool_call["id"], _TOOL_CALL_ID_PATTERN),
        "name": tool_call["function"]["name"],
        "arguments": tool_call["function"]["arguments"],
    }


def _convert_tool_result(message: Json) -> Json:
    call_id = acceptable_id(message["tool_call_id"], _TOOL_CALL_ID_PATTERN)
    return {"type": "function_call_output", "call_id": call_id, "output": _convert_content(message)}


def _flatten_declaration(declaration: Json) -> Json:
    """Convert `declaration` from `{"type": T, T: fields}` (Chat Completions) to `{"type": T, **fields}` (Responses)."""
    declaration_type = declaration["type"]
    return {"type": declaration_type, **declaration.get(declaration_type, {})}


def _convert_tool(tool: Json) -> Json:
    if tool["type"] != "function":
        return tool
    # In this API, `strict` defaults to True, which would make the optional parameters of the tool required.
    default_fields = {"parameters": {"type": "object", "properties": {}}, "strict": False}
    return default_fields | build_strict_schema(_flatten_declaration(tool), "parameters")


def _convert_tool_choice(tool_choice: str | Json | None) -> str | Json | None:
    if isinstance(tool_choice, dict):
        return _flatten_declaration(tool_choice)
    return tool_choice


def _convert_response_format(response_format: Json | None) -> Json | None:
    if not response_format:
        return None
    text_format = build_strict_schema(_flatten_declaration(response_format), "schema")
    if response_format["type"] == "json_schema":
        # Like a tool, a schema is strict only if the request sets `strict`.
        text_format = {"strict": False} | text_format
    return {"format": text_format}


def _convert_thinking(thinking: bool | str | None) -> Json | None:
    if thinking is None:
        return None
    if not thinking:
        return {"effort": "none"}
    effort = "medium" if thinking in (True, "default") else thinking
    return {"effort": effort, "summary": "auto"}
