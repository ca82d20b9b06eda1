"""Recognition of images and files in a tool's return value, and their conversion to content parts.

A dict is a part only if it has exactly the form of one, because a tool may return any JSON data.
"""

import base64
import os
from pathlib import Path
from typing import Any

from .._framing.lenient_json import replace_unpaired_surrogates
from .._types.attachments import Attachment, attachment_in, describe_attachment, is_supported_url
from .._types.data_urls import build_data_url, is_data_url
from .._types.exceptions import ConfigError
from .._types.media_types import PDF_MEDIA_TYPE, PORTABLE_IMAGE_TYPES, find_signature_type
from .._types.messages import copy_messages
from .._types.output import Json

_SOURCE_FIELDS_BY_PART_TYPE = {
    "image_url": {"url", "file_id", "detail", "media_type"},
    "file": {"file_data", "file_id", "filename", "media_type"},
}
_SIGNATURE_BYTES = 128
_BINARY_TYPES = (bytes, bytearray, memoryview)


def is_attachment(value: object) -> bool:
    """Return whether `value` is an `image_url` part, a `file` part, or the bytes of an image or a PDF."""
    if isinstance(value, _BINARY_TYPES):
        return _is_media_content(bytes(value))
    match _find_part_source(value, "image_url"), _find_part_source(value, "file"):
        case str(url), _:
            return is_supported_url(url.strip())
        case _, str(url):
            return is_data_url(url)  # with a web URL, this form is more likely a row of a file listing
    return any(
        _is_source(_find_part_source(value, name), fields) for name, fields in _SOURCE_FIELDS_BY_PART_TYPE.items()
    )


def is_content_item(value: object) -> bool:
    """Return whether `value` is an attachment, a text part, a string or a path."""
    return (
        isinstance(value, str | os.PathLike)
        or isinstance(_find_part_source(value, "text"), str)
        or is_attachment(value)
    )


def build_part(item: Any) -> Json:
    """Convert `item`, which satisfies `is_content_item`, to a normalized content part. A bare path becomes text.

    Raises ConfigError if `item` is an invalid attachment. The message contains no directory name.
    """
    if isinstance(item, str | os.PathLike):
        item = {"type": "text", "text": os.fsdecode(item)}
    elif isinstance(item, _BINARY_TYPES):
        item = _build_binary_part(bytes(item))
    if item["type"] == "text":
        item = item | {"text": replace_unpaired_surrogates(str.__str__(item["text"]))}
    try:
        (message,) = copy_messages([{"role": "user", "content": [item]}])
    except ConfigError as error:
        raise ConfigError(_remove_directory(str(error).removeprefix("messages[0]: "), item[item["type"]])) from None
    part: Json = message["content"][0]
    if attachment := attachment_in(part):
        _check_content(attachment)
    return part


def describe_part(part: Json) -> str:
    """Return the text of the normalized `part`, or a label without data if it is an attachment."""
    attachment = attachment_in(part)
    return f"[{describe_attachment(attachment)}]" if attachment else part["text"]


def _find_part_source(value: object, part_type: str) -> object:
    """Return `value[part_type]` if `value` has the keys of a part of type `part_type` and no others, or else None."""
    if not (isinstance(value, dict) and isinstance(value.get("type"), str) and value["type"] == part_type):
        return None
    return value.get(part_type) if value.keys() <= {"type", part_type, "cache_control"} else None


def _is_source(source: object, allowed_fields: set[str]) -> bool:
    """Return whether `source` is a path, or a dict of `allowed_fields` with a path, a URL or a file id."""
    if not isinstance(source, dict):
        return isinstance(source, os.PathLike)
    if not source.keys() <= allowed_fields:
        return False
    match source.get("url", source.get("file_data")):
        case None:
            return isinstance(source.get("file_id"), str)
        case str(url):
            return is_supported_url(url.strip())
        case location:
            return isinstance(location, os.PathLike)


def _is_media_content(content: bytes) -> bool:
    """Return whether `content` is a PDF or an image, as opposed to text that starts like one, such as "GIF89a is"."""
    media_type = find_signature_type(content)
    if not media_type:
        return False
    return media_type == PDF_MEDIA_TYPE or b"\0" in content or content.decode(errors="ignore").encode() != content


def _build_binary_part(content: bytes) -> Json:
    media_type = find_signature_type(content)
    url = build_data_url(media_type, content)
    if media_type == PDF_MEDIA_TYPE:
        return {"type": "file", "file": {"file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


def _check_content(attachment: Attachment) -> None:
    """Raise ConfigError if `attachment` is an inline image or PDF that vendors cannot decode."""
    if not attachment.data or not (attachment.is_image or attachment.media_type == PDF_MEDIA_TYPE):
        return
    if attachment.is_image and attachment.media_type not in PORTABLE_IMAGE_TYPES:
        raise ConfigError(f"an image must be one of {', '.join(PORTABLE_IMAGE_TYPES)}, not {attachment.media_type}")
    if not find_signature_type(base64.b64decode(attachment.data[:_SIGNATURE_BYTES])):
        raise ConfigError(f"its content is not {attachment.media_type}")


def _remove_directory(message: str, source: object) -> str:
    """Return `message` with each path in the part's `source` replaced by its file name."""
    for location in source.values() if isinstance(source, dict) else [source]:
        if isinstance(location, os.PathLike):
            path = Path(os.path.expanduser(location))
            message = message.replace(str(path), path.name)
    return message
