"""Image and file parts of a message.

A `pathlib.Path` is read when the request is created. A string is treated as a URL, and is never opened as a file.
"""

import base64
import mimetypes
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from .data_urls import build_data_url, get_data_url_type, is_data_url, normalize_data_url
from .exceptions import ConfigError
from .media_types import (
    UNKNOWN_MEDIA_TYPE,
    detect_media_type,
    guess_media_type,
    is_text_media_type,
    normalize_media_type,
)
from .output import Json
from .size_limits import MAX_ATTACHMENT_BYTES, MIB

_SUPPORTED_URL_SCHEME = re.compile("(https?|gs|s3)://|data:", re.IGNORECASE)
_URL_FIELD_BY_PART_TYPE = {"image_url": "url", "file": "file_data"}
_DEFAULT_MEDIA_TYPES = {"image": "image/jpeg", "audio": "audio/mpeg", "video": "video/mp4", "text": "text/plain"}


class Attachment(NamedTuple):
    """A protocol-independent view of an image or file part, as returned by `attachment_in`.

    The content is given by `data`, `url` or `file_id`. Fields that do not apply are empty strings.

    Attributes:
        is_image: Whether the attachment is an image.
        media_type: The media type, such as `image/png`. Empty for a remote file whose type is neither declared nor
            implied by its name.
        data: The content in base64, if the attachment is inline.
        url: The `http`, `https`, `gs` or `s3` URL, if the attachment is remote.
        file_id: The ID of a file that was uploaded to the vendor.
        filename: The file name given in the part.
    """

    is_image: bool
    media_type: str
    data: str = ""
    url: str = ""
    file_id: str = ""
    filename: str = ""

    @property
    def source_url(self) -> str:
        """The URL of the content: a `data:` URL built from `media_type` and `data`, or `url` if `data` is empty."""
        return f"data:{self.media_type};base64,{self.data}" if self.data else self.url

    @property
    def is_text(self) -> bool:
        """Whether `media_type` is a text format, such as plain text, CSV or JSON."""
        return is_text_media_type(self.media_type)

    @property
    def name(self) -> str:
        """The file name for vendors that require one: `filename`, or a default such as `document.pdf`."""
        return self.filename or f"document{mimetypes.guess_extension(self.media_type) or ''}"


def decode_text(attachment: Attachment) -> str:
    """Decode `attachment.data` from base64, and return it as text.

    The content is UTF-8, because `normalize_data_url` has transcoded it.
    """
    return base64.b64decode(attachment.data).decode()


def describe_attachment(attachment: Attachment) -> str:
    """Return a label with the file name and the media type of `attachment`, such as "image chart.png (image/png)"."""
    media_type = f"({attachment.media_type})" if attachment.media_type else ""
    return " ".join(filter(None, ["image" if attachment.is_image else "file", attachment.filename[:200], media_type]))


def is_supported_url(url: str) -> bool:
    return bool(_SUPPORTED_URL_SCHEME.match(url))


def check_media_type(attachment: Attachment, supported_types: Collection[str], protocol_name: str) -> None:
    """Raise a ConfigError that names `protocol_name` if `attachment.media_type` is not in `supported_types`."""
    if attachment.media_type not in supported_types:
        raise ConfigError(
            f"{protocol_name} does not accept {attachment.name:.200} ({attachment.media_type}); "
            f"convert it to text or to one of: {', '.join(supported_types)}"
        )


def attachment_in(part: Json) -> Attachment | None:
    """Return an `Attachment` for the image or file in the content part `part`.

    Args:
        part: An element of the `content` list of a message in `ChatRequest.messages`.

    Returns:
        The attachment, or None for a text part or a vendor-specific part type.

    Raises:
        ConfigError: The part has a `data:` URL with no content.
    """
    part_type = part["type"]
    if part_type not in _URL_FIELD_BY_PART_TYPE:
        return None
    fields = part[part_type]
    url = fields.get(_URL_FIELD_BY_PART_TYPE[part_type], "")
    filename = str(fields.get("filename", ""))
    if is_data_url(url):
        media_type = get_data_url_type(url)
        data = url.partition(",")[2]
        if not data:
            raise ConfigError(f"the attachment {filename or media_type:.200} is empty (0 bytes)")
        return Attachment(media_type.startswith("image/"), media_type, data, filename=filename)
    media_type = _resolve_remote_media_type(url, _get_declared_type(fields), filename)
    is_image = part_type == "image_url" or media_type.startswith("image/")
    return Attachment(is_image, media_type, url=url, file_id=str(fields.get("file_id", "")), filename=filename)


