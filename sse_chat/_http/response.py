"""Response classes that read the body incrementally. Every token passes through `iter_lines` or `receive_data`."""

import ssl
from collections.abc import Callable, Iterator
from typing import Any, Self

import requests
from urllib3 import BaseHTTPResponse

from .._concurrency.cancellation import CancellationToken
from .._framing.framings import Framing
from .._framing.http_body import ChunkedBody, Inflater, PlainBody
from .._types.exceptions import ChatError, NetworkError, ProtocolError, TruncatedError
from .._types.headers import Headers
from . import sockets
from .connections import RequestContext, get_stdlib_response
from .tls_transport import TlsTransport

_MAX_READ_BYTES = 64 * 1024
_MAX_TLS_RECORDS_PER_READ = 256
_WOULD_BLOCK_ERRORS = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_UNCOMPRESSED_ENCODINGS = ("", "identity", "none", "utf-8")


class StreamingResponse(requests.Response):
    """The base class of responses whose body is read as it arrives. Each read returns all the bytes available.

    The `iter_lines` of requests is replaced because it buffers a body that is not chunked, yields a spurious blank line
    when a CRLF spans two reads, and copies a long line again on each read.
    """

    def __init__(self, status_code: int, headers: Headers, cancellation: CancellationToken) -> None:
        super().__init__()
        self.status_code = status_code
        self.headers = headers  # type: ignore[assignment]
        self._cancellation = cancellation
        self.sock: Any = None
        """The socket to poll before calling `receive_data`. None for a mocked response."""
        self._buffered_lines: Iterator[bytes] = iter(())
        self.bytes_read = 0
        self.is_eof = False
        self.is_reusable = False
        """Whether the connection can serve another request once the body has been read to the end."""
        self.has_more = True
        """Whether `receive_data` may return more data, and so must be called again before polling `sock`."""
        self.read_error: ChatError | None = None
        """The error that ended the body early. A cancellation can also set it, so check the cancellation first."""

    def iter_lines(self, framing: Framing) -> Iterator[bytes]:  # type: ignore[override]
        """Yield each line of the body, as `framing` splits it. Blocks until the next line is complete.

        Iteration stops without an exception at the end of the body, on cancellation, and on a connection failure,
        which sets `read_error`.
        """
        while self._wait_for_data():
            self._buffered_lines = iter(framing.split_lines(self.receive_data()))
            yield from self._buffered_lines
        yield from framing.flush_lines()

    def take_buffered_lines(self) -> list[bytes]:
        """Return the lines that `iter_lines` has read but not yet yielded, which it then skips. Never blocks."""
        return list(self._buffered_lines)

    def read_limited_body(self, max_bytes: int) -> bytes:
        """Block until the body ends or exceeds `max_bytes`, and return at most its first `max_bytes` bytes."""
        body = bytearray()
        while len(body) <= max_bytes and self._wait_for_data():
            body += self.receive_data()
        return bytes(body[:max_bytes])

    def receive_data(self) -> bytes:
        """Return the decoded body bytes that are available, or empty bytes if there are none. Never blocks."""
        raise NotImplementedError

    def _wait_for_data(self) -> bool:
        """Block until `receive_data` can proceed and return True, or return False at the end or on cancellation."""
        while not (self.is_eof or self._cancellation.reason):
            if self.has_more or self._wait_until_readable():
                return True
        return False

    def _wait_until_readable(self) -> object:
        """Block until `sock` is readable and return a true value, or return a false value if the poll times out."""
        return True

    def _record_connection_error(self, cause: OSError) -> None:
        self.is_eof = True
        self.read_error = NetworkError(f"The connection failed while reading the response: {cause.strerror or cause}")
        self.read_error.__cause__ = cause

    def __enter__(self) -> Self:
        return self


class MockedResponse(StreamingResponse):
    """An adapter for a `requests.Response` from an HTTP mocking library, which has no socket."""

    def __init__(self, wrapped_response: requests.Response, cancellation: CancellationToken) -> None:
        super().__init__(wrapped_response.status_code, Headers(wrapped_response.headers.items()), cancellation)
        self._wrapped_response = wrapped_response
        self._content_iterator = wrapped_response.iter_content(_MAX_READ_BYTES)

    def receive_data(self) -> bytes:
        try:
            data: bytes = next(self._content_iterator, b"")
        except OSError as cause:
            self._record_connection_error(cause)
            return b""
        self.is_eof = not data
        self.bytes_read += len(data)
        return data

    def close(self) -> None:
        self._wrapped_response.close()


