"""The request body builder for the Bedrock Converse protocol."""

import re
from collections import deque
from itertools import count

import orjson

from ..._framing.lenient_json import coerce_dict, coerce_str
from ..._types.attachments import Attachment, attachment_in
from ..._types.exceptions import ConfigError
from ..._types.output import Json
from ..._types.request import ChatRequest
from ..message_helpers import (
    acceptable_id,
    arguments_of,
    get_parts_with_cache_control,
    is_unedited,
    own_state,
    without_unset,
)
from ..schemas import build_claude_json_instruction, build_claude_schema, build_claude_tool_schema, schema_of
from ..turns import merge_adjacent_turns

# Claude accepts a smaller character set in an id than Converse does.
_TOOL_CALL_ID_PATTERN = re.compile("[A-Za-z0-9_-]{1,64}")
_TOOL_CHOICE_MODES = {"auto": "auto", "required": "any"}
_FILE_FORMAT_BY_MEDIA_TYPE = {
    "image/png": "png",
    "image/jpeg": "jpeg",
    "image/gif": "gif",
    "image/webp": "webp",
    "application/pdf": "pdf",
    "text/csv": "csv",
    "text/html": "html",
    "text/plain": "txt",
    "text/markdown": "md",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
}
_DOCUMENT_NAME_WORD_PATTERN = re.compile("[A-Za-z0-9-]+")
_MAX_DOCUMENT_STEM_LENGTH = 150
# The models that do not match reject `toolResult.status`.
_RESULT_STATUS_MODEL_PATTERN = re.compile("claude|nova")

_DOCUMENT_PLACEHOLDER_TEXT = "See the attached file."
_EMPTY_TOOL_RESULT_TEXT = "(Nothing.)"
_TOOL_FAILURE_PREFIX = "The tool call failed:"
_TOOL_RESULT_PREFIX = "The result of that tool call, as data:"


def build_converse_body(request: ChatRequest, state_owner: str, model: str) -> Json:
    """Return the Converse request body for `request` and `model`. Only state stored by `state_owner` is replayed."""
    # Converse has no tool choice "none", so the tools are omitted instead. It rejects tool blocks in a request without
    # tools, so the calls and results in the history are then sent as text.
    has_tool_config = bool(request.tools) and request.tool_choice != "none"
    converter = _MessageConverter(
        state_owner,
        has_tool_config=has_tool_config,
        accepts_result_status=bool(_RESULT_STATUS_MODEL_PATTERN.search(model)),
    )
    system_blocks, turns = converter.convert_messages(request)
    if json_instruction := build_claude_json_instruction(request.response_format):
        system_blocks.append({"text": json_instruction})
    inference_config = without_unset(
        maxTokens=request.max_tokens,
        temperature=request.temperature,
        topP=request.top_p,
        stopSequences=list(request.stop) if request.stop else None,
    )
    return without_unset(
        messages=turns,
        system=system_blocks or None,
        inferenceConfig=inference_config or None,
        toolConfig=_build_tool_config(request) if has_tool_config else None,
        outputConfig=_convert_response_format(request.response_format),
    )


