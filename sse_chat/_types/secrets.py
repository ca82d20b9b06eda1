"""Reading of API keys, and removal of credentials from error messages, logs and tracebacks."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from traceback import clear_frames
from typing import Any
from urllib.parse import quote

from .exceptions import CallbackError, ConfigError
from .validation import check_type

_INVISIBLE_CHARACTERS = " \t\r\n\u00a0\u200b\u3000\ufeff"
# The group captures the character after the keyword, and is empty if the keyword ends the name.
_SECRET_KEYWORD = re.compile(
    "(?:auth|key|token|secret|password|cookie|sig|credential|jwt|bearer)(?:orization|nature)?(.?)", re.IGNORECASE
)
_SECRET_FIELD_NAME = re.compile(
    "((api|access|secret|private|subscription|auth).?key(s|.?id)?|secrets?|password|credentials?|cookie|jwt|bearer"
    "|auth(orization|entication)?|(access|auth|authorization|api|bearer|refresh|session|security).?token"
    "|connection.?string|^token)$",
    re.IGNORECASE,
)
_MIN_KEY_LENGTH = 8  # a shorter value is probably a placeholder or a setting, not a real key
_EXCERPT_INPUT_FACTOR = 4  # an excerpt reads more characters than it returns, because whitespace is collapsed


def normalize_api_key(source: str, key: object) -> str:
    """Return `key` without the whitespace, quotes and `Bearer ` prefix that copying and pasting can add.

    Raises ConfigError if the result is not valid in an HTTP header. The message names `source`, never `key`.
    """
    check_type(source, key, str, "a string")
    stripped_key = str(key).strip(_INVISIBLE_CHARACTERS).strip("\"'").removeprefix("Bearer ")
    if not (stripped_key.isascii() and stripped_key.isprintable()) or " " in stripped_key:
        raise ConfigError(f"{source} contains a space, a line break or a non-ASCII character; copy the key again")
    return stripped_key


def read_key_from_environment(variable: object) -> str:
    """Return the API key in the environment variable named `variable`. Raise ConfigError if it is unset or empty."""
    name = str(variable).strip().removeprefix("$")
    if name.isidentifier():
        key = normalize_api_key(name, os.environ.get(name, ""))
        if key:
            return key
        if name.isupper():
            raise ConfigError(f"the variable {name} is not set")
    # The message omits `name`, because the user may have passed the key itself.
    raise ConfigError("give the name of an environment variable that is set, such as MY_API_KEY, and not the key")


def find_secret_values(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Return the values in `pairs` that are credentials, without an authentication scheme such as `Bearer`.

    `pairs` contains the (name, value) tuples of headers or query parameters.
    """
    return [value.rpartition(" ")[2] for name, value in pairs if _is_secret_header(name, value)]


def find_body_secret_values(body: Mapping[str, object]) -> list[str]:
    """Return the credential values at any depth of the request body `body`.

    `_SECRET_FIELD_NAME` matches fewer names than the header pattern `_SECRET_KEYWORD`, because a body has non-secret
    fields such as `prompt_cache_key` and `eos_token`.
    """
    return list(_iter_secret_values(body, "", is_secret=False))


def _iter_secret_values(value: object, field_name: str, *, is_secret: bool) -> Iterator[str]:
    """Recursively yield the credentials in `value`, which is the value of the field `field_name`.

    `is_secret` is True if that field or an enclosing field has a credential name.
    """
    if isinstance(value, str):
        if is_secret and field_name != "type":
            credential = value.strip().rpartition(" ")[2]
            if credential:
                yield credential
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_secret_values(item, field_name, is_secret=is_secret)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            is_item_secret = is_secret or _is_secret_field(field_name, str(name), item)
            yield from _iter_secret_values(item, str(name), is_secret=is_item_secret)


def _is_secret_field(parent_name: str, name: str, value: object) -> bool:
    if parent_name == "properties" and isinstance(value, Mapping):  # a JSON Schema, which only describes the field
        return False
    if parent_name.lower().endswith("headers") and isinstance(value, str):
        return _is_secret_header(name, value)
    return bool(_SECRET_FIELD_NAME.search(name))


