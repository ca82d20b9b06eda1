"""The HTTP transport below the SDK's client, which adds the credentials and limits the size of responses."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import cast

import anyio
import httpx2
import orjson

from .._concurrency.import_guard import guard_import
from .._http.network_settings import NetworkSettings
from .._types.secrets import clear_exception_locals
from .._types.size_limits import MAX_RESPONSE_BYTES, MIB
from ._endpoint import McpEndpoint, format_origin
lazy from .._http.tls_context import create_tls_context

_MAX_REDIRECT_COUNT = 5
_METHOD_PRESERVING_REDIRECT_STATUSES = (307, 308)


class ResponseSizeError(httpx2.TransportError):
    """The responses of one session exceed `MAX_RESPONSE_BYTES`."""


def create_connection_pool(endpoint: McpEndpoint) -> httpx2.AsyncHTTPTransport:
    """Return an empty pool that uses the same proxy and cached CA certificates as a provider with default settings.

    Raises:
        ConfigError: The environment's proxy or CA certificates are invalid.
        BusyError: No file descriptor is free.
    """
    settings = NetworkSettings(endpoint.origin, True, None)
    with guard_import():
        tls_context = create_tls_context(settings.ca_bundle, uses_tls_transport=False)
        proxy = None
        if settings.proxy_url:
            is_https_proxy = httpx2.URL(settings.proxy_url).scheme == "https"
            proxy = httpx2.Proxy(settings.proxy_url, ssl_context=tls_context if is_https_proxy else None)
        return httpx2.AsyncHTTPTransport(verify=tls_context, proxy=proxy)


class EndpointTransport(httpx2.AsyncBaseTransport):
    """A transport for one session, which sends each request to the URL of `endpoint`, with its headers, through `pool`.

    The SDK and httpx2 log URLs, so they receive only `endpoint.origin`, and never a `Location` header.

    Attributes:
        error_status: The HTTP status of the latest JSON-RPC request, or None unless it is 300 or more.
        cancellation_sent: An event that is set when the POST of a `notifications/cancelled` message has ended.
    """

    def __init__(self, endpoint: McpEndpoint, pool: httpx2.AsyncHTTPTransport) -> None:
        self.error_status: int | None = None
        self.cancellation_sent = anyio.Event()
        self._endpoint = endpoint
        self._pool = pool
        self._url = endpoint.url
        self._received_byte_count = 0
        self._is_cancelled = False

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send `request` to the endpoint, and return the response before its body is read."""
        message = orjson.loads(request.content or b"{}")
        is_rpc_request = "method" in message and "id" in message
        is_cancellation = message.get("method") == "notifications/cancelled"
        self._is_cancelled |= is_cancellation
        if is_rpc_request:
            self.error_status = None
        try:
            response = await self._send_within_origin(request)
        except httpx2.TransportError as error:
            clear_exception_locals(error)  # the SDK may log `error`, and error trackers report local variables
            raise
        finally:
            if is_cancellation:
                self.cancellation_sent.set()
        if is_rpc_request and not response.is_success:
            self.error_status = response.status_code
        response.headers.pop("location", None)
        response.stream = _CheckedStream(cast(httpx2.AsyncByteStream, response.stream), self._check_chunk)
        return response

    async def aclose(self) -> None:
        """Close all connections, even in a cancelled scope."""
        with anyio.CancelScope(shield=True):
            await self._pool.aclose()

    async def _check_chunk(self, chunk: bytes) -> None:
        """Raise ResponseSizeError if `chunk` makes the session's responses exceed `MAX_RESPONSE_BYTES`.

        After a cancellation, block until the session is closed. The SDK would log a late response as a parse error.
        """
        if self._is_cancelled:
            await anyio.sleep_forever()
        self._received_byte_count += len(chunk)
        if self._received_byte_count > MAX_RESPONSE_BYTES:
            raise ResponseSizeError(f"the response exceeds the limit of {MAX_RESPONSE_BYTES // MIB} MiB")

    async def _send_within_origin(self, request: httpx2.Request) -> httpx2.Response:
        """Send `request`, and follow up to `_MAX_REDIRECT_COUNT` (5) redirects that keep its method and its origin."""
        response = await self._send_once(request)
        for _ in range(_MAX_REDIRECT_COUNT):
            if response.status_code not in _METHOD_PRESERVING_REDIRECT_STATUSES or "location" not in response.headers:
                break
            location = self._url.join(response.headers["location"])
            if format_origin(location) != self._endpoint.origin:
                break
            self._url = location
            await response.aclose()
            response = await self._send_once(request)
        return response

    async def _send_once(self, request: httpx2.Request) -> httpx2.Response:
        headers = request.headers.copy()
        headers["accept-encoding"] = "identity"  # the size limit counts bytes before decompression
        headers.update(self._endpoint.headers)
        return await self._pool.handle_async_request(
            httpx2.Request(request.method, self._url, headers=headers, content=request.content)
        )


class _CheckedStream(httpx2.AsyncByteStream):
    """A response body that awaits `check_chunk` before it yields each chunk of `stream`."""

    def __init__(self, stream: httpx2.AsyncByteStream, check_chunk: Callable[[bytes], Awaitable[None]]) -> None:
        self._stream = stream
        self._check_chunk = check_chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            await self._check_chunk(chunk)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