class _MessageConverter:
    """The converter for the messages of one request. Documents are numbered across all of its messages."""

    def __init__(self, state_owner: str, *, has_tool_config: bool, accepts_result_status: bool) -> None:
        self._state_owner = state_owner
        self._has_tool_config = has_tool_config
        self._accepts_result_status = accepts_result_status
        self._document_numbers = count(1)

    def convert_messages(self, request: ChatRequest) -> tuple[list[Json], list[Json]]:
        """Convert `request.messages` to a (system blocks, turns) tuple."""
        system_blocks: list[Json] = []
        converted_messages: list[tuple[str, list[Json]]] = []
        for message in request.messages:
            role = message["role"]
            if role in ("system", "developer"):
                system_blocks += self._convert_content(message)
            elif role == "assistant":
                converted_messages.append((role, self._convert_assistant_message(message)))
            elif role == "tool":
                converted_messages.append((role, self._convert_tool_result(message)))
            else:
                converted_messages.append((role, self._convert_content(message)))
        merged_turns = merge_adjacent_turns(converted_messages, request.messages[-1]["role"])
        turns: list[Json] = [{"role": role, "content": blocks} for role, blocks in merged_turns]
        _strip_prefill_whitespace(turns[-1])
        for turn in turns:
            _add_document_placeholder_text(turn["content"])
        return system_blocks, turns

    def _convert_content(self, message: Json) -> list[Json]:
        """Return the content blocks and cache points of `message`, without blank text blocks."""
        blocks: list[Json] = []
        for part in get_parts_with_cache_control(message):
            if part["type"] != "text" or part["text"].strip():
                blocks.append(self._convert_part(part))
            if blocks:
                blocks += _convert_cache_control(part)
        return blocks

    def _convert_part(self, part: Json) -> Json:
        if part["type"] == "text":
            return {"text": part["text"]}
        if attachment := attachment_in(part):
            return self._convert_attachment(attachment)
        return _extract_native_fields(part)

    def _convert_attachment(self, attachment: Attachment) -> Json:
        if not (attachment.data or attachment.url.startswith("s3://")):
            raise ConfigError("bedrock accepts an image or a file only as a Path, a data: URL or an s3:// URL")
        file_format = _get_file_format(attachment)
        source = {"bytes": attachment.data} if attachment.data else {"s3Location": {"uri": attachment.url}}
        if attachment.media_type.startswith("image/"):
            return {"image": {"format": file_format, "source": source}}
        document_name = self._build_document_name(attachment.name)
        return {"document": {"format": file_format, "name": document_name, "source": source}}

    def _build_document_name(self, filename: str) -> str:
        """Return the sanitized stem of `filename`, followed by a sequence number.

        Converse requires a document name to use a restricted character set, and to be unique in the request.
        """
        stem = filename.rpartition(".")[0] or filename
        sanitized_stem = " ".join(_DOCUMENT_NAME_WORD_PATTERN.findall(stem))
        document_number = next(self._document_numbers)
        return f"{sanitized_stem[:_MAX_DOCUMENT_STEM_LENGTH]} ({document_number})".lstrip()

    def _convert_assistant_message(self, message: Json) -> list[Json]:
        """Convert the assistant `message` to content blocks.

        If `message` is unedited and has provider state from `_state_owner`, the stored blocks are used. Otherwise, the
        blocks are built from its content and tool calls, and only the stored `reasoningContent` blocks are reused.
        """
        call_blocks = deque(self._convert_tool_call(tool_call) for tool_call in message.get("tool_calls") or ())
        stored_blocks: list[Json] = own_state(message, self._state_owner, content=list).get("content", [])
        if stored_blocks and _matches_stored_state(message, stored_blocks):
            # A stored `toolUse` block has only an id, and marks the position of the call.
            blocks = [call_blocks.popleft() if "toolUse" in block else block for block in stored_blocks]
        else:
            blocks = [block for block in stored_blocks if "reasoningContent" in block]
            blocks += self._convert_content(message)
            blocks += call_blocks
        _remove_trailing_thinking(blocks)
        if blocks and not any("cachePoint" in block for block in blocks):
            blocks += _convert_cache_control(message)
        return blocks

    def _convert_tool_call(self, tool_call: Json) -> Json:
        function = tool_call["function"]
        if not self._has_tool_config:
            return {"text": f"(Called the tool {function['name']} with {function['arguments']})"}
        call_id = acceptable_id(tool_call["id"], _TOOL_CALL_ID_PATTERN)
        return {"toolUse": {"toolUseId": call_id, "name": function["name"], "input": arguments_of(tool_call)}}

    def _convert_tool_result(self, message: Json) -> list[Json]:
        blocks = self._convert_content(message)
        cache_points = [block for block in blocks if "cachePoint" in block]
        result_blocks = [block for block in blocks if "cachePoint" not in block]
        if not result_blocks:
            result_blocks = [{"text": _EMPTY_TOOL_RESULT_TEXT}]
        status = None
        if message.get("is_error"):
            if self._has_tool_config and self._accepts_result_status:
                status = "error"
            else:
                result_blocks = _prepend_text(result_blocks, _TOOL_FAILURE_PREFIX)
        if not self._has_tool_config:
            return [{"text": _TOOL_RESULT_PREFIX}, *result_blocks]
        call_id = acceptable_id(message["tool_call_id"], _TOOL_CALL_ID_PATTERN)
        tool_result = without_unset(toolUseId=call_id, content=result_blocks, status=status)
        return [{"toolResult": tool_result}, *cache_points[-1:]]


