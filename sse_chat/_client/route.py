"""Selection of the provider that a call tries next."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from .._concurrency.cancellation import CancellationToken
from .._concurrency.wait_queue import wait_for_capacity
from .._limits.limiter_state import Waiter
from .._types.request import ChatRequest
from .candidate import Candidate, CredentialResolver
from .lease import Lease


class Route:
    """The candidates of one call in order of preference, and the lease that the call currently holds.

    A direct call to a provider is a route with one candidate and no circuit breaker.

    Raises:
        ConfigError: `request` exceeds the token rate limit of every candidate.
    """

    def __init__(self, candidates: Sequence[Candidate], request: ChatRequest) -> None:
        self.candidates = candidates
        self.are_all_breakers_open = False
        """Whether no candidate's breaker was ready before the first attempt."""
        self._waiter = Waiter(request)
        self._request = request
        for candidate in candidates:
            candidate.reset_credential(request)
            size_error = candidate.provider.limiter.validate_request_size(self._waiter)
            if size_error:
                candidate.error = size_error
                candidate.is_exhausted = True
                if not self.has_remaining_candidates:
                    raise size_error
        self._current_lease: Lease | None = None
        self._is_lease_unconfirmed = False  # True from `reserve_permit` until `Lease.confirm_permits` is called

    @property
    def has_remaining_candidates(self) -> bool:
        """Whether any candidate is not exhausted. If True, the call may wait and then retry `try_acquire_lease`."""
        return any(not candidate.is_exhausted for candidate in self.candidates)

    def reserve_permit(self, wake: Callable[[], object]) -> bool:
        """Reserve a permit at the first candidate that has capacity and is not in backoff. Return True on success.

        Never blocks. If no permit is available, a limiter calls `wake` later, when capacity may have been released.
        """
        self._waiter.wake = wake
        for candidate in self._list_due_candidates():
            permit = candidate.provider.limiter.reserve_permit(self._waiter, candidate.credential_id)
            if permit:
                self._current_lease = Lease(candidate, permit)
                self._is_lease_unconfirmed = True
                self._leave_limiter_queues()
                return True
        return False

    def try_acquire_lease(self, resolve_credential: CredentialResolver) -> Lease | None:
        """Return a confirmed lease on the first candidate that is available immediately, or None.

        `resolve_credential` looks up the credential of a candidate.

        The candidate that `reserve_permit` selected is tried first.
        """
        due_candidates = self._list_due_candidates()
        reserved_lease = self._current_lease
        if self._is_lease_unconfirmed and reserved_lease:
            due_candidates.sort(key=lambda candidate: candidate is not reserved_lease.candidate)
        for candidate in due_candidates:
            lease = self._try_lease_candidate(candidate, resolve_credential)
            if lease:
                return lease
        self._release_current_lease()
        return None

    def try_acquire_hedge_lease(
        self, primary_candidate: Candidate, resolve_credential: CredentialResolver
    ) -> Lease | None:
        """Return a lease on an untried candidate other than `primary_candidate`, or None. The caller must release it.

        `resolve_credential` looks up the credential. A hedge never waits, and never takes capacity from a queued call.
        """
        for candidate in self.candidates:
            if candidate is primary_candidate or candidate.attempt_count or candidate.is_exhausted:
                continue
            if not candidate.is_breaker_ready:
                continue
            permit = candidate.provider.limiter.reserve_permit(Waiter(self._request), candidate.credential_id)
            if permit is None:
                continue
            lease = Lease(candidate, permit)
            with ExitStack() as cleanup:
                cleanup.callback(lease.release_permits)
                if lease.confirm_permits(resolve_credential, bypass_breaker=False):
                    cleanup.pop_all()
                    return lease
        return None

    def find_next_candidate(self) -> Candidate | None:
        """Return the candidate to wait for after `try_acquire_lease` returned None, or None if none is usable.

        This is a candidate that is only waiting for capacity, or else the one whose backoff ends first.
        """
        return min(self._list_usable_candidates(), key=lambda candidate: candidate.retry_at, default=None)

    def wait_for_lease(self, cancellation: CancellationToken, resolve_credential: CredentialResolver) -> Lease | None:
        """Block until a candidate has capacity or `cancellation` is triggered, retaining the call's queue position.

        `resolve_credential` looks up the credential of a candidate.

        Returns:
            A confirmed lease, or None if `cancellation` was triggered or every candidate is exhausted.
            A candidate becomes exhausted during the wait if its shared limit raises an error.
        """
        try_finish_waiting = partial(self._try_finish_waiting, cancellation.wakeup.set, resolve_credential)
        try:
            if wait_for_capacity(try_finish_waiting, cancellation) and self.has_remaining_candidates:
                return self._current_lease
            return None
        finally:
            self._leave_limiter_queues()

    def _try_finish_waiting(self, wake: Callable[[], object], resolve_credential: CredentialResolver) -> bool:
        """Try to acquire `_current_lease`. Return True if that succeeded, or if every candidate is exhausted."""
        if self.reserve_permit(wake) and self.try_acquire_lease(resolve_credential):
            return True
        return not self.has_remaining_candidates

    def record_failure(self, failed_candidate: Candidate) -> None:
        """Set `is_exhausted` on each candidate whose breaker is still open, if `are_all_breakers_open` is True.

        Those providers are limited to one attempt in total, because more would only add to their load.
        `failed_candidate` is the candidate whose attempt has just failed. If its `has_pending_repair` is True, no
        candidate is changed, so that the repaired request is still sent.
        """
        if self.are_all_breakers_open and not failed_candidate.has_pending_repair:
            for candidate in self.candidates:
                if candidate.breaker is not None and candidate.breaker.is_open:
                    candidate.is_exhausted = True

    def get_queue_key(self) -> tuple[object, ...]:
        """Return `(provider, credential_id)` for each remaining candidate. Equal keys denote the same limits."""
        remaining_candidates = self._list_remaining_candidates()
        return tuple([(candidate.provider, candidate.credential_id) for candidate in remaining_candidates])

    def release_resources(self) -> None:
        """Release `_current_lease`, and remove `_waiter` from the limiter and rate-limit queues of every candidate."""
        self._release_current_lease()
        for candidate in self.candidates:
            rate_limit = candidate.provider.limiter.rate_limit
            if rate_limit:
                rate_limit.leave_queue(self._waiter.queued_at)

    def _list_remaining_candidates(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.is_exhausted]

    def _list_due_candidates(self) -> list[Candidate]:
        """Return the usable candidates that are not in backoff.

        Candidates with `has_pending_repair` are sorted first, followed by those without an attempt.
        """
        usable_candidates = self._list_usable_candidates()
        if not any(candidate.attempt_count for candidate in usable_candidates):
            return usable_candidates
        now = time.monotonic()
        due_candidates = [candidate for candidate in usable_candidates if candidate.retry_at <= now]
        due_candidates.sort(key=lambda candidate: (not candidate.has_pending_repair, candidate.attempt_count > 0))
        return due_candidates

    def _list_usable_candidates(self) -> list[Candidate]:
        """Return the remaining candidates that no breaker excludes, and update `are_all_breakers_open`."""
        remaining_candidates = self._list_remaining_candidates()
        if self.candidates[0].breaker is None:  # a direct call
            return remaining_candidates
        ready_candidates = [
            candidate for candidate in remaining_candidates if candidate.attempt_count or candidate.is_breaker_ready
        ]
        if not any(candidate.attempt_count for candidate in self.candidates):
            self.are_all_breakers_open = not ready_candidates
        if not self.are_all_breakers_open:
            return ready_candidates
        # The call might still succeed, so do not reject it. Start with the provider whose cooldown started first.
        return sorted(remaining_candidates, key=_get_cooldown_start_time)

    def _try_lease_candidate(self, candidate: Candidate, resolve_credential: CredentialResolver) -> Lease | None:
        lease = self._current_lease
        if not (lease and self._is_lease_unconfirmed and lease.candidate is candidate):
            permit = candidate.provider.limiter.reserve_permit(self._waiter, candidate.credential_id)
            if permit is None:
                return None
            if lease:
                lease.release_permits()
            lease = Lease(candidate, permit)
            self._current_lease = lease
        self._is_lease_unconfirmed = False
        # A call may use its remaining retries even if its own failure has opened the breaker.
        bypass_breaker = self.are_all_breakers_open or candidate.attempt_count > 0
        if lease.confirm_permits(resolve_credential, bypass_breaker=bypass_breaker):
            return lease
        lease.release_permits()
        return None

    def _release_current_lease(self) -> None:
        self._leave_limiter_queues()
        self._is_lease_unconfirmed = False
        if self._current_lease:
            self._current_lease.release_permits()

    def _leave_limiter_queues(self) -> None:
        if self._waiter.wake:
            self._waiter.wake = None
            for candidate in self.candidates:
                candidate.provider.limiter.remove_waiter(self._waiter)


def _get_cooldown_start_time(candidate: Candidate) -> float:
    return candidate.breaker.cooldown_started_at if candidate.breaker else 0
