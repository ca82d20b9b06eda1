"""Parsing of vendor error bodies, and their classification as `APIError` subclasses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._framing.lenient_json import coerce_dict, coerce_list, coerce_str, serialize_json
from .._types.exceptions import (
    APIError,
    AuthenticationError,
    BadRequestError,
    ContextLengthError,
    ModerationError,
    QuotaError,
    RateLimitError,
    ServerError,
)
from .._types.output import Json
from .request_errors import (
    MAX_SCANNED_MESSAGE_LENGTH,
    has_invalid_request_code,
    is_invalid_content_message,
    is_malformed_output,
)

# Whitespace-separated error codes that take precedence over the HTTP status.
_PRIORITY_CODES: dict[type[APIError], str] = {
    QuotaError: """insufficient_quota credit_balance_exhausted organization_spend_limit_exceeded
        project_spend_limit_exceeded organization_usage_limit_exceeded billing_error billing_hard_limit_reached
        enforced_spend_limit_reached exceeded_current_quota_error insufficient_user_quota arrearage
        insufficient_balance_error""",
    ContextLengthError: """context_length_exceeded exceed_context_size_error too_many_prompt_tokens
        model_context_window_exceeded request_too_large""",
    AuthenticationError: "api_key_invalid",
    ModerationError: """content_filter content_policy_violation data_inspection_failed datainspectionfailed
        moderation_blocked image_content_policy_violation bio_policy cyber_policy misalignment_policy_violation
        escalation""",
}
# Whitespace-separated error codes that classify an error without a status, which arrives in an HTTP 200 response.
_FALLBACK_CODES: dict[type[APIError], str] = {
    RateLimitError: "rate_limit_exceeded rate_limit_error rate_limit_reached_error ratelimitreached slow_down",
    AuthenticationError: "authentication_error permission_error invalid_api_key",
    BadRequestError: "invalid_request_error invalid_prompt not_found_error model_not_found",
}
_CONTEXT_LENGTH_PATTERN = re.compile(
    "maximum context length|context (size|window|length) (has been |is )?exceeded|prompt (is )?too long"
    "|exceed(s|ed)? (the )?(available |model's )?(context|model token limit|maximum number of tokens)"
    "|range of input length should be|less than max_seq_len|reduce the length of the messages"
    "|token count is .{1,20} but model only supports|input tokens exceeds? maximum length|too many input tokens"
    "|too large for model with|maximum prompt length|input is too long"
    "|(longer|greater) than the (maximum model|(model's )?context) length"
    "|trying to keep the first [0-9]+ tokens|context length of only|reached context length of"
    "|cannot truncate prompt with n_keep|input is too large to process",
    re.IGNORECASE,
)
_CREDIT_EXHAUSTED_PATTERN = re.compile(
    "(your )?credit balance is too low|insufficient balance|used all available credits"
    "|(your )?prepayment credits are depleted|exceeded its monthly spending cap"
    "|(you have reached your )?specified (workspace )?API usage limits",
    re.IGNORECASE,
)
_INVALID_API_KEY_PATTERN = re.compile(
    "(incorrect|invalid) api key|api key (is )?(not valid|invalid|expired)|(please )?pass a valid api key",
    re.IGNORECASE,
)
_DAILY_LIMIT_PATTERN = re.compile(
    r"(tokens|requests|models)[ _-]per[ _-]?day|daily (\w+ )?(limit|quota)|\((TPD|RPD)\)", re.IGNORECASE
)
_SHORT_TERM_LIMIT_PATTERN = re.compile("per[ _-]?(min|sec)", re.IGNORECASE)
_OVERSIZED_REQUEST_PATTERN = re.compile("request too large|required for long context requests", re.IGNORECASE)
_TOKEN_COUNTS_PATTERN = re.compile(r"Limit:? (?P<limit>\d{1,15})\b.{0,40}Requested:? ~?(?P<requested>\d{1,15})")
_ERROR_STATUS_PATTERN = re.compile("[45][0-9][0-9]")
_SHORT_PREFIX_PATTERN = re.compile(r"([\w.]+ ){0,3}")  # at most three words


@dataclass(frozen=True, slots=True, repr=False)
class VendorError:
    """An error response in a vendor-independent form, as passed to `ChatProvider.classify_error`.

    The fields are not redacted, and may contain an API key that the vendor echoed. Do not log them.

    Attributes:
        status: The HTTP status. For an error in an HTTP 200 response, the status in the error body, or None.
        message: The error message, or the body as text if it has no message field.
        code: The `code` of the error, or else its `type`, or None.
        labels: Every code, type and status value in the body, in lower case, the most specific first.
        body: The parsed JSON body, or the text of a body that is not JSON.
        headers: The response headers. Empty for an error in an HTTP 200 response.
        request_body: The encoded body of the request, which `message` may quote.
    """

    status: int | None
    message: str
    code: str | int | None
    labels: tuple[str, ...]
    body: object
    headers: Mapping[str, str] = field(default_factory=dict)
    request_body: bytes = b""


def unwrap_error_body(body: object) -> tuple[object, Json]:
    """Return a (top-level value, error object) tuple for `body`.

    The top-level value is `body`, or `body[0]` for a non-empty list. The error object is the `error` object of that
    value, or else the value itself as a dict.
    """
    top_level_value = body[0] if isinstance(body, list) and body else body
    top_level_fields = coerce_dict(top_level_value)
    error_fields = coerce_dict(top_level_fields.get("error")) or top_level_fields
    return top_level_value, error_fields


def find_error_details(body: object) -> list[Json]:
    """Return the entries of the `details` list that Google APIs include in the error response `body`."""
    _, error_fields = unwrap_error_body(body)
    return [coerce_dict(detail) for detail in coerce_list(error_fields.get("details"))]


def parse_vendor_error(
    status: int | None, body: object, headers: Mapping[str, str] | None = None, request_body: bytes = b""
) -> VendorError:
    """Build a `VendorError` from `status`, the error `body` of any vendor, `headers` and `request_body`.

    `status` is None for an error in an HTTP 200 response. A 4xx or 5xx status in `body` is then used, if present.
    """
    labels = _extract_labels(body)
    if status is None:
        status = next((int(label) for label in labels if _ERROR_STATUS_PATTERN.fullmatch(label)), None)
    return VendorError(
        status=status,
        message=_extract_message(body),
        code=_extract_code(body),
        labels=labels,
        body=body,
        headers=headers or {},
        request_body=request_body,
    )


def _extract_message(body: object) -> str:
    """Return the error message in `body`, followed by the upstream error (`metadata.raw`) if a gateway included one."""
    top_level_value, error_fields = unwrap_error_body(body)
    message_value = (
        error_fields.get("message")
        or error_fields.get("error")
        or error_fields.get("detail")
        or error_fields.get("msg")
        or error_fields.get("status_msg")
        or error_fields.get("Message")
        or top_level_value
    )
    message = ""
    if message_value:
        message = coerce_str(message_value) or serialize_json(message_value)
    upstream_message = coerce_str(coerce_dict(error_fields.get("metadata")).get("raw"))
    return f"{message} ({upstream_message})" if upstream_message else message


def _extract_labels(body: object) -> tuple[str, ...]:
    _, error_fields = unwrap_error_body(body)
    values = (
        coerce_dict(error_fields.get("details")).get("error_code"),
        coerce_dict(error_fields.get("metadata")).get("error_type"),
        *(detail.get("reason") for detail in find_error_details(body)),
        *(error_fields.get(name) for name in ("code", "type", "status", "status_code")),
    )
    return tuple(coerce_str(str(value)).lower() for value in values if type(value) in (str, int))


def _extract_code(body: object) -> str | int | None:
    _, error_fields = unwrap_error_body(body)
    code = error_fields.get("code")
    if type(code) is int:
        return code
    return coerce_str(code) or coerce_str(error_fields.get("type")) or None


def classify_vendor_error(error: VendorError) -> type[APIError]:
    """Return the `APIError` class for `error`, based on its `labels`, `message` or `status`, in that order."""
    return (
        _find_class_by_label(error, _PRIORITY_CODES)
        or _find_class_by_message(error)
        or _select_error_class_by_status(error)
    )


def _find_class_by_label(error: VendorError, codes_by_class: dict[type[APIError], str]) -> type[APIError] | None:
    for label in error.labels:
        for error_class, codes in codes_by_class.items():
            if label in codes.split():
                return error_class
    return None


def _find_class_by_message(error: VendorError) -> type[APIError] | None:
    """Return the exception class that `error.message` indicates, or None to fall back to `error.status`."""
    status = error.status
    message = error.message[:MAX_SCANNED_MESSAGE_LENGTH]
    may_concern_content = status not in (401, 402, 429)
    if may_concern_content and is_malformed_output(error.labels, message):
        # This test comes first because the message may quote model output, which could match any pattern below.
        return BadRequestError if status and status < 500 else ServerError
    if status not in (401, 429) and _CONTEXT_LENGTH_PATTERN.search(message):
        return ContextLengthError
    if status == 429 and _exceeds_token_rate_limit(message):
        return ContextLengthError
    if status == 402 or _matches_error_message(error, _CREDIT_EXHAUSTED_PATTERN):
        return QuotaError
    if status in (429, None) and _is_daily_quota_error(error):
        return QuotaError
    if may_concern_content and status != 413 and is_invalid_content_message(message):
        return BadRequestError
    if status in (400, None) and _matches_error_message(error, _INVALID_API_KEY_PATTERN):
        return AuthenticationError
    return None


def _select_error_class_by_status(error: VendorError) -> type[APIError]:
    """Return the exception class for `error.status`, or for `error.labels` if the error has no status."""
    status = error.status
    if status is None:
        default_class = BadRequestError if has_invalid_request_code(error.labels) else ServerError
        return _find_class_by_label(error, _FALLBACK_CODES) or default_class
    if status in (401, 403):
        return AuthenticationError
    if status == 413:
        return ContextLengthError
    if status == 429:
        return RateLimitError
    if status == 408 or status >= 500:
        return ServerError
    return BadRequestError if status >= 400 else APIError


def _matches_error_message(error: VendorError, pattern: re.Pattern[str]) -> bool:
    """Return whether `pattern` matches `error.message`, ignoring text echoed from `error.request_body`.

    A match counts against the circuit breaker, so user input must not be able to cause one. If `error.status` is
    None or a 4xx other than 401, 402, 403 and 429, the message may quote the request, so the match must also start
    within its first four words.
    """
    match = pattern.search(error.message[:MAX_SCANNED_MESSAGE_LENGTH])
    if not match or match[0].lower().encode() in error.request_body.lower():
        return False
    may_quote_request = error.status is None or (400 <= error.status < 500 and error.status not in (401, 402, 403, 429))
    if not may_quote_request:
        return True
    return bool(_SHORT_PREFIX_PATTERN.fullmatch(error.message, 0, match.start()))


def _exceeds_token_rate_limit(message: str) -> bool:
    """Return whether `message` reports that one request exceeds the tokens-per-minute limit, so every retry fails."""
    if _OVERSIZED_REQUEST_PATTERN.search(message):
        return True
    match = _TOKEN_COUNTS_PATTERN.search(message)
    return match is not None and int(match["requested"]) > int(match["limit"]) > 0


def _is_daily_quota_error(error: VendorError) -> bool:
    """Return whether `error.message` or `error.body` reports an exceeded daily quota.

    The retry delay is ignored, because a daily quota error may specify a short delay.
    """
    mentions_short_term_limit = _SHORT_TERM_LIMIT_PATTERN.search(error.message[:MAX_SCANNED_MESSAGE_LENGTH])
    if _matches_error_message(error, _DAILY_LIMIT_PATTERN) and not mentions_short_term_limit:
        return True
    return any("PerDay" in serialize_json(detail.get("violations")) for detail in find_error_details(error.body))
