"""GET requests to a path relative to a provider's chat endpoint, for example to read the server's version."""

import time
from urllib.parse import urljoin, urlsplit

from .._concurrency.cancellation import CancellationToken, Deadline, build_deadline
from .._framing.lenient_json import coerce_dict, parse_lenient_json
from .._http.request import HttpRequest
from .._types.exceptions import NetworkError
from .._types.output import Json
from .._types.secrets import Redactor
from .._types.size_limits import MAX_ERROR_BODY_BYTES
lazy from .._http.transport import Transport

_TIMEOUT_SECONDS = 2.0
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def build_sibling_request(chat_request: HttpRequest, relative_path: str) -> HttpRequest:
    """Return a GET request for `relative_path`, resolved against the URL of `chat_request`, with the same headers."""
    url = urlsplit(chat_request.url)
    return HttpRequest(url._replace(path=urljoin(url.path, relative_path)).geturl(), b"", chat_request.headers, "GET")


def fetch_json(
    transport: Transport,
    request: HttpRequest,
    redactor: Redactor,
    call_cancellation: CancellationToken,
    total_deadline: Deadline,
) -> Json | None:
    """Send `request` through `transport`, and return the JSON object in the response.

    Blocks for at most `_TIMEOUT_SECONDS` (2) seconds, or until `total_deadline` expires or `call_cancellation` is
    triggered. `redactor` removes secrets from error messages.

    Returns:
        The JSON object in the response body, or an empty dict if the body is not a JSON object. None after a transient
        failure: a timeout, a cancellation, a network error, or a status in `_TRANSIENT_STATUS_CODES`.
    """
    cancellation = call_cancellation.create_child()
    try:
        cancellation.set_deadline(min(total_deadline, build_deadline(time.monotonic(), _TIMEOUT_SECONDS, "connect")))
        cancellation.enforce_deadline()
        with transport.send_request(request, cancellation, on_connected=lambda: None, redactor=redactor) as response:
            body = response.read_limited_body(MAX_ERROR_BODY_BYTES).decode(errors="replace")
            if cancellation.reason or response.read_error or response.status_code in _TRANSIENT_STATUS_CODES:
                return None
            return coerce_dict(parse_lenient_json(body))
    except NetworkError:
        return None
    finally:
        cancellation.mark_finished()
