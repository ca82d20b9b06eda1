"""The encoder for Ollama /api/chat responses."""

import orjson

from ..._types.output import Json
from ..._types.usage import Usage
from .base import Encoder, OutputPart

_SIMULATED_TOKENS_PER_SECOND = 100
# These generate the last digits of a timestamp, which vary in value and in length as they do in real responses.
_TIMESTAMP_JITTER_STEP = 7919
_TIMESTAMP_JITTER_MODULUS = 10**7


class OllamaEncoder(Encoder):
    """The encoder for one Ollama response. A stream has one JSON object on each line."""

    content_type = "application/x-ndjson"
    heartbeat = b"\n"
    streams_tool_arguments = False

    def _encode_delta(self, part: OutputPart, text: str) -> bytes:
        message_fields: Json
        if part.type == "tool":
            message_fields = {"tool_calls": [_convert_tool_call(part)]}
        elif part.type == "thinking":
            message_fields = {"thinking": text}
        else:
            message_fields = {"content": text}
        return _encode_line(self._build_payload(message_fields))

    def _encode_terminal_events(self, finish_reason: str, usage: Usage | None) -> bytes:
        return _encode_line(self._build_final_payload({}, finish_reason, usage))

    def _build_response(self, finish_reason: str, usage: Usage | None) -> Json:
        message_fields = {
            "content": self._join_text("text"),
            "thinking": self._join_text("thinking"),
            "tool_calls": [_convert_tool_call(part) for part in self._list_tool_parts()],
        }
        non_empty_fields = {name: value for name, value in message_fields.items() if value}
        return self._build_final_payload(non_empty_fields, finish_reason, usage)

    def _build_payload(self, message_fields: Json) -> Json:
        message = {"role": "assistant", "content": "", **message_fields}
        return {"model": self._model, "created_at": self._generate_timestamp(), "message": message, "done": False}

    def _build_final_payload(self, message_fields: Json, finish_reason: str, usage: Usage | None) -> Json:
        payload = self._build_payload(message_fields)
        payload["done"] = True
        payload["done_reason"] = "stop" if finish_reason == "tool_calls" else finish_reason
        if usage:
            payload["prompt_eval_count"] = usage.prompt_tokens
            payload["eval_count"] = usage.completion_tokens
        return payload

    def _generate_timestamp(self) -> str:
        """Increment `_sequence_number`, and return an ISO 8601 timestamp that advances by 10 ms for each payload."""
        self._sequence_number += 1
        total_seconds, centiseconds = divmod(self._sequence_number, _SIMULATED_TOKENS_PER_SECOND)
        minutes, seconds = divmod(total_seconds, 60)
        jitter = self._sequence_number * _TIMESTAMP_JITTER_STEP % _TIMESTAMP_JITTER_MODULUS
        return f"2026-01-01T00:{minutes % 60:02}:{seconds:02}.{centiseconds:02}{jitter}Z"


def _convert_tool_call(part: OutputPart) -> Json:
    return {"id": part.call_id, "function": {"name": part.tool_name, "arguments": part.parse_arguments()}}


def _encode_line(payload: Json) -> bytes:
    return orjson.dumps(payload) + b"\n"
