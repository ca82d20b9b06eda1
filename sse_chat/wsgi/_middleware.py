"""`RelayMiddleware`, which frees the request thread by taking over the client socket from the WSGI server.

1. The preamble (first body chunk) of an `SSEResponse` contains a random token. Receiving it unchanged identifies the
   response, and proves that no inner middleware has compressed the body.
2. The middleware duplicates the descriptor of the client socket, and redirects the original descriptor to one end of a
   socket pair. A duplicate alone is not enough, because the server would terminate the body and shut down the socket.
3. The server writes the response head and the preamble to the socket pair. That reveals the headers that every
   middleware has added, and whether the body is chunked. If the server writes anything else, the middleware forwards
   it and restores the descriptor, and the response then blocks the request thread.
4. Otherwise a `SocketWriter` receives the client socket, and the server detects a disconnect. Chunks that the
   view yields after the response are also sent through the `SocketWriter`.
"""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .._concurrency.descriptors import suppress_os_error
from .._concurrency.log import log
from .._concurrency.sigterm import install_sigterm_handler
from .._integrations.request_snapshot import isolate_environ
from .._integrations.worker_heartbeat import keep_worker_alive
from .._integrations.wsgi_servers import get_client_descriptor
from .._types.exceptions import BusyError
from .._types.validation import check_number, check_type
from ._response import SSEResponse, responses_by_preamble
from ._socket_writer import DEFAULT_STALL_TIMEOUT, SocketWriter

_RECEIVE_BUFFER_BYTES = 1024 * 1024


class RelayMiddleware:
    """WSGI middleware that sends an `SSEResponse` or a hub's relay without occupying a request thread.

    It must be the outermost middleware: `app.wsgi_app = RelayMiddleware(app.wsgi_app)`. It works on gunicorn, uWSGI and
    Werkzeug's server, for HTTP/1 without TLS. On other servers, and under gevent, responses pass through unchanged.
    Creating it installs a SIGTERM handler that drains running streams, unless the server or the application has its
    own handler.

    Args:
        app: The WSGI application to wrap.
        stall: Seconds for which a browser may read nothing before its connection is closed (default 60).

    Attributes:
        app: The wrapped application.

    Raises:
        ConfigError: `app` is not callable, or `stall` is not a positive number.
    """

    def __init__(self, app: WSGIApplication, *, stall: float = DEFAULT_STALL_TIMEOUT) -> None:
        check_type("app", app, Callable, "a WSGI application")  # type: ignore[arg-type]
        check_number("stall", stall, allow_zero=False)
        self.app = app
        self._stall_timeout = stall
        install_sigterm_handler()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """Call `app` with `environ` and `start_response` on the request thread.

        Args:
            environ: The WSGI environment of the request.
            start_response: The server's `start_response` callable.

        Returns:
            The response body. If it may be an event stream, it is wrapped so that iteration takes over the socket.
        """
        # This stays None if the application is a generator, which calls `start_response` only when it is iterated.
        is_event_stream: bool | None = None

        def record_content_type(status: str, headers: list[tuple[str, str]], *args: Any, **kwargs: Any) -> Any:
            nonlocal is_event_stream
            is_event_stream = any(value.startswith("text/event-stream") for _, value in headers)
            return start_response(status, headers, *args, **kwargs)

        body = self.app(isolate_environ(environ), record_content_type)
        if is_event_stream is False:
            return body
        if environ.get("REQUEST_METHOD") == "HEAD":
            if is_event_stream:  # Django returns the body even for HEAD, and the server would read and discard it all
                _close_body(body)
                return []
            return body
        descriptor = get_client_descriptor(environ)
        return body if descriptor is None else _TakeoverBody(body, descriptor, self._stall_timeout)


def _close_body(body: Iterable[bytes]) -> None:
    if close := getattr(body, "close", None):
        close()


class _TakeoverBody:
    """A wrapper of the response body `app_body` that takes over the client socket from the server.

    The takeover happens only if `app_body` starts with an `SSEResponse` preamble. `descriptor` is the server's file
    descriptor for the socket.
    """

    def __init__(self, app_body: Iterable[bytes], descriptor: int, stall_timeout: float) -> None:
        self._app_body = app_body
        self._descriptor = descriptor
        self._stall_timeout = stall_timeout
        self._redirect: _DescriptorRedirect | None = None

    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._app_body)
        for chunk in chunks:  # only up to the first non-empty chunk
            response = _find_response(chunk)
            if response:
                self._open_redirect(response)
            yield chunk
            if response and self._redirect and self._try_takeover(self._redirect, response, chunk, chunks):
                return
            if chunk:
                break
        # `chain` hides the iterator's `close` method from `yield from`. Otherwise it would be called twice.
        yield from chain(chunks)

    def close(self) -> None:
        try:
            self._close_redirect()
        finally:
            _close_body(self._app_body)

    def _open_redirect(self, response: SSEResponse) -> None:
        # With nested RelayMiddleware, the outermost instance receives the preamble last, and does the takeover.
        if response.cancel_takeover:
            response.cancel_takeover()
        response.cancel_takeover = self._close_redirect
        with suppress_os_error("a relay holds its request thread"):
            self._redirect = _DescriptorRedirect(self._descriptor)

    def _close_redirect(self) -> None:
        if redirect := self._redirect:
            self._redirect = None
            redirect.close()

    def _try_takeover(
        self, redirect: _DescriptorRedirect, response: SSEResponse, preamble: bytes, trailing_chunks: Iterator[bytes]
    ) -> bool:
        """Transfer the client socket of `redirect` and the relay of `response` to a `SocketWriter`, and return True.

        The writer sends `trailing_chunks` after the relay's output.

        The takeover requires that `response` still has its relay, and that the server wrote exactly an HTTP/1 response
        head without Content-Length, followed by `preamble`. Otherwise, restore the server's descriptor and return
        False.
        """
        head, _, body = redirect.read_server_output().partition(b"\r\n\r\n")
        status_line, *header_lines = head.split(b"\r\n")
        headers = _parse_headers(header_lines)
        is_chunked = headers.get(b"transfer-encoding", b"").lower() == b"chunked"
        expected_body = b"%x\r\n%b\r\n" % (len(preamble), preamble) if is_chunked else preamble
        is_expected_output = (
            status_line.startswith(b"HTTP/1.")
            and b"content-length" not in headers
            and body.lower() == expected_body.lower()
        )
        relay = response.detach_relay() if is_expected_output else None
        if not relay:
            redirect.restore_descriptor()
            return False
        relay.detach_from_view()
        initial_data = _build_response_head(status_line, header_lines) + body
        try:
            writer = SocketWriter(
                redirect.detach_client_socket(),
                relay,
                initial_data,
                is_chunked=is_chunked,
                heartbeat_interval=response.heartbeat,
                stall_timeout=self._stall_timeout,
                expects_trailing_data=True,
            )
            writer.start_writing()
        except (OSError, BusyError) as error:
            relay.close()
            log.error("Closed a client connection because its relay could not start: %s", error)
        else:
            _send_trailing_chunks(writer, trailing_chunks)
        return True


