"""The callback interface through which a consumer receives a stream."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from .._types.exceptions import ChatError, ConfigError
from .._types.output import GeneratedFile, ToolArgumentsDelta, ToolCall, ToolOutput
from .._types.results import Attempt, ChatResult
from .._types.validation import is_method_overridden


class StreamCallback:
    """The base class for consumers of `stream_chat`. Override the methods for the events that you need.

    The methods of one call run in order and one at a time, on a thread of the executor, with a copy of the caller's
    `contextvars`. No lock is held, so a method may cancel calls, close the client, or start other calls.

    Exactly one terminal callback runs (`on_complete`, `on_error` or `on_cancel`), and no method runs after it. An
    exception from a terminal callback is logged. An exception from any other method ends the call with
    `CallbackError`.

    Attributes:
        blocks: Whether `on_content`, `on_thinking`, `on_tool_arguments` or `on_chunk` may block, for example on I/O, a
            lock or a full queue. Defaults to True. If a subclass sets it to False, those four methods may run on the
            selector thread, which uses much less CPU. Many streams share that thread, so a method that does block
            there delays all of them.
    """

    blocks: ClassVar[bool] = True

    def on_content(self, text: str) -> None:
        """Process the delta `text` of the response's content.

        Args:
            text: The content generated since the previous delta. Never empty, but it may be only whitespace.
        """

    def on_thinking(self, text: str) -> None:
        """Process the delta `text` of the model's reasoning.

        Args:
            text: The reasoning generated since the previous delta. Never empty, but it may be only whitespace.
        """

    def on_tool_arguments(self, delta: ToolArgumentsDelta) -> None:
        """Process `delta`, a fragment of the arguments of a tool call that the model is still generating.

        Args:
            delta: The fragment. Some vendors send none, so only `on_tool_call` has reliable arguments.
        """

    def on_file(self, file: GeneratedFile) -> None:
        """Process `file`, which the model generated. Runs once per file, after a successful response.

        Args:
            file: The media type and the URL of the file.
        """

    def on_message(self, message: dict[str, Any]) -> None:
        """Process `message`, a new message for the history, as soon as it is final. Store it here to survive a crash.

        A message with tool calls is delivered before any of them runs. If this method raises, no further tool runs.
        After a failure or a cancellation, the partial text is delivered before the terminal callback.

        Args:
            message: A copy of the next item of `ChatResult.messages`.
        """

    def on_approval_request(self, call: ToolCall) -> None:
        """Process `call`, a tool call that a workflow will not run until the `approvals` option approves it.

        Args:
            call: The tool call, which will be in `ChatResult.pending_approvals`.
        """

    def on_tool_call(self, call: ToolCall) -> None:
        """Process `call`, a tool call that the model requested. Runs once per tool call, after a successful response.

        Args:
            call: The tool call, with its complete arguments.
        """

    def on_tool_result(self, call: ToolCall, output: ToolOutput) -> None:
        """Process the `output` of a tool, after a workflow has run the tool for `call`.

        Args:
            call: The tool call that was run.
            output: The text that is sent to the model as the tool's result.
        """

    def on_data(self, name: str, data: Any) -> None:
        """Process the `name` and `data` that a workflow has passed to `Run.send`.

        Args:
            name: The name that the workflow gave the data.
            data: The value that the workflow sent.
        """

    def on_chunk(self, payload: dict[str, Any]) -> None:
        """Process the raw JSON `payload` from the vendor, after its deltas have been delivered.

        Error payloads are not passed to this method; they are reported through `on_error`. Overriding this method
        about doubles the CPU time per token.

        Args:
            payload: The parsed payload, unmodified.
        """

    def on_retry(self, attempt: Attempt) -> None:
        """Process the failed `attempt`, which will be followed by a retry or a failover.

        Args:
            attempt: The record of the failed attempt.
        """

    def on_restart(self, partial: ChatResult) -> bool:
        """Return whether to restart a stream that failed after it had delivered the output `partial`.

        A new attempt delivers its response from the beginning, so discard the earlier output before returning True.

        Args:
            partial: The output that was delivered before the failure.

        Returns:
            True to allow a new attempt. The default implementation returns False.
        """
        return False

    def on_complete(self, result: ChatResult) -> None:
        """Process the `result` of a successful call. This is a terminal callback.

        Args:
            result: The final result. Check `result.is_whole`, since a successful response can be incomplete.
        """

    def on_error(self, error: ChatError) -> None:
        """Process the `error` of a failed call. This is a terminal callback.

        If this method is not overridden and no thread is waiting in `CancellationHandle.result`, the error is logged.

        Args:
            error: The error that ended the call. `error.partial` has the output that was received before it.
        """

    def on_cancel(self, partial: ChatResult) -> None:
        """Process the `partial` result of a cancelled call. This is a terminal callback.

        Args:
            partial: The output that was received before the cancellation.
        """


type Callback = StreamCallback | Callable[[str], object] | None


def coerce_callback(callback: Callback) -> StreamCallback:
    """Return `callback` as a `StreamCallback`. A plain function becomes `on_content`, and None ignores all events.

    Raises:
        ConfigError: `callback` has another type, or its `on_content` is a coroutine function.
    """
    if callback is None:
        return StreamCallback()
    if isinstance(callback, StreamCallback):
        stream_callback = callback
    elif callable(callback) and not isinstance(callback, type):
        stream_callback = StreamCallback()
        stream_callback.on_content = callback  # type: ignore[method-assign,assignment]
    else:
        raise ConfigError(f"callback must be a StreamCallback instance or a function, not {callback!r:.60}")
    if inspect.iscoroutinefunction(stream_callback.on_content):
        raise ConfigError("callback must be synchronous, because it is never awaited; use def, not async def")
    return stream_callback


def get_overridden_method(callback: StreamCallback | None, name: str) -> Callable[[Any], object] | None:
    """Return the method `name` of `callback`, or None if `callback` is None or does not override that method."""
    if callback is None or not is_method_overridden(callback, StreamCallback, name):
        return None
    method: Callable[[Any], object] = getattr(callback, name)
    return method


class ForwardingCallback(StreamCallback):
    """A base class for callbacks that wrap another callback, `consumer`.

    The consumer's bound methods that are named in `forwarded_methods` become attributes of the wrapper, so forwarding
    them adds no function call.
    """

    def __init__(self, consumer: StreamCallback | None, forwarded_methods: Iterable[str]) -> None:
        instance_attributes = vars(self)
        instance_attributes["blocks"] = consumer is not None and consumer.blocks
        for name in forwarded_methods:
            if method := get_overridden_method(consumer, name):
                instance_attributes[name] = method
