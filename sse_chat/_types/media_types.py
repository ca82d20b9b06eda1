"""Detection of a file's media type from its content, its declared type and its name."""

import json
import mimetypes
import re

UNKNOWN_MEDIA_TYPE = "application/octet-stream"
PDF_MEDIA_TYPE = "application/pdf"
PORTABLE_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_SVG_MEDIA_TYPE = "image/svg+xml"

_FILE_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "image/heic": re.compile(rb".{4}ftyphei[cx]", re.DOTALL),
    "image/avif": re.compile(rb".{4}ftypavi[fs]", re.DOTALL),
    "image/bmp": re.compile(rb"BM.{4}\0{4}", re.DOTALL),
    "image/tiff": re.compile(rb"II\*\0|MM\0\*"),
    PDF_MEDIA_TYPE: re.compile(rb"(?:\xef\xbb\xbf)?\s{0,64}%PDF-"),
}
# These are not applied to attachments, whose declared type is more specific than the container format.
_AUDIO_SIGNATURES = {
    "audio/wav": rb"(?s)RIFF.{4}WAVE",
    "audio/mpeg": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "audio/aac": rb"\xff[\xf1\xf9]",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
}
_MEDIA_TYPE_ALIASES = {
    "image/jpg": "image/jpeg",
    "image/pjpeg": "image/jpeg",
    "image/x-png": "image/png",
    "application/x-pdf": "application/pdf",
    _SVG_MEDIA_TYPE: "text/xml",  # vendors accept only raster images, and a model can read the source
    "binary/octet-stream": "",
    UNKNOWN_MEDIA_TYPE: "",
}
_MEDIA_TYPE = re.compile(r"[a-z]{1,32}(?:/[a-z0-9!#$&^_.+-]{1,127})?")
# Browsers declare TypeScript source (.ts) as an MPEG transport stream, so those two types are not conclusive.
_BINARY_MEDIA_TYPE = re.compile(r"image/|audio/|video/(?!mp2t|vnd\.dlna\.mpeg-tts)|application/pdf")
_BINARY_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_SAMPLE_BYTES = 4096
# The declared charset is user input, and some of Python's codecs, such as punycode, take quadratic time.
_SUPPORTED_CHARSET = re.compile(
    r"utf-(?:16|32)-?[lb]e|(?:windows-|cp)\d{3,4}|iso-8859-\d{1,2}|latin-?1|koi8-[ru]"
    r"|shift[_-]jis|euc-(?:jp|kr)|gbk|gb2312|gb18030|big5"
)


def normalize_media_type(media_type: str) -> str:
    """Return the canonical form of `media_type`, without parameters, or "" if it is generic or invalid.

    A wildcard such as "image/*" becomes its top-level type, "image".
    """
    base_type = media_type.partition(";")[0].strip().lower().removesuffix("/*")
    return _MEDIA_TYPE_ALIASES.get(base_type, base_type) if _MEDIA_TYPE.fullmatch(base_type) else ""


def guess_media_type(filename: str) -> str:
    """Return the media type for the suffix of `filename`, or "" if it is unknown or the file is compressed."""
    media_type, compression = mimetypes.guess_file_type(filename)
    return normalize_media_type(media_type) if media_type and not compression else ""


def is_text_media_type(media_type: str) -> bool:
    return media_type.startswith("text/") or media_type.endswith(("json", "/xml", "yaml", "javascript"))


def find_signature_type(content: bytes) -> str:
    """Return the media type of the image or PDF signature at the start of `content`, or "" if there is none."""
    return next((media_type for media_type, signature in _FILE_SIGNATURES.items() if signature.match(content)), "")


def detect_media_type(content: bytes, declared_type: str, filename: str) -> str:
    """Return the media type of the file content `content`.

    The sources, in decreasing precedence, are a file signature in `content`, `declared_type`, and the suffix of
    `filename`.
    """
    if signature_type := find_signature_type(content):
        return signature_type
    guessed_type = guess_media_type(filename)
    media_type = declared_type if "/" in declared_type else guessed_type
    if is_text_media_type(media_type) or _BINARY_MEDIA_TYPE.match(media_type):
        return media_type
    if _is_text(content):  # for example a CSV file, which Windows declares as application/vnd.ms-excel
        return guessed_type if is_text_media_type(guessed_type) else "text/plain"
    return media_type or UNKNOWN_MEDIA_TYPE


def detect_generated_media_type(content: bytes, declared_type: str) -> str:
    """Return the media type of a generated file that starts with `content`, or "" if it is unknown.

    The sources, in decreasing precedence, are an image or PDF signature, `declared_type` unless it is generic or a
    wildcard, and an audio signature.
    """
    if signature_type := find_signature_type(content):
        return signature_type
    if declared_type.lower().startswith(_SVG_MEDIA_TYPE):  # its alias applies only to a file that is sent to a model
        return _SVG_MEDIA_TYPE
    media_type = normalize_media_type(declared_type)
    if "/" in media_type:
        return media_type
    return next((audio_type for audio_type, pattern in _AUDIO_SIGNATURES.items() if re.match(pattern, content)), "")


def transcode_to_utf8(content: bytes, charset: str) -> bytes:
    """Transcode the text `content` from `charset` to UTF-8 without a byte order mark.

    A byte order mark overrides `charset`. The default encoding is UTF-8. Raises UnicodeError if `content` cannot be
    decoded, or LookupError if `charset` matches `_SUPPORTED_CHARSET` but has no codec.
    """
    encoding: str = json.detect_encoding(content)
    if encoding == "utf-8" and _SUPPORTED_CHARSET.fullmatch(charset):
        encoding = charset
    return content.decode(encoding).encode()


def _is_text(content: bytes) -> bool:
    """Return whether `content` is text: its first `_SAMPLE_BYTES` (4096) bytes do not match `_BINARY_CHARACTER`."""
    encoding = json.detect_encoding(content)
    if encoding.endswith(("-le", "-be")):  # null bytes and no byte order mark, as at the start of many binary formats
        return False
    return not _BINARY_CHARACTER.search(content[:_SAMPLE_BYTES].decode(encoding, "replace"))
