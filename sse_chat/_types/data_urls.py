"""Functions that parse and build `data:` URLs (RFC 2397) in linear time."""

import base64
from contextlib import suppress
from urllib.parse import unquote_to_bytes

from .exceptions import ConfigError
from .media_types import detect_media_type, is_text_media_type, normalize_media_type, transcode_to_utf8

_SCHEME = "data:"
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url[: len(_SCHEME)].lower() == _SCHEME


def get_data_url_type(url: str) -> str:
    """Return the media type that `url` declares, or "" if it declares none or a generic one."""
    return normalize_media_type(url[len(_SCHEME) : url.find(",")])


def normalize_data_url(url: str, fallback_type: str, filename: str) -> str:
    """Return `url` as a base64 `data:` URL with the detected media type, and with text transcoded to UTF-8.

    `url` is percent-encoded or base64. Base64 may have line breaks, omit its padding, or use the URL-safe alphabet.
    `fallback_type` applies if `url` declares no type. `filename` is used for type detection and in error messages.
    Raises ConfigError if `url` has no comma, or if its base64 data or its text cannot be decoded.
    """
    header, comma, payload = url.partition(",")
    if not comma:
        raise ConfigError("a data: URL needs a comma before its data, as in 'data:image/png;base64,iVBOR...'")
    parameters = [parameter.strip() for parameter in header.lower().split(";")[1:]]
    content, is_canonical = _decode_base64(payload) if "base64" in parameters else (unquote_to_bytes(payload), False)
    media_type = detect_media_type(content, get_data_url_type(url) or fallback_type, filename)
    if is_text_media_type(media_type):
        try:
            content = transcode_to_utf8(content, _find_charset(parameters))
        except UnicodeError, LookupError:
            raise ConfigError(f"{filename or 'the attachment':.200} is not UTF-8 text; save it as UTF-8") from None
    elif is_canonical:
        return f"data:{media_type};base64,{payload}"
    return build_data_url(media_type, content)


def build_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _find_charset(parameters: list[str]) -> str:
    for parameter in parameters:
        name, _, value = parameter.partition("=")
        if name == "charset":
            return value.strip('"')
    return ""


def _decode_base64(payload: str) -> tuple[bytes, bool]:
    """Return the content of `payload`, and whether `payload` is its canonical encoding."""
    with suppress(ValueError):  # the usual case, in which each request of a conversation decodes the same attachments
        return base64.b64decode(payload, validate=True, canonical=True), True
    unpadded = unquote_to_bytes(payload).translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(unpadded, validate=True, padded=False), False
    except ValueError as error:
        raise ConfigError(f"the data of a data: URL is not valid base64: {error}") from None
