"""The output of a workflow call, and the callback that streams one step into that output."""

import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from .._client.call import Call
from .._client.client import StepCallback
from .._executor.callback import ForwardingCallback, StreamCallback, get_overridden_method
from .._types.callback_errors import invoke_callback
from .._types.exceptions import CallbackError, ChatError
from .._types.output import Json, ToolCall
from .._types.results import ChatResult
from .callback_serializer import CallbackSerializer
from .transcript import Transcript

_FORWARDED_METHOD_NAMES = (
    *("on_content", "on_thinking", "on_tool_arguments", "on_chunk", "on_file", "on_retry"),
    *("on_tool_result", "on_approval_request", "on_data"),
)


class WorkflowOutput:
    """The consumer of one workflow call, and the transcript of the output that was delivered to it.

    Attributes:
        consumer: The callback of the call, or None for `chat`.
        transcript: The output that has been emitted.
        is_streaming: Whether the outermost workflow has a consumer.
        lock: Held while a step or `Run.write` adds to the transcript, so that threads cannot interleave their text.
            `Run.send` does not need it. Nested workflows share it.
        serializer: Runs the consumer's callbacks one at a time. Nested workflows share it.
        is_closed: Whether the workflow function has returned or raised.
    """

    def __init__(self, consumer: StreamCallback | None) -> None:
        self.consumer = consumer
        self.transcript: Transcript
        self.is_streaming: bool
        self.lock: threading.RLock
        self.serializer: CallbackSerializer
        self._parent: WorkflowOutput | None = None
        if isinstance(consumer, WorkflowStepCallback):
            parent_output = consumer.attach_nested_workflow()
            self._parent = parent_output
            self.transcript = Transcript(parent_output.transcript)
            self.is_streaming = parent_output.is_streaming
            self.lock = parent_output.lock
            self.serializer = parent_output.serializer
        else:
            has_on_message = get_overridden_method(consumer, "on_message") is not None
            self.transcript = Transcript(None, self._deliver_message if has_on_message else None)
            self.is_streaming = consumer is not None
            self.lock = threading.RLock()
            self.serializer = CallbackSerializer()
        self._consumer_error: CallbackError | None = None
        self._has_on_message_failed = False
        self.is_closed = False

    @property
    def consumer_error(self) -> CallbackError | None:
        """The first error that one of the consumer's callbacks raised, here or in an enclosing workflow."""
        return self._consumer_error or (self._parent.consumer_error if self._parent else None)

    def _deliver_message(self, message: Json) -> None:
        with suppress(CallbackError):  # the error is recorded in `consumer_error`, which stops the workflow
            self.serializer.run_callback(self._call_on_message, message)

    def _call_on_message(self, message: Json) -> None:
        """Pass `message` to `on_message` unless that method has raised, even if another callback has raised.

        The stored history must include the result of a tool that was running when the other callback raised.
        """
        if self.consumer is None or self.is_closed or self._has_on_message_failed:
            return
        try:
            invoke_callback(self.consumer.on_message, message)
        except CallbackError as error:
            self._has_on_message_failed = True
            self.record_consumer_error(error)

    def notify_consumer(self, method_name: str, *arguments: object) -> None:
        """Call the consumer's method `method_name` with `arguments`.

        If the method raises, store a CallbackError in `consumer_error`, and raise it.
        """
        self.serializer.run_callback(self._call_consumer, method_name, arguments)

    def post_to_consumer(self, method_name: str, *arguments: object) -> None:
        """Call the consumer's method `method_name` with `arguments`, or queue the call if a callback is running.

        Unlike `notify_consumer`, this does not wait for a callback on another thread unless the queue is full.
        """
        self.serializer.post_callback(partial(self._call_consumer, method_name, arguments))

    def _call_consumer(self, method_name: str, arguments: tuple[object, ...]) -> None:
        try:
            if self.consumer is not None and not (self.is_closed or self.consumer_error):
                invoke_callback(getattr(self.consumer, method_name), *arguments)
        except CallbackError as error:
            self.record_consumer_error(error)
            raise

    def record_consumer_error(self, error: ChatError) -> None:
        """Store `error` in `consumer_error` if it is the first error that came from a consumer's callback."""
        if isinstance(error, CallbackError) and error.is_from_callback and self._consumer_error is None:
            self._consumer_error = error

    def close_output(self, *, runs_tools: bool) -> None:
        """Wait until any running step and the queued callbacks have finished, and then set `is_closed` to True.

        First complete the transcript. `runs_tools` is whether its calls without a result will never get one. No
        consumer callback is called afterwards.
        """
        with self.lock, suppress(CallbackError):  # the error is recorded in `consumer_error`
            try:
                self.transcript.add_fallback_results()
                if runs_tools:
                    self.transcript.discard_unstarted_tool_calls()
                self.transcript.finish_delivery()
                self.serializer.run_callback(self._mark_closed)
            finally:
                self._mark_closed()

    def _mark_closed(self) -> None:
        self.is_closed = True


class WorkflowStepCallback(ForwardingCallback, StepCallback):
    """The callback that streams one step, a call made with `Run.answer`, into a workflow's output."""

    def __init__(self, output: WorkflowOutput, runs_tools: bool) -> None:
        super().__init__(output.consumer, _FORWARDED_METHOD_NAMES)
        attributes = vars(self)
        for name in attributes.keys() & _FORWARDED_METHOD_NAMES:
            attributes[name] = partial(output.serializer.run_callback, attributes[name])
        self._output = output
        self._runs_tools = runs_tools
        self._is_nested_workflow = False

    def attach_nested_workflow(self) -> WorkflowOutput:
        """Mark the step as a nested workflow, and return the output of the parent workflow.

        A nested workflow acquires `lock` and appends to the parent transcript itself, so this callback does neither.
        """
        self._is_nested_workflow = True
        return self._output

    def run_step(self, call: Call) -> None:
        lock: AbstractContextManager[object] = nullcontext() if self._is_nested_workflow else self._output.lock
        with lock:
            if self._output.is_closed:
                call.cancellation.cancel()
            call.run_as_workflow_step()

    def on_tool_call(self, call: ToolCall) -> None:
        consumer = self._output.consumer
        if consumer is None:
            return
        if self._runs_tools:
            call = replace(call, runs_on_server=True)
        self._output.serializer.run_callback(consumer.on_tool_call, call)

    def on_restart(self, partial: ChatResult) -> bool:
        """Return whether the step may restart its response, which discards the partial result `partial`.

        A consumer discards all of its text on a restart, so its `on_restart` is called only if no earlier step has
        produced output.
        """
        output = self._output
        if not output.is_streaming or output.consumer is None:
            return True
        if output.transcript.has_output:
            return False
        return output.serializer.run_callback(output.consumer.on_restart, partial)

    def on_complete(self, result: ChatResult) -> None:
        self._record_result(result)

    def on_cancel(self, partial: ChatResult) -> None:
        self._record_result(partial)

    def on_error(self, error: ChatError) -> None:
        self._output.record_consumer_error(error)
        self._record_result(error.partial)

    def _record_result(self, result: ChatResult) -> None:
        self._output.transcript.add_step(result)
        if not self._is_nested_workflow:
            self._output.transcript.add_response(result)
