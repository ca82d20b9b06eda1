"""The concurrency and rate limits of one provider, with a single queue of waiting calls.

A permit is acquired in two steps, because a shared limit needs I/O and the executor admits calls under its lock.
`Limiter.reserve_permit` checks the local limits and never blocks. `Permit.acquire_shared_capacity` then queries the
shared limits on the thread that runs the call.
"""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from .._concurrency.log import call_and_log_errors
from .._concurrency.per_process import PerProcess
from .._concurrency.wait_queue import POLL_INTERVAL
from .._types.exceptions import BusyError, ChatError, ConfigError
from .._types.settings import RetryPolicy
from .._types.validation import check_count, check_type
from .adaptive_rate_limiter import ONE_REQUEST, AdaptiveRateLimiter, RequestRecord
from .credential_cache import CredentialId
from .limiter_state import LimiterState, QueueEntry, Waiter, is_throttling
from .rate_limit import WAITER_TTL, BaseRateLimit

_CONTENTION_TTL = 1.0
"""Seconds for which a shared limit counts as contended after a query reported no capacity."""


@runtime_checkable
class ConcurrencyLimit(Protocol):
    """A custom concurrency limit, which a provider accepts as `max_concurrency` instead of a number.

    Implement it to share a limit between processes, as `sse_chat.redis.RedisLimit` does. The methods are called from
    many threads, and may do brief I/O.
    """

    def try_acquire(self) -> object | None:
        """Acquire a permit for one attempt, without waiting for one to become free.

        Runs on the thread that runs the call. While no permit is free, it is called again every 50 ms.

        Returns:
            Any object that identifies the permit, or None (or False) if all permits are in use.

        Raises:
            ChatError: The limit is unavailable. The call fails with this error, or a router tries its next provider.
                Any other exception is converted to `BusyError`.
        """

    def release(self, permit: object) -> None:
        """Release `permit`. An exception from this method is logged and does not affect the call.

        Args:
            permit: An object that `try_acquire` returned.
        """


class Permit:
    """The capacity that one attempt holds in a `Limiter` until `release_capacity()`."""

    def __init__(
        self,
        limiter: Limiter,
        waiter: Waiter,
        adaptive_limiter: AdaptiveRateLimiter,
        request_record: RequestRecord,
        reservation: object = None,
    ) -> None:
        self._limiter = limiter
        self._waiter = waiter
        self._adaptive_limiter = adaptive_limiter
        self._request_record = request_record
        self._reservation = reservation  # from the configured rate limit
        self._shared_permit: object | None = None
        self._used_tokens: int | None = None

    def assign_credential(self, credential_id: CredentialId) -> bool:
        """Move this permit to the adaptive limiter of `credential_id`. Return False if that limiter requires a wait."""
        assignment = self._limiter.reserve_credential_capacity(self._waiter, credential_id)
        if assignment is None:
            return False
        self._adaptive_limiter.record_unsent_request(self._request_record)
        self._adaptive_limiter, self._request_record = assignment
        return True

    def acquire_shared_capacity(self) -> bool:
        """Acquire capacity from the shared limits, if there are any, and return whether that succeeded. May do I/O.

        Raises:
            ChatError: A shared limit could not be queried.
        """
        shared_limit = self._limiter.shared_concurrency_limit
        rate_limit = self._limiter.rate_limit
        if shared_limit is None and not (rate_limit and rate_limit.is_shared):
            return True
        if shared_limit is not None:
            self._shared_permit = _try_acquire_shared_permit(shared_limit)
        has_capacity = shared_limit is None or self._shared_permit is not None
        if has_capacity and rate_limit and rate_limit.is_shared:
            self._reservation, _ = rate_limit.reserve_in_order(self._waiter.cost.tokens, self._waiter.queued_at)
            has_capacity = self._reservation is not None
        self._limiter.record_shared_capacity(has_capacity=has_capacity)
        return has_capacity

    def record_response(self, status_code: int, headers: Mapping[str, str]) -> None:
        if self._limiter.rate_limit:
            self._limiter.rate_limit.record_arrival(self._reservation)
        self._limiter.record_response(self._adaptive_limiter, self._request_record, status_code, headers)

    def record_rate_limit_response(self, retry_after: float, policy: RetryPolicy) -> None:
        # Move to the back of the queue. Otherwise a call that is always rejected would always be the probe.
        self._waiter.queued_at = time.monotonic()
        self._limiter.record_rate_limit_response(self._adaptive_limiter, self._request_record, retry_after, policy)

    def record_usage(self, used_tokens: int) -> None:
        """Record that the attempt finished and consumed `used_tokens`.

        A permit that is released without a call to this method counts as unused.
        """
        self._used_tokens = used_tokens
        if used_tokens and self._limiter.rate_limit:
            self._limiter.rate_limit.record_usage(self._waiter.cost.tokens, used_tokens)

    def release_capacity(self) -> None:
        limiter = self._limiter
        rate_limit = limiter.rate_limit
        shared_limit = limiter.shared_concurrency_limit
        was_used = self._used_tokens is not None
        if rate_limit and self._reservation is not None:
            counted_tokens = self._used_tokens
            if was_used and not rate_limit.tokens:
                counted_tokens = 0
            rate_limit.reconcile_reservation(self._reservation, counted_tokens)
        if shared_limit is not None and self._shared_permit is not None:
            call_and_log_errors("ConcurrencyLimit.release", shared_limit.release, self._shared_permit)
            if was_used:
                limiter.record_shared_capacity(has_capacity=True)
        limiter.release_capacity(self._adaptive_limiter, self._request_record, was_used=was_used)


