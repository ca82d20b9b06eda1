"""The lifecycle that model calls and workflow calls share, from admission to the single terminal callback."""

import contextvars
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._concurrency.app_scope import AppScope, release_idle_connections, retain_request
from .._concurrency.cancellation import CANCEL, NO_DEADLINE, CancellationToken, build_deadline
from .._concurrency.log import call_and_log_errors, log
from .._concurrency.read_batch import current_read_batch
from .._concurrency.selector_loop import is_selector_enabled
from .._concurrency.wait_queue import wait_for_capacity
from .._executor.callback import StreamCallback, get_overridden_method
from .._executor.handle import CancellationHandle, Completion
from .._executor.stream import StreamBuffer
from .._types.call_record import CallRecord, CallStatus, Observer, is_tracer
from .._types.exceptions import CallbackError, ChatError, NetworkError, StreamCancelled
from .._types.request import ChatRequest
from .._types.results import NO_RESULT, ChatResult
from .._types.settings import Timeouts
from .attempt import build_cancellation_error, coerce_chat_error
from .batch import current_batch
from .call_group import current_call_group
from .error_references import clear_error_frames, clear_workflow_frames


class Call(ABC):
    """One call to a model or to a workflow.

    `chat` runs a call on the caller's thread, with no callback. A streaming call is a `Job` for the executor.
    """

    queue_key: object = ()
    """The executor's queue key. Calls with equal keys wait for the same limits."""
    not_before = 0.0
    """The end of the current backoff, on the monotonic clock."""
    use_selector = True

    def __init__(
        self,
        request: ChatRequest,
        timeouts: Timeouts,
        callback: StreamCallback | None,
        observers: Sequence[Observer],
        cancellation: CancellationToken,
    ) -> None:
        self.cancellation = cancellation
        self.completion = Completion()
        self.handle = CancellationHandle(cancellation, self.completion)
        self.handles: tuple[object, ...] = (self.handle,)
        """The handles of this call and of the enclosing workflows."""
        self.tenant = request.tenant
        self._request = request
        self._timeouts = timeouts
        self._callback = callback
        self._observers = observers
        self._context = contextvars.copy_context()
        self._start_time = time.monotonic()
        self._start_unix_time = time.time()
        self._queue_duration: float | None = None
        self._final_status: CallStatus = "failed"
        self._total_deadline = build_deadline(self._start_time, timeouts.total, "total")
        self.queue_deadline = min(build_deadline(self._start_time, timeouts.queue, "queue"), self._total_deadline)
        self._batch = current_batch.get()
        if self._batch:
            self.queue_deadline = NO_DEADLINE
            self._batch.calls.add_token(cancellation)
        call_group = current_call_group.get()
        self._parent_call_group = call_group if call_group and call_group.is_open else None
        if self._parent_call_group:
            self.handles += self._parent_call_group.handles
            self._parent_call_group.calls.add_token(cancellation)

    @abstractmethod
    def reserve_capacity(self, wake: Callable[[], object]) -> bool:
        """Reserve capacity under a provider's limits, and return whether that succeeded. Never blocks.

        If no capacity is available, the limiter calls `wake` later, when capacity may have been released.
        """

    @abstractmethod
    def _execute_call(self) -> bool:
        """Run the call. Return True if it succeeded, or False if it must first wait for a limit or a backoff."""

    @abstractmethod
    def _release_resources(self) -> None:
        """Release the permits and queue entries that the call still holds."""

    @abstractmethod
    def _build_result(self, queue_duration: float, total_duration: float, *, has_failed: bool) -> ChatResult:
        """Build the final result, or the partial result if `has_failed`.

        `queue_duration` and `total_duration`, in seconds, are stored in its `stats`.
        """

    @abstractmethod
    def _get_record_fields(self, result: ChatResult) -> dict[str, Any]:
        """Return the subclass-specific `CallRecord` fields for `result`."""

    def _list_observers(self) -> list[Observer]:
        return [*self._observers]

    @property
    def is_finishing(self) -> bool:
        """Whether `completion.outcome` is set. The terminal callback may still be running."""
        return self.completion.outcome is not None

    def run_job(self) -> CallStatus | None:
        """Run the call on a worker. Return its final status, or None if it must wait for a limit or a backoff."""
        return self._context.run(self._run_on_worker, None)

    def finish_unstarted_call(self, error: ChatError | None) -> CallStatus:
        """Finish a queued call with `error`, and return its final status.

        If `error` is None, the call ends with the `StreamCancelled` or `DeadlineError` for `cancellation.reason`.
        """
        if error is None:
            error = build_cancellation_error(self.cancellation.reason or CANCEL, self._timeouts)
        self._context.run(self._run_on_worker, error)
        return self._final_status

    def run_done_callbacks(self) -> None:
        """Run the functions that were passed to `add_done_callback`, in the caller's context."""
        self._context.run(self._run_done_callbacks_in_scope)

    def _run_done_callbacks_in_scope(self) -> None:
        self.completion.thread_id = threading.get_ident()
        with AppScope() as scope:
            scope.error = self.completion.run_done_callbacks()
        self.completion.thread_id = None

    def retain_web_request(self) -> None:
        """Snapshot the caller's Flask or Django request, which this call may outlive."""
        try:
            retain_request(self._context)
        except BaseException:
            self.release_rejected_call()
            raise

    def release_rejected_call(self) -> None:
        """Release the resources of a call that was never admitted, and remove the call from its workflow and batch.

        No terminal callback runs.
        """
        self.cancellation.mark_finished()
        self._release_resources()
        self._detach_from_parents(NO_RESULT)

    def _detach_from_parents(self, result: ChatResult) -> None:
        """Remove this call from its enclosing workflow and batch, and record the usage of `result` in the workflow."""
        if self._parent_call_group:
            self._parent_call_group.record_finished_call(self.cancellation, result)
        if self._batch:
            self._batch.calls.discard(self.cancellation)

    def disable_buffer_limit(self) -> None:
        """Disable backpressure if `_callback` is a `StreamBuffer`, so that an unread stream can finish."""
        if isinstance(self._callback, StreamBuffer):
            self._callback.disable_buffer_limit()

    def run_in_current_thread(self) -> ChatResult:
        """Run the call to completion, including any wait for a limit, and return its result or raise its error."""
        return self.finish_in_current_thread(self.execute_in_current_thread())

    def execute_in_current_thread(self) -> ChatError | None:
        """Wait for capacity and execute the call. Return None on success, or the `ChatError` on failure.

        The caller must pass the return value to `finish_in_current_thread`.
        """
        cancellation = self.cancellation
        try:
            release_idle_connections()
            if wait_for_capacity(self._try_execute_with_capacity, cancellation):
                return None
            return build_cancellation_error(cancellation.reason or CANCEL, self._timeouts)
        except ChatError as error:
            return error
        except BaseException as cause:
            # Re-raise the original exception: on the caller's thread, it may come from a signal handler.
            if not isinstance(cause, Exception):  # such as KeyboardInterrupt or gevent.Timeout
                cancellation.cancel()
            self._finish_call(coerce_chat_error(cause))
            raise

    def _try_execute_with_capacity(self) -> bool:
        """Execute the call and return True, or set `queue_deadline` and return False if the call must wait."""
        if self.reserve_capacity(self.cancellation.wakeup.set) and self._try_execute():
            return True
        self.cancellation.set_deadline(self.queue_deadline)
        return False

    def finish_in_current_thread(self, error: ChatError | None) -> ChatResult:
        """Finish the call with `error` (None on success), and return its result or raise its final error.

        This releases the call's resources and notifies its observers.
        """
        outcome = self._finish_call(error)
        if isinstance(outcome, ChatError):
            raise outcome
        return outcome

    def run_as_workflow_step(self) -> None:
        """Run a streaming call on the current thread, as a workflow step. The outcome is stored in `handle`."""
        try:
            with suppress(ChatError):
                self.run_in_current_thread()
        finally:
            self.completion.mark_done()

    def _run_on_worker(self, error: ChatError | None) -> CallStatus | None:
        """Run the call, or finish it with `error` if that is set. Return the final status, or None if it must wait.

        Every exception is caught, because no caller would receive it and the executor slot must still be freed.
        """
        self.completion.thread_id = threading.get_ident()
        is_selector_enabled.set(self.use_selector)
        current_read_batch.set(None)  # the context may have been copied inside a callback of another call
        try:
            with AppScope() as scope:
                try:
                    if error is None and not self._try_execute():
                        return None
                except BaseException as cause:
                    error = coerce_chat_error(cause)
                    scope.error = error.__cause__ if isinstance(error, CallbackError) else None
                self._finish_call(error, scope)
        except BaseException as cause:
            self.completion.outcome = self.completion.outcome or coerce_chat_error(cause)
            log.exception("Unexpected exception while finishing a call")
        finally:
            self.completion.thread_id = None
        return self._final_status

    def _try_execute(self) -> bool:
        """Clear the queue deadline, and return the result of `_execute_call`.

        Raises `StreamCancelled` or `DeadlineError` if `cancellation.reason` is set.
        """
        cancellation = self.cancellation
        cancellation.detach_interrupt()
        cancellation.set_deadline(NO_DEADLINE)
        reason = cancellation.reason
        if reason:
            raise build_cancellation_error(reason, self._timeouts)
        return self._execute_call()

    def _record_start_time(self) -> None:
        """Set `_queue_duration` to the seconds since `_start_time`, unless it is already set."""
        if self._queue_duration is None:
            self._queue_duration = time.monotonic() - self._start_time

    def _finish_call(self, error: ChatError | None, scope: AppScope | None = None) -> ChatResult | ChatError:
        """Set `completion.outcome`, run the terminal callback and the observers, and return the outcome.

        The outcome is `StreamCancelled` if the call was cancelled. Otherwise it is `error`, or the `ChatResult` if
        `error` is None. An exception from the terminal callback is stored in `scope.error`, unless that is already set.
        """
        is_cancelled = self.cancellation.mark_finished()
        self._release_resources()
        result = self._build_final_result(is_cancelled=is_cancelled, has_failed=is_cancelled or error is not None)
        self._detach_from_parents(result)
        if is_cancelled and not isinstance(error, StreamCancelled):
            superseded_error = error
            error = build_cancellation_error(CANCEL, self._timeouts)
            error.__cause__ = superseded_error
        if is_cancelled:
            self._final_status = "cancelled"
        elif error:
            self._final_status = "failed"
        else:
            self._final_status = "completed"
        outcome = error.attach_result(result) if error else result
        self.completion.outcome = outcome
        is_awaited = bool(self.completion.waiting_thread_ids)
        log.debug("%s: %s after %.3f s", result.provider, self._final_status, result.stats.total)
        if self._callback is not None:
            callback_error = call_and_log_errors(
                "a terminal callback", self._run_terminal_callback, self._callback, result, error, is_awaited
            )
            if scope:
                scope.error = scope.error or callback_error
        self._notify_observers(result, error)
        if error:
            clear_workflow_frames(error, self._request)
            clear_error_frames(error)
        self._clear_request_references()
        return outcome

    def _build_final_result(self, *, is_cancelled: bool, has_failed: bool) -> ChatResult:
        total_duration = time.monotonic() - self._start_time
        queue_duration = total_duration if self._queue_duration is None else self._queue_duration
        result = self._build_result(queue_duration, total_duration, has_failed=has_failed)
        if has_failed:
            return replace(result, is_partial=True, is_shutdown=is_cancelled and self.cancellation.is_shutdown)
        return result

    def _clear_request_references(self) -> None:
        """Delete `_request`, since the traceback of an error may retain this call in a reference cycle."""
        del self._request

    def _run_terminal_callback(
        self, callback: StreamCallback, result: ChatResult, error: ChatError | None, is_awaited: bool
    ) -> None:
        """Pass `result` or `error` to the terminal method of `callback` that corresponds to `_final_status`.

        That is `on_cancel(result)`, `on_complete(result)` or `on_error(error)`. If `callback` does not override
        `on_error`, `error` is logged instead, unless `is_awaited` is True, which means that a thread is waiting in
        `handle.result()`.
        """
        if self._final_status == "cancelled":
            callback.on_cancel(result)
        elif error is None:
            callback.on_complete(result)
        elif get_overridden_method(callback, "on_error") is not None:
            callback.on_error(error)
        elif not is_awaited:
            # Log only text that this library generated, because a vendor's error message may quote the prompt.
            description = f"{error.summary}: {error}" if isinstance(error, NetworkError) else error.summary
            cause = error.__cause__ if isinstance(error, CallbackError) else None
            log.error("%s: a stream failed and has no on_error: %s", result.provider, description, exc_info=cause)

    def _notify_observers(self, result: ChatResult, error: ChatError | None) -> None:
        """Pass a `CallRecord` built from `result` and `error` to each observer.

        A call without a tracer uses the tracers of its workflow.
        """
        observers = self._list_observers()
        if self._parent_call_group and not any(map(is_tracer, observers)):
            observers += self._parent_call_group.tracers
        if not observers:
            return
        record = CallRecord(
            ending=self._final_status,
            model=result.model,
            streamed=self._callback is not None,
            tenant=self.tenant,
            metadata=self._request.metadata or {},
            started_at=self._start_unix_time,
            finish_reason=result.finish_reason,
            request_id=result.request_id,
            error_type=type(error).__name__ if self._final_status == "failed" else None,
            stats=replace(result.stats, last_event=None),
            **self._get_record_fields(result),
        )
        for observer in observers:
            call_and_log_errors("an observer", observer, record)
