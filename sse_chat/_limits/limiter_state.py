"""The per-process state of a `Limiter`: its counters, its adaptive rate limiters and its queue of waiting calls."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._concurrency.locks import create_lock
from .._concurrency.timers import Timer, timer_service
from .._concurrency.wait_queue import POLL_INTERVAL, WaitQueue
from .._types.exceptions import BusyError
from .._types.request import ChatRequest
from .._types.usage import estimate_prompt_tokens
from .adaptive_rate_limiter import AdaptiveRateLimiter
from .credential_cache import CredentialCache, CredentialId
from .rate_limit import WAITER_TTL
from .rate_limit_headers import RequestCost

_HISTORY_SIZE_PER_CREDENTIAL = 256
"""The `history_size` of the adaptive rate limiter of each non-static credential.

It is smaller than the default, because a provider may have many such credentials.
"""


class Waiter:
    """A call's entry in the queue of a limiter.

    Older calls are served first. Otherwise a thread that makes calls in a loop would starve the other threads.
    """

    def __init__(self, request: ChatRequest) -> None:
        self.queued_at = time.monotonic()
        """The monotonic time that determines the position in the queue. Reset after a 429."""
        self.call_id = self.queued_at
        """The ID of the call in an `AdaptiveRateLimiter`."""
        self.wake: Callable[[], object] | None = None
        """The function to call when capacity may be free. If None, a call that finds no capacity is not queued."""
        self._request = request
        self._cost: RequestCost | None = None

    @property
    def cost(self) -> RequestCost:
        """The estimated cost of the request, computed on first use."""
        if self._cost is None:
            prompt_tokens = estimate_prompt_tokens(self._request.messages, self._request.tools)
            self._cost = RequestCost(1, prompt_tokens, prompt_tokens + (self._request.max_tokens or 0))
        return self._cost


class QueueEntry(NamedTuple):
    expires_at: float
    """The monotonic time at which the waiter loses its queue position, unless it polls again."""
    adaptive_limiter: AdaptiveRateLimiter


def is_throttling(adaptive_limiter: AdaptiveRateLimiter, now: float) -> bool:
    """Return whether `adaptive_limiter` delays a request at `now`, or did so in the preceding `WAITER_TTL` seconds."""
    return now < adaptive_limiter.blocked_until + WAITER_TTL


class LimiterState:
    """The mutable state of one `Limiter` in one process. All times are on the monotonic clock."""

    def __init__(self) -> None:
        self.lock = create_lock()  # guards the other attributes
        self.in_flight_count = 0
        """The number of unreleased permits. Counted only if `max_concurrency` is a number."""
        self.next_poll_time = 0.0
        """The earliest time at which a call may query the shared limits again."""
        self.contended_until = 0.0
        """The time until which a shared limit is assumed to be full, and only the oldest call queries it."""
        self.rate_limited_until = -math.inf
        """The end of the latest delay that the configured rate limit imposed."""
        self.waiters: WaitQueue[Waiter] = WaitQueue()
        self._entries: dict[Waiter, QueueEntry] = {}
        self._wake_timer: Timer | None = None
        self._static_credential_limiter = AdaptiveRateLimiter()
        self._limiters_by_credential = CredentialCache(partial(AdaptiveRateLimiter, _HISTORY_SIZE_PER_CREDENTIAL))

    def get_adaptive_limiter(self, credential_id: CredentialId) -> AdaptiveRateLimiter:
        if credential_id is None:
            return self._static_credential_limiter
        with self.lock:
            return self._limiters_by_credential.get_or_create_value(credential_id)

    def add_waiter(self, waiter: Waiter, entry: QueueEntry) -> None:
        """Queue `waiter`, or renew its `entry`. Requires `lock`."""
        self._entries[waiter] = entry
        self.waiters.add_waiter(waiter, waiter.queued_at)

    def remove_waiter(self, waiter: Waiter) -> None:
        """Remove `waiter` if it is queued. Requires `lock`."""
        self.waiters.remove_waiter(waiter)
        self._entries.pop(waiter, None)

    def is_waiter_behind(self, count: float, waiter: Waiter, adaptive_limiter: AdaptiveRateLimiter, now: float) -> bool:
        """Return whether at least `count` waiters are unexpired at `now` and older than `waiter`. Requires `lock`.

        Waiters that are throttled by a limiter other than `adaptive_limiter` are excluded.
        """
        for older_waiter in self.waiters.iter_older_waiters(waiter.queued_at):
            expires_at, other_limiter = self._entries[older_waiter]
            is_competing = other_limiter is adaptive_limiter or not is_throttling(other_limiter, now)
            if older_waiter is not waiter and expires_at > now and is_competing:
                count -= 1
                if count <= 0:
                    return True
        return False

    def wake_oldest_waiters(self, now: float) -> None:
        """Wake the oldest waiter of each credential that is throttled at `now`, and the oldest of all other waiters."""
        oldest_waiters: dict[AdaptiveRateLimiter | None, Waiter] = {}
        with self.lock:
            for waiter in list(self.waiters):
                expires_at, adaptive_limiter = self._entries[waiter]
                if expires_at > now:
                    oldest_waiters.setdefault(
                        adaptive_limiter if is_throttling(adaptive_limiter, now) else None, waiter
                    )
        for waiter in oldest_waiters.values():
            wake = waiter.wake  # read once, because another thread may set it to None
            if wake:
                wake()

    def schedule_wake(self, wake_time: float) -> None:
        """Call `wake_oldest_waiters` at `wake_time`, unless an earlier call is scheduled. Requires `lock`.

        A `wake_time` more than two polls away is ignored, since a later poll schedules it again.
        """
        if wake_time > time.monotonic() + 2 * POLL_INTERVAL:
            return
        if self._wake_timer:
            self._wake_timer.advance_deadline(wake_time)
            return
        with suppress(BusyError):  # without a timer thread, the waiters still proceed at their next poll
            self._wake_timer = timer_service.get().call_at(wake_time, self.wake_oldest_waiters)
