"""The HTTP routes of a `ConversationService`. An integration converts only the request and the response."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

import orjson

from .._concurrency.log import log
from .._types.exceptions import BusyError, ClosedError, NetworkError
from ..wsgi._response import SSEResponse
from ._errors import RequestRejected
from ._posts import MAX_POST_BYTES, check_id
from ._service import ConversationService, Owner
from ._ui_files import UiFile, build_page, find_static_file

_MAX_PAGE_SIZE = 100
_DEFAULT_PAGE_SIZE = 50
_COMMON_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_METHODS_BY_ACTION = {"": "DELETE", "messages": "GET", "stream": "GET", "stop": "POST", "continue": "POST"}


@dataclass(frozen=True, slots=True, kw_only=True)
class RouteRequest:
    """A request, independent of the web framework.

    Attributes:
        method: The HTTP method.
        path: The path after the prefix under which the routes are mounted.
        headers: The headers, which are looked up by names such as "Content-Type".
        host: The host and port that the request was sent to, as the framework determines them.
        query: The query parameters.
        read_body: A function that returns up to the given number of bytes of the body.
        owner: The user's id, or None if the user is not authenticated.
    """

    method: str
    path: str
    headers: Mapping[str, str]
    host: str
    query: Mapping[str, str]
    read_body: Callable[[int], bytes]
    owner: Owner | None


class RouteResponse(NamedTuple):
    """A response that is not a stream."""

    status: int
    headers: dict[str, str]
    body: bytes = b""


def handle_request(service: ConversationService, request: RouteRequest) -> RouteResponse | SSEResponse:
    """Return the response of `service` to `request`. An error's body is plain text, which `useChat` displays."""
    if ui_file := _find_ui_file(request):
        return build_file_response(ui_file, request.headers)
    try:
        if request.owner is None:
            raise RequestRejected("Sign in to use the chat", HTTPStatus.UNAUTHORIZED)
        if request.method not in ("GET", "HEAD"):
            _check_same_origin(request, service.trusted_origins)
        path = request.path.strip("/")
        if path:
            return _route_conversation_request(service, request, request.owner, path)
        return _route_root_request(service, request, request.owner)
    except RequestRejected as rejection:
        return build_error_response(rejection.status, str(rejection))
    except (BusyError, ClosedError, NetworkError) as error:
        return build_unavailable_response(error)


def build_unavailable_response(error: BusyError | ClosedError | NetworkError) -> RouteResponse:
    """Log `error`, and return a response with status 503."""
    log.warning("Responding with status 503 to a conversation request: %s", error)
    reason = "its database or stream store is unavailable" if isinstance(error, NetworkError) else "it is busy"
    return build_error_response(HTTPStatus.SERVICE_UNAVAILABLE, f"The server cannot respond: {reason}. Try again.")


def build_file_response(ui_file: UiFile, request_headers: Mapping[str, str]) -> RouteResponse:
    """Return a response with `ui_file`, or with status 304 if `request_headers` show that the browser has it."""
    headers = _COMMON_HEADERS | ui_file.headers
    if "ETag" in headers and headers["ETag"] in request_headers.get("If-None-Match", ""):
        return RouteResponse(HTTPStatus.NOT_MODIFIED, headers)
    return RouteResponse(HTTPStatus.OK, headers, ui_file.body)


def _find_ui_file(request: RouteRequest) -> UiFile | None:
    """Return the page or the static file that `request` gets, or None. They contain no data, so they need no owner."""
    if request.method not in ("GET", "HEAD"):
        return None
    match request.path.lstrip("/").split("/"):
        case ["_ui"]:
            return build_page(".")
        case ["_ui", ""]:
            return build_page("..")
        case ["_ui", file_name]:
            return find_static_file("", file_name)
        case ["_ui", directory_name, file_name]:
            return find_static_file(directory_name, file_name)
    return None


def _route_root_request(
    service: ConversationService, request: RouteRequest, owner: Owner
) -> RouteResponse | SSEResponse:
    if request.method in ("GET", "HEAD"):
        page = service.list_conversations(owner, request.query.get("cursor"), _parse_limit(request.query.get("limit")))
        return _build_json_response(page, owner)
    if request.method != "POST":
        return _build_method_error("GET, POST")
    # A cross-site form cannot send this type, which protects browsers that send no `Origin` header.
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestRejected("Content-Type must be application/json", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
    return service.post_message(owner, request.read_body(MAX_POST_BYTES + 1))


def _route_conversation_request(
    service: ConversationService, request: RouteRequest, owner: Owner, path: str
) -> RouteResponse | SSEResponse:
    conversation_id, _, action = path.partition("/")
    if action not in _METHODS_BY_ACTION:
        raise RequestRejected("No such route; a conversation's id must not contain '/'", HTTPStatus.NOT_FOUND)
    if _METHODS_BY_ACTION[action] != ("GET" if request.method == "HEAD" else request.method):
        return _build_method_error(_METHODS_BY_ACTION[action])
    check_id("The conversation's id", conversation_id)
    match action:
        case "messages":
            return _build_json_response(service.list_messages(owner, conversation_id), owner)
        case "stop":
            return _build_json_response({"stopped": service.stop_response(owner, conversation_id)}, owner)
        case "continue":
            return service.continue_response(owner, conversation_id)
        case "stream":
            if stream := service.resume_response(owner, conversation_id):
                return stream
        case _:
            service.delete_conversation(owner, conversation_id)
    return RouteResponse(HTTPStatus.NO_CONTENT, {**_COMMON_HEADERS})


def _check_same_origin(request: RouteRequest, trusted_origins: Collection[str]) -> None:
    """Raise RequestRejected (403) if a page of another origin, which is not in `trusted_origins`, sent `request`.

    A client that is not a browser sends neither header, and has no cookies that another site could abuse.
    """
    origin = request.headers.get("Origin", "").lower()
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        is_same_origin = fetch_site in ("same-origin", "none")
    else:
        is_same_origin = not origin or origin.partition("://")[2] == request.host.lower()
    if not is_same_origin and origin not in trusted_origins:
        raise RequestRejected("Cross-site requests are refused; add this origin to trusted_origins to allow them")


def _parse_limit(text: str | None) -> int:
    if text is None:
        return _DEFAULT_PAGE_SIZE
    if re.fullmatch("[0-9]{1,3}", text) and 1 <= int(text) <= _MAX_PAGE_SIZE:
        return int(text)
    raise RequestRejected(f"`limit` must be an integer from 1 to {_MAX_PAGE_SIZE}", HTTPStatus.BAD_REQUEST)


def _build_json_response(value: object, owner: Owner) -> RouteResponse:
    """Return a response with `value`. A digest of `owner` lets the element discard the draft of a previous user."""
    owner_digest = hashlib.sha256(str(owner).encode()).hexdigest()
    headers = {**_COMMON_HEADERS, "Content-Type": "application/json", "SSE-Chat-Owner": owner_digest}
    return RouteResponse(HTTPStatus.OK, headers, orjson.dumps(value))


def build_error_response(status: int, message: str) -> RouteResponse:
    headers = {**_COMMON_HEADERS, "Content-Type": "text/plain; charset=utf-8"}
    return RouteResponse(status, headers, message.encode(errors="replace"))


def _build_method_error(allowed_methods: str) -> RouteResponse:
    response = build_error_response(HTTPStatus.METHOD_NOT_ALLOWED, f"This route accepts only {allowed_methods}")
    response.headers["Allow"] = allowed_methods
    return response
