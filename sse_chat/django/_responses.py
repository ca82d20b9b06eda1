"""The conversion of an `SSEResponse` to a Django response."""

from django.http import StreamingHttpResponse

from .._types.validation import check_type
from ..wsgi._response import SSEResponse


def to_django_response(response: SSEResponse) -> StreamingHttpResponse:
    """Convert `response` to the return value of a Django view. `sse_chat.django` need not be in `INSTALLED_APPS`.

    Args:
        response: An `SSEResponse`, such as the result of `StreamHub.relay`.

    Returns:
        A streaming response with the same status and headers. Closing it closes `response`.

    Raises:
        ConfigError: `response` is not an `SSEResponse`.
    """
    check_type("response", response, SSEResponse, "SSEResponse(stream) or the result of hub.relay(...)")
    return StreamingHttpResponse(response, status=response.status_code, headers=response.headers)
