"""The `Call` subclass for providers and routers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._concurrency.cancellation import CANCEL, CancellationToken
from .._concurrency.log import call_and_log_errors
from .._executor.callback import StreamCallback, get_overridden_method
from .._executor.executor import StreamAsyncExecutor
from .._framing.lenient_json import coerce_str
from .._protocols.history_trimming import DroppedHistory
from .._protocols.message_helpers import without_unset
from .._types.call_record import AttemptUsage, Observer
from .._types.callback_errors import invoke_callback
from .._types.exceptions import ChatError
from .._types.request import ChatRequest
from .._types.results import ChatResult
from .call import Call
from .error_references import detach_attempt_error
from .hedge import HedgeBudget, HedgedRequest
from .retry import RetryLoop
from .route import Route

type HedgeConfig = tuple[HedgeBudget, StreamAsyncExecutor]
"""A router's hedge budget, and the executor that runs its hedges."""

_RECORDED_PARAMETER_NAMES = ("temperature", "top_p", "top_k", "max_tokens")
"""The request options that are copied to `CallRecord.parameters`."""


class ModelCall(Call):
    """A call that runs a `RetryLoop` over the candidates of a `Route`."""

    def __init__(
        self,
        route: Route,
        request: ChatRequest,
        dropped_history: DroppedHistory,
        callback: StreamCallback | None,
        observers: Sequence[Observer],
        cancellation: CancellationToken,
        hedge_config: HedgeConfig | None = None,
    ) -> None:
        super().__init__(request, route.candidates[0].get_timeouts(request), callback, observers, cancellation)
        self.queue_key = route.get_queue_key()
        self._route = route
        create_hedged_request = partial(HedgedRequest, *hedge_config, self.completion) if hedge_config else None
        self._retry_loop = RetryLoop(
            route,
            request,
            callback,
            cancellation,
            self._start_time,
            create_hedged_request,
            is_in_batch=self._batch is not None,
            dropped_call_ids=dropped_history.call_ids,
        )
        self._dropped_message_count = dropped_history.message_count
        self._delivered_tool_call_count = 0
        self._on_message = get_overridden_method(callback, "on_message")  # None once it has been called

    def reserve_capacity(self, wake: Callable[[], object]) -> bool:
        return self._route.reserve_permit(wake)

    def _execute_call(self) -> bool:
        lease = self._route.try_acquire_lease(self._retry_loop.resolve_credential)
        if lease is None and self._route.has_remaining_candidates:
            self._update_queue_key(is_retry=bool(self._retry_loop.history))
            return False
        self._record_start_time()
        is_on_worker = self.completion.thread_id is not None
        if not self._retry_loop.run_attempts(lease, can_suspend=is_on_worker):
            assert self._retry_loop.next_candidate is not None
            queue_deadline = self._retry_loop.compute_resume_deadline()
            self.not_before = self._retry_loop.next_candidate.retry_at
            self.queue_deadline = queue_deadline
            self._update_queue_key(is_retry=True)
            return False
        if self._callback is not None:
            self._deliver_final_output(self._callback)
        return True

    def _update_queue_key(self, *, is_retry: bool) -> None:
        """Recompute `queue_key` from `_route`, including any credential that was just looked up.

        If `is_retry` is True, the key is prefixed with `RetryLoop`, so that retries and first attempts wait in separate
        executor queues.
        """
        queue_key = self._route.get_queue_key()
        self.queue_key = (RetryLoop, *queue_key) if is_retry else queue_key

    def _deliver_final_output(self, callback: StreamCallback) -> None:
        """Pass the generated files, the message and the tool calls of a successful response to `callback`."""
        result = self._retry_loop.result
        for file in result.files:
            if self.cancellation.reason != CANCEL:
                invoke_callback(callback.on_file, file)
        if self.cancellation.reason != CANCEL:
            self._deliver_message(result)
        for tool_call in result.tool_calls:
            if self.cancellation.reason != CANCEL:
                self._delivered_tool_call_count += 1
                invoke_callback(callback.on_tool_call, tool_call)

    def _deliver_message(self, result: ChatResult) -> None:
        """Pass `result.message` to `on_message`, unless it was already called or a failed call has no text."""
        on_message = self._on_message
        self._on_message = None
        if on_message is not None and (result.content or not result.is_partial):
            invoke_callback(on_message, result.message)

    def _run_terminal_callback(
        self, callback: StreamCallback, result: ChatResult, error: ChatError | None, is_awaited: bool
    ) -> None:
        if self._on_message is not None:
            call_and_log_errors("on_message", self._deliver_message, result)
        super()._run_terminal_callback(callback, result, error, is_awaited)

    def _release_resources(self) -> None:
        self._route.release_resources()

    def _build_result(self, queue_duration: float, total_duration: float, *, has_failed: bool) -> ChatResult:
        retry_loop = self._retry_loop
        result = retry_loop.result
        provider = retry_loop.last_candidate.provider
        if has_failed and len(result.tool_calls) > self._delivered_tool_call_count:
            # An undelivered tool call never gets a result, and vendors reject every history that contains such a call.
            delivered_tool_calls = result.tool_calls[: self._delivered_tool_call_count]
            result = replace(result, tool_calls=delivered_tool_calls, finish_reason=None)
        attempts = tuple([detach_attempt_error(attempt, has_call_failed=has_failed) for attempt in retry_loop.history])
        return replace(
            result,
            provider=provider.name,
            model=result.model or provider.model,
            stats=replace(
                result.stats,
                queued=queue_duration,
                total=total_duration,
                attempts=attempts,
                dropped_message_count=self._dropped_message_count,
            ),
            total_usage=retry_loop.total_usage,
        )

    def _clear_request_references(self) -> None:
        super()._clear_request_references()
        self._retry_loop.break_reference_cycles()
        del self._retry_loop, self._route

    def _list_observers(self) -> list[Observer]:
        """Return the observers of the client and of each provider that was tried."""
        observers = [*self._observers]
        for candidate in self._route.candidates:
            if candidate.attempt_count or candidate is self._retry_loop.last_candidate:
                observers += [observer for observer in candidate.provider.observers if observer not in observers]
        return observers

    def _build_attempt_usages(self) -> tuple[AttemptUsage, ...]:
        return tuple(
            AttemptUsage(
                provider=attempt.provider.name,
                vendor=attempt.provider.vendor,
                requested_model=attempt.provider.model,
                model=attempt.response_model or attempt.provider.model,
                server_address=attempt.provider.server[0],
                server_port=attempt.provider.server[1],
                usage=attempt.usage,
                ended_at=attempt.end_unix_time,
                duration=attempt.duration,
            )
            for attempt in self._retry_loop.billed_attempts
            if attempt.usage.total_tokens
        )

    def _get_record_fields(self, result: ChatResult) -> dict[str, Any]:
        provider = self._retry_loop.last_candidate.provider
        server_address, server_port = provider.server
        parameters = {name: getattr(self._request, name) for name in _RECORDED_PARAMETER_NAMES}
        return {
            "provider": provider.name,
            "vendor": provider.vendor,
            "requested_model": provider.model,
            "usage": result.usage,
            "total_usage": result.total_usage,
            "attempt_usages": self._build_attempt_usages(),
            "response_id": coerce_str(result.extra.get("id")) or None,
            "server_address": server_address,
            "server_port": server_port,
            "parameters": without_unset(**parameters),
        }
