"""The encoder for Gemini generateContent responses."""

import orjson

from ..._types.output import Json
from ..._types.usage import Usage
from .base import Encoder, OutputPart

_WIRE_FINISH_REASONS = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
_FAKE_BASE64_SIGNATURE = "ZmFrZS1zaWduYXR1cmU="
_INTERIM_PROMPT_TOKENS = 10


class GeminiEncoder(Encoder):
    """The encoder for one Gemini response. Each stream event has the format of a non-streaming response."""

    streams_tool_arguments = False

    def _encode_delta(self, part: OutputPart, text: str) -> bytes:
        self._sequence_number += 1
        interim_usage = None
        if self._is_padded:
            # Gemini sends no padding. Its events differ in their cumulative token counts.
            completion_tokens = self._sequence_number
            interim_usage = Usage(_INTERIM_PROMPT_TOKENS, completion_tokens, _INTERIM_PROMPT_TOKENS + completion_tokens)
        return _encode_event(self._build_payload([self._convert_part(part, text)], usage=interim_usage))

    def _encode_terminal_events(self, finish_reason: str, usage: Usage | None) -> bytes:
        return _encode_event(self._build_payload([{"text": ""}], finish_reason, usage))

    def _build_response(self, finish_reason: str, usage: Usage | None) -> Json:
        return self._build_payload([self._convert_part(part, part.text) for part in self._parts], finish_reason, usage)

    def _build_payload(self, parts: list[Json], finish_reason: str = "", usage: Usage | None = None) -> Json:
        candidate: Json = {"content": {"parts": parts, "role": "model"}, "index": 0}
        if finish_reason:
            candidate["finishReason"] = _WIRE_FINISH_REASONS.get(finish_reason, finish_reason)
        payload: Json = {"candidates": [candidate], "modelVersion": self._model, "responseId": "fake-response"}
        if usage:
            payload["usageMetadata"] = {
                "promptTokenCount": usage.prompt_tokens,
                "candidatesTokenCount": usage.completion_tokens,
                "totalTokenCount": usage.total_tokens,
            }
        return payload

    def _convert_part(self, part: OutputPart, text: str) -> Json:
        """Return `part` as a Gemini part object.

        A text or thinking part uses `text` as its content. A tool call ignores `text`, and has its complete arguments.
        """
        if part.type == "text":
            return {"text": text}
        if part.type == "thinking":
            return {"text": text, "thought": True}
        call_part: Json = {"functionCall": {"id": part.call_id, "name": part.tool_name, "args": part.parse_arguments()}}
        # Gemini signs only the first tool call of a response.
        first_tool_part = next(other_part for other_part in self._parts if other_part.type == "tool")
        if part is first_tool_part:
            call_part["thoughtSignature"] = _FAKE_BASE64_SIGNATURE
        return call_part


def _encode_event(payload: Json) -> bytes:
    return b"data: %b\r\n\r\n" % orjson.dumps(payload)
