"""Incremental decoders for the transfer coding and the content coding of an HTTP response body.

The decoders in urllib3 process one chunk per call, and require a blocking socket. The decoders here process all the
bytes of a socket read in one call.
"""

import zlib
from io import BytesIO

from .._types.exceptions import ProtocolError, TruncatedError

_LINE_FEED = ord("\n")
_CRLF_BYTES = 2
_MAX_LINE_BYTES = 8192  # of a chunk-size line or a trailer line
_FAST_PATH_LIMIT_BYTES = 1024
_CHUNK_LIMIT_BYTES = 2**48
_INVALID_CHUNK_SIZE = -1
_MAX_INFLATE_OUTPUT_BYTES = 256 * 1024
_AUTODETECT_HEADER_WBITS = 32 + zlib.MAX_WBITS  # accepts both a gzip and a zlib header


class PlainBody:
    """A decoder for a body of `length` bytes, or, if `length` is None, one that ends when the connection closes.

    Attributes:
        is_corrupt: Always False, because this body has no framing that could be invalid.
        ends_at_close: Whether closing the connection is the normal end of the body.
        is_complete: Whether all `length` bytes have been received.
        has_excess_data: Whether bytes followed the end of the body. The connection must then not be reused.
    """

    is_corrupt = False

    def __init__(self, length: int | None) -> None:
        self._remaining_bytes = length
        self.ends_at_close = length is None
        self.is_complete = length == 0
        self.has_excess_data = False

    def feed_bytes(self, data: bytes) -> bytes:
        """Return `data` truncated to the remaining body length, and update `is_complete` and `has_excess_data`.

        If the body length is unknown, return `data` unchanged.
        """
        if self._remaining_bytes is None:
            return data
        self.has_excess_data = len(data) > self._remaining_bytes
        data = data[: self._remaining_bytes]
        self._remaining_bytes -= len(data)
        self.is_complete = self._remaining_bytes == 0
        return data


class ChunkedBody:
    """A decoder for a body in chunked transfer coding.

    Attributes:
        is_corrupt: Whether the framing is invalid. `feed_bytes` sets this flag instead of raising, so that it can still
            return the preceding bytes.
        ends_at_close: Always False, because the body ends with a zero-length chunk.
        is_complete: Whether the last chunk and the trailers have been received.
        has_excess_data: Whether bytes followed the end of the body. The connection must then not be reused.
    """

    ends_at_close = False

    def __init__(self) -> None:
        self.is_corrupt = False
        self.is_complete = False
        self.has_excess_data = False
        self._remaining_bytes = 0  # of the current chunk, including its trailing CRLF
        self._partial_line = b""  # the start of a chunk-size line or a trailer line
        self._is_reading_trailers = False

    def feed_bytes(self, data: bytes) -> bytes:
        """Decode `data`, and return the chunk contents without chunk-size lines, chunk terminators or trailers.

        This method runs for each token, so the parsing is inlined and the bound methods are cached in local variables.
        """
        if self._partial_line:
            data = self._partial_line + data
            self._partial_line = b""
        if self._is_reading_trailers:
            self._skip_trailers(data)
            return b""
        remaining_bytes = self._remaining_bytes
        data_length = len(data)

        # Fast path: at the rate at which models generate tokens, most reads contain exactly one chunk.
        if not remaining_bytes and data_length < _FAST_PATH_LIMIT_BYTES:
            size_line, _, remainder = data.partition(b"\r\n")
            chunk_size = len(remainder) - _CRLF_BYTES
            if chunk_size > 0 and size_line == b"%x" % chunk_size and remainder.endswith(b"\r\n"):
                return remainder[:chunk_size]

        # First consume the end of a chunk that started in an earlier read.
        chunks = [data[: remaining_bytes - _CRLF_BYTES]] if remaining_bytes > _CRLF_BYTES else []
        self._remaining_bytes = max(0, remaining_bytes - data_length)
        source = BytesIO(data)
        source.seek(min(remaining_bytes, data_length))
        read = source.read
        readline = source.readline
        while size_line := readline():
            if size_line[-1] != _LINE_FEED:
                self._buffer_partial_line(size_line)
                break
            try:
                chunk_size = int(size_line, 16)
            except ValueError:
                chunk_size = _parse_size_with_extension(size_line)
            if not 0 < chunk_size < _CHUNK_LIMIT_BYTES:
                is_last_chunk = chunk_size == 0
                self.is_corrupt = not is_last_chunk
                if is_last_chunk:
                    self._is_reading_trailers = True
                    self._skip_trailers(read())
                break
            chunks.append(read(chunk_size))
            terminator = read(_CRLF_BYTES)
            if terminator != b"\r\n":  # either the terminator is invalid, or the chunk continues in the next read
                self.is_corrupt = len(terminator) == _CRLF_BYTES
                self._remaining_bytes = chunk_size + _CRLF_BYTES - len(chunks[-1]) - len(terminator)
                break
        return b"".join(chunks)

    def _skip_trailers(self, data: bytes) -> None:
        """Discard the trailer lines in `data`, and set `is_complete` at the blank line that ends the body."""
        *lines, partial_line = data.split(b"\n")
        for line_number, line in enumerate(lines, 1):
            if line in (b"\r", b""):
                self.is_complete = True
                self.has_excess_data = line_number < len(lines) or bool(partial_line)
                return
        self._buffer_partial_line(partial_line)

    def _buffer_partial_line(self, partial_line: bytes) -> None:
        self._partial_line = partial_line
        if len(partial_line) > _MAX_LINE_BYTES:
            self.is_corrupt = True


def _parse_size_with_extension(size_line: bytes) -> int:
    """Return the chunk size in `size_line`, such as `1a;name=value`, or `_INVALID_CHUNK_SIZE` if it is invalid."""
    try:
        return int(size_line.partition(b";")[0], 16)
    except ValueError:
        return _INVALID_CHUNK_SIZE


class Inflater:
    """An incremental gzip and deflate decompressor.

    The output of each call is bounded, so that a decompression bomb reaches a size limit before it exhausts memory.

    Attributes:
        has_more: Whether `feed_bytes(b"")` may return more output.
    """

    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise ProtocolError("the response has an unsupported Content-Encoding; expected gzip or deflate")
        self._decompressor = zlib.decompressobj(_AUTODETECT_HEADER_WBITS)
        self._pending_input = b""
        self.has_more = False

    def feed_bytes(self, data: bytes) -> bytes:
        """Decompress any pending input and `data`, and return at most `_MAX_INFLATE_OUTPUT_BYTES` (256 KiB).

        Raises TruncatedError if the compressed input is corrupt.
        """
        if self._decompressor.eof:  # a gzip body may consist of several members
            self._decompressor = zlib.decompressobj(_AUTODETECT_HEADER_WBITS)
        decompressor = self._decompressor
        try:
            output = decompressor.decompress(self._pending_input + data, _MAX_INFLATE_OUTPUT_BYTES)
        except zlib.error as error:
            raise TruncatedError(f"the compressed response is corrupt: {error}") from error
        self._pending_input = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
        self.has_more = bool(self._pending_input) or len(output) == _MAX_INFLATE_OUTPUT_BYTES
        return output