class SocketResponse(StreamingResponse):
    """A response that reads its body directly from the socket.

    The inherited `raw` attribute is left unset, so that requests skips parsing cookies, which are never used.
    """

    def __init__(self, urllib3_response: BaseHTTPResponse, context: RequestContext) -> None:
        super().__init__(urllib3_response.status, Headers(urllib3_response.headers.itermerged()), context.cancellation)
        stdlib_response = get_stdlib_response(urllib3_response)
        self._urllib3_response = urllib3_response
        self._stdlib_response = stdlib_response
        self.sock = context.sock
        self._body_framing = ChunkedBody() if stdlib_response.chunked else PlainBody(stdlib_response.length)
        self._is_tls = hasattr(self.sock, "cipher")
        self._is_first_read = True
        self._is_closed_by_peer = False
        self._is_socket_exhausted = self._body_framing.is_complete
        """Whether the socket has no more body bytes. The inflater may still have output."""
        self.is_eof = self._body_framing.is_complete
        self.is_reusable = not stdlib_response.will_close
        self._inflater: Inflater | None = None
        self._poll_socket: Callable[[], object] | None = None
        # Free these copies of the headers now: with thousands of streams, they lengthen garbage collection pauses.
        urllib3_response.headers = None  # type: ignore[assignment]
        stdlib_response.headers = None  # type: ignore[assignment]
        stdlib_response.msg = None  # type: ignore[assignment]
        # After "Connection: close", `http.client` has closed the connection object, which detached the socket.
        context.attach_socket(self.sock)

    def receive_data(self) -> bytes:
        try:
            inflater = self._inflater  # cached in a local, because this method runs for every read
            if inflater and inflater.has_more:
                data = inflater.feed_bytes(b"")
                self.has_more = True
            else:
                data = self._decode_framing(self._read_initial_data() if self._is_first_read else self._read_socket())
                inflater = self._inflater  # the first read creates it
                if inflater:
                    data = inflater.feed_bytes(data)
        except ProtocolError as error:
            self.is_eof = True
            self.read_error = error
            return b""
        if inflater and inflater.has_more:
            self.has_more = True
        elif self._is_socket_exhausted:
            self.is_eof = True
        self.bytes_read += len(data)
        return data

    def close(self) -> None:
        """Release the connection to its pool.

        The connection stays open only if the body was read exactly to its end, and no cancellation could have shut
        the socket down.
        """
        self._cancellation.detach_interrupt()
        self._stdlib_response.close()
        framing = self._body_framing
        if not framing.is_complete or framing.has_excess_data or self._cancellation.reason or self.read_error:
            self._urllib3_response.close()
        self._urllib3_response.release_conn()

    def _wait_until_readable(self) -> object:
        if self._poll_socket is None:
            self._poll_socket = sockets.create_poll_function(self.sock)
        return self._poll_socket()

    def _read_initial_data(self) -> bytes:
        """Create the decompressor, make `sock` non-blocking, and return the body bytes buffered with the headers.

        The header parser's buffer can hold up to 128 KiB of the body.
        """
        self._is_first_read = False
        self.has_more = self._is_tls
        encoding = self.headers.get("content-encoding", "").strip().lower()
        self._inflater = None if encoding in _UNCOMPRESSED_ENCODINGS else Inflater(encoding)
        try:
            self.sock.settimeout(0)
            return self._stdlib_response.fp.read1()
        except _WOULD_BLOCK_ERRORS:
            pass
        except OSError as cause:
            self._record_connection_error(cause)
        finally:
            # Free the 128 KiB buffer. The raw file stays open, because it keeps the socket open.
            self._stdlib_response.fp = self._stdlib_response.fp.detach()  # type: ignore[assignment]
        return b""

    def _read_socket(self) -> bytes:
        """Return at most `_MAX_READ_BYTES` (64 KiB) from `sock`, without blocking.

        On a TLS socket, each `recv` returns only one record, so `recv` is called until it would block.
        """
        if type(self.sock) is TlsTransport:
            return self._read_tls_transport(self.sock)
        records: list[bytes] = []
        remaining_bytes = _MAX_READ_BYTES
        self.has_more = False
        try:
            while data := self.sock.recv(remaining_bytes):
                if not self._is_tls:
                    self.has_more = len(data) == remaining_bytes
                    return data  # type: ignore[no-any-return]
                records.append(data)
                remaining_bytes -= len(data)
                if not remaining_bytes or len(records) == _MAX_TLS_RECORDS_PER_READ:
                    self.has_more = True  # OpenSSL may have buffered decrypted data, which `poll` does not report
                    break
            else:
                self._is_closed_by_peer = True
        except _WOULD_BLOCK_ERRORS:
            pass
        except OSError as cause:
            self._record_connection_error(cause)
        if self._is_tls and self._is_closed_by_peer:
            sockets.clear_tls_errors()
        return b"".join(records)

    def _read_tls_transport(self, transport: TlsTransport) -> bytes:
        """Call `recv` once on the socket of `transport`, and return the plaintext of all complete records."""
        plaintext_parts: list[bytes] = []
        try:
            try:
                ciphertext = transport.socket.recv(_MAX_READ_BYTES)
                self._is_closed_by_peer = not ciphertext
            except BlockingIOError:
                ciphertext = b""  # records may remain from the read that returned the headers
            self.has_more = len(ciphertext) == _MAX_READ_BYTES
            if transport.decrypt_records(ciphertext, plaintext_parts):
                self._is_closed_by_peer = True
        except OSError as cause:
            self._record_connection_error(cause)
        return b"".join(plaintext_parts)

    def _decode_framing(self, data: bytes) -> bytes:
        """Return the body bytes in `data` without the HTTP framing.

        Sets `_is_socket_exhausted` when the body ends, and `read_error` if the body is truncated.
        """
        framing = self._body_framing
        body = framing.feed_bytes(data)
        if framing.is_complete:
            self._is_socket_exhausted = True
            self.read_error = None
        elif framing.is_corrupt:
            self._is_socket_exhausted = True
            self.read_error = TruncatedError("The response was truncated: its chunked transfer encoding is corrupt")
        elif self._is_closed_by_peer:
            self._is_socket_exhausted = True
            if not framing.ends_at_close:
                self.read_error = TruncatedError(
                    "The response was truncated: the server closed the connection before the end of the body"
                )
        return body

    def _record_connection_error(self, cause: OSError) -> None:
        super()._record_connection_error(cause)
        if self._is_tls:
            sockets.clear_tls_errors()
