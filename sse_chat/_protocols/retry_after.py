"""Parsing of the retry delay in a vendor's error response."""

import re
import time
from datetime import UTC
lazy from email.utils import parsedate_to_datetime

from .._framing.lenient_json import coerce_dict, coerce_str
from .error_classification import VendorError, find_error_details, unwrap_error_body
from .request_errors import MAX_SCANNED_MESSAGE_LENGTH

_RETRY_DELAY_PATTERN = re.compile(
    r"(?:retry|try again) (?:in|after) ((?:\d{1,6}(?:\.\d+)? ?[a-z]{1,12}(?: (?=\d))?){1,3})", re.IGNORECASE
)
_NUMBER_PATTERN = re.compile(r"\s*([0-9]{1,15}(\.[0-9]*)?)\s*")
_DURATION_COMPONENT_PATTERN = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([a-z]+)")
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("ms", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_MAX_DELAY_FIELD_LENGTH = 40
_MAX_DURATION_TEXT_LENGTH = 80


def parse_retry_after(error: VendorError) -> float | None:
    """Return the retry delay that `error` specifies, in seconds, or None if it specifies none.

    The first positive delay in the headers, the body fields or the message is used, in that order.
    """
    retry_after_header = error.headers.get("retry-after", "")
    delays = [
        _parse_numeric_delay(error.headers.get("retry-after-ms", ""), unit="ms"),
        _parse_numeric_delay(retry_after_header),
        _parse_http_date_delay(retry_after_header),
        *_parse_body_delays(error.body),
    ]
    if match := _RETRY_DELAY_PATTERN.search(error.message[:MAX_SCANNED_MESSAGE_LENGTH]):
        delays.append(parse_duration(match[1]))
    for delay in delays:
        if delay:
            return delay
    return 0.0 if 0 in delays else None


def _parse_numeric_delay(text: str, unit: str = "s") -> float | None:
    """Convert the delay `text` to seconds, or return None if `text` is not a non-negative number.

    `unit` is the time unit of `text`, as a key of `_SECONDS_PER_UNIT`.
    """
    match = _NUMBER_PATTERN.fullmatch(text)
    return float(match[1]) * _SECONDS_PER_UNIT[unit] if match else None


def _parse_http_date_delay(text: str) -> float | None:
    """Return the seconds until the HTTP date `text`, 0.0 for a past date, or None if `text` is not a date."""
    try:
        retry_date = parsedate_to_datetime(text)
        retry_timestamp = retry_date.replace(tzinfo=retry_date.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return None
    return max(0.0, retry_timestamp - time.time())


def _parse_body_delays(body: object) -> list[float | None]:
    """Return the retry delays in `body`, in seconds, with None for each absent or invalid field.

    The fields are `retryDelay`, `retry_after` and `retry_after_seconds`.
    """
    delays = [parse_duration(coerce_str(detail.get("retryDelay"))) for detail in find_error_details(body)]
    top_level_value, error_fields = unwrap_error_body(body)
    for fields in (error_fields, coerce_dict(error_fields.get("metadata")), coerce_dict(top_level_value)):
        for name in ("retry_after", "retry_after_seconds"):
            field_text = str(fields.get(name))[:_MAX_DELAY_FIELD_LENGTH]
            delays.append(_parse_numeric_delay(field_text))
    return delays


def parse_duration(text: str) -> float | None:
    """Convert `text`, such as "45.8s", "2m59.56s" or "20 seconds", to seconds. Return None if it has no duration."""
    components = _DURATION_COMPONENT_PATTERN.findall(text[:_MAX_DURATION_TEXT_LENGTH].lower())
    seconds = [float(number) * _SECONDS_PER_UNIT[unit] for number, unit in components if unit in _SECONDS_PER_UNIT]
    return sum(seconds) if seconds else None