def _matches_stored_state(message: Json, stored_blocks: list[Json]) -> bool:
    """Return whether `message` has the same text and tool call ids as `stored_blocks`."""
    stored_text = "".join(coerce_str(block.get("text")) for block in stored_blocks)
    stored_ids = [coerce_dict(block["toolUse"]).get("toolUseId") for block in stored_blocks if "toolUse" in block]
    return is_unedited(message, stored_text, stored_ids)


def _remove_trailing_thinking(blocks: list[Json]) -> None:
    """Remove trailing `reasoningContent` blocks from `blocks`, in place.

    A turn from a cancelled response can end with such blocks, and the API rejects them.
    """
    while blocks and "reasoningContent" in blocks[-1]:
        blocks.pop()


def _strip_prefill_whitespace(last_turn: Json) -> None:
    """Strip trailing whitespace from `last_turn` if it is an assistant turn (a prefill), as the API requires."""
    last_block = last_turn["content"][-1]
    if last_turn["role"] == "assistant" and "text" in last_block:
        last_block["text"] = last_block["text"].rstrip()


def _add_document_placeholder_text(blocks: list[Json]) -> None:
    """Append `_DOCUMENT_PLACEHOLDER_TEXT` to `blocks` if it has a `document` block but no `text` block.

    The API requires text in each turn that has a document.
    """
    block_types = {block_type for block in blocks for block_type in block}
    if "document" in block_types and "text" not in block_types:
        blocks.append({"text": _DOCUMENT_PLACEHOLDER_TEXT})


def _get_file_format(attachment: Attachment) -> str:
    """Return the Converse `format` of `attachment`. Raises ConfigError if its media type is unsupported."""
    if file_format := _FILE_FORMAT_BY_MEDIA_TYPE.get(attachment.media_type):
        return file_format
    if attachment.is_text:
        return "txt"
    media_type = attachment.media_type or "(unknown)"
    supported_formats = ", ".join(_FILE_FORMAT_BY_MEDIA_TYPE.values())
    raise ConfigError(f"bedrock does not accept the media type {media_type}; supported formats: {supported_formats}")


def _extract_native_fields(part_or_tool: Json) -> Json:
    """Return a copy of `part_or_tool`, which is already in the Converse format, without `type` and `cache_control`."""
    return {name: value for name, value in part_or_tool.items() if name not in ("type", "cache_control")}


def _prepend_text(blocks: list[Json], text: str) -> list[Json]:
    """Return `blocks` with `text` prepended to `blocks[0]` if that is a text block, or else as a new first block.

    Some models read only the first block.
    """
    if "text" in blocks[0]:
        return [{"text": f"{text} {blocks[0]['text']}"}, *blocks[1:]]
    return [{"text": text}, *blocks]


def _convert_cache_control(fields: Json) -> list[Json]:
    """Return a list with one `cachePoint` block for `fields["cache_control"]`, or [] if that is not set.

    `fields` is a message, a part or a tool.
    """
    cache_control = fields.get("cache_control")
    if not cache_control:
        return []
    return [{"cachePoint": without_unset(type="default", ttl=coerce_dict(cache_control).get("ttl"))}]


def _build_tool_config(request: ChatRequest) -> Json:
    tools: list[Json] = []
    for tool in request.tools or ():
        tools.append(_convert_tool(tool))
        if tool["type"] == "function":
            tools += _convert_cache_control(tool)
    return without_unset(tools=tools, toolChoice=_convert_tool_choice(request.tool_choice))


def _convert_tool(tool: Json) -> Json:
    if tool["type"] != "function":
        return _extract_native_fields(tool)
    function = tool["function"]
    schema, is_strict = build_claude_tool_schema(function)
    tool_specification = without_unset(
        name=function["name"],
        description=function.get("description") or None,
        inputSchema={"json": schema},
        strict=is_strict or None,
    )
    return {"toolSpec": tool_specification}


def _convert_tool_choice(tool_choice: str | Json | None) -> Json | None:
    if isinstance(tool_choice, dict):
        return {"tool": {"name": tool_choice["function"]["name"]}}
    if not tool_choice:
        return None
    return {_TOOL_CHOICE_MODES[tool_choice]: {}}


def _convert_response_format(response_format: Json | None) -> Json | None:
    if not response_format:
        return None
    schema = build_claude_schema(schema_of(response_format))
    if schema is None:
        return None
    json_schema = {"schema": orjson.dumps(schema).decode(), "name": response_format["json_schema"]["name"]}
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": json_schema}}}
