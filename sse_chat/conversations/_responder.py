"""The workflow function of a run, which repeats a rejected request without old turns or without rejected content."""

from dataclasses import replace

from .._client.client import ChatClient
from .._protocols.history_trimming import estimate_minimum_tokens, trim_history
from .._types.exceptions import ChatError, ContextLengthError
from .._types.output import Json
from .._types.request import ChatRequest
from .._types.usage import estimate_prompt_tokens
from .._workflows.approvals import verified_approval_ids
from .._workflows.run import Run
from ._history import find_rejection_cause
from ._messages import Response, has_assistant_message
from ._plans import RunPlan
from ._run_report import get_responding_model, list_provider_errors

_SHRINK_FACTOR = 0.75
_EMPTY_MESSAGE = {"role": "assistant", "content": ""}


class Responder:
    """Sends the prompt of `plan` to `client`, and records which history it omitted, so that later runs do too.

    Attributes:
        max_history_tokens: The history limit that last succeeded after a ContextLengthError, or None.
        omits_rejected_turns: Whether the latest request omitted the turns that were rejected for an unknown cause.
    """

    def __init__(self, client: ChatClient, plan: RunPlan, max_history_tokens: int | None) -> None:
        self._client = client
        self._plan = plan
        self.max_history_tokens = max_history_tokens
        self.omits_rejected_turns = False

    def stream_response(self, run: Run, request: ChatRequest) -> None:
        """Stream the response to `request` into `run`, in as many attempts as the request needs to be accepted."""
        new_messages: list[Json] = []
        learned_limit = None
        if self.max_history_tokens is not None:
            request = _apply_limit(request, self.max_history_tokens)
        while True:
            try:
                with verified_approval_ids.set(frozenset(self._plan.approvals)):
                    result = run.answer(self._client, request)
                break
            except ChatError as error:
                is_too_long = _is_context_length_error(error)
                if not (is_too_long or find_rejection_cause(error)):
                    raise
                new_messages += [message for message in error.partial.messages if message != _EMPTY_MESSAGE]
                request = _include_tool_results(request, error)
                if is_too_long and (learned_limit := _find_smaller_limit(request)):
                    request = _apply_limit(request, learned_limit)
                elif not is_too_long and (prompt := self._omit_rejected_turns(new_messages)):
                    system_messages = [message for message in request.messages if message["role"] == "system"]
                    request = replace(request, messages=[*system_messages, *prompt, *new_messages])
                else:
                    raise
        if learned_limit:
            self.max_history_tokens = learned_limit
        elif self.max_history_tokens and _find_previous_model(self._plan) not in (None, get_responding_model(result)):
            self.max_history_tokens = None  # the limit was that of another model, such as a router's fallback

    def _omit_rejected_turns(self, new_messages: list[Json]) -> list[Json] | None:
        """Return the prompt without the rejected turns, for one more attempt.

        Return None if it has no such turns, if they are already omitted, or if `new_messages` has model output.
        """
        if self.omits_rejected_turns or has_assistant_message(new_messages):
            return None
        prompt = self._plan.build_prompt(omit_rejected_turns=True)
        self.omits_rejected_turns = prompt != self._plan.build_prompt()
        return prompt if self.omits_rejected_turns else None


def _find_previous_model(plan: RunPlan) -> Json | None:
    for message in reversed([*plan.earlier_messages, plan.response]):
        if isinstance(message, Response) and message.models:
            return message.models[-1]
    return None


def _is_context_length_error(error: ChatError) -> bool:
    return any(isinstance(provider_error, ContextLengthError) for provider_error in list_provider_errors(error))


def _include_tool_results(request: ChatRequest, error: ChatError) -> ChatRequest:
    """Return `request` with the steps that preceded `error`, so that its next attempt runs no tool again."""
    messages = error.partial.messages
    answered_ids = {message["tool_call_id"] for message in messages if message["role"] == "tool"}
    if not answered_ids:
        return request
    approvals = {call_id: value for call_id, value in (request.approvals or {}).items() if call_id not in answered_ids}
    return replace(request, messages=[*request.messages, *messages], approvals=approvals)


def _apply_limit(request: ChatRequest, limit: int) -> ChatRequest:
    """Return `request` with at most `limit` history tokens, unless its last question alone needs more."""
    limit = max(limit, estimate_minimum_tokens(request.messages))
    return replace(request, max_history_tokens=min(limit, request.max_history_tokens or limit))


def _find_smaller_limit(request: ChatRequest) -> int | None:
    """Return a history limit that makes `request` smaller, or None if only its last turn remains."""
    sent_messages = trim_history(request)[0].messages
    limit = max(1, int(estimate_prompt_tokens(sent_messages, tools=None) * _SHRINK_FACTOR))
    smaller_request, _ = trim_history(_apply_limit(request, limit))
    return limit if len(smaller_request.messages) < len(sent_messages) else None
