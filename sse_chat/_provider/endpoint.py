"""A provider's URLs, headers and API key, normalized from constructor arguments and environment variables."""

import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from urllib.parse import SplitResult, urlsplit

from .._http.network_settings import get_default_port
from .._http.request import HttpRequest
from .._types.exceptions import ConfigError
from .._types.headers import normalize_request_headers
from .._types.secrets import Redactor, find_body_secret_values, find_secret_values, normalize_api_key
from .._types.validation import check_type
from .._types.version import __version__
lazy from .._client.attempt import BuiltRequest

type HeaderLayer = Mapping[str, str | None]
"""Headers that override those of earlier layers. A value of None removes the header."""
type Origin = tuple[str, str, int]
"""The scheme, host and port of a URL."""
type _HeaderItems = tuple[tuple[str, str | None], ...]
"""A `HeaderLayer` in hashable form."""

_IDEMPOTENCY_KEY_PLACEHOLDER = "\n"  # cannot collide with a user's value, since a header value cannot contain it
_DEFAULT_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
    "Accept-Encoding": "identity",  # a proxy that compresses the response buffers its tokens
    "User-Agent": f"sse-chat/{__version__}",
    "Idempotency-Key": _IDEMPOTENCY_KEY_PLACEHOLDER,
}
_ENDPOINT_PATH_SUFFIX = re.compile("/(chat/completions|messages|responses|api/chat)$")
"""An endpoint path at the end of `base_url`, which is present if the user pasted the endpoint's full URL."""


class Endpoint:
    """The URLs, headers and API key of a provider's requests.

    Any of these may contain a secret, so they are stored in slots and closures, which `vars()` does not show.
    """

    __slots__ = ("_merge_headers", "get_api_key", "stream_url", "url")

    def __init__(
        self,
        url: str,
        stream_url: str,
        get_api_key: Callable[[], str | None],
        provider_headers: HeaderLayer,
        extra_secrets: list[str],
    ) -> None:
        @lru_cache(maxsize=1)  # the arguments rarely change between requests
        def merge_headers(
            api_key: str | None, vendor_headers: _HeaderItems, call_headers: _HeaderItems
        ) -> tuple[dict[str, str], Redactor]:
            """Return the merged headers, and a Redactor for `api_key`, `extra_secrets` and the secret header values.

            The merge is case-insensitive. In increasing precedence, the layers are `_DEFAULT_HEADERS`,
            `vendor_headers`, `provider_headers` and `call_headers`.
            """
            layers = (
                _DEFAULT_HEADERS,
                normalize_request_headers(dict(vendor_headers)),
                provider_headers,
                dict(call_headers),
            )
            item_by_lowercase_name = {name.lower(): (name, value) for layer in layers for name, value in layer.items()}
            headers = {name: value for name, value in item_by_lowercase_name.values() if value is not None}
            return headers, Redactor([api_key or "", *extra_secrets, *find_secret_values(headers.items())])

        self.url = url
        self.stream_url = stream_url
        self.get_api_key = get_api_key
        self._merge_headers = merge_headers

    def build_http_request(
        self, built: BuiltRequest, api_key: str | None, vendor_headers: HeaderLayer
    ) -> tuple[HttpRequest, Redactor]:
        """Return an HttpRequest with the body `built.body`, and a Redactor for the secrets in that request.

        `vendor_headers` is merged with the default, provider and call headers. The secrets include `api_key`.
        """
        call_headers = tuple(built.request.headers.items()) if built.request.headers else ()
        headers, redactor = self._merge_headers(api_key, tuple(vendor_headers.items()), call_headers)
        if built.request.extra_body:
            redactor = redactor.copy_with_secrets(find_body_secret_values(built.request.extra_body))
        if headers.get("Idempotency-Key") == _IDEMPOTENCY_KEY_PLACEHOLDER:
            headers = {**headers, "Idempotency-Key": built.idempotency_key}
        return HttpRequest(self.stream_url if built.is_streaming else self.url, built.body, headers), redactor


def parse_base_url(base_url: str) -> SplitResult:
    """Parse `base_url`, and remove surrounding quotes, a trailing slash, an endpoint path and a fragment.

    Raises:
        ConfigError: `base_url` is invalid. The message does not quote the URL, which may contain an API key.
    """
    check_type("base_url", base_url, str, "a string")
    try:
        parts = urlsplit(base_url.strip().strip("\"'"))
        is_scheme_missing = parts.scheme not in ("http", "https")
        has_valid_host = not is_scheme_missing and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_scheme_missing = False
        has_valid_host = False
    if is_scheme_missing:
        raise ConfigError("base_url must start with the scheme http:// or https://")
    if not has_valid_host or " " in parts.netloc:
        raise ConfigError("base_url has an invalid host or port; use the form https://host/v1 or http://host:8000/v1")
    if parts.username is not None:
        raise ConfigError("base_url must not contain a user name or password; pass api_key= or headers= instead")
    return parts._replace(path=_ENDPOINT_PATH_SUFFIX.sub("", parts.path.rstrip("/")), fragment="")


def parse_origin(url: str) -> Origin:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or get_default_port(parts.scheme)


def check_same_origin(hook_name: str, url: str, expected_origin: Origin) -> None:
    """Raise a ConfigError that names `hook_name` unless the origin of `url` is `expected_origin`.

    Without this check, an HTTP proxy would forward credentials to any origin.
    """
    if parse_origin(url) != expected_origin:
        raise ConfigError(f"{hook_name} must return a URL with the same scheme, host and port as the endpoint")


def build_api_key_getter(
    api_key: str | Callable[[], str] | None,
    api_key_env: str | tuple[str, ...] | None,
    provider_name: str,
    *,
    is_required: bool,
) -> Callable[[], str | None]:
    """Return a function that returns the API key.

    `api_key` is a static key or a callable that returns a key. If it is None, the key is read from the environment
    variables that `api_key_env` names.

    A static key is stored in a closure, so that a dump of the provider's attributes does not show it.

    Raises:
        ConfigError: The key contains invalid characters, or `is_required` is true and no key was found. The message for
            a missing key names `provider_name`.
    """
    if callable(api_key):
        return lambda: _call_api_key_function(api_key)
    variable_names = (api_key_env,) if isinstance(api_key_env, str) else tuple(api_key_env or ())
    static_key = _find_key_in_environment(variable_names) if api_key is None else normalize_api_key("api_key", api_key)
    if is_required and not static_key:
        variable_hint = f"set {variable_names[0]}, or " if variable_names else ""
        raise ConfigError(f"{provider_name} needs an API key: {variable_hint}pass api_key=")
    return lambda: static_key or None


def _find_key_in_environment(variable_names: tuple[str, ...]) -> str | None:
    """Return the first non-empty value among the environment variables `variable_names`, normalized, or None."""
    for name in variable_names:
        if api_key := normalize_api_key(name, os.environ.get(name, "")):
            return api_key
    return None


def _call_api_key_function(api_key_function: Callable[[], str]) -> str:
    try:
        api_key = api_key_function()
    except Exception as error:
        raise ConfigError(f"The api_key function raised {type(error).__name__}") from error
    return normalize_api_key("the result of the api_key function", api_key)
