"""`HttpRequest`, and the encoding of its URL."""

import re
from collections.abc import Mapping, MutableMapping
from urllib.parse import urlsplit

lazy import requests

from .._concurrency.import_guard import guard_import
from .._types.exceptions import ConfigError

_CANONICAL_URL = re.compile(
    r"https?://([a-z0-9-]{1,63}\.)*[a-z0-9-]{1,63}(:[1-9][0-9]{0,4})?"
    r"(/(?!\.)([\w.:@-]|%2F|%3A)*)+(\?[\w.=&-]+)?",
    re.ASCII,
)
"""A subset of the URLs that requests leaves unchanged, which includes each vendor's default URL."""


class HttpRequest:
    """The HTTP request of one attempt, as it is passed to `ChatProvider.sign_request`.

    Only `headers` can be modified. The `repr` includes neither the URL nor the headers, which may contain an API key.

    Args:
        url: The absolute URL, including the query.
        body: The encoded request body.
        headers: The request headers, which are copied.
        method: The HTTP method. Defaults to "POST".

    Attributes:
        headers: The request headers, as a mutable, case-insensitive mapping.
    """

    def __init__(self, url: str, body: bytes, headers: Mapping[str, str], method: str = "POST") -> None:
        self._url = url
        self._body = body
        self._method = method
        self.headers: MutableMapping[str, str] = requests.structures.CaseInsensitiveDict(headers)

    @property
    def method(self) -> str:
        """The HTTP method: "POST" for a chat request, and "GET" for a `fetch` in `ChatProvider.check_reply`."""
        return self._method

    @property
    def url(self) -> str:
        """The absolute URL, including the query."""
        return self._url

    @property
    def body(self) -> bytes:
        """The exact bytes that are sent as the body."""
        return self._body


def encode_url(url: str) -> str:
    """Return `url` as requests sends it: percent-encoded, with an IDNA host.

    requests is imported only if `url` does not match `_CANONICAL_URL`.

    Raises ConfigError if the host name or the port in `url` is invalid.
    """
    try:
        if not _CANONICAL_URL.fullmatch(url):
            with guard_import():
                request = requests.PreparedRequest()
                request.prepare_url(url, None)
            url = str(request.url)
            (urlsplit(url).hostname or "").encode("idna")  # raises for an empty or overlong label
        _ = urlsplit(url).port  # raises for a port above 65535
    except ValueError:  # includes the URL errors of requests
        raise ConfigError("base_url has an invalid host name; use the form https://host/v1") from None
    return url
