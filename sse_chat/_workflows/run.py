"""`Run`, the object through which a workflow function produces output."""

from dataclasses import replace
from typing import Any, Unpack

from .._client.attempt import build_cancellation_error
from .._client.call_group import CallGroup, current_call_group
from .._client.client import ChatClient
from .._client.error_references import clear_error_frames
from .._concurrency.cancellation import CancellationToken
from .._framing.lenient_json import replace_unpaired_surrogates, serialize_json
from .._types.exceptions import ChatError, ClosedError, ConfigError
from .._types.messages import copy_json
from .._types.output import DENIED_RESULT_TEXT, Json, ToolCall, ToolOutput
from .._types.request import ChatOptions, ChatRequest, Prompt
from .._types.results import ChatResult
from .._types.secrets import clear_traceback_locals
from .._types.settings import Timeouts
from .._types.validation import check_type
from .approvals import find_unanswered_calls
from .output import WorkflowOutput, WorkflowStepCallback
from .tool_results import ToolResultError, find_tool_content


class Run:
    """The first argument of a workflow function, through which the function produces the output of one call.

    The workflow creates this object. Its methods may be called from any thread until the function returns. `write` and
    `add_tool_result` run the consumer's callback on the calling thread, and block while another thread is streaming a
    response through `answer`. `send` does not wait for that response to end.

    Attributes:
        runs_tools: Set this to True if the function executes tool calls itself and reports their results with
            `add_tool_result`. Tool calls are then marked so that a browser does not execute them, and those that
            have no result when the function ends are removed from `ChatResult.messages`. Default: False.
        cancellation: The workflow's cancellation token, for the library's own use.
    """

    def __init__(
        self,
        output: WorkflowOutput,
        call_group: CallGroup,
        cancellation: CancellationToken,
        timeouts: Timeouts,
        request: ChatRequest,
    ) -> None:
        # `request` is not stored, because the traceback of a tool's exception may retain this object in a cycle.
        self._unanswered_calls = find_unanswered_calls(request.messages)
        self._decided_call_ids = frozenset(request.approvals or ())
        self._output = output
        self._call_group = call_group
        self.cancellation = cancellation
        self._timeouts = timeouts
        self.runs_tools = False

    @property
    def cancelled(self) -> bool:
        """Whether the workflow was cancelled or has exceeded its deadline. Poll this during long-running work."""
        return self.cancellation.reason is not None

    @property
    def delivers_messages(self) -> bool:
        """Whether the consumer has an `on_message` method, which may commit to a database between two tools."""
        return self._output.transcript.delivers_messages

    @property
    def unanswered_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls at the end of the request's history that have no result, such as those awaiting approval.

        `request.approvals` has the decisions for them. Never execute one that has no approval: it may already have run
        in a process that crashed, and a browser can forge it.
        """
        return self._unanswered_calls

    @clear_traceback_locals
    def answer[T = Any](self, client: ChatClient, prompt: Prompt, **options: Unpack[ChatOptions[T]]) -> ChatResult[T]:
        """Call `client` with `prompt` and `options`, and stream the response into the workflow's output.

        The call runs on the calling thread, which blocks until the call has finished.

        Args:
            client: A provider, a `Router` or another `Workflow`.
            prompt: A string, a list of message dicts or a `ChatRequest`.
            **options: The options of the call, as for `ChatClient.chat`.

        Returns:
            The result of the call to `client`.

        Raises:
            ConfigError: `client`, `prompt` or an option is invalid.
            ChatError: The call failed, or the workflow must stop (see `check`).
        """
        check_type("client", client, ChatClient, "a provider, a Router or a Workflow")
        self.check()
        # A thread that the application started does not inherit the workflow's context variables.
        context_token = current_call_group.set(self._call_group)
        try:
            handle = client.stream_chat(prompt, WorkflowStepCallback(self._output, self.runs_tools), **options)
        finally:
            current_call_group.reset(context_token)
        try:
            result = handle.result()
        except ChatError as error:
            # The workflow function may catch `error`, whose traceback references `handle`.
            clear_error_frames(error)
            raise
        finally:
            del handle
        if self._output.consumer_error:  # `on_message` has failed to store the result's tool calls
            raise self._output.consumer_error
        return result

    def write(self, text: str) -> None:
        """Append `text` to the workflow's output, and pass it to the consumer's `on_content`.

        Args:
            text: The text to append. An empty string is not delivered.

        Raises:
            ConfigError: `text` is not a string.
            ChatError: The workflow must stop (see `check`), or `on_content` raised.
        """
        check_type("text", text, str, "a string")
        with self._output.lock:
            self.check()
            text = replace_unpaired_surrogates(str.__str__(text))  # `str.__str__` converts a subclass to a plain str
            if text:
                self._output.transcript.add_entry(text)
                self._output.notify_consumer("on_content", text)

    def send(self, name: str, data: Any = None) -> None:
        """Send the event `name` with the payload `data` to the consumer's `on_data`. It is not part of the result.

        Any thread may call this method while a step is streaming. If another thread is running one of the consumer's
        callbacks, the event is queued, and that thread delivers it next.

        Args:
            name: The name of the event, such as "status".
            data: The JSON-serializable payload, which is copied. Default: None.

        Raises:
            ConfigError: `name` is blank or not a printable string, or `data` is not JSON-serializable.
            ChatError: The workflow must stop (see `check`), or `on_data` raised.
        """
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise ConfigError("the event name must be a non-blank string of printable characters, such as 'status'")
        data = copy_json(f"the data of the event {name!r}", data)
        self.check()
        self._output.post_to_consumer("on_data", name, data)

    def add_tool_result(self, call: ToolCall, output: Any, *, is_error: bool = False) -> dict[str, Any]:
        """Record `output` as the result of `call`, and pass it to the consumer's `on_tool_result`.

        The result is recorded even after the workflow was cancelled, because the tool has already run.

        Args:
            call: The tool call that was executed, from `ChatResult.tool_calls`.
            output: The tool's return value. A string is used as is, content parts with images or files are sent as
                attachments, and any other value is serialized as JSON.
            is_error: Whether `output` describes a failure of the tool. Default: False.

        Returns:
            The message with the role "tool" to append to the history.

        Raises:
            ConfigError: `call` is not a `ToolCall`, or `output` is not JSON-serializable.
            ChatError: The workflow function has already ended (see `check`), or a callback raised.
        """
        check_type("call", call, ToolCall, "a ToolCall from result.tool_calls")
        try:
            tool_output, content = _convert_tool_output(output, is_error=is_error)
        except ConfigError:
            self._output.transcript.set_fallback_result(call, "The tool ran, but its result has no JSON form.")
            raise
        return self._record_tool_result(call, tool_output, content)

    def request_approval(self, call: ToolCall) -> None:
        """Add `call` to the result's `pending_approvals`, and pass it to the consumer's `on_approval_request`.

        The function should then return. A later call continues the stored history with the `approvals` option.

        Args:
            call: The tool call, from `ChatResult.tool_calls` or `unanswered_calls`.

        Raises:
            ConfigError: `call` is not a `ToolCall`.
            ChatError: The workflow must stop (see `check`), or `on_approval_request` raised.
        """
        call = self._prepare_call(call)
        with self._output.lock:
            self.check()
            self._output.transcript.add_approval_request(call)
            self._output.notify_consumer("on_approval_request", call)

    def deny_tool_call(self, call: ToolCall) -> dict[str, Any]:
        """Record a result for `call` which tells the model that the user has denied it, as `add_tool_result` does.

        Args:
            call: The tool call, from `unanswered_calls` or `ChatResult.tool_calls`.

        Returns:
            The message with the role "tool" to append to the history.

        Raises:
            ConfigError: `call` is not a `ToolCall`.
            ChatError: The workflow function has already ended (see `check`), or a callback raised.
        """
        output = ToolOutput(DENIED_RESULT_TEXT, DENIED_RESULT_TEXT, is_error=True, is_denied=True)
        return self._record_tool_result(call, output, DENIED_RESULT_TEXT)

    def _prepare_call(self, call: ToolCall) -> ToolCall:
        """Return `call` with `runs_on_server` set, and with `is_resumed` set as in `unanswered_calls`."""
        check_type("call", call, ToolCall, "a ToolCall from result.tool_calls")
        is_resumed = any(other.is_resumed and other.id == call.id for other in self.unanswered_calls)
        return replace(call, runs_on_server=True, is_resumed=is_resumed)

    def _record_tool_result(self, call: ToolCall, output: ToolOutput, content: str | list[Json]) -> Json:
        """Record and return the tool message for `call` with `content`, and pass `output` to the consumer."""
        call = self._prepare_call(call)
        message: Json = {"role": "tool", "tool_call_id": call.id, "content": content}
        if output.is_error:
            message["is_error"] = True
        with self._output.lock:
            if self._output.is_closed:
                self.check()
            if call.id in self._decided_call_ids:
                self._call_group.answered_call_ids.add(call.id)
            had_consumer_error = self._output.consumer_error is not None
            self._output.transcript.add_entry(message.copy())
            if self._output.consumer_error is None:
                self._output.notify_consumer("on_tool_result", call, output)
            elif not had_consumer_error:  # `on_message` has failed to store the result
                raise self._output.consumer_error
        return message

    def check(self) -> None:
        """Raise a ChatError if the workflow was cancelled, timed out or ended, or if a consumer callback raised.

        This method never blocks.

        Raises:
            StreamCancelled: The workflow was cancelled.
            DeadlineError: The workflow has exceeded `Timeouts.total`.
            CallbackError: One of the consumer's callbacks has raised.
            ClosedError: The workflow function has already ended.
        """
        if reason := self.cancellation.reason:
            raise build_cancellation_error(reason, self._timeouts)
        if self._output.consumer_error:
            raise self._output.consumer_error
        if self._output.is_closed:
            raise ClosedError("the workflow function has ended; join the threads that use `run` before it returns")


def _convert_tool_output(output: Any, *, is_error: bool) -> tuple[ToolOutput, str | list[Json]]:
    """Return a `ToolOutput` for `output` and `is_error`, and the `content` of its tool message.

    Raises ConfigError if `output` is not JSON-serializable, or has an invalid attachment.
    """
    try:
        content = find_tool_content(output)
    except ToolResultError as error:
        raise ConfigError(f"the tool's output cannot be sent: {error}") from None
    if content:
        return ToolOutput(content.text, content.text, is_error=is_error), content.parts
    value = replace_unpaired_surrogates(output) if isinstance(output, str) else copy_json("the tool's output", output)
    text = value if isinstance(value, str) else serialize_json(value)
    return ToolOutput(text, value, is_error=is_error), text
