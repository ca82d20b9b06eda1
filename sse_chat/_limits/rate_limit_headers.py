"""Parsing of a vendor's rate-limit response headers, and the request delay that they imply.

The headers count the usage of the entire account, so processes that follow them share a limit without communicating.
Below `_PACING_THRESHOLD` (30%) of a limit, the remaining quota is spread over the time until the reset, so the delay
between requests increases as the remaining quota decreases.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple
lazy from email.utils import parsedate_to_datetime

lazy from .._protocols.retry_after import parse_duration

_REMAINING_HEADER_PATTERN = re.compile(
    r"(?:x|anthropic)-(?:ratelimit|ratelimitbysize|tokenlimit)-(?:[a-z-]+-)?remaining(?:-[a-z-]+)?"
)
_PACING_THRESHOLD = 0.3
"""The ratio of available quota to `limit` below which requests are delayed."""
_PACING_SPEEDUP = 4
"""The ratio of the paced rate to a uniform rate until the reset. A uniform rate would never use all of the quota."""
_EXHAUSTED_QUOTA_DIVISOR = 20
"""The divisor of `limit` in `RateLimitStatus.is_exhausted`: a quota is exhausted below 1/20 of its `limit`."""
_MAX_RESET_SECONDS = 120
"""The maximum `reset_seconds`. A later reset is ignored, since a short delay cannot enforce hourly or daily quotas."""
_MAX_VALID_LIMIT = 1e18
_MIN_UNIX_TIME_SECONDS = 1e9
"""The minimum numeric reset value that is parsed as a Unix time. A smaller value is a duration in seconds."""
_MAX_UNIX_TIME_SECONDS = 1e11
"""The maximum Unix time that is parsed as seconds. A larger value is in milliseconds."""
_SECONDS_PER_MINUTE = 60
_SECONDS_PER_DAY = 86400


@dataclass(frozen=True, slots=True)
class RequestCost:
    """The quota that one request consumes, or the sum for several requests."""

    requests: int
    input_tokens: int
    tokens: int
    """`input_tokens` plus the request's `max_tokens`."""

    def __add__(self, other: RequestCost) -> RequestCost:
        return RequestCost(
            self.requests + other.requests, self.input_tokens + other.input_tokens, self.tokens + other.tokens
        )


ZERO_COST = RequestCost(0, 0, 0)


@dataclass(slots=True)
class RateLimitStatus:
    """The state of one vendor limit, as reported by the headers of one response."""

    unit: str
    """The name of the `RequestCost` field that the limit counts."""
    limit: float
    remaining: float
    reset_seconds: float
    """The time from `received_at` until the quota is fully restored."""
    received_at: float
    baseline_cost: RequestCost = ZERO_COST
    """The cumulative cost of this process's requests, up to and including the one that returned these headers."""

    @property
    def is_exhausted(self) -> bool:
        return self.reset_seconds > 0 and self.remaining < max(1, self.limit / _EXHAUSTED_QUOTA_DIVISOR)

    def compute_delay(
        self,
        cost: RequestCost,
        cumulative_cost: RequestCost,
        last_sent_at: float,
        now: float,
        *,
        refills_gradually: bool,
    ) -> float:
        """Return the seconds to wait from `now` before sending a request of `cost`. Zero or less means no wait.

        Args:
            cost: The cost of the request.
            cumulative_cost: The cost of all requests that this process has sent so far.
            last_sent_at: When the previous request was sent, on the monotonic clock.
            now: The current time on the monotonic clock.
            refills_gradually: True if the quota refills continuously, False if it is restored only at the reset.
        """
        required: int = getattr(cost, self.unit)
        seconds_until_reset = self.received_at + self.reset_seconds - now
        available: float = self.remaining - getattr(cumulative_cost, self.unit) + getattr(self.baseline_cost, self.unit)
        if seconds_until_reset <= 0:
            # The quota has been restored, but requests whose responses have not arrived yet may have consumed it.
            available_after_reset = available + self.limit - self.remaining
            if available_after_reset < required:
                return last_sent_at + self.reset_seconds - now
            return 0
        if available - required >= self.limit * _PACING_THRESHOLD or required > self.limit:
            return 0
        if available >= required:
            return last_sent_at + required * seconds_until_reset / (_PACING_SPEEDUP * available) - now
        if not refills_gradually:
            return seconds_until_reset
        refill_fraction = (required - available) / max(self.limit - self.remaining, 1)
        return min(seconds_until_reset, self.received_at + self.reset_seconds * refill_fraction - now)


