"""Conversion of an MCP tool's result to text, or to content parts in OpenAI's format. No I/O."""

from mcp.types import (
    AudioContent,
    CallToolResult,
    ContentBlock,
    ImageContent,
    ResourceLink,
    TextContent,
    TextResourceContents,
)

from .._framing.lenient_json import parse_lenient_json, serialize_json
from .._types.data_urls import get_data_url_type, normalize_data_url
from .._types.exceptions import ConfigError
from .._types.media_types import normalize_media_type
from .._types.output import Json
from .._types.secrets import Redactor
from .._workflows.tool_base import ToolError

_MAX_FILENAME_LENGTH = 100


def convert_call_result(result: CallToolResult, redactor: Redactor) -> str | list[Json]:
    """Return `result` as a string, or as a list of parts if it has an image or a file. `redactor` is applied to text.

    `structuredContent` becomes JSON text. As a list, it could be mistaken for parts, and refer to any URL.

    Raises:
        ToolError: `result` has `isError`. The message is its text.
    """
    parts = [_convert_block(block, redactor) for block in result.content]
    if _has_unique_structured_content(result):
        parts.append(_build_text_part(serialize_json(result.structured_content), redactor))
    parts = [part for part in parts if part.get("text") != ""]
    texts = [part["text"] for part in parts if part["type"] == "text"]
    if result.is_error:
        raise ToolError("\n".join(texts))
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _has_unique_structured_content(result: CallToolResult) -> bool:
    """Return whether `result` has a `structuredContent` that its text blocks do not repeat."""
    structured_content = result.structured_content
    if structured_content is None:
        return False
    texts = [block.text for block in result.content if isinstance(block, TextContent)]
    values = [parse_lenient_json(text) for text in texts]
    # The SDK's server wraps a value that is not an object in {"result": ...}, and sends a text block per list item.
    wrapped_values = [{"result": value} for value in (*texts, *values, texts, values)] if texts else []
    return structured_content not in (*values, *wrapped_values)


def _convert_block(block: ContentBlock, redactor: Redactor) -> Json:
    if isinstance(block, TextContent):
        return _build_text_part(block.text, redactor)
    if isinstance(block, ImageContent | AudioContent):
        return _build_attachment_part(block.data, block.mime_type, block.type)
    if isinstance(block, ResourceLink):
        description = f": {block.description}" if block.description else ""
        return _build_text_part(f"Link to the resource {block.name} ({block.uri}){description}", redactor)
    resource = block.resource
    if isinstance(resource, TextResourceContents):
        return _build_text_part(f"Resource {resource.uri}:\n{resource.text}", redactor)
    last_segment = redactor(resource.uri).partition("?")[0].rpartition("/")[2]
    filename = last_segment[-_MAX_FILENAME_LENGTH:] or "resource"
    return _build_attachment_part(resource.blob, resource.mime_type or "", filename)


def _build_text_part(text: str, redactor: Redactor) -> Json:
    return {"type": "text", "text": redactor(text)}


def _build_attachment_part(base64_data: str, media_type: str, filename: str) -> Json:
    """Return an `image_url` or `file` part for `base64_data`, or a text part that reports that it is invalid."""
    try:
        url = normalize_data_url(f"data:;base64,{base64_data}", normalize_media_type(media_type), filename)
    except ConfigError as error:
        return {"type": "text", "text": f"An attachment was omitted: {error}"}
    if get_data_url_type(url).startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": filename, "file_data": url}}
