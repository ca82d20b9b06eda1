"""Conversion of an attempt's HTTP response into a `ChatResult` or a `ChatError`, with secrets redacted."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from traceback import clear_frames
from typing import ClassVar, Protocol

from .._client.attempt import AttemptOutcome, BuiltRequest
from .._client.response_reader import ResponseReader
from .._framing.lenient_json import UNPARSEABLE, coerce_str, parse_lenient_json, serialize_json
from .._protocols.answer import ErrorFrame, ReadAborted
from .._protocols.error_classification import VendorError, parse_vendor_error
from .._protocols.request_errors import MalformedOutputError, is_malformed_output
from .._protocols.retry_after import parse_retry_after
from .._protocols.schemas import get_validation_schema
from .._types.exceptions import (
    APIError,
    BadRequestError,
    CallbackError,
    ChatError,
    DeadlineError,
    ServerError,
    StreamCancelled,
)
from .._types.headers import Headers
from .._types.output import Citation, ToolCall
from .._types.results import ChatResult
from .._types.secrets import Redactor
from .._types.size_limits import MAX_ERROR_BODY_BYTES
from .._types.typed_format import TypedFormat
from .._types.usage import NO_USAGE, Usage, estimate_output_tokens, estimate_prompt_tokens
lazy from .._http.response import StreamingResponse

_STANDARD_FINISH_REASONS = (None, "stop", "length", "tool_calls", "content_filter")
"""The finish reasons that need no redaction. Any other value is arbitrary text from the vendor."""
_SHOULD_RETRY_BY_HEADER_VALUE = {"true": True, "false": False}
_MAX_LAST_EVENT_CHARS = 500
_MAX_ERROR_MESSAGE_CHARS = 1000
_MAX_ERROR_CODE_CHARS = 100
_MAX_ERROR_BODY_CHARS = MAX_ERROR_BODY_BYTES // 2
_MAX_REQUEST_ID_CHARS = 200


class ProviderView(Protocol):
    """The members of `ChatProvider` that `AttemptResultBuilder` uses."""

    name: str
    model: str
    skip_malformed: bool
    accept_bare_eof: bool
    request_id_headers: ClassVar[tuple[str, ...]]

    @property
    def state_owner(self) -> str: ...
    @property
    def state_scope(self) -> str: ...

    def classify_error(self, error: VendorError) -> type[APIError]: ...


class AttemptResultBuilder:
    """A builder for the result or the error of one attempt.

    Validation and error classification use the response as the vendor sent it. Redaction applies only to the values
    that are exposed to the application.
    """

    def __init__(self, provider: ProviderView, built: BuiltRequest, reader: ResponseReader, redactor: Redactor) -> None:
        self._provider = provider
        self._built = built
        self._reader = reader
        self._redactor = redactor
        self._parser = reader.parser
        self._headers: Mapping[str, str] = {}
        self._result: ChatResult | None = None
        self._error: ChatError | None = None

    def build_outcome(self, exception: BaseException | None) -> AttemptOutcome:
        """Return an AttemptOutcome that contains the attempt's ChatResult and `exception`.

        `exception` is the return value of `convert_exception`, or None if the attempt succeeded.
        """
        answer = self._parser.answer
        return AttemptOutcome(
            result=self._get_result(),
            exception=exception,
            had_output=answer.output_size > 0,
            has_started_tool_call=bool(answer.calls),
            has_lost_output=answer.first_malformed_payload is not None,
        )

    def check_status(self, response: StreamingResponse) -> None:
        """Store `response` and its headers. If its status is not 2xx, read its body and raise the matching APIError."""
        self._reader.response = response
        self._headers = response.headers
        if 200 <= response.status_code < 300:
            return
        body_text = self._reader.read_error_body(response)
        body = parse_lenient_json(body_text)
        if location := self._headers.get("location"):
            body = f"redirected to {location}; redirects are not followed, so change base_url"
        elif body is UNPARSEABLE:
            body = body_text
        raise self._build_api_error(response.status_code, body, body_text)

    def validate_response(self, used_call_ids: Iterable[str]) -> ChatResult:
        """Validate the fully read response, and return its ChatResult.

        If `response_format` is a class, the `parsed` field of the result contains the validated instance.
        A tool call receives a new id if its id is in `used_call_ids`.

        Raises:
            ChatError: The response is truncated or malformed, or does not match the typed `response_format`.
        """
        self._reader.flush_text()
        request = self._built.request
        self._parser.finalize_tool_calls(used_call_ids)
        error = self._parser.find_response_error(
            self._headers.get("content-type", ""),
            self._redactor,
            accept_bare_eof=self._provider.accept_bare_eof,
            skip_malformed=self._provider.skip_malformed,
        )
        if error is not None:
            raise error
        result = self._get_result()
        response_format = request.response_format
        if isinstance(response_format, TypedFormat) and not result.tool_calls and result.finish_reason != "pause_turn":
            result = replace(result, parsed=response_format.validate_result(result))
            self._result = result
        return result

    def convert_exception(self, exception: BaseException) -> BaseException:
        """Convert `exception` to the final exception of the attempt, and deliver the buffered text that preceded it.

        An `exception` that is not a ChatError, an ErrorFrame or a ReadAborted is returned unchanged.
        """
        if not isinstance(exception, ChatError | ErrorFrame | ReadAborted):
            return exception
        # Clear the locals first: the next step runs hooks and callbacks, whose errors would be chained to `exception`.
        clear_frames(exception.__traceback__)
        try:
            return self._convert_failure(exception)
        except BaseException as application_exception:
            return application_exception

    def _convert_failure(self, exception: ChatError | ErrorFrame | ReadAborted) -> ChatError:
        if isinstance(exception, ErrorFrame):
            exception = self._build_api_error(None, exception.payload, serialize_json(exception.payload))
        error = self._reader.convert_exception(exception)
        self._error = error
        self._parser.tool_calls = []
        if not isinstance(error, CallbackError):
            with suppress(ReadAborted):
                self._reader.flush_text()
        return error

    def _get_result(self) -> ChatResult:
        """Return the complete or partial ChatResult, which is built on first use and cached in `_result`."""
        if self._result is None:
            self._result = self._build_result()
        return self._result

    def _build_result(self) -> ChatResult:
        parser = self._parser
        answer = parser.answer
        redactor = self._redactor
        content = "".join(answer.content)
        thinking = "".join(answer.thinking)
        tool_calls = tuple(parser.tool_calls)
        total_usage = self._compute_total_usage(content, thinking)
        last_event = None
        if parser.framing.payload_count:
            last_event = redactor.redact_prefix(parser.framing.last_payload_text, _MAX_LAST_EVENT_CHARS)
        finish_reason = parser.finish_reason
        if finish_reason not in _STANDARD_FINISH_REASONS:
            finish_reason = redactor(str(finish_reason))
        return ChatResult(
            content=content,
            thinking=thinking,
            tool_calls=tool_calls,
            finish_reason=finish_reason,
            usage=answer.usage,
            provider=self._provider.name,
            model=answer.model if answer.model == self._provider.model else redactor(answer.model),
            request_id=self._find_request_id(),
            headers=self._redact_headers(),
            stats=self._reader.build_stats(total_usage.completion_tokens, last_event),
            refusal="".join(answer.refusal),
            provider_state=parser.build_provider_state(self._provider.state_owner, self._provider.state_scope),
            citations=tuple([self._redact_citation(citation) for citation in answer.citations]),
            files=answer.files.build_files(redactor),
            extra=parser.build_extra(redactor),
            total_usage=total_usage,
            schema=get_validation_schema(self._built.request.response_format),
        )

    def _compute_total_usage(self, content: str, thinking: str) -> Usage:
        """Return the billable usage of the attempt, with estimates for the counts that the vendor did not report.

        The completion token estimate is based on `content`, `thinking` and the tool calls. A vendor bills as soon as it
        has received the prompt, even if the client then cancels the call.
        """
        answer = self._parser.answer
        request = self._built.request
        reported_usage = answer.usage or NO_USAGE
        is_completion_count_final = self._parser.is_finished and (
            reported_usage.completion_tokens or not answer.output_size
        )
        if is_completion_count_final and reported_usage.prompt_tokens:
            return reported_usage
        was_stopped_after_sending = (
            isinstance(self._error, StreamCancelled | DeadlineError | CallbackError) and self._reader.was_sent
        )
        is_billable = answer.output_size or answer.usage or was_stopped_after_sending or self._error is None
        if not is_billable:
            return NO_USAGE
        prompt_tokens = reported_usage.prompt_tokens or estimate_prompt_tokens(request.messages, request.tools)
        tool_calls = [ToolCall("", call.name, call.arguments) for call in answer.calls]
        estimated_tokens = 0 if is_completion_count_final else estimate_output_tokens(content, thinking, tool_calls)
        completion_tokens = max(reported_usage.completion_tokens, estimated_tokens)
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=prompt_tokens + completion_tokens,
            cached_tokens=reported_usage.cached_tokens,
            reasoning_tokens=reported_usage.reasoning_tokens,
            cache_write_tokens=reported_usage.cache_write_tokens,
            cost=reported_usage.cost,
            estimated=True,
        )

    def _redact_citation(self, citation: Citation) -> Citation:
        return Citation(*(self._redactor(value) if value else value for value in astuple(citation)))

    def _redact_headers(self) -> Mapping[str, str]:
        """Return `_headers` with secrets redacted. The mapping is copied only if a value contains a secret."""
        joined_values = "\n".join([value for _, value in self._headers.items()])
        if self._redactor(joined_values) == joined_values:
            return self._headers
        return Headers([(name, self._redactor(value)) for name, value in self._headers.items()])

    def _build_api_error(self, status: int | None, body: object, body_text: str) -> APIError:
        """Build a redacted APIError from the HTTP `status`, the parsed `body` and its source text `body_text`.

        `status` is None for an error frame in a 2xx response.
        """
        redactor = self._redactor
        vendor_error = parse_vendor_error(status, body, self._headers if status else None, self._built.body)
        should_retry_header = vendor_error.headers.get("x-should-retry", "").lower()
        # The message of a `MalformedOutputError` is quoted to the model in a correction request.
        source = f"HTTP {status}" if status else "an error inside the reply"
        error_message = redactor.format_excerpt(vendor_error.message, _MAX_ERROR_MESSAGE_CHARS) or "no message"
        error_class = self._choose_error_class(vendor_error)
        error_code = vendor_error.code
        if isinstance(error_code, str):
            error_code = redactor.format_excerpt(error_code, _MAX_ERROR_CODE_CHARS)
        error = error_class(
            f"{self._provider.name}: {source}: {error_message}",
            status=vendor_error.status,
            code=error_code,
            retry_after=parse_retry_after(vendor_error),
            request_id=self._find_request_id(body),
            body=redactor.redact_prefix(body_text, _MAX_ERROR_BODY_CHARS),
            should_retry=_SHOULD_RETRY_BY_HEADER_VALUE.get(should_retry_header),
        )
        if isinstance(error, MalformedOutputError):
            # Vendors rarely report which part of the output was invalid, so infer that from the request.
            error.has_invalid_tool_call = bool(self._built.request.tools)
            error.is_format_violation = not error.has_invalid_tool_call
        return error

    def _choose_error_class(self, vendor_error: VendorError) -> type[APIError]:
        error_class = self._provider.classify_error(vendor_error)
        request = self._built.request
        expects_json = request.response_format is not None and request.response_format["type"] != "text"
        if (
            (request.tools or expects_json)
            and error_class in (BadRequestError, ServerError)
            and is_malformed_output(vendor_error.labels, vendor_error.message)
        ):
            return MalformedOutputError
        return error_class

    def _find_request_id(self, body: object = None) -> str | None:
        """Return the redacted request ID from the response headers, or else from the parsed error `body`."""
        header_values = map(self._headers.get, self._provider.request_id_headers)
        request_id = next(filter(None, header_values), "")
        if not request_id and isinstance(body, dict):
            request_id = coerce_str(body.get("request_id"))
        return self._redactor.format_excerpt(request_id, _MAX_REQUEST_ID_CHARS) if request_id else None
