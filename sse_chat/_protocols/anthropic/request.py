"""The request body builder for the Anthropic Messages protocol."""

import re
from collections.abc import Iterator

from ..._framing.lenient_json import coerce_str
from ..._types.attachments import Attachment, attachment_in, check_media_type, decode_text
from ..._types.output import Json
from ..._types.request import ChatRequest
from ..message_helpers import (
    acceptable_id,
    arguments_of,
    build_sampling_fields,
    get_parts_with_cache_control,
    is_unedited,
    own_state,
    without_unset,
)
from ..schemas import build_claude_json_instruction, build_claude_schema, build_claude_tool_schema, schema_of
from ..turns import merge_adjacent_turns

THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")

_TOOL_CALL_ID_PATTERN = re.compile(r"[A-Za-z0-9_-]+")
_TOOL_CALL_ID_FIELD_BY_BLOCK_TYPE = {"tool_use": "id", "tool_result": "tool_use_id"}
_TOOL_CHOICE_MODES = {"auto": "auto", "none": "none", "required": "any"}
_THINKING_EFFORT_OVERRIDES = {"minimal": "low", "default": None}
_BINARY_MEDIA_TYPES = ("application/pdf", "image/png", "image/jpeg", "image/gif", "image/webp")

type _ConvertedMessage = tuple[str, list[Json]]
"""The role and the content blocks of one message."""


def build_messages_body(request: ChatRequest, state_owner: str, default_max_tokens: int) -> Json:
    """Return the Messages request body for `request`, without `model` and `stream`.

    Only state stored by `state_owner` is replayed. `default_max_tokens` applies if `request.max_tokens` is not set.
    """
    system_blocks, turns = _convert_messages(request, state_owner)
    if json_instruction := build_claude_json_instruction(request.response_format):
        system_blocks.append({"type": "text", "text": json_instruction})
    output_config = without_unset(
        format=_convert_response_format(request.response_format),
        effort=_convert_thinking_effort(request.thinking),
    )
    return build_sampling_fields(request) | without_unset(
        messages=turns,
        max_tokens=request.max_tokens or default_max_tokens,
        system=_simplify_content(system_blocks) or None,
        stop_sequences=list(request.stop) if request.stop else None,
        thinking=_convert_thinking(request.thinking),
        tools=[_convert_tool(tool) for tool in request.tools] if request.tools else None,
        tool_choice=_convert_tool_choice(request.tool_choice),
        output_config=output_config or None,
    )


def _convert_messages(request: ChatRequest, state_owner: str) -> tuple[list[Json], list[Json]]:
    """Convert `request.messages` to (system blocks, turns). Only state stored by `state_owner` is replayed."""
    system_blocks: list[Json] = []
    converted_messages: list[_ConvertedMessage] = []
    for message in request.messages:
        role = message["role"]
        if role in ("system", "developer"):
            system_blocks += _convert_content(message)
        elif role == "assistant":
            converted_messages.append((role, _convert_assistant_message(message, state_owner)))
        elif role == "tool":
            converted_messages.append((role, _convert_tool_result(message)))
        else:
            converted_messages.append((role, _convert_content(message)))
    # The API requires the results of parallel tool calls to be in one turn.
    merged_turns = merge_adjacent_turns(
        _drop_unpaired_server_tool_blocks(converted_messages), request.messages[-1]["role"]
    )
    turns: list[Json] = [{"role": role, "content": blocks} for role, blocks in merged_turns]
    _strip_prefill_whitespace(turns[-1])
    _sanitize_tool_call_ids(turns)
    for turn in turns:
        turn["content"] = _simplify_content(turn["content"])
    return system_blocks, turns


