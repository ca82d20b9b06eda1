"""Heuristics that distinguish a corrupt JSON payload, which may have contained output, from text such as `ping`."""

import re

from .event_stream import split_field
from .lenient_json import UNPARSEABLE, parse_lenient_json

_QUOTE_WITH_PUNCTUATION = re.compile(rb'"\s*+[:,}\]]|[{\[,:]\s*+"')
_FIELD_NAME = re.compile(rb"[\w-]++")


def is_corrupt_json(data: bytes) -> bool:
    """Return whether `data`, which did not parse as a JSON object, appears to be corrupt JSON instead of plain text.

    The result is True if `data` has a quote next to JSON punctuation, or has unbalanced quotes or brackets.
    """
    return (
        _QUOTE_WITH_PUNCTUATION.search(data) is not None
        or data.count(b'"') % 2 == 1
        or data.count(b"{") != data.count(b"}")
        or data.count(b"[") != data.count(b"]")
    )


def is_corrupt_line(line: bytes) -> bool:
    """Return whether `line`, which has no known SSE field name, appears to contain corrupt JSON.

    An unknown field with a valid JSON value is not corrupt, unless its name is a truncated `data`.
    """
    name, value = split_field(line)
    is_unknown_field = _FIELD_NAME.fullmatch(name) is not None and not b"data".endswith(name)
    if is_unknown_field and parse_lenient_json(value) is not UNPARSEABLE:
        return False
    return is_corrupt_json(line)
