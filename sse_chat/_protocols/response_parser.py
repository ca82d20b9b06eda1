"""The parser that connects the framing and the decoder of one response, and validates the decoded response."""

from collections.abc import Callable, Iterable

import orjson

from .._framing.chunk_template import PlainDelta
from .._framing.framings import Framing, PayloadHandler
from .._framing.lenient_json import coerce_dict, parse_lenient_json, serialize_json
from .._types.exceptions import ChatError, MalformedError, ProtocolError, TruncatedError
from .._types.output import Json, ToolCall
from .._types.results import COMPLETE_FINISH_REASONS
from .._types.secrets import Redactor
from .answer import ErrorFrame
from .decoder import Decoder
from .tool_calls import finalize_calls

# The tool loop sends an error message that contains this text to the model.
_INVALID_TOOL_CALL_REASON = "a tool call has no name, or its arguments are not a JSON object"
_PAYLOAD_STRUCTURE_ERRORS = (TypeError, AttributeError, LookupError, ValueError)
_MAX_CONTENT_TYPE_EXCERPT_LENGTH = 80
_MAX_BODY_EXCERPT_LENGTH = 200


def _build_payload_handler(decoder: Decoder, on_chunk: Callable[[Json], object] | None) -> PayloadHandler:
    decode = decoder.decode  # bound once, because the handler may run for every token

    def handle_payload(payload: Json) -> PlainDelta | None:
        try:
            plain_delta = decode(payload)
        except _PAYLOAD_STRUCTURE_ERRORS:
            if payload.get("error"):
                raise ErrorFrame(payload) from None
            decoder.answer.record_malformed_payload("a payload has an unexpected structure", serialize_json(payload))
            plain_delta = None
        if on_chunk is None:
            return plain_delta
        on_chunk(payload)
        return None  # disables chunk templates, so that every payload is fully parsed for `on_chunk`

    return handle_payload


