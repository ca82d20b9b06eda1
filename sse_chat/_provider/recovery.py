"""The strategies that change a request after a failed attempt, so that the next attempt may succeed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import orjson

from .._client.attempt import AttemptContext, AttemptOutcome, BuiltRequest, Recovery
from .._client.continuation import build_continuation_request
from .._protocols.overlap_trimmer import Prefill
from .._types.exceptions import APIError, BadRequestError, ConfigError, MalformedError
from .._types.output import Json
from .._types.request import ChatRequest
from .._types.results import ChatResult
from .tool_attachments import omit_attachments, select_least_portable_attachments

_CONTENT_TOO_LARGE_STATUS = 413


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestHooks:
    """The methods of one provider that build requests. A hook is None if the provider cannot use it."""

    encode_request: Callable[[ChatRequest, bool], BuiltRequest]
    repair_request_body: Callable[[Json, APIError], Json | None] | None
    as_prefill: Callable[[Json], Json | None] | None
    prefill: Prefill


def encode_body(body: Json) -> bytes:
    try:
        return orjson.dumps(body)
    except TypeError as error:
        raise ConfigError(f"The request body cannot be encoded as JSON: {error}") from None


def build_continuation(hooks: RequestHooks, built: BuiltRequest, previous_result: ChatResult | None) -> BuiltRequest:
    """Build a request that makes the model continue the interrupted response `previous_result`.

    The previous request `built` supplies the prompt and the options. `hooks.encode_request` encodes the new request.

    The request uses a prefill if `hooks.as_prefill` returns one, and otherwise an instruction. A prefill is
    incompatible with thinking. If `previous_result` is None, the consumer has discarded the earlier output, so the
    original request is rebuilt.
    """
    original_request = built.original_request or built.request
    if previous_result is None:
        return hooks.encode_request(replace(original_request), built.is_streaming)
    if hooks.as_prefill and not original_request.thinking:
        request = build_continuation_request(original_request, previous_result, is_prefill=True)
        continuation = hooks.encode_request(request, built.is_streaming)
        prefill_body = hooks.as_prefill(orjson.loads(continuation.body))
        if prefill_body is not None:
            return replace(
                continuation,
                body=encode_body(prefill_body),
                previous_text=previous_result.content,
                prefill=hooks.prefill,
                original_request=original_request,
            )
    request = build_continuation_request(original_request, previous_result, is_prefill=False)
    continuation = hooks.encode_request(request, built.is_streaming)
    return replace(continuation, previous_text=previous_result.content, original_request=original_request)


def _replace_rejected_prefill(hooks: RequestHooks, context: AttemptContext, outcome: AttemptOutcome) -> Recovery | None:
    """Return a Recovery that replaces a rejected prefill request with an instruction to continue the response.

    `hooks.encode_request` encodes the new request.

    Returns None unless `context.built_request` is a prefill and the type of `outcome.exception` is BadRequestError.
    """
    if type(outcome.exception) is not BadRequestError or not context.built_request.prefill:
        return None
    continuation = build_continuation(replace(hooks, as_prefill=None), context.built_request, context.previous_result)
    return Recovery(
        continuation, is_attempt_counted=False, is_prefill_unsupported="prefill" in str(outcome.exception).lower()
    )


def _request_correction(hooks: RequestHooks, context: AttemptContext, outcome: AttemptOutcome) -> Recovery | None:
    """Return a Recovery that requests a corrected response, or None unless `outcome.exception` is a format violation.

    `outcome.result.message` and the error message are appended to the messages of `context.built_request`, and
    `hooks.encode_request` encodes the new request.
    """
    error = outcome.exception
    if not (isinstance(error, MalformedError) and error.is_format_violation):
        return None
    request = context.built_request.request
    instruction = {"role": "user", "content": f"Sorry, {error}\nReply again, corrected, and with no other words."}
    messages = [*request.messages, outcome.result.message, instruction]
    tool_choice = "none" if error.is_format_unenforced else request.tool_choice
    corrected_request = replace(request, messages=messages, tool_choice=tool_choice)
    return Recovery(hooks.encode_request(corrected_request, context.built_request.is_streaming))


def _repair_rejected_body(hooks: RequestHooks, context: AttemptContext, outcome: AttemptOutcome) -> Recovery | None:
    """Pass the body of `context.built_request` to `hooks.repair_request_body`, and return the result as a Recovery.

    Returns None unless `outcome.exception` is an APIError that preceded any output, and the hook returns a changed
    body.
    """
    if not isinstance(outcome.exception, APIError) or outcome.had_output or not hooks.repair_request_body:
        return None
    built = context.built_request
    repaired_body = hooks.repair_request_body(orjson.loads(built.body), outcome.exception)
    if repaired_body is None:
        return None
    encoded_body = encode_body(repaired_body)
    return None if encoded_body == built.body else Recovery(replace(built, body=encoded_body))


def _omit_rejected_attachments(
    hooks: RequestHooks, context: AttemptContext, outcome: AttemptOutcome
) -> Recovery | None:
    """Return a Recovery without the least portable attachments of tool results, if the vendor rejected the request.

    Vendors have no common error for an attachment, so any plain BadRequestError or status 413 in `outcome` qualifies.
    There are three ranks of portability, so this adds at most three attempts.
    """
    built = context.built_request
    error = outcome.exception
    if not built.tool_attachments or built.original_request or outcome.had_output or not isinstance(error, APIError):
        return None
    if type(error) is not BadRequestError and error.status != _CONTENT_TOO_LARGE_STATUS:
        return None
    omitted_attachments = select_least_portable_attachments(built.tool_attachments)
    request, attachments = omit_attachments(built.request, built.tool_attachments, omitted_attachments)
    rebuilt = replace(hooks.encode_request(request, built.is_streaming), tool_attachments=attachments)
    return Recovery(rebuilt, is_attempt_counted=False)


_RECOVERY_STRATEGIES = (
    _replace_rejected_prefill,
    _request_correction,
    _repair_rejected_body,
    _omit_rejected_attachments,
)


def apply_recovery_strategies(hooks: RequestHooks, context: AttemptContext, outcome: AttemptOutcome) -> Recovery | None:
    """Call each of `_RECOVERY_STRATEGIES` in order, and return the first Recovery, or None if no strategy applies.

    `context` and `outcome` describe the failed attempt. The strategies build the new request with `hooks`.
    """
    for strategy in _RECOVERY_STRATEGIES:
        if recovery := strategy(hooks, context, outcome):
            return recovery
    return None
