"""The history that a branch sends to the model, and the omission of content that the vendor has rejected.

A rejected question or tool result would make every later request fail. But a wrong model name or option causes the same
kind of error, and must not remove a valid question. If the cause is unknown, the next run therefore sends the content
again, and omits it only if that request is rejected too.
"""

from collections.abc import Sequence
from itertools import batched

from .._types.exceptions import BadRequestError, ChatError, ConfigError, ContextLengthError, ModerationError
from .._types.output import Json
from ._messages import Message, RejectionCause, Response, has_assistant_message
from ._run_report import list_provider_errors

_REJECTED_RESULT_TEXT = "The result of this call is omitted, because the model's vendor rejected it."


def find_rejection_cause(error: ChatError | None) -> RejectionCause | None:
    """Return why the request that failed with `error` was unacceptable, or None if it failed for another reason."""
    errors = list_provider_errors(error) if error else []
    if not (errors and all(isinstance(cause, BadRequestError | ConfigError) for cause in errors)):
        return None
    is_content_error = all(isinstance(cause, ContextLengthError | ModerationError) for cause in errors)
    return "content" if is_content_error else "unknown"


def build_history(messages: Sequence[Message], *, omit_rejected_turns: bool = False) -> list[Json]:
    """Return the history for `messages`, which alternate between a question and its response, and end in a response.

    `omit_rejected_turns` omits the content that was rejected for an unknown cause since the model's last output.
    """
    turns: list[list[Json]] = []
    for question, response in reversed(list(batched(messages, 2, strict=True))):
        assert isinstance(response, Response)
        if response.rejection_cause == "content" or (response.rejection_cause and omit_rejected_turns):
            turns.append(_omit_rejected_content(question.history, response.history))
        else:
            turns.append([*question.history, *response.history])
        if has_assistant_message(response.history):
            omit_rejected_turns = response.omits_rejected_turns
    return [message for turn in reversed(turns) for message in turn]


def _omit_rejected_content(question_history: list[Json], response_history: list[Json]) -> list[Json]:
    """Return the history of a turn without the newest content of its last request: the question, or tool results."""
    if not has_assistant_message(response_history):
        return response_history  # it may contain the denial of the previous turn's calls
    result_index = 1 + max(index for index, message in enumerate(response_history) if message["role"] == "assistant")
    results = [{**message, "content": _REJECTED_RESULT_TEXT} for message in response_history[result_index:]]
    return [*question_history, *response_history[:result_index], *results]
