"""The encoder for Bedrock Converse responses, which are streamed as binary AWS event stream frames."""

import struct
import zlib

import orjson

from ..._types.output import Json
from ..._types.usage import Usage
from .base import FAKE_SIGNATURE, Encoder, OutputPart

_WIRE_FINISH_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "content_filtered",
}
_STRING_HEADER_TYPE = 7
_PRELUDE_BYTES = 12
_CHECKSUM_BYTES = 4


def encode_frame(event_type: str, payload: Json, message_type: str = "event") -> bytes:
    """Return an AWS event stream frame of `event_type` that contains `payload` as JSON.

    `message_type` is "event" or "exception". `_protocols/bedrock/frames.py` documents the layout.
    """
    headers = {f":{message_type}-type": event_type, ":content-type": "application/json", ":message-type": message_type}
    encoded_headers = b"".join(_encode_header(name, value) for name, value in headers.items())
    frame_content = encoded_headers + orjson.dumps(payload)
    frame_size = _PRELUDE_BYTES + len(frame_content) + _CHECKSUM_BYTES
    prelude = _append_checksum(struct.pack(">II", frame_size, len(encoded_headers)))
    return _append_checksum(prelude + frame_content)


def _encode_header(name: str, value: str) -> bytes:
    header_prefix = struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _STRING_HEADER_TYPE, len(value))
    return header_prefix + value.encode()


def _append_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


class ConverseEncoder(Encoder):
    """The encoder for one Converse response. Each part is a content block."""

    content_type = "application/vnd.amazon.eventstream"
    heartbeat = encode_frame("ping", {})

    def _encode_stream_start(self) -> bytes:
        return encode_frame("messageStart", {"role": "assistant"})

    def _encode_part_start(self, part: OutputPart) -> bytes:
        if part.type != "tool":
            return b""
        tool_use = {"toolUseId": part.call_id, "name": part.tool_name}
        return self._encode_block_event("contentBlockStart", start={"toolUse": tool_use})

    def _encode_delta(self, part: OutputPart, text: str) -> bytes:
        delta: Json
        if part.type == "tool":
            delta = {"toolUse": {"input": text}}
        elif part.type == "thinking":
            delta = {"reasoningContent": {"text": text}}
        else:
            delta = {"text": text}
        return self._encode_block_event("contentBlockDelta", delta=delta)

    def _encode_part_end(self, part: OutputPart) -> bytes:
        # Encoding the signature advances the padding sequence for every part, although only thinking parts send it.
        signature_delta = {"reasoningContent": {"signature": FAKE_SIGNATURE}}
        signature_event = self._encode_block_event("contentBlockDelta", delta=signature_delta)
        stop_event = self._encode_block_event("contentBlockStop")
        return signature_event + stop_event if part.type == "thinking" else stop_event

    def _encode_terminal_events(self, finish_reason: str, usage: Usage | None) -> bytes:
        stop_reason = _WIRE_FINISH_REASONS.get(finish_reason, finish_reason)
        stop_event = encode_frame("messageStop", {"stopReason": stop_reason})
        return stop_event + encode_frame("metadata", _build_metadata(usage))

    def _build_response(self, finish_reason: str, usage: Usage | None) -> Json:
        message = {"role": "assistant", "content": [_convert_part(part) for part in self._parts]}
        stop_reason = _WIRE_FINISH_REASONS.get(finish_reason, finish_reason)
        return {"output": {"message": message}, "stopReason": stop_reason, **_build_metadata(usage)}

    def _encode_block_event(self, event_type: str, **fields: object) -> bytes:
        payload = {"contentBlockIndex": self._get_current_part_index(), **fields, "p": self._generate_padding("a")}
        return encode_frame(event_type, payload)


def _convert_part(part: OutputPart) -> Json:
    if part.type == "tool":
        return {"toolUse": {"toolUseId": part.call_id, "name": part.tool_name, "input": part.parse_arguments()}}
    if part.type == "thinking":
        return {"reasoningContent": {"reasoningText": {"text": part.text, "signature": FAKE_SIGNATURE}}}
    return {"text": part.text}


def _build_metadata(usage: Usage | None) -> Json:
    metadata: Json = {"metrics": {"latencyMs": 1}}
    if usage:
        metadata["usage"] = {
            "inputTokens": usage.prompt_tokens,
            "outputTokens": usage.completion_tokens,
            "totalTokens": usage.total_tokens,
        }
    return metadata
