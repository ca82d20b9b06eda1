"""`SSEResponse`, which sends a stream as a WSGI response."""

import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from typing import Any

from .._concurrency.app_scope import release_idle_connections
from .._concurrency.auto_reset_event import AutoResetEvent
from .._concurrency.shutdown import DEFAULT_DRAIN_TIMEOUT
from .._executor.stream import ChatStream
from .._integrations.gunicorn_http2 import multiplex_http2_connection
from .._integrations.worker_heartbeat import keep_worker_alive
from .._types.validation import check_number, check_type
from ._formats import DEFAULT_VISIBLE_EVENTS, FormatName, VisibleEvents, create_renderer
from ._relay import Relay, StreamRelay
from ._socket_writer import DEFAULT_STALL_TIMEOUT, HEARTBEAT_COMMENT

_WRITES_PER_HEARTBEAT = 3
"""The number of writes per heartbeat that are needed to detect a disconnect.

The first write to a closed connection succeeds and the second fails, which waitress reports only at the third.
"""
_HEARTBEAT_BURST_DIVISOR = 20
"""The writes of one heartbeat are `heartbeat / _HEARTBEAT_BURST_DIVISOR` seconds apart."""

responses_by_preamble: dict[bytes, weakref.ref[SSEResponse]] = {}
"""The responses that have just yielded their preamble (the first body chunk, which contains a random token).

RelayMiddleware uses this to identify a response that a framework or another middleware has wrapped.
"""


class SSEResponse:
    """A streaming HTTP response, which is both an iterable of bytes and a WSGI application.

    In Flask, return it from the view. In Django, return `sse_chat.django.to_django_response(response)`.
    Without `RelayMiddleware`, iteration blocks a request thread until the stream ends. If the browser disconnects, the
    stream is cancelled.

    Args:
        stream: The result of `client.stream(...)`.
        heartbeat: Seconds without output after which an SSE comment is sent (default 1).
        drain: The timeout in seconds for the stream to finish when the process exits (default 20).
        format: "sse" (default) for named server-sent events, or "ai-sdk" for React's `useChat`.
        show: The optional events to send: any of "thinking", "tool_call" and "tool_result". The default is the
            first two.

    Attributes:
        status_code: 200, or 204 for a hub's relay that has no events left to send.
        headers: The response headers, which disable caching, buffering and compression.
        heartbeat: The heartbeat interval, in seconds.

    Raises:
        ConfigError: An argument has the wrong type or value.
    """

    # This class must not define `__next__`: Flask would treat the response as a plain body, and drop the headers.

    _relay: Relay | None = None
    cancel_takeover: Callable[[], object] | None = None
    """A function that cancels the pending socket takeover of a RelayMiddleware, so that an outer one can replace it."""

    def __init__(
        self,
        stream: ChatStream | Relay,
        heartbeat: float = 1.0,
        *,
        drain: float = DEFAULT_DRAIN_TIMEOUT,
        format: FormatName = "sse",
        show: VisibleEvents = DEFAULT_VISIBLE_EVENTS,
    ) -> None:
        check_type("stream", stream, (ChatStream, Relay), "the result of client.stream(...)")
        check_number("heartbeat", heartbeat, allow_zero=False)
        check_number("drain", drain)
        render_events, format_headers = create_renderer(format, show)
        if isinstance(stream, ChatStream):
            self._relay = StreamRelay(stream, render_events, drain)
            retry_field = b""
        else:
            self._relay = stream
            retry_field = b"retry: 1000\n"
        self.heartbeat = heartbeat
        # The preamble is sent immediately, so that the server sends the headers without waiting for the model.
        self._preamble = b": open %b\n%b\n" % (secrets.token_hex(8).encode(), retry_field)
        # Status 204 makes an EventSource stop reconnecting.
        self.status_code = 204 if self._relay.is_finished else 200
        # Compression buffers tokens. Proxies and Node's `compression` skip a response with `no-transform`; Django's
        # GZipMiddleware ignores that directive, and skips a response that has a Content-Encoding.
        self.headers = {"Cache-Control": "no-cache, no-transform", "Content-Encoding": "identity"}
        if self.status_code == 200:
            self.headers |= {
                "Content-Type": "text/event-stream; charset=utf-8",
                "X-Accel-Buffering": "no",
                **format_headers,
            }

    def __call__(
        self, environ: dict[str, Any], start_response: Callable[[str, list[tuple[str, str]]], object]
    ) -> Iterable[bytes]:
        """Call `start_response` with `status_code` and `headers`, and return the body, as a WSGI application.

        Args:
            environ: The WSGI environment of the request.
            start_response: The server's `start_response` callable.

        Returns:
            This object as the body. For a HEAD request, the response is closed and the body is empty.
        """
        start_response(f"{self.status_code} {HTTPStatus(self.status_code).phrase}", list(self.headers.items()))
        if environ.get("REQUEST_METHOD") == "HEAD":
            self.close()
            return []
        return self

    def __iter__(self) -> Iterator[bytes]:
        """Yield the chunks of the body, blocking between them. Close the response when iteration ends."""
        try:
            if self.status_code == 200:
                responses_by_preamble[self._preamble] = weakref.ref(self)
                yield self._preamble
                responses_by_preamble.pop(self._preamble, None)
                if self._relay:
                    yield from self._iter_blocking_body(self._relay)
        finally:
            self.close()

    def detach_relay(self) -> Relay | None:
        """Transfer ownership of the relay to the caller, so that `close` no longer closes it. For `RelayMiddleware`.

        Returns:
            The relay, or None if it was already detached or closed.
        """
        relay = self._relay
        self._relay = None
        return relay

    def close(self) -> None:
        """Close the relay, which cancels the stream even if iteration never began. A hub's stream is not cancelled.

        Idempotent. Garbage collection of the response also calls this method.
        """
        if relay := self.detach_relay():
            relay.close()
        self.cancel_takeover = None
        responses_by_preamble.pop(getattr(self, "_preamble", b""), None)  # not set if `__init__` raised

    __del__ = close

    def _iter_blocking_body(self, relay: Relay) -> Iterator[bytes]:
        """Yield the output of `relay`, blocking the request thread while there is none.

        Heartbeats are yielded while the stream is idle, because a WSGI server detects a disconnect only on a write.
        """
        change_event = AutoResetEvent()
        heartbeat_write_count = 0
        relay.start_relaying(
            change_event.set, outlives_main_thread=threading.current_thread() is not threading.main_thread()
        )
        multiplex_http2_connection()
        next_heartbeat_time = time.monotonic() + self.heartbeat
        # `next_heartbeat_time` stops advancing while a write blocks. After DEFAULT_STALL_TIMEOUT seconds of that, the
        # server's worker timeout applies again.
        with keep_worker_alive(lambda: time.monotonic() < next_heartbeat_time + DEFAULT_STALL_TIMEOUT):
            while not relay.is_finished:
                if output := relay.read_output():
                    heartbeat_write_count = 0
                else:
                    timeout = next_heartbeat_time - time.monotonic()
                    if timeout > 0:
                        release_idle_connections()
                        change_event.wait(timeout)
                        continue
                    heartbeat_write_count += 1
                    output = HEARTBEAT_COMMENT
                yield output
                if heartbeat_write_count % _WRITES_PER_HEARTBEAT == 0:
                    next_heartbeat_time = time.monotonic() + self.heartbeat
                else:
                    next_heartbeat_time = time.monotonic() + self.heartbeat / _HEARTBEAT_BURST_DIVISOR