def _is_secret_header(name: str, value: str) -> bool:
    """Return whether `value`, the value of the header or query parameter `name`, is a credential.

    A `name` that ends in a keyword such as `token` is sufficient. If the keyword occurs earlier, as in
    `X-Token-Budget`, `value` must also be non-numeric and have at least `_MIN_KEY_LENGTH` (8) characters.
    """
    following_characters = _SECRET_KEYWORD.findall(name)
    if not following_characters or name.lower() == "idempotency-key":
        return False
    ends_with_keyword = not following_characters[-1]
    return ends_with_keyword or (len(value) >= _MIN_KEY_LENGTH and not value.isdigit())


def clear_traceback_locals[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` so that the tracebacks of its exceptions contain no local variables.

    Use this decorator on code that handles credentials, because error trackers such as Sentry report local variables.
    """

    @wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        # This frame is still running when the traceback is cleared, so it cannot be cleared itself. Move the
        # arguments into a list that the call empties, so that no local variable refers to them.
        pending_arguments: list[Any] = [arguments, options]
        del arguments, options
        try:
            return function(*pending_arguments.pop(0), **pending_arguments.pop())
        except BaseException as error:
            clear_exception_locals(error)
            raise

    return wrapper


def clear_exception_locals(error: BaseException) -> None:
    """Clear the local variables of the finished frames in the tracebacks of `error` and of its chained exceptions."""
    clear_frames(error.__traceback__)
    _clear_chained_frames(error, set())


def _clear_chained_frames(error: BaseException, visited_ids: set[int]) -> None:
    """Clear the local variables in the tracebacks of the exceptions that are chained to `error`.

    Exceptions whose `id()` is in `visited_ids` are skipped. Application exceptions are not modified: the cause of a
    CallbackError, and an exception that the application was handling when it called the library.
    """
    if isinstance(error, CallbackError):
        return
    for cause in (error.__cause__, error.__context__):
        if cause is not None and cause.__traceback__ and id(cause) not in visited_ids:
            visited_ids.add(id(cause))
            try:
                cause.__traceback__.tb_frame.clear()
            except RuntimeError:  # the frame that caught `cause` is still running
                continue
            clear_frames(cause.__traceback__)
            _clear_chained_frames(cause, visited_ids)


class Redactor:
    """A callable that replaces each of `secrets` in a string with `[redacted]`. Its repr contains no secrets."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = set(secrets)
        variants: set[str] = set()
        for secret in self._secrets:
            if secret:
                url_encoded = quote(secret, safe="")
                json_escaped = secret.replace("/", "\\/")
                variants.update((secret, url_encoded, json_escaped))
        # Longest first, because one secret may contain another.
        self._variants = sorted(variants, key=len, reverse=True)

    def copy_with_secrets(self, secrets: Iterable[str]) -> Redactor:
        """Return a new redactor that also redacts `secrets`."""
        return Redactor([*self._secrets, *secrets])

    def __call__(self, text: str) -> str:
        for variant in self._variants:
            if variant in text:
                pattern = re.escape(variant)
                if len(variant) < _MIN_KEY_LENGTH:  # a placeholder key such as "x" must not match inside a word
                    pattern = rf"(?<![\w-]){pattern}(?![\w-])"
                text = re.sub(pattern, "[redacted]", text)
        return text

    def redact_prefix(self, text: str, length: int) -> str:
        """Return the first `length` characters of `text`, redacted. A secret that spans index `length` is omitted."""
        for variant in self._variants:
            search_start = max(0, length - len(variant) + 1)
            search_end = length + len(variant) - 1
            index = text.find(variant, search_start, search_end)
            if index >= 0:
                length = index
        return self(text[:length])

    def format_excerpt(self, text: str, length: int) -> str:
        """Return the first `length` characters of `text` as one redacted, printable line."""
        line = " ".join(self.redact_prefix(text, _EXCERPT_INPUT_FACTOR * length).split())
        if len(line) > length:
            line = line[:length] + "…"
        if line.isprintable():
            return line
        return "".join(character if character.isprintable() else "\ufffd" for character in line)
