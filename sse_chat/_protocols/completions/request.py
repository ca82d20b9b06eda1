"""The request body builders for the Chat Completions protocol."""

import re
from collections.abc import Collection

from ..._types.attachments import Attachment, attachment_in
from ..._types.output import Json
from ..._types.request import ChatRequest
from ..format_with_tools import add_system_instruction
from ..message_helpers import (
    acceptable_id,
    build_sampling_fields,
    get_parts_with_cache_control,
    mentions_json,
    without_unset,
)
from ..schemas import JSON_INSTRUCTION, build_schema_instruction, build_strict_schema, schema_of

_BASE_MESSAGE_FIELDS = ("role", "content")
_TEXT_PART_FIELDS = ("type", "text", "cache_control")


def build_completions_options(
    request: ChatRequest, max_tokens_field: str, *, takes_schemas: bool, accepts_cache_control: bool
) -> Json:
    """Return the sampling, tool and response format fields of the Chat Completions body for `request`.

    Args:
        request: The request to convert.
        max_tokens_field: The name that the vendor uses for the output token limit.
        takes_schemas: Whether the vendor accepts a JSON schema. If False, its JSON mode is requested instead.
        accepts_cache_control: Whether the vendor accepts `cache_control` on a tool.
    """
    response_format = _convert_response_format(request.response_format, accepts_schemas=takes_schemas)
    return build_sampling_fields(request) | without_unset(
        **{max_tokens_field: request.max_tokens},
        stop=list(request.stop) if request.stop else None,
        tools=[_convert_tool(tool, accepts_cache_control) for tool in request.tools] if request.tools else None,
        tool_choice=request.tool_choice,
        response_format=response_format,
    )


def add_json_instruction(messages: list[Json], response_format: Json | None, *, takes_schemas: bool) -> None:
    """Add a system instruction to `messages`, in place, if `response_format` requires one.

    Vendors reject a request for JSON mode unless a message contains the word "JSON". If `takes_schemas` is False, the
    vendor accepts no schema in `response_format`, so the instruction contains the schema.
    """
    schema = schema_of(response_format)
    if schema is not None and not takes_schemas:
        instruction = build_schema_instruction(schema)
    elif response_format == {"type": "json_object"} and not mentions_json(messages):
        instruction = JSON_INSTRUCTION
    else:
        return
    messages[:] = add_system_instruction(messages, instruction)


def build_completions_message(
    message: Json, tool_call_id_pattern: re.Pattern[str] | None, accepted_fields: Collection[str]
) -> Json:
    """Return a copy of `message` that has only the standard fields and the vendor-specific `accepted_fields`.

    A tool call id that does not match `tool_call_id_pattern` is replaced.
    """
    if len(message) == len(_BASE_MESSAGE_FIELDS) and type(message.get("content")) is str:
        return message.copy()
    converted_message = {
        name: value for name, value in message.items() if name in _BASE_MESSAGE_FIELDS or name in accepted_fields
    }
    cache_control = converted_message.pop("cache_control", None)
    if cache_control or isinstance(converted_message.get("content"), list):
        converted_message["content"] = _convert_content(message, "cache_control" in accepted_fields)
    if tool_calls := message.get("tool_calls"):
        converted_message["tool_calls"] = [
            _convert_tool_call(tool_call, tool_call_id_pattern, accepted_fields) for tool_call in tool_calls
        ]
    elif converted_message["role"] == "tool":
        converted_message["tool_call_id"] = acceptable_id(message["tool_call_id"], tool_call_id_pattern)
    return converted_message


def _convert_content(message: Json, accepts_cache_control: bool) -> str | list[Json]:
    """Return the converted parts of `message` without empty text parts, or "" if no part remains.

    `cache_control` is retained only if `accepts_cache_control` is True.
    """
    parts = get_parts_with_cache_control(message)
    return [_convert_part(part, accepts_cache_control) for part in parts if part.get("text") != ""] or ""


def _convert_part(part: Json, accepts_cache_control: bool) -> Json:
    converted_part = _filter_cache_control(part, accepts_cache_control)
    if part["type"] == "text":
        return {name: value for name, value in converted_part.items() if name in _TEXT_PART_FIELDS}
    attachment = attachment_in(part)
    if attachment is None:
        return converted_part
    declared_fields = converted_part.pop(part["type"])
    return converted_part | _convert_attachment(attachment, part["type"], declared_fields)


def _convert_attachment(attachment: Attachment, declared_part_type: str, declared_fields: Json) -> Json:
    """Convert `attachment` to a Chat Completions content part.

    `declared_part_type` is the `type` of the original part, and `declared_fields` is the object under that key. These
    fields, except `media_type`, are reused unless the attachment requires a different part type.
    """
    part_type = _select_part_type(attachment, declared_part_type)
    if part_type == declared_part_type:
        fields = {name: value for name, value in declared_fields.items() if name != "media_type"}
    elif part_type == "image_url":
        fields = {"url": attachment.source_url}
    else:
        fields = {"file_data": attachment.source_url}
    if part_type == "file" and attachment.data:
        fields = {"filename": attachment.name, **fields}
    return {"type": part_type, part_type: fields}


def _select_part_type(attachment: Attachment, declared_part_type: str) -> str:
    """Return "image_url" if `attachment` is an image with a URL, "file" if it is a PDF, else `declared_part_type`."""
    if attachment.is_image and attachment.source_url:
        return "image_url"
    if attachment.media_type == "application/pdf":
        return "file"
    return declared_part_type


def _filter_cache_control(part_or_tool: Json, accepts_cache_control: bool) -> Json:
    """Return a copy of `part_or_tool`, which retains `cache_control` only if `accepts_cache_control` is True."""
    return {name: value for name, value in part_or_tool.items() if accepts_cache_control or name != "cache_control"}


def _convert_tool_call(
    tool_call: Json, tool_call_id_pattern: re.Pattern[str] | None, accepted_fields: Collection[str]
) -> Json:
    function = {"name": tool_call["function"]["name"], "arguments": tool_call["function"]["arguments"]}
    # "name" in `accepted_fields` refers to the field of a message, not of a tool call.
    vendor_fields = {
        name: value for name, value in tool_call.items() if name in accepted_fields and name != "name" and value
    }
    call_id = acceptable_id(tool_call["id"], tool_call_id_pattern)
    return {"type": "function", "id": call_id, "function": function, **vendor_fields}


def _convert_tool(tool: Json, accepts_cache_control: bool) -> Json:
    converted_tool = _filter_cache_control(tool, accepts_cache_control)
    if tool["type"] == "function":
        converted_tool["function"] = build_strict_schema(tool["function"], "parameters")
    return converted_tool


def _convert_response_format(response_format: Json | None, *, accepts_schemas: bool) -> Json | None:
    if not response_format or schema_of(response_format) is None:
        return response_format
    json_schema = build_strict_schema(response_format["json_schema"], "schema")
    if not accepts_schemas:
        return {"type": "json_object"}
    return {**response_format, "json_schema": json_schema}