class ResponseParser:
    """The parser for one response, which connects an instance of `framing_class` to `decoder`.

    The caller passes the body to `self.framing`, and the decoded output accumulates in `self.answer`. The methods of
    the framing may raise ErrorFrame, ReadAborted or a ChatError.
    """

    def __init__(
        self, framing_class: type[Framing], decoder: Decoder, on_chunk: Callable[[Json], object] | None = None
    ) -> None:
        self._decoder = decoder
        self.answer = decoder.answer
        self.framing = framing_class(self.answer, _build_payload_handler(decoder, on_chunk), decoder.envelope)
        self.tool_calls: list[ToolCall] = []

    @property
    def is_complete_document(self) -> bool:
        """Whether the body is one JSON document with a complete message, which needs no end marker."""
        return self.framing.is_bare_json and self._decoder.has_complete_message and self.framing.payload_count == 1

    @property
    def is_finished(self) -> bool:
        """Whether a finish reason, an end marker or a complete JSON document has arrived."""
        return self.answer.finish_reason is not None or self.answer.ended or self.is_complete_document

    @property
    def finish_reason(self) -> str | None:
        """The finish reason for the result, which is derived from `answer.finish_reason`.

        The value is "content_filter" if the response is finished and `answer.refusal` is not empty. Otherwise, "stop"
        is replaced with "tool_calls" if `self.tool_calls` is not empty.
        """
        if self.answer.refusal and self.is_finished:
            return "content_filter"
        reason = self.answer.finish_reason
        return "tool_calls" if reason == "stop" and self.tool_calls else reason

    def finalize_tool_calls(self, earlier_ids: Iterable[str] = ()) -> None:
        """Set `tool_calls` to the valid calls in `answer.calls`.

        `earlier_ids` contains the tool call ids in the history. A call whose id is in `earlier_ids` is assigned a new
        id. Call this method only for a response that did not fail.
        `tool_calls` remains empty for a refusal or an incomplete response: parseable arguments do not prove that a call
        is complete, and later calls of the same step may be missing.
        """
        reason = self.finish_reason
        if reason is not None and reason not in COMPLETE_FINISH_REASONS:
            return
        valid_calls, invalid_calls = finalize_calls(self.answer.calls, earlier_ids)
        self.tool_calls = [] if reason is None else valid_calls
        if invalid_calls:
            invalid_call = invalid_calls[0]
            call_text = f"{invalid_call.name}({invalid_call.arguments})"
            self.answer.record_malformed_payload(_INVALID_TOOL_CALL_REASON, call_text)
        elif self.answer.finish_reason == "tool_calls" and not self.tool_calls and not self.answer.content:
            self.answer.record_malformed_payload(
                "the finish reason is 'tool_calls', but the response has no function call",
                self.framing.last_payload_text,
            )

    def find_response_error(
        self, content_type: str, redact: Redactor, *, accept_bare_eof: bool, skip_malformed: bool
    ) -> ChatError | None:
        """Return the error for an empty, truncated or malformed response, or None if the response is valid.

        `accept_bare_eof=True` accepts a body that ends between payloads with no finish reason or end marker, and
        `skip_malformed=True` ignores malformed payloads. `redact` removes secrets from the excerpts of the body and of
        `content_type` in the error message.

        The body must have contained no error frame, and must have either finished or ended without a transport error.
        """
        answer = self.answer
        malformed_payload = None if skip_malformed else answer.first_malformed_payload
        is_empty = not answer.output_size and answer.finish_reason is None
        if is_empty and not (malformed_payload and answer.ended):
            return self._build_empty_response_error(content_type, redact)
        if not self.is_finished:
            message = "the response is truncated: it ended with no finish reason or end marker"
            if self.framing.ended_mid_payload:
                return TruncatedError(message)
            if not accept_bare_eof:
                return TruncatedError(f"{message}; if this server never sends one, set accept_bare_eof=True")
        if malformed_payload:
            reason, payload_text = malformed_payload
            excerpt = redact.format_excerpt(payload_text, _MAX_BODY_EXCERPT_LENGTH)
            error = MalformedError(f"{reason}, so output may be missing: {excerpt}")
            error.has_invalid_tool_call = reason == _INVALID_TOOL_CALL_REASON
            return error
        return None

    def _build_empty_response_error(self, content_type: str, redact: Redactor) -> ChatError:
        """Return a ProtocolError or a TruncatedError for a response that has neither output nor a finish reason.

        If the body is unrecognized, the error message quotes it and `content_type`, with secrets removed by `redact`.
        """
        framing = self.framing
        if not framing.payload_count:
            unrecognized_text = framing.first_unrecognized_line.decode(errors="replace")
        elif framing.is_bare_json:
            unrecognized_text = framing.last_payload_text
        else:
            unrecognized_text = ""
        if unrecognized_text:
            content_type_excerpt = (
                redact.format_excerpt(content_type, _MAX_CONTENT_TYPE_EXCERPT_LENGTH) or "no content type"
            )
            body_excerpt = redact.format_excerpt(unrecognized_text, _MAX_BODY_EXCERPT_LENGTH)
            return ProtocolError(f"not a chat reply ({content_type_excerpt}); check base_url: {body_excerpt}")
        if self.answer.ended:
            return ProtocolError("the response ended with no output and no finish reason")
        return TruncatedError("the response ended before any output")

    def build_provider_state(self, state_owner: str, state_scope: str) -> Json | None:
        """Return the decoder state as serializable JSON, tagged with `state_owner` and `state_scope`, or None if empty.

        The vendor requires this state in later requests.
        """
        call_ids = {call.id for call in self.tool_calls}
        decoder_state = {name: value for name, value in self._decoder.state(call_ids).items() if value}
        if not decoder_state:
            return None
        state: Json = {"vendor": state_owner}
        if state_scope:
            state["scope"] = state_scope
        return _sanitize_json(state | decoder_state) or None

    def build_extra(self, redact: Redactor) -> Json:
        """Return the fields for `ChatResult.extra` as serializable JSON, with secrets removed by `redact`."""
        if final_fields := self._decoder.get_final_extra():
            self.answer.set_extra(final_fields)
        extra = self.answer.extra
        try:
            serialized_extra = orjson.dumps(extra).decode()
        except TypeError:
            return _sanitize_json(extra, redact)
        if redact(serialized_extra) == serialized_extra:
            return extra
        return _sanitize_json(extra, redact)


def _sanitize_json(value: Json, redact: Redactor | None = None) -> Json:
    """Return a copy of `value` that orjson can serialize. If `redact` is not None, it removes secrets from the copy.

    Returns {} if `value` is nested too deeply or contains an integer that is too large.
    """
    try:
        text = serialize_json(value)
        if redact is not None:
            text = redact(text)
        return coerce_dict(orjson.loads(orjson.dumps(parse_lenient_json(text))))
    except TypeError:  # the nesting is too deep, or an integer is too large, to be sent in a later request
        return {}
