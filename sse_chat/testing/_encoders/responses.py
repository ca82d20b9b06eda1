"""The encoder for OpenAI Responses API responses."""

from ..._types.output import Json
from ..._types.usage import Usage
from .base import Encoder, OutputPart, build_usage, encode_typed_event

_DELTA_EVENT_TYPE_BY_PART_TYPE = {
    "text": "response.output_text.delta",
    "thinking": "response.reasoning_summary_text.delta",
    "tool": "response.function_call_arguments.delta",
}
_INCOMPLETE_REASON_BY_FINISH_REASON = {"length": "max_output_tokens", "content_filter": "content_filter"}
_RESPONSE_ID = "resp_fake"


class ResponsesEncoder(Encoder):
    """The encoder for one Responses API response. Each part is an output item."""

    def _encode_stream_start(self) -> bytes:
        return encode_typed_event("response.created", response={"id": _RESPONSE_ID, "model": self._model, "output": []})

    def _encode_part_start(self, part: OutputPart) -> bytes:
        return self._encode_item_event("response.output_item.added", part)

    def _encode_delta(self, part: OutputPart, text: str) -> bytes:
        output_index = self._get_current_part_index()
        padding = self._generate_padding("x")
        return encode_typed_event(
            _DELTA_EVENT_TYPE_BY_PART_TYPE[part.type],
            item_id=_format_item_id(output_index),
            output_index=output_index,
            content_index=0,
            delta=text,
            logprobs=[],
            obfuscation=padding,
            sequence_number=self._sequence_number,
        )

    def _encode_part_end(self, part: OutputPart) -> bytes:
        return self._encode_item_event("response.output_item.done", part)

    def _encode_terminal_events(self, finish_reason: str, usage: Usage | None) -> bytes:
        response = self._build_response(finish_reason, usage)
        return encode_typed_event(f"response.{response['status']}", response=response)

    def _build_response(self, finish_reason: str, usage: Usage | None) -> Json:
        incomplete_reason = _INCOMPLETE_REASON_BY_FINISH_REASON.get(finish_reason)
        return {
            "id": _RESPONSE_ID,
            "object": "response",
            "model": self._model,
            "status": "incomplete" if incomplete_reason else "completed",
            "incomplete_details": {"reason": incomplete_reason} if incomplete_reason else None,
            "output": [_convert_part(part, output_index) for output_index, part in enumerate(self._parts)],
            "usage": build_usage(usage, "input_tokens", "output_tokens"),
        }

    def _encode_item_event(self, event_type: str, part: OutputPart) -> bytes:
        output_index = self._get_current_part_index()
        return encode_typed_event(event_type, output_index=output_index, item=_convert_part(part, output_index))


def _convert_part(part: OutputPart, output_index: int) -> Json:
    item_id = _format_item_id(output_index)
    if part.type == "tool":
        return {
            "type": "function_call",
            "id": item_id,
            "call_id": part.call_id,
            "name": part.tool_name,
            "arguments": part.text,
        }
    if part.type == "thinking":
        summary = [{"type": "summary_text", "text": part.text}]
        return {"type": "reasoning", "id": item_id, "summary": summary, "encrypted_content": "fake-encrypted"}
    content = [{"type": "output_text", "text": part.text, "annotations": []}]
    return {"type": "message", "id": item_id, "status": "completed", "role": "assistant", "content": content}


def _format_item_id(output_index: int) -> str:
    return f"item_{output_index}"