def _drop_unpaired_server_tool_blocks(messages: list[_ConvertedMessage]) -> Iterator[_ConvertedMessage]:
    """Yield `messages` without unpaired server-side tool calls and results, and without trailing thinking blocks.

    A server-side call needs its result, which can be in a later message. Calls in the latest message, not counting
    tool results, are exempt: the API paused that turn, and runs them when it resumes.
    """
    assistant_blocks = [block for role, blocks in messages if role == "assistant" for block in blocks]
    call_ids = {coerce_str(block.get("id")) for block in assistant_blocks if _is_server_tool_call(block)}
    result_ids = {coerce_str(block["tool_use_id"]) for block in assistant_blocks if "tool_use_id" in block}
    latest_index = max((index for index, (role, blocks) in enumerate(messages) if role != "tool" and blocks), default=0)

    def is_result_without_call(block: Json) -> bool:
        return "tool_use_id" in block and coerce_str(block["tool_use_id"]) not in call_ids

    def is_call_without_result(block: Json) -> bool:
        return _is_server_tool_call(block) and coerce_str(block.get("id")) not in result_ids

    for index, (role, blocks) in enumerate(messages):
        if role == "assistant":
            blocks = [block for block in blocks if not is_result_without_call(block)]
            if index != latest_index:
                blocks = [block for block in blocks if not is_call_without_result(block)]
            _remove_trailing_thinking(blocks)
        yield role, blocks


def _is_server_tool_call(block: Json) -> bool:
    return coerce_str(block.get("type")).endswith("_tool_use")


def _remove_trailing_thinking(blocks: list[Json]) -> None:
    """Remove trailing thinking blocks from `blocks`, in place.

    A turn from a cancelled response can end with such blocks, and the API rejects them.
    """
    while blocks and blocks[-1].get("type") in THINKING_BLOCK_TYPES:
        blocks.pop()


def _strip_prefill_whitespace(last_turn: Json) -> None:
    """Strip trailing whitespace from `last_turn` if it is an assistant turn (a prefill), as the API requires."""
    blocks = last_turn["content"]
    if last_turn["role"] == "assistant" and blocks[-1].get("type") == "text":
        blocks[-1] = {**blocks[-1], "text": blocks[-1]["text"].rstrip()}


def _sanitize_tool_call_ids(turns: list[Json]) -> None:
    """Replace each id that does not match `_TOOL_CALL_ID_PATTERN` in the tool calls and tool results of `turns`."""
    for turn in turns:
        for index, block in enumerate(turn["content"]):
            if id_field := _TOOL_CALL_ID_FIELD_BY_BLOCK_TYPE.get(block.get("type")):
                call_id = acceptable_id(str(block.get(id_field)), _TOOL_CALL_ID_PATTERN)
                turn["content"][index] = {**block, id_field: call_id}


def _simplify_content(blocks: list[Json]) -> str | list[Json]:
    """Return `blocks[0]["text"]` if `blocks` is one text block with no other fields, and otherwise `blocks`."""
    is_plain_text = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return str(blocks[0]["text"]) if is_plain_text else blocks


def _convert_content(message: Json) -> list[Json]:
    """Return the content blocks of `message`, without blank text blocks, which the API rejects."""
    parts = get_parts_with_cache_control(message)
    return [_convert_part(part) for part in parts if part["type"] != "text" or part["text"].strip()]


def _convert_part(part: Json) -> Json:
    if attachment := attachment_in(part):
        block = _convert_attachment(attachment)
    elif part["type"] == "text":
        block = {"type": "text", "text": part["text"]}
    else:
        return part
    return block | _convert_cache_control(part)


def _convert_cache_control(message_or_part: Json) -> Json:
    return without_unset(cache_control=message_or_part.get("cache_control"))


def _convert_attachment(attachment: Attachment) -> Json:
    source = _build_attachment_source(attachment)
    if attachment.is_image:
        return {"type": "image", "source": source}
    return without_unset(type="document", source=source, title=attachment.filename or None)


def _build_attachment_source(attachment: Attachment) -> Json:
    if attachment.data and attachment.is_text:
        return {"type": "text", "media_type": "text/plain", "data": decode_text(attachment)}
    if attachment.data:
        check_media_type(attachment, _BINARY_MEDIA_TYPES, "The Messages API")
        return {"type": "base64", "media_type": attachment.media_type, "data": attachment.data}
    if attachment.url:
        return {"type": "url", "url": attachment.url}
    return {"type": "file", "file_id": attachment.file_id}


