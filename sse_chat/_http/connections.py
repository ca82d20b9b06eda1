"""urllib3 connections that attach their socket to a cancellation token, so that a cancellation can shut it down.

All uses of urllib3's private names are in this module: `_new_conn`, `_dns_host` and `HTTPResponse._fp`.
"""

import http.client
import queue
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from urllib3 import BaseHTTPResponse, HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection

from .._concurrency.cancellation import CancellationToken
from .._concurrency.descriptors import descriptor_budget
from .._concurrency.read_throttle import read_throttle
from . import sockets
from .header_parser import FastHTTPResponse
from .idle_connections import IdleConnectionQueue
from .mock_hooks import unwrap_connection_class

if TYPE_CHECKING:
    _MixinBase = HTTPConnection
else:
    _MixinBase = object

_MAX_COALESCED_REQUEST_BYTES = 64 * 1024
"""A request smaller than this many bytes is sent in a single write."""


@dataclass(slots=True)
class RequestContext:
    """The state that `Transport.send_request` passes to the connection, bypassing requests and urllib3."""

    url: str = field(repr=False)
    """The URL with its unredacted query."""
    cancellation: CancellationToken
    on_connected: Callable[[], object]
    sock: Any = None
    """None until connected. Then a `socket`, an `SSLSocket`, or an `SSLTransport` for TLS through an HTTPS proxy."""

    def attach_socket(self, sock: Any) -> None:
        """Store `sock`, and attach an interrupt to `cancellation` that shuts the socket down.

        If `sock` is an `SSLTransport`, the interrupt shuts down its underlying socket.
        """
        self.sock = sock
        self.cancellation.attach_interrupt(partial(sockets.shut_down_socket, getattr(sock, "socket", sock)))


current_request_context: ContextVar[RequestContext] = ContextVar("sse_chat.request_context")


class _CancellableConnectionMixin(_MixinBase):
    """The overrides that make a urllib3 connection cancellable. `get_pool_classes` adds the urllib3 base class."""

    response_class = FastHTTPResponse
    _uses_tls = False
    _request_context: RequestContext | None = None
    _duplicate_socket: socket.socket | None = None
    _pending_writes: list[bytes] | None = None

    @property
    def _needs_handshake(self) -> bool:
        """Whether connecting may include a proxy's CONNECT exchange or a TLS handshake."""
        return bool(self.proxy) or self._uses_tls

    def _new_conn(self) -> socket.socket:
        cancellation = current_request_context.get().cancellation
        read_throttle.get().record_connection_cost(uses_tls=self._uses_tls)
        open_socket = partial(sockets.connect_to_host, self._dns_host.strip("[]"), self.port, cancellation)
        sock = sockets.open_descriptor_with_retry(open_socket, cancellation)
        if self._needs_handshake:
            # The handshake detaches the descriptor from `sock`, and closes the descriptor if it fails. A cancellation
            # therefore shuts down a duplicate, which stays valid until `connect` closes it.
            self.sock = sock
            self._duplicate_socket = sockets.open_descriptor_with_retry(sock.dup, cancellation)
            cancellation.attach_interrupt(partial(sockets.shut_down_socket, self._duplicate_socket))
        return sock

    def connect(self) -> None:
        cancellation = current_request_context.get().cancellation
        with descriptor_budget.get().reserve_for_handshake(cancellation) if self._needs_handshake else nullcontext():
            try:
                super().connect()
            finally:
                cancellation.detach_interrupt()
                if self._duplicate_socket is not None:
                    self._duplicate_socket.close()
                    self._duplicate_socket = None

    def request(self, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        """Send a `method` request to `url`, with its redacted query replaced by the query of `RequestContext.url`.

        `args` and `kwargs` are passed to urllib3's `HTTPConnection.request`.

        requests and urllib3 log the URL, and the query may contain an API key, so the real query is restored only here.
        """
        if self.sock is None:
            self.connect()
        sockets.release_descriptor_reservation()  # a reused connection has not released it by connecting
        context = current_request_context.get()
        self._request_context = context
        context.attach_socket(self.sock)
        context.on_connected()
        pending_writes: list[bytes] = []
        self._pending_writes = pending_writes
        try:
            super().request(method, _replace_query(url, source_url=context.url), *args, **kwargs)
        finally:
            self._pending_writes = None
        # Some simple servers treat each read as an entire request, so send the headers and a small body together.
        if sum(map(len, pending_writes)) < _MAX_COALESCED_REQUEST_BYTES:
            self.send(b"".join(pending_writes))
        else:
            for data in pending_writes:
                self.send(data)

    def send(self, data: Any) -> None:
        """Write `data` to the socket, or append it to `_pending_writes` while `request` is buffering writes."""
        if self._pending_writes is None:
            super().send(data)
        else:
            self._pending_writes.append(data)

    def getresponse(self) -> Any:
        try:
            return super().getresponse()
        finally:
            self._request_context = None

    def close(self) -> None:
        # urllib3 closes a connection that fails. Detach first, since another call may then reuse the descriptor number.
        if self._request_context is not None:
            self._request_context.cancellation.detach_interrupt()
        super().close()


def _replace_query(url: str, source_url: str) -> str:
    """Return `url` with its query replaced by the query of `source_url`."""
    _, separator, query = source_url.partition("?")
    return url.partition("?")[0] + separator + query


@cache
def get_pool_classes() -> dict[str, type[HTTPConnectionPool]]:
    """Return the connection pool class for each URL scheme.

    The classes are defined on first use, when the mock adapters have been registered. If a mocking library was active
    when this module was imported, `HTTPConnection` and `HTTPSConnection` are its stubs, which must not be subclassed.
    """
    http_base_class: Any = unwrap_connection_class(HTTPConnection)
    https_base_class: Any = unwrap_connection_class(HTTPSConnection)

    class CancellableHTTPConnection(_CancellableConnectionMixin, http_base_class):  # type: ignore[misc]
        pass

    class CancellableHTTPSConnection(_CancellableConnectionMixin, https_base_class):  # type: ignore[misc]
        _uses_tls = True

    class CancellableHTTPPool(HTTPConnectionPool):
        ConnectionCls = CancellableHTTPConnection
        QueueCls = IdleConnectionQueue  # type: ignore[assignment]

    class CancellableHTTPSPool(HTTPSConnectionPool):
        ConnectionCls = CancellableHTTPSConnection
        QueueCls = IdleConnectionQueue  # type: ignore[assignment]

    return {"http": CancellableHTTPPool, "https": CancellableHTTPSPool}


def close_pooled_connections(pool: HTTPConnectionPool) -> None:
    """Close the idle connections in `pool`. `pool` itself remains open."""
    with suppress(queue.Empty):
        while pool.pool is not None:
            pool.pool.get(block=False).close()


def get_stdlib_response(response: BaseHTTPResponse) -> http.client.HTTPResponse:
    """Return the `http.client` response that `response` wraps.

    That object describes the body's framing, and its buffered file may already contain the first bytes of the body.
    """
    stdlib_response: http.client.HTTPResponse = response._fp  # type: ignore[attr-defined]
    return stdlib_response
