"""The iterator interface to a stream, and the bounded buffer that it reads."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

from .._concurrency.app_scope import release_idle_connections
from .._concurrency.auto_reset_event import AutoResetEvent
from .._concurrency.cancellation import CancellationToken
from .._concurrency.read_batch import WaitForCapacity, run_after_read
from .._framing.lenient_json import serialize_json
from .._types.exceptions import ChatError, StreamCancelled
from .._types.output import (
    ApprovalRequestEvent,
    ContentEvent,
    DataEvent,
    FileEvent,
    GeneratedFile,
    StreamEvent,
    ThinkingEvent,
    ToolArgumentsDelta,
    ToolCall,
    ToolCallEvent,
    ToolOutput,
    ToolResultEvent,
)
from .._types.results import ChatResult
from .._types.size_limits import DELTA_OVERHEAD_BYTES
from .callback import StreamCallback
from .partial_json import PartialJson
lazy from .handle import CancellationHandle

_BUFFER_CAPACITY_BYTES = 192 * 1024
"""The buffer size at which backpressure starts. The read that exceeds it is still buffered, adding up to 64 KiB."""

type StreamItem = (
    str
    | ThinkingEvent
    | ToolArgumentsDelta
    | ToolCallEvent
    | ToolResultEvent
    | ApprovalRequestEvent
    | FileEvent
    | DataEvent
)
"""An item in a `StreamBuffer`. Content is a plain string, since an event object would double the cost per token."""


class StreamBuffer(StreamCallback):
    """A bounded queue between the thread that reads the response (the reader) and a single consumer.

    The reader appends to `items`, and the consumer pops from it. No lock is needed: each side first registers its
    wakeup, then checks `items` again, and only then waits.
    """

    blocks = False

    def __init__(self) -> None:
        self.items: deque[StreamItem] = deque()
        self.terminal_outcome: tuple[ChatResult, ChatError | None] | None = None
        """The final or partial result and the error, if any. None until the call has ended."""
        self._is_bounded = True
        self.change_event = AutoResetEvent()
        """The event that a blocked `ChatStream` iterator waits on."""
        self.on_change: Callable[[], object] = self.change_event.set
        """The function that notifies the consumer of new items or of `terminal_outcome`. Must not block."""
        self._wake_reader: Callable[[], object] | None = None
        self._is_flush_scheduled = False
        self._free_bytes = _BUFFER_CAPACITY_BYTES

    def on_content(self, text: str) -> None:
        # `_append_item` is inlined here, because this method runs for every token.
        self.items.append(text)
        self._free_bytes -= len(text) + DELTA_OVERHEAD_BYTES
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            run_after_read(self._flush_items)

    def on_thinking(self, text: str) -> None:
        self._append_item(ThinkingEvent(text), text)

    def on_tool_arguments(self, delta: ToolArgumentsDelta) -> None:
        self._append_item(delta, delta.text)

    def on_file(self, file: GeneratedFile) -> None:
        self._append_item(FileEvent(file.media_type, file.url), file.url)

    def on_approval_request(self, call: ToolCall) -> None:
        self._append_item(ApprovalRequestEvent(call), call.arguments)

    def on_tool_call(self, call: ToolCall) -> None:
        self._append_item(ToolCallEvent(call), call.arguments)

    def on_tool_result(self, call: ToolCall, output: ToolOutput) -> None:
        self._append_item(ToolResultEvent(call, output), output)

    def on_data(self, name: str, data: Any) -> None:
        self._append_item(DataEvent(name, data), serialize_json(data))

    def on_complete(self, result: ChatResult) -> None:
        self._set_terminal_outcome(result, None)

    def on_error(self, error: ChatError) -> None:
        self._set_terminal_outcome(error.partial, error)

    def on_cancel(self, partial: ChatResult) -> None:
        self._set_terminal_outcome(partial, StreamCancelled("the call was cancelled"))

    def disable_buffer_limit(self) -> None:
        """Disable backpressure, and wake the reader.

        Call this method before waiting for the call, since the waiting thread may be the consumer.
        """
        self._is_bounded = False
        self.resume_reader()

    def resume_reader(self) -> None:
        """Wake the reader if backpressure has paused it. The consumer calls this after emptying `items`."""
        if wake_reader := self._wake_reader:
            wake_reader()

    def _append_item(self, item: StreamItem, text: str) -> None:
        """Append `item` to `items`, and subtract its size from `_free_bytes`.

        The size is `len(text) + DELTA_OVERHEAD_BYTES`, where `text` is the text or JSON that `item` contains.
        """
        self.items.append(item)
        self._free_bytes -= len(text) + DELTA_OVERHEAD_BYTES
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            run_after_read(self._flush_items)

    def _set_terminal_outcome(self, result: ChatResult, error: ChatError | None) -> None:
        self.terminal_outcome = (result, error)
        self.on_change()

    def _flush_items(self) -> WaitForCapacity | None:
        """Notify the consumer through `on_change`. Return `_wait_for_capacity` if the buffer is full, or else None."""
        self._is_flush_scheduled = False
        self.on_change()
        if not self.items:
            self._free_bytes = _BUFFER_CAPACITY_BYTES
        return self._wait_for_capacity if self._free_bytes < 0 else None

    def _wait_for_capacity(self, cancellation: CancellationToken) -> None:
        """Block the reader until the buffer is empty, the limit is disabled, or `cancellation` is triggered."""
        self._wake_reader = cancellation.wakeup.set
        while self.items and self._is_bounded and not cancellation.reason:
            cancellation.wakeup.wait()
        self._wake_reader = None
        self._free_bytes = _BUFFER_CAPACITY_BYTES


class ChatStream[T = Any]:
    """An iterator over the content deltas of a streaming call, as returned by a client's `stream` method.

    The call has already been submitted to the executor, and runs whether or not the stream is iterated. Iterate from
    one thread only; each step blocks until a delta arrives. `events()` and `partials()` are alternative iterators that
    consume the same buffer.

    If the call fails, iteration raises its `ChatError` after yielding the text that was received before the failure.
    The buffer holds about 256 KiB. When it is full, reading pauses for this stream only.

    The call is cancelled when a `with` block on the stream exits, and when the stream is garbage-collected. Those
    cases and `cancel()` end the iteration without an exception. After any other cancellation, such as an executor
    shutdown, iteration raises `StreamCancelled`.

    Attributes:
        handle: The `CancellationHandle` of the call.
    """

    def __init__(self, start_call: Callable[[StreamCallback], CancellationHandle[T]]) -> None:
        self.is_stopped = True  # so that `__del__` does nothing if `start_call` raises
        self.outlives_view = False
        """Whether `RelayMiddleware` relays the stream after the view returns, so that `__exit__` must not cancel it."""
        self.buffer = StreamBuffer()
        """The buffered items. A relay reads them directly instead of iterating."""
        self.handle = start_call(self.buffer)
        self.is_stopped = False

    def __iter__(self) -> Iterator[str]:
        """Yield each content delta, and skip all other events."""
        items = self.buffer.items  # cached in a local, because the inner loop runs for every token
        while self._wait_for_item():
            while items and not self.is_stopped:
                item = items.popleft()
                if type(item) is str:
                    yield item

    def __next__(self) -> str:
        """Block until the next content delta arrives, and return it."""
        return next(iter(self))

    def events(self) -> Iterator[StreamEvent]:
        """Iterate over all output as typed events, blocking until each event arrives.

        Yields:
            A `ContentEvent` or a `ThinkingEvent` for each delta, a `ToolCallEvent` for each tool call, and a
            `FileEvent` for each generated file. A workflow also produces `ToolResultEvent`, `ApprovalRequestEvent` and
            `DataEvent`.

        Raises:
            ChatError: The call failed, or was cancelled other than through this stream (`StreamCancelled`).
        """
        items = self.buffer.items
        while self._wait_for_item():
            while items and not self.is_stopped:
                item = items.popleft()
                if isinstance(item, str):
                    yield ContentEvent(item)
                elif not isinstance(item, ToolArgumentsDelta):
                    yield item

    def partials(self) -> Iterator[Any]:
        """Iterate over the values of a JSON response as it grows, blocking until each value is available.

        Requires the `sse-chat[pydantic]` extra. For the first 2 KB of text, a value is yielded for each delta that
        changes it. After that, the text is parsed less often, so that the total cost remains linear in its length.

        Yields:
            The value of the text received so far, as new, unvalidated dicts, lists and scalars. The last value is
            the complete one, equal to `result().json()`.

        Raises:
            ConfigError: pydantic is not installed.
            ChatError: The call failed, or `ChatResult.json` raised because the response has no valid JSON value.
        """
        items = self.buffer.items
        partial_json = PartialJson()
        while self._wait_for_item():
            item = items.popleft()
            if type(item) is str and partial_json.add_delta(item):
                yield from partial_json.parse_value()
            elif isinstance(item, ToolResultEvent):
                partial_json = PartialJson()  # text that precedes a tool call is not part of the final response
            if (
                partial_json.has_unparsed_deltas
                and not items
                and self._wait_while_empty(partial_json.next_idle_parse_time)
            ):
                yield from partial_json.parse_value()
        if not self.is_stopped:
            yield from partial_json.parse_final_result(self.handle.result())

    def result(self, timeout: float | None = None) -> ChatResult[T]:
        """Block until the call is done or `timeout` expires, and return the call's result.

        This method removes the buffer's size limit, so it can be called without iterating. Text that has not been
        read yet can still be iterated afterwards.

        Args:
            timeout: The maximum time to wait, in seconds. Defaults to None, for no limit.

        Returns:
            The result of the call, if the call succeeded.

        Raises:
            StreamCancelled: The call was cancelled.
            ChatError: The call failed.
            TimeoutError: `timeout` expired first. The call keeps running.
        """
        self.buffer.disable_buffer_limit()
        return self.handle.result(timeout)

    def cancel(self) -> bool:
        """Cancel the call, and end the iteration without an exception. Never blocks; any thread may call this method.

        Returns:
            True if the call ends, or has already ended, as cancelled. False if it had already succeeded or failed.
        """
        self.is_stopped = True
        is_cancelled = self.handle.cancel()
        self.buffer.change_event.set()
        return is_cancelled

    def close(self) -> None:
        """Cancel the call, as `cancel()` does. WSGI servers and `contextlib.closing` call this method."""
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self.outlives_view:
            self.cancel()

    def __del__(self) -> None:
        if not self.is_stopped:
            self.cancel()

    def _wait_while_empty(self, deadline: float) -> bool:
        """Block until an item arrives, the stream ends, or `time.monotonic()` reaches `deadline`.

        Returns:
            True if the buffer is still empty and the stream has not been stopped.
        """
        buffer = self.buffer
        while not (buffer.items or buffer.terminal_outcome or self.is_stopped):
            remaining_time = deadline - time.monotonic()
            if remaining_time <= 0:
                break
            buffer.resume_reader()
            release_idle_connections()
            buffer.change_event.wait(remaining_time)
        return not (buffer.items or self.is_stopped)

    def _wait_for_item(self) -> bool:
        """Block until an item is buffered and return True, or return False at the end of the stream.

        Raises:
            ChatError: The buffer is empty and the call failed, or was cancelled other than by `cancel()`.
        """
        buffer = self.buffer
        while not (buffer.items or buffer.terminal_outcome or self.is_stopped):
            buffer.resume_reader()
            release_idle_connections()
            buffer.change_event.wait()
        if not buffer.items and not self.is_stopped:
            self.handle.result()
        return bool(buffer.items) and not self.is_stopped
