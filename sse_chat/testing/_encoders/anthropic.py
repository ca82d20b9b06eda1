"""The encoder for Anthropic Messages responses."""

from ..._types.output import Json
from ..._types.usage import Usage
from .base import FAKE_SIGNATURE, Encoder, OutputPart, build_usage, encode_typed_event

_WIRE_FINISH_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_EVENT_SUFFIX = b"}\n\n"


class MessagesEncoder(Encoder):
    """The encoder for one Messages response. Each part is a content block."""

    def _encode_stream_start(self) -> bytes:
        return encode_typed_event("message_start", message=self._build_message([], stop_reason=None, usage=None))

    def _encode_part_start(self, part: OutputPart) -> bytes:
        block = _convert_part(part)
        if part.type == "thinking":
            block["signature"] = ""  # The signature is sent in the last delta of the block.
        return encode_typed_event("content_block_start", index=self._get_current_part_index(), content_block=block)

    def _encode_delta(self, part: OutputPart, text: str) -> bytes:
        if part.type == "tool":
            return self._encode_block_delta({"type": "input_json_delta", "partial_json": text})
        return self._encode_block_delta({"type": f"{part.type}_delta", part.type: text})

    def _encode_part_end(self, part: OutputPart) -> bytes:
        signature_event = b""
        if part.type == "thinking":
            signature_event = self._encode_block_delta({"type": "signature_delta", "signature": FAKE_SIGNATURE})
        return signature_event + encode_typed_event("content_block_stop", index=self._get_current_part_index())

    def _encode_terminal_events(self, finish_reason: str, usage: Usage | None) -> bytes:
        delta = {"stop_reason": _WIRE_FINISH_REASONS.get(finish_reason, finish_reason)}
        delta_event = encode_typed_event("message_delta", delta=delta, usage=_convert_usage(usage))
        return delta_event + encode_typed_event("message_stop")

    def _build_response(self, finish_reason: str, usage: Usage | None) -> Json:
        blocks = [_convert_part(part) for part in self._parts]
        return self._build_message(blocks, _WIRE_FINISH_REASONS.get(finish_reason, finish_reason), usage)

    def _build_message(self, blocks: list[Json], stop_reason: str | None, usage: Usage | None) -> Json:
        return {
            "id": "msg_fake",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": blocks,
            "stop_reason": stop_reason,
            "usage": _convert_usage(usage),
        }

    def _encode_block_delta(self, delta: Json) -> bytes:
        event = encode_typed_event("content_block_delta", index=self._get_current_part_index(), delta=delta)
        # The padding is whitespace before the last closing brace.
        return event.removesuffix(_EVENT_SUFFIX) + self._generate_padding(" ").encode() + _EVENT_SUFFIX


def _convert_part(part: OutputPart) -> Json:
    if part.type == "tool":
        return {"type": "tool_use", "id": part.call_id, "name": part.tool_name, "input": part.parse_arguments()}
    if part.type == "thinking":
        return {"type": "thinking", "thinking": part.text, "signature": FAKE_SIGNATURE}
    return {"type": "text", "text": part.text}


def _convert_usage(usage: Usage | None) -> Json:
    return build_usage(usage, "input_tokens", "output_tokens") or {}
