"""The Flask blueprint for a `ConversationService`. Requires the extra `sse-chat[flask]`."""

from collections.abc import Callable
from typing import Any

from ._types.validation import check_type
from .conversations import ConversationService
from .conversations._posts import build_size_rejection
from .conversations._routes import RouteRequest, RouteResponse, handle_request
from .conversations._service import Owner

try:
    import flask
    from werkzeug.exceptions import RequestEntityTooLarge
except ImportError as error:
    raise ModuleNotFoundError("sse_chat.flask requires Flask: install the extra sse-chat[flask]") from error

__all__ = ["create_blueprint"]

_METHODS = ["GET", "POST", "DELETE"]


def create_blueprint(
    service: ConversationService, get_owner: Callable[[flask.Request], Owner | None]
) -> flask.Blueprint:
    """Create a blueprint with the routes of `service`. Register it with a `url_prefix`, such as "/api/chat".

    To register several such blueprints, pass a distinct `name` to each call of `register_blueprint`.

    Args:
        service: The service.
        get_owner: A function that takes the request and returns the user's id, or None for a 401 response.

    Returns:
        The blueprint.

    Raises:
        ConfigError: An argument has the wrong type.
    """
    check_type("service", service, ConversationService, "a ConversationService")
    check_type("get_owner", get_owner, Callable, "a function of the request")  # type: ignore[arg-type]

    def handle_conversation_request(path: str = "") -> Any:
        request = flask.request
        route_request = RouteRequest(
            method=request.method,
            path=path,
            headers=request.headers,  # type: ignore[arg-type]
            host=request.host,
            query=request.args,
            read_body=_read_body,
            owner=get_owner(request),
        )
        response = handle_request(service, route_request)
        if isinstance(response, RouteResponse):
            return flask.Response(response.body, response.status, response.headers)
        return response

    blueprint = flask.Blueprint("sse_chat", __name__)
    blueprint.add_url_rule("/", "handle_request", handle_conversation_request, methods=_METHODS, strict_slashes=False)
    blueprint.add_url_rule("/<path:path>", "handle_request", handle_conversation_request, methods=_METHODS)
    return blueprint


def _read_body(max_bytes: int) -> bytes:
    """Return the request's body, even if the application has read it.

    Raises RequestRejected (413) if it exceeds `max_bytes` or the application's `MAX_CONTENT_LENGTH`.
    """
    request = flask.request
    max_bytes = min(request.max_content_length or max_bytes, max_bytes)
    request.max_content_length = max_bytes
    try:
        return request.get_data()
    except RequestEntityTooLarge:
        raise build_size_rejection(max_bytes) from None
