"""The URL and the headers of an MCP server, and the secrets that they contain."""

import base64
from collections.abc import Mapping
from contextlib import suppress

import httpx2

from .._types.exceptions import ConfigError
from .._types.headers import normalize_request_headers
from .._types.secrets import Redactor, find_secret_values
from .._types.validation import check_type

_MIN_SECRET_LENGTH = 8  # a shorter value also occurs in unrelated text
_PORT_RANGE = range(1, 65536)


class McpEndpoint:
    """The validated `url` and `headers` of an `McpToolset`. They are stored in slots, which `vars()` does not show.

    Attributes:
        url: The URL without its user name and password, which become an `Authorization` header.
        headers: The headers of each request.
        origin: The scheme, host and port. Only this part of `url` may be shown, because some servers have a key in the
            path.
        result_redactor: Redacts the values that are known to be credentials.
        error_redactor: Also redacts the other header values, query values and path segments.
    """

    __slots__ = ("error_redactor", "headers", "origin", "result_redactor", "url")

    def __init__(self, url: str, headers: Mapping[str, str | None]) -> None:
        parsed_url = _parse_url(url)
        self.url = parsed_url.copy_with(userinfo=b"", fragment=None)
        self.origin = format_origin(parsed_url)
        self.headers = {
            name.lower(): value for name, value in normalize_request_headers(headers).items() if value is not None
        }
        if parsed_url.userinfo:
            if "authorization" in self.headers:
                raise ConfigError("url has a user name and headers has Authorization; remove one of them")
            user_and_password = f"{parsed_url.username}:{parsed_url.password}"
            self.headers["authorization"] = f"Basic {base64.b64encode(user_and_password.encode()).decode()}"

        pairs = [*self.headers.items(), *parsed_url.params.multi_items()]
        credentials = [parsed_url.password or parsed_url.username, *find_secret_values(pairs)]
        other_values = [*(value for _, value in pairs), *parsed_url.path.split("/")]
        self.result_redactor = Redactor(_remove_short_values(credentials))
        self.error_redactor = Redactor([*credentials, *_remove_short_values(other_values)])


def format_origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _parse_url(url: str) -> httpx2.URL:
    """Parse `url`. Raise a ConfigError that does not quote `url` unless it is a valid HTTP or HTTPS URL."""
    check_type("url", url, str, "a string")
    with suppress(httpx2.InvalidURL, ValueError):
        parsed_url = httpx2.URL(url.strip())
        has_valid_port = parsed_url.port is None or parsed_url.port in _PORT_RANGE
        if parsed_url.scheme in ("http", "https") and parsed_url.host and has_valid_port:
            return parsed_url
    raise ConfigError("url must have the form https://host/mcp or http://host:8000/mcp")


def _remove_short_values(values: list[str]) -> list[str]:
    return [value for value in values if len(value) >= _MIN_SECRET_LENGTH]
