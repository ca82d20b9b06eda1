"""The framing of the AWS event stream encoding (application/vnd.amazon.eventstream).

All integers are big-endian. A frame consists of:

    prelude     the frame size (4 bytes), the size of the headers (4 bytes), and a CRC32 of those 8 bytes
    headers     for each header: the name size (1 byte), the name, the value type (1 byte), and the value
    payload     JSON
    checksum    a CRC32 of all the preceding bytes
"""

import struct
import zlib

from ..._framing.framings import ByteFraming
from ..._types.output import Json

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
_PRELUDE_CHECKSUM_OFFSET = _PRELUDE.size - _CHECKSUM_BYTES
_FRAME_CHECKSUM_OFFSET = -_CHECKSUM_BYTES
_MIN_FRAME_BYTES = _PRELUDE.size + _CHECKSUM_BYTES
_VALUE_BYTES_BY_HEADER_TYPE = {
    0: 0,  # true
    1: 0,  # false
    2: 1,  # byte
    3: 2,  # short
    4: 4,  # integer
    5: 8,  # long
    8: 8,  # timestamp
    9: 16,  # UUID
}
_VALUE_SIZE_PREFIX_BYTES = 2
"""The size of the length prefix of a string or byte array header value, which has no fixed size."""


class AwsFraming(ByteFraming):
    """The framing of a Converse stream. Each payload is `{event_type: data}`, or `{"error": ...}` for an exception."""

    contains_only_json = True
    # Consecutive frames usually have identical headers, so the latest (raw, parsed) pair is cached.
    _header_cache: tuple[bytes, dict[str, str]] = (b"", {})

    def frame_size(self, start: bytearray) -> int | None:
        """Return the size in bytes of the next frame. `start` contains the bytes of that frame received so far.

        Returns None if the prelude is incomplete, or 0 if it is invalid.
        """
        if len(start) < _PRELUDE.size:
            return None
        frame_size, _, checksum = _PRELUDE.unpack_from(start)
        is_valid = frame_size >= _MIN_FRAME_BYTES and zlib.crc32(start[:_PRELUDE_CHECKSUM_OFFSET]) == checksum
        return frame_size if is_valid else 0

    def parse(self, frame: bytes) -> Json:
        if zlib.crc32(frame[:_FRAME_CHECKSUM_OFFSET]) != int.from_bytes(frame[_FRAME_CHECKSUM_OFFSET:]):
            raise ValueError("the CRC32 checksum of the frame does not match its content")
        _, headers_size, _ = _PRELUDE.unpack_from(frame)
        payload_offset = _PRELUDE.size + headers_size
        raw_headers = frame[_PRELUDE.size : payload_offset]
        if raw_headers != self._header_cache[0]:
            self._header_cache = (raw_headers, _parse_headers(raw_headers))
        headers = self._header_cache[1]
        data = self.parse_json(frame[payload_offset:_FRAME_CHECKSUM_OFFSET])
        if headers[":message-type"] != "event":
            return _build_error_payload(headers, data)
        if not isinstance(data, dict):
            raise ValueError("the payload of the event is not a JSON object")
        return {headers[":event-type"]: data}


def _build_error_payload(headers: dict[str, str], data: object) -> Json:
    error_type = headers.get(":exception-type") or headers.get(":error-code")
    error_message = None
    if isinstance(data, dict):
        error_message = data.get("message") or data.get("Message")
    return {"error": {"type": error_type, "message": error_message or headers.get(":error-message") or error_type}}


def _parse_headers(raw_headers: bytes) -> dict[str, str]:
    """Parse `raw_headers` into a dict of values by header name. Every value type is decoded as UTF-8 text."""
    headers = {}
    offset = 0
    while offset < len(raw_headers):
        name_size = raw_headers[offset]
        offset += 1
        name = raw_headers[offset : offset + name_size]
        offset += name_size
        value_type = raw_headers[offset]
        offset += 1
        value_size = _VALUE_BYTES_BY_HEADER_TYPE.get(value_type)
        if value_size is None:
            value_size = int.from_bytes(raw_headers[offset : offset + _VALUE_SIZE_PREFIX_BYTES])
            offset += _VALUE_SIZE_PREFIX_BYTES
        headers[name.decode()] = raw_headers[offset : offset + value_size].decode(errors="replace")
        offset += value_size
    return headers
