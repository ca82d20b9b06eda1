"""The decoder for Bedrock Converse responses."""

import base64
from dataclasses import dataclass, field

from ..._framing.lenient_json import coerce_dict, coerce_list, coerce_str, find_token_count
from ..._types.output import Json
from ..._types.usage import Usage
from ..answer import Answer, ErrorFrame, required_text
from ..decoder import Decoder
from ..generated_files import decode_base64_fragments
from ..tool_calls import PendingCall

_DEFAULT_IMAGE_FORMAT = "png"


@dataclass(slots=True)
class _ContentBlock:
    """The fragments received for one content block."""

    text_fragments: list[str] = field(default_factory=list)
    thinking_fragments: list[str] = field(default_factory=list)
    signature_fragments: list[str] = field(default_factory=list)
    redacted_thinking_fragments: list[str] = field(default_factory=list)
    image_fragments: list[str] = field(default_factory=list)
    image_format: str = _DEFAULT_IMAGE_FORMAT
    tool_call: PendingCall | None = None
    is_server_side: bool = False
    """Whether the block has a start event that is not a client tool call, such as a server-side call or result."""


class ConverseDecoder(Decoder):
    """The decoder for one Converse response, streaming or non-streaming."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._blocks_by_index: dict[object, _ContentBlock] = {}
        self._stop_reason = ""

    def decode(self, payload: Json) -> None:
        if event := payload.get("contentBlockDelta"):
            self._read_delta(self._get_or_create_block(event.get("contentBlockIndex")), event["delta"])
        elif event := payload.get("contentBlockStart"):
            self._start_block(self._get_or_create_block(event.get("contentBlockIndex")), event["start"])
        elif event := payload.get("contentBlockStop"):
            self._finish_block(self._get_or_create_block(event.get("contentBlockIndex")))
        elif event := payload.get("messageStop"):
            self._read_metadata(event, is_usage_pending=True)
        elif event := payload.get("metadata"):
            self._read_metadata(event)
            self.answer.ended = self.answer.finish_reason is not None
        elif "output" in payload:
            self.has_complete_message = True
            self._read_response(payload)
        elif "error" in payload or "message" in payload or "Message" in payload:
            raise ErrorFrame(payload)

    def _get_or_create_block(self, index: object) -> _ContentBlock:
        if index not in self._blocks_by_index:
            self.answer.track_state_size(index)
            self._blocks_by_index[index] = _ContentBlock()
        return self._blocks_by_index[index]

    def _start_block(self, block: _ContentBlock, fields: Json) -> None:
        block.image_format = coerce_str(coerce_dict(fields.get("image")).get("format")) or _DEFAULT_IMAGE_FORMAT
        tool_use = coerce_dict(fields.get("toolUse"))
        block.is_server_side = not tool_use or tool_use.get("type") == "server_tool_use"
        if block.is_server_side:
            self.answer.add_extra({"content": [fields]})
        else:
            block.tool_call = self._read_tool_call(tool_use)

    def _read_tool_call(self, tool_use: Json) -> PendingCall:
        return self.answer.add_call(coerce_str(tool_use.get("toolUseId")), coerce_str(tool_use.get("name")))

    def _finish_block(self, block: _ContentBlock) -> None:
        if block.image_fragments:
            image_data = _join_base64_fragments(block.image_fragments)
            self.answer.add_image(f"data:image/{block.image_format};base64,{image_data}")
            block.image_fragments = []

    def _read_delta(self, block: _ContentBlock, delta: Json) -> None:
        # This runs for each token, so the text, tool call and reasoning branches are inlined.
        answer = self.answer
        if "text" in delta:
            answer.add_content(delta["text"])
            block.text_fragments.append(required_text(delta["text"]))
        elif (tool_use := delta.get("toolUse")) and not block.is_server_side:
            if block.tool_call is None:
                raise LookupError("received a toolUse delta for a block that has no contentBlockStart event")
            answer.add_arguments(block.tool_call, tool_use.get("input", ""))
        elif reasoning := delta.get("reasoningContent"):
            # A non-streaming response nests the same fields in `reasoningText`.
            reasoning = reasoning.get("reasoningText", reasoning)
            text = required_text(reasoning.get("text"))
            answer.add_thinking(text)
            block.thinking_fragments.append(text)
            if len(reasoning) > 1 or not text:
                signature = coerce_str(reasoning.get("signature"))
                block.signature_fragments.append(answer.track_state_size(signature))
                redacted_thinking = coerce_str(reasoning.get("redactedContent"))
                block.redacted_thinking_fragments.append(answer.track_state_size(redacted_thinking))
        elif citation := delta.get("citation"):
            self._read_citation(citation)
        elif image_data := coerce_dict(coerce_dict(delta.get("image")).get("source")).get("bytes"):
            block.image_format = coerce_str(delta["image"].get("format")) or block.image_format
            block.image_fragments.append(answer.track_state_size(required_text(image_data)))
            answer.activity_count += 1
        elif delta:
            answer.add_extra({"content": [delta]})
            answer.activity_count += 1

    def _read_citation(self, citation: Json) -> None:
        cited_text = "".join(coerce_str(part.get("text")) for part in coerce_list(citation.get("sourceContent")))
        web_location = coerce_dict(coerce_dict(citation.get("location")).get("web"))
        url = web_location.get("url") or citation.get("source")
        self.answer.add_citation(url, citation.get("title"), cited_text)

    def _read_response(self, response: Json) -> None:
        """Read the non-streaming `response`, by processing each content block as the equivalent stream events."""
        message = response["output"].get("message", {})
        for index, block_fields in enumerate(message.get("content") or ()):
            block = self._get_or_create_block(index)
            if "toolUse" in block_fields:
                self._start_block(block, block_fields)
            if cited_content := block_fields.get("citationsContent"):
                citation_deltas = [{"citation": citation} for citation in coerce_list(cited_content.get("citations"))]
                for delta in coerce_list(cited_content.get("content")) + citation_deltas:
                    self._read_delta(block, delta)
            elif not block.is_server_side:
                self._read_delta(block, block_fields)
            self._finish_block(block)
        self._read_metadata(response)

    def _read_metadata(self, fields: Json, *, is_usage_pending: bool = False) -> None:
        """Read the usage, the extra fields and the finish reason from `fields` into `answer`.

        `is_usage_pending` is True if a `metadata` event with the usage follows. A finish reason that starts with
        "malformed" is then deferred until that event, because `answer.finish` raises ErrorFrame for it.
        """
        self._read_usage(coerce_dict(fields.get("usage")))
        self.answer.set_extra(fields, "output", "usage", "stopReason", "p")
        self._stop_reason = coerce_str(fields.get("stopReason")) or self._stop_reason
        if is_usage_pending and self._stop_reason.startswith("malformed"):
            # `finish` raises for this reason, so defer it until the `metadata` event has reported the usage.
            return
        self.answer.finish(self._stop_reason)

    def _read_usage(self, usage: Json) -> None:
        input_tokens = find_token_count(usage.get("inputTokens"))
        output_tokens = find_token_count(usage.get("outputTokens"))
        if input_tokens is None and output_tokens is None:
            return
        cached_tokens = find_token_count(usage.get("cacheReadInputTokens"))
        cache_write_tokens = find_token_count(usage.get("cacheWriteInputTokens"))
        prompt_tokens = (input_tokens or 0) + (cached_tokens or 0) + (cache_write_tokens or 0)
        completion_tokens = output_tokens or 0
        self.answer.report_usage(
            Usage(
                prompt_tokens=prompt_tokens,
                completion_tokens=completion_tokens,
                total_tokens=prompt_tokens + completion_tokens,
                cached_tokens=cached_tokens,
                cache_write_tokens=cache_write_tokens,
            )
        )

    def state(self, call_ids: set[str]) -> Json:
        """Return the blocks to replay in later requests, or {} if there is no signed or redacted reasoning.

        The API requires a signed block to be replayed unmodified and at its original index. The state therefore also
        includes the text blocks, and the id of each tool call that is in `call_ids`.
        """
        stored_blocks: list[Json] = []
        for block in self._blocks_by_index.values():
            if reasoning_content := _build_reasoning_content(block):
                stored_blocks.append({"reasoningContent": reasoning_content})
            text = "".join(block.text_fragments)
            if text.strip():
                stored_blocks.append({"text": text})
            if block.tool_call and block.tool_call.id in call_ids:
                stored_blocks.append({"toolUse": {"toolUseId": block.tool_call.id}})
        if not any("reasoningContent" in stored_block for stored_block in stored_blocks):
            return {}
        return {"content": stored_blocks}


def _build_reasoning_content(block: _ContentBlock) -> Json | None:
    """Return the `reasoningContent` value of `block`, or None if it has no signed or redacted reasoning."""
    if any(block.redacted_thinking_fragments):
        return {"redactedContent": _join_base64_fragments(block.redacted_thinking_fragments)}
    if any(block.signature_fragments):
        text = "".join(block.thinking_fragments)
        signature = "".join(block.signature_fragments)
        return {"reasoningText": {"text": text, "signature": signature}}
    return None


def _join_base64_fragments(fragments: list[str]) -> str:
    """Decode each of the base64 `fragments`, and return the concatenated bytes as one base64 string.

    If a fragment is not valid base64, returns `fragments` concatenated as text.
    """
    data = decode_base64_fragments(fragments)
    return "".join(fragments) if data is None else base64.b64encode(data).decode()
