"""The HTTP transport. Requests go through a `requests.Session`, so that mocking and tracing libraries see them.

Redirects are not followed, cookies are not stored, and `.netrc` is not read.
"""

import http.client
from collections.abc import Callable, Iterator
from functools import partial
from ssl import SSLCertVerificationError
from traceback import clear_frames
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter

from .._concurrency.cancellation import CancellationToken
from .._concurrency.per_process import PerProcess
from .._types.exceptions import NetworkError
from .._types.secrets import Redactor
from .connections import RequestContext, close_pooled_connections, current_request_context, get_pool_classes
from .mock_hooks import intercept_request
from .network_settings import CaBundle, NetworkSettings
from .request import HttpRequest
from .response import MockedResponse, SocketResponse, StreamingResponse
from .sockets import clear_tls_errors
from .tls_context import create_tls_context

_MAX_ERROR_REASON_CHARS = 300


class _Session(requests.Session):
    """A session with a single adapter, which ignores the environment and does not follow redirects."""

    def __init__(self, adapter: HTTPAdapter) -> None:
        super().__init__()
        self.trust_env = False
        self.adapters.clear()
        self.mount("http", adapter)  # this prefix also matches "https"
        self.adapter = adapter

    def resolve_redirects(self, *args: Any, **kwargs: Any) -> Iterator[Any]:  # type: ignore[override]
        return iter(())


