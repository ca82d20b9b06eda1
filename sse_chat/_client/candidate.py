"""The state of one provider within one call: its attempts, its retry schedule and its credential."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from .._limits.credential_cache import CredentialId
from .._types.exceptions import ChatError, RateLimitError
from .._types.request import ChatRequest
from .._types.settings import Timeouts
from .attempt import AttemptOutcome, BuiltRequest, Provider
from .breaker import Breaker
from .credential import UNRESOLVED_CREDENTIAL_ID, ResolvedKey, compute_credential_id
from .retry_decision import AttemptFacts, RetryAction, decide_retry

_MAX_ISOLATED_429_COUNT = 3
"""The number of isolated 429s at which the cause is assumed to be the call's request, not the request rate."""
_MIN_UNCOUNTED_429_COUNT = 8
"""The number of 429s that a call in a batch may receive before the time since `first_429_at` is limited.

These 429s do not count against `RetryPolicy.attempts`.
"""
_RATE_LIMIT_TIMEOUT_FACTOR = 1.25
"""The factor by which `RetryPolicy.max_retry_after` is multiplied to compute the rate-limit timeout.

The resulting timeout is longer than any vendor's rate-limit period.
"""


@dataclass(slots=True, eq=False, repr=False)
class Candidate:
    """A provider that a call may use, with the outcome of the call's attempts at that provider."""

    provider: Provider
    breaker: Breaker | None = None
    """The provider's circuit breaker, or None for a direct call, which has no router."""
    built_request: BuiltRequest | None = None
    attempt_count: int = 0
    retry_at: float = 0.0
    """The earliest time of the next attempt, on the monotonic clock."""
    is_exhausted: bool = False
    """Whether the call may make no further attempt at this provider."""
    error: ChatError | None = None
    has_pending_repair: bool = False
    """Whether the provider repaired the request after the last error, and the new request has not been sent yet."""
    is_failure_counted: bool = False
    """Whether `breaker` has already counted a failure of this call."""
    uncounted_429_count: int = 0
    """The number of attempts in a batch that received a 429 and do not count against `RetryPolicy.attempts`."""
    first_429_at: float = math.inf
    other_uncounted_attempt_count: int = 0
    """The number of attempts that lost a hedged request or whose prefill was rejected.

    These attempts do not count against `RetryPolicy.attempts`.
    """
    isolated_429_count: int = 0
    """The number of 429s of this call between which the vendor accepted requests of other calls."""
    last_recovery_count: int = -1
    """The value of `AdaptiveRateLimiter.recovery_count` at the last 429 of this call."""
    credential_id: CredentialId = None
    """The ID that selects the adaptive rate limiter and the cooldown for the next attempt."""
    resolved_key: ResolvedKey | None = None
    """The result of the credential lookup for the next attempt."""

    @property
    def is_breaker_ready(self) -> bool:
        return self.breaker is None or self.breaker.is_ready(self.credential_id)

    @property
    def needs_credential_lookup(self) -> bool:
        if self.resolved_key is None:
            return self.credential_id == UNRESOLVED_CREDENTIAL_ID
        return self.resolved_key.is_expired

    def reset_credential(self, request: ChatRequest) -> None:
        """Clear `resolved_key`, and set `credential_id` from `request` for the next attempt, without I/O.

        If the provider requires a lookup, `credential_id` becomes `UNRESOLVED_CREDENTIAL_ID`.
        """
        self.resolved_key = None
        if self.provider.needs_credential_lookup(self.built_request):
            self.credential_id = UNRESOLVED_CREDENTIAL_ID
        else:
            self.credential_id = compute_credential_id(self._get_effective_request(request))

    def get_timeouts(self, request: ChatRequest) -> Timeouts:
        """Return the `timeouts` of `request` (as prepared by the provider) if set, or else `provider.timeouts`."""
        return self._get_effective_request(request).timeouts or self.provider.timeouts

    def plan_next_attempt(
        self, outcome: AttemptOutcome, error: ChatError | None, *, has_recovery: bool, is_in_batch: bool
    ) -> RetryAction:
        """Return the `RetryAction` that follows the attempt with `outcome`, and update this candidate accordingly.

        For `RETRY`, set `retry_at`. For any other action, set `is_exhausted`.

        `error` is `outcome.exception`, converted to a `ChatError`. `has_recovery` is whether the provider repaired the
        request. If `is_in_batch` is True, a 429 within the rate-limit timeout does not count against
        `RetryPolicy.attempts`.
        """
        facts = AttemptFacts(
            exception=outcome.exception,
            counted_attempt_count=self.attempt_count - self.uncounted_429_count - self.other_uncounted_attempt_count,
            is_empty_response=outcome.is_empty_response,
            has_recovery=has_recovery,
            is_uncounted_429=is_in_batch and isinstance(error, RateLimitError) and self._is_within_rate_limit_timeout(),
            uncounted_429_count=self.uncounted_429_count,
        )
        decision = decide_retry(facts, self.provider.retry)
        self.error = error
        self.has_pending_repair = has_recovery
        self.is_exhausted = decision.action is not RetryAction.RETRY
        if not self.is_exhausted:
            self.retry_at = time.monotonic() + decision.compute_delay(self.provider.retry)
            if facts.is_uncounted_429:
                self.uncounted_429_count += 1
        return decision.action

    def should_throttle_provider(self, error: RateLimitError) -> bool:
        """Update `isolated_429_count`, and return whether the 429 `error` should also delay other calls.

        The result is False if `error.retry_after` exceeds `RetryPolicy.max_retry_after`, if `error.should_retry` is
        False, or if the count has reached `_MAX_ISOLATED_429_COUNT` (3).
        """
        recovery_count = self.provider.limiter.get_adaptive_limiter(self.credential_id).recovery_count
        if recovery_count != self.last_recovery_count:
            self.isolated_429_count += 1
        self.last_recovery_count = recovery_count
        return (
            (error.retry_after or 0) <= self.provider.retry.max_retry_after
            and error.should_retry is not False
            and self.isolated_429_count < _MAX_ISOLATED_429_COUNT
        )

    def _get_effective_request(self, request: ChatRequest) -> ChatRequest:
        """Return `built_request.request`, or `request` if `built_request` is None."""
        return self.built_request.request if self.built_request else request

    def _is_within_rate_limit_timeout(self) -> bool:
        """Return whether the current series of 429 responses is within the rate-limit timeout.

        The timeout is `_RATE_LIMIT_TIMEOUT_FACTOR * RetryPolicy.max_retry_after` seconds, which is longer than any
        vendor's rate-limit period. It limits the `rejection_duration` of the adaptive rate limiter. After
        `_MIN_UNCOUNTED_429_COUNT` (8) uncounted 429s, it also limits the time since `first_429_at`, which the first
        invocation of this method sets.
        """
        now = time.monotonic()
        timeout = _RATE_LIMIT_TIMEOUT_FACTOR * self.provider.retry.max_retry_after
        self.first_429_at = min(self.first_429_at, now)
        if self.uncounted_429_count >= _MIN_UNCOUNTED_429_COUNT and now - self.first_429_at > timeout:
            return False
        return self.provider.limiter.get_adaptive_limiter(self.credential_id).rejection_duration <= timeout


type CredentialResolver = Callable[[Candidate], None]
"""A function that sets a candidate's `resolved_key` and `credential_id`. May block."""
