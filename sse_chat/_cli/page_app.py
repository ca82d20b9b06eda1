"""The WSGI application that `sse-chat serve` runs: the conversation routes, without a web framework."""

from collections.abc import Iterable
from functools import partial
from http import HTTPStatus
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

from ..conversations import ConversationService, RequestRejected
from ..conversations._posts import build_size_rejection
from ..conversations._routes import (
    RouteRequest,
    RouteResponse,
    build_error_response,
    build_file_response,
    handle_request,
)
from ..conversations._ui_files import build_page
from ..wsgi import SSEResponse

OWNER = "sse-chat serve"
"""The owner of every conversation, because the page has no login."""

_PREFIX = "/api/chat"
_ALLOWED_HOSTNAMES = ("127.0.0.1", "localhost")
_MAX_CONTENT_LENGTH_DIGITS = 18


class PageApp:
    """A WSGI application that serves the chat page at "/", and the routes of `service` under "/api/chat"."""

    def __init__(self, service: ConversationService) -> None:
        self._service = service

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        response = self._route_request(environ)
        if isinstance(response, SSEResponse):
            return response(environ, start_response)
        start_response(f"{response.status} {HTTPStatus(response.status).phrase}", list(response.headers.items()))
        return [response.body]

    def _route_request(self, environ: WSGIEnvironment) -> RouteResponse | SSEResponse:
        path: str = environ["PATH_INFO"]
        host: str = environ.get("HTTP_HOST", "")
        if host.partition(":")[0] not in _ALLOWED_HOSTNAMES:  # another site could use the key through DNS rebinding
            return build_error_response(HTTPStatus.FORBIDDEN, "The Host header must be 127.0.0.1 or localhost")
        if path == "/":
            return build_file_response(build_page(_PREFIX), {})
        if not f"{path}/".startswith(f"{_PREFIX}/"):
            return build_error_response(HTTPStatus.NOT_FOUND, "No such page")
        request = RouteRequest(
            method=environ["REQUEST_METHOD"],
            path=path.removeprefix(_PREFIX),
            headers=_get_headers(environ),
            host=host,
            query=dict(parse_qsl(environ["QUERY_STRING"])),
            read_body=partial(_read_body, environ),
            owner=OWNER,
        )
        return handle_request(self._service, request)


def _get_headers(environ: WSGIEnvironment) -> dict[str, str]:
    """Return the request headers in `environ`, with names such as "Content-Type"."""
    return {
        key.removeprefix("HTTP_").replace("_", "-").title(): value
        for key, value in environ.items()
        if key.startswith(("HTTP_", "CONTENT_"))
    }


def _read_body(environ: WSGIEnvironment, max_bytes: int) -> bytes:
    """Return the body in `environ`. Raises RequestRejected if its length is malformed, or exceeds `max_bytes`."""
    content_length = environ.get("CONTENT_LENGTH") or "0"
    if not content_length.isdecimal():
        raise RequestRejected("The Content-Length header must be a non-negative integer", HTTPStatus.BAD_REQUEST)
    if len(content_length) > _MAX_CONTENT_LENGTH_DIGITS or int(content_length) > max_bytes:
        raise build_size_rejection(max_bytes)
    body: bytes = environ["wsgi.input"].read(int(content_length))
    return body
