"""Lenient parsing, serialization and type coercion for the nonstandard JSON that vendors send."""

import json
from typing import Any

import orjson

from .._types.output import Json

UNPARSEABLE: Any = sentinel("UNPARSEABLE")
"""The result of parsing invalid JSON. None cannot be used, because it represents JSON null."""

_TOKEN_COUNT_LIMIT = 2**53  # larger integers are not exact as JSON numbers


def parse_lenient_json(data: bytes | str) -> Any:
    """Parse `data`, or return UNPARSEABLE if it is not JSON.

    Unlike `orjson`, this accepts NaN, unpaired surrogates, invalid UTF-8 and unescaped control characters.
    """
    try:
        return json.loads(data if isinstance(data, str) else data.decode(errors="replace"), strict=False)
    except ValueError, RecursionError:
        return UNPARSEABLE


def replace_unpaired_surrogates(text: str) -> str:
    """Return `text` with surrogate pairs combined, and unpaired surrogates replaced by U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def serialize_json(value: object) -> str:
    """Serialize `value` as JSON text that is valid Unicode. Return an empty string if it is nested too deeply."""
    try:
        return orjson.dumps(value).decode()
    except TypeError:
        try:
            return replace_unpaired_surrogates(json.dumps(value, ensure_ascii=False))
        except RecursionError:
            return ""


def coerce_str(value: object) -> str:
    """Return `value` with unpaired surrogates replaced if it is a string, and otherwise an empty string."""
    return replace_unpaired_surrogates(value) if isinstance(value, str) else ""


def coerce_dict(value: object) -> Json:
    """Return `value` if it is a dict, and otherwise an empty dict."""
    return value if isinstance(value, dict) else {}


def coerce_list(value: object) -> list[Any]:
    """Return `value` if it is a list, and otherwise an empty list."""
    return value if isinstance(value, list) else []


def find_token_count(*values: object) -> int | None:
    """Return the first valid token count in `values` as an int, or None if there is none.

    A valid token count is a non-negative number that is less than `_TOKEN_COUNT_LIMIT` (2**53).
    """
    for value in values:
        if value is not None and isinstance(value, (int, float)) and 0 <= value < _TOKEN_COUNT_LIMIT:
            return int(value)
    return None
