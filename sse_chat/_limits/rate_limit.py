"""A configured rate limit: a maximum number of requests and tokens in any interval of `per` seconds.

This sliding window satisfies a vendor that uses fixed windows, a sliding window or a token bucket.
"""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .._concurrency.locks import create_lock
from .._concurrency.per_process import PerProcess
from .._types.exceptions import ConfigError
from .._types.validation import check_count, check_number

WAITER_TTL = 0.25
"""Seconds for which a waiter keeps its queue position without polling.

A waiter stops polling when it starts to wait for a worker, and must then not block others from free capacity.
"""
_YIELD_SECONDS = 0.01
"""The retry delay in seconds that `reserve_in_order` returns while an older call is waiting for tokens."""
_TRANSIT_TIME_FRACTION = 0.08
"""`max_transit_time` as a fraction of `per`."""
_MAX_TRANSIT_SECONDS = 1.0
_SMOOTHING_FACTOR = 0.2
"""The weight of the newest sample in the moving averages of the estimation error."""


class _OldestWaiter(NamedTuple):
    """The oldest call that is waiting for tokens. An instance is replaced atomically, because no lock guards it."""

    queued_at: float
    expires_at: float


_NO_WAITER = _OldestWaiter(0.0, 0.0)


class BaseRateLimit(ABC):
    """The base class of `RateLimit` and `RedisRateLimit`. Providers call its methods; applications do not need to.

    Attributes:
        requests: The maximum number of requests per window, or None for no limit.
        tokens: The maximum number of tokens per window, or None for no limit.
        per: The length of the window in seconds.
        max_transit_time: The assumed maximum time, in seconds, for a request to reach the vendor. The vendor counts
            a request on arrival, so a reservation lasts this much longer than `per`, unless the response starts sooner.
        is_shared: Whether processes share the limit. If True, its methods do I/O and can raise `NetworkError`.
    """

    is_shared: ClassVar[bool] = False

    def __init__(self, requests: int | None, tokens: int | None, per: float) -> None:
        if requests is None and tokens is None:
            raise ConfigError("A rate limit requires requests=, tokens= or both")
        for name, count in (("requests", requests), ("tokens", tokens)):
            if count is not None:
                check_count(name, count)
        check_number("per", per, allow_zero=False)
        self.requests = requests
        self.tokens = tokens
        self.per = per
        self.max_transit_time = min(per * _TRANSIT_TIME_FRACTION, _MAX_TRANSIT_SECONDS)
        self._average_usage_ratio = 1.0
        self._average_excess_tokens = 0.0
        self._oldest_waiter = _NO_WAITER

    def reserve_in_order(self, estimated_tokens: int, queued_at: float) -> tuple[Any, float]:
        """Reserve one request of `estimated_tokens`, unless a call queued before `queued_at` is waiting for tokens.

        Providers that share this limit have separate queues. Without this check, the small requests of one provider
        could starve a large request of another.

        Args:
            estimated_tokens: The estimated prompt tokens plus `max_tokens`.
            queued_at: When the call joined its queue, on the monotonic clock.

        Returns:
            The same pair as `reserve_tokens`.
        """
        if not self.tokens:
            return self.reserve_tokens(0)
        now = time.monotonic()
        oldest_waiter = self._oldest_waiter
        if oldest_waiter.queued_at < queued_at and now < oldest_waiter.expires_at:
            return None, _YIELD_SECONDS
        corrected_tokens = min(
            estimated_tokens * self._average_usage_ratio, estimated_tokens + self._average_excess_tokens
        )
        reservation, delay = self.reserve_tokens(min(math.ceil(corrected_tokens), self.tokens))
        expires_at = now + WAITER_TTL if reservation is None else 0
        self._oldest_waiter = _OldestWaiter(queued_at, expires_at)
        return reservation, delay

    def leave_queue(self, queued_at: float) -> None:
        """Clear the oldest waiter if it is the call queued at `queued_at`, so that it no longer blocks newer calls.

        Args:
            queued_at: The value that the call passed to `reserve_in_order`.
        """
        if self._oldest_waiter.queued_at == queued_at:
            self._oldest_waiter = _NO_WAITER

    def record_usage(self, estimated_tokens: int, used_tokens: int) -> None:
        """Update the moving averages of the error between `estimated_tokens` and `used_tokens`.

        If requests use more tokens than estimated, `reserve_in_order` increases later estimates by the average
        ratio or by the average excess, whichever adds less.

        Args:
            estimated_tokens: The uncorrected estimate for a finished request.
            used_tokens: The tokens that the request used.
        """
        decay = 1 - _SMOOTHING_FACTOR
        usage_ratio = decay * self._average_usage_ratio + _SMOOTHING_FACTOR * used_tokens / max(estimated_tokens, 1)
        excess_tokens = decay * self._average_excess_tokens + _SMOOTHING_FACTOR * (used_tokens - estimated_tokens)
        self._average_usage_ratio = max(1.0, usage_ratio)
        self._average_excess_tokens = max(0.0, excess_tokens)

    @abstractmethod
    def reserve_tokens(self, tokens: int) -> tuple[Any, float]:
        """Reserve capacity for one request and `tokens` tokens, without waiting for capacity to become free.

        Args:
            tokens: The number of tokens to reserve.

        Returns:
            `(reservation, 0)` on success. Otherwise `(None, delay)`, where `delay` is the seconds until a retry.
        """

    @abstractmethod
    def reconcile_reservation(self, reservation: Any, tokens: int | None) -> None:
        """Replace the token estimate of `reservation` with the actual usage, `tokens`.

        Args:
            reservation: A reservation from `reserve_tokens`.
            tokens: The tokens that the request used, or None if it was never sent.
        """

    def record_arrival(self, reservation: Any) -> None:  # noqa: B027
        """Record that the request of `reservation` has reached the vendor, because its response started. Never blocks.

        Args:
            reservation: A reservation from `reserve_tokens`.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}(requests={self.requests}, tokens={self.tokens}, per={self.per})"


@dataclass(slots=True)
class _Reservation:
    expires_at: float
    tokens: int
    requests: int = 1
    is_expired: bool = False


class _SlidingWindow:
    """The current reservations in order of creation, and their totals."""

    def __init__(self) -> None:
        self.lock = create_lock()  # guards the other attributes, and the reservations
        self.reservations: deque[_Reservation] = deque()
        self.requests = 0
        self.tokens = 0

    def add_reservation(self, reservation: _Reservation) -> None:
        self.reservations.append(reservation)
        self.adjust_totals(reservation.requests, reservation.tokens)

    def remove_expired_reservations(self, now: float) -> None:
        while self.reservations and self.reservations[0].expires_at <= now:
            reservation = self.reservations.popleft()
            reservation.is_expired = True
            self.adjust_totals(-reservation.requests, -reservation.tokens)

    def adjust_totals(self, request_change: int, token_change: int) -> None:
        self.requests += request_change
        self.tokens += token_change


class RateLimit(BaseRateLimit):
    """A per-process limit on the requests and tokens in any interval of `per` seconds.

    Pass it as the `rate_limit` argument of one or more providers. Every attempt counts, including retries. An attempt
    reserves an estimate of its tokens, which its reported usage then replaces. Thread-safe. To share a limit between
    processes, use `sse_chat.redis.RedisRateLimit`.

    Args:
        requests: The maximum number of requests. None (the default) means no limit.
        tokens: The maximum number of prompt and completion tokens. None (the default) means no limit.
        per: The length of the interval in seconds. Defaults to 60.

    Raises:
        ConfigError: `requests` and `tokens` are both None, or an argument is not a positive number.
    """

    def __init__(self, requests: int | None = None, tokens: int | None = None, per: float = 60) -> None:
        super().__init__(requests, tokens, per)
        self._window = PerProcess(_SlidingWindow)

    def reserve_tokens(self, tokens: int) -> tuple[_Reservation | None, float]:
        window = self._window.get()
        with window.lock:
            now = time.monotonic()
            window.remove_expired_reservations(now)
            max_requests = self.requests or math.inf
            max_tokens = self.tokens or math.inf
            if window.requests >= max_requests or window.tokens + tokens > max_tokens:
                return None, window.reservations[0].expires_at - now
            reservation = _Reservation(now + self.max_transit_time + self.per, tokens)
            window.add_reservation(reservation)
            return reservation, 0

    def record_arrival(self, reservation: _Reservation) -> None:
        reservation.expires_at = min(reservation.expires_at, time.monotonic() + self.per)

    def reconcile_reservation(self, reservation: _Reservation, tokens: int | None) -> None:
        window = self._window.get()
        was_sent = tokens is not None
        used_tokens = tokens or 0
        token_change = used_tokens - reservation.tokens
        with window.lock:
            if not reservation.is_expired:
                window.adjust_totals(0 if was_sent else -1, token_change)
                reservation.requests = 1 if was_sent else 0
                reservation.tokens = used_tokens
            elif token_change > 0:
                # The response outlasted its reservation, so count the excess tokens in the current window.
                window.add_reservation(_Reservation(time.monotonic() + self.per, token_change, requests=0))
