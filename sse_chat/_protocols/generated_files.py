"""Collection of the files that a model generates, for `ChatResult.files`."""

import base64
import mimetypes
import re
import struct
from dataclasses import dataclass
from urllib.parse import urlsplit

from .._framing.lenient_json import replace_unpaired_surrogates
from .._types.data_urls import build_data_url, is_data_url
from .._types.media_types import UNKNOWN_MEDIA_TYPE, detect_generated_media_type
from .._types.output import GeneratedFile
from .._types.secrets import Redactor

ANY_IMAGE_TYPE = "image/*"

_SIGNATURE_BASE64_LENGTH = 96
"""The number of base64 characters that are decoded to find a file signature."""
_PCM_MEDIA_TYPE = re.compile(r"audio/(?:l16|pcm);(?:[^;]*;)*? ?rate=(\d{1,6})", re.IGNORECASE)
_PCM_SAMPLE_BYTES = 2


@dataclass(slots=True)
class _Audio:
    """The base64 fragments of one audio file. `sample_rate`, in Hz, is set only if they are headerless PCM."""

    sample_rate: int | None
    fragments: list[str]


class FileCollector:
    """The files of one response, in order. A file that is not usable is omitted, and remains only in `extra`."""

    def __init__(self) -> None:
        self._entries: list[GeneratedFile | _Audio] = []

    def add_url(self, url: str, declared_type: str = "") -> None:
        """Add the file at `url`, unless `url` is malformed or its scheme is not `data`, `http` or `https`.

        `declared_type` is the media type that the vendor sent with `url`, or `ANY_IMAGE_TYPE` for an image without one.
        """
        url = replace_unpaired_surrogates(url)
        file = _parse_data_url(url, declared_type) if is_data_url(url) else _parse_web_url(url, declared_type)
        if file:
            self._entries.append(file)

    def add_base64(self, media_type: str, data: str) -> None:
        """Add the file with the base64 content `data`. Consecutive PCM fragments form one WAV file."""
        if pcm_match := _PCM_MEDIA_TYPE.match(media_type):
            self.add_audio_fragment(data, int(pcm_match[1]))
        else:
            self.add_url(f"data:{media_type};base64,{data}")

    def add_audio_fragment(self, data: str, sample_rate: int | None = None) -> None:
        """Append the base64 fragment `data` to the last file if that is audio with `sample_rate`, or else start one.

        If `sample_rate` is set, `data` is 16-bit little-endian mono PCM. Otherwise the file must have a signature.
        """
        last_entry = self._entries[-1] if self._entries else None
        if isinstance(last_entry, _Audio) and last_entry.sample_rate == sample_rate:
            last_entry.fragments.append(data)
        else:
            self._entries.append(_Audio(sample_rate, [data]))

    def build_files(self, redact: Redactor) -> tuple[GeneratedFile, ...]:
        """Return the files. `redact` removes secrets from web URLs; a `data:` URL is model output, and is unchanged."""
        files = []
        for entry in self._entries:
            if isinstance(entry, GeneratedFile):
                files.append(entry if is_data_url(entry.url) else GeneratedFile(entry.media_type, redact(entry.url)))
            elif audio_file := _build_audio_file(entry):
                files.append(audio_file)
        return tuple(files)


def decode_base64_fragments(fragments: list[str]) -> bytes | None:
    """Decode each of `fragments` and return the concatenated bytes, or None if a fragment is not valid base64."""
    try:
        return b"".join(base64.b64decode(fragment, validate=True) for fragment in fragments)
    except ValueError:
        return None


def _get_generic_type(declared_type: str) -> str:
    return ANY_IMAGE_TYPE if declared_type == ANY_IMAGE_TYPE else UNKNOWN_MEDIA_TYPE


def _parse_data_url(url: str, declared_type: str) -> GeneratedFile | None:
    """Return the file in the `data:` URL `url`, or None if it is empty. A file signature overrides its type."""
    header, _, payload = url.partition(",")
    if not payload:
        return None
    url_type, separator, parameters = header.partition(":")[2].partition(";")
    is_base64 = header.lower().endswith(";base64")
    prefix = decode_base64_fragments([payload[:_SIGNATURE_BASE64_LENGTH]]) if is_base64 else None
    media_type = detect_generated_media_type(prefix or b"", url_type or declared_type)
    media_type = media_type or _get_generic_type(declared_type)
    new_header = f"data:{media_type}{separator}{parameters}"
    return GeneratedFile(media_type, url if new_header == header else f"{new_header},{payload}")


def _parse_web_url(url: str, declared_type: str) -> GeneratedFile | None:
    """Return the file at `url`, or None unless `url` is an `http` or `https` URL with a host."""
    try:
        url_parts = urlsplit(url)
    except ValueError:
        return None
    if url_parts.scheme not in ("http", "https") or not url_parts.hostname:
        return None
    media_type = detect_generated_media_type(b"", declared_type)
    if not media_type:
        guessed_type = mimetypes.guess_file_type(url_parts.path)[0] or ""
        # The suffix of an image's URL may be that of a script, such as ".php".
        is_plausible = guessed_type.startswith("image/") or declared_type != ANY_IMAGE_TYPE
        media_type = guessed_type if guessed_type and is_plausible else _get_generic_type(declared_type)
    return GeneratedFile(media_type, url_parts.geturl())


def _build_audio_file(audio: _Audio) -> GeneratedFile | None:
    """Return `audio` as a file, or None if it is empty, is not valid base64, or has an unknown format."""
    content = decode_base64_fragments(audio.fragments) or decode_base64_fragments(["".join(audio.fragments)])
    if not content:
        return None
    if audio.sample_rate:
        content = _build_wav_header(len(content), audio.sample_rate) + content
    media_type = detect_generated_media_type(content, "")
    return GeneratedFile(media_type, build_data_url(media_type, content)) if media_type else None


def _build_wav_header(data_size: int, sample_rate: int) -> bytes:
    """Return the WAV header for `data_size` bytes of 16-bit mono PCM at `sample_rate` Hz."""
    # The fields are the encoding (PCM), the channel count, the sample rate, the byte rate, and the bytes and the bits
    # per sample.
    format_fields = (1, 1, sample_rate, sample_rate * _PCM_SAMPLE_BYTES, _PCM_SAMPLE_BYTES, 8 * _PCM_SAMPLE_BYTES)
    format_chunk = struct.pack("<HHIIHH", *format_fields)
    body = b"WAVEfmt " + struct.pack("<I", len(format_chunk)) + format_chunk + b"data" + struct.pack("<I", data_size)
    return b"RIFF" + struct.pack("<I", len(body) + data_size) + body
