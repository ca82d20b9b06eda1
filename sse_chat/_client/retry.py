"""The attempt loop, which implements both retries and failover."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .._concurrency.app_scope import release_idle_connections
from .._concurrency.cancellation import NO_DEADLINE, CancellationToken, Deadline, build_deadline
from .._concurrency.log import log
from .._executor.callback import StreamCallback
from .._types.callback_errors import invoke_callback
from .._types.exceptions import BusyError, ChatError, RateLimitError
from .._types.request import ChatRequest
from .._types.results import NO_RESULT, Attempt, ChatResult
from .._types.secrets import clear_exception_locals, clear_traceback_locals
from .._types.usage import NO_USAGE, Usage
from .attempt import (
    AttemptContext,
    AttemptOutcome,
    BuiltRequest,
    Provider,
    Recovery,
    build_cancellation_error,
    coerce_chat_error,
)
from .candidate import Candidate
from .continuation import can_continue_response, merge_results
from .credential import ResolvedKey, compute_credential_id
from .error_references import clear_error_frames
from .final_error import build_all_failed_error, find_common_error
from .hedge import HedgedAttempt, HedgedRequest, HedgeFunction
from .lease import Lease
from .retry_decision import AttemptFacts, RetryAction, decide_retry
from .retry_strategies import NextStep, repeat_attempts
from .route import Route

_MIN_RESUME_SECONDS = 1.0
"""The minimum queue timeout of a retry after a 429, measured from the end of its backoff.

This applies even if the queue deadline has already expired.
"""


class _SuspendLoop(Exception):
    """The exception that tenacity's sleep function raises to exit the loop and release the worker to the executor."""


class _FinishedAttempt(NamedTuple):
    candidate: Candidate
    outcome: AttemptOutcome
    result: ChatResult
    """`outcome.result`, marked as partial if the attempt failed."""
    error: ChatError | None
    """`outcome.exception`, converted to a `ChatError`."""
    action: RetryAction
    duration: float
    hedged_attempt: HedgedAttempt | None


class _InterruptedResponse(NamedTuple):
    """A partial response that is being continued, and the error that interrupted it."""

    result: ChatResult
    error: ChatError


class BilledAttempt(NamedTuple):
    """The usage of one attempt, for `CallRecord.attempt_usages`."""

    provider: Provider
    response_model: str
    usage: Usage
    end_unix_time: float
    duration: float