def _try_acquire_shared_permit(shared_limit: ConcurrencyLimit) -> object | None:
    try:
        permit = shared_limit.try_acquire()
    except ChatError:
        raise
    except Exception as error:
        raise BusyError(f"max_concurrency.try_acquire() raised {error!r:.200}") from error
    return None if permit is False else permit


class Limiter:
    """The combination of a provider's `max_concurrency`, its `rate_limit` and its adaptive rate limiters."""

    def __init__(self, max_concurrency: int | ConcurrencyLimit | None, rate_limit: BaseRateLimit | None = None) -> None:
        self.shared_concurrency_limit = max_concurrency if isinstance(max_concurrency, ConcurrencyLimit) else None
        if max_concurrency is not None and self.shared_concurrency_limit is None:
            check_count("max_concurrency", max_concurrency)
        if rate_limit is not None:
            check_type("rate_limit", rate_limit, BaseRateLimit, "a RateLimit, such as RateLimit(requests=500)")
        self.rate_limit = rate_limit
        self._max_in_flight = max_concurrency if isinstance(max_concurrency, int) else math.inf
        self._is_unlimited = max_concurrency is None and rate_limit is None
        self._state = PerProcess(LimiterState)

    def get_adaptive_limiter(self, credential_id: CredentialId) -> AdaptiveRateLimiter:
        return self._state.get().get_adaptive_limiter(credential_id)

    def validate_request_size(self, waiter: Waiter) -> ConfigError | None:
        """Return a `ConfigError` if `waiter.cost.tokens` exceeds `rate_limit.tokens`, and otherwise None.

        Such a request can never be sent.
        """
        max_tokens = self.rate_limit.tokens if self.rate_limit else None
        if max_tokens and waiter.cost.tokens > max_tokens:
            return ConfigError(
                f"The prompt plus max_tokens is about {waiter.cost.tokens:,} tokens, "
                f"which exceeds the rate_limit of {max_tokens:,} tokens"
            )
        return None

    def reserve_permit(self, waiter: Waiter, credential_id: CredentialId = None) -> Permit | None:
        """Return a permit for `waiter` and `credential_id`, or None if the local limits have no capacity. Never blocks.

        If there is no capacity and `waiter.wake` is set, `waiter` is queued. The caller must then call this method
        again every `POLL_INTERVAL` seconds, and finally call `remove_waiter`.
        """
        state = self._state.get()
        now = time.monotonic()
        adaptive_limiter = state.get_adaptive_limiter(credential_id)
        if self._is_unlimited and not adaptive_limiter.is_active:
            request_record = adaptive_limiter.record_request(ONE_REQUEST, now, waiter.call_id)
            return Permit(self, waiter, adaptive_limiter, request_record)
        with state.lock:
            permit = None
            if self._has_capacity(state, adaptive_limiter, waiter, now):
                permit = self._reserve_rate_capacity(state, adaptive_limiter, waiter, now)
            if permit is None:
                if waiter.wake:
                    state.add_waiter(waiter, QueueEntry(now + WAITER_TTL, adaptive_limiter))
                return None
            if now < state.contended_until:
                state.next_poll_time = now + POLL_INTERVAL
            if self._max_in_flight < math.inf:
                state.in_flight_count += 1
            return permit

    def reserve_credential_capacity(
        self, waiter: Waiter, credential_id: CredentialId
    ) -> tuple[AdaptiveRateLimiter, RequestRecord] | None:
        """Record the request of `waiter` in the adaptive limiter of `credential_id`, and return the limiter and record.

        Returns None instead if `waiter` must wait for that limiter.
        """
        state = self._state.get()
        with state.lock:
            now = time.monotonic()
            adaptive_limiter = state.get_adaptive_limiter(credential_id)
            if is_throttling(adaptive_limiter, now) and state.is_waiter_behind(1, waiter, adaptive_limiter, now):
                return None
            cost = waiter.cost if adaptive_limiter.header_statuses else ONE_REQUEST
            if adaptive_limiter.compute_delay(cost, now) > 0:
                return None
            return adaptive_limiter, adaptive_limiter.record_request(cost, now, waiter.call_id)

    def remove_waiter(self, waiter: Waiter) -> None:
        if waiter in self._state.get().waiters:
            with self._modify_state() as state:
                state.remove_waiter(waiter)

    def record_shared_capacity(self, *, has_capacity: bool) -> None:
        """Record the result of a query of the shared limits. `has_capacity` is whether they granted capacity.

        If it is False, delay the next query by `POLL_INTERVAL` (0.05 s), and mark the limits as contended for
        `_CONTENTION_TTL` (1 s).
        """
        with self._modify_state() as state:
            if has_capacity:
                state.next_poll_time = 0.0
            else:
                now = time.monotonic()
                state.next_poll_time = now + POLL_INTERVAL
                state.contended_until = now + _CONTENTION_TTL

    def record_response(
        self,
        adaptive_limiter: AdaptiveRateLimiter,
        request_record: RequestRecord,
        status_code: int,
        headers: Mapping[str, str],
    ) -> None:
        if adaptive_limiter.is_active or "remaining" in " ".join(headers):
            with self._modify_state():
                adaptive_limiter.record_response(request_record, status_code, headers, time.monotonic())

    def record_rate_limit_response(
        self,
        adaptive_limiter: AdaptiveRateLimiter,
        request_record: RequestRecord,
        retry_after: float,
        policy: RetryPolicy,
    ) -> None:
        with self._modify_state():
            adaptive_limiter.record_rate_limit_response(request_record, retry_after, policy, time.monotonic())

    def release_capacity(
        self, adaptive_limiter: AdaptiveRateLimiter, request_record: RequestRecord, *, was_used: bool
    ) -> None:
        """Release the concurrency slot of one permit.

        If `was_used` is False, also mark `request_record` as unsent in `adaptive_limiter`.
        """
        if self._is_unlimited and was_used:
            return
        with self._modify_state() as state:
            if self._max_in_flight < math.inf:
                state.in_flight_count -= 1
            if not was_used:
                adaptive_limiter.record_unsent_request(request_record)

    def _has_capacity(
        self, state: LimiterState, adaptive_limiter: AdaptiveRateLimiter, waiter: Waiter, now: float
    ) -> bool:
        """Return whether `state` has a free concurrency slot for `waiter` at `now`, after the older waiters are served.

        At most one slot counts as free while `rate_limit` or `adaptive_limiter` is throttling.
        """
        free_slot_count: float
        if now < state.next_poll_time:
            free_slot_count = 0
        elif now < state.contended_until:
            free_slot_count = 1  # a shared limit was full recently, so one call queries it on behalf of all
        else:
            free_slot_count = self._max_in_flight - state.in_flight_count
        if now < state.rate_limited_until + WAITER_TTL or is_throttling(adaptive_limiter, now):
            free_slot_count = min(free_slot_count, 1)
        if free_slot_count <= 0 or state.in_flight_count >= self._max_in_flight:
            return False
        return not state.is_waiter_behind(free_slot_count, waiter, adaptive_limiter, now)

    def _reserve_rate_capacity(
        self, state: LimiterState, adaptive_limiter: AdaptiveRateLimiter, waiter: Waiter, now: float
    ) -> Permit | None:
        """Return a permit for `waiter` if `adaptive_limiter` and a local `rate_limit` allow a request at `now`.

        Otherwise schedule a wakeup in `state` for the end of the delay, and return None.
        """
        cost = waiter.cost if adaptive_limiter.header_statuses else ONE_REQUEST
        rate_limit = self.rate_limit
        reservation = None
        delay = adaptive_limiter.compute_delay(cost, now)
        if delay > 0:
            adaptive_limiter.blocked_until = now + delay
        elif rate_limit and not rate_limit.is_shared:
            estimated_tokens = waiter.cost.tokens if rate_limit.tokens else 0
            reservation, delay = rate_limit.reserve_in_order(estimated_tokens, waiter.queued_at)
            if delay > 0:
                state.rate_limited_until = now + delay
        if delay <= 0:
            request_record = adaptive_limiter.record_request(cost, now, waiter.call_id)
            return Permit(self, waiter, adaptive_limiter, request_record, reservation)
        state.schedule_wake(now + delay)
        return None

    @contextmanager
    def _modify_state(self) -> Iterator[LimiterState]:
        """Yield the `LimiterState` with its lock held. On exit, wake the oldest waiters if capacity may be free."""
        state = self._state.get()
        with state.lock:
            yield state
        if state.waiters and state.in_flight_count < self._max_in_flight:
            now = time.monotonic()
            if now >= state.next_poll_time:
                state.wake_oldest_waiters(now)
