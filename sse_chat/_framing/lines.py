"""The incremental line splitter that `sse.decode` and the framings share."""

from codecs import BOM_UTF8

from .._types.exceptions import ProtocolError
from .._types.size_limits import MAX_EVENT_BYTES, MIB

_CARRIAGE_RETURN = ord("\r")
_TERMINATOR_BYTES = frozenset(b"\r\n")
_JSON_DETECTION_BYTES = 64  # the length of the prefix that is searched for an opening brace


def build_size_error(subject: str, limit_bytes: int) -> ProtocolError:
    """Return a ProtocolError which states that `subject`, such as "an event", exceeds `limit_bytes`."""
    return ProtocolError(f"{subject} is larger than the limit of {limit_bytes // MIB} MiB")


class LineSplitter:
    """An incremental splitter for lines that end in CR, LF or CRLF.

    The result does not depend on read boundaries, and the running time is linear. A leading byte order mark is removed.

    Args:
        max_document_bytes: The size limit for a line that starts with `{`. Other lines are limited to MAX_EVENT_BYTES.
    """

    def __init__(self, max_document_bytes: int = MAX_EVENT_BYTES) -> None:
        self._max_document_bytes = max_document_bytes
        self._partial_line = bytearray()
        self._is_after_carriage_return = False
        self._is_first_line = True

    def feed_bytes(self, data: bytes) -> list[bytes]:
        """Split `data` into lines, return the complete lines, and buffer an unterminated last line.

        Raises ProtocolError if a line exceeds `MAX_EVENT_BYTES`, or `_max_document_bytes` for a JSON document.
        """
        if self._is_after_carriage_return and data:  # a CRLF may be split across two reads
            self._is_after_carriage_return = False
            data = data.removeprefix(b"\n")
        if not data:
            return []
        lines = data.splitlines()
        last_byte = data[-1]
        self._is_after_carriage_return = last_byte == _CARRIAGE_RETURN
        unterminated_line = b"" if last_byte in _TERMINATOR_BYTES else lines.pop()
        if lines and (self._partial_line or self._is_first_line):
            self._extend_partial_line(lines[0])
            lines[0] = self.flush_partial_line()
        if unterminated_line:
            self._extend_partial_line(unterminated_line)
        return lines

    def flush_partial_line(self) -> bytes:
        """Return the buffered line, which has no terminator, and clear the buffer."""
        line = bytes(self._partial_line)
        self._partial_line.clear()
        if self._is_first_line:
            self._is_first_line = False
            return line.removeprefix(BOM_UTF8)
        return line

    def _extend_partial_line(self, data: bytes) -> None:
        self._partial_line += data
        if len(self._partial_line) > MAX_EVENT_BYTES:
            is_json_document = self._partial_line[:_JSON_DETECTION_BYTES].lstrip().startswith(b"{")
            if not is_json_document:
                raise build_size_error("an event", MAX_EVENT_BYTES)
            if len(self._partial_line) > self._max_document_bytes:
                raise build_size_error("a line of JSON", self._max_document_bytes)