class RetryLoop:
    """A loop that tries the candidates of `route` until one succeeds or all are exhausted."""

    def __init__(
        self,
        route: Route,
        request: ChatRequest,
        callback: StreamCallback | None,
        cancellation: CancellationToken,
        start_time: float,
        create_hedged_request: Callable[[HedgeFunction], HedgedRequest] | None,
        *,
        is_in_batch: bool,
        dropped_call_ids: tuple[str, ...],
    ) -> None:
        self._route = route
        self._request = request
        self._dropped_call_ids = dropped_call_ids
        self._callback = callback
        self._call_cancellation = cancellation
        self._start_time = start_time
        self._create_hedged_request = create_hedged_request
        # In a batch, the total timeout starts at the first attempt, and a 429 need not count as an attempt.
        self._is_in_batch = is_in_batch
        self._next_lease: Lease | None = None
        self._first_empty_response: tuple[Candidate, ChatResult] | None = None
        self._last_exception: BaseException | None = None
        self._had_output = False
        self._can_continue_response = False
        self._can_suspend = False
        self._interrupted_response: _InterruptedResponse | None = None
        self._retry_queue_deadline: Deadline | None = None  # applies to all retries after a 429
        self._result_attempt_index = 0  # the index in `history` of the attempt that produced `result`
        self.total_usage = NO_USAGE
        self.history: list[Attempt] = []
        self.billed_attempts: list[BilledAttempt] = []
        self.next_candidate: Candidate | None = None
        self.last_candidate = route.candidates[0]
        """The candidate that produced `result`."""
        self.result = NO_RESULT
        """The complete or partial result of the latest attempt."""

    def run_attempts(self, first_lease: Lease | None, *, can_suspend: bool) -> bool:
        """Run attempts, starting with `first_lease`, until one succeeds. Raise the final error if none succeeds.

        Args:
            first_lease: The lease for the first attempt, or None if no candidate is usable.
            can_suspend: Whether to return False instead of waiting for a backoff or a limit.

        Returns:
            True if `result` holds the response. False if the loop is suspended: call this method again at
            `next_candidate.retry_at`.
        """
        if first_lease is None:
            self._resolve_exhausted_route()
            return True
        self._next_lease = first_lease
        self.next_candidate = first_lease.candidate
        self._can_suspend = can_suspend
        try:
            last_step = repeat_attempts(self._run_iteration, self._wait_before_attempt)
        except _SuspendLoop:
            return False
        if not last_step.is_finished:
            self._resolve_exhausted_route()
        elif self._last_exception:
            raise self._last_exception
        return True

    def break_reference_cycles(self) -> None:
        """Break the cycles between the attempts' errors and this loop, after the call has finished."""
        self._last_exception = None
        for attempt in self.history:
            if attempt.error:
                clear_error_frames(attempt.error)
        for candidate in self._route.candidates:
            if candidate.resolved_key and candidate.resolved_key.error:
                clear_error_frames(candidate.resolved_key.error)
            candidate.error = None
            candidate.resolved_key = None
            candidate.built_request = None

    def compute_resume_deadline(self) -> Deadline:
        """Return the deadline by which the attempt at `next_candidate` must acquire a worker and a lease.

        In a batch, this is `NO_DEADLINE`.
        """
        assert self.next_candidate is not None
        if self._is_in_batch:
            return NO_DEADLINE
        retry_candidates = [
            candidate for candidate in self._route.candidates if candidate.attempt_count and not candidate.is_exhausted
        ]
        is_rate_limited = all(isinstance(candidate.error, RateLimitError) for candidate in retry_candidates)
        queue_timeout = self.next_candidate.get_timeouts(self._request).queue
        if not retry_candidates:
            deadline = build_deadline(time.monotonic(), queue_timeout, "queue")
        elif is_rate_limited and queue_timeout is not None:
            # While every request gets a 429, the limiter sends one probe at a time, so queued retries could wait until
            # Timeouts.total (default 3600 s). Cap their wait at max(Timeouts.queue, RetryPolicy.max_retry_after).
            backoff_end_time = max(candidate.retry_at for candidate in retry_candidates)
            if self._retry_queue_deadline is None:
                max_wait = max(queue_timeout, self.next_candidate.provider.retry.max_retry_after)
                self._retry_queue_deadline = build_deadline(backoff_end_time, max_wait, "queue")
            deadline = max(self._retry_queue_deadline, build_deadline(backoff_end_time, _MIN_RESUME_SECONDS, "queue"))
        else:
            deadline = NO_DEADLINE
        return min(deadline, self._compute_total_deadline(self.next_candidate))

    def _compute_total_deadline(self, candidate: Candidate) -> Deadline:
        return build_deadline(self._start_time, candidate.get_timeouts(self._request).total, "total")

    def resolve_credential(self, candidate: Candidate, cancellation: CancellationToken | None = None) -> None:
        """Look up the credential for the next attempt at `candidate`, and store it in `candidate.resolved_key`.

        An exception is stored there for that attempt to raise. `cancellation` aborts the lookup, and defaults to the
        token of the call.
        """
        try:
            self._look_up_credential(candidate, cancellation or self._call_cancellation)
        except Exception as error:
            candidate.resolved_key = ResolvedKey(error=error)

    @clear_traceback_locals
    def _look_up_credential(self, candidate: Candidate, cancellation: CancellationToken) -> None:
        provider = candidate.provider
        if candidate.built_request is None:
            is_streaming = self._callback is not None
            candidate.built_request = provider.prepare_and_build_request(self._request, is_streaming)
        timeouts = candidate.get_timeouts(self._request)
        start_time = time.monotonic() if self._should_restart_total_timeout else self._start_time
        key = provider.resolve_api_key(cancellation, timeouts, build_deadline(start_time, timeouts.total, "total"))
        candidate.resolved_key = ResolvedKey(key)
        candidate.credential_id = compute_credential_id(candidate.built_request.request, key)

    @property
    def _should_restart_total_timeout(self) -> bool:
        """Whether the call is in a batch and every attempt in `history` received an uncounted 429."""
        if not self._is_in_batch:
            return False
        return sum(candidate.uncounted_429_count for candidate in self._route.candidates) == len(self.history)

    def _run_iteration(self) -> NextStep:
        """Run one attempt with its hedges, set `next_candidate`, and return the `NextStep` for tenacity."""
        try:
            action = self._run_next_attempt()
        except BaseException as exception:  # from the wait for a lease, or from a hedge's buffered callbacks
            self._last_exception = exception
            action = decide_retry(AttemptFacts(exception=exception), self.last_candidate.provider.retry).action
        if action is RetryAction.FINISH or self._call_cancellation.reason:
            return NextStep(is_finished=True)
        if self._last_exception is None and not self._interrupted_response and not self._first_empty_response:
            self._first_empty_response = (self.last_candidate, self.result)  # returned if no later attempt succeeds
        self._select_next_candidate()
        if self.next_candidate is None:
            return NextStep(is_finished=False, delay=None)
        return NextStep(is_finished=False, delay=max(0.0, self.next_candidate.retry_at - time.monotonic()))

    def _run_next_attempt(self) -> RetryAction:
        """Run and record one attempt with its hedges, and return its `RetryAction`.

        If `_next_lease` is None, first block until a lease is available.
        """
        candidate = self.next_candidate
        lease = self._next_lease
        self._next_lease = None
        assert candidate is not None
        cancellation = self._call_cancellation.create_child()
        try:
            cancellation.set_deadline(NO_DEADLINE if lease else self.compute_resume_deadline())
            cancellation.enforce_deadline()
            if lease is None:
                lease = self._route.wait_for_lease(cancellation, self.resolve_credential)
            if cancellation.reason:  # tenacity starts the next attempt even if its sleep was interrupted
                raise build_cancellation_error(cancellation.reason, candidate.get_timeouts(self._request))
            if lease is None:
                assert candidate.error is not None
                raise candidate.error
            if self._should_restart_total_timeout:
                self._start_time = time.monotonic()
            if self._create_hedged_request and not self._interrupted_response:
                attempts = self._run_hedged_request(lease, cancellation)
            else:
                attempts = [self._run_leased_attempt(lease, cancellation)]
        finally:
            cancellation.mark_finished()
            if lease:
                lease.release_permits()
        self._record_attempts(attempts, lease.candidate)
        selected_attempt = attempts[-1]
        if selected_attempt.hedged_attempt and not self._call_cancellation.reason:
            # An attempt without output has not claimed the win, so its chunks are still buffered.
            invoke_callback(selected_attempt.hedged_attempt.claim_win)
        return selected_attempt.action

    def _wait_before_attempt(self, delay: float) -> None:
        """Call `_notify_retry`, and sleep for `delay` seconds.

        If `_can_suspend` is True and `_next_lease` is None, raise `_SuspendLoop` instead of sleeping, so that the call
        releases its worker during the wait.
        """
        self._notify_retry(float(delay))
        if self._next_lease is None and self._can_suspend:
            raise _SuspendLoop
        release_idle_connections()  # `on_retry` may have run a database query
        self._call_cancellation.sleep(delay)

    def _run_hedged_request(self, lease: Lease, cancellation: CancellationToken) -> list[_FinishedAttempt]:
        """Run a hedged request, whose primary attempt uses `lease` and the token `cancellation`.

        Returns the finished primary attempt and hedges in ascending priority. The last item provides the call's result.
        """
        assert self._create_hedged_request is not None
        hedges: list[_FinishedAttempt] = []
        hedged_request = self._create_hedged_request(partial(self._run_hedge, lease.candidate, hedges))
        try:
            primary = self._run_leased_attempt(
                lease, cancellation, hedged_request.start_primary_attempt(cancellation, self._callback)
            )
            lease.release_permits()
            exception = primary.outcome.exception
            if exception and not isinstance(exception, Exception):
                raise exception  # such as KeyboardInterrupt, which must not wait for a hedge
        except BaseException:
            self._call_cancellation.cancel()
            raise
        finally:
            hedged_request.wait_for_hedge(self._call_cancellation)
        # In ascending priority: failed attempts, successful attempts, the winner. The primary attempt wins a tie.
        attempts = sorted(
            [*hedges, primary],
            key=lambda attempt: (attempt.hedged_attempt is hedged_request.winner, attempt.error is None),
        )
        if hedged_request.winner:
            hedged_request.budget.record_winner(primary.candidate.provider, attempts[-1].candidate.provider)
        return attempts

    def _run_hedge(
        self, primary_candidate: Candidate, hedges: list[_FinishedAttempt], hedged_request: HedgedRequest
    ) -> bool:
        """Run an attempt of `hedged_request` at a candidate other than `primary_candidate`, and append it to `hedges`.

        Returns False if no such candidate has capacity.
        """
        cancellation = self._call_cancellation.create_child()
        lease = None
        try:
            with suppress(BusyError):  # the timer thread is already running, because it started this hedge
                cancellation.enforce_deadline()
            # Register the attempt before acquiring the lease, so that losing also cancels a credential lookup.
            hedged_attempt = hedged_request.add_attempt(cancellation, self._callback)
            resolve_credential = partial(self.resolve_credential, cancellation=cancellation)
            lease = self._route.try_acquire_hedge_lease(primary_candidate, resolve_credential)
            if lease:
                hedges.append(self._run_leased_attempt(lease, cancellation, hedged_attempt))
        finally:
            cancellation.mark_finished()
            if lease:
                lease.release_permits()
        return lease is not None

    def _run_leased_attempt(
        self, lease: Lease, cancellation: CancellationToken, hedged_attempt: HedgedAttempt | None = None
    ) -> _FinishedAttempt:
        """Run one attempt at `lease.candidate`, report its outcome to `lease` and the candidate, and return it.

        `cancellation` is the token of the attempt. `hedged_attempt` is the attempt's callback in a hedged request, and
        otherwise None. A hedge runs this method on another thread.
        """
        candidate = lease.candidate
        candidate.attempt_count += 1
        started_at = time.monotonic()
        cancellation.set_deadline(self._compute_total_deadline(candidate))
        try:
            outcome, recovery = self._call_provider(lease, cancellation, hedged_attempt)
        except BaseException as exception:  # no request was sent
            outcome = AttemptOutcome(exception=exception)
            recovery = None
        result = outcome.result
        error = None
        if outcome.exception:
            clear_exception_locals(outcome.exception)
            result = replace(result, provider=candidate.provider.name, is_partial=True)
            error = coerce_chat_error(outcome.exception).attach_result(result, candidate.attempt_count)
        lease.record_attempt_result(error, result.total_usage.total_tokens, self._request.timeouts)

        if recovery:
            candidate.built_request = recovery.built_request
        has_lost = hedged_attempt is not None and hedged_attempt.has_lost
        if has_lost or (recovery and not recovery.is_attempt_counted):
            candidate.other_uncounted_attempt_count += 1
        if has_lost:
            action = RetryAction.RETRY  # a losing candidate stays available, in case the winner fails
        else:
            action = candidate.plan_next_attempt(
                outcome, error, has_recovery=recovery is not None, is_in_batch=self._is_in_batch
            )
        candidate.reset_credential(self._request)
        duration = time.monotonic() - started_at
        return _FinishedAttempt(candidate, outcome, result, error, action, duration, hedged_attempt)

    def _call_provider(
        self, lease: Lease, cancellation: CancellationToken, hedged_attempt: HedgedAttempt | None
    ) -> tuple[AttemptOutcome, Recovery | None]:
        """Run one attempt at `lease.candidate`, and return its outcome and, after a failure, any `Recovery`.

        `cancellation` is the token of the attempt. `hedged_attempt`, if set, replaces the callback of a stream. An
        exception from the credential lookup or from building the request propagates.
        """
        candidate = lease.candidate
        if candidate.resolved_key and candidate.resolved_key.error:
            raise candidate.resolved_key.error
        previous_result = self._interrupted_response.result if self._interrupted_response else None
        callback = self._callback
        if callback is not None and hedged_attempt:
            callback = hedged_attempt
        context = AttemptContext(
            request=self._request,
            dropped_call_ids=self._dropped_call_ids,
            built_request=self._update_built_request(candidate, previous_result),
            callback=callback,
            cancellation=cancellation,
            call_cancellation=self._call_cancellation,
            call_start_time=self._start_time,
            on_response=lease.record_response,
            resolved_key=candidate.resolved_key,
            previous_result=previous_result,
            claim_win=hedged_attempt.claim_win if hedged_attempt else None,
        )
        outcome = candidate.provider.run_attempt(context)
        if outcome.exception is None:
            return outcome, None
        try:
            return outcome, candidate.provider.find_recovery(context, outcome)
        except BaseException as hook_exception:
            clear_exception_locals(outcome.exception)
            return replace(outcome, exception=hook_exception), None

    def _update_built_request(self, candidate: Candidate, previous_result: ChatResult | None) -> BuiltRequest:
        """Return `candidate.built_request`, after building it if it is None.

        If its `previous_text` differs from the content of `previous_result`, rebuild it with
        `provider.build_continuation`.
        """
        provider = candidate.provider
        if candidate.built_request is None:
            candidate.built_request = provider.prepare_and_build_request(self._request, self._callback is not None)
        previous_text = previous_result.content if previous_result else ""
        if candidate.built_request.previous_text != previous_text:
            candidate.built_request = provider.build_continuation(candidate.built_request, previous_result)
        return candidate.built_request

    def _record_attempts(self, attempts: list[_FinishedAttempt], primary_candidate: Candidate) -> None:
        """Append `attempts` to `history`, and set `result` from the last item of `attempts`.

        The attempt at `primary_candidate` is appended first. The other attempts are recorded as hedges.
        """
        selected_attempt = attempts[-1]
        for attempt in sorted(attempts, key=lambda attempt: attempt.candidate is not primary_candidate):
            self._append_to_history(attempt, is_hedge=attempt.candidate is not primary_candidate)
            if attempt is selected_attempt:
                self._result_attempt_index = len(self.history) - 1
        self.last_candidate = selected_attempt.candidate
        self._last_exception = selected_attempt.outcome.exception
        self._had_output = selected_attempt.outcome.had_output
        if self._interrupted_response:
            self.result = merge_results(self._interrupted_response.result, selected_attempt.result)
        else:
            self.result = selected_attempt.result
        if selected_attempt.error:
            self._can_continue_response = can_continue_response(
                self._request, selected_attempt.outcome, is_continuation=self._interrupted_response is not None
            )
            self._route.record_failure(self.last_candidate)

    def _append_to_history(self, attempt: _FinishedAttempt, *, is_hedge: bool) -> None:
        provider = attempt.candidate.provider
        usage = attempt.result.total_usage
        self.total_usage = self.total_usage + usage if self.history else usage
        self.billed_attempts.append(BilledAttempt(provider, attempt.result.model, usage, time.time(), attempt.duration))
        self.history.append(
            Attempt(
                number=len(self.history) + 1,
                provider=provider.name,
                model=provider.model,
                duration=attempt.duration,
                error=attempt.error,
                continues_at=len(self._interrupted_response.result.content) if self._interrupted_response else None,
                is_hedge=is_hedge,
            )
        )

    def _select_next_candidate(self) -> None:
        """Set `next_candidate` to the candidate for the next attempt, or to None if the loop must stop.

        A candidate that can be leased immediately is preferred.
        """
        if not (self._is_in_batch and self.last_candidate.uncounted_429_count):
            self._exhaust_expired_candidates()
        self._next_lease = self._route.try_acquire_lease(self.resolve_credential)
        self.next_candidate = self._next_lease.candidate if self._next_lease else self._route.find_next_candidate()
        if self.next_candidate and self._callback is not None and self._had_output:
            self._continue_or_restart_stream(self._callback)

    def _exhaust_expired_candidates(self) -> None:
        """Set `is_exhausted` on each candidate whose next attempt could not start before its total deadline."""
        for candidate in self._route.candidates:
            earliest_start_time = max(candidate.retry_at, time.monotonic())
            expires_at, _ = self._compute_total_deadline(candidate)
            if earliest_start_time >= expires_at:
                candidate.is_exhausted = True

    def _continue_or_restart_stream(self, callback: StreamCallback) -> None:
        """Prepare to continue a stream that failed after output, or restart it if `callback.on_restart` returns True.

        If neither is allowed, set `next_candidate` to None, which stops the loop.
        """
        # Stay on this worker: the callbacks may have started work that the terminal callback must finish.
        self._can_suspend = False
        error = self.last_candidate.error
        if self._can_continue_response and error:
            self._interrupted_response = _InterruptedResponse(self.result, error)
            self._had_output = False
        elif invoke_callback(callback.on_restart, self.result) is True:
            self.result = NO_RESULT
            self._had_output = False
            self._interrupted_response = None
        else:
            self.next_candidate = None

    def _notify_retry(self, delay: float) -> None:
        """Store `delay` in the history entry of the failed attempt, log the retry, and call `on_retry`."""
        attempt = replace(self.history[self._result_attempt_index], wait=delay)
        self.history[self._result_attempt_index] = attempt
        reason = attempt.error.summary if attempt.error else "empty response"
        next_provider_name = self.next_candidate.provider.name if self.next_candidate else None
        log.info("%s: %s; trying %s in %.2f s", attempt.provider, reason, next_provider_name, delay)
        if self._callback is not None:
            invoke_callback(self._callback.on_retry, attempt)

    def _resolve_exhausted_route(self) -> None:
        """Raise the call's final error, because no candidate remains to be tried.

        If `_first_empty_response` is set and no stream was interrupted, store that response in `result` instead.
        """
        # A stream that has delivered output fails with the error of that attempt. `chat` has delivered nothing.
        if self._last_exception and self._callback is not None and self._had_output:
            raise self._last_exception
        if self._interrupted_response:
            # No further text arrived, and the finish reason of an empty continuation does not complete the response.
            self.result = replace(self.result, finish_reason=None)
            raise self._interrupted_response.error
        if self._first_empty_response:
            self.last_candidate, self.result = self._first_empty_response
            return
        if self.last_candidate.breaker is None and self.last_candidate.error:  # a direct call
            raise self.last_candidate.error
        common_failure = find_common_error(self._route)
        if common_failure is None:
            raise build_all_failed_error(self._route)
        self.last_candidate, common_error = common_failure
        self.result = common_error.partial
        raise common_error
