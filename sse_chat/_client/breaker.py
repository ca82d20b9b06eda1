"""The circuit breaker of one provider.

    closed ──(`failures` consecutive failures)──> open ──(`cooldown`)──> half-open ──(probe succeeds)──> closed
                                                   ^───────────(probe fails)───────────┘

Opening, reopening or closing the breaker starts a new generation. The outcome of a permit from an earlier generation
is ignored.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .._concurrency.locks import create_lock
from .._limits.credential_cache import CredentialCache, CredentialId
from .._types.settings import BreakerPolicy

_MAX_RATE_LIMIT_COOLDOWN_SECONDS = 3600.0


@dataclass(frozen=True, slots=True)
class ProviderHealth:
    """A snapshot of one provider's circuit breaker, as returned by `Router.health()`.

    Attributes:
        state: "closed" if the provider receives calls normally. "open" if the router skips it, because of failures or
            because its static API key is in a cooldown after a 429. "half_open" if one probe request is allowed.
        failures: The number of consecutive calls that have failed on the provider.
        retry_in: Seconds until the provider is tried again. 0 unless `state` is "open".
    """

    state: Literal["closed", "open", "half_open"]
    failures: int
    retry_in: float


@dataclass(frozen=True, slots=True, eq=False)
class BreakerPermit:
    """The permission for one attempt to pass a `Breaker`."""

    generation: int
    credential_id: CredentialId = None


@dataclass(slots=True)
class _RateLimitCooldown:
    """The period after a 429 in which one credential is skipped. Unlike an open breaker, it ends without a probe."""

    expires_at: float = 0.0


class Breaker:
    """A thread-safe circuit breaker, with an additional rate-limit cooldown for each credential."""

    def __init__(self, policy: BreakerPolicy, clock: Callable[[], float] = time.monotonic) -> None:
        self._policy = policy
        self._clock = clock
        self._lock = create_lock()  # guards the attributes below
        self._generation = 0
        self._failure_count = 0
        self._open_until: float | None = None
        self._rate_limit_cooldowns = CredentialCache(_RateLimitCooldown)
        self._probe: BreakerPermit | None = None
        self.cooldown_started_at = 0.0
        """The `clock` time at which the breaker last opened or the latest rate-limit cooldown started."""
        self.last_error_summary = ""

    @property
    def is_open(self) -> bool:
        """Whether failures have made the breaker open or half-open. A rate-limit cooldown does not count."""
        return self._open_until is not None

    def is_ready(self, credential_id: CredentialId = None) -> bool:
        """Return whether the breaker allows an attempt with `credential_id`, without acquiring a permit.

        The result is False while the breaker is open, a probe is running, or the credential is in a rate-limit
        cooldown.
        """
        with self._lock:
            return self._is_ready_locked(credential_id)

    def try_acquire_permit(self, *, force: bool = False, credential_id: CredentialId = None) -> BreakerPermit | None:
        """Return a permit for `credential_id`, or None if `is_ready(credential_id)` is False.

        If `force` is True, always return a permit. The caller must pass the permit to `record_success`,
        `record_failure` or `release_permit`.
        """
        with self._lock:
            is_ready = self._is_ready_locked(credential_id)
            if not (is_ready or force):
                return None
            permit = BreakerPermit(self._generation, credential_id)
            if is_ready and self._open_until is not None:
                self._probe = permit
            return permit

    def record_success(self, permit: BreakerPermit) -> None:
        with self._lock:
            if permit.generation == self._generation:
                self._failure_count = 0
                if self._open_until is not None:
                    self._start_generation(open_until=None)

    def record_failure(self, permit: BreakerPermit, *, should_count: bool = True) -> bool:
        """Record a failure of the attempt that holds `permit`, and return whether the failure opened a closed breaker.

        `_failure_count` is incremented only if `should_count` is True. Pass False for further failures of the same
        call, because a call counts only once.
        """
        with self._lock:
            if permit.generation != self._generation or self._probe not in (None, permit):
                return False
            if should_count:
                self._failure_count += 1
            was_closed = self._open_until is None
            if was_closed and self._failure_count < self._policy.failures:
                return False
            self.cooldown_started_at = self._clock()
            self._start_generation(open_until=self.cooldown_started_at + self._policy.cooldown)
            return was_closed

    def release_permit(self, permit: BreakerPermit, *, cooldown_seconds: float | None = None) -> None:
        """Release `permit` without recording a success or a failure.

        If `cooldown_seconds` is set, start a rate-limit cooldown of that length for the credential of `permit`.
        """
        with self._lock:
            if permit is self._probe:
                self._probe = None
            if cooldown_seconds and permit.generation == self._generation:
                self.cooldown_started_at = self._clock()
                cooldown = self._rate_limit_cooldowns.get_or_create_value(permit.credential_id)
                expires_at = self.cooldown_started_at + min(cooldown_seconds, _MAX_RATE_LIMIT_COOLDOWN_SECONDS)
                cooldown.expires_at = max(cooldown.expires_at, expires_at)

    def get_health(self) -> ProviderHealth:
        """Return a `ProviderHealth` snapshot of the breaker for the provider's static credential."""
        with self._lock:
            seconds_until_ready = self._get_ready_time(None) - self._clock()
            if seconds_until_ready > 0:
                return ProviderHealth("open", self._failure_count, seconds_until_ready)
            return ProviderHealth("closed" if self._open_until is None else "half_open", self._failure_count, 0.0)

    def _is_ready_locked(self, credential_id: CredentialId) -> bool:
        return self._probe is None and self._clock() >= self._get_ready_time(credential_id)

    def _get_ready_time(self, credential_id: CredentialId) -> float:
        cooldown = self._rate_limit_cooldowns.find_value(credential_id)
        return max(self._open_until or 0.0, cooldown.expires_at if cooldown else 0.0)

    def _start_generation(self, *, open_until: float | None) -> None:
        self._open_until = open_until
        self._probe = None
        self._generation += 1
