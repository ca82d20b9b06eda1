"""Functions that append the return value of a workflow function to the workflow's output."""

from contextlib import suppress
from dataclasses import replace

from .._protocols.message_helpers import text_of
from .._types.exceptions import ChatError, ConfigError
from .._types.output import DENIED_RESULT_TEXT, ToolOutput
from .._types.results import ChatResult
from .output import WorkflowOutput
from .run import Run
from .transcript import Transcript


def emit_return_value(value: object, run: Run, output: WorkflowOutput) -> None:
    """Append the workflow function's return value `value` to `output`, unless `output.transcript` already contains it.

    A string is appended with `run.write`.

    Raises:
        ConfigError: `value` is neither a string nor a ChatResult, and contains data that was not emitted.
    """
    transcript = output.transcript
    if _is_emitted(value, transcript):
        return
    if isinstance(value, str):
        run.write(value)
    elif not isinstance(value, ChatResult):
        raise ConfigError(
            f"a workflow can't return a {type(value).__name__}; "
            "return a str, a ChatResult or None, or use run.answer, run.write or run.send"
        )
    elif transcript.find_step(value):  # `value` is a copy of a step's result, with different content
        run.write(value.content)
    else:
        _emit_result(value, run, output)


def _is_emitted(value: object, transcript: Transcript) -> bool:
    if value is None:
        return True
    if isinstance(value, str):
        return transcript.has_text(value)
    if isinstance(value, ChatResult):
        step_result = transcript.find_step(value)
        return step_result is not None and step_result.content == value.content
    # A function such as `lambda run, request: (run.write(...), run.answer(...))` returns a tuple of emitted values.
    if isinstance(value, list | tuple) and value and all(_is_emitted(item, transcript) for item in value):
        return True
    return any(_is_parsed_content(value, result) for result in transcript.list_steps())


def _is_parsed_content(value: object, result: ChatResult) -> bool:
    """Return whether `value` is `result.parsed`, or equals `result.json()`."""
    if value is result.parsed:
        return True
    with suppress(ChatError):
        return isinstance(value, dict | list) and value == result.json()
    return False


def _emit_result(result: ChatResult, run: Run, output: WorkflowOutput) -> None:
    """Append `result` to `output`, and pass its `thinking`, `content` and `tool_calls` to the consumer.

    `result` is from a call that was not streamed through `run.answer`. Raises the ChatError from `run.check()` if the
    workflow must stop.
    """
    if run.cancelled:
        output.transcript.preserve_tool_messages(result)
    with output.lock:
        run.check()
        if result.content and output.transcript.has_text(result.content):
            result = _remove_text(result)  # the function has already relayed the text with `run.write`
        output.transcript.add_response(result)
        _emit_resumed_results(result, run, output)
        if result.thinking:
            output.notify_consumer("on_thinking", result.thinking)
        if result.content:
            output.notify_consumer("on_content", result.content)
        for file in result.files:
            output.notify_consumer("on_file", file)
        for call in result.tool_calls:
            if call not in result.pending_approvals:
                output.notify_consumer("on_tool_call", call)
        for call in result.pending_approvals:
            if not call.is_resumed:
                output.notify_consumer("on_tool_call", call)
            run.request_approval(call)


def _emit_resumed_results(result: ChatResult, run: Run, output: WorkflowOutput) -> None:
    """Pass the results in `result` for `run.unanswered_calls` to the consumer, which has shown those calls."""
    calls_by_id = {call.id: call for call in run.unanswered_calls}
    for message in result.messages:
        if message["role"] == "tool" and (call := calls_by_id.pop(message["tool_call_id"], None)):
            text = text_of(message)
            is_error = bool(message.get("is_error"))
            tool_output = ToolOutput(text, text, is_error=is_error, is_denied=text == DENIED_RESULT_TEXT)
            output.notify_consumer("on_tool_result", call, tool_output)


def _remove_text(result: ChatResult) -> ChatResult:
    """Return a copy of `result` without its text. The finish reason, the tool calls and the tool results remain."""
    messages = []
    for message in result.messages:
        if message["role"] == "tool":
            messages.append(message)
        elif message.get("tool_calls"):
            messages.append(message | {"content": None})
    return replace(result, content="", thinking="", provider_state=None, turns=tuple(messages))
