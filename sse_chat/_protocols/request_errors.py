"""Detection of vendor errors that are caused by the content of one request, or by the model output for that request.

Vendors report many of these errors with a 403, a 404, a 5xx or no status. Without this detection, they would count
against the circuit breaker of a healthy provider.
"""

import re
from collections.abc import Iterable

from .._types.exceptions import APIError, MalformedError

MAX_SCANNED_MESSAGE_LENGTH = 2000
"""The number of characters at the start of an error message that are searched for patterns."""

_MALFORMED_OUTPUT_CODE_PATTERN = re.compile(
    r"(\w+: )?(tool_use_failed|json_validate_failed|output_parse_failed|schema_enforcement_failed"
    "|malformed_(function_call|tool_call|tool_use|model_output|response)|unexpected_tool_call|too_many_tool_calls)"
)
_MALFORMED_OUTPUT_MESSAGE_PATTERN = re.compile(
    "error parsing tool call|failed to parse (tool call|input at pos)|tool call (parsing|validation) failed"
    "|model produced (invalid sequence|output that does not match)|failed to generate a valid tool call"
    "|failed to call a function|invalid diff: |xml syntax error on line|unexpected tokens remaining in message header",
    re.IGNORECASE,
)
_INVALID_REQUEST_CODE_PATTERN = re.compile(
    r"(invalid|unsupported)_?(base64_)?(image|file|audio|video|url|prompt|request|argument|param|value|input)\w*"
    r"|image_(too_\w+|file_\w+|parse_error)|empty_image_file|failed_to_download_\w+|bad_?request\w*"
    r"|validation_?(error|exception)?|data_residency_mismatch|missing_thought_signature"
)
_NO_OUTPUT_FINISH_REASONS = ("other", "no_image")
_MEDIA_WORDS = "(image|audio|video|pdf|media|attachment)"
_INVALID_CONTENT_MESSAGE_PATTERN = re.compile(
    rf"(failed to|unable to|cannot|could not|error while) (load|decode|download|fetch|process|identify)(ing)? "
    rf"(the |an? |input |inputs: )?{_MEDIA_WORDS}|(invalid|unsupported) {_MEDIA_WORDS}"
    rf"|{_MEDIA_WORDS} input is not supported"
    "|image: unknown format|illegal base64 data|missing data required for image input"
    "|no endpoints found that (support|can handle)|permission to access the file"
    r"|^(\S+: HTTP 404: )?file (\S+ )?not found|no such file object|(item|previous response) with id \S+ not found"
    "|jinja exception|roles must alternate|error rendering prompt with jinja|failed to parse grammar"
    "|json schema conversion failed|invalid json schema",
    re.IGNORECASE,
)


class MalformedOutputError(MalformedError, APIError):
    """A vendor error that reports an invalid tool call or invalid JSON in the model output."""


def is_malformed_output(labels: Iterable[str], message: str) -> bool:
    """Return whether the lower-case error codes in `labels`, or the error `message`, report invalid model output."""
    if any(map(_MALFORMED_OUTPUT_CODE_PATTERN.fullmatch, labels)):
        return True
    return bool(_MALFORMED_OUTPUT_MESSAGE_PATTERN.search(message, 0, MAX_SCANNED_MESSAGE_LENGTH))


def is_request_specific(error: APIError) -> bool:
    """Return whether `error` is request-specific: it reports no output, malformed output or invalid request content.

    Such an error is not an outage, even if its status or its class indicates one.
    """
    code = str(error.code).lower()
    message = str(error)
    return (
        code in _NO_OUTPUT_FINISH_REASONS or is_malformed_output([code], message) or is_invalid_content_message(message)
    )


def has_invalid_request_code(labels: Iterable[str]) -> bool:
    """Return whether one of the lower-case `labels` is an error code for an invalid request."""
    return any(map(_INVALID_REQUEST_CODE_PATTERN.fullmatch, labels))


def is_invalid_content_message(message: str) -> bool:
    """Return whether the error text `message` reports an invalid attachment, file id, schema or role order."""
    return bool(_INVALID_CONTENT_MESSAGE_PATTERN.search(message, 0, MAX_SCANNED_MESSAGE_LENGTH))