def _find_response(chunk: object) -> SSEResponse | None:
    """Return the response whose preamble is `chunk`, or None."""
    if type(chunk) is not bytes:
        return None
    response_reference = responses_by_preamble.get(chunk)
    return response_reference() if response_reference else None


def _parse_headers(header_lines: list[bytes]) -> dict[bytes, bytes]:
    """Parse `header_lines` into a dict of header values, keyed by lowercase name."""
    headers = {}
    for line in header_lines:
        name, _, value = line.partition(b":")
        headers[name.lower()] = value.strip()
    return headers


def _build_response_head(status_line: bytes, header_lines: list[bytes]) -> bytes:
    """Serialize `status_line` and `header_lines`, with `Connection: close` replacing the connection headers."""
    retained_lines = [line for line in header_lines if not line.lower().startswith((b"connection:", b"keep-alive:"))]
    return b"\r\n".join([status_line, *retained_lines, b"Connection: close"]) + b"\r\n\r\n"


def _send_trailing_chunks(writer: SocketWriter, chunks: Iterator[bytes]) -> None:
    """Send `chunks` through `writer`, and then call `writer.finish_body`.

    Iterating `chunks` runs the view code that follows the response. Usually there is no such code, and the request
    thread is released immediately.
    """
    is_complete = False
    try:
        with keep_worker_alive(writer.has_pending_output):
            is_complete = all(writer.send_trailing_data(chunk) for chunk in chunks if chunk)
    finally:
        writer.finish_body(is_complete=is_complete)


class _DescriptorRedirect:
    """A temporary redirection of the server's `descriptor` from the client socket to a socket pair."""

    def __init__(self, descriptor: int) -> None:
        self._server_descriptor = descriptor
        self._server_output = b""
        with ExitStack() as cleanup_on_error:
            self._capture_socket, server_socket = socket.socketpair()
            cleanup_on_error.enter_context(self._capture_socket)
            with server_socket:
                client_descriptor = os.dup(descriptor)
                cleanup_on_error.callback(os.close, client_descriptor)
                self._capture_socket.setblocking(False)
                os.set_blocking(server_socket.fileno(), os.get_blocking(descriptor))
                self._server_socket_stat = os.fstat(server_socket.fileno())
                os.dup2(server_socket.fileno(), descriptor, inheritable=False)
            cleanup_on_error.pop_all()
        self._client_descriptor: int | None = client_descriptor

    def read_server_output(self) -> bytes:
        """Read `_capture_socket` without blocking, and return all bytes written to it since the redirection began."""
        with suppress(BlockingIOError):
            while data := self._capture_socket.recv(_RECEIVE_BUFFER_BYTES):
                self._server_output += data
        return self._server_output

    def detach_client_socket(self) -> socket.socket:
        """Return the client socket, and close the socket pair so that the server detects a disconnect.

        The server's write of the last chunk then fails. That stops it from executing a pipelined request that it has
        already buffered, which RFC 9112 section 9.6 forbids after `Connection: close`.
        """
        client_descriptor = self._client_descriptor
        self._client_descriptor = None
        assert client_descriptor is not None
        client_socket = socket.socket(fileno=client_descriptor)
        self._capture_socket.close()
        with suppress(OSError):  # a Unix socket has no such option
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return client_socket

    def restore_descriptor(self) -> None:
        """Restore `_server_descriptor` to the client socket, and forward the captured output with blocking writes.

        Do nothing if the client socket was already restored or detached.
        """
        client_descriptor = self._client_descriptor
        self._client_descriptor = None
        if client_descriptor is None:
            return
        unsent_data = self.read_server_output()
        was_blocking = os.get_blocking(client_descriptor)
        # If the server has closed its descriptor, the number may have been reused for another connection.
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._server_descriptor), self._server_socket_stat):
                os.dup2(client_descriptor, self._server_descriptor, inheritable=False)
        os.set_blocking(client_descriptor, True)
        with suppress(OSError):  # the server detects a disconnected client on its next write
            while unsent_data:
                sent_bytes = os.write(client_descriptor, unsent_data)
                unsent_data = unsent_data[sent_bytes:]
        os.set_blocking(client_descriptor, was_blocking)
        os.close(client_descriptor)

    def close(self) -> None:
        self.restore_descriptor()
        self._capture_socket.close()