class _CancellableAdapter(HTTPAdapter):
    """An adapter with a single pool of cancellable connections to one host."""

    def __init__(self, url: str, proxy_url: str | None, ca_bundle: CaBundle) -> None:
        super().__init__(pool_maxsize=1)
        is_https = url.startswith("https:")
        tls_options: dict[str, Any] = {}
        has_https_proxy = (proxy_url or "").startswith("https:")
        if is_https or has_https_proxy:
            # For TLS inside the proxy's TLS connection, urllib3 requires an `ssl.SSLSocket` to the proxy.
            tls_context = create_tls_context(ca_bundle, uses_tls_transport=not has_https_proxy)
            tls_options = {"ssl_context": tls_context, "cert_reqs": tls_context.verify_mode}
        pool_manager = self.poolmanager
        if proxy_url:
            pool_manager = self.proxy_manager_for(proxy_url, proxy_ssl_context=tls_options.get("ssl_context"))
        pool_manager.pool_classes_by_scheme = get_pool_classes()
        self.pool = pool_manager.connection_from_url(url, tls_options if is_https else None)

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> urllib3.HTTPConnectionPool:
        return self.pool

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, because the pool's TLS context verifies certificates. `args` and `kwargs` are unused.

        The base method would reload the CA file for each connection.
        """

    def build_response(self, req: requests.PreparedRequest, resp: Any) -> requests.Response:
        context = current_request_context.get()
        return SocketResponse(resp, context) if context.sock else super().build_response(req, resp)


class Transport:
    """An HTTP client for one host. Thread-safe; after a fork, each process has its own connection pool."""

    def __init__(self, settings: NetworkSettings) -> None:
        self._settings = settings
        self._proxies = {"all": settings.proxy_url} if settings.proxy_url else {}
        self._sessions = PerProcess(
            lambda: _Session(_CancellableAdapter(settings.url, settings.proxy_url, settings.ca_bundle))
        )

    def send_request(
        self,
        request: HttpRequest,
        cancellation: CancellationToken,
        on_connected: Callable[[], object],
        redactor: Redactor,
    ) -> StreamingResponse:
        """Send `request`, and block until the response headers arrive.

        Args:
            request: The request to send.
            cancellation: A token that interrupts the request in any phase, including reads of the response body.
            on_connected: A function to call once a connection is ready, before the request is written.
            redactor: The redactor for error messages, and for the URL that tracers and logs see.

        Raises:
            NetworkError: The connection failed, or `cancellation` was triggered.
        """
        context = RequestContext(request.url, cancellation, on_connected)
        context_token = current_request_context.set(context)
        try:
            send_through_mock = partial(self._send_with_default_adapter, request, on_connected)
            response = intercept_request(urllib3.HTTPConnectionPool, send_through_mock)
            if response is None:
                # Tracers and logs see this URL. The connection restores the real query from `context`.
                prepared_request = _build_prepared_request(request, _redact_query(request.url, redactor))
                response = self._sessions.get().send(prepared_request, stream=True, proxies=self._proxies)
            return response if isinstance(response, StreamingResponse) else MockedResponse(response, cancellation)
        except (OSError, urllib3.exceptions.HTTPError, http.client.HTTPException) as error:
            cancellation.detach_interrupt()
            cause = _extract_root_cause(error)
            if self._settings.uses_tls:
                clear_tls_errors()
        finally:
            current_request_context.reset(context_token)
        # Raise outside the `except` block, so that the exception from requests is not chained: it references the
        # request and its API key. Only an OS-level error is chained, because other errors may quote the server's data.
        is_os_level_error = isinstance(cause, OSError) and cause.errno is not None
        message = self._format_error_message(cause, redactor, was_connected=bool(context.sock))
        raise NetworkError(message) from (cause if is_os_level_error else None)

    def close_idle_connections(self) -> None:
        session = self._sessions.get_if_created()
        if session is not None and isinstance(session.adapter, _CancellableAdapter):
            close_pooled_connections(session.adapter.pool)

    def _send_with_default_adapter(self, request: HttpRequest, on_connected: Callable[[], object]) -> requests.Response:
        """Call `on_connected`, send `request` through urllib3's default connection classes, and return the response.

        Reads the entire body, and is not cancellable.
        """
        on_connected()
        ca_bundle = self._settings.ca_bundle
        verify = ca_bundle if isinstance(ca_bundle, str) else ca_bundle is not None
        session = _Session(HTTPAdapter())
        return session.send(_build_prepared_request(request, request.url), proxies=self._proxies, verify=verify)

    def _format_error_message(self, cause: BaseException, redactor: Redactor, *, was_connected: bool) -> str:
        summary = "Lost the connection to" if was_connected else "Cannot connect to"
        reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
        excerpt = redactor.format_excerpt(reason, _MAX_ERROR_REASON_CHARS)
        message = f"{summary} {self._settings.display_address}: {excerpt}"
        if isinstance(cause, SSLCertVerificationError):
            message += "; for a private CA, pass the path of its certificate as verify="
        return message


def _redact_query(url: str, redactor: Redactor) -> str:
    url_without_query, separator, query = url.partition("?")
    return url_without_query + separator + redactor(query)


def _build_prepared_request(request: HttpRequest, url: str) -> requests.PreparedRequest:
    prepared_request = requests.PreparedRequest()
    prepared_request.method = request.method
    prepared_request.url = url
    prepared_request.body = request.body
    prepared_request.headers = request.headers  # type: ignore[assignment]
    prepared_request.headers["Content-Length"] = str(len(request.body))
    # If the application removed one of these headers, keep urllib3 and `http.client` from adding their default.
    for name in ("User-Agent", "Accept-Encoding"):
        if name not in prepared_request.headers:
            prepared_request.headers[name] = urllib3.util.SKIP_HEADER
    return prepared_request


def _extract_root_cause(error: BaseException) -> BaseException:
    """Unwrap the requests and urllib3 exceptions in `error`, and return the root cause without its traceback."""
    while type(error).__module__.startswith(("requests", "urllib3")):
        # urllib3's frames and their exception form a reference cycle that keeps the request alive.
        clear_frames(error.__traceback__)
        wrapped_values = (getattr(error, "reason", None), *error.args, error.__cause__)
        inner_error = next((value for value in wrapped_values if isinstance(value, BaseException)), None)
        if inner_error is None:
            break
        error = inner_error
    # The frames in these tracebacks reference the request headers.
    error.__traceback__ = None
    error.__context__ = None
    return error
