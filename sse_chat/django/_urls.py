"""The view and the URL patterns for a `ConversationService`."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from django.conf import settings
from django.db import InterfaceError, OperationalError, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase, UnreadablePostError
from django.http.request import HttpHeaders
from django.middleware.csrf import get_token
from django.urls import URLPattern, re_path
from django.urls.resolvers import RegexPattern

from .._types.exceptions import ConfigError, NetworkError
from .._types.validation import check_type
from ..conversations._errors import RequestRejected
from ..conversations._routes import RouteRequest, RouteResponse, build_unavailable_response, handle_request
from ..conversations._service import ConversationService, Owner
from ..wsgi._response import SSEResponse
from ._responses import to_django_response
from ._slash_pattern import AfterSlashPattern

type GetOwner = Callable[[HttpRequest], Owner | None]

_CSRF_RESPONSE_HEADER = "SSE-Chat-CSRF"


def create_urlpatterns(service: ConversationService, get_owner: GetOwner | None = None) -> list[URLPattern]:
    """Create the URL patterns of `service`, for `path("api/chat", include(...))`. Call it once for each prefix.

    The view is exempt from `ATOMIC_REQUESTS`, but not from CSRF checks. Its GET routes set the CSRF cookie.

    Args:
        service: The service.
        get_owner: A function that takes the request and returns the user's id, or None for a 401 response. The default
            returns `request.user.pk`. `LoginRequiredMiddleware` applies only if a function is passed, and is not
            decorated with `login_not_required`.

    Returns:
        The patterns.

    Raises:
        ConfigError: An argument has the wrong type.
    """
    check_type("service", service, ConversationService, "a ConversationService")
    if get_owner is not None:
        check_type("get_owner", get_owner, Callable, "a function of the request")  # type: ignore[arg-type]

    def handle_conversation_request(
        request: HttpRequest, /, route_path: str, **prefix_arguments: object
    ) -> HttpResponseBase:
        response = _route_request(service, get_owner or _get_user_id, request, route_path)
        if isinstance(response, RouteResponse):
            return HttpResponse(response.body, status=response.status, headers=response.headers)
        if request.method == "HEAD":  # the server would otherwise read and discard the whole stream
            response.close()
            return HttpResponse(status=response.status_code, headers=response.headers)
        return to_django_response(response)

    view = handle_conversation_request
    vars(view)["login_required"] = get_owner is not None and getattr(get_owner, "login_required", True)
    for alias in settings.DATABASES:
        view = transaction.non_atomic_requests(alias)(view)
    return [
        re_path(r"^(?P<route_path>|/.*)\Z", view),
        AfterSlashPattern(RegexPattern(r"^(?P<route_path>.+)\Z", is_endpoint=True), view),
    ]


def _route_request(
    service: ConversationService, get_owner: GetOwner, request: HttpRequest, route_path: str
) -> RouteResponse | SSEResponse:
    try:
        owner = get_owner(request)
    except (InterfaceError, OperationalError) as error:
        return build_unavailable_response(NetworkError(f"get_owner raised {type(error).__name__}"))
    route_request = RouteRequest(
        method=request.method,
        path=route_path,
        headers=request.headers,
        host=request.get_host(),
        query=request.GET,
        read_body=partial(_read_body, request),
        owner=owner,
    )
    response = handle_request(service, route_request)
    if request.method == "GET" and isinstance(response, RouteResponse) and "ETag" not in response.headers:
        response.headers[_CSRF_RESPONSE_HEADER] = _build_csrf_header(request)
    return response


def _build_csrf_header(request: HttpRequest) -> str:
    """Return the request header that passes the CSRF check, as "name: token", and make the middleware set its cookie.

    The `<sse-chat>` element cannot read the cookie under `CSRF_COOKIE_HTTPONLY` or `CSRF_USE_SESSIONS`.
    """
    return f"{HttpHeaders.parse_header_name(settings.CSRF_HEADER_NAME)}: {get_token(request)}"


def _get_user_id(request: HttpRequest) -> Owner | None:
    if not hasattr(request, "user"):
        raise ConfigError("create_urlpatterns requires AuthenticationMiddleware, or a get_owner function")
    user_id: Owner | None = request.user.pk if request.user.is_authenticated else None
    return user_id


def _read_body(request: HttpRequest, max_bytes: int) -> bytes:
    """Return up to `max_bytes` of the body. Unlike `request.body`, this ignores `DATA_UPLOAD_MAX_MEMORY_SIZE`."""
    try:
        body: bytes = request.read(max_bytes)
    except UnreadablePostError:
        raise RequestRejected("The request's body is incomplete", HTTPStatus.BAD_REQUEST) from None
    return body