def _convert_assistant_message(message: Json, state_owner: str) -> list[Json]:
    """Convert the assistant `message` to content blocks.

    If `message` is unedited and has provider state from `state_owner`, the stored blocks are returned. Otherwise, the
    blocks are built from its content and tool calls, and only the stored thinking blocks are reused.
    """
    stored_blocks: list[Json] = own_state(message, state_owner, blocks=list).get("blocks", [])
    if stored_blocks and _matches_stored_state(message, stored_blocks):
        blocks = list(stored_blocks)
    else:
        blocks = [block for block in stored_blocks if block.get("type") in THINKING_BLOCK_TYPES]
        blocks += _convert_content(message)
        blocks += [_convert_tool_call(tool_call) for tool_call in message.get("tool_calls") or ()]
    if blocks and not any("cache_control" in block for block in blocks):
        blocks[-1] = {**blocks[-1], **_find_cache_control(message)}
    return blocks


def _matches_stored_state(message: Json, stored_blocks: list[Json]) -> bool:
    """Return whether `message` has the same text and tool calls as `stored_blocks`."""
    stored_text = "".join(coerce_str(block.get("text")) for block in stored_blocks if block.get("type") == "text")
    tool_uses = [block for block in stored_blocks if block.get("type") == "tool_use"]
    stored_ids = [tool_use.get("id") for tool_use in tool_uses]
    stored_calls = [(tool_use.get("name"), tool_use.get("input")) for tool_use in tool_uses]
    return is_unedited(message, stored_text, stored_ids, stored_calls)


def _find_cache_control(message: Json) -> Json:
    """Return the `cache_control` field of `message`, or else of its first part that has one, or else {}."""
    for message_or_part in (message, *get_parts_with_cache_control(message)):
        if "cache_control" in message_or_part:
            return _convert_cache_control(message_or_part)
    return {}


def _convert_tool_call(tool_call: Json) -> Json:
    return {
        "type": "tool_use",
        "id": tool_call["id"],
        "name": tool_call["function"]["name"],
        "input": arguments_of(tool_call),
    }


def _convert_tool_result(message: Json) -> list[Json]:
    blocks = _convert_content(message)
    # The API accepts `cache_control` on the `tool_result` block, but not on the blocks inside it.
    cache_control = None
    for block in blocks:
        if "cache_control" in block:
            cache_control = block.pop("cache_control")
    tool_result = without_unset(
        type="tool_result",
        tool_use_id=message["tool_call_id"],
        content=_simplify_content(blocks) or "",
        is_error=message.get("is_error"),
        cache_control=cache_control,
    )
    return [tool_result]


def _convert_tool(tool: Json) -> Json:
    if tool["type"] != "function":
        return tool
    function = tool["function"]
    schema, is_strict = build_claude_tool_schema(function)
    return without_unset(
        name=function["name"],
        description=function.get("description"),
        input_schema=schema,
        strict=is_strict or None,
        cache_control=tool.get("cache_control") or function.get("cache_control"),
    )


def _convert_tool_choice(tool_choice: str | Json | None) -> Json | None:
    if isinstance(tool_choice, str):
        return {"type": _TOOL_CHOICE_MODES[tool_choice]}
    if not tool_choice:
        return tool_choice
    return {"type": "tool", "name": tool_choice["function"]["name"]}


def _convert_response_format(response_format: Json | None) -> Json | None:
    schema = build_claude_schema(schema_of(response_format))
    if schema is None:
        return None
    return {"type": "json_schema", "schema": schema}


def _convert_thinking(thinking: bool | str | None) -> Json | None:
    if thinking is None:
        return None
    if not thinking:
        return {"type": "disabled"}
    # Without `display`, current models send a signature and no text.
    return {"type": "adaptive", "display": "summarized"}


def _convert_thinking_effort(thinking: bool | str | None) -> str | None:
    if not isinstance(thinking, str):
        return None
    return _THINKING_EFFORT_OVERRIDES.get(thinking, thinking)
