"""Replacement of the images and files in tool results that a vendor does not accept.

A tool's result stays in the history, so a rejected attachment would otherwise fail every later request.
"""

from collections.abc import Callable, Sequence

from .._concurrency.log import log
from .._protocols.message_helpers import parts_of
from .._types.attachments import Attachment, attachment_in, describe_attachment
from .._types.exceptions import ConfigError
from .._types.media_types import PDF_MEDIA_TYPE, PORTABLE_IMAGE_TYPES
from .._types.output import Json
from .._types.request import ChatRequest, replace_fields_without_validation
from .._types.size_limits import MIB

_MAX_PORTABLE_BASE64_LENGTH = 5 * MIB  # Anthropic's limit for an image

type ToolAttachment = tuple[Json, Attachment]
"""A content part of a tool message, and its attachment."""


def list_tool_attachments(messages: Sequence[Json]) -> list[ToolAttachment]:
    """Return the attachments of the tool messages in `messages`, except inline text, which every vendor accepts."""
    return [
        (part, attachment)
        for message in messages
        if message["role"] == "tool"
        for part in parts_of(message)
        if (attachment := attachment_in(part)) and not (attachment.data and attachment.is_text)
    ]


def select_unsupported_attachments(
    request: ChatRequest, attachments: Sequence[ToolAttachment], build_body: Callable[[ChatRequest, bool], Json]
) -> list[ToolAttachment]:
    """Return the `attachments` for which `build_body` raises ConfigError, as the only content of `request`."""
    unsupported_attachments = []
    for part, attachment in attachments:
        message = {"role": "user", "content": [part]}
        try:
            build_body(replace_fields_without_validation(request, messages=(message,)), False)
        except ConfigError:
            unsupported_attachments.append((part, attachment))
    return unsupported_attachments


def select_least_portable_attachments(attachments: Sequence[ToolAttachment]) -> list[ToolAttachment]:
    """Return the `attachments` that a vendor is most likely to have rejected. `attachments` must not be empty."""
    lowest_portability = min(_rank_portability(attachment) for _, attachment in attachments)
    return [
        (part, attachment) for part, attachment in attachments if _rank_portability(attachment) == lowest_portability
    ]


def omit_attachments(
    request: ChatRequest, attachments: Sequence[ToolAttachment], omitted_attachments: Sequence[ToolAttachment]
) -> tuple[ChatRequest, list[ToolAttachment]]:
    """Return a copy of `request` with a note instead of each of `omitted_attachments`, and the other `attachments`."""
    notes_by_source_id = {
        _get_source_id(part): f"[The tool's {describe_attachment(attachment)} is omitted: this model cannot read it.]"
        for part, attachment in omitted_attachments
    }
    log.warning(
        "Omitting %d attachments of tool results, since the vendor rejects the request", len(omitted_attachments)
    )

    def replace_part(part: Json) -> Json:
        note = notes_by_source_id.get(_get_source_id(part))
        return {"type": "text", "text": note} if note else part

    messages = tuple(
        message | {"content": list(map(replace_part, message["content"]))}
        if isinstance(message.get("content"), list)
        else message
        for message in request.messages
    )
    remaining_attachments = [
        (part, attachment) for part, attachment in attachments if _get_source_id(part) not in notes_by_source_id
    ]
    return replace_fields_without_validation(request, messages=messages), remaining_attachments


def _get_source_id(part: Json) -> int:
    """Return the identity of the source object of `part`, which is preserved when normalization moves or copies it."""
    return id(part.get(part["type"]))


def _rank_portability(attachment: Attachment) -> int:
    """Return 2 for a small inline image in a common format, 1 for a small inline PDF, and otherwise 0."""
    if not 0 < len(attachment.data) <= _MAX_PORTABLE_BASE64_LENGTH:
        return 0
    if attachment.media_type in PORTABLE_IMAGE_TYPES:
        return 2
    return 1 if attachment.media_type == PDF_MEDIA_TYPE else 0
