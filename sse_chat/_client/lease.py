"""The permits that one attempt holds, and the reporting of its outcome to the limiter and the circuit breaker."""

from collections.abc import Mapping

from .._concurrency.log import log
from .._limits.limiter import Permit
from .._types.exceptions import ChatError, RateLimitError
from .._types.settings import Timeouts
from .breaker import BreakerPermit
from .candidate import Candidate, CredentialResolver
from .error_policy import get_error_policy, is_caused_by_call_timeout, is_caused_by_credential


class Lease:
    """The limiter permit and the circuit-breaker permit that one attempt holds until `release_permits()`."""

    def __init__(self, candidate: Candidate, limiter_permit: Permit) -> None:
        self.candidate = candidate
        self._limiter_permit: Permit | None = limiter_permit
        self._breaker_permit: BreakerPermit | None = None

    def confirm_permits(self, resolve_credential: CredentialResolver, *, bypass_breaker: bool) -> bool:
        """Look up the credential with `resolve_credential`, and acquire the shared limits and a breaker permit.

        May block. If `bypass_breaker` is True, the breaker grants a permit even if it is not ready.

        Returns:
            Whether the attempt may start.
        """
        candidate = self.candidate
        if self._limiter_permit and candidate.needs_credential_lookup:
            resolve_credential(candidate)
            if candidate.resolved_key and candidate.resolved_key.error:
                return True  # the attempt raises the lookup error, and sends no request
            if not self._limiter_permit.assign_credential(candidate.credential_id):
                return False
        try:
            if not (self._limiter_permit and self._limiter_permit.acquire_shared_capacity()):
                return False
        except ChatError as error:
            candidate.error = error
            candidate.is_exhausted = True
            return False
        if candidate.breaker is None:
            return True
        self._breaker_permit = candidate.breaker.try_acquire_permit(
            force=bypass_breaker, credential_id=candidate.credential_id
        )
        return self._breaker_permit is not None

    def record_response(self, status_code: int, headers: Mapping[str, str]) -> None:
        if self._limiter_permit:
            self._limiter_permit.record_response(status_code, headers)

    def record_attempt_result(self, error: ChatError | None, used_tokens: int, call_timeouts: Timeouts | None) -> None:
        """Report `used_tokens` and `error` (None on success) to the limiter, and `error` to the circuit breaker.

        The expiry of a timeout in `call_timeouts` that is shorter than the provider's timeout is not a breaker failure.
        """
        candidate = self.candidate
        breaker = candidate.breaker
        breaker_permit = self._breaker_permit
        self._breaker_permit = None
        cooldown_seconds = error.retry_after if isinstance(error, RateLimitError) else None
        if self._limiter_permit:
            self._limiter_permit.record_usage(used_tokens)
            if isinstance(error, RateLimitError) and candidate.should_throttle_provider(error):
                self._limiter_permit.record_rate_limit_response(error.retry_after or 0, candidate.provider.retry)
                cooldown_seconds = error.retry_after or candidate.provider.retry.backoff
        if breaker is None or breaker_permit is None:
            return
        if error is None:
            breaker.record_success(breaker_permit)
        elif self._is_provider_failure(error, call_timeouts):
            breaker.last_error_summary = error.summary
            has_opened = breaker.record_failure(breaker_permit, should_count=not candidate.is_failure_counted)
            if has_opened:
                log.warning("%s: circuit breaker opened after %s", candidate.provider.name, error.summary)
            candidate.is_failure_counted = True
        else:
            if cooldown_seconds:
                breaker.last_error_summary = error.summary
            breaker.release_permit(breaker_permit, cooldown_seconds=cooldown_seconds)

    def _is_provider_failure(self, error: ChatError, call_timeouts: Timeouts | None) -> bool:
        """Return whether `error` counts against the breaker.

        All calls share the breaker, so an error caused by a per-call credential or by `call_timeouts` is exempt.
        """
        if self.candidate.credential_id is not None and is_caused_by_credential(error):
            return False
        if is_caused_by_call_timeout(error, call_timeouts, self.candidate.provider.timeouts):
            return False
        return get_error_policy(error).is_provider_failure

    def release_permits(self) -> None:
        """Release `_breaker_permit` and `_limiter_permit`. Idempotent."""
        limiter_permit = self._limiter_permit
        breaker_permit = self._breaker_permit
        # Clear both attributes before any call, so that no permit can be released twice.
        self._limiter_permit = None
        self._breaker_permit = None
        if breaker_permit and self.candidate.breaker:
            self.candidate.breaker.release_permit(breaker_permit)
        if limiter_permit:
            limiter_permit.release_capacity()
