"""Validation of request headers, and a read-only mapping of response headers."""

import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping
from typing import Any

from .exceptions import ConfigError
from .validation import check_type

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def normalize_request_headers(headers: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return a validated copy of `headers` with stripped values. A value of None marks a header for removal.

    Error messages never include a header value, because it may be a credential.
    """
    check_type("headers", headers, Mapping, "a dict")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise ConfigError("headers contains an invalid header name; use the form {'X-Name': 'value'}")
        if value is not None and not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise ConfigError(f"the value of the header {name} must be a string of ASCII characters on one line")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ConfigError(f"the header {name} is set automatically for each request; remove it from headers")
    return {name: None if value is None else value.strip() for name, value in headers.items()}


class Headers(Mapping[str, str]):
    """A read-only, case-insensitive mapping of response headers."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._values = {name.lower(): value.strip() for name, value in pairs}

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value of the header `name`, or `default` if it is absent."""
        return self._values.get(name.lower(), default)

    def items(self) -> ItemsView[str, str]:
        """Return the (name, value) pairs, with names in lower case."""
        return self._values.items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
