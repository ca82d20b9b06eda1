"""Multiplexing for a gunicorn HTTP/2 connection, which keeps it responsive while a relay occupies its thread.

gunicorn serves the requests of a connection one at a time, and reads no frames while it writes a response. During a
relay it would see neither RST_STREAM nor a Stop request. So, until the connection has no open stream, a reader thread
receives its frames, each further request runs on its own thread, and a lock serializes all access to the connection.
"""

import inspect
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from types import FrameType
from typing import Any

from .._concurrency.background_loop import start_daemon_thread
from .._concurrency.locks import create_lock
from .._concurrency.log import log
from .._types.exceptions import BusyError

_SERVE_METHOD_NAME = "_serve_http2_stream"
"""The name of the gthread and gevent workers' method that serves one request. Its parameters differ between them."""
_CONNECTION_ATTRIBUTES = ("pump", "pending_requests", "idle_timeout", "max_concurrent_streams", "abort_stream")
_POLL_INTERVAL_MS = 100
"""The timeout of each socket poll in the reader thread, in milliseconds.

It bounds the delay in processing frames that a request thread has already read, which do not make the socket readable.
"""
_READ_TIMEOUT = 0.001
_REFUSED_STREAM = 0x7
"""The HTTP/2 error code for a request that was not processed (RFC 9113, section 7)."""


def multiplex_http2_connection() -> None:
    """Start serving the current request's connection concurrently, if it is a gunicorn HTTP/2 connection.

    Call this on the request thread, before blocking it. Raises BusyError if the reader thread cannot start.
    """
    frame = _find_serve_frame()
    if frame is None or frame.f_back is None:
        return
    parameter_names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    arguments = {name: frame.f_locals[name] for name in parameter_names}
    worker = arguments.pop("self")
    request = arguments.pop("req", None)
    connection = arguments.get("h2_conn")
    is_supported = request is not None and all(hasattr(connection, name) for name in _CONNECTION_ATTRIBUTES)
    if is_supported and "receive_data" not in vars(connection):  # an instance attribute while it is multiplexed
        serve_request = partial(getattr(worker, _SERVE_METHOD_NAME), **arguments)
        request_batch = frame.f_back.f_locals.get("requests", [])
        _Multiplexer(connection, serve_request).start_reader(request, request_batch)


def _find_serve_frame() -> FrameType | None:
    """Return the stack frame of gunicorn's `_serve_http2_stream`, or None if it is not on the current stack.

    The stack is searched because a response under Django has no `environ`.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == _SERVE_METHOD_NAME and frame.f_globals["__name__"].startswith("gunicorn."):
            return frame
        frame = frame.f_back
    return None


class _Multiplexer:
    """A replacement for the serial request loop of one `HTTP2ServerConnection`, used until no stream is open."""

    def __init__(self, connection: Any, serve_request: Callable[..., object]) -> None:
        self._connection = connection
        self._serve_request = serve_request
        self._lock = create_lock()  # guards the connection, its socket and its request bodies
        self._request_threads: list[threading.Thread] = []
        methods = inspect.getmembers(type(connection), inspect.isfunction)
        self._method_names = [name for name, _ in methods if not name.startswith("_")]

    def start_reader(self, current_request: Any, request_batch: list[Any]) -> None:
        """Start the reader thread, and wrap the methods of the connection and of `current_request.body` with `_lock`.

        `request_batch` is the list that gunicorn's request loop is iterating. Its requests after `current_request` are
        moved to the connection's `pending_requests`.
        """
        connection = self._connection
        with self._lock:
            reader_thread = start_daemon_thread("http2-reader", self._run_reader, is_server_thread=True)
            for name in self._method_names:
                self._synchronize_method(connection, name)
            connection.receive_data = partial(self._resume_request_loop, reader_thread)
            self._synchronize_body(current_request)
            if current_request in request_batch:
                next_index = request_batch.index(current_request) + 1
                connection.pending_requests.extendleft(reversed(request_batch[next_index:]))
                del request_batch[next_index:]

    def _resume_request_loop(self, reader_thread: threading.Thread, data: bytes | None = None) -> Any:
        """Join `reader_thread` and the request threads, restore the unwrapped methods, and call `receive_data`.

        `data` is passed to the connection's original `receive_data`, whose result is returned.
        """
        reader_thread.join()
        for thread in self._request_threads:
            thread.join()
        for name in self._method_names:
            delattr(self._connection, name)
        return self._connection.receive_data(data)

    def _synchronize_method(self, instance: object, name: str) -> None:
        """Replace the method `name` of `instance` with a wrapper that holds the connection's lock."""
        method = getattr(instance, name)

        def call_with_lock(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return method(*args, **kwargs)

        setattr(instance, name, call_with_lock)

    def _synchronize_body(self, request: Any) -> None:
        """Wrap `read` and `readline` of `request.body` with the connection's lock.

        A final DATA frame that arrived during a read would otherwise be dropped.
        """
        self._synchronize_method(request.body, "read")
        self._synchronize_method(request.body, "readline")

    def _run_reader(self) -> None:
        connection = self._connection
        try:
            poller = select.poll()
            poller.register(connection.sock, select.POLLIN)
            while self._process_input():
                poller.poll(_POLL_INTERVAL_MS)
        except Exception as error:  # gunicorn also closes the connection after any read or protocol error
            log.debug("Closing an HTTP/2 connection after a read error: %r", error)
            connection.close()
        with self._lock:
            if connection.is_closed:
                for stream_id in list(connection.streams):
                    connection.cleanup_stream(stream_id)  # the next write to the stream then ends its response

    def _process_input(self) -> bool:
        """Receive the available frames, start a thread for each pending request, and return True.

        Return False instead if the connection is closed or has no open stream.
        """
        with self._lock:
            if self._connection.is_closed or not self._connection.streams:
                return False
            self._receive_frames()
            self._start_pending_requests()
            return True

    def _receive_frames(self) -> None:
        """Call the connection's `pump` with `idle_timeout` set to `_READ_TIMEOUT` (1 ms).

        `pump` blocks for up to `idle_timeout`, and a longer timeout would delay writers.
        """
        connection = self._connection
        idle_timeout = connection.idle_timeout
        socket_timeout = connection.sock.gettimeout()
        connection.idle_timeout = _READ_TIMEOUT
        try:
            connection.pump()
        finally:
            connection.idle_timeout = idle_timeout
            with suppress(OSError):  # gunicorn has closed the socket
                connection.sock.settimeout(socket_timeout)

    def _start_pending_requests(self) -> None:
        connection = self._connection
        self._request_threads = [thread for thread in self._request_threads if thread.is_alive()]
        # Count threads, not streams: a stream that the client has reset may still have a running thread.
        while connection.pending_requests and len(self._request_threads) < connection.max_concurrent_streams:
            request = connection.pending_requests.popleft()
            self._synchronize_body(request)
            try:
                thread = start_daemon_thread(
                    "http2-request", partial(Context().run, self._serve_request, req=request), is_server_thread=True
                )
            except BusyError:
                connection.abort_stream(request.stream.stream_id, _REFUSED_STREAM)
            else:
                self._request_threads.append(thread)