def _get_declared_type(fields: Json) -> str:
    return normalize_media_type(str(fields.get("media_type", "")))


def _resolve_remote_media_type(url: str, declared_type: str, filename: str) -> str:
    """Return the media type of a remote file, or "" if it is unknown.

    A `declared_type` with a subtype, such as "image/png", takes precedence over the suffix of `filename` or `url`. If
    `declared_type` is only a top-level type, such as "image", and the suffix does not match it, the result is its entry
    in `_DEFAULT_MEDIA_TYPES`.
    """
    if "/" in declared_type:
        return declared_type
    url_without_query = url.partition("#")[0].partition("?")[0]
    guessed_type = guess_media_type(filename) or guess_media_type(url_without_query)
    return guessed_type if guessed_type.startswith(declared_type) else _DEFAULT_MEDIA_TYPES.get(declared_type, "")


def inline_text_file(part: Json) -> Json:
    """Convert `part` to a text part with the file name and content, if `part` is an inline text file.

    Any other `part` is returned unchanged.
    """
    attachment = attachment_in(part)
    if not (attachment and attachment.data and attachment.is_text):
        return part
    text = f"<file name={attachment.name!r}>\n{decode_text(attachment)}\n</file>\n"
    text_part = {"type": "text", "text": text}
    if "cache_control" in part:
        text_part["cache_control"] = part["cache_control"]
    return text_part


def read_attachment_paths(part: Any) -> Any:
    """Return `part` with any file path replaced by a `data:` URL. `part` itself may be a path."""
    match part:
        case os.PathLike():
            url = _read_data_url(part)
            return _build_image_part(url) if url.startswith("data:image/") else _build_file_part(part, url)
        case {"type": "image_url", "image_url": os.PathLike() as path}:
            return {**part, **_build_image_part(_read_data_url(path))}
        case {"type": "image_url", "image_url": {"url": os.PathLike() as path} as fields}:
            return {**part, "image_url": {**fields, "url": _read_data_url(path)}}
        case {"type": "file", "file": os.PathLike() as path}:
            return {**part, **_build_file_part(path, _read_data_url(path))}
        case {"type": "file", "file": {"file_data": os.PathLike() as path} as fields}:
            return {**part, "file": {"filename": Path(path).name, **fields, "file_data": _read_data_url(path)}}
    return part


def normalize_attachment(part: Json) -> str | None:
    """Convert an image or file `part` to its canonical form in place. Return an error message if it is invalid."""
    part_type = part["type"]
    if part_type not in _URL_FIELD_BY_PART_TYPE:
        return None
    url_field = _URL_FIELD_BY_PART_TYPE[part_type]
    if isinstance(part.get(part_type), str):
        part[part_type] = {url_field: part[part_type]}
    fields = part.get(part_type)
    if isinstance(fields, dict) and url_field not in fields and fields.get("file_id"):
        return None
    if not (isinstance(fields, dict) and isinstance(fields.get(url_field), str)):
        return f"a part of type {part_type!r} requires {{{part_type!r}: {{{url_field!r}: ...}}}}"
    url = fields[url_field].strip()
    if not is_supported_url(url):
        return "an image or a file must be a web URL, a data: URL or a pathlib.Path; a string is never opened as a file"
    if is_data_url(url):
        try:
            url = normalize_data_url(url, _get_declared_type(fields), str(fields.get("filename", "")))
        except ConfigError as error:
            return str(error)
    fields[url_field] = url
    return None


def _build_image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def _build_file_part(path: os.PathLike[str], url: str) -> Json:
    return {"type": "file", "file": {"filename": Path(path).name, "file_data": url}}


def _read_data_url(file_path: os.PathLike[str]) -> str:
    """Read the file at `file_path`, and return its content as a `data:` URL."""
    path = Path(os.path.expanduser(file_path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_ATTACHMENT_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"can't read {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > MAX_ATTACHMENT_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_ATTACHMENT_BYTES // MIB} MiB")
    media_type = detect_media_type(content, "", path.name)
    if media_type == UNKNOWN_MEDIA_TYPE:
        raise ConfigError(f"can't detect the media type of {path.name!r}; pass a data: URL that declares the type")
    return build_data_url(media_type, content)
