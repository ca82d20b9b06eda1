"""The stream callback that writes the output of a hub's call to an event log."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from orjson import dumps

from .._concurrency.log import log
from .._concurrency.read_batch import run_after_read
from .._concurrency.timers import Timer, timer_service
from .._executor.callback import StreamCallback
from .._executor.handle import CancellationHandle
from .._types.exceptions import CallbackError, ChatError, ProtocolError, StreamCancelled
from .._types.output import (
    ApprovalRequestEvent,
    DataEvent,
    FileEvent,
    GeneratedFile,
    Json,
    ThinkingEvent,
    ToolArgumentsDelta,
    ToolCall,
    ToolCallEvent,
    ToolOutput,
    ToolResultEvent,
)
from .._types.results import Attempt, ChatResult
from ._event_log import EventLog
from ._events import Event, decode_event, encode_event, encode_output_event, encode_terminal_event

type EndCallback = Callable[[ChatResult, ChatError | None], object]
type MessageCallback = Callable[[Json], object]

_ARGUMENT_BUDGET_DIVISOR = 8
"""Streamed tool arguments may use `max_bytes` divided by this value, on top of `max_bytes`. The rest is dropped."""
_TERMINAL_EVENT_RESERVE_BYTES = 1024
"""The bytes of `citations` and `finish_reason` that a terminal event may contain beyond `max_bytes`."""


def build_cancelled_error(reason: Literal["stop", "unwatched", "shutdown"]) -> StreamCancelled:
    error = StreamCancelled("the call was cancelled")
    error.reason = reason
    return error


@dataclass(frozen=True, slots=True)
class ProducerHooks:
    """The optional additions to a `Producer`.

    Attributes:
        start_event: An event that precedes the first event of the call.
        on_create: Called with the producer before the call starts.
        on_message: Called with each new history message.
        on_end: Called with the result and the error, before the terminal event is appended.
        on_retry: Called with each failed attempt that another attempt follows.
    """

    start_event: bytes | None = None
    on_create: Callable[[Producer], object] | None = None
    on_message: MessageCallback | None = None
    on_end: EndCallback | None = None
    on_retry: Callable[[Attempt], object] | None = None


class Producer(StreamCallback):
    """The callback of one hub stream, which appends each event to `log` and limits their total size to `max_bytes`.

    When the call ends, it calls the application's `on_end`, appends the terminal event, and calls `on_finished`.
    """

    blocks = False

    def __init__(self, hooks: ProducerHooks, max_bytes: int, on_finished: Callable[[], object]) -> None:
        self.log = EventLog(is_original=True)
        if hooks.on_message is not None:
            vars(self)["on_message"] = hooks.on_message
        if hooks.on_retry is not None:
            vars(self)["on_retry"] = hooks.on_retry
        # Appended with the first event, because a store discards the log of a rejected call only if it is empty.
        self._start_event = hooks.start_event
        self._free_argument_bytes = max_bytes // _ARGUMENT_BUDGET_DIVISOR
        self._on_end: EndCallback | None = hooks.on_end
        self._on_finished: Callable[[], object] | None = on_finished
        self._max_bytes = max_bytes
        self._total_bytes = 0  # includes rejected events, so every event after the first rejected one is rejected too
        self._rejected_content_length = 0
        self._handle: CancellationHandle | None = None
        self._is_flush_scheduled = False
        self._has_ended = False
        self._stop_error: ChatError | None = None
        self._grace_timer: Timer | None = None

    def start_grace_timer(self, grace: float) -> None:
        """Start a timer that cancels the call once `log` has had no watcher for `grace` seconds.

        Raises BusyError if the timer thread cannot be started.
        """

        def stop_call_if_unwatched(now: float) -> float | None:
            remaining_seconds = grace - self.log.get_unwatched_seconds()
            if remaining_seconds > 0:
                return now + remaining_seconds
            self.stop_call(build_cancelled_error("unwatched"))
            return None

        self._grace_timer = timer_service.get().call_at(time.monotonic() + grace, stop_call_if_unwatched)

    def cancel_grace_timer(self) -> None:
        if self._grace_timer:
            self._grace_timer.cancel()

    def attach_handle(self, handle: CancellationHandle) -> None:
        """Store `handle` so that `stop_call` can cancel the call, unless the call has already ended.

        If `stop_call` was already called, `handle` is cancelled immediately.
        """
        self._handle = handle
        if self._stop_error:
            handle.cancel()
        if self._has_ended:
            self._handle = None

    def stop_call(self, error: ChatError | None) -> bool:
        """Cancel the call with `error`, and return whether the call was running. Never blocks.

        If this method is called more than once, the first `error` is the final status of the stream. An `error` of None
        means a cancellation with the reason "stop".
        """
        if self._has_ended:
            return False
        self._stop_error = self._stop_error or error or build_cancelled_error("stop")
        handle = self._handle
        if handle:
            return handle.cancel()
        return not self._has_ended

    def list_events(self, start_index: int) -> list[Event]:
        """Return the decoded events so far, from `start_index`. Any thread may call this method."""
        return [decode_event(event) for event in self.log.events[start_index:]]

    def append_metadata(self, metadata: Json) -> None:
        """Append an event that replaces the UI message's `metadata`. Only `on_end` may call this method."""
        self._append_start_event()
        self.log.events.append(encode_event(("metadata", metadata)))

    def append_retry(self, report: Json) -> None:
        """Append an event that announces a retry with `report`. Only `on_retry` may call this method."""
        self._append_event(encode_event(("retry", report)))

    def on_content(self, text: str) -> None:
        if not self._append_event(encode_output_event(text)):
            self._rejected_content_length += len(text)

    def on_thinking(self, text: str) -> None:
        self._append_event(encode_output_event(ThinkingEvent(text)))

    def on_tool_arguments(self, delta: ToolArgumentsDelta) -> None:
        if self._free_argument_bytes > 0:
            event = encode_output_event(delta)
            self._free_argument_bytes -= len(event)
            if self._free_argument_bytes > 0:
                self._total_bytes -= len(event)
                self._append_event(event)

    def on_file(self, file: GeneratedFile) -> None:
        self._append_event(encode_output_event(FileEvent(file.media_type, file.url)))

    def on_approval_request(self, call: ToolCall) -> None:
        self._append_event(encode_output_event(ApprovalRequestEvent(call)))

    def on_tool_call(self, call: ToolCall) -> None:
        self._append_event(encode_output_event(ToolCallEvent(call)))

    def on_tool_result(self, call: ToolCall, output: ToolOutput) -> None:
        self._append_event(encode_output_event(ToolResultEvent(call, output)))

    def on_data(self, name: str, data: Any) -> None:
        self._append_event(encode_output_event(DataEvent(name, data)))

    def on_complete(self, result: ChatResult) -> None:
        self._finish_stream(result, None)

    def on_error(self, error: ChatError) -> None:
        self._finish_stream(error.partial, error)

    def on_cancel(self, partial: ChatResult) -> None:
        error = self._stop_error or build_cancelled_error("shutdown" if partial.is_shutdown else "stop")
        self._finish_stream(partial, error.attach_result(partial))

    def _append_event(self, event: bytes) -> bool:
        """Store `event` and return True, or stop the call and return False if the log would exceed `max_bytes`."""
        self._total_bytes += len(event)
        if self._total_bytes > self._max_bytes:
            self.stop_call(self._build_size_error())
            return False
        if self._start_event:
            self._append_start_event()
        # Subscribers are notified once per socket read instead of once per token, so `log.extend` is not used.
        self.log.events.append(event)
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            run_after_read(self._flush_events)
        return True

    def _append_start_event(self) -> None:
        if self._start_event:
            self.log.events.append(self._start_event)
            self._start_event = None

    def _flush_events(self) -> None:
        self._is_flush_scheduled = False
        self.log.notify_subscribers()

    def _build_size_error(self) -> ProtocolError:
        return ProtocolError(f"The stream exceeds the hub's max_stream_bytes ({self._max_bytes})")

    def _enforce_size_limit(self, result: ChatResult, error: ChatError | None) -> tuple[ChatResult, ChatError | None]:
        """Return `result` and `error`, unchanged if the stream is within `max_bytes`.

        Otherwise, return `result` truncated to the stored content, and a ProtocolError if `error` is None.

        The call itself may have succeeded, because it can end before `attach_handle` provides the handle to cancel.
        """
        free_bytes = self._max_bytes - self._total_bytes
        terminal_event_bytes = len(dumps((result.citations, result.finish_reason)))
        if terminal_event_bytes > max(free_bytes, _TERMINAL_EVENT_RESERVE_BYTES):
            result = replace(result, citations=())
        elif free_bytes >= 0:
            return result, error
        stored_content = result.content[: len(result.content) - self._rejected_content_length]
        result = replace(result, content=stored_content, is_partial=True)
        return result, (error or self._build_size_error()).attach_result(result)

    def _finish_stream(self, result: ChatResult, error: ChatError | None) -> None:
        """Call `on_end` with `result` and `error`, and then append the terminal event.

        This order lets the application save `result` before a browser receives the terminal event.
        """
        self._has_ended = True
        result, error = self._enforce_size_limit(result, error)
        # The store references this object during the retention period. Clear the attributes that would keep the
        # request or the result in memory.
        on_end = self._on_end
        self._on_end = None
        vars(self).pop("on_message", None)
        vars(self).pop("on_retry", None)
        self._handle = None
        self._stop_error = None
        has_failed = error is not None and not isinstance(error, StreamCancelled)
        try:
            if on_end is not None:
                on_end(result, error)
            elif error and has_failed:
                log.error("%s: a hub stream failed and has no on_end callback: %s", result.provider, error.summary)
        except BaseException:
            if not has_failed:
                error = CallbackError()
            raise
        finally:
            self._append_terminal_event(result, error)

    def _append_terminal_event(self, result: ChatResult, error: ChatError | None) -> None:
        """Append the terminal event for `result` and `error` to `log`, and then call `on_finished`.

        `on_finished` is called even if encoding or appending the event raises an exception.
        """
        on_finished = self._on_finished
        self._on_finished = None
        try:
            self._append_start_event()
            self.log.extend([encode_terminal_event(result, error)])
        finally:
            if on_finished:
                on_finished()
