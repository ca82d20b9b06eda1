"""The hook for HTTP mocking libraries that work by replacing urllib3's connection classes.

`Transport` uses its own connection classes, which would bypass such a library. Libraries that patch requests instead
need no hook.
"""

from collections.abc import Callable
from typing import Protocol


class HttpMockAdapter(Protocol):
    """The integration with one mocking library."""

    def intercept_request[Response](self, pool_class: type, send_request: Callable[[], Response]) -> Response | None:
        """Return `send_request()` if the library is active, or None to let the transport send the request normally.

        Args:
            pool_class: urllib3's `HTTPConnectionPool`, whose `ConnectionCls` attribute the library may have replaced.
            send_request: A function that sends the request through urllib3's default connection classes, and blocks
                until it has read the entire response.
        """

    def unwrap_connection_class(self, connection_class: type) -> type:
        """Return urllib3's original class if `connection_class` is this library's stub, else `connection_class`."""


_adapters: list[HttpMockAdapter] = []


def register_mock_adapter(adapter: HttpMockAdapter) -> None:
    """Register `adapter` for `intercept_request` and `unwrap_connection_class`. Call this before the first request."""
    _adapters.append(adapter)


def intercept_request[Response](pool_class: type, send_request: Callable[[], Response]) -> Response | None:
    """Pass `pool_class` and `send_request` to each adapter, and return the first response, or None if there is none."""
    for adapter in _adapters:
        response = adapter.intercept_request(pool_class, send_request)
        if response is not None:
            return response
    return None


def unwrap_connection_class(connection_class: type) -> type:
    """Return urllib3's original class if `connection_class` is a mock, and otherwise `connection_class`."""
    for adapter in _adapters:
        connection_class = adapter.unwrap_connection_class(connection_class)
    return connection_class
