"""Conversion of the SDK's exceptions to `ChatError`s that contain no secret and have no chained exception."""

import httpx2
from mcp import MCPError
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND, PARSE_ERROR

from .._protocols.error_classification import classify_vendor_error, parse_vendor_error
from .._types.exceptions import APIError, BadRequestError, ChatError, NetworkError, ProtocolError, ServerError
from ._endpoint import McpEndpoint
from ._transport import ResponseSizeError

_MAX_EXCERPT_LENGTH = 500


def convert_sdk_error(error: BaseException, status: int | None, endpoint: McpEndpoint) -> ChatError:
    """Return the ChatError for `error`, which a request to `endpoint` raised. `status` is its HTTP error status."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError):
        error = error.__cause__ or error
    server = f"MCP server at {endpoint.origin}"
    excerpt = endpoint.error_redactor.format_excerpt(str(error) or type(error).__name__, _MAX_EXCERPT_LENGTH)
    if status is not None:
        if httpx2.codes.is_redirect(status):
            excerpt = "only 307 and 308 redirects within the origin are followed; set url to the final URL"
        error_class = classify_vendor_error(parse_vendor_error(status, None))
        return error_class(f"The {server} returned HTTP {status}: {excerpt}", status=status)
    if isinstance(error, ResponseSizeError):
        return ProtocolError(f"The {server} sent too much data: {excerpt}")
    if isinstance(error, ConnectionClosedError | httpx2.TransportError | OSError):
        return NetworkError(f"The connection to the {server} failed: {excerpt}")
    if isinstance(error, ValueError) or (isinstance(error, MCPError) and error.code == PARSE_ERROR):
        # The message is omitted, because pydantic truncates the input that it quotes, which defeats redaction.
        return ProtocolError(f"The {server} sent a response that is not a valid MCP message")
    if isinstance(error, MCPError):
        error_class = BadRequestError if error.code in (INVALID_PARAMS, METHOD_NOT_FOUND) else ServerError
        return error_class(f"The request to the {server} failed with error {error.code}: {excerpt}", code=error.code)
    return ProtocolError(f"The {server} sent an invalid response: {excerpt}")


def is_rejection(error: ChatError) -> bool:
    """Return whether `error` means that the server refused a request, instead of failing while it processed it."""
    return isinstance(error, APIError) and not isinstance(error, ServerError)
