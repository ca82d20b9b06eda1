"""The encoder for Chat Completions responses."""

import orjson

from ..._types.output import Json
from ..._types.usage import Usage
from .base import Encoder, OutputPart, build_usage

_END_MARKER = b"data: [DONE]\n\n"


class CompletionsEncoder(Encoder):
    """The encoder for one Chat Completions response. A one-word chunk is about 300 bytes, as in the OpenAI API."""

    _tool_call_index = -1

    def _encode_stream_start(self) -> bytes:
        return self._encode_choice_chunk({"role": "assistant", "content": ""})

    def _encode_part_start(self, part: OutputPart) -> bytes:
        if part.type != "tool":
            return b""
        self._tool_call_index += 1
        return self._encode_choice_chunk({"tool_calls": [{"index": self._tool_call_index, **_convert_tool_call(part)}]})

    def _encode_delta(self, part: OutputPart, text: str) -> bytes:
        if part.type == "tool":
            fragment = {"index": self._tool_call_index, "function": {"arguments": text}}
            return self._encode_choice_chunk({"tool_calls": [fragment]})
        field_name = "content" if part.type == "text" else "reasoning_content"
        return self._encode_choice_chunk({field_name: text})

    def _encode_terminal_events(self, finish_reason: str, usage: Usage | None) -> bytes:
        events = self._encode_choice_chunk({}, finish_reason)
        if usage:
            events += self._encode_chunk([], usage)
        return events + _END_MARKER

    def _build_response(self, finish_reason: str, usage: Usage | None) -> Json:
        message = {
            "role": "assistant",
            "content": self._join_text("text"),
            "reasoning_content": self._join_text("thinking"),
            "tool_calls": [_convert_tool_call(part) for part in self._list_tool_parts()] or None,
        }
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return self._build_payload("chat.completion", [choice], usage)

    def _encode_choice_chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._encode_chunk([choice], usage=None)

    def _encode_chunk(self, choices: list[Json], usage: Usage | None) -> bytes:
        payload = self._build_payload("chat.completion.chunk", choices, usage)
        if self._is_padded:
            payload["obfuscation"] = self._generate_padding("x")
        return b"data: %b\n\n" % orjson.dumps(payload)

    def _build_payload(self, object_type: str, choices: list[Json], usage: Usage | None) -> Json:
        return {
            "id": "chatcmpl-0123456789abcdefghijklmnopqrs",
            "object": object_type,
            "created": 1700000000,
            "model": self._model,
            "service_tier": "default",
            "system_fingerprint": "fp_0123456789",
            "choices": choices,
            "usage": build_usage(usage, "prompt_tokens", "completion_tokens"),
        }


def _convert_tool_call(part: OutputPart) -> Json:
    return {"id": part.call_id, "type": "function", "function": {"name": part.tool_name, "arguments": part.text}}
