"""Continuation of an interrupted response in a new attempt (the `continue_on_cut` option)."""

from dataclasses import replace

from .._types.exceptions import MalformedError
from .._types.request import ChatRequest
from .._types.results import ChatResult
from .attempt import AttemptOutcome

_MIN_THINKING_BUDGET_TOKENS = 1024
"""The value that `max_tokens` must exceed in a request with `thinking`, or a vendor may reject the request."""
_CONTINUATION_INSTRUCTION = (
    "Your reply was cut off. Go on from exactly where it stopped, with no preamble. It ended with:\n"
)
_QUOTED_SUFFIX_LENGTH = 100
"""The number of trailing characters of the previous text that are appended to `_CONTINUATION_INSTRUCTION`."""


def can_continue_response(request: ChatRequest, outcome: AttemptOutcome, *, is_continuation: bool) -> bool:
    """Return whether a new attempt may continue the partial text in `outcome`.

    `request.continue_on_cut` must be set, and `request.response_format` must not require JSON. `outcome` must have no
    started tool call, no lost output and no `finish_reason`. Its text must not be blank, unless `is_continuation` is
    True, which means that the failed attempt was itself a continuation.
    """
    if not request.continue_on_cut:
        return False
    expects_json = request.response_format is not None and request.response_format["type"] != "text"
    if expects_json or outcome.has_started_tool_call:  # JSON and tool arguments must be exact
        return False
    if outcome.has_lost_output or isinstance(outcome.exception, MalformedError):  # text may be missing in the middle
        return False
    has_text = is_continuation or bool(outcome.result.content.strip())
    return has_text and outcome.result.finish_reason is None


def merge_results(previous_result: ChatResult, continuation_result: ChatResult) -> ChatResult:
    """Return a copy of `continuation_result` that includes the output and usage of `previous_result`.

    The merged fields are `content`, `thinking`, `citations`, `files` and `total_usage`.
    """
    return replace(
        continuation_result,
        content=previous_result.content + continuation_result.content,
        thinking=previous_result.thinking + continuation_result.thinking,
        citations=tuple(dict.fromkeys(previous_result.citations + continuation_result.citations)),
        files=previous_result.files + continuation_result.files,
        total_usage=previous_result.total_usage + continuation_result.total_usage,
    )


def build_continuation_instruction(previous_text: str) -> str:
    """Return the text of a user message that asks the model to continue `previous_text`."""
    return _CONTINUATION_INSTRUCTION + previous_text[-_QUOTED_SUFFIX_LENGTH:]


def build_continuation_request(request: ChatRequest, previous_result: ChatResult, *, is_prefill: bool) -> ChatRequest:
    """Return a copy of `request` that asks the model to continue `previous_result`.

    `previous_result.content` is appended as an assistant message. If `is_prefill` is False, a user message with
    `_CONTINUATION_INSTRUCTION` follows it. `max_tokens` is reduced by the tokens already generated.
    """
    messages = [*request.messages, {"role": "assistant", "content": previous_result.content}]
    if not is_prefill:
        messages.append({"role": "user", "content": build_continuation_instruction(previous_result.content)})
    max_tokens = request.max_tokens
    thinking = request.thinking
    if max_tokens:
        max_tokens = max(1, max_tokens - previous_result.total_usage.completion_tokens)
        if thinking and max_tokens <= _MIN_THINKING_BUDGET_TOKENS:
            thinking = None
    return replace(request, messages=messages, max_tokens=max_tokens, thinking=thinking)