class _HeaderGroup(NamedTuple):
    """The unit, period and related header names of a limit, derived from the name of its `remaining` header."""

    unit: str
    period_seconds: float
    """The period of the limit, from which the reset time is estimated if the response has no reset header."""
    limit_header: str
    reset_header: str


def parse_rate_limit_headers(headers: Mapping[str, str], now: float) -> dict[str, RateLimitStatus]:
    """Return the status of each limit in `headers`, received at `now`, keyed by the name of its `remaining` header.

    Limits with invalid values are skipped.
    """
    statuses = {}
    for header_name in headers:
        if "remaining" not in header_name:
            continue
        group = _find_header_group(header_name)
        if group is None:
            continue
        with suppress(ValueError, TypeError, OverflowError):
            limit = float(headers.get(group.limit_header, ""))
            remaining = max(0.0, float(headers[header_name]))
            if 0 < limit < _MAX_VALID_LIMIT and remaining <= limit:
                reset_seconds = _parse_reset_seconds(headers.get(group.reset_header, ""), headers.get("date", ""))
                if reset_seconds is None:
                    reset_seconds = group.period_seconds * (1 - remaining / limit)
                is_reset_usable = reset_seconds <= _MAX_RESET_SECONDS  # False for NaN too
                if not is_reset_usable:
                    reset_seconds = 0
                statuses[header_name] = RateLimitStatus(group.unit, limit, remaining, reset_seconds, now)
    return statuses


@lru_cache(256)
def _find_header_group(header_name: str) -> _HeaderGroup | None:
    """Return the group that `header_name` belongs to, or None if it is not a supported `remaining` header."""
    if not _REMAINING_HEADER_PATTERN.fullmatch(header_name):
        return None
    if "output" in header_name:  # the number of output tokens is unknown before a request is sent
        return None
    return _HeaderGroup(
        unit=_infer_unit(header_name),
        period_seconds=_infer_period_seconds(header_name),
        limit_header=header_name.replace("remaining", "limit"),
        reset_header=header_name.replace("remaining", "reset"),
    )


def _infer_unit(header_name: str) -> str:
    if "input" in header_name:
        return "input_tokens"
    if "token" in header_name or "size" in header_name:
        return "tokens"
    return "requests"


def _infer_period_seconds(header_name: str) -> float:
    if re.search("hour|day|month", header_name):
        return _SECONDS_PER_DAY
    if "second" in header_name:
        return 1
    return _SECONDS_PER_MINUTE


def _parse_reset_seconds(reset_value: str, date_value: str) -> float | None:
    """Return the seconds until the reset, or None if `reset_value` is empty or is an invalid duration.

    `reset_value` is a duration such as "1m2.5s", a number of seconds, an ISO 8601 timestamp or a Unix time. A
    timestamp is compared with the vendor's clock, which is `date_value` (the `Date` header) if that is not empty.
    """
    if not reset_value or reset_value[-1] in "smh":
        return parse_duration(reset_value)
    if "T" in reset_value:
        reset_time = datetime.fromisoformat(reset_value).timestamp()
    else:
        number = float(reset_value)
        if number < _MIN_UNIX_TIME_SECONDS:
            return number
        reset_time = number
    if reset_time > _MAX_UNIX_TIME_SECONDS:
        reset_time /= 1000
    local_time = datetime.now().timestamp()
    date_time = parsedate_to_datetime(date_value).timestamp() if date_value else local_time
    # `Date` has a resolution of one second, so use the local time, clamped to that second.
    vendor_time = min(max(local_time, date_time), date_time + 1)
    return max(0.0, reset_time - vendor_time)
